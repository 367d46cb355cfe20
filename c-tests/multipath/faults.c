/* Traffic stays exact while rails fail. What is printed here is for the benchmark. */
#include "traffic.h"

#include <arpa/inet.h>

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
        settle(side);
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
        settle(side);
    }
}

static void rails_fail_during_recovery(struct side *side)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++) {
        int next = (rail + 1) % rail_count();

        /* When the loss of the first rail is detected, the next rail is dead too, but not yet known
         * to be. */
        set_fault(rail, DROPS_ACKNOWLEDGEMENTS);
        usleep(200000);
        set_fault(next, DROPS_ALL);
        /* That is no failover if the primary path is just moving back, and has drained the next rail. */
        UNTIL(!path_of(side, next).is_up);
        heal(side, rail);
        heal(side, next);
        settle(side);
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

/* Resets the library's TCP sockets to an address, as a firewall would. */
static void reset_sockets(const char *address)
{
    for (int fd = 0; fd < 256; fd++) {
        struct sockaddr_in peer;

        if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
            peer.sin_addr.s_addr == inet_addr(address) && fd != peer_socket())
            connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    }
}

static void sockets_are_reset(struct side *side)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++) {
        DATRAIL_PATH path = path_of(side, rail);

        do
            reset_sockets(path.remote_address);
        while (!await_failover(side, rail, path.traffic.failovers));
        heal(side, rail);
        settle(side);
    }
}

TEST(exact_while_sockets_are_reset)
{
    if (!is_on_tcp())
        skip("verbs has no sockets");
    run_traffic(sockets_are_reset);
}
