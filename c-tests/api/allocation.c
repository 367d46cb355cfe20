/* Posting and polling allocate nothing. */
#include "fixture.h"

static __thread long allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

void *malloc(size_t size)
{
    return allocations++, __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return allocations++, __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
    return allocations++, __libc_realloc(old, size);
}

TEST(posting_and_polling_allocate_nothing)
{
    struct side a, b;
    DAT_EVENT event;

    if (is_on_tcp())
        skip("on TCP, queues grow on demand and a poller sets timers");
    if (getenv("DATRAIL_MULTIPATH"))
        skip("a multipath connection's queues grow on demand");
    connected_pair(&a, &b);
    CHECK(allocations > 0);
    allocations = 0;
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 40; i++) {
            OK(RECEIVE(b, 0, MESSAGE, i));
            OK(SEND(a, 0, i % 2 ? 8 : MESSAGE, i, 0));
            OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), i, 0));
            OK(READ(a, 8, REMOTE(b.memory, 0, 8), i));
        }
        for (int i = 0; i < 4 * 40; i++)
            UNTIL(dat_evd_dequeue(i < 40 ? b.received : a.sent, &event) == DAT_SUCCESS);
    }
    EQUAL(allocations, 0);
}
