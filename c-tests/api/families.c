/* What only a device profile can show; see lab/profiles. */
#include "fixture.h"

#include <dat2/datrail.h>

#pragma weak datrail_query_paths

__attribute__((weak)) void profile_raise_port_error(int port);

static void need_profile(const char *name)
{
    if (!has_profile(name))
        skip("it needs the lab's profile %s", name);
}

/* Returns whether the connection has multipath. */
static bool connect_asking_for_paths(struct side *a, struct side *b)
{
    DAT_COUNT paths;

    OK(dat_ep_connect(a->ep, a->adapter->attr.ia_address_ptr, listen_anywhere(b->adapter).qualifier, FOR_EVER,
                      0, NULL, DAT_QOS_BEST_EFFORT, DAT_CONNECT_MULTIPATH_FLAG));
    OK(dat_cr_accept(next_request(b->adapter), b->ep, 0, NULL));
    EXPECT_CONNECTION(*a, ESTABLISHED);
    EXPECT_CONNECTION(*b, ESTABLISHED);
    OK(datrail_query_paths(a->ep, 0, NULL, &paths));
    return paths > 0;
}

/* Only inline data needs no lkey. */
static void send_inline(struct side *a, struct side *b)
{
    OK(RECEIVE(*b, 0, 64, 1));
    a->memory.local_key ^= 1;
    OK(SEND(*a, 0, 64, 2, 0));
    EXPECT_DTO(a->sent, 2, SUCCESS);
    EXPECT_DTO(b->received, 1, SUCCESS);
}

/* With 64 bytes of inline data, a work request of mlx5 takes 5 of a send queue's 32768 blocks. */
enum { DEEPEST_WITH_INLINE = 32768 / 5 };

static struct adapter *open_mlx5(void)
{
    need_profile("mlx5");
    setenv("DAPL_MAX_INLINE", "64", 1);
    return open_adapter();
}

static DAT_EP_ATTR with_requests(int depth)
{
    DAT_EP_ATTR attr = attributes(4);

    attr.max_request_dtos = depth;
    return attr;
}

TEST(the_deepest_send_queue_of_the_device_keeps_its_inline_data)
{
    DAT_EP_ATTR attr = with_requests(DEEPEST_WITH_INLINE);

    attr.max_rdma_write_iov = 30;
    struct side a = new_side_with(open_mlx5(), &attr), b = new_side(a.adapter);
    join(&a, &b);
    send_inline(&a, &b);
}

TEST(a_send_queue_that_the_device_advertises_and_refuses_fails_at_creation)
{
    struct side side = new_bare_side(open_mlx5());
    DAT_EP_ATTR attr = with_requests(side.adapter->attr.max_dto_per_ep);

    FAILS_WITH(dat_ep_create(side.adapter->ia, side.adapter->pz, side.received, side.sent, side.connection,
                             &attr, &side.ep),
               DAT_INVALID_PARAMETER);
}

OURS(a_send_queue_with_no_room_for_multipath_gets_a_plain_connection, "multipath")
{
    struct adapter *adapter = open_mlx5();

    /* Multipath adds 64 work requests, and a disconnect one. */
    for (int spare = 64; spare <= 65; spare++) {
        DAT_EP_ATTR attr = with_requests(DEEPEST_WITH_INLINE - spare);
        struct side a = new_side_with(adapter, &attr), b = new_side(adapter);

        EQUAL(connect_asking_for_paths(&a, &b), spare == 65);
        send_inline(&a, &b);
    }
}

OURS(a_receive_queue_with_no_room_for_multipath_gets_a_plain_connection, "multipath")
{
    DAT_EP_ATTR attr = attributes(4);

    need_profile("irdma");
    attr.max_recv_dtos = 4063;
    struct side a = new_side(open_adapter()), b = new_side_with(a.adapter, &attr);
    CHECK(!connect_asking_for_paths(&a, &b));
    send_inline(&a, &b);
}

/* The adapter is opened on port 1, and rdma_cm makes its connections on port 2. */
OURS(a_connection_depends_on_the_port_that_it_was_made_on, "devices")
{
    struct side a, b, c, d;

    need_profile("mlx4");
    if (is_on_sockets())
        skip("the socket manager keeps to its own port");
    unsetenv("DATRAIL_MULTIPATH");
    setenv("DATRAIL_PORT_TIMEOUT", "1", 1);
    connected_pair(&a, &b);
    c = new_side(a.adapter);
    d = new_side(a.adapter);
    join(&c, &d);
    profile_raise_port_error(1);
    EXPECT(a.adapter->async, DAT_ASYNC_ERROR_IA_CATASTROPHIC);
    usleep(100000);
    send_inline(&c, &d);
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(b, DISCONNECTED);
    profile_raise_port_error(2);
    EXPECT_CONNECTION(c, BROKEN);
}
