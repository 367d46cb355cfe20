/* Rails that are slow, lossy or drop large packets. The tests check where the bytes go, and
 * c-tests/bench/rates.c measures the rates. */
#include "../multipath/traffic.h"
#include "hosts.h"

enum { MIB = 1 << 20 };

static struct side side;
static struct card peer;

/* The server returns when the client's test has ended. */
static bool connect_as_client(int paths)
{
    setenv("DATRAIL_SCHEDULING", "measured", 1);
    unsetenv("DATRAIL_DEMOTION_LIMIT");
    meet();
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, MIB);
    peer = connect_on_all_rails(&side);
    UNTIL(paths_up(&side) == paths);
    meet();
    if (is_server())
        meet();
    return !is_server();
}

static void transfer(bool is_read, int size)
{
    OK(is_read ? READ(side, size, REMOTE(peer.memory, 0, size), 0)
               : WRITE(side, size, REMOTE(peer.memory, 0, size), 0, 0));
    EXPECT_DTO(side.sent, 0, SUCCESS);
}

static uint64_t bytes_on(int rail)
{
    DATRAIL_TRAFFIC traffic = path_of(&side, rail).traffic;

    return traffic.bytes_out + traffic.bytes_in;
}

/* The percentage that a rail carries of 24 MiB, in transfers of two sizes by turns. */
static int share_of(int rail, bool is_read, int size, int other_size)
{
    uint64_t before = bytes_on(rail), total = 0;

    for (; total < 24 * MIB; total += size + other_size) {
        transfer(is_read, size);
        transfer(is_read, other_size);
    }
    return (bytes_on(rail) - before) * 100 / total;
}

/* The rail has a tenth of the other's rate, and equal shares would give it half. */
TEST(a_slow_rail_gets_no_more_than_it_can_carry)
{
    if (!is_server())
        set_rate(1, DEFAULT_MBIT / 10);
    if (!connect_as_client(2))
        return;
    for (int is_read = 0; is_read < 2; is_read++) {
        CHECK(share_of(1, is_read, MIB, MIB) < 25);
        CHECK(share_of(1, is_read, MIB / 8, MIB / 8) < 25);
    }
    meet();
}

TEST(a_third_rail_that_is_much_slower_holds_up_no_mixed_writes)
{
    if (!is_server()) {
        add_rail(2);
        set_rate(2, DEFAULT_MBIT / 25);
    }
    if (!connect_as_client(3))
        return;
    CHECK(share_of(2, false, 8 << 10, 192 << 10) < 10);
    meet();
}

TEST(a_rail_that_has_become_faster_gets_its_share_again)
{
    if (!is_server())
        set_rate(1, DEFAULT_MBIT / 50);
    if (!connect_as_client(2))
        return;
    CHECK(share_of(1, false, MIB / 4, MIB / 4) < 10);
    set_rate(1, DEFAULT_MBIT);
    while (share_of(1, false, MIB / 4, MIB / 4) < 30)
        continue;
    meet();
}

TEST(a_lossy_rail_gets_little)
{
    if (!connect_as_client(2))
        return;
    set_fault(1, LOSES_A_FIFTH);
    CHECK(share_of(1, false, MIB, MIB) < 25);
    meet();
}

/* Only the responder's socket has anything unacknowledged. */
TEST(a_read_leaves_a_rail_that_drops_large_packets)
{
    if (!connect_as_client(2))
        return;
    set_fault(0, DROPS_LARGE_PACKETS);
    transfer(true, MIB / 16);
    CHECK(path_of(&side, 1).is_lead);
    meet();
}

static void expect_failovers(struct side *side, uint64_t count)
{
    DATRAIL_TRAFFIC total;

    OK(datrail_query_traffic(side->ep, &total));
    EQUAL(total.failovers, count);
}

static void the_fast_rail_is_dead_for_a_while(struct side *side)
{
    if (is_server())
        return;
    set_rate(1, DEFAULT_MBIT / 10);
    set_fault(0, DROPS_ALL);
    UNTIL(path_of(side, 1).is_lead);
    set_fault(0, HEALTHY);
    UNTIL(path_of(side, 0).is_lead && path_of(side, 1).is_up);
    await_progress();
    EQUAL(path_of(side, 1).traffic.failovers, 0);
}

static void the_own_rail_degrades_and_recovers(struct side *side)
{
    for (int rail = 1; rail >= 0 && !is_server(); rail--) {
        set_rate(0, rail ? DEFAULT_MBIT / 10 : DEFAULT_MBIT);
        UNTIL(path_of(side, rail).is_lead && paths_up(side) == 2);
        await_progress();
    }
    expect_failovers(side, 0);
    EXPECT_EMPTY(side->adapter->async);
}

TEST(the_primary_path_returns_to_the_fast_rail)
{
    setenv("DATRAIL_SCHEDULING", "measured", 1);
    run_traffic(the_fast_rail_is_dead_for_a_while);
}

TEST(the_primary_path_leaves_a_degraded_rail_and_returns_with_no_failover)
{
    setenv("DATRAIL_SCHEDULING", "measured", 1);
    /* A full queue on the slow rail must not count as a failure here. */
    setenv("DATRAIL_PATH_TIMEOUT", "1800", 1);
    run_traffic(the_own_rail_degrades_and_recovers);
}
