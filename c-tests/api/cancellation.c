/* pthread_cancel takes effect in the waits, and in no other call. */
#include "fixture.h"

static struct side a, b;
static DAT_CNO_HANDLE cno;

OURS(a_cancelled_waiter_leaves_its_evd_in_order, "cancellation")
{
    struct waiter waiter;

    connected_pair(&a, &b);
    start_waiter(&waiter, b.connection);
    cancel_thread(waiter.thread);
    /* The waiter either returns the message or leaves it. */
    for (int round = 0; round < 20; round++) {
        void *result;

        OK(RECEIVE(b, 0, 8, round));
        start_waiter(&waiter, b.received);
        if (round % 2)
            OK(pthread_cancel(waiter.thread));
        OK(SEND(a, 0, 8, round, 0));
        OK(pthread_cancel(waiter.thread));
        OK(pthread_join(waiter.thread, &result));
        DAT_EVENT event = result == PTHREAD_CANCELED ? next_event(b.received) : waiter.event;
        EQUAL(event.event_data.dto_completion_event_data.user_cookie.as_64, round);
    }
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    EXPECT_CONNECTION(b, DISCONNECTED);
}

static DAT_EVENT_DATA poll_for(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER number)
{
    DAT_EVENT event;

    while (dat_evd_dequeue(evd, &event) != DAT_SUCCESS)
        sched_yield();
    EQUAL(event.event_number, number);
    return event.event_data;
}

static void poll_for_success(DAT_EVD_HANDLE evd)
{
    OK(poll_for(evd, DAT_DTO_COMPLETION_EVENT).dto_completion_event_data.status);
}

static void *go_through_everything_doomed(void *has_finished)
{
    DAT_EVD_HANDLE found;
    DAT_RMR_HANDLE rmr;
    DAT_FD fd;

    OK(pthread_cancel(pthread_self()));
    struct adapter *adapter = open_adapter();
    a = new_side(adapter), b = new_side(adapter);
    OK(connect_locally(&a, listen_anywhere(adapter).qualifier, 0, NULL));
    DAT_EVENT_DATA request = poll_for(adapter->requests, DAT_CONNECTION_REQUEST_EVENT);
    OK(dat_cr_accept(request.cr_arrival_event_data.cr_handle, b.ep, 0, NULL));
    poll_for(a.connection, DAT_CONNECTION_EVENT_ESTABLISHED);
    poll_for(b.connection, DAT_CONNECTION_EVENT_ESTABLISHED);

    /* With a CNO attached, a completion also writes to a descriptor. */
    OK(dat_cno_fd_create(adapter->ia, &fd, &cno));
    OK(dat_evd_modify_cno(b.received, cno));
    for (int size = 8; size <= BUFFER; size *= 2) {
        OK(RECEIVE(b, 0, size, 1));
        OK(WRITE(a, size, REMOTE(b.memory, 0, size), 2, DAT_COMPLETION_SUPPRESS_FLAG));
        OK(SEND(a, 0, size, 3, 0));
        OK(READ(a, size, REMOTE(b.memory, 0, size), 4));
        poll_for_success(b.received);
        poll_for_success(a.sent);
        poll_for_success(a.sent);
    }
    OK(dat_rmr_create(adapter->pz, &rmr));
    for (int i = 0; i < 2; i++) {
        OK(dat_rmr_bind(rmr, a.memory.lmr, LOCAL(a.memory, 0, 8), DAT_MEM_PRIV_REMOTE_READ_FLAG,
                        DAT_VA_TYPE_VA, a.ep, COOKIE(5), 0, &(DAT_RMR_CONTEXT){0}));
        poll_for(a.sent, DAT_RMR_BIND_COMPLETION_EVENT);
    }

    /* Both failures are logged. */
    FAILS_WITH(dat_ep_post_send(a.ep, -1, NULL, COOKIE(6), 0), DAT_INVALID_PARAMETER);
    b.memory.remote_key ^= 0x5555;
    /* On iWARP a write that is refused has succeeded already. */
    OK(adapter->is_iwarp ? READ(a, 8, REMOTE(b.memory, 0, 8), 7) : WRITE(a, 8, REMOTE(b.memory, 0, 8), 7, 0));
    CHECK(poll_for(a.sent, DAT_DTO_COMPLETION_EVENT).dto_completion_event_data.status != DAT_DTO_SUCCESS);
    close_adapter(adapter);
    *(bool *)has_finished = true;
    dat_cno_wait(cno, 0, &found);
    return NULL;
}

OURS(no_other_call_is_a_cancellation_point, "cancellation")
{
    bool has_finished = false;
    pthread_t thread;
    void *result;

    capture_log("warn");
    OK(pthread_create(&thread, NULL, go_through_everything_doomed, &has_finished));
    OK(pthread_join(thread, &result));
    CHECK(has_finished && result == PTHREAD_CANCELED);
    CHECK(log_has("dat_ep_post_send: DAT_INVALID_PARAMETER"));
}
