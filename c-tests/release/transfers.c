/* Verified transfers between this library and an earlier release, one on each node. Each node takes
 * a turn as the requester, and c-tests/release-suite runs the tests with either library listening. */
#include "../tcp/loopback_rails.h"
#include "peer.h"

/* From inline payloads to ones that are striped and exceed TCP's first flow control window. */
static const int sizes[] = {8, 64, MESSAGE, 8192, 1 << 20, 1, 70000, 300000};
enum { STEPS = 3 * COUNT(sizes), SLOT = 1 << 20 };

/* A batch has STEPS steps, and each step a slot in each of these areas. */
enum area { SOURCE, RECEIVED, WRITTEN, READ_BACK, AREAS };
/* The requests of one step, in the order of posting. */
enum request { RDMA_WRITE, MESSAGE_SEND, RDMA_READ, REQUESTS };

static struct side side;
static struct card peer;
/* Counts batches alike on both nodes, so that no batch passes on the data of an earlier one. */
static int batch;

static int size_of(int step)
{
    return sizes[step % COUNT(sizes)];
}

static size_t offset_of(enum area area, int step)
{
    return (size_t)(area * STEPS + step) * SLOT;
}

static bool has_arrived(enum area area, int step)
{
    return holds(side.memory.bytes + offset_of(area, step), size_of(step), batch * STEPS + step);
}

static void await_both_paths(void)
{
    UNTIL(path_of(&side, 0).is_up && path_of(&side, 1).is_up);
    meet();
}

static void connect_nodes(bool is_multipath)
{
    DAT_COUNT paths;

    exempt_from_faults(peer_socket());
    if (is_multipath)
        use_both_rails();
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, offset_of(AREAS, 0));
    peer = connect_to_peer(&side);
    if (is_multipath)
        await_both_paths();
    OK(datrail_query_paths(side.ep, 0, NULL, &paths));
    EQUAL(paths, is_multipath ? 2 : 0);
}

static void disconnect_nodes(void)
{
    EXPECT_EMPTY(side.connection);
    EXPECT_EMPTY(side.sent);
    EXPECT_EMPTY(side.received);
    meet();
    if (!is_server())
        OK(dat_ep_disconnect(side.ep, DAT_CLOSE_GRACEFUL_FLAG));
    EXPECT_CONNECTION(side, DISCONNECTED);
    meet();
}

/* Each step writes to the peer, sends to it, and reads back what it wrote. */
static void post_requests(void)
{
    for (int step = 0; step < STEPS; step++) {
        int size = size_of(step), cookie = step * REQUESTS;
        DAT_LMR_TRIPLET *source = LOCAL(side.memory, offset_of(SOURCE, step), size);
        DAT_LMR_TRIPLET *read_back = LOCAL(side.memory, offset_of(READ_BACK, step), size);
        DAT_RMR_TRIPLET *target = REMOTE(peer.memory, offset_of(WRITTEN, step), size);

        fill(side.memory.bytes + offset_of(SOURCE, step), size, batch * STEPS + step);
        OK(dat_ep_post_rdma_write(side.ep, 1, source, COOKIE(cookie + RDMA_WRITE), target, 0));
        OK(dat_ep_post_send(side.ep, 1, source, COOKIE(cookie + MESSAGE_SEND), 0));
        OK(dat_ep_post_rdma_read(side.ep, 1, read_back, COOKIE(cookie + RDMA_READ), target, 0));
    }
}

static void expect_requests(void)
{
    for (int step = 0; step < STEPS; step++) {
        for (int request = 0; request < REQUESTS; request++)
            EXPECT_DTO(side.sent, step * REQUESTS + request, SUCCESS);
        CHECK(has_arrived(READ_BACK, step));
    }
}

static void post_receive(int step)
{
    OK(RECEIVE(side, offset_of(RECEIVED, step), SLOT, step));
}

static void expect_receive(int step)
{
    EQUAL(EXPECT_DTO(side.received, step, SUCCESS).transfered_length, size_of(step));
    CHECK(has_arrived(RECEIVED, step));
    CHECK(has_arrived(WRITTEN, step));
}

enum receives { EARLY, LATE };
enum { NO_RAIL = -1 };

/* Unless `failing_rail` is NO_RAIL, the responder drops what arrives on that rail and then shuts it
 * down, so that the requester has requests to replay. */
static void run_batch(bool is_requester, enum receives receives, int failing_rail)
{
    batch++;
    if (is_requester) {
        meet();
        post_requests();
        meet();
        expect_requests();
    } else {
        for (int step = 0; step < STEPS && receives == EARLY; step++)
            post_receive(step);
        if (failing_rail != NO_RAIL)
            set_stalled(failing_rail, true);
        meet();
        meet();
        if (failing_rail != NO_RAIL)
            shut_down_rail(failing_rail);
        for (int step = 0; step < STEPS; step++) {
            if (receives == LATE) {
                /* Time for the send to arrive and find no receive. */
                usleep(5000);
                post_receive(step);
            }
            expect_receive(step);
        }
    }
    meet();
}

static void transfer_both_ways(bool is_multipath, enum receives receives)
{
    connect_nodes(is_multipath);
    run_batch(is_server(), receives, NO_RAIL);
    run_batch(!is_server(), receives, NO_RAIL);
    disconnect_nodes();
}

TEST(sends_writes_and_reads_cross_a_plain_connection)
{
    transfer_both_ways(false, EARLY);
}

TEST(sends_wait_for_late_receives_on_a_plain_connection)
{
    transfer_both_ways(false, LATE);
}

TEST(sends_wait_for_late_receives_on_a_multipath_connection)
{
    transfer_both_ways(true, LATE);
}

/* Repeats a batch until the requester has used both rails: striping starts only once the responder
 * has told its rkeys, and the requester can prefer one path for a while. */
static void run_until_striped(bool is_requester)
{
    uint64_t before[] = {path_of(&side, 0).traffic.bytes_out, path_of(&side, 1).traffic.bytes_out};
    bool ours, theirs;

    do {
        run_batch(is_requester, EARLY, NO_RAIL);
        ours = is_requester && path_of(&side, 0).traffic.bytes_out > before[0] + SLOT &&
               path_of(&side, 1).traffic.bytes_out > before[1] + SLOT;
        exchange(&ours, &theirs, sizeof ours);
    } while (!ours && !theirs);
}

TEST(transfers_are_striped_over_both_paths)
{
    connect_nodes(true);
    run_until_striped(is_server());
    run_until_striped(!is_server());
    disconnect_nodes();
}

static uint64_t replayed_bytes(void)
{
    DATRAIL_TRAFFIC traffic;

    OK(datrail_query_traffic(side.ep, &traffic));
    return traffic.replayed_bytes;
}

/* The primary path is the one that carries the requester's sends. */
static void fail_a_path(bool is_requester, bool is_primary, enum receives receives)
{
    run_until_striped(is_requester);
    int ours = path_of(&side, 0).is_lead == is_primary ? 0 : 1, theirs;
    exchange(&ours, &theirs, sizeof ours);
    int rail = is_requester ? ours : theirs;
    uint64_t failovers = path_of(&side, rail).traffic.failovers, replayed = replayed_bytes();

    run_batch(is_requester, receives, rail);
    UNTIL(path_of(&side, rail).traffic.failovers > failovers);
    if (is_requester && is_primary)
        CHECK(replayed_bytes() > replayed);
    await_both_paths();
    run_until_striped(is_requester);
}

static void fail_over_both_ways(bool is_primary, enum receives receives)
{
    connect_nodes(true);
    fail_a_path(is_server(), is_primary, receives);
    fail_a_path(!is_server(), is_primary, receives);
    disconnect_nodes();
}

TEST(requests_are_replayed_when_the_primary_path_fails)
{
    fail_over_both_ways(true, EARLY);
}

TEST(requests_are_replayed_to_late_receives_when_the_primary_path_fails)
{
    fail_over_both_ways(true, LATE);
}

TEST(transfers_complete_when_the_other_path_fails)
{
    fail_over_both_ways(false, EARLY);
}
