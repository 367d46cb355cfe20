/* Making and ending connections. */
#include "fixture.h"

#include <sys/resource.h>

static struct adapter *adapter;
static struct side a, b;
static struct listener listener;

static void set_up(void)
{
    adapter = open_adapter();
    a = new_side(adapter);
    b = new_side(adapter);
    listener = listen_anywhere(adapter);
}

static DAT_RETURN connect_to_address(DAT_IA_ADDRESS_PTR address, DAT_TIMEOUT timeout)
{
    return dat_ep_connect(a.ep, address, listener.qualifier, timeout, 0, NULL, DAT_QOS_BEST_EFFORT,
                          DAT_CONNECT_DEFAULT_FLAG);
}

TEST(a_connection_goes_through_its_states)
{
    DAT_CR_PARAM request;
    DAT_EP_PARAM param;

    set_up();
    OK(connect_locally(&a, listener.qualifier, 6, "hello"));
    DAT_CR_ARRIVAL_EVENT_DATA arrival =
        EXPECT(adapter->requests, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data;
    CHECK(arrival.sp_handle.psp_handle == listener.psp && arrival.conn_qual == listener.qualifier);
    EQUAL(state_of(a.ep), DAT_EP_STATE_ACTIVE_CONNECTION_PENDING);
    FAILS(connect_locally(&a, 1, 0, NULL), DAT_INVALID_STATE, DAT_INVALID_STATE_EP_ACTCONNPENDING);

    OK(dat_cr_query(arrival.cr_handle, (DAT_CR_PARAM_MASK)DAT_CSP_FIELD_ALL, &request));
    CHECK(request.private_data_size >= 6 && !strcmp(request.private_data, "hello"));
    EQUAL(request.remote_ia_address_ptr->sa_family, AF_INET);
    *(char *)request.private_data = 'j';
    OK(dat_cr_accept(arrival.cr_handle, b.ep, 6, request.private_data));
    EQUAL(strcmp(EXPECT_CONNECTION(a, ESTABLISHED).private_data, "jello"), 0);
    EQUAL(EXPECT_CONNECTION(b, ESTABLISHED).private_data_size, 0);
    EQUAL(strcmp(request.private_data, "jello"), 0);

    OK(dat_ep_query(a.ep, DAT_EP_FIELD_ALL, &param));
    CHECK(param.ep_state == DAT_EP_STATE_CONNECTED && param.remote_port_qual == listener.qualifier);
    if (!on_stock) {
        DAT_EP_PARAM passive;

        EQUAL(param.local_port_qual, request.remote_port_qual);
        OK(dat_ep_query(b.ep, DAT_EP_FIELD_ALL, &passive));
        CHECK(param.local_port_qual != 0 && passive.local_port_qual != 0);
    }
    EQUAL(((struct sockaddr_in *)param.remote_ia_address_ptr)->sin_addr.s_addr,
          ((struct sockaddr_in *)adapter->attr.ia_address_ptr)->sin_addr.s_addr);
    FAILS(dat_ep_reset(a.ep), DAT_INVALID_STATE, DAT_INVALID_STATE_EP_CONNECTED);

    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    UNTIL(state_of(b.ep) == DAT_EP_STATE_DISCONNECTED);
    OK(dat_ep_disconnect(b.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EXPECT_CONNECTION(b, DISCONNECTED);
    EXPECT_EMPTY(b.connection);
    EQUAL(state_of(a.ep), DAT_EP_STATE_DISCONNECTED);
}

TEST(connect_checks_its_arguments)
{
    set_up();
    FAILS(connect_to_address(NULL, FOR_EVER), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(connect_to_address(adapter->attr.ia_address_ptr, 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG4);
    FAILS_WITH(dat_ep_connect(a.ep, adapter->attr.ia_address_ptr, 1, FOR_EVER, 0, NULL, 0x100, 0),
               DAT_MODEL_NOT_SUPPORTED);
    EQUAL(state_of(a.ep), DAT_EP_STATE_UNCONNECTED);
}

TEST(a_rejected_ep_can_be_reset_and_used)
{
    set_up();
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    OK(dat_cr_reject(next_request(adapter), 5, "busy"));
    EQUAL(strcmp(EXPECT_CONNECTION(a, PEER_REJECTED).private_data, "busy"), 0);
    EQUAL(state_of(a.ep), DAT_EP_STATE_DISCONNECTED);
    for (int round = 0; round < 2; round++) {
        OK(dat_ep_reset(a.ep));
        OK(dat_ep_reset(b.ep));
        join(round ? &a : &b, round ? &b : &a);
        OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
        EXPECT_CONNECTION(a, DISCONNECTED);
        EXPECT_CONNECTION(b, DISCONNECTED);
    }
}

OURS(a_rejection_flushes_the_receives, "events")
{
    set_up();
    OK(RECEIVE(a, 0, 8, 1));
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    OK(dat_cr_reject(next_request(adapter), 0, NULL));
    EXPECT_CONNECTION(a, PEER_REJECTED);
    OK(dat_ep_reset(a.ep));
    OK(dat_ep_free(a.ep));
    EXPECT_DTO(a.received, 1, ERR_FLUSHED);
    EXPECT_EMPTY(a.received);
}

OURS(a_silent_address_gives_one_event, "events")
{
    need("IN_LAB");
    if (strcmp(need("TEST_NETDEV"), "lo") == 0)
        skip("every address on loopback answers");
    capture_log("warn");
    set_up();
    struct sockaddr_in silent = *(struct sockaddr_in *)adapter->attr.ia_address_ptr;

    /* No guest of the lab has an address that ends in 200. */
    ((unsigned char *)&silent.sin_addr)[3] = 200;
    OK(connect_to_address((DAT_IA_ADDRESS_PTR)&silent, 300000));
    int number = next_event(a.connection).event_number;
    CHECK(number == DAT_CONNECTION_EVENT_UNREACHABLE || number == DAT_CONNECTION_EVENT_TIMED_OUT);
    CHECK(log_has(".200 has not answered") && log_has(adapter->attr.adapter_name) && log_has(" is ACTIVE"));
    OK(dat_ep_reset(a.ep));
    join(&a, &b);
}

OURS(an_abandoned_request_keeps_no_thread_busy, "events")
{
    set_up();
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    next_request(adapter);
    OK(dat_ep_free(a.ep));
    /* Waits for the process to become idle. If a library thread were spinning, the test would time
     * out. */
    for (double used = 1; used > 0.01;) {
        double before = seconds_on(CLOCK_PROCESS_CPUTIME_ID);

        usleep(200000);
        used = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - before;
    }
}

TEST(nothing_listens)
{
    set_up();
    OK(dat_psp_free(listener.psp));
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    EXPECT_CONNECTION(a, NON_PEER_REJECTED);
}

TEST(a_connect_is_refused_before_its_timeout_if_nothing_listens)
{
    enum { TIMEOUT = 4000000 };

    setenv("DATRAIL_LISTENER_WAIT", "3600000", 1);
    set_up();
    OK(dat_psp_free(listener.psp));
    OK(dat_ep_connect(a.ep, adapter->attr.ia_address_ptr, listener.qualifier, TIMEOUT, 0, NULL, 0, 0));
    EXPECT_CONNECTION(a, NON_PEER_REJECTED);
}

OURS(a_listener_may_come_late, "late-listener")
{
    setenv("DATRAIL_LISTENER_WAIT", "60000", 1);
    set_up();
    OK(dat_psp_free(listener.psp));
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    FAILS_WITH(dat_evd_wait(a.connection, 100000, 1, &(DAT_EVENT){0}, &(DAT_COUNT){0}),
               DAT_TIMEOUT_EXPIRED);
    OK(dat_psp_create(adapter->ia, listener.qualifier, adapter->requests, 0, &listener.psp));
    OK(dat_cr_accept(next_request(adapter), b.ep, 0, NULL));
    EXPECT_CONNECTION(a, ESTABLISHED);
}

TEST(an_unanswered_request_times_out)
{
    set_up();
    OK(connect_to_address(adapter->attr.ia_address_ptr, 200000));
    EXPECT_CONNECTION(a, TIMED_OUT);
    EQUAL(state_of(a.ep), DAT_EP_STATE_DISCONNECTED);
}

OURS(a_cancelled_connect_ends_in_one_event, "events")
{
    set_up();
    OK(RECEIVE(a, 0, 8, 1));
    OK(connect_to_address(adapter->attr.ia_address_ptr, 200000));
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    next_event(a.connection);
    EXPECT_DTO(a.received, 1, ERR_FLUSHED);
    FAILS_WITH(dat_evd_wait(a.connection, 400000, 1, &(DAT_EVENT){0}, &(DAT_COUNT){0}),
               DAT_TIMEOUT_EXPIRED);
}

OURS(accepting_an_abandoned_request_fails_by_event, "events")
{
    set_up();
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    DAT_CR_HANDLE cr = next_request(adapter);
    OK(dat_ep_free(a.ep));
    OK(RECEIVE(b, 0, 8, 1));
    OK(dat_cr_accept(cr, b.ep, 0, NULL));
    if (adapter->is_iwarp) {
        /* iWARP cannot withdraw a request. Had dat_ep_free waited for the driver to give the request
         * up, the accept would have failed. */
        EXPECT_CONNECTION(b, ESTABLISHED);
        EXPECT_CONNECTION(b, DISCONNECTED);
    } else {
        EXPECT_CONNECTION(b, ACCEPT_COMPLETION_ERROR);
    }
    EXPECT_DTO(b.received, 1, ERR_FLUSHED);
}

OURS(private_data_is_bounded_and_measured, "private-data")
{
    unsigned char data[300];

    cap_memory();
    set_up();
    fill(data, sizeof data, 1);
    int limit = adapter->provider.max_private_data_size;
    FAILS(connect_locally(&a, listener.qualifier, limit + 1, data), DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
    FAILS(connect_locally(&a, listener.qualifier, INT32_MAX, data), DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
    FAILS(connect_locally(&a, listener.qualifier, -1, data), DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
    FAILS(connect_locally(&a, listener.qualifier, 1, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG6);
    OK(connect_locally(&a, listener.qualifier, limit, data));
    OK(dat_cr_reject(next_request(adapter), 3, data));
    EQUAL(EXPECT_CONNECTION(a, PEER_REJECTED).private_data_size, 3);
    OK(dat_ep_reset(a.ep));
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    DAT_CR_HANDLE cr = next_request(adapter);
    bool is_on_cma = !is_on_tcp() && !is_on_sockets();
    FAILS(dat_cr_accept(cr, b.ep, (is_on_cma ? 160 : limit) + 1, data), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    FAILS(dat_cr_reject(cr, (is_on_cma ? 144 : limit) + 1, data), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_cr_accept(cr, b.ep, 5, data));
    EQUAL(EXPECT_CONNECTION(a, ESTABLISHED).private_data_size, 5);
    FAILS(dat_cr_reject(cr, 0, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_CR);
}

TEST(dup_connect_reaches_the_same_service)
{
    set_up();
    struct side c = new_side(adapter), d = new_side(adapter);
    FAILS_WITH(dat_ep_dup_connect(c.ep, a.ep, FOR_EVER, 0, NULL, 0), DAT_INVALID_STATE);
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    OK(dat_cr_accept(next_request(adapter), b.ep, 0, NULL));
    EXPECT_CONNECTION(a, ESTABLISHED);
    OK(dat_ep_dup_connect(c.ep, a.ep, FOR_EVER, 0, NULL, 0));
    DAT_CR_HANDLE cr = next_request(adapter);
    EQUAL(dat_cr_accept(cr, b.ep, 0, NULL), DAT_INVALID_STATE);
    OK(dat_cr_accept(cr, d.ep, 0, NULL));
    EXPECT_CONNECTION(c, ESTABLISHED);
}

TEST(disconnect_flushes_receives_before_it_returns)
{
    DAT_EVENT event;

    connected_pair(&a, &b);
    OK(RECEIVE(a, 0, 8, 1));
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    OK(dat_evd_dequeue(a.received, &event));
    EQUAL(event.event_data.dto_completion_event_data.status, DAT_DTO_ERR_FLUSHED);
    EXPECT_CONNECTION(a, DISCONNECTED);
    OK(SEND(a, 0, 8, 2, 0));
    EXPECT_DTO(a.sent, 2, ERR_FLUSHED);
}

OURS(a_flush_is_a_plain_dto_event, "events")
{
    connected_pair(&a, &b);
    OK(RECEIVE(b, 0, 8, 1));
    OK(dat_ep_free(a.ep));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EXPECT_CONNECTION(b, DISCONNECTED);
    OK(RECEIVE(b, 0, 8, 2));
    for (int i = 0; i < 2; i++)
        EQUAL(EXPECT(b.received, DAT_DTO_COMPLETION_EVENT).dto_completion_event_data.operation,
              DAT_DTO_RECEIVE);
}

OURS(a_graceful_disconnect_finishes_its_sends, "graceful")
{
    connected_pair(&a, &b);
    need_rnr_retry(a.adapter);
    fill(a.memory.bytes, BUFFER, 1);
    OK(SEND(a, 0, BUFFER, 1, 0));
    OK(SEND(a, 0, BUFFER, 2, DAT_COMPLETION_SUPPRESS_FLAG));
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    EQUAL(state_of(a.ep), DAT_EP_STATE_DISCONNECT_PENDING);
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    OK(SEND(a, 0, 8, 3, 0));
    OK(RECEIVE(b, 0, BUFFER, 1));
    OK(RECEIVE(b, 0, BUFFER, 2));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_DTO(a.sent, 3, ERR_FLUSHED);
    EXPECT_EMPTY(a.sent);
    EXPECT_DTO(b.received, 1, SUCCESS);
    EXPECT_DTO(b.received, 2, SUCCESS);
    CHECK(holds(b.memory.bytes, BUFFER, 1));
}

OURS(a_graceful_disconnect_delivers_every_send_that_has_a_receive, "graceful")
{
    enum { SENDS = 100, SIZE = 8192 };

    connected_pair(&a, &b);
    fill(a.memory.bytes, SIZE, 1);
    for (int i = 0; i < SENDS; i++)
        OK(RECEIVE(b, 0, SIZE, i));
    for (int i = 0; i < SENDS; i++)
        OK(SEND(a, 0, SIZE, i, DAT_COMPLETION_SUPPRESS_FLAG));
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    for (int i = 0; i < SENDS; i++)
        EQUAL(EXPECT_DTO(b.received, i, SUCCESS).transfered_length, SIZE);
    CHECK(holds(b.memory.bytes, SIZE, 1));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EXPECT_EMPTY(a.sent);
}

TEST(an_ep_takes_every_call_straight_after_a_graceful_disconnect)
{
    connected_pair(&a, &b);
    need_rnr_retry(a.adapter);
    OK(SEND(a, 0, MESSAGE, 1, 0));
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    /* Stock's rdma_cm provider is disconnected a moment later. */
    UNTIL(!on_stock || state_of(a.ep) == DAT_EP_STATE_DISCONNECTED);
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    OK(SEND(a, 0, MESSAGE, 2, 0));
    OK(dat_ep_reset(a.ep));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EQUAL(state_of(a.ep), DAT_EP_STATE_UNCONNECTED);
    /* Stock's reset discards the completions. */
    for (int cookie = 1; cookie <= 2 && !on_stock; cookie++)
        EXPECT_DTO(a.sent, cookie, ERR_FLUSHED);
}

OURS(a_graceful_disconnect_does_not_wait_for_ever, "graceful")
{
    setenv("DATRAIL_DRAIN_TIMEOUT", "50", 1);
    connected_pair(&a, &b);
    need_rnr_retry(a.adapter);
    OK(SEND(a, 0, MESSAGE, 1, DAT_COMPLETION_SUPPRESS_FLAG));
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EXPECT_DTO(a.sent, 1, ERR_FLUSHED);
    EXPECT_EMPTY(a.sent);
}

OURS(ipv6_carries_a_connection, "ipv6")
{
    DAT_EVD_HANDLE async = NULL;
    DAT_IA_HANDLE ia;

    if (is_on_sockets())
        skip("the socket manager has IPv4 only");
    setenv("DATRAIL_IP_VERSION", "6", 1);
    if (dat_ia_open(need("TEST_IA"), 1, &async, &ia) == DAT_INVALID_ADDRESS && !getenv("IN_LAB"))
        skip("the netdev has no IPv6 address");
    OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    set_up();
    EQUAL(adapter->attr.ia_address_ptr->sa_family, AF_INET6);
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    FAILS_WITH(connect_to_address((DAT_IA_ADDRESS_PTR)&v4, FOR_EVER), DAT_INVALID_ADDRESS);
    join(&a, &b);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(SEND(a, 0, MESSAGE, 1, 0));
    EXPECT_DTO(b.received, 1, SUCCESS);
}

OURS(a_thousand_connects_at_once_all_succeed_and_end_once, "set-up")
{
    enum { CONNECTIONS = 1000 };
    struct rlimit descriptors;
    DAT_EP_ATTR attr = attributes(2);
    DAT_CONN_QUAL qualifier;
    DAT_EP_HANDLE ends[2 * CONNECTIONS];

    if (getenv("UNDER_VALGRIND") || getenv("DATRAIL_MULTIPATH"))
        skip("it would take minutes");
    OK(getrlimit(RLIMIT_NOFILE, &descriptors));
    descriptors.rlim_cur = descriptors.rlim_max;
    OK(setrlimit(RLIMIT_NOFILE, &descriptors));
    struct adapter *adapter = open_adapter();
    /* The provider takes the mmap offset 0x90000 for a sign of failure. */
    if (is_soft_iwarp(adapter))
        skip("libibverbs's provider for Soft-iWARP fails to create the 72nd small QP");
    struct side side = new_bare_side(adapter);
    adapter->requests = new_evd(adapter, CONNECTIONS, DAT_EVD_CR_FLAG);
    qualifier = listen_anywhere(adapter).qualifier;
    for (int i = 0; i < 2 * CONNECTIONS; i++) {
        OK(dat_ep_create(adapter->ia, adapter->pz, side.received, side.sent, side.connection, &attr,
                         &side.ep));
        OK(i < CONNECTIONS ? connect_locally(&side, qualifier, 0, NULL)
                           : dat_cr_accept(next_request(adapter), side.ep, 0, NULL));
    }
    for (int i = 0; i < COUNT(ends); i++)
        ends[i] = EXPECT_CONNECTION(side, ESTABLISHED).ep_handle;
    for (int i = 0; i < COUNT(ends); i++)
        OK(dat_ep_disconnect(ends[i], i % 2));
    /* If an EP had a second DISCONNECTED event, this would free it twice and fail. */
    for (int i = 0; i < COUNT(ends); i++)
        OK(dat_ep_free(EXPECT_CONNECTION(side, DISCONNECTED).ep_handle));
    EXPECT_EMPTY(side.connection);
}

OURS(every_class_of_service_is_offered_and_no_other, "qos")
{
    struct side side = new_side(open_adapter());

    EQUAL(side.adapter->provider.dat_qos_supported, 0xF);
    FAILS_WITH(dat_ep_connect(side.ep, side.adapter->attr.ia_address_ptr, 1024, FOR_EVER, 0, NULL,
                              0x10, DAT_CONNECT_DEFAULT_FLAG),
               DAT_MODEL_NOT_SUPPORTED);
    EQUAL(state_of(side.ep), DAT_EP_STATE_UNCONNECTED);
}
