/* The library as a guest: its host forks, executes, exits, takes signals and runs out of things. */
#include "fixture.h"

#include <dat2/datrail.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#pragma weak datrail_query_paths

static struct side a, b;

static void expect_traffic(void)
{
    fill(a.memory.bytes, MESSAGE, 1);
    memset(b.memory.bytes, 0, MESSAGE);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(SEND(a, 0, MESSAGE, 2, DAT_COMPLETION_SUPPRESS_FLAG));
    EXPECT_DTO(b.received, 1, SUCCESS);
    CHECK(holds(b.memory.bytes, MESSAGE, 1));
}

static void in_a_child(void (*body)(void))
{
    int status;
    pid_t child = fork();

    if (child == 0) {
        alarm(30);
        body();
        exit(0);
    }
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static void tidy_up_and_start_afresh(void)
{
    struct side inherited = a;

    FAILS_WITH(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_HANDLE);
    FAILS_WITH(dat_ia_close(a.adapter->ia, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_HANDLE);
    a.adapter->ia = NULL;
    connected_pair(&a, &b);
    expect_traffic();
    FAILS_WITH(dat_ep_free(inherited.ep), DAT_INVALID_HANDLE);
}

OURS(a_forked_child_cannot_harm_its_parent_and_can_start_afresh, "forks")
{
    struct waiter waiter;

    if (getenv("UNDER_VALGRIND"))
        skip("the child abandons what it has inherited, which valgrind calls a leak");
    /* docs/robustness.md: the child may open an adapter only if no connection was being set up. */
    setenv("DATRAIL_MULTIPATH", "off", 1);
    connected_pair(&a, &b);
    expect_traffic();
    start_waiter(&waiter, a.received);
    in_a_child(tidy_up_and_start_afresh);
    expect_traffic();
    OK(RECEIVE(a, 0, 8, 1));
    OK(SEND(b, 0, 8, 1, 0));
    OK(finish_waiter(&waiter));
}

static int inheritable_descriptors(void)
{
    int count = 0;

    for (int fd = 0; fd < 512; fd++)
        count += fcntl(fd, F_GETFD) == 0;
    return count;
}

OURS(no_descriptor_survives_an_exec, "forks")
{
    int before = inheritable_descriptors();
    DAT_CNO_HANDLE cno;
    DAT_FD fd;

    connected_pair(&a, &b);
    listen_anywhere(a.adapter);
    OK(dat_cno_fd_create(a.adapter->ia, &fd, &cno));
    expect_traffic();
    EQUAL(inheritable_descriptors(), before);
}

static void *write_for_ever(void *unused)
{
    for (;;) {
        OK(WRITE(a, BUFFER, REMOTE(b.memory, 0, BUFFER), 1, 0));
        EXPECT_DTO(a.sent, 1, SUCCESS);
    }
    return unused;
}

OURS(a_process_can_exit_in_the_middle_of_everything, "closing")
{
    static struct waiter waiter;
    pthread_t writer;

    if (getenv("UNDER_VALGRIND"))
        skip("nothing is freed");
    connected_pair(&a, &b);
    start_waiter(&waiter, b.received);
    fill(a.memory.bytes, BUFFER, 1);
    OK(pthread_create(&writer, NULL, write_for_ever, NULL));
    UNTIL(((volatile unsigned char *)b.memory.bytes)[BUFFER - 1]);
    a.adapter->ia = NULL;
}

static void ignore(int number)
{
    (void)number;
}

static void *send_signals(void *target)
{
    for (;;) {
        pthread_kill(*(pthread_t *)target, SIGUSR1);
        usleep(300);
    }
    return NULL;
}

static DAT_EVENT despite_signals(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event;
    DAT_RETURN code;

    while ((code = dat_evd_wait(evd, FOR_EVER, 1, &event, &(DAT_COUNT){0})) == DAT_INTERRUPTED_CALL)
        continue;
    OK(code);
    return event;
}

OURS(signals_lose_nothing, "waiting")
{
    pthread_t self = pthread_self(), sender;

    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(pthread_create(&sender, NULL, send_signals, &self));
    for (int round = 0; round < 3; round++) {
        connected_pair(&a, &b);
        for (int i = 0; i < 30; i++) {
            OK(RECEIVE(b, 0, BUFFER, i));
            OK(SEND(a, 0, BUFFER, i, 0));
            EQUAL(despite_signals(b.received).event_data.dto_completion_event_data.user_cookie.as_64, i);
            OK(despite_signals(a.sent).event_data.dto_completion_event_data.status);
        }
        close_adapter(a.adapter);
    }
    OK(pthread_cancel(sender));
    OK(pthread_join(sender, NULL));
}

/* Goes as far as it can, from the open to a write on a connection with all its paths. */
static bool gets_through(DAT_IA_HANDLE ia)
{
#define STEP(call)                                                                                 \
    do {                                                                                           \
        DAT_RETURN code_ = DAT_GET_TYPE(call);                                                     \
        CHECK(code_ == DAT_SUCCESS || code_ == DAT_INSUFFICIENT_RESOURCES);                        \
        if (code_ != DAT_SUCCESS)                                                                  \
            return false;                                                                          \
    } while (0)
    static char memory[16];
    DAT_HANDLE pz, evd, lmr, psp, ends[2];
    DAT_LMR_TRIPLET local = {(uintptr_t)memory, 8, 0};
    DAT_RMR_TRIPLET remote = {(uintptr_t)memory + 8, 8, 0};
    DAT_CONN_QUAL qualifier;
    DAT_IA_ATTR attr;
    DAT_EVENT event;
    DATRAIL_PATH paths[2];
    DAT_COUNT count, established = 0;

    STEP(dat_ia_query(ia, NULL, DAT_IA_FIELD_ALL, &attr, 0, NULL));
    STEP(dat_pz_create(ia, &pz));
    STEP(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = memory}, sizeof memory, pz,
                        ALL_ACCESS, DAT_VA_TYPE_VA, &lmr, &local.lmr_context, &remote.rmr_context, NULL, NULL));
    STEP(dat_evd_create(ia, 8, NULL, DAT_EVD_DEFAULT_FLAG, &evd));
    STEP(dat_psp_create_any(ia, &qualifier, evd, 0, &psp));
    for (int i = 0; i < 2; i++)
        STEP(dat_ep_create(ia, pz, evd, evd, evd, NULL, &ends[i]));
    STEP(dat_ep_connect(ends[0], attr.ia_address_ptr, qualifier, FOR_EVER, 0, NULL, 0, DAT_CONNECT_MULTIPATH_FLAG));
    /* What lacks a resource may wait for one. Giving up only moves on to a higher limit. */
    for (int polls = 0; polls < 200; polls++, usleep(1000)) {
        if (dat_evd_dequeue(evd, &event) != DAT_SUCCESS) {
            OK(datrail_query_paths(ends[0], 2, paths, &count));
            if (established == 2 && (count == 0 || (count == 2 && paths[1].is_up) || !getenv("DATRAIL_RAILS")))
                STEP((established++, dat_ep_post_rdma_write(ends[0], 1, &local, COOKIE(0), &remote, 0)));
        } else if (event.event_number == DAT_CONNECTION_REQUEST_EVENT) {
            STEP(dat_cr_accept(event.event_data.cr_arrival_event_data.cr_handle, ends[1], 0, NULL));
        } else if (event.event_number == DAT_CONNECTION_EVENT_ESTABLISHED) {
            established++;
        } else {
            return event.event_number == DAT_DTO_COMPLETION_EVENT &&
                   event.event_data.dto_completion_event_data.status == DAT_DTO_SUCCESS;
        }
    }
    return false;
}

/* Raises a limit step by step, so that each thing in turn is the one that fails. */
static void starve(int resource, rlim_t start, rlim_t step)
{
    struct rlimit usual;
    int failures = 0, descriptors = entries_in("/proc/self/fd");

    OK(getrlimit(resource, &usual));
    for (bool is_through = false; !is_through; failures += !is_through) {
        DAT_IA_HANDLE ia;

        OK(setrlimit(resource, &(struct rlimit){start + failures * step, usual.rlim_max}));
        DAT_RETURN code = dat_ia_open(need("TEST_IA"), 8, &(DAT_EVD_HANDLE){NULL}, &ia);
        if (code == DAT_SUCCESS) {
            is_through = gets_through(ia);
            OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
        } else {
            FAILS_WITH(code, DAT_INSUFFICIENT_RESOURCES);
        }
        OK(setrlimit(resource, &usual));
        /* librdmacm keeps its devices open. */
        CHECK(!is_on_tcp() || entries_in("/proc/self/fd") == descriptors);
    }
    CHECK(failures > 0);
    connected_pair(&a, &b);
    expect_traffic();
}

OURS(running_out_of_descriptors_at_any_step_spoils_nothing, "closing")
{
    int lowest = dup(0);

    if (getenv("UNDER_VALGRIND"))
        skip("valgrind only pretends to limit descriptors");
    close(lowest);
    setenv("DATRAIL_RAILS", is_on_tcp() ? "127.0.0.2" : getenv("TEST_SECOND_NETDEV") ?: "", 1);
    if (!*getenv("DATRAIL_RAILS"))
        unsetenv("DATRAIL_RAILS");
    starve(RLIMIT_NOFILE, lowest, 1);
}

OURS(running_out_of_locked_memory_at_any_step_spoils_nothing, "closing")
{
    if (is_on_tcp())
        skip("TCP locks no memory");
    if (getenv("TEST_SECOND_NETDEV"))
        setenv("DATRAIL_RAILS", getenv("TEST_SECOND_NETDEV"), 1);
    /* Root ignores the limit. */
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct held[2];
    OK(syscall(SYS_capget, &header, held));
    held[0].effective &= ~(1u << CAP_IPC_LOCK);
    OK(syscall(SYS_capset, &header, held));
    starve(RLIMIT_MEMLOCK, 0, 4096);
}
