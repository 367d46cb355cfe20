/* Outages that a connection outlives, and how it ends when it does not. */
#include "hosts.h"

static struct side side;
static struct card peer;

static void set_up(void)
{
    side = new_side(open_adapter());
    peer = connect_on_all_rails(&side);
}

static void add_one(int cookie)
{
    OK(dat_ib_post_fetch_and_add(side.ep, 1, LOCAL(side.memory, 8 * cookie, 8), COOKIE(cookie),
                                 REMOTE(peer.memory, 0, 8), 0));
}

TEST(atomics_whose_answers_are_lost_with_a_rail_are_exact)
{
    enum { ATOMICS = 4 };
    set_up();
    volatile uint64_t *words = (uint64_t *)side.memory.bytes;

    /* The server's atomics arrive, and the client's answers are dropped for good. */
    if (!is_server())
        set_fault(0, DROPS_ALL);
    meet();
    for (int i = 1; i <= ATOMICS && is_server(); i++)
        add_one(i);
    for (int i = 1; i <= ATOMICS && is_server(); i++) {
        EXPECT_DTO(side.sent, i, SUCCESS);
        EQUAL(words[i], i - 1);
    }
    if (is_server()) {
        add_one(0);
        EXPECT_DTO(side.sent, 0, SUCCESS);
        EQUAL(words[0], ATOMICS);
    }
    meet();
    CHECK(is_server() || words[0] == ATOMICS + 1);
}

static void write_once(void)
{
    OK(WRITE(side, MESSAGE, REMOTE(peer.memory, 0, MESSAGE), 1, 0));
}

TEST(resets_on_one_rail_and_then_the_other_are_waited_out)
{
    set_up();
    for (int rail = 0; rail < 2 && !is_server(); rail++) {
        filter_rail(rail, "tcp flags & rst == 0 reject with tcp reset");
        write_once();
        UNTIL(path_of(&side, rail).traffic.failovers > 0);
        if (rail == 0)
            EXPECT_DTO(side.sent, 1, SUCCESS);
    }
    if (!is_server()) {
        /* Two refused joins would mean that the peer has gone, were it not for the resets. */
        uint64_t errors = path_of(&side, 1).traffic.errors;
        UNTIL(path_of(&side, 1).traffic.errors > errors + 2);
        set_fault(1, HEALTHY);
        EXPECT_DTO(side.sent, 1, SUCCESS);
    }
    meet();
    EXPECT_EMPTY(side.connection);
    meet();
}

/* Heartbeats pass, so the client can tell the server that it gives up. */
TEST(a_break_is_broken_at_both_ends_while_they_can_talk)
{
    if (!is_server()) {
        setenv("DATRAIL_RECONNECT_TIMEOUT", "1500", 1);
        setenv("DATRAIL_PEER_TIMEOUT", "1000", 1);
    }
    set_up();
    if (!is_server()) {
        for (int rail = 0; rail < 2; rail++)
            set_fault(rail, DROPS_LARGE_PACKETS);
        OK(WRITE(side, BUFFER, REMOTE(peer.memory, 0, BUFFER), 1, 0));
        EXPECT_DTO(side.sent, 1, ERR_TRANSPORT);
    }
    EXPECT_CONNECTION(side, BROKEN);
    meet();
}

/* The client's FINs arrive when the rails return, before the server has given up. */
TEST(a_break_is_broken_at_both_ends_after_an_outage)
{
    setenv("DATRAIL_RECONNECT_TIMEOUT", is_server() ? "5000" : "3500", 1);
    set_up();
    for (int rail = 0; rail < 2 && !is_server(); rail++)
        set_fault(rail, DROPS_ALL);
    EXPECT_CONNECTION(side, BROKEN);
    for (int rail = 0; rail < 2 && !is_server(); rail++)
        set_fault(rail, HEALTHY);
    meet();
}

TEST(a_disconnect_is_neither_a_lost_path_nor_a_failover)
{
    DATRAIL_TRAFFIC total;

    capture_log("warn");
    /* A pause of this machine's must not cost a path. */
    setenv("DATRAIL_PATH_TIMEOUT", "10000", 1);
    side = new_side(open_adapter());
    for (int round = 0; round < 40; round++) {
        OK(RECEIVE(side, 0, 8, 1));
        connect_on_all_rails(&side);
        if (is_server() == round % 2)
            OK(dat_ep_disconnect(side.ep, DAT_CLOSE_GRACEFUL_FLAG));
        EXPECT_CONNECTION(side, DISCONNECTED);
        EXPECT_DTO(side.received, 1, ERR_FLUSHED);
        OK(datrail_query_traffic(side.adapter->ia, &total));
        EQUAL(total.failovers, 0);
        OK(dat_ep_reset(side.ep));
    }
    CHECK(!log_has("is lost"));
    meet();
}

/* The server sees another address than the client has, and so cannot tell which request a locate means. */
TEST(a_program_behind_a_nat_that_is_slow_to_accept_gets_one_request)
{
    if (!is_server())
        run_on(CLIENT, "ip address add 198.18.0.3/24 dev rail0; ip address add 198.18.1.3/24 dev rail1;"
                       "nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; };"
                       "add rule ip nat out oifname rail0 snat to 198.18.0.3;"
                       "add rule ip nat out oifname rail1 snat to 198.18.1.3'");
    meet();
    side = new_side(open_adapter());
    peer = swap_cards(&side, 0);
    if (is_server()) {
        DAT_CR_HANDLE cr = next_request(side.adapter);

        sleep(1);
        EXPECT_EMPTY(side.adapter->requests);
        OK(dat_cr_accept(cr, side.ep, 0, NULL));
    } else {
        OK(connect_with_flags(&side, &peer, DAT_CONNECT_MULTIPATH_FLAG));
    }
    EXPECT_CONNECTION(side, ESTABLISHED);
    meet();
}
