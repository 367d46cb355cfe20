/* Ports and devices that fail. These tests cause that, and so run in the lab only. */
#include "fixture.h"

/* Waits for the netdev's IPv4 address to appear in the port's GID table, which the kernel fills
 * asynchronously. An iWARP port has no GID for an address. */
static void await_address(void)
{
    if (strcmp(need("LAB_DRIVER"), "rxe") == 0)
        UNTIL(system("grep -qs c613:0001 /sys/class/infiniband/rxe9/ports/1/gids/?") == 0);
}

static struct adapter *open_spare_rail(void)
{
    OK(system("ip link add spare type veth peer name spare-peer && ip link set spare-peer up &&"
              "ip address add 198.19.0.1/24 dev spare && ip link set spare up &&"
              "rdma link add ${LAB_DRIVER}9 type $LAB_DRIVER netdev spare"));
    await_address();
    return open_named("ofa-v2-spare");
}

static void bounce_spare_rail(void)
{
    struct adapter *adapter = open_spare_rail();
    DAT_PROVIDER_ATTR now;

    /* Closing a second IA on the device must not end the first IA's asynchronous events. */
    close_adapter(open_named("ofa-v2-spare"));
    OK(system("ip link set spare down"));
    EQUAL(EXPECT(adapter->async, DAT_ASYNC_ERROR_IA_CATASTROPHIC).asynch_error_event_data.dat_handle,
          adapter->ia);
    OK(dat_ia_query(adapter->ia, NULL, 0, NULL, DAT_PROVIDER_FIELD_ALL, &now));
    EQUAL(strcmp(provider_value(&now, "DAT_IB_PORT_STATUS"), "DOWN"), 0);
    OK(system("ip link set spare up"));
    UNTIL(!dat_ia_query(adapter->ia, NULL, 0, NULL, DAT_PROVIDER_FIELD_ALL, &now) &&
          !strcmp(provider_value(&now, "DAT_IB_PORT_STATUS"), "ACTIVE"));
    for (DAT_EVENT event; dat_evd_dequeue(adapter->async, &event) == DAT_SUCCESS;)
        EQUAL(event.event_number, DAT_ASYNC_ERROR_IA_CATASTROPHIC);
    close_adapter(adapter);
}

static void cut_spare_rail(void)
{
    enum { SHARED = 7300 };
    struct side a, b, c, d;

    setenv("DATRAIL_PORT_TIMEOUT", "100", 1);
    setenv("DATRAIL_MULTIPATH", "off", 1);
    capture_log("warn");
    connected_pair(&c, &d);
    a = new_side(open_spare_rail()), b = new_side(a.adapter);
    for (int i = 0; i < 2; i++) {
        struct adapter *adapter = i ? a.adapter : c.adapter;

        OK(dat_psp_create(adapter->ia, SHARED, adapter->requests, 0, &(DAT_PSP_HANDLE){0}));
    }
    join(&a, &b);
    OK(RECEIVE(a, 0, 8, 1));
    OK(system("ip link set spare down"));
    EXPECT_CONNECTION(a, BROKEN);
    EXPECT_CONNECTION(b, BROKEN);
    EXPECT_DTO(a.received, 1, ERR_FLUSHED);
    OK(WRITE(c, 8, REMOTE(d.memory, 0, 8), 2, 0));
    EXPECT_DTO(c.sent, 2, SUCCESS);
    EXPECT_EMPTY(c.adapter->async);
    d = new_side(c.adapter);
    OK(connect_locally(&d, SHARED, 0, NULL));
    OK(dat_cr_reject(next_request(c.adapter), 0, NULL));
    EXPECT_CONNECTION(d, PEER_REJECTED);

    OK(dat_ep_reset(a.ep));
    OK(dat_ep_connect(a.ep, a.adapter->attr.ia_address_ptr, 5000, 100000, 0, NULL, 0, 0));
    CHECK(next_event(a.connection).event_number != DAT_CONNECTION_EVENT_ESTABLISHED);
    EXPECT_EMPTY(a.connection);
    CHECK(log_has("198.19.0.1 has not answered on qualifier 5000; port 1 of "));
    CHECK(log_has(a.adapter->is_iwarp ? "siw9 is DOWN" : "rxe9 is DOWN"));
}

static void with_a_spare_rail(void (*body)(void))
{
    need("IN_LAB");
    /* librdmacm keeps a device open until its process ends, and deleting the netdev waits for that. */
    int status = finish_child(start_child(body));
    OK(system("ip link delete spare"));
    EQUAL(status, 0);
}

OURS(a_port_that_bounces_is_reported_without_garbage, "devices")
{
    with_a_spare_rail(bounce_spare_rail);
}

OURS(idle_connections_break_when_their_port_stays_down, "devices")
{
    with_a_spare_rail(cut_spare_rail);
}
