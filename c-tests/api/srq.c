/* Shared receive queues. */
#include "fixture.h"

static struct adapter *adapter;
static DAT_SRQ_HANDLE srq;
static struct buffer pool;

static void set_up(int depth)
{
    adapter = open_adapter();
    pool = new_buffer(adapter, BUFFER);
    OK(dat_srq_create(adapter->ia, adapter->pz, &(DAT_SRQ_ATTR){depth, 1, 0}, &srq));
}

static DAT_RETURN post(int slot)
{
    return dat_srq_post_recv(srq, 1, LOCAL(pool, slot * MESSAGE, MESSAGE), COOKIE(slot));
}

/* Connects a new sender to a new endpoint on the queue. */
static struct side fed_side(struct side *sender)
{
    struct side side = new_bare_side(adapter);
    DAT_EP_ATTR attr = attributes(8);

    OK(dat_ep_create_with_srq(adapter->ia, adapter->pz, side.received, side.sent, side.connection,
                              srq, &attr, &side.ep));
    *sender = new_side(adapter);
    join(sender, &side);
    return side;
}

TEST(an_srq_feeds_its_endpoints_and_outlives_them)
{
    struct side sender;
    DAT_SRQ_PARAM param;

    set_up(4);
    struct side side = fed_side(&sender);
    FAILS(RECEIVE(side, 0, 8, 0), DAT_INVALID_STATE, DAT_INVALID_STATE_SRQ_IN_USE);
    FAILS(dat_srq_free(srq), DAT_INVALID_STATE, DAT_INVALID_STATE_SRQ_IN_USE);
    fill(sender.memory.bytes, MESSAGE, 1);
    /* The send waits for its receive, except on iWARP, where it cannot. */
    if (adapter->is_iwarp)
        OK(post(0));
    OK(SEND(sender, 0, MESSAGE, 0, 0));
    for (int i = adapter->is_iwarp; i < 3; i++)
        OK(post(i));
    EXPECT_DTO(side.received, 0, SUCCESS);
    CHECK(holds(pool.bytes, MESSAGE, 1));
    OK(dat_srq_query(srq, DAT_SRQ_FIELD_ALL, &param));
    CHECK(param.max_recv_dtos == 4 && param.outstanding_dto_count == 2);
    CHECK(param.pz_handle == adapter->pz && param.available_dto_count == DAT_VALUE_UNKNOWN);
    FAILS_WITH(dat_srq_resize(srq, 1), DAT_INVALID_STATE);

    OK(dat_ep_disconnect(sender.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(side, DISCONNECTED);
    EQUAL(EXPECT(adapter->async, DAT_ASYNC_ERROR_EP_BROKEN).asynch_error_event_data.dat_handle,
          side.ep);
    OK(dat_ep_free(side.ep));
    OK(dat_srq_free(srq));
}

static DAT_HANDLE receive_from(struct side *sender, struct side *side, int slot)
{
    OK(SEND(*sender, 0, MESSAGE, slot, 0));
    return EXPECT_DTO(side->received, slot, SUCCESS).ep_handle;
}

TEST(the_handle_in_a_shared_completion_takes_the_next_receive)
{
    struct side sender;
    DAT_SRQ_PARAM param;

    set_up(4);
    struct side side = fed_side(&sender);
    OK(post(0));
    DAT_HANDLE named = receive_from(&sender, &side, 0);
    OK(dat_srq_post_recv(named, 1, LOCAL(pool, 0, MESSAGE), COOKIE(1)));
    OK(dat_srq_query(named, DAT_SRQ_FIELD_ALL, &param));
    EQUAL(param.outstanding_dto_count, 1);
    receive_from(&sender, &side, 1);
}

TEST(a_shared_completion_can_name_its_srq)
{
    struct side sender;

    setenv("DATRAIL_SRQ_IN_EVENTS", "on", 1);
    set_up(4);
    struct side side = fed_side(&sender);
    OK(post(0));
    EQUAL(receive_from(&sender, &side, 0), srq);
}

OURS(a_disconnect_before_a_failed_shared_receive_is_dequeued_ends_in_disconnected, "srq")
{
    struct side sender;

    setenv("DATRAIL_SRQ_IN_EVENTS", "on", 1);
    set_up(4);
    struct side side = fed_side(&sender);
    OK(post(0));
    OK(SEND(sender, 0, BUFFER, 0, 0));
    /* A wait for two events has the library poll the failed completion, and leaves it queued. */
    UNTIL(dat_evd_wait(side.received, 0, 2, &(DAT_EVENT){0}, &(DAT_COUNT){0}) != DAT_SUCCESS &&
          state_of(side.ep) == DAT_EP_STATE_DISCONNECTED);
    OK(dat_ep_disconnect(side.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(side, DISCONNECTED);
}

OURS(shared_completions_name_their_ep_in_any_order, "srq")
{
    struct side first_sender, second_sender;

    set_up(2);
    struct side first = fed_side(&first_sender), second = fed_side(&second_sender);
    OK(post(0));
    OK(post(1));
    FAILS_WITH(post(2), DAT_INSUFFICIENT_RESOURCES);
    OK(SEND(first_sender, 0, MESSAGE, 0, 0));
    EXPECT_DTO(first_sender.sent, 0, SUCCESS);
    OK(SEND(second_sender, 0, MESSAGE, 0, 0));
    EQUAL(EXPECT_DTO(second.received, 1, SUCCESS).ep_handle, second.ep);
    OK(post(2));
    EQUAL(EXPECT_DTO(first.received, 0, SUCCESS).ep_handle, first.ep);
    if (adapter->is_iwarp)
        return;
    OK(dat_ib_post_rdma_write_immed(first_sender.ep, 0, NULL, COOKIE(1), NULL, 77, 0));
    DAT_EVENT event = next_event(first.received);
    EQUAL(event.event_number, DAT_IB_DTO_EVENT);
    EQUAL(event.event_data.dto_completion_event_data.user_cookie.as_64, 2);
    DAT_IB_EXTENSION_EVENT_DATA extension;
    memcpy(&extension, event.event_extension_data, sizeof extension);
    EQUAL(extension.val.immed.data, 77);
}

static void grow(int depth)
{
    if (is_soft_iwarp(adapter)) {
        FAILS_WITH(dat_srq_resize(srq, depth), DAT_MODEL_NOT_SUPPORTED);
        skip("Soft-iWARP cannot resize an SRQ");
    }
    OK(dat_srq_resize(srq, depth));
}

OURS(an_srq_grows_with_its_receives_in_place, "srq")
{
    struct side sender;

    set_up(2);
    struct side side = fed_side(&sender);
    OK(post(0));
    grow(40);
    for (int i = 1; i < 40; i++)
        OK(post(i));
    for (int i = 0; i < 40; i++) {
        OK(SEND(sender, 0, MESSAGE, i, 0));
        EXPECT_DTO(side.received, i, SUCCESS);
    }
    OK(dat_ep_free(side.ep));
    OK(dat_ep_free(sender.ep));
    DAT_LMR_HANDLE regions[] = {pool.lmr, side.memory.lmr, sender.memory.lmr};
    for (int i = 0; i < COUNT(regions); i++)
        OK(dat_lmr_free(regions[i]));
    FAILS(dat_pz_free(adapter->pz), DAT_INVALID_STATE, DAT_INVALID_STATE_PZ_IN_USE);
}

OURS(closing_one_ia_leaves_anothers_async_events, "sharing")
{
    struct adapter *other = open_adapter();
    struct side sender;

    set_up(2);
    close_adapter(other);
    OK(dat_ep_disconnect(fed_side(&sender).ep, DAT_CLOSE_ABRUPT_FLAG));
    EQUAL(EXPECT(adapter->async, DAT_ASYNC_ERROR_EP_BROKEN).asynch_error_event_data.reason,
          DAT_EP_OTHER_ERROR);
}

OURS(a_short_evd_holds_all_that_an_srq_can_complete, "overflow")
{
    DAT_EP_ATTR attr = attributes(1);

    set_up(2);
    struct side sender = new_side(adapter), side = new_bare_side(adapter);
    side.received = new_evd(adapter, 1, DAT_EVD_DTO_FLAG);
    OK(dat_ep_create_with_srq(adapter->ia, adapter->pz, side.received, side.sent, side.connection,
                              srq, &attr, &side.ep));
    join(&sender, &side);
    grow(60);
    for (int i = 0; i < 60; i++) {
        OK(post(i));
        OK(SEND(sender, 0, 8, i, 0));
        EXPECT_DTO(sender.sent, i, SUCCESS);
    }
    for (int i = 0; i < 60; i++)
        EXPECT_DTO(side.received, i, SUCCESS);
}

OURS(the_low_watermark_gives_one_event_for_each_setting, "watermarks")
{
    struct side sender;

    set_up(4);
    struct side side = fed_side(&sender);
    for (int i = 0; i < 4; i++)
        OK(post(i));
    FAILS(dat_srq_set_lw(srq, 5), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_srq_set_lw(srq, -1), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_srq_set_lw(srq, 3));
    for (int left = 3; left > 0; left--) {
        EXPECT_EMPTY(adapter->async);
        OK(SEND(sender, 0, 8, 0, 0));
        EXPECT_DTO(sender.sent, 0, SUCCESS);
        /* The watermark event comes although no receive completion has been dequeued. */
        if (left == 2)
            EXPECT_WATERMARK(adapter, srq, DAT_SRQ_LOW_WATERMARK_EVENT);
    }
    EXPECT_EMPTY(adapter->async);
    for (int i = 0; i < 3; i++)
        EXPECT_DTO(side.received, i, SUCCESS);
    OK(dat_srq_set_lw(srq, 2));
    EXPECT_WATERMARK(adapter, srq, DAT_SRQ_LOW_WATERMARK_EVENT);
}

OURS(an_endpoint_on_an_srq_holds_one_receive_at_a_time, "watermarks")
{
    struct side sender;
    DAT_COUNT held;

    set_up(4);
    struct side side = fed_side(&sender);
    OK(dat_ep_set_watermark(side.ep, 0, 1));
    OK(post(0));
    EXPECT_EMPTY(adapter->async);
    OK(SEND(sender, 0, 8, 0, 0));
    EXPECT_DTO(side.received, 0, SUCCESS);
    EXPECT_WATERMARK(adapter, side.ep, DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT);
    EQUAL(state_of(side.ep), DAT_EP_STATE_CONNECTED);
    OK(dat_ep_recv_query(side.ep, &held, NULL));
    EQUAL(held, DAT_VALUE_UNKNOWN);
}
