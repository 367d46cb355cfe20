/* Failover on loopback, where valgrind can watch it. c-tests/multipath has the faults of real rails. */
#include "loopback_rails.h"

/* Long enough for several chunks on each path. */
enum { STRIPED = 1 << 18 };

static struct side a, b;

static void connect_on_both_rails(void)
{
    use_both_rails();
    connected_pair(&a, &b);
    for (int rail = 0; rail < 2; rail++)
        UNTIL(path_of(&a, rail).is_up && path_of(&b, rail).is_up);
}

static void cut(int rail)
{
    shut_down_rail(rail);
    UNTIL(path_of(&a, rail).traffic.failovers > 0);
}

static void post(bool is_read, DAT_LMR_TRIPLET *local, DAT_RMR_TRIPLET *remote, int cookie)
{
    OK(is_read ? dat_ep_post_rdma_read(a.ep, 1, local, COOKIE(cookie), remote, 0)
               : dat_ep_post_rdma_write(a.ep, 1, local, COOKIE(cookie), remote, 0));
}

static uint64_t bytes_on(int rail)
{
    DATRAIL_PATH path = path_of(&a, rail);

    return path.traffic.bytes_in + path.traffic.bytes_out;
}

/* Repeats a transfer until it uses rail 1, for which the peer has to tell its rkey first. */
static void warm_up(bool is_read, DAT_LMR_TRIPLET *local, DAT_RMR_TRIPLET *remote)
{
    for (uint64_t before = bytes_on(1); bytes_on(1) == before;) {
        post(is_read, local, remote, 0);
        EXPECT_DTO(a.sent, 0, SUCCESS);
    }
}

TEST(a_path_that_has_carried_nothing_is_lost_and_returns)
{
    connect_on_both_rails();
    cut(1);
    UNTIL(path_of(&a, 1).is_up && path_of(&b, 1).is_up);
    EQUAL(state_of(a.ep), DAT_EP_STATE_CONNECTED);
}

TEST(requests_that_wait_on_a_lost_primary_path_arrive_once_and_in_order)
{
    connect_on_both_rails();
    struct buffer target = new_buffer(b.adapter, BUFFER);

    CHECK(path_of(&a, 0).is_lead);
    fill(a.memory.bytes, BUFFER, 1);
    /* With no receive for it, the send holds back the write too. */
    OK(SEND(a, 0, MESSAGE, 1, 0));
    OK(WRITE(a, BUFFER, REMOTE(target, 0, BUFFER), 2, 0));
    cut(0);
    OK(RECEIVE(b, 0, MESSAGE, 3));
    OK(RECEIVE(b, MESSAGE, MESSAGE, 4));
    OK(SEND(a, 0, 8, 5, 0));

    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_DTO(a.sent, 2, SUCCESS);
    EXPECT_DTO(a.sent, 5, SUCCESS);
    EQUAL(EXPECT_DTO(b.received, 3, SUCCESS).transfered_length, MESSAGE);
    EQUAL(EXPECT_DTO(b.received, 4, SUCCESS).transfered_length, 8);
    CHECK(holds(b.memory.bytes, MESSAGE, 1) && holds(target.bytes, BUFFER, 1));
}

static void write_to_one_place(bool is_cut)
{
    connect_on_both_rails();
    struct buffer source = new_buffer(a.adapter, STRIPED), target = new_buffer(b.adapter, STRIPED);

    warm_up(false, LOCAL(source, 0, STRIPED), REMOTE(target, 0, STRIPED));
    uint64_t before = bytes_on(1);
    set_stalled(1, true);
    for (int round = 1; round <= 3; round++) {
        fill(source.bytes, STRIPED, round);
        post(false, LOCAL(source, 0, STRIPED), REMOTE(target, 0, STRIPED), round);
    }
    CHECK(bytes_on(1) > before);
    if (is_cut)
        cut(1);
    else
        set_stalled(1, false);
    for (int round = 1; round <= 3; round++)
        EXPECT_DTO(a.sent, round, SUCCESS);
    CHECK(holds(target.bytes, STRIPED, 3));
}

TEST(the_last_of_several_striped_writes_to_one_place_wins)
{
    write_to_one_place(false);
}

TEST(the_last_of_several_striped_writes_to_one_place_wins_through_a_replay)
{
    write_to_one_place(true);
}

enum flaw { WRONG_RKEY, PAST_THE_TARGET, NO_REMOTE_RIGHT, PAST_THE_LMR, NO_LOCAL_RIGHT };

/* The good transfer is held up on rail 1, so the flawed one would have rail 0 to itself. */
static void follow_a_good_transfer(bool is_read, enum flaw flaw)
{
    connect_on_both_rails();
    struct buffer local = new_buffer(a.adapter, 2 * STRIPED);
    struct buffer remote = new_buffer(b.adapter, 2 * STRIPED);
    struct buffer read_only = new_buffer_in(a.adapter, a.adapter->pz, STRIPED, DAT_MEM_PRIV_LOCAL_READ_FLAG);
    DAT_LMR_TRIPLET bad_local = *LOCAL(local, STRIPED, STRIPED);
    DAT_RMR_TRIPLET bad_remote = *REMOTE(remote, STRIPED, STRIPED);

    if (flaw == WRONG_RKEY)
        bad_remote.rmr_context = ~remote.remote_key;
    if (flaw == PAST_THE_TARGET)
        bad_remote.virtual_address += STRIPED - 8;
    if (flaw == NO_REMOTE_RIGHT)
        bad_remote = *REMOTE(read_only, 0, STRIPED);
    if (flaw == PAST_THE_LMR)
        bad_local.virtual_address += STRIPED - 8;
    if (flaw == NO_LOCAL_RIGHT)
        bad_local = *LOCAL(read_only, 0, STRIPED);
    warm_up(is_read, LOCAL(local, 0, 2 * STRIPED), REMOTE(remote, 0, 2 * STRIPED));
    fill(is_read ? remote.bytes : local.bytes, STRIPED, 1);
    set_stalled(1, true);
    post(is_read, LOCAL(local, 0, STRIPED), REMOTE(remote, 0, STRIPED), 1);
    post(is_read, &bad_local, &bad_remote, 2);
    set_stalled(1, false);

    EXPECT_DTO(a.sent, 1, SUCCESS);
    CHECK(holds(is_read ? local.bytes : remote.bytes, STRIPED, 1));
    if (flaw == PAST_THE_LMR || flaw == NO_LOCAL_RIGHT)
        EXPECT_DTO(a.sent, 2, ERR_LOCAL_PROTECTION);
    else
        EXPECT_DTO(a.sent, 2, ERR_REMOTE_ACCESS);
    EXPECT_CONNECTION(a, BROKEN);
}

TEST(a_write_with_a_wrong_rkey_does_not_fail_the_good_one_before_it)
{
    follow_a_good_transfer(false, WRONG_RKEY);
}

TEST(a_write_past_its_target_does_not_fail_the_good_one_before_it)
{
    follow_a_good_transfer(false, PAST_THE_TARGET);
}

TEST(a_write_without_the_right_does_not_fail_the_good_one_before_it)
{
    follow_a_good_transfer(false, NO_REMOTE_RIGHT);
}

TEST(a_write_past_its_lmr_does_not_fail_the_good_one_before_it)
{
    follow_a_good_transfer(false, PAST_THE_LMR);
}

/* Only the write's tail, which is short enough to be inline, reaches outside the LMR. */
TEST(a_striped_write_whose_tail_overruns_its_lmr_fails)
{
    enum { SIZE = 1 << 18, OVERRUN = 16 };

    connect_on_both_rails();
    struct buffer source = new_buffer(a.adapter, 2 * SIZE), target = new_buffer(a.adapter, 2 * SIZE);
    memset(source.bytes, 1, 2 * SIZE);
    OK(dat_lmr_create(a.adapter->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = source.bytes},
                      SIZE, a.adapter->pz, ALL_ACCESS, DAT_VA_TYPE_VA, &source.lmr, &source.local_key, NULL,
                      NULL, NULL));
    post(false, LOCAL(source, 0, SIZE + OVERRUN), REMOTE(target, 0, SIZE + OVERRUN), 1);
    EXPECT_DTO(a.sent, 1, ERR_LOCAL_PROTECTION);
    CHECK(is_zero(target.bytes + SIZE, OVERRUN));
}

TEST(a_read_with_a_wrong_rkey_does_not_fail_the_good_one_before_it)
{
    follow_a_good_transfer(true, WRONG_RKEY);
}

TEST(a_read_into_read_only_memory_does_not_fail_the_good_one_before_it)
{
    follow_a_good_transfer(true, NO_LOCAL_RIGHT);
}

/* A worker registers the PZ's regions on the other rails when the peer's accept has come. */
TEST(receives_can_be_posted_all_through_a_connect)
{
    enum { DEPTH = 16000 };
    DAT_EP_ATTR attr = attributes(DEPTH);
    DAT_EVENT event;

    if (getenv("UNDER_VALGRIND"))
        skip("it needs two threads to run at once");
    use_both_rails();
    struct adapter *adapter = open_adapter();
    struct listener listener = listen_anywhere(adapter);
    a = new_side_with(open_adapter(), &attr);
    b = new_side(adapter);
    for (int i = 0; i < 100000; i++)
        OK(dat_lmr_create(a.adapter->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = a.memory.bytes}, 8,
                          a.adapter->pz, ALL_ACCESS, DAT_VA_TYPE_VA, &(DAT_LMR_HANDLE){0}, NULL, NULL, NULL, NULL));
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    OK(dat_cr_accept(next_request(adapter), b.ep, 0, NULL));
    for (int posted = 0; dat_evd_dequeue(a.connection, &event) != DAT_SUCCESS; usleep(100))
        if (posted++ < DEPTH)
            OK(RECEIVE(a, 0, 8, 1));
    EQUAL(event.event_number, DAT_CONNECTION_EVENT_ESTABLISHED);
}
