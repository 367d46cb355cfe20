/* Consumer notification objects. */
#include "fixture.h"

#include <poll.h>

static DAT_CNO_HANDLE cno;
static DAT_EVD_HANDLE found;
static const DAT_EVENT software = {.event_number = DAT_SOFTWARE_EVENT};

static DAT_EVD_HANDLE attached_evd(struct adapter *adapter)
{
    DAT_EVD_HANDLE evd;

    if (!cno)
        OK(dat_cno_create(adapter->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_create(adapter->ia, 8, cno, DAT_EVD_SOFTWARE_FLAG, &evd));
    return evd;
}

#define EXPECT_TRIGGER(evd)                                                                        \
    do {                                                                                           \
        OK(dat_cno_wait(cno, FOR_EVER, &found));                                                   \
        EQUAL(found, evd);                                                                         \
    } while (0)

TEST(a_cno_hears_enabled_evds_only)
{
    struct adapter *adapter = open_adapter();
    DAT_EVD_HANDLE evd = attached_evd(adapter);
    DAT_CNO_PARAM param;

    OK(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &param));
    EQUAL(param.ia_handle, adapter->ia);
    OK(dat_evd_disable(evd));
    OK(dat_evd_post_se(evd, &software));
    found = evd;
    EQUAL(dat_cno_wait(cno, 1000, &found), DAT_QUEUE_EMPTY);
    EQUAL(found, NULL);
    OK(dat_evd_enable(evd));
    OK(dat_evd_post_se(evd, &software));
    EXPECT_TRIGGER(evd);
    FAILS(dat_cno_free(cno), DAT_INVALID_STATE, DAT_INVALID_STATE_CNO_IN_USE);
    OK(dat_evd_free(evd));
    OK(dat_cno_free(cno));
}

TEST(a_completion_triggers_the_cno)
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_bare_side(adapter);

    OK(dat_cno_create(adapter->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_create(adapter->ia, 32, cno, DAT_EVD_DTO_FLAG, &b.received));
    OK(dat_ep_create(adapter->ia, adapter->pz, b.received, b.sent, b.connection, NULL, &b.ep));
    join(&a, &b);
    for (int i = 0; i < 3; i++) {
        OK(RECEIVE(b, 0, MESSAGE, i));
        OK(SEND(a, 0, MESSAGE, i, 0));
        EXPECT_TRIGGER(b.received);
        OK(dat_evd_dequeue(b.received, &(DAT_EVENT){0}));
    }
}

OURS(a_cno_that_is_attached_during_a_wait_takes_nothing_from_the_waiter, "cno")
{
    struct side a, b;
    struct waiter waiter;

    connected_pair(&a, &b);
    attached_evd(a.adapter);
    for (int round = 0; round < 50; round++) {
        OK(RECEIVE(b, 0, 8, round));
        start_waiter(&waiter, b.received);
        OK(SEND(a, 0, 8, round, 0));
        OK(dat_evd_modify_cno(b.received, cno));
        OK(finish_waiter(&waiter));
        EQUAL(waiter.event.event_data.dto_completion_event_data.user_cookie.as_64, round);
        OK(dat_evd_modify_cno(b.received, NULL));
    }
}

OURS(a_cno_loses_no_trigger, "cno")
{
    struct adapter *adapter = open_adapter();
    DAT_EVD_HANDLE first = attached_evd(adapter), second = attached_evd(adapter);

    OK(dat_evd_post_se(first, &software));
    OK(dat_evd_post_se(first, &software));
    OK(dat_evd_post_se(second, &software));
    DAT_EVD_HANDLE order[] = {first, second, first};
    for (int i = 0; i < COUNT(order); i++) {
        EXPECT_TRIGGER(order[i]);
        OK(dat_evd_dequeue(found, &(DAT_EVENT){0}));
    }
    EQUAL(dat_cno_wait(cno, 0, &found), DAT_QUEUE_EMPTY);
    OK(dat_evd_modify_cno(first, NULL));
    OK(dat_evd_post_se(first, &software));
    EQUAL(dat_cno_wait(cno, 0, &found), DAT_QUEUE_EMPTY);
}

static void note_call(DAT_PVOID calls, DAT_EVD_HANDLE evd)
{
    found = evd;
    __atomic_add_fetch((int *)calls, 1, __ATOMIC_SEQ_CST);
}

TEST(an_agent_is_called_once)
{
    DAT_EVD_HANDLE evd = attached_evd(open_adapter());
    DAT_CNO_PARAM param;
    static int calls;

    OK(dat_cno_modify_agent(cno, (DAT_OS_WAIT_PROXY_AGENT){&calls, note_call}));
    OK(dat_evd_post_se(evd, &software));
    UNTIL(__atomic_load_n(&calls, __ATOMIC_SEQ_CST) == 1);
    EQUAL(found, evd);
    OK(dat_cno_query(cno, DAT_CNO_FIELD_ALL, &param));
    EQUAL(param.proxy.agent.proxy_agent_func, NULL);
}

OURS(no_agent_runs_after_its_cno_is_freed, "cno")
{
    struct adapter *adapter = open_adapter();
    static int calls[200];
    int seen[COUNT(calls)];

    for (int i = 0; i < COUNT(calls); i++, cno = NULL) {
        DAT_EVD_HANDLE evd = attached_evd(adapter);

        OK(dat_cno_modify_agent(cno, (DAT_OS_WAIT_PROXY_AGENT){&calls[i], note_call}));
        OK(dat_evd_post_se(evd, &software));
        OK(dat_evd_free(evd));
        OK(dat_cno_free(cno));
        seen[i] = __atomic_load_n(&calls[i], __ATOMIC_SEQ_CST);
    }
    close_adapter(adapter);
    EQUAL(memcmp(seen, calls, sizeof calls), 0);
}

static bool is_readable(DAT_FD fd, int timeout)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout) == 1;
}

OURS(a_descriptor_is_readable_while_an_evd_has_an_event, "cno")
{
    struct side a, b;
    DAT_CNO_HANDLE polled;
    DAT_CNO_PARAM param;
    DAT_EVD_HANDLE named;
    DAT_FD fd;

    connected_pair(&a, &b);
    FAILS(dat_cno_fd_create(a.adapter->ia, NULL, &polled), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_cno_fd_create(a.ep, &fd, &polled), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
    OK(dat_cno_fd_create(a.adapter->ia, &fd, &polled));
    OK(dat_cno_query(polled, DAT_CNO_FIELD_ALL, &param));
    CHECK(param.proxy_type == DAT_PROXY_TYPE_FD && param.proxy.fd == fd);
    OK(dat_evd_modify_cno(b.received, polled));
    for (int asks = 0; asks < 2; asks++) {
        CHECK(!is_readable(fd, 0));
        EQUAL(dat_cno_trigger(polled, &named), DAT_QUEUE_EMPTY);
        EQUAL(named, NULL);
        OK(RECEIVE(b, 0, 8, 1));
        OK(SEND(a, 0, 8, 1, 0));
        CHECK(is_readable(fd, -1));
        if (asks) {
            OK(dat_cno_trigger(polled, &named));
            EQUAL(named, b.received);
        }
        OK(dat_evd_dequeue(b.received, &(DAT_EVENT){0}));
    }
    CHECK(!is_readable(fd, 0));
    FAILS(dat_cno_trigger(polled, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_evd_modify_cno(b.received, NULL));
    OK(dat_cno_free(polled));
    FAILS(dat_cno_trigger(polled, &named), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_CNO);
}

static void *wait_on_cno(void *unused)
{
    DAT_EVD_HANDLE evd = unused;

    OK(dat_cno_wait(cno, FOR_EVER, &evd));
    return evd;
}

/* Starts a thread that waits, and returns once it has opened the descriptor on which it sleeps. */
static pthread_t start_sleeper(void)
{
    int before = entries_in("/proc/self/fd");
    pthread_t thread;

    OK(pthread_create(&thread, NULL, wait_on_cno, NULL));
    UNTIL(entries_in("/proc/self/fd") > before);
    return thread;
}

OURS(a_cancelled_waiter_leaves_its_cno_to_the_others, "cancellation")
{
    struct adapter *adapter = open_adapter();
    DAT_EVD_HANDLE evds[2], woken_by[2];
    pthread_t threads[3];

    for (int i = 0; i < COUNT(evds); i++)
        evds[i] = attached_evd(adapter);
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = start_sleeper();
    cancel_thread(threads[0]);
    for (int i = 0; i < COUNT(evds); i++)
        OK(dat_evd_post_se(evds[i], &software));
    for (int i = 0; i < COUNT(evds); i++)
        OK(pthread_join(threads[i + 1], &woken_by[i]));
    CHECK(woken_by[0] != woken_by[1]);
    for (int i = 0; i < COUNT(evds); i++)
        OK(dat_evd_free(woken_by[i]));
    OK(dat_cno_free(cno));
}

OURS(a_waiter_leaves_with_the_last_evd_or_the_ia, "closing")
{
    for (int closes = 0; closes < 2; closes++) {
        struct adapter *adapter = open_adapter();

        cno = NULL;
        found = attached_evd(adapter);
        pthread_t thread = start_sleeper();
        if (closes)
            close_adapter(adapter);
        else
            OK(dat_evd_free(found));
        OK(pthread_join(thread, &found));
        EQUAL(found, NULL);
    }
}
