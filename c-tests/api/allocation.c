/* What the library allocates, and programs that call it from their own allocator. */
#include "hooks.h"

/* Valgrind replaces the program's allocator, hooks and all. */
static void need_hooks(void)
{
    if (getenv("UNDER_VALGRIND"))
        skip("valgrind replaces the hooks on malloc");
}

static void call_hooks(void)
{
    void *volatile block = malloc(1);

    free(block);
}

TEST(posting_and_polling_allocate_nothing)
{
    struct side a, b;
    DAT_EVENT event;

    if (is_on_tcp())
        skip("on TCP, queues grow on demand and a poller sets timers");
    if (getenv("DATRAIL_MULTIPATH"))
        skip("a multipath connection's queues grow on demand");
    setenv("DATRAIL_ALLOCATOR", "libc", 1);
    connected_pair(&a, &b);
    CHECK(hook_calls > 0);
    hook_calls = 0;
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
    EQUAL(hook_calls, 0);
}

/* Counts the hook calls while thousands of EVDs are created and freed. These EVDs need no driver
 * call, and are enough to make a heap grow and shrink. */
static long hook_calls_for_many_evds(void)
{
    static DAT_EVD_HANDLE evds[4000];
    struct adapter *adapter = open_adapter();
    long before = hook_calls;

    for (int i = 0; i < COUNT(evds); i++)
        evds[i] = new_evd(adapter, 8, DAT_EVD_SOFTWARE_FLAG);
    for (int i = 0; i < COUNT(evds); i++)
        OK(dat_evd_free(evds[i]));
    return hook_calls - before;
}

OURS(the_library_allocates_without_entering_the_programs_hooks, "allocator")
{
    need_hooks();
    EQUAL(hook_calls_for_many_evds(), 0);
}

OURS(a_leak_checker_can_have_the_library_use_libc, "allocator")
{
    need_hooks();
    cache_is_on = false;
    setenv("DATRAIL_ALLOCATOR", "libc", 1);
    CHECK(hook_calls_for_many_evds() > 0);
}

static void *log_two_lines(void *unused)
{
    for (int i = 0; i < 2; i++)
        CHECK(dat_ep_free(NULL) != DAT_SUCCESS);
    EQUAL(hook_calls, 0);
    return unused;
}

/* A thread's first line may be logged under a lock that a hook needs. */
OURS(logging_does_not_enter_the_programs_hooks, "allocator")
{
    pthread_t thread;

    need_hooks();
    capture_log("error");
    open_adapter();
    OK(pthread_create(&thread, NULL, log_two_lines, NULL));
    OK(pthread_join(thread, NULL));
    CHECK(log_has(" ERROR datrail::abi] dat_ep_free: DAT_INVALID_HANDLE"));
}

/* On a multipath connection, each of these regions has had its rkeys sent to the peer. */
OURS(a_hook_frees_lmrs_that_connections_have_used, "allocator")
{
    enum { SIZE = 1 << 18, ROUNDS = 12 };
    struct side a, b, c, d;

    need_hooks();
    cache_is_on = true;
    connected_pair(&a, &b);
    for (int round = 0; round < ROUNDS; round++) {
        struct buffer source = new_buffer(a.adapter, SIZE), target = new_buffer(a.adapter, SIZE);

        fill(source.bytes, SIZE, round);
        OK(dat_ep_post_rdma_write(a.ep, 1, LOCAL(source, 0, SIZE), COOKIE(round),
                                  REMOTE(target, 0, SIZE), 0));
        call_hooks();
        EXPECT_DTO(a.sent, round, SUCCESS);
        CHECK(holds(target.bytes, SIZE, round));
        free_in_next_hook(source.lmr);
        free_in_next_hook(target.lmr);
    }
    /* The driver frees memory while it destroys the QPs of the connection that used the last two. */
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(b, DISCONNECTED);
    c = new_side(a.adapter);
    d = new_side(a.adapter);
    join(&c, &d);
    CHECK(cache_frees >= 2 * ROUNDS);
}
