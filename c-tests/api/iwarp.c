/* What is particular to an adapter on iWARP. */
#include "fixture.h"

#include <dat2/datrail.h>

#pragma weak datrail_query_paths

static struct side a, b;

static void set_up(void)
{
    a = new_side(open_adapter());
    if (!a.adapter->is_iwarp)
        skip("it is for iWARP");
    b = new_side(a.adapter);
}

static DAT_RETURN connect_with(DAT_CONNECT_FLAGS flags)
{
    return dat_ep_connect(a.ep, a.adapter->attr.ia_address_ptr, listen_anywhere(a.adapter).qualifier,
                          FOR_EVER, 0, NULL, DAT_QOS_BEST_EFFORT, flags);
}

static void expect_a_plain_connection(DAT_CONNECT_FLAGS flags)
{
    DAT_COUNT paths = -1;

    set_up();
    EQUAL(a.adapter->provider.supports_multipath, DAT_FALSE);
    FAILS_WITH(connect_with(DAT_CONNECT_MULTIPATH_REQUIRED_FLAG), DAT_MODEL_NOT_SUPPORTED);
    OK(connect_with(flags));
    OK(dat_cr_accept(next_request(a.adapter), b.ep, 0, NULL));
    EXPECT_CONNECTION(a, ESTABLISHED);
    EXPECT_CONNECTION(b, ESTABLISHED);
    for (int i = 0; i < 2; i++) {
        struct side *from = i ? &b : &a, *to = i ? &a : &b;

        fill(from->memory.bytes, BUFFER, i);
        OK(RECEIVE(*to, 0, BUFFER, 1));
        OK(SEND(*from, 0, BUFFER, 2, 0));
        EXPECT_DTO(to->received, 1, SUCCESS);
        EXPECT_DTO(from->sent, 2, SUCCESS);
        CHECK(holds(to->memory.bytes, BUFFER, i));
        OK(datrail_query_paths(from->ep, 0, NULL, &paths));
        EQUAL(paths, 0);
    }
}

OURS(on_iwarp_the_multipath_flag_gives_a_plain_connection, "multipath")
{
    expect_a_plain_connection(DAT_CONNECT_MULTIPATH_FLAG);
}

OURS(on_iwarp_multipath_always_gives_a_plain_connection, "multipath")
{
    setenv("DATRAIL_MULTIPATH", "always", 1);
    expect_a_plain_connection(DAT_CONNECT_DEFAULT_FLAG);
}

OURS(on_iwarp_immediate_data_and_atomics_are_refused, "arguments")
{
    set_up();
    join(&a, &b);
    EQUAL(strcmp(provider_value(&a.adapter->provider, "DAT_IB_IMMED_DATA"), "FALSE"), 0);
    EQUAL(strcmp(provider_value(&a.adapter->provider, "DAT_IB_FETCH_AND_ADD"), "FALSE"), 0);
    FAILS_WITH(dat_ib_post_rdma_write_immed(a.ep, 1, LOCAL(a.memory, 0, 8), COOKIE(1),
                                            REMOTE(b.memory, 0, 8), 7, 0),
               DAT_MODEL_NOT_SUPPORTED);
    FAILS_WITH(dat_ib_post_fetch_and_add(a.ep, 1, LOCAL(a.memory, 0, 8), COOKIE(1), REMOTE(b.memory, 0, 8), 0),
               DAT_MODEL_NOT_SUPPORTED);
}

/* A write whose data has arrived has ended, since it needs no acknowledgement. */
TEST(on_iwarp_a_disconnect_flushes_no_suppressed_request_that_has_ended)
{
    set_up();
    join(&a, &b);
    fill(a.memory.bytes, MESSAGE, 1);
    for (int i = 0; i < 3; i++)
        OK(WRITE(a, MESSAGE, REMOTE(b.memory, i * MESSAGE, MESSAGE), i, DAT_COMPLETION_SUPPRESS_FLAG));
    EXPECT_WRITTEN(a, b.memory.bytes + 2 * MESSAGE, MESSAGE, 1);
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EXPECT_EMPTY(a.sent);
}
