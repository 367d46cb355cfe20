/* Making and closing connections on a slow driver does not disturb one that is in use. These tests
 * need slow-firmware.so, which also checks that the reactor makes no slow call. */
#include "traffic.h"

enum { ENDPOINTS = 100 };

static void need_slow_driver(void)
{
    if (!getenv("FIRMWARE_MS"))
        skip("it runs on its own, with a slow driver");
}

static void many_connect_and_disconnect(struct side *busy)
{
    static struct side sides[ENDPOINTS];
    DAT_EP_ATTR attr = attributes(4);
    struct side shared = new_bare_side(busy->adapter);
    struct card peer = swap_cards(&shared, 0);

    OK(dat_evd_resize(shared.adapter->requests, ENDPOINTS));
    meet();
    for (struct side *side = sides; side < sides + ENDPOINTS; side++) {
        *side = shared;
        OK(dat_ep_create(side->adapter->ia, side->adapter->pz, side->received, side->sent, side->connection, &attr,
                         &side->ep));
        OK(is_server() ? dat_cr_accept(next_request(side->adapter), side->ep, 0, NULL)
                       : connect_with_flags(side, &peer, DAT_CONNECT_MULTIPATH_FLAG));
    }
    for (int i = 0; i < ENDPOINTS; i++)
        EXPECT_CONNECTION(shared, ESTABLISHED);
    for (int i = 0; i < ENDPOINTS; i++)
        UNTIL(paths_up(&sides[i]) == rail_count());
    meet();
    for (int i = 0; i < ENDPOINTS && !is_server(); i++)
        OK(dat_ep_disconnect(sides[i].ep, DAT_CLOSE_ABRUPT_FLAG));
    for (int i = 0; i < ENDPOINTS; i++)
        EXPECT_CONNECTION(shared, DISCONNECTED);
    await_progress();
    for (int rail = 0; rail < rail_count(); rail++)
        EQUAL(path_of(busy, rail).traffic.failovers, 0);
    meet();
}

TEST(on_a_slow_driver_a_hundred_connections_cause_no_failover_on_a_busy_one)
{
    need_slow_driver();
    run_traffic(many_connect_and_disconnect);
}

static void rail_0_loses_its_carrier(struct side *side)
{
    if (is_server())
        return;
    set_fault(0, NO_CARRIER);
    UNTIL(path_of(side, 1).is_lead);
    await_progress();
    set_fault(0, HEALTHY);
    UNTIL(path_of(side, 0).is_up);
}

TEST(on_a_slow_driver_a_failover_is_exact)
{
    need_slow_driver();
    run_traffic(rail_0_loses_its_carrier);
}
