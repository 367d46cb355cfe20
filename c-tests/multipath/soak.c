/* The tests that the lab runs on their own: one that spoils a rail, and the soak. */
#include "traffic.h"

#include <malloc.h>

static void a_netdev_is_switched_off(struct side *side)
{
    if (is_server())
        return;
    /* Moves the primary path to rail 1 and switches that rail off. Rail 0 must return, for the tests'
     * own socket. */
    cut(side, 0, DROPS_ALL);
    UNTIL(path_of(side, 1).is_lead);
    cut(side, 1, SWITCHED_OFF);
    heal(side, 0);
    await_progress();
}

TEST(exact_when_a_netdev_is_switched_off_for_good)
{
    if (!getenv("TEST_IS_LAST"))
        skip("it runs last, since it spoils a rail");
    run_traffic(a_netdev_is_switched_off);
}

struct usage {
    size_t heap;
    int descriptors, queue_pairs;
};

static struct usage usage(struct side *side)
{
    struct usage now;

    UNTIL(paths_up(side) == rail_count());
    /* A lost path's QPs are destroyed only when its DREQ has been retransmitted and answered. */
    sleep(20);
    now.queue_pairs = queue_pairs();
    now.heap = mallinfo2().uordblks;
    now.descriptors = entries_in("/proc/self/fd");
    printf("figure: heap %zu, descriptors %d, queue pairs %d\n", now.heap, now.descriptors,
           now.queue_pairs);
    return now;
}

/* Takes a second connection through its whole life, from the connect to dat_ep_reset. */
static void reconnect(struct side *other, struct card *peer, int round)
{
    fill(other->memory.bytes + MESSAGE, MESSAGE, round);
    OK(RECEIVE(*other, 0, MESSAGE, 1));
    OK(is_server() ? dat_cr_accept(next_request(other->adapter), other->ep, 0, NULL)
                   : connect_with_flags(other, peer, round % 2 ? DAT_CONNECT_MULTIPATH_FLAG : 0));
    EXPECT_CONNECTION(*other, ESTABLISHED);
    OK(SEND(*other, MESSAGE, MESSAGE, 2, 0));
    EXPECT_DTO(other->sent, 2, SUCCESS);
    EXPECT_DTO(other->received, 1, SUCCESS);
    CHECK(holds(other->memory.bytes, MESSAGE, round));
    meet();
    if (!is_server())
        OK(dat_ep_disconnect(other->ep, DAT_CLOSE_GRACEFUL_FLAG));
    EXPECT_CONNECTION(*other, DISCONNECTED);
    OK(dat_ep_reset(other->ep));
    meet();
}

/* Returns the client's `goes_on` on both nodes. */
static bool agree(bool goes_on)
{
    bool theirs;

    exchange(&goes_on, &theirs, sizeof theirs);
    return is_server() ? theirs : goes_on;
}

/* An EVD opens a descriptor when a wait first finds it empty. Left to chance, that could come after
 * the warm-up and count as growth. */
static void open_descriptors(struct side *side)
{
    DAT_EVD_HANDLE evds[] = {side->sent, side->received, side->connection, side->adapter->requests};

    for (int i = 0; i < COUNT(evds); i++)
        FAILS_WITH(dat_evd_wait(evds[i], 1000, 1, &(DAT_EVENT){0}, &(DAT_COUNT){0}), DAT_TIMEOUT_EXPIRED);
}

static void soak(struct side *side)
{
    static const enum fault kinds[] = {NO_CARRIER, DROPS_ALL, DROPS_ACKNOWLEDGEMENTS};
    enum { WARM_UP = 18, HEAP_JITTER = 32 << 10 };
    int faults = atoi(need("SOAK_FAULTS")), i = -WARM_UP;
    double end = seconds() + atoi(need("SOAK_SECONDS"));
    struct side other = new_side(side->adapter);
    open_descriptors(&other);
    struct card peer = swap_cards(&other, 0);
    struct usage before = {0};

    for (; agree(i < faults || seconds() < end); i++) {
        if (i == 0)
            before = usage(side), meet();
        /* The lab shows only the server's output while it runs. */
        if (i > 0 && i % 20 == 0 && is_server())
            fprintf(stderr, "soak: %d faults\n", i);
        reconnect(&other, &peer, i + WARM_UP);
        if (!is_server()) {
            cut(side, (i + WARM_UP) % rail_count(), kinds[(i + WARM_UP) / rail_count() % COUNT(kinds)]);
            heal(side, (i + WARM_UP) % rail_count());
            settle(side);
            /* Drains the async EVD, whose queued events would otherwise count as growth. */
            for (DAT_EVENT event; dat_evd_dequeue(side->adapter->async, &event) == DAT_SUCCESS;)
                CHECK(event.event_number == DAT_HA_DOWN_TO_1 ||
                      event.event_number == DAT_HA_UP_TO_MULTI_PATH);
        }
    }
    printf("figure: %d faults and reconnects\n", i);
    struct usage after = usage(side);
    CHECK(after.heap <= before.heap + HEAP_JITTER);
    CHECK(after.descriptors <= before.descriptors && after.queue_pairs <= before.queue_pairs);
}

TEST(a_soak_leaves_nothing_behind)
{
    need("SOAK_FAULTS");
    run_traffic(soak);
}
