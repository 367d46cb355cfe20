/* The rates of a multipath connection on imperfect networks, each beside a plain connection on the
 * best rail alone. As `rates` it runs on TCP, between two network namespaces. As `lab-rates` it runs
 * on verbs, on each of the lab's nodes.
 *
 *   rates NETWORK    a number, from 0; the exit status is 77 after the last
 */
#include "../multipath/rails.h"

enum { KIB = 1 << 10, LONGEST = 4 << 20, DEPTH = 8 };

static const struct network {
    const char *name;
    /* In Mbit/s, on TCP and in the lab. 0 has no limit; a third rail with 0 does not exist. */
    int rates[2][3];
    int faulty_rail;
    /* DROPS_ALL lasts for 1 s, and any other fault for good. */
    enum fault fault;
    /* If not 0, every other write has this size. */
    int other_size;
} networks[] = {
    {"a slow second rail", {{1000, 100}, {100, 10}}, 0, HEALTHY, 0},
    {"a slow rail 0", {{100, 1000}, {10, 100}}, 0, HEALTHY, 0},
    {"a very slow third rail, and writes of 8 KiB between", {{500, 500, 20}, {50, 50, 2}}, 0, HEALTHY, 8 * KIB},
    {"the second rail drops large packets", {{200, 200}, {100, 100}}, 1, DROPS_LARGE_PACKETS, 0},
    {"the second rail loses a fifth", {{200, 200}, {100, 100}}, 1, LOSES_A_FIFTH, 0},
    {"the fast rail has been dead for 1 s", {{400, 20}, {100, 5}}, 0, DROPS_ALL, 0},
    {"unequal rails", {{100, 25}, {100, 25}}, 0, HEALTHY, 0},
    {"no limits", {{0, 0}, {0, 0}}, 0, HEALTHY, 0},
};

struct run {
    double bytes, seconds;
};

static double megabytes_a_second(struct run run)
{
    return run.bytes / run.seconds / 1e6;
}

/* Writes for about this many seconds, and adds that to `run`. */
static void write_for(struct run *run, struct side *side, struct card *peer, int size, int other_size, int depth,
                      double duration)
{
    double start = seconds();

    for (int posted = 0, completed = 0;; completed++) {
        for (; posted < completed + depth && seconds() < start + duration; posted++) {
            int length = posted % 2 ? other_size : size;

            OK(WRITE(*side, length, REMOTE(peer->memory, 0, length), posted, 0));
            run->bytes += length;
        }
        if (completed == posted)
            break;
        EXPECT_DTO(side->sent, completed, SUCCESS);
    }
    run->seconds += seconds() - start;
}

int main(int argc, char **argv)
{
    static const int sizes[] = {32 * KIB, 128 * KIB, 1024 * KIB, LONGEST};

    if (argc != 2 || atoi(argv[1]) >= COUNT(networks))
        return SKIPPED;
    const struct network *network = &networks[atoi(argv[1])];
    prepare_hosts();
    const int *rates = network->rates[!is_on_tcp()], rails = rates[2] ? 3 : 2;
    char best[32];

    if (rails == 3)
        use_a_third_rail();
    mend_rails();
    for (int rail = 0; rail < rails && !is_server(); rail++)
        set_rate(rail, rates[rail]);
    meet();
    snprintf(best, sizeof best, "%s-rail%d", is_on_tcp() ? "tcp" : "ofa-v2", rates[1] > rates[0]);
    struct side plain = new_side(open_named(best));
    struct side multipath = new_side(open_adapter());
    plain.memory = new_buffer(plain.adapter, LONGEST);
    multipath.memory = new_buffer(multipath.adapter, LONGEST);
    struct card plain_peer = connect_to_peer(&plain), peer = connect_on_all_rails(&multipath);
    if (is_server())
        return meet(), 0;

    set_fault(network->faulty_rail, network->fault);
    if (network->fault == DROPS_ALL) {
        sleep(1);
        set_fault(network->faulty_rail, HEALTHY);
    }
    printf("%s; Mbit/s:", network->name);
    for (int rail = 0; rail < rails; rail++)
        printf(" %d", rates[rail]);
    printf("\n");
    struct run first = {0};
    write_for(&first, &multipath, &peer, sizes[2], sizes[2], 1, 3);
    printf("  the first 3 s, 1024 KiB, depth 1: %7.1f MB/s\n", megabytes_a_second(first));
    /* TCP's congestion control paces a socket differently once it has carried a stream. */
    write_for(&(struct run){0}, &plain, &plain_peer, sizes[2], sizes[2], 1, 1);
    for (int depth = 1; depth <= DEPTH; depth *= DEPTH) {
        for (int i = 0; i < COUNT(sizes); i++) {
            int other_size = network->other_size ? network->other_size : sizes[i];
            struct run plain_run = {0}, multipath_run = {0};

            /* By turns, so that a busy machine slows both alike. */
            while (plain_run.seconds < 1) {
                write_for(&plain_run, &plain, &plain_peer, sizes[i], other_size, depth, 0.25);
                write_for(&multipath_run, &multipath, &peer, sizes[i], other_size, depth, 0.25);
            }
            double alone = megabytes_a_second(plain_run), ours = megabytes_a_second(multipath_run);
            printf("  %4d KiB, depth %d: %7.1f MB/s, best rail %7.1f, ratio %.2f\n", sizes[i] / KIB, depth, ours, alone,
                   ours / alone);
        }
    }
    set_fault(network->faulty_rail, HEALTHY);
    meet();
    return 0;
}
