/* Senders that are ahead of their peer's receives. */
#include "raw_peer.h"

#include <linux/tcp.h>

enum { SIZE = 8192, SENDS = 1000, LARGE = 1 << 20 };

/* What this process's TCP sockets have received, with each segment's TCP and IP headers. */
static uint64_t bytes_on_the_wire(void)
{
    enum { HEADERS = 52, DESCRIPTORS = 256 };
    uint64_t total = 0;

    if (getenv("UNDER_QEMU"))
        skip("qemu-user returns only 4 bytes of TCP_INFO");
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++) {
        struct tcp_info info;

        if (getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0)
            total += info.tcpi_bytes_received + (uint64_t)HEADERS * info.tcpi_segs_in;
    }
    return total;
}

/* Queues every message, and then posts one receive at a time. With `has_writes`, half of each
 * message's bytes go in a write behind it. */
static void send_to_a_slow_receiver(bool has_srq, bool has_writes)
{
    struct adapter *adapter = open_adapter();
    DAT_EP_ATTR attr = attributes(2 * SENDS);
    struct side a = new_side_with(adapter, &attr), b = new_bare_side(adapter);
    struct buffer source = new_buffer(adapter, SENDS * SIZE);
    int size = has_writes ? SIZE / 2 : SIZE;
    DAT_SRQ_HANDLE srq = NULL;

    if (has_srq)
        OK(dat_srq_create(adapter->ia, adapter->pz, &(DAT_SRQ_ATTR){1, 1, 0}, &srq));
    OK(has_srq ? dat_ep_create_with_srq(adapter->ia, adapter->pz, b.received, b.sent, b.connection,
                                        srq, NULL, &b.ep)
               : dat_ep_create(adapter->ia, adapter->pz, b.received, b.sent, b.connection, NULL, &b.ep));
    join(&a, &b);
    for (int i = 0; i < SENDS; i++) {
        fill(source.bytes + i * SIZE, size, i);
        OK(dat_ep_post_send(a.ep, 1, LOCAL(source, i * SIZE, size), COOKIE(i), 0));
        if (has_writes)
            OK(WRITE(a, size, REMOTE(b.memory, SIZE, size), i, DAT_COMPLETION_SUPPRESS_FLAG));
    }
    for (int i = 0; i < SENDS; i++) {
        usleep(2000);
        OK(has_srq ? dat_srq_post_recv(srq, 1, LOCAL(b.memory, 0, SIZE), COOKIE(i)) : RECEIVE(b, 0, SIZE, i));
        EXPECT_DTO(b.received, i, SUCCESS);
        CHECK(holds(b.memory.bytes, size, i));
    }
    for (int i = 0; i < SENDS; i++)
        EXPECT_DTO(a.sent, i, SUCCESS);
    double ratio = (double)bytes_on_the_wire() / (SENDS * SIZE);
    printf("figure: %.3f times the payload\n", ratio);
    CHECK(ratio > 1 && ratio < 1.2);
}

TEST(sends_to_a_slow_receiver_cross_the_wire_about_once)
{
    send_to_a_slow_receiver(false, false);
}

TEST(sends_to_a_slow_srq_cross_the_wire_about_once)
{
    send_to_a_slow_receiver(true, false);
}

TEST(writes_behind_sends_to_a_slow_receiver_cross_the_wire_about_once)
{
    send_to_a_slow_receiver(false, true);
}

static void expect_large_send(int peer, uint32_t sequence)
{
    static unsigned char payload[LARGE];
    struct frame frame = get_frame(peer);

    EQUAL(frame.kind, SEND_FRAME);
    EQUAL(frame.sequence, sequence);
    get(peer, payload, LARGE);
}

/* Posts three sends that each exceed the window, and drops the first. */
static int drop_a_large_send(struct side *side)
{
    *side = new_side(open_adapter());
    struct buffer source = new_buffer(side->adapter, LARGE);
    int peer = raw_connect(side);

    for (int i = 0; i < 3; i++)
        OK(dat_ep_post_send(side->ep, 1, LOCAL(source, 0, LARGE), COOKIE(i), 0));
    expect_large_send(peer, 0);
    return peer;
}

TEST(a_peer_that_does_not_offer_to_answer_probes_gets_none)
{
    struct side side;
    int peer = drop_a_large_send(&side);

    put_frame(peer, FRAME(.kind = PAUSE));
    put_frame(peer, FRAME(.kind = RESUME));
    for (int i = 0; i < 3; i++) {
        expect_large_send(peer, i);
        put_frame(peer, FRAME(.kind = ACKNOWLEDGE, .acknowledged = i + 1));
        EXPECT_DTO(side.sent, i, SUCCESS);
    }
}

TEST(a_sender_uses_the_receives_that_were_reported_and_then_probes)
{
    struct side side;
    int peer = drop_a_large_send(&side);

    put_frame(peer, FRAME(.kind = RESUME, .detail = 1, .immediate = 2));
    expect_large_send(peer, 0);
    expect_large_send(peer, 1);
    struct frame probe = get_frame(peer);
    EQUAL(probe.kind, PROBE);
    EQUAL(probe.sequence, 2);
    put_frame(peer, FRAME(.kind = RESUME, .detail = 1, .immediate = 1, .sequence = 2));
    expect_large_send(peer, 2);
}

TEST(a_probe_is_answered_with_the_number_of_receives)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    for (int i = 0; i < 3; i++)
        OK(RECEIVE(side, 0, 8, i));
    put_frame(peer, FRAME(.kind = PROBE));
    struct frame answer = get_frame(peer);
    EQUAL(answer.kind, RESUME);
    EQUAL(answer.detail, 1);
    EQUAL(answer.immediate, 3);
    put_frame(peer, FRAME(.kind = SEND_FRAME));
    EXPECT_DTO(side.received, 0, SUCCESS);
}
