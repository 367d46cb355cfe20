/* The library as a guest: its host forks, executes, exits and takes signals. */
#include "fixture.h"

#include <fcntl.h>
#include <signal.h>

static struct side a, b;
static DAT_IA_HANDLE inherited_ia;
static _Atomic bool is_stopping;

static void expect_traffic(void)
{
    fill(a.memory.bytes, MESSAGE, 1);
    memset(b.memory.bytes, 0, MESSAGE);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(SEND(a, 0, MESSAGE, 2, DAT_COMPLETION_SUPPRESS_FLAG));
    EXPECT_DTO(b.received, 1, SUCCESS);
    CHECK(holds(b.memory.bytes, MESSAGE, 1));
}

static void tidy_up_and_start_afresh(void)
{
    struct side inherited = a;

    FAILS_WITH(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_HANDLE);
    FAILS_WITH(dat_ia_close(inherited_ia, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_HANDLE);
    connected_pair(&a, &b);
    expect_traffic();
    FAILS_WITH(dat_ep_free(inherited.ep), DAT_INVALID_HANDLE);
}

static void *keep_reconnecting(void *argument)
{
    struct side *ends = argument;

    while (!is_stopping) {
        join(&ends[0], &ends[1]);
        OK(dat_ep_disconnect(ends[0].ep, DAT_CLOSE_ABRUPT_FLAG));
        for (int i = 0; i < 2; i++) {
            EXPECT_CONNECTION(ends[i], DISCONNECTED);
            OK(dat_ep_reset(ends[i].ep));
        }
    }
    return NULL;
}

OURS(a_forked_child_cannot_harm_its_busy_parent_and_can_start_afresh, "forks")
{
    struct waiter waiter;
    pthread_t reconnector;

    if (getenv("UNDER_QEMU"))
        skip("qemu-user 7.2 aborts if a child starts a thread, and its parent had several");
    if (getenv("UNDER_VALGRIND"))
        skip("the child abandons what it has inherited, which valgrind calls a leak");
    capture_log("debug");
    connected_pair(&a, &b);
    inherited_ia = a.adapter->ia;
    start_waiter(&waiter, a.received);
    struct side ends[] = {new_side(a.adapter), new_side(a.adapter)};
    OK(pthread_create(&reconnector, NULL, keep_reconnecting, ends));
    for (int forks = getenv("IN_LAB") ? 3 : 40; forks > 0; forks--) {
        EQUAL(finish_child(start_child(tidy_up_and_start_afresh)), 0);
        expect_traffic();
    }
    is_stopping = true;
    OK(pthread_join(reconnector, NULL));
    OK(RECEIVE(a, 0, 8, 1));
    OK(SEND(b, 0, 8, 1, 0));
    OK(finish_waiter(&waiter));
}

static void connect_and_send(void)
{
    connected_pair(&a, &b);
    expect_traffic();
}

static void *open_and_close(void *unused)
{
    DAT_IA_HANDLE ia;

    OK(dat_ia_open(need("TEST_IA"), 8, &(DAT_EVD_HANDLE){NULL}, &ia));
    OK(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG));
    return unused;
}

static void fork_during_the_first_open(void)
{
    pthread_t opener;
    pid_t children[3];

    OK(pthread_create(&opener, NULL, open_and_close, NULL));
    for (int i = 0; i < COUNT(children); i++)
        children[i] = start_child(connect_and_send);
    for (int i = 0; i < COUNT(children); i++)
        EQUAL(finish_child(children[i]), 0);
    OK(pthread_join(opener, NULL));
}

OURS(a_child_can_be_forked_during_the_first_open, "forks")
{
    if (getenv("UNDER_QEMU"))
        skip("qemu-user 7.2 aborts if a child starts a thread, and its parent had several");
    if (getenv("UNDER_VALGRIND"))
        skip("the child abandons what it has inherited, which valgrind calls a leak");
    for (int rounds = getenv("IN_LAB") ? 1 : 30; rounds > 0; rounds--)
        EQUAL(finish_child(start_child(fork_during_the_first_open)), 0);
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

    if (getenv("QEMU_PAGESIZE"))
        skip("with another page size, qemu-user leaves a forked child its parent's thread ID");
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(pthread_create(&sender, NULL, send_signals, &self));
    for (int round = 0; round < 3; round++) {
        connected_pair(&a, &b);
        for (int i = 0; i < 30; i++) {
            OK(RECEIVE(b, 0, BUFFER, i));
            /* Nothing has been sent, so only a signal can end this wait. */
            EQUAL(dat_evd_wait(b.received, FOR_EVER, 1, &(DAT_EVENT){0}, &(DAT_COUNT){0}), DAT_INTERRUPTED_CALL);
            OK(SEND(a, 0, BUFFER, i, 0));
            EQUAL(despite_signals(b.received).event_data.dto_completion_event_data.user_cookie.as_64, i);
            OK(despite_signals(a.sent).event_data.dto_completion_event_data.status);
        }
        close_adapter(a.adapter);
    }
    DAT_CNO_HANDLE cno;
    OK(dat_cno_create(open_adapter()->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    EQUAL(dat_cno_wait(cno, 20000, &(DAT_EVD_HANDLE){NULL}), DAT_QUEUE_EMPTY);
    cancel_thread(sender);
}
