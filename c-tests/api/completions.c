/* Completions that are suppressed, and those that wake nobody. */
#include "fixture.h"

#include <errno.h>

#define SUPPRESS DAT_COMPLETION_SUPPRESS_FLAG
#define UNSIGNALLED DAT_COMPLETION_UNSIGNALLED_FLAG
#define SOLICITED DAT_COMPLETION_SOLICITED_WAIT_FLAG

static struct side a, b;

static void set_up(int depth, int request_flags, int receive_flags)
{
    DAT_EP_ATTR attr = attributes(depth);

    attr.request_completion_flags = request_flags;
    attr.recv_completion_flags = receive_flags;
    a = new_side_with(open_adapter(), &attr);
    b = new_side_with(a.adapter, &attr);
    join(&a, &b);
}

static DAT_UINT64 counter(DAT_EVD_HANDLE evd, int which)
{
    DAT_UINT64 value;

    OK(dat_ib_query_counters(evd, which, &value, 0));
    return value;
}

OURS(suppressing_everything_never_jams, "suppression")
{
    enum { POSTS = 400 };

    setenv("DATRAIL_SLOT_WAIT", "3600000", 1);
    for (int depth = 1; depth < 100; depth *= 6) {
        set_up(depth, 0, 0);
        for (uint64_t i = 1; i <= POSTS; i++) {
            memcpy(a.memory.bytes, &i, 8);
            OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), i, SUPPRESS));
        }
        UNTIL(__atomic_load_n((uint64_t *)b.memory.bytes, __ATOMIC_ACQUIRE) == POSTS);
        EXPECT_EMPTY(a.sent);
        CHECK(counter(a.sent, DCNT_EVD_DEQUEUE_POLL_FOUND) <= (depth == 36 ? POSTS / 16 : POSTS));
    }
}

OURS(a_queue_that_the_peer_holds_up_is_reported_full, "suppression")
{
    setenv("DATRAIL_SLOT_WAIT", "20", 1);
    set_up(4, 0, 0);
    need_rnr_retry(a.adapter);
    for (int i = 0; i < 4; i++)
        OK(SEND(a, 0, 8, i, SUPPRESS));
    /* The send queue is full. If each refused post waited for a slot, the test would time out. */
    for (int i = 0; i < 4000; i++)
        FAILS_WITH(SEND(a, 0, 8, 4, SUPPRESS), DAT_INSUFFICIENT_RESOURCES);
    for (int i = 0; i < 4; i++)
        OK(RECEIVE(b, 0, 8, i));
    UNTIL(SEND(a, 0, 8, 4, SUPPRESS) == DAT_SUCCESS);
    EXPECT_EMPTY(a.sent);
}

/* The library signals some suppressed requests for its own use, here the fourth. The failing write
 * is tried before, at and after that position. */
OURS(a_suppressed_request_fails_with_its_own_cookie, "suppression")
{
    for (int bad = 2; bad <= 4; bad++) {
        set_up(8, 0, 0);
        if (a.adapter->is_iwarp)
            skip("on iWARP a write completes before the peer can refuse it");
        for (int i = 0; i <= bad; i++)
            OK(WRITE(a, MESSAGE, REMOTE(b.memory, i == bad ? BUFFER : 0, MESSAGE), i, SUPPRESS));
        EQUAL(EXPECT_DTO(a.sent, bad, ERR_REMOTE_ACCESS).operation, DAT_DTO_RDMA_WRITE);
        EXPECT_CONNECTION(a, BROKEN);
        EXPECT_EMPTY(a.sent);
    }
}

TEST(every_completion_wakes_a_waiter_whatever_the_endpoints_flags)
{
    for (int receive_flags = SOLICITED; receive_flags <= UNSIGNALLED; receive_flags *= 2) {
        struct waiter sender, receiver;

        set_up(4, UNSIGNALLED, receive_flags);
        OK(dat_ep_post_recv(b.ep, 1, LOCAL(b.memory, 0, 8), COOKIE(1), UNSIGNALLED));
        start_waiter(&sender, a.sent);
        start_waiter(&receiver, b.received);
        OK(SEND(a, 0, 8, 1, UNSIGNALLED));
        OK(finish_waiter(&sender));
        OK(finish_waiter(&receiver));
    }
}

TEST(a_threshold_works_whatever_the_endpoints_flags)
{
    set_up(4, UNSIGNALLED, SOLICITED);
    for (int i = 0; i < 2; i++) {
        OK(RECEIVE(b, 0, 8, i));
        OK(SEND(a, 0, 8, i, UNSIGNALLED));
    }
    OK(dat_evd_wait(a.sent, FOR_EVER, 2, &(DAT_EVENT){0}, &(DAT_COUNT){0}));
    OK(dat_evd_wait(b.received, FOR_EVER, 2, &(DAT_EVENT){0}, &(DAT_COUNT){0}));
}

static void set_up_selective(int depth, int request_flags, int receive_flags)
{
    setenv("DATRAIL_SELECTIVE_WAKE", "on", 1);
    set_up(depth, request_flags, receive_flags);
}

/* Two transfers complete while a thread waits, and only the second may wake it. */
static void expect_one_wake_up(DAT_EVD_HANDLE evd, int first_flags, int second_flags)
{
    struct waiter waiter;

    start_waiter(&waiter, evd);
    OK(SEND(a, 0, 8, 1, first_flags));
    EXPECT_DTO(evd == a.sent ? b.received : a.sent, 1, SUCCESS);
    usleep(50000);
    EQUAL(pthread_tryjoin_np(waiter.thread, NULL), EBUSY);
    OK(SEND(a, 0, 8, 2, second_flags));
    OK(finish_waiter(&waiter));
    EQUAL(waiter.event.event_data.dto_completion_event_data.user_cookie.as_64, 1);
    EQUAL(EXPECT_DTO(evd, 2, SUCCESS).operation, evd == a.sent ? DAT_DTO_SEND : DAT_DTO_RECEIVE);
}

static void post_receives(int first_flags)
{
    OK(dat_ep_post_recv(b.ep, 1, LOCAL(b.memory, 0, 8), COOKIE(1), first_flags));
    OK(RECEIVE(b, 0, 8, 2));
}

OURS(an_unsignalled_request_wakes_nobody, "notification")
{
    set_up_selective(4, UNSIGNALLED, 0);
    post_receives(0);
    expect_one_wake_up(a.sent, UNSIGNALLED, 0);
}

OURS(an_unsignalled_receive_wakes_nobody, "notification")
{
    set_up_selective(4, 0, UNSIGNALLED);
    post_receives(UNSIGNALLED);
    expect_one_wake_up(b.received, 0, 0);
}

OURS(only_a_solicited_message_wakes_a_waiter_that_asks_for_one, "notification")
{
    if (getenv("DATRAIL_MULTIPATH"))
        skip("on a multipath connection every message wakes");
    set_up_selective(4, 0, SOLICITED);
    if (is_soft_iwarp(a.adapter))
        skip("Soft-iWARP has no event for solicited messages, so every message wakes");
    post_receives(0);
    expect_one_wake_up(b.received, 0, SOLICITED);
}

OURS(a_solicited_message_wakes_a_waiter_on_every_driver, "notification")
{
    struct waiter waiter;

    set_up_selective(4, 0, SOLICITED);
    post_receives(0);
    start_waiter(&waiter, b.received);
    OK(SEND(a, 0, 8, 1, SOLICITED));
    OK(finish_waiter(&waiter));
}

OURS(a_failure_wakes_a_waiter_whatever_its_flags, "notification")
{
    struct waiter waiters[2];

    set_up_selective(4, UNSIGNALLED, SOLICITED);
    OK(RECEIVE(a, 0, 8, 1));
    start_waiter(&waiters[0], a.sent);
    start_waiter(&waiters[1], a.received);
    /* On iWARP a write that is refused has succeeded already. */
    OK((a.adapter->is_iwarp ? dat_ep_post_rdma_read : dat_ep_post_rdma_write)(
        a.ep, 1, LOCAL(a.memory, 0, MESSAGE), COOKIE(1), REMOTE(b.memory, BUFFER, MESSAGE), UNSIGNALLED));
    OK(finish_waiter(&waiters[0]));
    OK(finish_waiter(&waiters[1]));
}

OURS(a_cno_is_triggered_as_a_waiter_is_woken, "notification")
{
    DAT_CNO_HANDLE cno;
    DAT_EVD_HANDLE evd;

    set_up_selective(4, UNSIGNALLED, SOLICITED);
    bool every_message_wakes = getenv("DATRAIL_MULTIPATH") || is_soft_iwarp(a.adapter);
    post_receives(0);
    OK(dat_cno_create(a.adapter->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_modify_cno(a.sent, cno));
    if (!every_message_wakes)
        OK(dat_evd_modify_cno(b.received, cno));
    OK(SEND(a, 0, 8, 1, UNSIGNALLED));
    UNTIL(counter(a.sent, DCNT_EVD_DEQUEUE_POLL_FOUND) == 1);
    FAILS_WITH(dat_cno_wait(cno, 50000, &evd), DAT_QUEUE_EMPTY);
    OK(SEND(a, 0, 8, 2, every_message_wakes ? 0 : UNSIGNALLED | SOLICITED));
    OK(dat_cno_wait(cno, FOR_EVER, &evd));
    EXPECT_DTO(evd, 1, SUCCESS);
    EXPECT_DTO(evd, 2, SUCCESS);
}

OURS(quiet_events_that_fill_the_evd_hide_no_other, "notification")
{
    enum { QUIET = 100 };
    DAT_CNO_HANDLE cno;

    set_up_selective(128, UNSIGNALLED, 0);
    OK(dat_evd_resize(a.sent, 2));
    OK(dat_cno_create(a.adapter->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_modify_cno(a.sent, cno));
    for (int i = 0; i <= QUIET; i++)
        OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), i, i < QUIET ? UNSIGNALLED : 0));
    OK(dat_cno_wait(cno, FOR_EVER, &(DAT_EVD_HANDLE){0}));
    for (int i = 0; i <= QUIET; i++)
        EXPECT_DTO(a.sent, i, SUCCESS);
}

TEST(the_unsignalled_flag_means_nothing_to_an_endpoint_that_has_not_allowed_it)
{
    struct waiter waiter;

    set_up(4, 0, 0);
    start_waiter(&waiter, a.sent);
    OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 1, UNSIGNALLED));
    OK(finish_waiter(&waiter));
}

OURS(an_idle_waiter_polls_once_and_then_sleeps, "waiting")
{
    set_up(4, 0, 0);
    FAILS_WITH(dat_evd_wait(a.sent, 100000, 1, &(DAT_EVENT){0}, &(DAT_COUNT){0}), DAT_TIMEOUT_EXPIRED);
    CHECK(counter(a.sent, DCNT_EVD_WAIT_BLOCKED) <= 2);
}

OURS(one_poll_takes_many_completions, "waiting")
{
    DAT_COUNT more;

    set_up(32, 0, 0);
    for (int i = 0; i < 20; i++) {
        OK(RECEIVE(b, 0, 8, i));
        OK(SEND(a, 0, 8, i, 0));
        EXPECT_DTO(a.sent, i, SUCCESS);
    }
    /* A read is answered after the receives before it have completed. */
    OK(READ(a, 8, REMOTE(b.memory, 0, 8), 0));
    EXPECT_DTO(a.sent, 0, SUCCESS);
    OK(dat_evd_wait(b.received, FOR_EVER, 1, &(DAT_EVENT){0}, &more));
    EQUAL(more, 19);
}
