/* What two libraries must agree on. */
#include "peer.h"

TEST(private_data_crosses_at_its_limits)
{
    struct side side = new_side(open_adapter());
    /* The qualifier is above 65535, so that both libraries must fold it to the same port. */
    struct card peer = swap_cards(&side, 94001);
    unsigned char data[160];
    int asks = is_on_sockets() ? 68 : 56, rejects = is_on_sockets() ? 68 : 144;
    int accepts = is_on_sockets() ? 68 : 160;
    DAT_CR_PARAM request;

    fill(data, sizeof data, 1);
    if (is_server()) {
        DAT_CR_HANDLE cr = next_request(side.adapter);
        OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
        CHECK(request.private_data_size == asks && holds(request.private_data, asks, 1));
        OK(dat_cr_reject(cr, rejects, data));
        OK(dat_cr_accept(next_request(side.adapter), side.ep, accepts, data));
        EXPECT_CONNECTION(side, ESTABLISHED);
    } else {
        OK(start_connect(&side, &peer, asks, data));
        CHECK(holds(EXPECT_CONNECTION(side, PEER_REJECTED).private_data, rejects, 1));
        side = new_side(side.adapter);
        OK(start_connect(&side, &peer, 0, NULL));
        DAT_CONNECTION_EVENT_DATA answer = EXPECT_CONNECTION(side, ESTABLISHED);
        CHECK(answer.private_data_size >= accepts && holds(answer.private_data, accepts, 1));
    }
    meet();
}

TEST(immediate_data_keeps_its_byte_order)
{
    struct side side = new_side(open_adapter());
    DAT_IB_EXTENSION_EVENT_DATA data;

    OK(RECEIVE(side, 0, 8, 1));
    struct card peer = connect_to_peer(&side);
    OK(dat_ib_post_rdma_write_immed(side.ep, 1, LOCAL(side.memory, 100, 8), COOKIE(2),
                                    REMOTE(peer.memory, 0, 8), 0x01020304, 0));
    DAT_EVENT event = next_event(side.received);
    memcpy(&data, event.event_extension_data, sizeof data);
    EQUAL(data.val.immed.data, 0x01020304);
    EXPECT_DTO(side.sent, 2, SUCCESS);
    meet();
}

TEST(a_peer_that_dies_is_noticed)
{
    struct side side = new_side(open_adapter());

    OK(RECEIVE(side, 0, 8, 1));
    connect_to_peer(&side);
    meet();
    if (!is_server())
        _exit(0);
    DAT_EVENT_NUMBER number = next_event(side.connection).event_number;
    EQUAL(number, event_for_a_dead_peer());
    EXPECT_DTO(side.received, 1, ERR_FLUSHED);
}

TEST(a_peer_that_exits_without_disconnecting_gives_disconnected)
{
    if (is_on_tcp() && getenv("DATRAIL_MULTIPATH"))
        skip("a heartbeat that is unread at the exit resets its socket");
    const char *exiting_library = need(is_server() ? "TEST_PEER_LIBRARY" : "TEST_LIBRARY");
    if (is_on_tcp() && strcmp(exiting_library, "release") == 0)
        skip("the release resets its sockets at the exit");
    struct side side = new_side(open_adapter());

    connect_to_peer(&side);
    meet();
    if (!is_server()) {
        /* Hides the IA from the fixture, which would close it at the exit. */
        side.adapter->ia = NULL;
        exit(0);
    }
    EXPECT_CONNECTION(side, DISCONNECTED);
}

TEST(a_message_is_acknowledged_though_its_receiver_exits_at_once)
{
    struct side side = new_side(open_adapter());

    for (int i = 0; i < 50 && is_server(); i++)
        OK(RECEIVE(side, 0, 8, i));
    connect_to_peer(&side);
    /* Hides the IA from the fixture, which would close it at the exit. */
    side.adapter->ia = NULL;
    for (int i = 0; i < 50; i++) {
        if (is_server()) {
            while (dat_evd_dequeue(side.received, &(DAT_EVENT){0}) != DAT_SUCCESS)
                continue;
        } else {
            OK(SEND(side, 0, 8, i, 0));
            EXPECT_DTO(side.sent, i, SUCCESS);
        }
    }
}

OURS(ipv6_crosses_between_hosts, "ipv6")
{
    bool peer_is_ours = strcmp(need("TEST_PEER_LIBRARY"), "stock") != 0;

    if (!peer_is_ours || !getenv("TEST_HAS_IPV6") || is_on_sockets())
        skip("it needs this library and an adapter with an IPv6 address at both ends");
    setenv("DATRAIL_IP_VERSION", "6", 1);
    struct side side = new_side(open_adapter());
    fill(side.memory.bytes + MESSAGE, MESSAGE, is_server());
    struct card peer = connect_to_peer(&side);
    EQUAL(peer.address.sin6_family, AF_INET6);
    OK(READ(side, MESSAGE, REMOTE(peer.memory, MESSAGE, MESSAGE), 1));
    EXPECT_DTO(side.sent, 1, SUCCESS);
    CHECK(holds(side.memory.bytes, MESSAGE, !is_server()));
    meet();
}
