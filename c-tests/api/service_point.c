/* Public and reserved service points. */
#include "fixture.h"

TEST(a_psp_holds_its_qualifier_and_evd)
{
    struct adapter *adapter = open_adapter();
    struct listener listener = listen_anywhere(adapter);
    DAT_PSP_HANDLE second;
    DAT_PSP_PARAM param;

    CHECK(listener.qualifier >= 1024 && listener.qualifier <= 65535);
    OK(dat_psp_query(listener.psp, DAT_PSP_FIELD_ALL, &param));
    CHECK(param.conn_qual == listener.qualifier && param.evd_handle == adapter->requests);
    FAILS_WITH(dat_psp_create(adapter->ia, listener.qualifier, adapter->requests, 0, &second),
               DAT_CONN_QUAL_IN_USE);
    FAILS(dat_psp_create(adapter->ia, 5000, new_evd(adapter, 4, DAT_EVD_DTO_FLAG), 0, &second),
          DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CR);
    FAILS(dat_evd_free(adapter->requests), DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_IN_USE);
    OK(dat_psp_free(listener.psp));
    OK(dat_evd_free(adapter->requests));
}

TEST(a_large_qualifier_can_be_used_again_while_its_connection_lives)
{
    struct adapter *adapter = open_adapter();
    DAT_CONN_QUAL qualifier = 0xAFFAB1E;
    DAT_PSP_HANDLE psp;

    while (dat_psp_create(adapter->ia, qualifier, adapter->requests, 0, &psp) ==
           DAT_CONN_QUAL_IN_USE)
        qualifier++;
    for (int round = 0; round < 2; round++) {
        struct side a = new_side(adapter), b = new_side(adapter);

        OK(connect_locally(&a, qualifier, 0, NULL));
        DAT_EVENT_DATA data = EXPECT(adapter->requests, DAT_CONNECTION_REQUEST_EVENT);
        EQUAL(data.cr_arrival_event_data.conn_qual, qualifier);
        OK(dat_cr_accept(data.cr_arrival_event_data.cr_handle, b.ep, 0, NULL));
        EXPECT_CONNECTION(b, ESTABLISHED);
        OK(dat_psp_free(psp));
        OK(dat_psp_create(adapter->ia, qualifier, adapter->requests, 0, &psp));
    }
}

TEST(qualifiers_that_share_a_port_reach_one_listener)
{
    enum { FIRST = 94001 };
    struct side side = new_side(open_adapter());
    struct adapter *adapter = side.adapter;
    DAT_CONN_QUAL second = FIRST + (is_on_sockets() ? 65536 : 32001);

    OK(dat_psp_create(adapter->ia, FIRST, adapter->requests, 0, &(DAT_PSP_HANDLE){0}));
    FAILS_WITH(dat_psp_create(adapter->ia, second, adapter->requests, 0, &(DAT_PSP_HANDLE){0}),
               DAT_CONN_QUAL_IN_USE);
    OK(connect_locally(&side, second, 0, NULL));
    /* On verbs the two qualifiers fold to one port, as in stock, so the connect reaches the first
     * listener. The TCP transport tells them apart. */
    if (!is_on_tcp()) {
        DAT_CR_ARRIVAL_EVENT_DATA request =
            EXPECT(adapter->requests, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data;

        EQUAL(request.conn_qual, FIRST);
        OK(dat_cr_reject(request.cr_handle, 0, NULL));
    }
    EQUAL(next_event(side.connection).event_number,
          is_on_tcp() ? DAT_CONNECTION_EVENT_NON_PEER_REJECTED : DAT_CONNECTION_EVENT_PEER_REJECTED);
}

OURS(a_flood_of_garbage_keeps_nobody_out, "overflow")
{
    if (!is_on_tcp() && !is_on_sockets())
        skip("rdma_cm listens on no socket");
    cap_memory();
    struct side side = new_side(open_adapter());
    DAT_CONN_QUAL qualifier = listen_anywhere(side.adapter).qualifier;
    struct sockaddr_in door = *(struct sockaddr_in *)side.adapter->attr.ia_address_ptr;
    unsigned char garbage[400];

    door.sin_port = htons(qualifier + (is_on_sockets() ? 1000 : 0));
    for (int size = 0; size < COUNT(garbage); size++) {
        int peer = socket(AF_INET, SOCK_STREAM, 0);

        fill(garbage, size, size);
        OK(connect(peer, (struct sockaddr *)&door, sizeof door));
        send(peer, garbage, size, MSG_NOSIGNAL);
    }
    OK(connect_locally(&side, qualifier, 4, "real"));
    DAT_CR_PARAM request;
    OK(dat_cr_query(next_request(side.adapter), DAT_CR_FIELD_ALL, &request));
    CHECK(request.private_data_size == 4 && !memcmp(request.private_data, "real", 4));
}

OURS(a_full_evd_rejects_requests, "overflow")
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side(adapter);
    DAT_COUNT queued = 0;

    adapter->requests = new_evd(adapter, 2, DAT_EVD_CR_FLAG);
    DAT_CONN_QUAL qualifier = listen_anywhere(adapter).qualifier;
    OK(connect_locally(&a, qualifier, 0, NULL));
    UNTIL(dat_evd_wait(adapter->requests, 0, 2, &(DAT_EVENT){0}, &queued) && queued == 1);
    OK(dat_ep_create(adapter->ia, adapter->pz, a.received, a.sent, a.connection, NULL, &b.ep));
    OK(connect_locally(&b, qualifier, 0, NULL));
    OK(dat_ep_create(adapter->ia, adapter->pz, a.received, a.sent, a.connection, NULL, &b.ep));
    OK(connect_locally(&b, qualifier, 0, NULL));
    EXPECT_CONNECTION(a, PEER_REJECTED);
}

TEST(a_psp_refuses_unknown_flags_and_takes_qualifier_0)
{
    struct adapter *adapter = open_adapter();
    DAT_PSP_HANDLE psp;

    FAILS(dat_psp_create(adapter->ia, 5000, adapter->requests, 2, &psp), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG4);
    if (is_on_sockets() && geteuid() != 0)
        skip("TCP port 1000 needs privilege");
    OK(dat_psp_create(adapter->ia, 0, adapter->requests, 0, &psp));
    OK(dat_psp_free(psp));
}

static DAT_RSP_HANDLE reserve(struct side *side, DAT_CONN_QUAL *qualifier)
{
    struct listener probe = listen_anywhere(side->adapter);
    DAT_RSP_HANDLE rsp;

    OK(dat_psp_free(probe.psp));
    *qualifier = probe.qualifier;
    OK(dat_rsp_create(side->adapter->ia, *qualifier, side->ep, side->adapter->requests, &rsp));
    EQUAL(state_of(side->ep), DAT_EP_STATE_RESERVED);
    return rsp;
}

TEST(an_rsp_serves_one_request)
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side(adapter), late = new_side(adapter);
    DAT_CONN_QUAL qualifier;
    DAT_RSP_HANDLE rsp = reserve(&b, &qualifier);
    DAT_RSP_PARAM param;

    OK(dat_rsp_query(rsp, DAT_RSP_FIELD_ALL, &param));
    CHECK(param.ep_handle == b.ep && param.conn_qual == qualifier);
    FAILS(dat_ep_free(b.ep), DAT_INVALID_STATE, DAT_INVALID_STATE_EP_RESERVED);
    OK(connect_locally(&a, qualifier, 0, NULL));
    DAT_CR_HANDLE cr = next_request(adapter);
    EQUAL(state_of(b.ep), DAT_EP_STATE_PASSIVE_CONNECTION_PENDING);
    OK(dat_cr_accept(cr, NULL, 0, NULL));
    EXPECT_CONNECTION(b, ESTABLISHED);
    OK(connect_locally(&late, qualifier, 0, NULL));
    EXPECT_CONNECTION(late, PEER_REJECTED);
    OK(dat_rsp_free(rsp));
    EQUAL(state_of(b.ep), DAT_EP_STATE_CONNECTED);
}

TEST(an_rsp_gives_its_ep_back)
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side(adapter);
    DAT_CONN_QUAL qualifier;

    OK(dat_rsp_free(reserve(&b, &qualifier)));
    EQUAL(state_of(b.ep), DAT_EP_STATE_UNCONNECTED);
    reserve(&b, &qualifier);
    OK(connect_locally(&a, qualifier, 0, NULL));
    OK(dat_cr_reject(next_request(adapter), 0, NULL));
    EQUAL(state_of(b.ep), DAT_EP_STATE_UNCONNECTED);
}

static DAT_EP_HANDLE provided_ep(DAT_CR_HANDLE request)
{
    DAT_CR_PARAM param;

    OK(dat_cr_query(request, DAT_CR_FIELD_ALL, &param));
    return param.local_ep_handle;
}

OURS(a_psp_makes_endpoints_if_asked, "service-points")
{
    struct adapter *adapter = open_adapter();
    struct side active = new_side(adapter), passive = new_bare_side(adapter);
    struct listener listener;

    EQUAL(adapter->provider.ep_creator, DAT_PSP_CREATES_EP_IFASKED);
    OK(dat_psp_create_any(adapter->ia, &listener.qualifier, adapter->requests, DAT_PSP_PROVIDER_FLAG,
                          &listener.psp));
    OK(connect_locally(&active, listener.qualifier, 0, NULL));
    DAT_CR_HANDLE request = next_request(adapter);
    passive.ep = provided_ep(request);
    EQUAL(state_of(passive.ep), DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING);
    FAILS(dat_ep_free(passive.ep), DAT_INVALID_STATE, DAT_INVALID_STATE_EP_TENTCONNPENDING);
    OK(dat_cr_reject(request, 0, NULL));
    FAILS(dat_ep_free(passive.ep), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EP);
    EXPECT_CONNECTION(active, PEER_REJECTED);

    OK(dat_ep_reset(active.ep));
    OK(connect_locally(&active, listener.qualifier, 0, NULL));
    passive.ep = provided_ep(request = next_request(adapter));
    FAILS(dat_cr_accept(request, NULL, 0, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CONN);
    OK(dat_ep_modify(passive.ep,
                     DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_RECV_EVD_HANDLE |
                         DAT_EP_FIELD_CONNECT_EVD_HANDLE,
                     &(DAT_EP_PARAM){.pz_handle = adapter->pz,
                                     .recv_evd_handle = passive.received,
                                     .connect_evd_handle = passive.connection}));
    OK(RECEIVE(passive, 0, 8, 1));
    OK(dat_cr_accept(request, NULL, 0, NULL));
    EXPECT_CONNECTION(active, ESTABLISHED);
    EQUAL(EXPECT_CONNECTION(passive, ESTABLISHED).ep_handle, passive.ep);
    OK(SEND(active, 0, 8, 1, 0));
    EXPECT_DTO(passive.received, 1, SUCCESS);
    OK(dat_ep_free(passive.ep));
}

OURS(a_request_is_handed_to_another_service_point, "service-points")
{
    struct adapter *adapter = open_adapter();
    struct side active = new_side(adapter), passive = new_side(adapter);
    struct listener first = listen_anywhere(adapter), elsewhere = listen_anywhere(open_adapter());
    DAT_CONN_QUAL qualifier;
    DAT_RSP_HANDLE second = reserve(&passive, &qualifier);
    DAT_CR_PARAM param;

    OK(connect_locally(&active, first.qualifier, 5, "pass"));
    DAT_CR_HANDLE request = next_request(adapter);
    FAILS(dat_cr_handoff(request, elsewhere.qualifier), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_cr_handoff(request, qualifier));
    FAILS(dat_cr_handoff(request, qualifier), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_CR);
    DAT_CR_ARRIVAL_EVENT_DATA again =
        EXPECT(adapter->requests, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data;
    CHECK(again.sp_handle.rsp_handle == second && again.conn_qual == qualifier);
    OK(dat_cr_query(again.cr_handle, DAT_CR_FIELD_ALL, &param));
    CHECK(strcmp(param.private_data, "pass") == 0 && param.local_ep_handle == passive.ep);
    OK(dat_cr_accept(again.cr_handle, NULL, 0, NULL));
    EXPECT_CONNECTION(active, ESTABLISHED);
}

OURS(a_common_service_point_is_named_by_address_and_port, "service-points")
{
    struct adapter *adapter = open_adapter();
    struct side active = new_side(adapter), passive = new_side(adapter);
    DAT_COMM stream = {AF_INET, SOCK_STREAM, 0}, other = {AF_INET, SOCK_DGRAM, 0};
    struct sockaddr_in any = {.sin_family = AF_INET}, alien = {AF_INET, 0, {htonl(0xC0000201)}, {0}};
    DAT_CSP_HANDLE csp, unmade;
    DAT_CSP_PARAM param;
    DAT_HANDLE_TYPE type;

#define CREATE_CSP(comm, address, handle)                                                          \
    dat_csp_create(adapter->ia, comm, (DAT_IA_ADDRESS_PTR)(address), adapter->requests, handle)
    FAILS_WITH(CREATE_CSP(&other, &any, &unmade), DAT_COMM_NOT_SUPPORTED);
    FAILS_WITH(CREATE_CSP(&stream, &alien, &unmade), DAT_INVALID_ADDRESS);
    FAILS(CREATE_CSP(&stream, NULL, &unmade), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    OK(CREATE_CSP(&stream, &any, &csp));
    OK(dat_get_handle_type(csp, &type));
    OK(dat_csp_query(csp, DAT_CSP_FIELD_ALL, &param));
    CHECK(type == DAT_HANDLE_TYPE_CSP && param.comm->type == SOCK_STREAM);
    CHECK(param.ia_handle == adapter->ia && param.evd_handle == adapter->requests);
    FAILS_WITH(CREATE_CSP(&stream, param.address_ptr, &unmade), DAT_PORT_IN_USE);

    FAILS_WITH(dat_ep_common_connect(active.ep, adapter->attr.ia_address_ptr, FOR_EVER, 0, NULL),
               DAT_INVALID_ADDRESS);
    OK(dat_ep_common_connect(active.ep, param.address_ptr, FOR_EVER, 0, NULL));
    DAT_CR_ARRIVAL_EVENT_DATA request =
        EXPECT(adapter->requests, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data;
    EQUAL(request.sp_handle.csp_handle, csp);
    OK(dat_csp_free(csp));
    FAILS(dat_csp_free(csp), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_CSP);
    OK(dat_cr_accept(request.cr_handle, passive.ep, 0, NULL));
    EXPECT_CONNECTION(active, ESTABLISHED);
    EXPECT_CONNECTION(passive, ESTABLISHED);
}
