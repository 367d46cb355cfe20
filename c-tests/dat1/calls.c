/* Every export of libdat.so.1 that takes a handle, with guard bytes around each output. */
#include "guards.h"

#include <dat/dat_registry.h>

#define FOUR_GIB ((DAT_VLEN)1 << 32)

static DAT_EVENT_DATA *expect(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER number)
{
    DAT_EVENT *event = GUARDED(DAT_EVENT);

    OK(dat_evd_wait(evd, FOR_EVER, 1, event, GUARDED(DAT_COUNT)));
    EQUAL(event->event_number, number);
    EQUAL(event->evd_handle, evd);
    return &event->event_data;
}

static void expect_dto(DAT_EVD_HANDLE evd, DAT_EP_HANDLE ep, int cookie, DAT_VLEN length)
{
    DAT_EVENT *event = GUARDED(DAT_EVENT);
    DAT_DTO_COMPLETION_EVENT_DATA *dto = &event->event_data.dto_completion_event_data;

    UNTIL(dat_evd_dequeue(evd, event) == DAT_SUCCESS);
    EQUAL(event->event_number, DAT_DTO_COMPLETION_EVENT);
    EQUAL(dto->ep_handle, ep);
    EQUAL(dto->user_cookie.as_64, cookie);
    EQUAL(dto->status, DAT_DTO_SUCCESS);
    EQUAL(dto->transfered_length, length);
}

TEST(an_ia_is_described)
{
    struct adapter *adapter = open_adapter();
    DAT_IA_ATTR *attr = GUARDED(DAT_IA_ATTR), *unwanted = GUARDED(DAT_IA_ATTR);
    DAT_PROVIDER_ATTR *provider = GUARDED(DAT_PROVIDER_ATTR);
    DAT_EVD_HANDLE *async = GUARDED(DAT_EVD_HANDLE);
    DAT_IA_HANDLE *copy = GUARDED(DAT_IA_HANDLE);

    OK(dat_ia_query(adapter->ia, async, DAT_IA_FIELD_IA_VENDOR_ATTR, attr, 0, NULL));
    EQUAL(*async, adapter->async);
    CHECK(attr->max_mtu_size >= BUFFER && attr->max_mtu_size < FOUR_GIB);
    EQUAL(attr->max_rdma_size, attr->max_mtu_size);
    CHECK(attr->max_lmr_block_size > FOUR_GIB);
    EQUAL(attr->max_rdma_read_per_ep_out_guaranteed, DAT_TRUE);
    CHECK(attr->num_transport_attr == 0 && attr->num_vendor_attr == 0 && !attr->vendor_attr);

    OK(dat_ia_query(adapter->ia, NULL, 0, unwanted, DAT_PROVIDER_FIELD_PROVIDER_SPECIFIC_ATTR, provider));
    CHECK(provider->dapl_version_major == 1 && provider->dapl_version_minor == 2);
    EQUAL(strcmp(provider_value(provider, "DAT_IB_PORT_STATUS"), "ACTIVE"), 0);
    EQUAL(*provider_value(provider, "DAT_EXTENSION_INTERFACE"), 0);

    /* The first bit beyond 1.2's is one of 2.0's. */
    FAILS(dat_ia_query(adapter->ia, NULL, DAT_IA_FIELD_ALL + 1, unwanted, 0, NULL), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG3);
    FAILS(dat_ia_query(adapter->ia, NULL, DAT_IA_ALL, unwanted, DAT_PROVIDER_FIELD_ALL, NULL),
          DAT_INVALID_PARAMETER, DAT_INVALID_ARG6);
    CHECK(is_untouched(unwanted, sizeof *unwanted));
    OK(dats_get_ia_handle(adapter->ia, copy));
    EQUAL(*copy, adapter->ia);
}

TEST(a_handle_has_a_type_and_a_context)
{
    DAT_PZ_HANDLE *pz = GUARDED(DAT_PZ_HANDLE);
    DAT_PZ_PARAM *param = GUARDED(DAT_PZ_PARAM);
    DAT_HANDLE_TYPE *type = GUARDED(DAT_HANDLE_TYPE);
    DAT_CONTEXT *context = GUARDED(DAT_CONTEXT);
    DAT_IA_HANDLE ia = open_adapter()->ia;

    OK(dat_pz_create(ia, pz));
    OK(dat_pz_query(*pz, DAT_PZ_FIELD_ALL, param));
    OK(dat_get_handle_type(*pz, type));
    OK(dat_set_consumer_context(*pz, COOKIE(-7)));
    OK(dat_get_consumer_context(*pz, context));
    CHECK(param->ia_handle == ia && *type == DAT_HANDLE_TYPE_PZ && context->as_64 == -7ull);
    OK(dat_pz_free(*pz));
    FAILS(dat_pz_free(*pz), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_PZ);
}

static void on_event(DAT_PVOID calls, DAT_EVD_HANDLE evd)
{
    __atomic_store_n((DAT_EVD_HANDLE *)calls, evd, __ATOMIC_SEQ_CST);
}

TEST(an_evd_triggers_its_cno)
{
    DAT_IA_HANDLE ia = open_adapter()->ia;
    DAT_HANDLE *cno = GUARDED(DAT_HANDLE), *evd = GUARDED(DAT_HANDLE), *found = GUARDED(DAT_HANDLE);
    DAT_CNO_PARAM *notifier = GUARDED(DAT_CNO_PARAM);
    DAT_EVD_PARAM *param = GUARDED(DAT_EVD_PARAM);
    DAT_EVENT posted = {DAT_SOFTWARE_EVENT, .event_data.software_event_data = {&posted}};
    DAT_EVENT *nothing = GUARDED(DAT_EVENT);
    static DAT_EVD_HANDLE reported;

    OK(dat_cno_create(ia, DAT_OS_WAIT_PROXY_AGENT_NULL, cno));
    OK(dat_cno_query(*cno, DAT_CNO_FIELD_ALL, notifier));
    CHECK(notifier->ia_handle == ia && !notifier->agent.proxy_agent_func);
    OK(dat_evd_create(ia, 4, NULL, DAT_EVD_SOFTWARE_FLAG, evd));
    OK(dat_evd_modify_cno(*evd, *cno));
    OK(dat_evd_resize(*evd, 9));
    OK(dat_evd_disable(*evd));
    OK(dat_evd_set_unwaitable(*evd));
    OK(dat_evd_query(*evd, DAT_EVD_FIELD_ALL, param));
    CHECK(param->evd_qlen >= 9 && param->cno_handle == *cno);
    EQUAL(param->evd_state, DAT_EVD_STATE_DISABLED | DAT_EVD_STATE_UNWAITABLE);
    OK(dat_evd_enable(*evd));
    OK(dat_evd_clear_unwaitable(*evd));

    FAILS_WITH(dat_evd_dequeue(*evd, nothing), DAT_QUEUE_EMPTY);
    FAILS_WITH(dat_evd_wait(*evd, 1, 1, nothing, GUARDED(DAT_COUNT)), DAT_TIMEOUT_EXPIRED);
    CHECK(is_untouched(nothing, sizeof *nothing));
    OK(dat_evd_post_se(*evd, BOUNDED(posted)));
    OK(dat_cno_wait(*cno, FOR_EVER, found));
    EQUAL(*found, *evd);
    /* A call that is refused takes no event. */
    FAILS(dat_evd_dequeue(*evd, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_evd_wait(*evd, 0, 1, NULL, GUARDED(DAT_COUNT)), DAT_INVALID_PARAMETER, DAT_INVALID_ARG4);
    EQUAL(expect(*evd, DAT_SOFTWARE_EVENT)->software_event_data.pointer, &posted);

    OK(dat_cno_modify_agent(*cno, (DAT_OS_WAIT_PROXY_AGENT){&reported, on_event}));
    OK(dat_cno_query(*cno, DAT_CNO_FIELD_AGENT, notifier));
    CHECK(notifier->agent.instance_data == &reported && notifier->agent.proxy_agent_func == on_event);
    OK(dat_evd_post_se(*evd, &posted));
    UNTIL(__atomic_load_n(&reported, __ATOMIC_SEQ_CST) == *evd);
    FAILS(dat_cno_free(*cno), DAT_INVALID_STATE, DAT_INVALID_STATE_CNO_IN_USE);
    OK(dat_evd_free(*evd));
    OK(dat_cno_free(*cno));
}

TEST(a_waiting_thread_can_be_cancelled)
{
    DAT_EVD_HANDLE evd = new_evd(open_adapter(), 4, DAT_EVD_SOFTWARE_FLAG);
    struct waiter waiter;

    start_waiter(&waiter, evd);
    cancel_thread(waiter.thread);
    EXPECT_EMPTY(evd);
}

TEST(an_endpoint_keeps_its_attributes_and_follows_each_bit_of_a_mask)
{
    struct adapter *adapter = open_adapter();
    struct side side = new_bare_side(adapter), other = new_bare_side(adapter);
    DAT_EP_HANDLE *ep = GUARDED(DAT_EP_HANDLE);
    DAT_EP_PARAM *param = GUARDED(DAT_EP_PARAM), wanted;
    DAT_EP_ATTR attr;

    memset(&attr, 0, sizeof attr);
    attr.max_mtu_size = 1001, attr.max_rdma_size = 1002, attr.qos = DAT_QOS_ECONOMY;
    attr.max_recv_dtos = 11, attr.max_request_dtos = 12, attr.max_recv_iov = 2, attr.max_request_iov = 3;
    attr.max_rdma_read_in = 4, attr.max_rdma_read_out = 5, attr.max_rdma_read_iov = 1, attr.max_rdma_write_iov = 2;
    OK(dat_ep_create(adapter->ia, adapter->pz, side.received, side.sent, side.connection, BOUNDED(attr), ep));
    OK(dat_ep_query(*ep, DAT_EP_FIELD_ALL, param));
    EQUAL(memcmp(&param->ep_attr.max_mtu_size, &attr.max_mtu_size, offsetof(DAT_EP_ATTR, ep_transport_specific_count) - 8), 0);
    CHECK(param->ia_handle == adapter->ia && param->pz_handle == adapter->pz && !param->srq_handle);
    EQUAL(param->local_ia_address_ptr->sa_family, AF_INET);

    /* What the mask does not select is not looked at. */
    memset(&wanted, 0xEE, sizeof wanted);
    wanted.recv_evd_handle = other.received, wanted.connect_evd_handle = other.connection;
    wanted.ep_attr.max_rdma_size = 77;
    OK(dat_ep_modify(*ep, DAT_EP_FIELD_RECV_EVD_HANDLE | DAT_EP_FIELD_CONNECT_EVD_HANDLE |
                     DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE, BOUNDED(wanted)));
    OK(dat_ep_query(*ep, DAT_EP_FIELD_ALL, param));
    CHECK(param->recv_evd_handle == other.received && param->request_evd_handle == side.sent);
    CHECK(param->connect_evd_handle == other.connection);
    CHECK(param->ep_attr.max_mtu_size == 1001 && param->ep_attr.max_rdma_size == 77);
    FAILS(dat_ep_modify(*ep, DAT_EP_FIELD_REMOTE_PORT_QUAL, param), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_ep_free(*ep));
}

/* Stock 1.2 refuses a max_request_iov of 0. */
TEST(an_endpoint_that_only_receives_may_ask_for_request_segments)
{
    struct side side = new_bare_side(open_adapter());
    DAT_EP_ATTR attr = attributes(4);

    attr.max_request_dtos = 0;
    OK(dat_ep_create(side.adapter->ia, side.adapter->pz, side.received, NULL, side.connection, &attr, &side.ep));
}

TEST(requests_are_rejected_handed_off_and_accepted)
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side(adapter), c = new_side(adapter), d = new_side(adapter);
    DAT_HANDLE *psp = GUARDED(DAT_HANDLE), *rsp = GUARDED(DAT_HANDLE);
    DAT_CONN_QUAL *first = GUARDED(DAT_CONN_QUAL), *second = GUARDED(DAT_CONN_QUAL);
    DAT_PSP_PARAM *public = GUARDED(DAT_PSP_PARAM);
    DAT_RSP_PARAM *reserved = GUARDED(DAT_RSP_PARAM);
    DAT_CR_PARAM *request = GUARDED(DAT_CR_PARAM);
    DAT_EP_STATE *state = GUARDED(DAT_EP_STATE);

    OK(dat_psp_create_any(adapter->ia, first, adapter->requests, DAT_PSP_CONSUMER_FLAG, psp));
    OK(dat_psp_create_any(adapter->ia, second, adapter->requests, DAT_PSP_CONSUMER_FLAG, rsp));
    FAILS_WITH(dat_psp_create(adapter->ia, *first, adapter->requests, 0, GUARDED(DAT_HANDLE)), DAT_CONN_QUAL_IN_USE);
    OK(dat_psp_query(*psp, DAT_PSP_FIELD_ALL, public));
    EQUAL(public->conn_qual, *first);
    OK(dat_psp_free(*rsp));
    OK(dat_rsp_create(adapter->ia, *second, b.ep, adapter->requests, rsp));
    OK(dat_rsp_query(*rsp, DAT_RSP_FIELD_ALL, reserved));
    EQUAL(reserved->ep_handle, b.ep);

    OK(connect_locally(&a, *first, 0, NULL));
    OK(dat_cr_reject(next_request(adapter)));
    EQUAL(expect(a.connection, DAT_CONNECTION_EVENT_PEER_REJECTED)->connect_event_data.ep_handle, a.ep);
    OK(dat_ep_reset(a.ep));

    OK(dat_ep_connect(a.ep, adapter->attr.ia_address_ptr, *first, FOR_EVER, 6, "hello", DAT_QOS_BEST_EFFORT, 0));
    DAT_CR_ARRIVAL_EVENT_DATA *arrival = &expect(adapter->requests, DAT_CONNECTION_REQUEST_EVENT)->cr_arrival_event_data;
    CHECK(arrival->sp_handle.psp_handle == *psp && arrival->conn_qual == *first);
    OK(dat_cr_query(arrival->cr_handle, DAT_CR_FIELD_ALL, request));
    EQUAL(strcmp(request->private_data, "hello"), 0);
    OK(dat_cr_handoff(arrival->cr_handle, *second));
    OK(dat_cr_accept(next_request(adapter), NULL, 4, "yes"));
    DAT_CONNECTION_EVENT_DATA *answer = &expect(a.connection, DAT_CONNECTION_EVENT_ESTABLISHED)->connect_event_data;
    CHECK(answer->private_data_size == 4 && strcmp(answer->private_data, "yes") == 0);
    EXPECT_CONNECTION(b, ESTABLISHED);
    OK(dat_rsp_free(*rsp));

    OK(dat_ep_dup_connect(c.ep, a.ep, FOR_EVER, 0, NULL, DAT_QOS_BEST_EFFORT));
    OK(dat_cr_accept(next_request(adapter), d.ep, 0, NULL));
    EXPECT_CONNECTION(c, ESTABLISHED);
    OK(dat_ep_get_status(c.ep, state, GUARDED(DAT_BOOLEAN), GUARDED(DAT_BOOLEAN)));
    EQUAL(*state, DAT_EP_STATE_CONNECTED);
    FAILS(dat_ep_reset(c.ep), DAT_INVALID_STATE, DAT_INVALID_STATE_EP_CONNECTED);
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
    expect(b.connection, DAT_CONNECTION_EVENT_DISCONNECTED);
}

/* Stock 1.2 rejects so. A request that is dropped unanswered gets the same REJ from the kernel. */
TEST(a_reject_with_no_private_data_is_the_peers)
{
    struct side side = new_side(open_adapter());

    if (is_on_tcp() || is_on_sockets() || side.adapter->is_iwarp)
        skip("it needs the REJ of InfiniBand or RoCE");
    struct adapter *server = open_adapter();
    OK(connect_locally(&side, listen_anywhere(server).qualifier, 0, NULL));
    next_request(server);
    close_adapter(server);
    /* Multipath knows by its address that this peer is datrail, and tries other rails after a refusal. */
    if (getenv("DATRAIL_MULTIPATH") && side.adapter->provider.supports_multipath)
        EXPECT_CONNECTION(side, NON_PEER_REJECTED);
    else
        EXPECT_CONNECTION(side, PEER_REJECTED);
}

TEST(private_data_may_be_as_long_as_on_stock)
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side(adapter);
    int asked = is_on_sockets() ? 92 : 48;
    unsigned char bytes[196];
    DAT_CR_PARAM request;

    fill(bytes, sizeof bytes, 1);
    OK(connect_locally(&a, listen_anywhere(adapter).qualifier, asked, bytes));
    DAT_CR_HANDLE cr = next_request(adapter);
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    CHECK(holds(request.private_data, asked, 1));
    OK(dat_cr_accept(cr, b.ep, sizeof bytes, bytes));
    DAT_CONNECTION_EVENT_DATA answer = EXPECT_CONNECTION(a, ESTABLISHED);
    CHECK(answer.private_data_size == sizeof bytes && holds(answer.private_data, sizeof bytes, 1));
    EXPECT_CONNECTION(b, ESTABLISHED);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(SEND(a, 0, MESSAGE, 1, 0));
    EXPECT_DTO(b.received, 1, SUCCESS);
}

TEST(segments_are_gathered_and_scattered)
{
    struct side a, b;
    DAT_COUNT *held = GUARDED(DAT_COUNT);

    connected_pair(&a, &b);
    DAT_LMR_TRIPLET from[] = {*LOCAL(a.memory, 0, 100), *LOCAL(a.memory, 100, 1), *LOCAL(a.memory, 101, 899)};
    DAT_LMR_TRIPLET to[] = {*LOCAL(b.memory, 0, 600), *LOCAL(b.memory, 600, 600)};
    DAT_RMR_TRIPLET target = *REMOTE(b.memory, 2000, MESSAGE);

    from[1].pad = to[0].pad = target.pad = -1;
    fill(a.memory.bytes, MESSAGE, 1);
    OK(dat_ep_set_watermark(b.ep, DAT_WATERMARK_INFINITE, DAT_WATERMARK_INFINITE));
    OK(dat_ep_post_recv(b.ep, 2, *BOUNDED(to), COOKIE(1), 0));
    OK(dat_ep_post_recv(b.ep, 1, to, COOKIE(2), 0));
    OK(dat_ep_recv_query(b.ep, held, GUARDED(DAT_COUNT)));
    EQUAL(*held, 2);
    OK(dat_ep_post_send(a.ep, 3, *BOUNDED(from), COOKIE(3), 0));
    expect_dto(a.sent, a.ep, 3, MESSAGE);
    expect_dto(b.received, b.ep, 1, MESSAGE);
    CHECK(holds(b.memory.bytes, MESSAGE, 1));

    OK(dat_lmr_sync_rdma_read(a.adapter->ia, from, 3));
    OK(dat_ep_post_rdma_write(a.ep, 3, from, COOKIE(4), BOUNDED(target), 0));
    OK(dat_ep_post_rdma_read(a.ep, 1, LOCAL(a.memory, 4000, MESSAGE), COOKIE(5), BOUNDED(target), 0));
    expect_dto(a.sent, a.ep, 4, MESSAGE);
    expect_dto(a.sent, a.ep, 5, MESSAGE);
    OK(dat_lmr_sync_rdma_write(a.adapter->ia, to, 2));
    CHECK(holds(b.memory.bytes + 2000, MESSAGE, 1) && holds(a.memory.bytes + 4000, MESSAGE, 1));

    OK(dat_ep_post_send(a.ep, 0, NULL, COOKIE(6), 0));
    expect_dto(b.received, b.ep, 2, 0);
}

TEST(a_wrong_list_of_segments_is_refused)
{
    static DAT_LMR_TRIPLET many[1024];
    struct side a, b;

    connected_pair(&a, &b);
    for (int i = 0; i < COUNT(many); i++)
        many[i] = *LOCAL(a.memory, i, 1);
    FAILS(dat_ep_post_send(a.ep, -1, BOUNDED(*many), COOKIE(0), 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_ep_post_send(a.ep, 1025, BOUNDED(*many), COOKIE(0), 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_ep_post_recv(a.ep, 1, NULL, COOKIE(0), 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    FAILS(WRITE(a, 8, NULL, 0, 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
    /* Soft-iWARP's provider does not count the segments of a post. */
    if (!is_soft_iwarp(a.adapter))
        FAILS_WITH(dat_ep_post_send(a.ep, COUNT(many), many, COOKIE(0), 0), DAT_INVALID_PARAMETER);
    /* A long list is converted to its end. */
    many[COUNT(many) - 1].segment_length += FOUR_GIB;
    FAILS(dat_ep_post_send(a.ep, COUNT(many), many, COOKIE(0), 0), DAT_LENGTH_ERROR, 0);
    EXPECT_EMPTY(a.sent);
}

/* Cut to 32 bits, each of these lengths would be accepted. */
TEST(a_length_beyond_32_bits_is_refused)
{
    const DAT_VLEN length = FOUR_GIB + 8;
    DAT_EP_PARAM param = {.ep_attr = attributes(4)};
    struct side a, b;
    DAT_HANDLE made, srq;

    capture_log("error");
    connected_pair(&a, &b);
    struct adapter *adapter = a.adapter;
    FAILS(SEND(a, 0, length, 0, 0), DAT_LENGTH_ERROR, 0);
    CHECK(log_has("dat_ep_post_send: DAT_LENGTH_ERROR: a length of 4294967304 bytes"));
    FAILS(RECEIVE(a, 0, length, 0), DAT_LENGTH_ERROR, 0);
    FAILS(WRITE(a, length, REMOTE(b.memory, 0, 8), 0, 0), DAT_LENGTH_ERROR, 0);
    FAILS(READ(a, length, REMOTE(b.memory, 0, 8), 0), DAT_LENGTH_ERROR, 0);
    OK(dat_srq_create(adapter->ia, adapter->pz, &(DAT_SRQ_ATTR){4, 1, 0}, &srq));
    FAILS(dat_srq_post_recv(srq, 1, LOCAL(a.memory, 0, length), COOKIE(0)), DAT_LENGTH_ERROR, 0);
    OK(dat_rmr_create(adapter->pz, &made));
    FAILS(dat_rmr_bind(made, LOCAL(a.memory, 0, length), DAT_MEM_PRIV_ALL_FLAG, a.ep, COOKIE(0), 0, NULL),
          DAT_LENGTH_ERROR, 0);

    param.ep_attr.max_mtu_size = length;
    FAILS(dat_ep_create(adapter->ia, adapter->pz, a.received, a.sent, a.connection, &param.ep_attr, &made),
          DAT_INVALID_PARAMETER, DAT_INVALID_ARG6);
    param.ep_attr.max_mtu_size = 8, param.ep_attr.max_rdma_size = length;
    FAILS(dat_ep_create_with_srq(adapter->ia, adapter->pz, a.received, a.sent, a.connection, srq, &param.ep_attr, &made),
          DAT_INVALID_PARAMETER, DAT_INVALID_ARG7);
    FAILS(dat_ep_modify(new_side(adapter).ep, DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE, &param), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG3);

    /* The remote length is not that of the transfer. */
    OK(WRITE(a, 8, REMOTE(b.memory, 0, FOUR_GIB), 1, 0));
    expect_dto(a.sent, a.ep, 1, 8);
}

TEST(regions_are_created_bound_and_described)
{
    DAT_HANDLE *lmr = GUARDED(DAT_HANDLE), *rmr = GUARDED(DAT_HANDLE);
    DAT_UINT32 *lkey = GUARDED(DAT_UINT32), *rkey = GUARDED(DAT_UINT32), *bound_key = GUARDED(DAT_UINT32);
    DAT_UINT64 *size = GUARDED(DAT_UINT64), *address = GUARDED(DAT_UINT64);
    DAT_LMR_PARAM *local = GUARDED(DAT_LMR_PARAM);
    DAT_RMR_PARAM *remote = GUARDED(DAT_RMR_PARAM);
    struct side a, b;

    connected_pair(&a, &b);
    DAT_HANDLE ia = a.adapter->ia, pz = a.adapter->pz;
    DAT_REGION_DESCRIPTION region = {.for_va = b.memory.bytes};
    FAILS(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, region, BUFFER, pz, ALL_ACCESS, NULL, lkey, rkey, size, address),
          DAT_INVALID_PARAMETER, DAT_INVALID_ARG7);
    OK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, region, BUFFER, pz, ALL_ACCESS, lmr, lkey, rkey, size, address));
    CHECK(*size == BUFFER && *address == (uintptr_t)b.memory.bytes);
    OK(dat_lmr_query(*lmr, DAT_LMR_FIELD_ALL, local));
    CHECK(local->lmr_context == *lkey && local->rmr_context == *rkey && local->mem_priv == ALL_ACCESS);
    CHECK(local->length == BUFFER && local->registered_address == *address && local->pz_handle == pz);

    DAT_LMR_TRIPLET range = {*lkey, 0, *address + 100, MESSAGE}, beyond = {*lkey, 0, *address + 1, BUFFER};
    OK(dat_rmr_create(pz, rmr));
    FAILS(dat_rmr_bind(*rmr, NULL, ALL_ACCESS, b.ep, COOKIE(0), 0, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_rmr_bind(*rmr, &beyond, ALL_ACCESS, b.ep, COOKIE(0), 0, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_rmr_bind(*rmr, BOUNDED(range), ALL_ACCESS, b.ep, COOKIE(9), 0, bound_key));
    DAT_RMR_BIND_COMPLETION_EVENT_DATA *bind = &expect(b.sent, DAT_RMR_BIND_COMPLETION_EVENT)->rmr_completion_event_data;
    CHECK(bind->rmr_handle == *rmr && bind->user_cookie.as_64 == 9 && bind->status == DAT_RMR_BIND_SUCCESS);
    OK(dat_rmr_query(*rmr, DAT_RMR_FIELD_ALL, remote));
    EQUAL(memcmp(&remote->lmr_triplet, &range, sizeof range), 0);
    CHECK(remote->rmr_context == *bound_key && remote->mem_priv == ALL_ACCESS);

    fill(a.memory.bytes, MESSAGE, 2);
    OK(WRITE(a, MESSAGE, (&(DAT_RMR_TRIPLET){*bound_key, 0, range.virtual_address, MESSAGE}), 1, 0));
    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_WRITTEN(a, b.memory.bytes + 100, MESSAGE, 2);
    FAILS(dat_lmr_free(*lmr), DAT_INVALID_STATE, DAT_INVALID_STATE_LMR_IN_USE);
    OK(dat_rmr_free(*rmr));
    OK(dat_lmr_free(*lmr));
}

TEST(an_srq_feeds_an_endpoint)
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_bare_side(adapter);
    DAT_HANDLE *srq = GUARDED(DAT_HANDLE), *ep = GUARDED(DAT_HANDLE);
    DAT_SRQ_PARAM *param = GUARDED(DAT_SRQ_PARAM);
    DAT_SRQ_ATTR sizes = {8, 1, DAT_SRQ_LW_DEFAULT};
    DAT_EP_ATTR attr = attributes(4);

    OK(dat_srq_create(adapter->ia, adapter->pz, BOUNDED(sizes), srq));
    OK(dat_srq_resize(*srq, 6));
    OK(dat_srq_post_recv(*srq, 1, BOUNDED(*LOCAL(b.memory, 0, MESSAGE)), COOKIE(1)));
    OK(dat_srq_query(*srq, DAT_SRQ_FIELD_ALL, param));
    CHECK(param->srq_state == DAT_SRQ_STATE_OPERATIONAL && param->max_recv_dtos >= 6 && param->pz_handle == adapter->pz);
    OK(dat_srq_set_lw(*srq, 3));
    EQUAL(expect(adapter->async, DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR)->asynch_error_event_data.reason,
          DAT_SRQ_LOW_WATERMARK_EVENT);
    OK(dat_ep_create_with_srq(adapter->ia, adapter->pz, b.received, b.sent, b.connection, *srq, BOUNDED(attr), ep));
    b.ep = *ep;
    join(&a, &b);
    fill(a.memory.bytes, MESSAGE, 3);
    OK(SEND(a, 0, MESSAGE, 2, 0));
    expect_dto(b.received, b.ep, 1, MESSAGE);
    CHECK(holds(b.memory.bytes, MESSAGE, 3));
    FAILS_WITH(dat_srq_free(*srq), DAT_INVALID_STATE);
    OK(dat_ep_free(b.ep));
    OK(dat_srq_free(*srq));
}

/* Stock 1.2 posts up to 200 bytes inline, and so never looks at their lkey. */
TEST(a_short_send_is_copied_as_on_stock)
{
    unsigned char bytes[200];
    struct side a, b;

    if (getenv("UNDER_QEMU"))
        skip("qemu-user has no process_vm_readv");
    /* That holds on an adapter for 2.0 too. */
    if (is_on_tcp())
        use_dat_conf("tcp-lo u2.0 nonthreadsafe default libdatrail-tcp.so dapl.2.0 \"lo 0\" \"\"\n");
    connected_pair(&a, &b);
    if (a.adapter->is_iwarp)
        skip("on iWARP, stock copies 64 bytes");
    fill(bytes, sizeof bytes, 4);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(dat_ep_post_send(a.ep, 1, &(DAT_LMR_TRIPLET){0, 0, (uintptr_t)bytes, sizeof bytes}, COOKIE(2), 0));
    memset(bytes, 0, sizeof bytes);
    expect_dto(a.sent, a.ep, 2, sizeof bytes);
    expect_dto(b.received, b.ep, 1, sizeof bytes);
    CHECK(holds(b.memory.bytes, sizeof bytes, 4));
}

extern void *__libc_malloc(size_t size);
static __thread volatile long allocations;

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

/* libdat.so.1 has no heap but libc's. */
TEST(posting_and_polling_allocate_nothing)
{
    DAT_LMR_TRIPLET list[4];
    struct side a, b;
    DAT_EVENT event;

    if (getenv("UNDER_VALGRIND"))
        skip("valgrind replaces the hook on malloc");
    connected_pair(&a, &b);
    CHECK(allocations > 0);
    allocations = 0;
    for (int count = 1; count <= COUNT(list); count++) {
        list[count - 1] = *LOCAL(a.memory, 0, MESSAGE);
        OK(RECEIVE(b, 0, BUFFER, 0));
        OK(dat_ep_post_send(a.ep, count, list, COOKIE(0), 0));
        OK(dat_ep_post_rdma_write(a.ep, count, list, COOKIE(0), REMOTE(b.memory, 0, BUFFER), 0));
        OK(READ(a, 8, REMOTE(b.memory, 0, 8), 0));
        for (int i = 0; i < 4; i++)
            UNTIL(dat_evd_dequeue(i ? a.sent : b.received, &event) == DAT_SUCCESS);
    }
    EQUAL(allocations, 0);
}
