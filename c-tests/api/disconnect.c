/* Which event ends a connection on which an operation has failed. */
#include "fixture.h"

static struct side a, b;

/* As in MPI_Finalize, where a rank frees its buffers while a peer's last message is on its way. */
static void send_into_a_freed_lmr(void)
{
    connected_pair(&a, &b);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(dat_lmr_free(b.memory.lmr));
    OK(SEND(a, 0, MESSAGE, 2, 0));
}

static void expect_both_to_disconnect(DAT_CLOSE_FLAGS flags)
{
    OK(dat_ep_disconnect(a.ep, flags));
    OK(dat_ep_disconnect(b.ep, flags));
    EXPECT_CONNECTION(a, DISCONNECTED);
    EXPECT_CONNECTION(b, DISCONNECTED);
}

TEST(a_graceful_disconnect_during_a_failure_ends_in_disconnected)
{
    send_into_a_freed_lmr();
    expect_both_to_disconnect(DAT_CLOSE_GRACEFUL_FLAG);
}

TEST(an_abrupt_disconnect_during_a_failure_ends_in_disconnected)
{
    send_into_a_freed_lmr();
    expect_both_to_disconnect(DAT_CLOSE_ABRUPT_FLAG);
}

/* A wait for two events has the library poll the failed completion, and leaves it queued. */
static bool has_ended(struct side *side, DAT_EVD_HANDLE evd)
{
    FAILS_WITH(dat_evd_wait(evd, 0, 2, &(DAT_EVENT){0}, &(DAT_COUNT){0}), DAT_TIMEOUT_EXPIRED);
    return state_of(side->ep) == DAT_EP_STATE_DISCONNECTED;
}

/* Stock does not end a connection before the failure is dequeued. */
OURS(a_disconnect_after_a_failure_that_was_not_dequeued_ends_in_disconnected, "events")
{
    send_into_a_freed_lmr();
    UNTIL(has_ended(&a, a.sent));
    UNTIL(has_ended(&b, b.received));
    expect_both_to_disconnect(DAT_CLOSE_GRACEFUL_FLAG);
    EXPECT_EMPTY(a.connection);
    EXPECT_REFUSED(a, 2, ERR_REMOTE_RESPONDER);
}

OURS(a_disconnect_after_a_failure_was_dequeued_ends_in_broken, "events")
{
    send_into_a_freed_lmr();
    /* On iWARP the send succeeds, and only the receive fails. */
    struct side *failed = a.adapter->is_iwarp ? &b : &a;
    if (failed == &a)
        EXPECT_DTO(a.sent, 2, ERR_REMOTE_RESPONDER);
    else if (is_soft_iwarp(b.adapter))
        EXPECT_DTO(b.received, 1, ERR_TRANSPORT);
    else
        EXPECT_DTO(b.received, 1, ERR_LOCAL_PROTECTION);
    OK(dat_ep_disconnect(failed->ep, DAT_CLOSE_GRACEFUL_FLAG));
    EXPECT_CONNECTION(*failed, BROKEN);
    EXPECT_EMPTY(failed->connection);
}
