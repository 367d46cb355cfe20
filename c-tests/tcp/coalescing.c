/* Frames that share a TCP segment, and that none of them waits for the program's next call.
 * The sockets have TCP_NODELAY, so on loopback each system call that sends makes one segment. */
#include "loopback_rails.h"
#include "raw_peer.h"

#include <linux/tcp.h>
#include <netinet/in.h>

enum { ROUNDS = 2000, BURST = 20, SLOT = 8 };

static struct side a, b;

static struct tcp_info info_of(int descriptor)
{
    struct tcp_info info = {0};

    if (getenv("UNDER_QEMU"))
        skip("qemu-user returns only 4 bytes of TCP_INFO");
    getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

static uint64_t segments_received(int descriptor)
{
    return info_of(descriptor).tcpi_data_segs_in;
}

/* The segments with data that have reached any socket of this process. */
static uint64_t all_segments(void)
{
    uint64_t total = 0;

    for (int descriptor = 0; descriptor < 256; descriptor++)
        total += segments_received(descriptor);
    return total;
}

/* Repeats `run` until its messages have taken fewer than `limit` segments each. A thread that loses
 * its CPU makes the library delay nothing for a while, so a single run proves nothing. */
static void expect_fewer_segments(void (*run)(void), int messages, double limit)
{
    double each = limit;

    if (getenv("UNDER_VALGRIND")) {
        run();
        return;
    }
    for (int attempt = 0; attempt < 1000 && each >= limit; attempt++) {
        uint64_t before = all_segments();

        run();
        each = (double)(all_segments() - before) / messages;
    }
    printf("figure: %.3f segments for each message\n", each);
    CHECK(each < limit);
}

static bool has_arrived(struct side *side, int slot, uint64_t value)
{
    return __atomic_load_n((uint64_t *)side->memory.bytes + slot, __ATOMIC_ACQUIRE) == value;
}

/* Writes `value` to a slot of the other side, from the same slot in the second half of memory. */
static void write_slot(struct side *from, struct side *to, int slot, uint64_t value)
{
    int source = BUFFER / 2 + slot * SLOT;

    memcpy(from->memory.bytes + source, &value, SLOT);
    OK(dat_ep_post_rdma_write(from->ep, 1, LOCAL(from->memory, source, SLOT), COOKIE(value),
                              REMOTE(to->memory, slot * SLOT, SLOT), 0));
}

/* Has `to` spin on its memory and dequeue until the write is there. Returns its completions. */
static int pass_a_write(struct side *from, struct side *to)
{
    static uint64_t value;
    int completions = 0;

    write_slot(from, to, 0, ++value);
    do
        completions += drain(to->sent) + drain(to->received);
    while (!has_arrived(to, 0, value));
    return completions;
}

/* Leaves a's last write completed, and b's placed but perhaps not acknowledged. */
static void answer_writes(void)
{
    int completions = 0;

    for (int i = 0; i < ROUNDS / 10; i++) {
        pass_a_write(&a, &b);
        completions += pass_a_write(&b, &a);
    }
    while (completions < ROUNDS / 10)
        completions += drain(a.sent);
}

TEST(an_answer_carries_the_acknowledgement_of_a_write)
{
    connected_pair(&a, &b);
    expect_fewer_segments(answer_writes, 2 * ROUNDS / 10, 1.1);
}

/* Waits for b's last write, whose acknowledgement only `a` can send. */
static void expect_last_answer_to_complete(void)
{
    DAT_BOOLEAN is_idle = DAT_FALSE;

    while (!is_idle) {
        drain(b.sent);
        OK(dat_ep_get_status(b.ep, &(DAT_EP_STATE){0}, &(DAT_BOOLEAN){0}, &is_idle));
    }
}

TEST(a_write_is_acknowledged_though_its_target_makes_no_further_call)
{
    connected_pair(&a, &b);
    for (int i = 0; i < 5; i++) {
        answer_writes();
        expect_last_answer_to_complete();
    }
}

TEST(a_write_is_acknowledged_though_its_target_polls_and_does_not_answer)
{
    connected_pair(&a, &b);
    answer_writes();
    expect_last_answer_to_complete();
    for (int i = 0; i < 5; i++) {
        answer_writes();
        pass_a_write(&a, &b);
        while (drain(a.sent) == 0)
            drain(b.received);
    }
}

static enum { SENDS, WRITES, READS } streamed;
static int streamed_bytes;

/* Keeps up to 64 requests outstanding. */
static void stream(void)
{
    DAT_RMR_TRIPLET *remote = REMOTE(b.memory, 0, streamed_bytes);
    int posted = 0, completed = 0;

    while (completed < ROUNDS) {
        for (; posted < ROUNDS && posted - completed < 64; posted++)
            OK(streamed == SENDS    ? SEND(a, 0, streamed_bytes, 0, 0)
               : streamed == WRITES ? WRITE(a, streamed_bytes, remote, 0, 0)
                                    : READ(a, streamed_bytes, remote, 0));
        for (int count = drain(b.received); count > 0; count--)
            OK(RECEIVE(b, 0, streamed_bytes, 0));
        completed += drain(a.sent);
    }
}

static void expect_stream_to_share_segments(int operation, int bytes)
{
    struct side *source = operation == READS ? &b : &a, *sink = operation == READS ? &a : &b;

    streamed = operation;
    streamed_bytes = bytes;
    connected_pair(&a, &b);
    fill(source->memory.bytes, bytes, 1);
    for (int i = 0; i < 128; i++)
        OK(RECEIVE(b, 0, bytes, 0));
    expect_fewer_segments(stream, ROUNDS, 0.25);
    CHECK(holds(sink->memory.bytes, bytes, 1));
}

TEST(small_sends_share_segments)
{
    expect_stream_to_share_segments(SENDS, 8);
}

TEST(small_writes_from_registered_memory_share_segments)
{
    expect_stream_to_share_segments(WRITES, 500);
}

TEST(small_reads_and_their_replies_share_segments)
{
    expect_stream_to_share_segments(READS, 8);
}

TEST(small_sends_share_segments_on_a_multipath_connection)
{
    use_both_rails();
    expect_stream_to_share_segments(SENDS, 8);
}

static void expect_sends(int peer, uint32_t first, int count)
{
    for (int i = 0; i < count; i++) {
        EQUAL(get_frame(peer).sequence, first + i);
        get(peer, (char[8]){0}, 8);
    }
}

/* What this process has written to its TCP sockets. Unlike a count of segments, it leaves out what
 * the kernel retransmits, as it does on loopback too when an ACK is late. */
static uint64_t bytes_written(void)
{
    uint64_t total = 0;

    for (int descriptor = 0; descriptor < 256; descriptor++) {
        struct tcp_info info = info_of(descriptor);

        total += info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
    }
    return total;
}

TEST(a_lone_request_and_the_one_behind_it_leave_within_their_posts)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    for (int i = 0; i < 100; i += 2) {
        for (int j = 0; j < 2; j++) {
            uint64_t before = bytes_written();

            OK(SEND(side, 0, 8, i + j, 0));
            EQUAL(bytes_written() - before, sizeof(struct frame) + 8);
        }
        expect_sends(peer, i, 2);
        put_frame(peer, FRAME(.kind = ACKNOWLEDGE, .acknowledged = i + 2));
        for (int j = 0; j < 2; j++)
            EXPECT_DTO(side.sent, i + j, SUCCESS);
    }
}

TEST(a_burst_is_sent_with_no_further_call_and_no_acknowledgement)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    for (int i = 0; i < BURST; i++)
        OK(SEND(side, 0, 8, i, 0));
    expect_sends(peer, 0, BURST);
}

TEST(a_burst_is_sent_though_its_sender_stops_polling)
{
    connected_pair(&a, &b);
    answer_writes();
    for (int slot = 1; slot <= BURST; slot++)
        write_slot(&a, &b, slot, 1);
    for (int slot = 1; slot <= BURST; slot++)
        UNTIL(has_arrived(&b, slot, 1));
}

TEST(bursts_of_a_program_that_does_not_poll_stop_being_delayed)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);
    uint64_t before;
    uint32_t sent = 0;

    do {
        before = segments_received(peer);
        for (int i = 0; i < BURST; i++)
            OK(SEND(side, 0, 8, 0, 0));
        expect_sends(peer, sent, BURST);
        sent += BURST;
        put_frame(peer, FRAME(.kind = ACKNOWLEDGE, .acknowledged = sent));
        for (int i = 0; i < BURST; i++)
            EXPECT_DTO(side.sent, 0, SUCCESS);
    } while (segments_received(peer) - before < BURST / 2);
}

static void expect_burst_before_close(bool frees)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    for (int i = 0; i < BURST; i++)
        OK(SEND(side, 0, 8, i, 0));
    OK(frees ? dat_ep_free(side.ep) : dat_ep_disconnect(side.ep, DAT_CLOSE_ABRUPT_FLAG));
    expect_sends(peer, 0, BURST);
    expect_closed(peer);
}

TEST(a_burst_is_sent_before_an_abrupt_disconnect)
{
    expect_burst_before_close(false);
}

TEST(a_burst_is_sent_before_its_endpoint_is_freed)
{
    expect_burst_before_close(true);
}

static DAT_CONN_QUAL parents_qualifier;
static bool sends_in_handler;

static void send_burst(void)
{
    for (int i = 0; i < BURST; i++)
        OK(SEND(a, 0, 8, i, 0));
}

/* Ends the process before the harness closes the adapter, which would send what is left. */
static void last_exit_handler(void)
{
    if (sends_in_handler)
        send_burst();
    _exit(0);
}

static void send_and_exit(void)
{
    struct adapter *adapter = open_adapter();

    /* The library registers its handler with its first CQ, so that runs before this one. */
    OK(atexit(last_exit_handler));
    a = new_side(adapter);
    OK(connect_locally(&a, parents_qualifier, 0, NULL));
    EXPECT_CONNECTION(a, ESTABLISHED);
    if (!sends_in_handler)
        send_burst();
}

static void expect_burst_before_exit(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);

    if (getenv("UNDER_VALGRIND"))
        skip("the child exits with its adapter open");
    OK(bind(listener, (struct sockaddr *)&address, sizeof address));
    OK(listen(listener, 1));
    OK(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    parents_qualifier = ntohs(address.sin_port);
    pid_t child = start_child(send_and_exit);
    int peer = accept(listener, NULL, NULL);

    EQUAL(get_frame(peer).kind, CONNECT);
    put_frame(peer, FRAME(.kind = ACCEPT));
    EQUAL(get_frame(peer).kind, READY);
    expect_sends(peer, 0, BURST);
    EQUAL(finish_child(child), 0);
}

TEST(a_burst_is_sent_though_the_process_exits_at_once)
{
    expect_burst_before_exit();
}

TEST(a_burst_from_an_exit_handler_is_sent)
{
    sends_in_handler = true;
    expect_burst_before_exit();
}

static void do_nothing(void)
{
}

TEST(a_child_that_exits_does_not_repeat_its_parents_burst)
{
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);

    if (getenv("UNDER_VALGRIND"))
        skip("the child exits with its parent's adapter open");
    for (int i = 0; i < BURST; i++)
        OK(SEND(side, 0, 8, i, 0));
    EQUAL(finish_child(start_child(do_nothing)), 0);
    OK(SEND(side, 0, 8, BURST, 0));
    expect_sends(peer, 0, BURST + 1);
}

TEST(bursts_arrive_once_and_in_order_through_a_failover)
{
    use_both_rails();
    connected_pair(&a, &b);
    for (int round = 0; round < 4; round++) {
        for (int rail = 0; rail < 2; rail++)
            UNTIL(path_of(&a, rail).is_up && path_of(&b, rail).is_up);
        int primary = path_of(&a, 1).is_lead;
        uint64_t failovers = path_of(&a, primary).traffic.failovers;

        for (int i = 0; i < 2 * BURST; i++)
            OK(RECEIVE(b, i * SLOT, SLOT, i));
        for (int i = 0; i < 2 * BURST; i++) {
            if (i == BURST)
                shut_down_rail(primary);
            fill(a.memory.bytes, SLOT, round + i);
            OK(SEND(a, 0, SLOT, i, 0));
        }
        for (int i = 0; i < 2 * BURST; i++) {
            EXPECT_DTO(b.received, i, SUCCESS);
            CHECK(holds(b.memory.bytes + i * SLOT, SLOT, round + i));
            EXPECT_DTO(a.sent, i, SUCCESS);
        }
        UNTIL(path_of(&a, primary).traffic.failovers > failovers);
    }
    EXPECT_EMPTY(b.received);
}

/* Frames of every length to beyond the largest that is copied, so that they start and end anywhere
 * in the buffers of both sides. */
TEST(writes_of_mixed_lengths_arrive_intact_through_a_full_socket)
{
    enum { WRITES_IN_ALL = 4000, STRIDE = 9000 };
    struct adapter *adapter = open_adapter();
    DAT_EP_ATTR attr = attributes(WRITES_IN_ALL);
    struct buffer source = new_buffer(adapter, BUFFER), target = new_buffer(adapter, WRITES_IN_ALL * STRIDE);
    int lengths[WRITES_IN_ALL];

    a = new_side_with(adapter, &attr);
    b = new_side(adapter);
    join(&a, &b);
    fill(source.bytes, BUFFER, 1);
    set_stalled(0, true);
    for (int i = 0; i < WRITES_IN_ALL; i++) {
        lengths[i] = i * 7919 % (i % 5 ? 1200 : STRIDE);
        OK(dat_ep_post_rdma_write(a.ep, 1, LOCAL(source, i, lengths[i]), COOKIE(i),
                                  REMOTE(target, i * STRIDE, lengths[i]),
                                  i + 1 < WRITES_IN_ALL ? DAT_COMPLETION_SUPPRESS_FLAG : 0));
    }
    set_stalled(0, false);
    EXPECT_DTO(a.sent, WRITES_IN_ALL - 1, SUCCESS);
    for (int i = 0; i < WRITES_IN_ALL; i++) {
        OK(memcmp(target.bytes + i * STRIDE, source.bytes + i, lengths[i]));
        CHECK(is_zero(target.bytes + i * STRIDE + lengths[i], STRIDE - lengths[i]));
    }
}
