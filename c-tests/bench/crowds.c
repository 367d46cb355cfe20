/* What multipath costs a job with many connections, and how soon it fails over, each beside plain
 * connections. As `crowds` it runs on TCP, between two network namespaces. As `lab-crowds` it runs on
 * verbs, on each of the lab's nodes.
 *
 *   crowds MEASURE    a number, from 0; the exit status is 77 after the last
 */
#include "../multipath/crowd.h"

#include <malloc.h>
#include <stdatomic.h>

enum { KIB = 1 << 10 };

static struct adapter *open_with(const char *multipath)
{
    setenv("DATRAIL_MULTIPATH", multipath, 1);
    return open_adapter();
}

static double cpu_seconds(void)
{
    return seconds_on(CLOCK_PROCESS_CPUTIME_ID);
}

static double sum_of_both(double ours)
{
    double theirs;

    exchange(&ours, &theirs, sizeof theirs);
    return ours + theirs;
}

static long packets(void)
{
    return number_from("cat /sys/class/net/rail[01]/statistics/tx_packets | awk '{n += $1} END {print n}'");
}

static double heap(void)
{
    struct mallinfo2 now = mallinfo2();

    return now.uordblks + now.hblkhd;
}

/* Returns the time at which this process last worked, once it has been idle for a while. */
static double await_calm(void)
{
    double worked = seconds();

    for (double before = cpu_seconds(); seconds() < worked + 0.3; before = cpu_seconds()) {
        usleep(10000);
        if (cpu_seconds() - before > 0.002)
            worked = seconds();
    }
    return worked;
}

/* The time to set up includes what the library does after the last event. TCP's keepalives, which
 * plain connections have too, begin only after the time measured. */
static void idle(int count, const char *multipath, DAT_CONNECT_FLAGS flags)
{
    struct crowd crowd = new_crowd(open_with(multipath), count, false);
    double memory = heap(), start = seconds(), cpu = cpu_seconds();

    connect_crowd(&crowd, flags);
    double setup = await_calm() - start;
    cpu = sum_of_both(cpu_seconds() - cpu);
    memory = heap() - memory;
    int held = queue_pairs();
    long sent = packets();
    double idle_cpu = cpu_seconds();
    sleep(2);
    idle_cpu = cpu_seconds() - idle_cpu;
    sent = packets() - sent;
    if (!is_server())
        printf("%5d idle, %-6s: %.2f QPs, %4.1f kB, %5.0f us and %5.0f us of CPU each; then %.2f%% CPU, %ld packets/s\n",
               count, flags ? "eager" : strcmp(multipath, "always") ? "plain" : "lazy", (double)held / count, memory / count / 1000, setup / count * 1e6,
               cpu / count * 1e6, idle_cpu / 2 * 100, sent / 2);
    meet();
}

static struct side busy;
static struct card busy_peer;
static int busy_size;
static _Atomic double longest_gap;
static atomic_bool is_stopping;

static void *write_on(void *unused)
{
    enum { DEPTH = 4 };
    double last = seconds();

    for (int posted = 0, completed = 0; !is_stopping || completed < posted; completed++) {
        for (; !is_stopping && posted < completed + DEPTH; posted++)
            OK(WRITE(busy, busy_size, REMOTE(busy_peer.memory, 0, busy_size), posted, 0));
        if (completed == posted)
            break;
        EXPECT_DTO(busy.sent, completed, SUCCESS);
        if (seconds() - last > longest_gap)
            longest_gap = seconds() - last;
        last = seconds();
    }
    return unused;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The longest gap between two completions, when the primary path's rail drops all packets. */
static void stall(int size)
{
    enum { FAULTS = 9 };
    double stalls[FAULTS];
    pthread_t writer;

    setenv("DATRAIL_DEMOTION_LIMIT", "300", 1);
    busy = new_side(open_adapter());
    busy.memory = new_buffer(busy.adapter, size);
    busy_size = size;
    busy_peer = connect_on_all_rails(&busy);
    if (!is_server()) {
        OK(pthread_create(&writer, NULL, write_on, NULL));
        for (int i = 0; i < FAULTS; i++) {
            settle(&busy);
            usleep(2000000 + i * 11000);
            longest_gap = 0;
            cut(&busy, 0, DROPS_ALL);
            UNTIL(path_of(&busy, 1).is_lead);
            usleep(200000);
            stalls[i] = longest_gap * 1000;
            set_fault(0, HEALTHY);
        }
        is_stopping = true;
        OK(pthread_join(writer, NULL));
        qsort(stalls, FAULTS, sizeof *stalls, compare);
        printf("stall with writes of %d bytes: median %.0f ms, from %.0f to %.0f; %lu failovers for %d faults\n", size,
               stalls[FAULTS / 2], stalls[0], stalls[FAULTS - 1], (unsigned long)(failovers(&busy, 0) + failovers(&busy, 1)), FAULTS);
    }
    meet();
}

/* Both sides register a buffer, the client writes it and says so, and both free it. Returns the CPU
 * seconds of both, for each message. */
static double register_for_each(struct side *side, int messages)
{
    enum { SIZE = 128 * KIB };
    static unsigned char bytes[SIZE];
    struct buffer *told = (struct buffer *)side->memory.bytes;
    double cpu = cpu_seconds();

    for (int i = 0; i < messages; i++) {
        struct buffer own = {.bytes = bytes};

        OK(dat_lmr_create(side->adapter->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = bytes}, SIZE,
                          side->adapter->pz, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &own.lmr, &own.local_key,
                          &own.remote_key, NULL, NULL));
        told[1] = own;
        if (is_server())
            OK(SEND(*side, sizeof own, sizeof own, 1, 0));
        EXPECT_DTO(side->received, 0, SUCCESS);
        OK(RECEIVE(*side, 0, sizeof own, 0));
        if (!is_server()) {
            OK(dat_ep_post_rdma_write(side->ep, 1, LOCAL(own, 0, SIZE), COOKIE(0), REMOTE(*told, 0, SIZE),
                                      DAT_COMPLETION_SUPPRESS_FLAG));
            OK(SEND(*side, sizeof own, 8, 1, 0));
        }
        EXPECT_DTO(side->sent, 1, SUCCESS);
        OK(dat_lmr_free(own.lmr));
    }
    return sum_of_both(cpu_seconds() - cpu) / messages;
}

static void registrations(void)
{
    enum { ROUNDS = 7 };
    struct side sides[2];
    double costs[2][ROUNDS];

    /* Spinning would count the time that the data is on its way. */
    setenv("DATRAIL_WAIT_SPIN", "0", 1);
    for (int i = 0; i < 2; i++) {
        sides[i] = new_side(open_with(i ? "always" : "off"));
        OK(RECEIVE(sides[i], 0, sizeof(struct buffer), 0));
        connect_to_peer(&sides[i]);
    }
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < 2; i++)
            costs[i][round] = register_for_each(&sides[i], is_on_tcp() ? 2000 : 50) * 1e6;
    for (int i = 0; i < 2; i++)
        qsort(costs[i], ROUNDS, sizeof **costs, compare);
    if (!is_server())
        printf("register, write 128 KiB, free: %.0f us of CPU, plain %.0f, ratio %.2f\n", costs[1][ROUNDS / 2],
               costs[0][ROUNDS / 2], costs[1][ROUNDS / 2] / costs[0][ROUNDS / 2]);
}

/* The MB/s of 32 connections with one write of 32 KiB outstanding on each, after two seconds. */
static double small_writes(const char *multipath)
{
    enum { SIZE = 32 * KIB, WARM_UP = 2, DURATION = 4 };
    struct crowd crowd = new_crowd(open_with(multipath), 32, false);
    double bytes = 0;

    connect_crowd(&crowd, 0);
    double start = seconds() + WARM_UP;
    for (int i = 0, outstanding = 0; !is_server() && (i < crowd.count || outstanding > 0); i++) {
        int number = i;

        if (i >= crowd.count) {
            DAT_DTO_COMPLETION_EVENT_DATA dto = next_event(crowd.side.sent).event_data.dto_completion_event_data;

            EQUAL(dto.status, DAT_DTO_SUCCESS);
            number = dto.user_cookie.as_64;
            outstanding--;
        }
        if (seconds() < start + DURATION) {
            bytes += seconds() > start ? SIZE : 0;
            OK(WRITE(*member(&crowd, number), SIZE, REMOTE(crowd.peer.memory, 0, SIZE), number, 0));
            outstanding++;
        }
    }
    meet();
    return bytes / DURATION / 1e6;
}

static void spreading(void)
{
    setenv("DATRAIL_PRIMARY", "spread", 1);
    double plain = small_writes("off"), spread = small_writes("always");
    if (!is_server())
        printf("32 connections, 32 KiB, spread: %.1f MB/s, plain %.1f, ratio %.2f\n", spread, plain, spread / plain);
}

static void set_rates(int mbit)
{
    for (int rail = 0; rail < 2 && !is_server(); rail++)
        set_rate(rail, mbit);
    meet();
}

int main(int argc, char **argv)
{
    int measure = argc == 2 ? atoi(argv[1]) : -1;

    /* mallinfo2 does not see the library's private heap. */
    if (measure < 5)
        setenv("DATRAIL_ALLOCATOR", "libc", 1);
    prepare_hosts();
    set_rates(measure < 5 || measure == 7 ? 0 : is_on_tcp() ? 200 : 40);
    switch (measure) {
    case 0 ... 2:
        idle(1000, measure == 1 ? "always" : "flag", measure == 2 ? DAT_CONNECT_MULTIPATH_FLAG : 0);
        break;
    case 3 ... 4:
        if (is_on_tcp())
            idle(10000, measure == 4 ? "always" : "flag", 0);
        break;
    case 5 ... 6:
        stall(measure == 5 ? 8 : 256 * KIB);
        break;
    case 7:
        registrations();
        break;
    case 8:
        spreading();
        break;
    default:
        return SKIPPED;
    }
    fflush(stdout);
    /* The kernel frees the connections faster than dat_ia_close would. */
    _exit(0);
}
