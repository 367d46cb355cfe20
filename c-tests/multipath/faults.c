/* Traffic stays exact while rails fail. What is printed here is for the benchmark. */
#include "traffic.h"

#include <arpa/inet.h>
#include <malloc.h>

static uint64_t failovers(struct side *side, int rail)
{
    return path_of(side, rail).traffic.failovers;
}

/* Ends the rail's fault, and returns once the rail carries chunks again. */
static void heal(struct side *side, int rail)
{
    set_fault(rail, HEALTHY);
    UNTIL(path_of(side, rail).is_up);
    uint64_t before = path_of(side, rail).traffic.bytes_out;
    UNTIL(path_of(side, rail).traffic.bytes_out > before + 50000);
}

static void cut(struct side *side, int rail, enum fault fault)
{
    uint64_t before = failovers(side, rail);

    set_fault(rail, fault);
    UNTIL(failovers(side, rail) > before);
}

static void each_rail_in_turn(struct side *side, enum fault fault, const char *name)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++) {
        double resumed;

        await_progress();
        longest_stall(&resumed);
        bool was_primary = path_of(side, rail).is_lead;
        cut(side, rail, fault);
        double noticed = seconds();
        await_progress();
        double stall = longest_stall(&resumed);
        /* If the loss was noticed outside the longest stall, all of that is counted as detection. */
        double switched = resumed > noticed && resumed - stall < noticed ? resumed - noticed : 0;
        double healed = seconds();
        heal(side, rail);
        printf("figure: %s, %s: stall %.2f s = detection %.2f + switch-over %.2f; back in %.2f s\n",
               name, was_primary ? "lead" : "other", stall, stall - switched, switched,
               seconds() - healed);
    }
}

static void links_lose_their_carrier(struct side *side)
{
    each_rail_in_turn(side, NO_CARRIER, "no carrier");
}

static void links_are_switched_off(struct side *side)
{
    each_rail_in_turn(side, SWITCHED_OFF, "switched off");
}

static void rails_drop_all(struct side *side)
{
    each_rail_in_turn(side, DROPS_ALL, "drops all");
}

static void rails_drop_acknowledgements(struct side *side)
{
    DATRAIL_TRAFFIC total;

    each_rail_in_turn(side, DROPS_ACKNOWLEDGEMENTS, "drops acknowledgements");
    OK(datrail_query_traffic(side->adapter->ia, &total));
    CHECK(is_server() || (total.failovers >= (unsigned)rail_count() && total.errors == 0));
}

static void rails_flap(struct side *side)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++) {
        for (int flap = 0; flap < 5; flap++) {
            set_fault(rail, flap % 2 ? DROPS_ALL : NO_CARRIER);
            usleep(flap * 150000);
            set_fault(rail, HEALTHY);
            usleep((5 - flap) * 60000);
        }
        heal(side, rail);
    }
}

static void rails_fail_during_recovery(struct side *side)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++) {
        int next = (rail + 1) % rail_count();
        uint64_t before = failovers(side, next);

        /* When the loss of the first rail is detected, the next rail is dead too, but not yet known
         * to be. */
        set_fault(rail, DROPS_ACKNOWLEDGEMENTS);
        usleep(200000);
        set_fault(next, DROPS_ALL);
        UNTIL(failovers(side, next) > before);
        heal(side, rail);
        heal(side, next);
    }
}

static void all_rails_go_down(struct side *side)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++)
        set_fault(rail, NO_CARRIER);
    if (is_server())
        return;
    UNTIL(paths_up(side) == 0);
    sleep(2);
    for (int rail = 0; rail < rail_count(); rail++)
        set_fault(rail, HEALTHY);
    UNTIL(paths_up(side) == rail_count());
    await_progress();
}

#define EXACT_WHILE(script)                                                                        \
    TEST(exact_while_##script)                                                                     \
    {                                                                                              \
        run_traffic(script);                                                                       \
    }

EXACT_WHILE(links_lose_their_carrier)
EXACT_WHILE(rails_drop_all)
EXACT_WHILE(rails_drop_acknowledgements)
EXACT_WHILE(rails_flap)
EXACT_WHILE(rails_fail_during_recovery)
EXACT_WHILE(all_rails_go_down)

TEST(exact_while_links_are_switched_off)
{
    if (!is_on_tcp())
        skip("Soft-RoCE's connection manager never works again on such a link");
    run_traffic(links_are_switched_off);
}

/* Resets the TCP sockets on each rail, as a firewall would. */
static void sockets_are_reset(struct side *side)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++) {
        DATRAIL_PATH path = path_of(side, rail);

        for (int fd = 0; fd < 256; fd++) {
            struct sockaddr_in peer;

            if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
                peer.sin_addr.s_addr == inet_addr(path.remote_address) && fd != peer_socket())
                connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
        }
        UNTIL(failovers(side, rail) > path.traffic.failovers);
        heal(side, rail);
    }
}

TEST(exact_while_sockets_are_reset)
{
    if (!is_on_tcp())
        skip("verbs has no sockets");
    run_traffic(sockets_are_reset);
}

static void a_netdev_is_switched_off(struct side *side)
{
    if (is_server())
        return;
    /* Moves the primary path to rail 1 and switches that rail off. Rail 0 must stay, for the tests'
     * own socket. */
    cut(side, 0, DROPS_ALL);
    heal(side, 0);
    CHECK(path_of(side, 1).is_lead);
    cut(side, 1, SWITCHED_OFF);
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
    FILE *count = popen("rdma resource show qp | grep -c 'type RC'", "r");
    EQUAL(fscanf(count, "%d", &now.queue_pairs), 1);
    pclose(count);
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

static void soak(struct side *side)
{
    static const enum fault kinds[] = {NO_CARRIER, DROPS_ALL, DROPS_ACKNOWLEDGEMENTS};
    enum { WARM_UP = 18, HEAP_JITTER = 32 << 10 };
    int faults = atoi(need("SOAK_FAULTS")), i = -WARM_UP;
    double end = seconds() + atoi(need("SOAK_SECONDS"));
    struct side other = new_side(side->adapter);
    struct card peer = swap_cards(&other, 0);
    struct usage before = {0};

    for (; agree(i < faults || seconds() < end); i++) {
        if (i == 0)
            before = usage(side), meet();
        if (i > 0 && i % 20 == 0 && !is_server())
            fprintf(stderr, "soak: %d of %d faults\n", i, faults);
        reconnect(&other, &peer, i + WARM_UP);
        if (!is_server()) {
            cut(side, (i + WARM_UP) % rail_count(), kinds[(i + WARM_UP) / rail_count() % COUNT(kinds)]);
            heal(side, (i + WARM_UP) % rail_count());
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
