/* Unreliable datagram endpoints. */
#include "fixture.h"

enum { HEADER = 40 };

static struct adapter *adapter;
static struct listener listener;

static DAT_EP_ATTR for_datagrams(void)
{
    DAT_EP_ATTR attr = attributes(8);

    attr.service_type = (DAT_SERVICE_TYPE)DAT_IB_SERVICE_TYPE_UD;
    return attr;
}

static struct side new_datagram_side(void)
{
    DAT_EP_ATTR attr = for_datagrams();

    if (!adapter) {
        adapter = open_adapter();
        listener = listen_anywhere(adapter);
    }
    EQUAL(strcmp(provider_value(&adapter->provider, "DAT_IB_UD"), is_on_sockets() ? "TRUE" : ""), 0);
    if (!is_on_sockets()) {
        struct side side = new_bare_side(adapter);

        FAILS_WITH(dat_ep_create(adapter->ia, adapter->pz, side.received, side.sent, side.connection,
                                 &attr, &side.ep),
                   DAT_INVALID_PARAMETER);
        skip("only the socket manager has datagrams");
    }
    return new_side_with(adapter, &attr);
}

static DAT_IB_EXTENSION_EVENT_DATA expect_extension(DAT_EVD_HANDLE evd, int number, int type,
                                                    DAT_EVENT_DATA *data)
{
    DAT_EVENT event = next_event(evd);
    DAT_IB_EXTENSION_EVENT_DATA extension;

    memcpy(&extension, event.event_extension_data, sizeof extension);
    EQUAL(event.event_number, number);
    EQUAL(extension.type, type);
    *data = event.event_data;
    return extension;
}

static DAT_CR_HANDLE ask(struct side *side)
{
    DAT_EVENT_DATA data;

    OK(connect_locally(side, listener.qualifier, 4, "who"));
    expect_extension(adapter->requests, DAT_IB_UD_CONNECTION_REQUEST_EVENT, DAT_IB_UD_CONNECT_REQUEST, &data);
    return data.cr_arrival_event_data.cr_handle;
}

static DAT_IB_ADDR_HANDLE expect_peer(struct side *side, int type, const char *text)
{
    DAT_EVENT_DATA data;
    DAT_IB_EXTENSION_EVENT_DATA found =
        expect_extension(side->connection, DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED, type, &data);

    EQUAL(data.connect_event_data.ep_handle, side->ep);
    EQUAL(data.connect_event_data.private_data_size, strlen(text) + 1);
    EQUAL(strcmp(data.connect_event_data.private_data, text), 0);
    EQUAL(memcmp(&found.remote_ah.ia_addr, adapter->attr.ia_address_ptr, 8), 0);
    OK(dat_ib_ud_cm_free(side->ep, found.context));
    FAILS_WITH(dat_ib_ud_cm_free(side->ep, found.context), DAT_INVALID_PARAMETER);
    return found.remote_ah;
}

/* Returns the passive side's address, and stores the active side's. */
static DAT_IB_ADDR_HANDLE introduce(struct side *active, struct side *passive, DAT_IB_ADDR_HANDLE *back)
{
    OK(dat_cr_accept(ask(active), passive->ep, 3, "me"));
    *back = expect_peer(passive, DAT_IB_UD_PASSIVE_REMOTE_AH, "who");
    return expect_peer(active, DAT_IB_UD_REMOTE_AH, "me");
}

#define SEND_TO(side, size, to, cookie, flags)                                                     \
    dat_ib_post_send_ud((side).ep, 1, LOCAL((side).memory, BUFFER / 2, size), to, COOKIE(cookie), flags)

static void expect_delivery(struct side *from, DAT_IB_ADDR_HANDLE *address, struct side *to, int size)
{
    DAT_EVENT_DATA data;
    DAT_DTO_COMPLETION_EVENT_DATA *done = &data.dto_completion_event_data;

    fill(from->memory.bytes + BUFFER / 2, size, size);
    OK(RECEIVE(*to, 0, HEADER + size, 1));
    OK(SEND_TO(*from, size, address, 2, 0));
    expect_extension(from->sent, DAT_IB_DTO_EVENT, DAT_IB_UD_SEND, &data);
    CHECK(done->status == DAT_DTO_SUCCESS && done->operation == (DAT_DTOS)DAT_IB_DTO_SEND_UD);
    expect_extension(to->received, DAT_IB_DTO_EVENT, DAT_IB_UD_RECV, &data);
    CHECK(done->status == DAT_DTO_SUCCESS && done->operation == (DAT_DTOS)DAT_IB_DTO_RECV_UD);
    EQUAL(done->transfered_length, HEADER + size);
    CHECK(holds(to->memory.bytes + HEADER, size, size));
}

OURS(one_datagram_endpoint_serves_many_peers, "datagrams")
{
    struct side hub = new_datagram_side(), spokes[3];
    DAT_IB_ADDR_HANDLE to_hub, to_spoke[COUNT(spokes)];
    int mtu = atoi(provider_value(&adapter->provider, "DAT_IB_TRANSPORT_MTU"));

    for (int i = 0; i < COUNT(spokes); i++) {
        spokes[i] = new_datagram_side();
        to_hub = introduce(&spokes[i], &hub, &to_spoke[i]);
    }
    OK(dat_ib_ud_ah_free(hub.ep, &to_spoke[0]));
    OK(dat_ep_disconnect(hub.ep, DAT_CLOSE_ABRUPT_FLAG));
    for (int i = 0; i < COUNT(spokes); i++) {
        expect_delivery(&spokes[i], &to_hub, &hub, 8 + i);
        expect_delivery(&hub, &to_spoke[i], &spokes[i], mtu - i);
    }
    struct side stranger = new_datagram_side();
    expect_delivery(&stranger, &to_hub, &hub, MESSAGE);
    EQUAL(state_of(hub.ep), DAT_EP_STATE_UNCONNECTED);
    FAILS_WITH(SEND_TO(hub, mtu + 1, &to_spoke[0], 0, 0), DAT_LENGTH_ERROR);
    OK(RECEIVE(hub, 0, MESSAGE, 3));
    OK(dat_ep_free(hub.ep));
    EXPECT_DTO(hub.received, 3, ERR_FLUSHED);
    EXPECT_EMPTY(hub.connection);
}

OURS(suppressed_datagrams_never_jam_and_are_not_flushed, "datagrams")
{
    struct side a = new_datagram_side(), b = new_datagram_side();
    DAT_IB_ADDR_HANDLE to_a, to_b = introduce(&a, &b, &to_a);
    DAT_BOOLEAN is_idle;

    for (int i = 0; i < 100; i++)
        OK(SEND_TO(a, 8, &to_b, i, DAT_COMPLETION_SUPPRESS_FLAG));
    OK(SEND_TO(a, 8, &to_b, 100, 0));
    EXPECT_DTO(a.sent, 100, SUCCESS);
    OK(dat_ep_get_status(a.ep, NULL, NULL, &is_idle));
    CHECK(is_idle);
    OK(RECEIVE(a, 0, MESSAGE, 1));
    OK(SEND_TO(b, 8, &to_a, 0, DAT_COMPLETION_SUPPRESS_FLAG));
    EXPECT_DTO(a.received, 1, SUCCESS);
    OK(dat_ep_free(b.ep));
    EXPECT_EMPTY(b.sent);
}

OURS(a_datagram_endpoint_outlives_its_mistakes, "datagrams")
{
    struct side a = new_datagram_side(), b = new_datagram_side(), reliable = new_side(adapter);
    DAT_IB_ADDR_HANDLE to_a, to_b = introduce(&a, &b, &to_a), made_up = {.ah = (void *)&a};
    DAT_CR_HANDLE request = ask(&a);
    DAT_EVENT_DATA data;

    FAILS(dat_cr_accept(request, reliable.ep, 0, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_cr_reject(request, 3, "no"));
    expect_extension(a.connection, DAT_IB_UD_CONNECTION_REJECT_EVENT, DAT_IB_UD_CONNECT_REJECT, &data);
    EQUAL(strcmp(data.connect_event_data.private_data, "no"), 0);
    OK(dat_psp_free(listener.psp));
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    expect_extension(a.connection, DAT_IB_UD_CONNECTION_ERROR_EVENT, DAT_IB_UD_CONNECT_ERROR, &data);
    FAILS_WITH(SEND_TO(a, 8, &made_up, 0, 0), DAT_INVALID_PARAMETER);
    FAILS_WITH(SEND_TO(a, 8, NULL, 0, 0), DAT_INVALID_PARAMETER);
    FAILS_WITH(SEND_TO(reliable, 8, &to_b, 0, 0), DAT_INVALID_HANDLE);
    FAILS_WITH(SEND(a, 0, 8, 0, 0), DAT_INVALID_STATE);
    FAILS_WITH(dat_ep_modify(a.ep, DAT_EP_FIELD_PZ_HANDLE, &(DAT_EP_PARAM){0}), DAT_INVALID_STATE);
    expect_delivery(&a, &to_b, &b, MESSAGE);
}
