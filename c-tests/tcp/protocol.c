/* Peers that are slow, broken or wrong cost their own connection and nothing else. */
#include "raw_peer.h"

#include <netinet/tcp.h>

enum { LARGE = 32 << 20 };

TEST(a_frame_may_arrive_a_byte_at_a_time)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);
    struct {
        struct frame header;
        unsigned char payload[400];
    } message = {*FRAME(.kind = SEND_FRAME, .length = 400), {0}};

    OK(setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    fill(message.payload, 400, 1);
    OK(RECEIVE(side, 0, MESSAGE, 1));
    for (size_t i = 0; i < sizeof message; i++) {
        EXPECT_EMPTY(side.received);
        /* The last 64 bytes of a message are stored only once all of them have arrived. */
        CHECK(is_zero(side.memory.bytes + 400 - 64, 64));
        put(peer, (char *)&message + i, 1);
    }
    EQUAL(EXPECT_DTO(side.received, 1, SUCCESS).transfered_length, 400);
    CHECK(holds(side.memory.bytes, 400, 1));
}

TEST(a_wrong_frame_breaks_its_connection_only)
{
    const struct frame wrong[] = {
        {.magic = 'G', .version = 'E', .kind = 'T'},
        {.magic = 0xDA, .version = 2, .kind = ACKNOWLEDGE},
        *FRAME(.kind = 99),
        *FRAME(.kind = CONNECT),
        *FRAME(.kind = SEND_FRAME, .length = 0xFFFFFFFF),
        *FRAME(.kind = SEND_FRAME, .sequence = 5),
        *FRAME(.kind = FETCH_ADD, .length = 8),
        *FRAME(.kind = ACKNOWLEDGE, .length = 1),
        *FRAME(.kind = ACKNOWLEDGE, .acknowledged = 2),
        *FRAME(.kind = ACKNOWLEDGE, .acknowledged = 1), /* of a read, with no reply */
        *FRAME(.kind = REPLY, .length = MESSAGE + 1),
        *FRAME(.kind = REPLY, .length = MESSAGE, .sequence = 1),
        *FRAME(.kind = RESUME, .sequence = 7),
    };
    struct side a, b;

    connected_pair(&a, &b);
    for (int i = 0; i < COUNT(wrong); i++) {
        struct side side = new_side(a.adapter);
        int peer = raw_connect(&side);

        OK(READ(side, MESSAGE, REMOTE(side.memory, 0, MESSAGE), 1));
        put_frame(peer, &wrong[i]);
        EXPECT_CONNECTION(side, BROKEN);
        EXPECT_DTO(side.sent, 1, ERR_FLUSHED);
        expect_closed(peer);
    }
    OK(READ(a, MESSAGE, REMOTE(b.memory, 0, MESSAGE), 1));
    EXPECT_DTO(a.sent, 1, SUCCESS);
}

TEST(a_truncated_frame_completes_nothing)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    OK(RECEIVE(side, 0, MESSAGE, 1));
    put_frame(peer, FRAME(.kind = SEND_FRAME, .length = MESSAGE));
    put(peer, "only this", 9);
    close(peer);
    EXPECT_DTO(side.received, 1, ERR_FLUSHED);
    EXPECT_CONNECTION(side, DISCONNECTED);
}

TEST(an_access_that_wraps_around_is_refused)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    put_frame(peer, FRAME(.kind = READ_FRAME, .length = 1u << 31, .key = side.memory.remote_key,
                          .address = ~0ull));
    struct frame fault = get_frame(peer);
    CHECK(fault.kind == FAULT && fault.detail == 1 && fault.acknowledged == 0);
    EXPECT_CONNECTION(side, BROKEN);
    EXPECT(side.adapter->async, DAT_ASYNC_ERROR_EP_BROKEN);
}

TEST(a_peer_cannot_queue_reads_without_end)
{
    struct side side = new_side(open_adapter());
    struct buffer source = new_buffer(side.adapter, LARGE);
    int peer = raw_connect(&side);
    struct frame reads[70];

    for (int i = 0; i < COUNT(reads); i++)
        reads[i] = *FRAME(.kind = READ_FRAME, .length = LARGE, .sequence = i, AT(source));
    put(peer, reads, sizeof reads);
    EXPECT_CONNECTION(side, BROKEN);
}

TEST(a_peer_that_stops_reading_is_given_up)
{
    setenv("DATRAIL_PEER_TIMEOUT", "2000", 1);
    struct side side = new_side(open_adapter());

    raw_connect(&side);
    side.memory = new_buffer(side.adapter, LARGE);
    OK(SEND(side, 0, LARGE, 1, 0));
    expect_service(side.adapter, 0);
    EXPECT_DTO(side.sent, 1, ERR_TRANSPORT);
    EXPECT_CONNECTION(side, BROKEN);
}

TEST(a_region_freed_during_a_write_is_touched_no_more)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);
    unsigned char half[MESSAGE];

    fill(half, MESSAGE, 1);
    put_frame(peer, FRAME(.kind = WRITE_FRAME, .length = 2 * MESSAGE, AT(side.memory)));
    put(peer, half, MESSAGE);
    UNTIL(__atomic_load_n(&side.memory.bytes[MESSAGE - 1], __ATOMIC_ACQUIRE));
    OK(dat_lmr_free(side.memory.lmr));
    put(peer, half, MESSAGE);
    EQUAL(get_frame(peer).kind, FAULT);
    CHECK(is_zero(side.memory.bytes + MESSAGE, MESSAGE));
}

TEST(a_region_freed_during_a_read_gives_no_more_away)
{
    struct side side = new_side(open_adapter());
    struct buffer source = new_buffer(side.adapter, LARGE), got = new_buffer(side.adapter, LARGE);
    int peer = raw_connect(&side);

    put_frame(peer, FRAME(.kind = READ_FRAME, .length = LARGE, AT(source)));
    EQUAL(get_frame(peer).kind, REPLY);
    OK(dat_lmr_free(source.lmr));
    memset(source.bytes, 'S', LARGE);
    get(peer, got.bytes, LARGE);
    CHECK(is_zero(got.bytes, LARGE));
    struct frame fault = get_frame(peer);
    CHECK(fault.kind == FAULT && fault.detail == 1 && fault.acknowledged == 0);
}

TEST(a_region_freed_during_a_send_fails_it)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    side.memory = new_buffer(side.adapter, LARGE);
    OK(SEND(side, 0, LARGE, 1, 0));
    OK(dat_lmr_free(side.memory.lmr));
    expect_closed(peer);
    EXPECT_DTO(side.sent, 1, ERR_LOCAL_PROTECTION);
}

TEST(a_paused_send_is_sent_again_when_resumed)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);
    unsigned char payload[8];

    for (int i = 0; i < 2; i++) {
        fill(side.memory.bytes, 8, i);
        OK(SEND(side, 0, 8, i, 0));
    }
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 2; i++) {
            EQUAL(get_frame(peer).sequence, i);
            get(peer, payload, 8);
            CHECK(holds(payload, 8, i));
        }
        put_frame(peer, round ? FRAME(.kind = ACKNOWLEDGE, .acknowledged = 2) : FRAME(.kind = PAUSE));
        if (round == 0)
            put_frame(peer, FRAME(.kind = RESUME));
    }
    EXPECT_DTO(side.sent, 0, SUCCESS);
    EXPECT_DTO(side.sent, 1, SUCCESS);
}

TEST(a_peer_that_stops_within_a_message_gives_a_shared_receive_back)
{
    setenv("DATRAIL_PEER_TIMEOUT", "1000", 1);
    struct side side = new_bare_side(open_adapter());
    DAT_SRQ_HANDLE srq;

    OK(dat_srq_create(side.adapter->ia, side.adapter->pz, &(DAT_SRQ_ATTR){1, 1, 0}, &srq));
    OK(dat_srq_post_recv(srq, 1, LOCAL(side.memory, 0, MESSAGE), COOKIE(1)));
    OK(dat_ep_create_with_srq(side.adapter->ia, side.adapter->pz, side.received, side.sent,
                              side.connection, srq, NULL, &side.ep));
    put_frame(raw_connect(&side), FRAME(.kind = SEND_FRAME, .length = MESSAGE));
    EXPECT_DTO(side.received, 1, ERR_FLUSHED);
    EXPECT_CONNECTION(side, BROKEN);
}

TEST(a_send_takes_turns_with_replies)
{
    struct side side = new_side(open_adapter());
    struct buffer source = new_buffer(side.adapter, LARGE);
    int peer = raw_connect(&side);

    for (int i = 0; i < 2; i++)
        put_frame(peer, FRAME(.kind = READ_FRAME, .length = LARGE, .sequence = i, AT(source)));
    EQUAL(get_frame(peer).kind, REPLY);
    OK(SEND(side, 0, 8, 1, 0));
    get(peer, source.bytes, LARGE);
    EQUAL(get_frame(peer).kind, SEND_FRAME);
}

TEST(a_graceful_disconnect_ends_though_one_dequeue_took_its_acknowledgements)
{
    enum { WRITES = 40 };

    setenv("DATRAIL_DRAIN_TIMEOUT", "3600000", 1);
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    for (int i = 0; i < WRITES; i++)
        OK(dat_ep_post_rdma_write(side.ep, 0, NULL, COOKIE(i), NULL, 0));
    OK(dat_ep_disconnect(side.ep, DAT_CLOSE_GRACEFUL_FLAG));
    put_frame(peer, FRAME(.kind = ACKNOWLEDGE, .acknowledged = WRITES + 1));
    UNTIL(dat_evd_dequeue(side.sent, &(DAT_EVENT){0}) == DAT_SUCCESS);
    EXPECT_CONNECTION(side, DISCONNECTED);
}
