/* Endpoints before they connect. */
#include "fixture.h"

static DAT_RETURN try_ep(struct side *side, const DAT_EP_ATTR *attr)
{
    return dat_ep_create(side->adapter->ia, side->adapter->pz, side->received, side->sent,
                         side->connection, attr, &side->ep);
}

TEST(default_attributes_can_be_fed_back)
{
    struct side side = new_side_with(open_adapter(), NULL);
    DAT_EP_PARAM param;

    OK(dat_ep_query(side.ep, DAT_EP_FIELD_ALL, &param));
    CHECK(param.ia_handle == side.adapter->ia && param.pz_handle == side.adapter->pz);
    CHECK(param.recv_evd_handle == side.received && param.request_evd_handle == side.sent);
    CHECK(param.local_ia_address_ptr && param.remote_ia_address_ptr);
    EQUAL(param.ep_state, DAT_EP_STATE_UNCONNECTED);
    CHECK(param.ep_attr.max_recv_dtos == 16 && param.ep_attr.max_request_dtos == 16);
    CHECK(param.ep_attr.max_recv_iov == 4 && param.ep_attr.max_rdma_read_out == 4);
    EQUAL(param.ep_attr.recv_completion_flags, DAT_COMPLETION_EVD_THRESHOLD_FLAG);
    OK(try_ep(&side, &param.ep_attr));
}

TEST(ep_create_checks_its_arguments)
{
    struct side good = new_bare_side(open_adapter()), side = good;
    DAT_EP_ATTR attr = attributes(4);

    side.received = good.connection;
    FAILS(try_ep(&side, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_RECV);
    side = good, side.sent = good.connection;
    FAILS(try_ep(&side, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_REQUEST);
    side = good, side.connection = good.sent;
    FAILS(try_ep(&side, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CONN);
    side = good, side.received = NULL;
    FAILS(try_ep(&side, &attr), DAT_INVALID_PARAMETER, DAT_INVALID_ARG6);
    attr.recv_completion_flags = DAT_COMPLETION_SUPPRESS_FLAG;
    FAILS(try_ep(&good, &attr), DAT_INVALID_PARAMETER, DAT_INVALID_ARG6);
    attr = attributes(good.adapter->attr.max_dto_per_ep + 2);
    EQUAL(try_ep(&good, &attr), DAT_INVALID_PARAMETER | DAT_INVALID_ARG6);
}

TEST(an_ep_may_be_as_deep_as_the_device_allows)
{
    struct adapter *adapter = open_adapter();
    DAT_EP_ATTR attr = attributes(4);

    attr.max_request_dtos = adapter->attr.max_dto_per_ep + !on_stock;
    attr.max_request_iov = 1;
    struct side a = new_side_with(adapter, &attr), b = new_side(adapter);

    join(&a, &b);
    OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 1, 0));
    EXPECT_DTO(a.sent, 1, SUCCESS);
}

TEST(an_unconnected_ep_takes_receives_only)
{
    DAT_EP_ATTR attr = attributes(4);
    struct side side = new_side_with(open_adapter(), &attr);

    FAILS(SEND(side, 0, 8, 0, 0), DAT_INVALID_STATE, DAT_INVALID_STATE_EP_UNCONNECTED);
    FAILS(dat_ep_disconnect(side.ep, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_STATE,
          DAT_INVALID_STATE_EP_UNCONNECTED);
    for (int i = 0; i < 4; i++)
        OK(RECEIVE(side, 0, 8, i));
    FAILS(RECEIVE(side, 0, 8, 4), DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
    OK(dat_ep_reset(side.ep));
    FAILS(RECEIVE(side, 0, 8, 4), DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
}

OURS(freeing_an_unconnected_ep_flushes_its_receives, "events")
{
    struct side side = new_side(open_adapter());

    for (int i = 0; i < 4; i++)
        OK(RECEIVE(side, 0, 8, i));
    OK(dat_ep_free(side.ep));
    for (int i = 0; i < 4; i++)
        EQUAL(EXPECT_DTO(side.received, i, ERR_FLUSHED).ep_handle, side.ep);
}

TEST(an_ep_without_its_parts_cannot_connect)
{
    struct side side = new_bare_side(open_adapter());
    DAT_IA_HANDLE ia = side.adapter->ia;

    OK(dat_ep_create(ia, NULL, side.received, side.sent, side.connection, NULL, &side.ep));
    FAILS(connect_locally(&side, 5000, 0, NULL), DAT_INVALID_STATE, DAT_INVALID_STATE_EP_NOTREADY);
    OK(dat_ep_create(ia, side.adapter->pz, side.received, side.sent, NULL, NULL, &side.ep));
    FAILS(connect_locally(&side, 5000, 0, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CONN);
}

TEST(ep_modify_respects_fields_and_states)
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side(adapter);
    DAT_EP_PARAM param = {.connect_evd_handle = new_evd(adapter, 4, DAT_EVD_CONNECTION_FLAG)};

    FAILS(dat_ep_modify(a.ep, DAT_EP_FIELD_EP_STATE, &param), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG2);
    join(&a, &b);
    FAILS_WITH(dat_ep_modify(a.ep, DAT_EP_FIELD_CONNECT_EVD_HANDLE, &param), DAT_INVALID_STATE);
}

OURS(modified_queues_work, "resizing")
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side_with(adapter, NULL);
    DAT_EP_PARAM param = {.recv_evd_handle = new_evd(adapter, 64, DAT_EVD_DTO_FLAG),
                          .ep_attr.max_recv_dtos = 1};
    DAT_EP_PARAM_MASK mask = DAT_EP_FIELD_RECV_EVD_HANDLE | DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS;

    OK(RECEIVE(b, 0, 8, 0));
    OK(RECEIVE(b, 0, 8, 1));
    FAILS_WITH(dat_ep_modify(b.ep, mask, &param), DAT_INVALID_STATE);
    param.ep_attr.max_recv_dtos = 40;
    OK(dat_ep_modify(b.ep, mask, &param));
    param.connect_evd_handle = new_evd(adapter, 4, DAT_EVD_CONNECTION_FLAG);
    OK(dat_ep_modify(b.ep, DAT_EP_FIELD_CONNECT_EVD_HANDLE, &param));
    OK(dat_evd_free(b.connection));
    b.connection = param.connect_evd_handle;
    for (int i = 2; i < 40; i++)
        OK(RECEIVE(b, 0, 8, i));
    join(&a, &b);
    for (int i = 0; i < 40; i++) {
        OK(SEND(a, 0, 8, i, 0));
        EXPECT_DTO(param.recv_evd_handle, i, SUCCESS);
    }
}

OURS(a_modified_request_queue_works, "resizing")
{
    enum { DEPTH = 40, SEGMENTS = 6 };
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side_with(adapter, NULL);
    DAT_EP_PARAM param = {.request_evd_handle = new_evd(adapter, DEPTH, DAT_EVD_DTO_FLAG),
                          .ep_attr = {.max_request_dtos = DEPTH, .max_request_iov = SEGMENTS}};
    DAT_LMR_TRIPLET segments[SEGMENTS];

    OK(dat_ep_modify(b.ep, DAT_EP_FIELD_REQUEST_EVD_HANDLE | DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_DTOS |
                               DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_IOV, &param));
    join(&a, &b);
    for (int i = 0; i < SEGMENTS; i++)
        segments[i] = *LOCAL(b.memory, 0, 100);
    for (int i = 0; i < DEPTH; i++)
        OK(dat_ep_post_rdma_write(b.ep, SEGMENTS, segments, COOKIE(i), REMOTE(a.memory, 0, SEGMENTS * 100), 0));
    for (int i = 0; i < DEPTH; i++)
        EXPECT_DTO(param.request_evd_handle, i, SUCCESS);
}

OURS(idle_means_nothing_outstanding, "queries")
{
    struct side side = new_side(open_adapter());
    DAT_BOOLEAN receives_idle, requests_idle;

    OK(RECEIVE(side, 0, 8, 0));
    OK(dat_ep_get_status(side.ep, NULL, &receives_idle, &requests_idle));
    CHECK(receives_idle == DAT_FALSE && requests_idle == DAT_TRUE);
}

TEST(the_idle_flags_can_hold_counts)
{
    setenv("DATRAIL_STATUS_COUNTS", "on", 1);
    struct side a, b;
    DAT_BOOLEAN receives, requests;

    connected_pair(&a, &b);
    for (int i = 0; i < 3; i++)
        OK(RECEIVE(a, 0, 8, i));
    OK(dat_ep_get_status(a.ep, NULL, &receives, &requests));
    EQUAL(receives, 3);
    EQUAL(requests, 0);
}

TEST(an_unknown_extension_says_so)
{
    struct side side = new_side(open_adapter());

    EQUAL(dat_extension_op(side.ep, 999), DAT_NOT_IMPLEMENTED);
}
