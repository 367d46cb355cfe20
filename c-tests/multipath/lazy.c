/* Connections under multipath=always, which hold one QP until they need more. */
#include "rails.h"

enum { LARGE = 1 << 20 };

static struct side side;
static struct card peer;

/* Returns once the connection has closed its control QP. */
static void connect_and_suspend(void)
{
    capture_log("datrail::multipath=debug");
    setenv("DATRAIL_MULTIPATH", "always", 1);
    mend_rails();
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    peer = connect_to_peer(&side);
    UNTIL(log_has("is suspended") && queue_pairs() == 1);
    meet();
}

static void post_message(int number)
{
    fill(side.memory.bytes + number * MESSAGE, MESSAGE, number);
    OK(SEND(side, number * MESSAGE, MESSAGE, number, 0));
}

static void expect_message(int number)
{
    EXPECT_DTO(side.received, number, SUCCESS);
    CHECK(holds(side.memory.bytes + number * MESSAGE, MESSAGE, number));
}

TEST(a_lazy_connection_gets_its_paths_for_a_large_write_and_gives_them_back)
{
    setenv("DATRAIL_IDLE_TIMEOUT", "1000", 1);
    /* A pause of this machine's must not look like a silent rail. */
    setenv("DATRAIL_PATH_TIMEOUT", "30000", 1);
    connect_and_suspend();
    for (int writer = 0; writer < 2; writer++) {
        bool writes = is_server() == writer;

        if (!writes)
            OK(RECEIVE(side, MESSAGE, MESSAGE, 1));
        meet();
        if (writes)
            post_message(1), EXPECT_DTO(side.sent, 1, SUCCESS);
        else
            expect_message(1);
        EQUAL(queue_pairs(), 1);
        EQUAL(paths_up(&side), 1);
        meet();
        if (writes) {
            fill(side.memory.bytes, LARGE, 5 + writer);
            for (bool is_used = false; !is_used;) {
                OK(WRITE(side, LARGE, REMOTE(peer.memory, 0, LARGE), 2, 0));
                EXPECT_DTO(side.sent, 2, SUCCESS);
                is_used = paths_up(&side) == 2 && path_of(&side, 1).traffic.bytes_out > 0;
            }
        }
        meet();
        CHECK(writes || holds(side.memory.bytes, LARGE, 5 + writer));
        UNTIL(queue_pairs() == 1);
        EQUAL(failovers(&side, 0), 0);
        meet();
    }
}

/* The client's packets are dropped. So its messages do not arrive, and the server's do, but are not
 * acknowledged. */
static void fail_over_with_a_sender(bool is_sender)
{
    enum { MESSAGES = 4 };

    connect_and_suspend();
    for (int i = 0; i <= MESSAGES && !is_sender; i++)
        OK(RECEIVE(side, i * MESSAGE, MESSAGE, i));
    meet();
    if (!is_server())
        set_fault(0, DROPS_ALL);
    meet_despite_faults();
    for (int i = 0; i < MESSAGES && is_sender; i++)
        post_message(i);
    for (int i = 0; i < MESSAGES; i++)
        is_sender ? (void)EXPECT_DTO(side.sent, i, SUCCESS) : expect_message(i);
    UNTIL(!path_of(&side, 0).is_up && paths_up(&side) > 0 && path_of(&side, 1).is_lead);
    meet_despite_faults();
    if (!is_server())
        set_fault(0, HEALTHY);
    meet();
    EXPECT_EMPTY(side.received);
    EXPECT_EMPTY(side.connection);
    meet();
}

TEST(a_lazy_connection_fails_over_when_the_side_that_connected_notices)
{
    fail_over_with_a_sender(!is_server());
}

TEST(a_lazy_connection_fails_over_when_the_side_that_accepted_notices)
{
    fail_over_with_a_sender(is_server());
}

TEST(a_lazy_connection_joins_its_paths_for_the_bind_of_an_rmr)
{
    DAT_RMR_HANDLE rmr;

    connect_and_suspend();
    struct buffer window = side.memory, theirs;
    if (is_server()) {
        OK(dat_rmr_create_for_ep(side.adapter->pz, &rmr));
        OK(dat_rmr_bind(rmr, window.lmr, LOCAL(window, 0, MESSAGE), DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA,
                        side.ep, COOKIE(0), 0, &window.remote_key));
        OK(EXPECT(side.sent, DAT_RMR_BIND_COMPLETION_EVENT).rmr_completion_event_data.status);
    }
    exchange(&window, &theirs, sizeof window);
    if (!is_server()) {
        OK(WRITE(side, MESSAGE, REMOTE(theirs, 0, MESSAGE), 1, 0));
        EXPECT_DTO(side.sent, 1, SUCCESS);
    }
    meet();
}

TEST(either_side_can_have_a_connection_get_its_paths_at_once)
{
    setenv("DATRAIL_MULTIPATH", "always", 1);
    mend_rails();
    for (int eager = 0; eager < 2; eager++) {
        setenv("DATRAIL_EXTRA_PATHS", is_server() == eager ? "eager" : "auto", 1);
        side = new_side(open_adapter());
        connect_to_peer(&side);
        UNTIL(paths_up(&side) == rail_count());
        meet();
    }
}

TEST(a_connection_with_a_flag_can_be_made_lazy)
{
    capture_log("datrail::multipath=debug");
    setenv("DATRAIL_EXTRA_PATHS", "lazy", 1);
    mend_rails();
    side = new_side(open_adapter());
    peer = swap_cards(&side, 0);
    OK(is_server() ? dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL)
                   : connect_with_flags(&side, &peer, DAT_CONNECT_MULTIPATH_FLAG));
    EXPECT_CONNECTION(side, ESTABLISHED);
    UNTIL(log_has("is suspended") && queue_pairs() == 1);
    meet();
}
