/* Flags, events, and how a multipath connection ends. */
#include "rails.h"

#include <dat2/dat_registry.h>

enum { LARGE = 1 << 20 };

TEST(rails_are_reported_truthfully)
{
    const char *prefix = is_on_tcp() ? "tcp" : "ofa-v2";
    char first[32], second[32];
    DAT_HA_RELATIONSHIP relationship;

    CHECK(rail_count() > 1);
    snprintf(first, sizeof first, "%s-rail0", prefix);
    snprintf(second, sizeof second, "%s-rail1", prefix);
    DAT_PROVIDER_ATTR *provider = &open_adapter()->provider;
    CHECK(provider->supports_multipath && provider->ha_supported && provider->ha_loadbalancing);
    OK(dat_registry_providers_related(first, second, &relationship));
    EQUAL(relationship, DAT_HA_TRUE);
    OK(dat_registry_providers_related(first, "tcp-lo", &relationship));
    EQUAL(relationship, DAT_HA_FALSE);
    setenv("DATRAIL_RAILS", is_on_tcp() ? "rail1" : "rxe1:1", 1);
    CHECK(open_adapter()->provider.supports_multipath);
    setenv("DATRAIL_RAILS", "rail0", 1);
    CHECK(!open_adapter()->provider.supports_multipath);
}

TEST(the_required_flag_needs_two_paths)
{
    struct side side = new_side(open_adapter());
    struct card peer = swap_cards(&side, 0);

    CHECK(rail_count() > 1);
    OK(is_server() ? dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL)
                   : connect_with_flags(&side, &peer, DAT_CONNECT_MULTIPATH_REQUIRED_FLAG));
    EXPECT_CONNECTION(side, ESTABLISHED);
    CHECK(paths_up(&side) > 1);
    meet();

    setenv("DATRAIL_RAILS", "rail0", 1);
    side = new_side(open_adapter());
    FAILS_WITH(connect_with_flags(&side, &peer, DAT_CONNECT_MULTIPATH_REQUIRED_FLAG),
               DAT_MODEL_NOT_SUPPORTED);
}

TEST(the_required_flag_takes_a_peers_standby_rail)
{
    if (is_server())
        setenv("DATRAIL_STANDBY_RAILS", "rail1", 1);
    struct side side = new_side(open_adapter());
    struct card peer = swap_cards(&side, 0);

    OK(is_server() ? dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL)
                   : connect_with_flags(&side, &peer, DAT_CONNECT_MULTIPATH_REQUIRED_FLAG));
    EXPECT_CONNECTION(side, ESTABLISHED);
    meet();
}

/* The server has one rail in some rounds, and multipath switched off in the others. */
TEST(a_peer_without_rails_refuses_the_required_flag_and_serves_the_other)
{
    for (int round = 0; round < 4 && rail_count() > 1; round++) {
        bool is_required = round % 2, is_off = round / 2;

        if (is_server())
            setenv(is_off ? "DATRAIL_MULTIPATH" : "DATRAIL_RAILS", is_off ? "off" : "rail0", 1);
        struct side side = new_side(open_adapter());
        struct card peer = swap_cards(&side, 0);
        OK(is_server() ? dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL)
                       : connect_with_flags(&side, &peer, is_required ? 2 : 1));
        if (is_required && is_server()) {
            EXPECT_CONNECTION(side, ACCEPT_COMPLETION_ERROR);
        } else if (is_required) {
            EXPECT_CONNECTION(side, NON_PEER_REJECTED);
        } else {
            EXPECT_CONNECTION(side, ESTABLISHED);
            OK(READ(side, BUFFER, REMOTE(peer.memory, 0, BUFFER), 1));
            EXPECT_DTO(side.sent, 1, SUCCESS);
            UNTIL(paths_up(&side) == !is_off);
        }
        meet();
    }
}

static struct side side;
static struct card peer;

static void set_up(void)
{
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    peer = connect_on_all_rails(&side);
}

/* Moves the primary path off the IAs' own rail, to one where rkeys have to be translated. */
static void move_the_primary_path(void)
{
    if (!is_server()) {
        set_fault(0, DROPS_ALL);
        UNTIL(path_of(&side, 1).is_lead);
        set_fault(0, HEALTHY);
    }
    UNTIL(path_of(&side, 1).is_lead && paths_up(&side) == rail_count());
    meet();
}

static void expect_one_ending(void)
{
    DAT_EVENT_NUMBER number = next_event(side.connection).event_number;

    CHECK(number == DAT_CONNECTION_EVENT_BROKEN || number == DAT_CONNECTION_EVENT_DISCONNECTED);
    EQUAL(state_of(side.ep), DAT_EP_STATE_DISCONNECTED);
    EXPECT_EMPTY(side.connection);
}

TEST(a_large_write_uses_every_rail)
{
    DATRAIL_TRAFFIC total;

    set_up();
    fill(side.memory.bytes, LARGE, is_server());
    meet();
    for (int i = 0; i < 4 && !is_server(); i++) {
        OK(WRITE(side, LARGE, REMOTE(peer.memory, 0, LARGE), i, 0));
        EXPECT_DTO(side.sent, i, SUCCESS);
    }
    meet();
    CHECK(holds(side.memory.bytes, LARGE, 0));
    OK(datrail_query_traffic(side.ep, &total));
    EQUAL(total.bytes_out, is_server() ? 0 : 4 * LARGE);
    for (int rail = 0; rail < rail_count() && !is_server(); rail++)
        CHECK(path_of(&side, rail).traffic.bytes_out > 0);
    meet();
}

TEST(every_path_carries_the_class_and_heartbeats_have_their_own)
{
    if (!is_server())
        setenv("DATRAIL_QOS", "economy", 1);
    set_up();
    memset(side.memory.bytes, 'A' + is_server(), LARGE / 2);
    for (int rail = 0; rail < rail_count(); rail++) {
        char netdev[32], payload[33] = {0};

        snprintf(netdev, sizeof netdev, "rail%d", rail);
        int capture = open_capture(netdev);
        UNTIL(next_mark(capture, "") == LOW_LATENCY_MARK);
        write_until_it_uses(&side, rail, REMOTE(peer.memory, LARGE / 2, LARGE / 2));
        EQUAL(next_mark(capture, memcpy(payload, side.memory.bytes, 32)), 32);
        close(capture);
        meet();
    }
}

TEST(only_the_program_that_asked_hears_of_paths)
{
    set_up();
    move_the_primary_path();
    if (is_server()) {
        EXPECT_EMPTY(side.adapter->async);
    } else if (rail_count() == 2) {
        EQUAL(EXPECT(side.adapter->async, DAT_HA_DOWN_TO_1).asynch_error_event_data.dat_handle,
              side.ep);
        EXPECT(side.adapter->async, DAT_HA_UP_TO_MULTI_PATH);
    }
    meet();
}

TEST(an_atomic_finds_the_ias_own_rail)
{
    set_up();
    move_the_primary_path();
    OK(dat_ib_post_fetch_and_add(side.ep, 5, LOCAL(side.memory, 8, 8), COOKIE(1),
                                 REMOTE(peer.memory, 0, 8), 0));
    EXPECT_DTO(side.sent, 1, SUCCESS);
    meet();
    EQUAL(*(uint64_t *)side.memory.bytes, 5);
}

TEST(a_bad_key_breaks_it_as_on_one_path)
{
    set_up();
    move_the_primary_path();
    peer.memory.remote_key ^= 1;
    if (!is_server()) {
        OK(WRITE(side, MESSAGE, REMOTE(peer.memory, 0, MESSAGE), 1, 0));
        EXPECT_DTO(side.sent, 1, ERR_REMOTE_ACCESS);
    }
    expect_one_ending();
}

static void send_past_the_region(void)
{
    OK(RECEIVE(side, 0, MESSAGE, 1));
    meet();
    if (!is_server()) {
        OK(SEND(side, LARGE - 8, MESSAGE, 2, 0));
        EXPECT_DTO(side.sent, 2, ERR_LOCAL_PROTECTION);
    }
    expect_one_ending();
    EXPECT_DTO(side.received, 1, ERR_FLUSHED);
}

TEST(a_segment_past_its_region_breaks_it)
{
    setenv("DATRAIL_RECONNECT_TIMEOUT", "3600000", 1);
    set_up();
    send_past_the_region();
}

TEST(a_segment_past_its_region_breaks_one_that_fell_back)
{
    setenv("DATRAIL_MULTIPATH", is_server() ? "off" : "always", 1);
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    connect_to_peer(&side);
    send_past_the_region();
}

TEST(a_freed_region_is_refused_on_every_rail)
{
    set_up();
    move_the_primary_path();
    for (int round = 0; round < 2; round++) {
        if (!is_server()) {
            fill(side.memory.bytes, LARGE, round);
            OK(WRITE(side, LARGE, REMOTE(peer.memory, 0, LARGE), round, 0));
            EQUAL(next_event(side.sent).event_data.dto_completion_event_data.status,
                  round ? DAT_DTO_ERR_REMOTE_ACCESS : DAT_DTO_SUCCESS);
        }
        meet();
        if (is_server() && round == 0)
            OK(dat_lmr_free(side.memory.lmr));
        meet();
    }
    CHECK(!is_server() || holds(side.memory.bytes, LARGE, 0));
    expect_one_ending();
}

TEST(an_rmr_of_the_endpoint_outlives_the_path_that_bound_it)
{
    DAT_RMR_HANDLE rmr;

    set_up();
    struct buffer window = side.memory, theirs;
    if (is_server()) {
        OK(dat_rmr_create_for_ep(side.adapter->pz, &rmr));
        OK(dat_rmr_bind(rmr, window.lmr, LOCAL(window, 0, LARGE), DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA,
                        side.ep, COOKIE(0), 0, &window.remote_key));
        OK(EXPECT(side.sent, DAT_RMR_BIND_COMPLETION_EVENT).rmr_completion_event_data.status);
        OK(dat_ep_post_recv(side.ep, 0, NULL, COOKIE(1), 0));
    }
    exchange(&window, &theirs, sizeof window);
    if (is_server()) {
        EQUAL(EXPECT_DTO(side.received, 1, SUCCESS).rmr_context, window.remote_key);
        CHECK(holds(window.bytes, LARGE, 1));
    } else {
        fill(side.memory.bytes, LARGE, 1);
        set_fault(0, DROPS_ALL);
        OK(WRITE(side, LARGE, REMOTE(theirs, 0, LARGE), 1, 0));
        OK(dat_ep_post_send_with_invalidate(side.ep, 0, NULL, COOKIE(2), 0, DAT_TRUE, theirs.remote_key));
        EXPECT_DTO(side.sent, 1, SUCCESS);
        EXPECT_DTO(side.sent, 2, SUCCESS);
        set_fault(0, HEALTHY);
        UNTIL(paths_up(&side) == rail_count());
    }
    meet();
    if (!is_server()) {
        OK(WRITE(side, 8, REMOTE(theirs, 0, 8), 3, 0));
        EXPECT_DTO(side.sent, 3, ERR_REMOTE_ACCESS);
    }
    expect_one_ending();
}

TEST(a_killed_peer_ends_it_with_one_event)
{
    set_up();
    OK(RECEIVE(side, 0, 8, 1));
    move_the_primary_path();
    if (!is_server())
        _exit(0);
    EQUAL(next_event(side.connection).event_number, event_for_a_dead_peer());
    EXPECT_DTO(side.received, 1, ERR_FLUSHED);
    EXPECT_EMPTY(side.connection);
}

TEST(a_disconnect_during_recovery_ends_it_with_one_event)
{
    set_up();
    OK(RECEIVE(side, 0, 8, 1));
    if (!is_server()) {
        set_fault(0, DROPS_ALL);
        OK(WRITE(side, LARGE, REMOTE(peer.memory, 0, LARGE), 2, 0));
        while (path_of(&side, 0).is_up)
            sched_yield();
        OK(dat_ep_disconnect(side.ep, DAT_CLOSE_ABRUPT_FLAG));
        set_fault(0, HEALTHY);
        EQUAL(next_event(side.sent).event_data.dto_completion_event_data.user_cookie.as_64, 2);
    }
    EXPECT_CONNECTION(side, DISCONNECTED);
    EXPECT_DTO(side.received, 1, ERR_FLUSHED);
    EXPECT_EMPTY(side.connection);
    meet();
}

TEST(it_breaks_when_no_path_returns)
{
    /* The faults drop only what the client sends. The client still receives, and is to give up
     * first. */
    setenv("DATRAIL_RECONNECT_TIMEOUT", is_server() ? "10000" : "1000", 1);
    set_up();
    if (!is_server()) {
        /* This send finds no receive, and so is still outstanding when the rails fail. */
        OK(SEND(side, 0, MESSAGE, 1, 0));
        for (int rail = 0; rail < rail_count(); rail++)
            set_fault(rail, DROPS_ALL);
        EXPECT_DTO(side.sent, 1, ERR_TRANSPORT);
    }
    expect_one_ending();
    for (int rail = 0; rail < rail_count() && !is_server(); rail++)
        set_fault(rail, HEALTHY);
    meet();
}
