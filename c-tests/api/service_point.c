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

        OK(dial(&a, qualifier, 0, NULL));
        DAT_EVENT_DATA data = EXPECT(adapter->requests, DAT_CONNECTION_REQUEST_EVENT);
        EQUAL(data.cr_arrival_event_data.conn_qual, qualifier);
        OK(dat_cr_accept(data.cr_arrival_event_data.cr_handle, b.ep, 0, NULL));
        EXPECT_CONNECTION(b, ESTABLISHED);
        OK(dat_psp_free(psp));
        OK(dat_psp_create(adapter->ia, qualifier, adapter->requests, 0, &psp));
    }
}

OURS(a_full_evd_rejects_requests, "overflow")
{
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_side(adapter);
    DAT_COUNT queued = 0;

    adapter->requests = new_evd(adapter, 2, DAT_EVD_CR_FLAG);
    DAT_CONN_QUAL qualifier = listen_anywhere(adapter).qualifier;
    OK(dial(&a, qualifier, 0, NULL));
    UNTIL(dat_evd_wait(adapter->requests, 0, 2, &(DAT_EVENT){0}, &queued) && queued == 1);
    OK(dat_ep_create(adapter->ia, adapter->pz, a.received, a.sent, a.connection, NULL, &b.ep));
    OK(dial(&b, qualifier, 0, NULL));
    OK(dat_ep_create(adapter->ia, adapter->pz, a.received, a.sent, a.connection, NULL, &b.ep));
    OK(dial(&b, qualifier, 0, NULL));
    EXPECT_CONNECTION(a, PEER_REJECTED);
}

OURS(a_psp_refuses_what_it_cannot_do, "arguments")
{
    struct adapter *adapter = open_adapter();
    DAT_PSP_HANDLE psp;

    FAILS_WITH(dat_psp_create(adapter->ia, 5000, adapter->requests, DAT_PSP_PROVIDER_FLAG, &psp),
               DAT_MODEL_NOT_SUPPORTED);
    FAILS(dat_psp_create(adapter->ia, 0, adapter->requests, 0, &psp), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG2);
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
    OK(dial(&a, qualifier, 0, NULL));
    DAT_CR_HANDLE cr = next_request(adapter);
    EQUAL(state_of(b.ep), DAT_EP_STATE_PASSIVE_CONNECTION_PENDING);
    OK(dat_cr_accept(cr, NULL, 0, NULL));
    EXPECT_CONNECTION(b, ESTABLISHED);
    OK(dial(&late, qualifier, 0, NULL));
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
    OK(dial(&a, qualifier, 0, NULL));
    OK(dat_cr_reject(next_request(adapter), 0, NULL));
    EQUAL(state_of(b.ep), DAT_EP_STATE_UNCONNECTED);
}
