/* Event dispatchers. */
#include "fixture.h"

#include <signal.h>

static DAT_RETURN post_software(DAT_EVD_HANDLE evd, uintptr_t value)
{
    return dat_evd_post_se(evd, &(DAT_EVENT){.event_number = DAT_SOFTWARE_EVENT,
                                             .event_data.software_event_data = {(void *)value}});
}

#define EXPECT_SOFTWARE(evd, value)                                                                \
    EQUAL(EXPECT(evd, DAT_SOFTWARE_EVENT).software_event_data.pointer, value)

static DAT_EVD_HANDLE evd;
static DAT_EVENT event;
static DAT_COUNT more;

TEST(evd_create_checks_its_arguments)
{
    struct adapter *adapter = open_adapter();
    DAT_IA_HANDLE ia = adapter->ia;
    DAT_EVD_PARAM param;

    FAILS(dat_evd_create(ia, 0, NULL, DAT_EVD_DTO_FLAG, &evd), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG2);
    FAILS(dat_evd_create(ia, adapter->attr.max_evd_qlen + 1, NULL, DAT_EVD_DTO_FLAG, &evd),
          DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEVD);
    FAILS(dat_evd_create(ia, 4, NULL, DAT_EVD_ASYNC_FLAG, &evd), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG4);
    FAILS(dat_evd_create(ia, 4, adapter->pz, DAT_EVD_DTO_FLAG, &evd), DAT_INVALID_HANDLE,
          DAT_INVALID_HANDLE_CNO);
    OK(dat_evd_create(ia, 10, NULL, DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG, &evd));
    OK(dat_evd_query(evd, DAT_EVD_FIELD_ALL, &param));
    CHECK(param.ia_handle == ia && param.evd_qlen == 10 && param.cno_handle == NULL);
    EQUAL(param.evd_flags, DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG);
    EQUAL(param.evd_state, DAT_EVD_STATE_ENABLED | DAT_EVD_STATE_WAITABLE);
    OK(dat_evd_free(evd));
    FAILS(dat_evd_free(new_side(adapter).sent), DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_IN_USE);
}

TEST(only_dto_evds_omit_the_class_bit)
{
    struct side side = new_side(open_adapter());

    EQUAL(dat_evd_dequeue(side.sent, &event), DAT_QUEUE_EMPTY);
    EQUAL(dat_evd_wait(side.sent, 2000, 1, &event, &more), DAT_TIMEOUT_EXPIRED);
    FAILS(dat_evd_dequeue(side.connection, &event), DAT_QUEUE_EMPTY, 0);
    FAILS(dat_evd_wait(side.connection, 0, 1, &event, &more), DAT_TIMEOUT_EXPIRED, 0);
}

TEST(software_events_keep_order_and_meet_thresholds)
{
    struct adapter *adapter = open_adapter();

    evd = new_evd(adapter, 3, DAT_EVD_SOFTWARE_FLAG);
    FAILS(post_software(adapter->requests, 1), DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
    FAILS(dat_evd_post_se(evd, &event), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_evd_wait(evd, 0, 0, &event, &more), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    FAILS(dat_evd_wait(evd, 0, 4, &event, &more), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    FAILS(dat_evd_wait(evd, 0, 1, NULL, &more), DAT_INVALID_PARAMETER, DAT_INVALID_ARG4);
    FAILS(dat_evd_wait(evd, 0, 1, &event, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
    OK(post_software(evd, 1));
    OK(post_software(evd, 2));
    FAILS(dat_evd_wait(evd, 1000, 3, &event, &more), DAT_TIMEOUT_EXPIRED, 0);
    EQUAL(more, 2);
    OK(post_software(evd, 3));
    FAILS(post_software(evd, 4), DAT_QUEUE_FULL, 0);
    EXPECT(adapter->async, DAT_ASYNC_ERROR_EVD_OVERFLOW);
    OK(dat_evd_wait(evd, 0, 3, &event, &more));
    CHECK(event.event_data.software_event_data.pointer == (void *)1 && more == 2);
    EXPECT_SOFTWARE(evd, 2);
    EXPECT_SOFTWARE(evd, 3);
}

TEST(a_waiter_owns_the_evd_until_it_is_evicted)
{
    struct waiter waiter;

    evd = new_evd(open_adapter(), 4, DAT_EVD_SOFTWARE_FLAG);
    start_waiter(&waiter, evd);
    FAILS(dat_evd_wait(evd, 0, 1, &event, &more), DAT_INVALID_STATE, 0);
    FAILS(dat_evd_resize(evd, 64), DAT_INVALID_STATE, 0);
    OK(dat_evd_set_unwaitable(evd));
    FAILS(finish_waiter(&waiter), DAT_INVALID_STATE, 0);
    FAILS(dat_evd_wait(evd, 0, 1, &event, &more), DAT_INVALID_STATE,
          DAT_INVALID_STATE_EVD_UNWAITABLE);
    OK(post_software(evd, 1));
    OK(dat_evd_dequeue(evd, &event));
    OK(dat_evd_clear_unwaitable(evd));
    start_waiter(&waiter, evd);
    OK(post_software(evd, 2));
    OK(finish_waiter(&waiter));
}

OURS(a_dto_waiter_wakes_for_more_than_completions, "waiting")
{
    struct waiter waiter;

    evd = new_evd(open_adapter(), 4, DAT_EVD_DTO_FLAG | DAT_EVD_SOFTWARE_FLAG);
    start_waiter(&waiter, evd);
    OK(post_software(evd, 1));
    OK(finish_waiter(&waiter));
    start_waiter(&waiter, evd);
    OK(dat_evd_set_unwaitable(evd));
    OK(dat_evd_clear_unwaitable(evd));
    FAILS_WITH(finish_waiter(&waiter), DAT_INVALID_STATE);
    start_waiter(&waiter, evd);
    OK(dat_evd_free(evd));
    FAILS_WITH(finish_waiter(&waiter), DAT_ABORT);
}

static void ignore(int signal)
{
    (void)signal;
}

TEST(a_signal_interrupts_a_dto_wait)
{
    struct waiter waiter;

    signal(SIGUSR1, ignore);
    start_waiter(&waiter, new_evd(open_adapter(), 4, DAT_EVD_DTO_FLAG));
    UNTIL(pthread_kill(waiter.thread, SIGUSR1) != 0 ||
          __atomic_load_n(&waiter.code, __ATOMIC_ACQUIRE) == DAT_INTERRUPTED_CALL);
    EQUAL(finish_waiter(&waiter), DAT_INTERRUPTED_CALL);
}

OURS(resizing_keeps_events, "resizing")
{
    struct side a, b;

    connected_pair(&a, &b);
    evd = new_evd(a.adapter, 10, DAT_EVD_SOFTWARE_FLAG);
    OK(post_software(evd, 1));
    OK(post_software(evd, 2));
    OK(dat_evd_resize(evd, 12));
    FAILS(dat_evd_resize(evd, 1), DAT_INVALID_STATE, 0);
    FAILS(dat_evd_resize(evd, -1), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_evd_resize(evd, 2));
    FAILS(post_software(evd, 3), DAT_QUEUE_FULL, 0);
    EXPECT_SOFTWARE(evd, 1);

    for (int i = 0; i < 8; i++) {
        OK(RECEIVE(b, 0, MESSAGE, i));
        OK(SEND(a, 0, MESSAGE, i, 0));
        EXPECT_DTO(a.sent, i, SUCCESS);
        if (i == 3)
            OK(dat_evd_resize(b.received, 4096));
    }
    for (int i = 0; i < 8; i++)
        EXPECT_DTO(b.received, i, SUCCESS);
}

OURS(a_short_evd_loses_no_completion, "overflow")
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_bare_side(adapter);
    DAT_EP_ATTR attr = attributes(128);

    b.received = new_evd(adapter, 1, DAT_EVD_DTO_FLAG);
    OK(dat_ep_create(adapter->ia, adapter->pz, b.received, b.sent, b.connection, &attr, &b.ep));
    join(&a, &b);
    for (int i = 0; i < 128; i++)
        OK(RECEIVE(b, 0, MESSAGE, i));
    for (int i = 0; i < 64; i++) {
        OK(SEND(a, 0, MESSAGE, i, 0));
        EXPECT_DTO(a.sent, i, SUCCESS);
    }
    OK(dat_ep_free(b.ep));
    for (int i = 0; i < 64; i++)
        EXPECT_DTO(b.received, i, SUCCESS);
    for (int i = 64; i < 128; i++)
        EXPECT_DTO(b.received, i, ERR_FLUSHED);
    EXPECT_EMPTY(adapter->async);
}

OURS(one_evd_can_take_every_stream, "merging")
{
    struct adapter *adapter = open_adapter();
    struct side all = new_bare_side(adapter), peer = new_side(adapter);

    CHECK(adapter->provider.evd_stream_merging_supported[2][3]);
    adapter->requests = new_evd(adapter, 16, DAT_EVD_DEFAULT_FLAG);
    all.received = all.sent = all.connection = adapter->requests;
    OK(dat_ep_create(adapter->ia, adapter->pz, all.received, all.sent, all.connection, NULL, &all.ep));
    join(&peer, &all);
    OK(RECEIVE(all, 0, 8, 1));
    OK(RECEIVE(all, 0, 8, 2));
    OK(SEND(peer, 0, 8, 0, 0));
    OK(dat_ep_disconnect(peer.ep, DAT_CLOSE_GRACEFUL_FLAG));
    EXPECT_DTO(all.received, 1, SUCCESS);
    EXPECT_DTO(all.received, 2, ERR_FLUSHED);
    EXPECT_CONNECTION(all, DISCONNECTED);
    OK(dat_ep_free(all.ep));
    OK(dat_evd_free(all.received));
}
