/* The counter extension. */
#include "fixture.h"

static DAT_UINT64 counter(DAT_HANDLE handle, int index, int resets)
{
    DAT_UINT64 value;

    OK(dat_ib_query_counters(handle, index, &value, resets));
    return value;
}

OURS(counters_follow_what_was_done, "counters")
{
    DAT_UINT64 all[DCNT_EP_ALL_COUNTERS + 1];
    struct side a, b;

    connected_pair(&a, &b);
    OK(RECEIVE(b, 0, BUFFER, 1));
    OK(SEND(a, 0, MESSAGE, 1, 0));
    OK(WRITE(a, 30, REMOTE(b.memory, 0, 30), 2, 0));
    EXPECT_DTO(b.received, 1, SUCCESS);
    EXPECT_EMPTY(b.received);

    all[DCNT_EP_ALL_COUNTERS] = 77;
    OK(dat_ib_query_counters(a.ep, DCNT_EP_ALL_COUNTERS, all, 0));
    CHECK(all[DCNT_EP_CONNECT] == 1 && all[DCNT_EP_POST_SEND_DATA] == MESSAGE);
    CHECK(all[DCNT_EP_POST_WRITE] == 1 && all[DCNT_EP_POST_WRITE_DATA] == 30);
    EQUAL(all[DCNT_EP_ALL_COUNTERS], 77);
    EQUAL(counter(b.ep, DCNT_EP_POST_RECV_DATA, 0), BUFFER);
    EQUAL(counter(b.ep, DCNT_EP_RECV_DATA, 1), MESSAGE);
    EQUAL(counter(b.ep, DCNT_EP_RECV_DATA, 0), 0);
    EQUAL(counter(b.received, DCNT_EVD_DEQUEUE_NOT_FOUND, 0), 1);
    EQUAL(counter(a.adapter->ia, DCNT_IA_EP_CREATE, 0), 2);
    EQUAL(counter(a.adapter->ia, DCNT_IA_SP_CR_ACCEPTED, 0), 1);
    FAILS_WITH(dat_ib_query_counters(a.ep, -1, all, 0), DAT_INVALID_PARAMETER);
    FAILS_WITH(dat_ib_query_counters(a.adapter->pz, 0, all, 0), DAT_INVALID_HANDLE);
}
