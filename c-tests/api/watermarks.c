/* How many receives an endpoint holds, and its watermarks. srq.c has those of shared queues. */
#include "fixture.h"

static struct side a, b;

static int held(struct side *side)
{
    DAT_COUNT count, span;

    OK(dat_ep_recv_query(side->ep, &count, &span));
    EQUAL(span, count);
    return count;
}

OURS(an_endpoint_tells_how_many_receives_it_holds, "watermarks")
{
    a = new_side(open_adapter());
    b = new_side(a.adapter);
    OK(RECEIVE(a, 0, 8, 1));
    EQUAL(held(&a), 1);
    join(&a, &b);
    OK(RECEIVE(a, 0, 8, 2));
    EQUAL(held(&a), 2);
    OK(SEND(b, 0, 8, 0, 0));
    UNTIL(held(&a) == 1);
    EXPECT_DTO(a.received, 1, SUCCESS);
    OK(dat_ep_recv_query(a.ep, NULL, NULL));
    FAILS(dat_ep_recv_query(a.sent, NULL, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EP);
}

OURS(the_soft_watermark_gives_one_event_for_each_setting, "watermarks")
{
    connected_pair(&a, &b);
    FAILS(dat_ep_set_watermark(a.ep, -2, 1), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_ep_set_watermark(a.ep, 1, -2), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    OK(dat_ep_set_watermark(a.ep, 2, DAT_WATERMARK_INFINITE));
    for (int i = 1; i <= 5; i++) {
        OK(RECEIVE(a, 0, 8, i));
        if (i == 3)
            EXPECT_WATERMARK(a.adapter, a.ep, DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT);
        EXPECT_EMPTY(a.adapter->async);
    }
    OK(dat_ep_set_watermark(a.ep, 4, DAT_WATERMARK_INFINITE));
    EXPECT_WATERMARK(a.adapter, a.ep, DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT);
    EQUAL(state_of(a.ep), DAT_EP_STATE_CONNECTED);
}

OURS(the_hard_watermark_breaks_the_connection, "watermarks")
{
    connected_pair(&a, &b);
    OK(dat_ep_set_watermark(a.ep, DAT_WATERMARK_INFINITE, 1));
    OK(RECEIVE(a, 0, 8, 1));
    OK(SEND(b, 0, 8, 0, 0));
    EXPECT_DTO(a.received, 1, SUCCESS);
    OK(RECEIVE(a, 0, 8, 2));
    EQUAL(state_of(a.ep), DAT_EP_STATE_CONNECTED);
    OK(RECEIVE(a, 0, 8, 3));
    EXPECT_CONNECTION(a, BROKEN);
    EXPECT_DTO(a.received, 2, ERR_FLUSHED);
    EXPECT_DTO(a.received, 3, ERR_FLUSHED);

    /* The hard watermark survives a reset, and breaks the next connection as soon as that is
     * made. */
    OK(dat_ep_reset(a.ep));
    OK(RECEIVE(a, 0, 8, 4));
    OK(RECEIVE(a, 0, 8, 5));
    b = new_side(a.adapter);
    join(&b, &a);
    EXPECT_CONNECTION(a, BROKEN);
}
