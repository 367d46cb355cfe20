/* One measurement between two processes on the adapter TEST_IA; it prints one number.
 *
 *   latency         half the round trip of an 8-byte send, polling, in microseconds
 *   latency-wait    the same with dat_evd_wait
 *   latency-write   the same with writes, whose target spins on its memory and dequeues, as MPI does
 *   send-rate       thousands of 8-byte sends a second, polling, with 64 outstanding
 *   bandwidth       a stream of 1 MiB sends, polling, in GB/s
 *   write           a stream of 1 MiB writes to a target that makes no call, in GB/s
 *   rate            thousands of 8-byte writes a second, with dat_evd_wait
 *   wake-ups        how often the process sleeps for 1000 of them
 *   completions     those that the transport makes for 1 GB in writes of 64 KiB
 *   suppressed      the same, if only the last asks for one
 *   calls           the time inside dat_ep_create and dat_ep_connect, in microseconds
 *   idle            processor time that a connected, waiting process uses in 2 s, in microseconds
 */
#include "fixture.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { QUALIFIER = 7472, WARM_UP = 2000, ROUND_TRIPS = 20000 };
enum { BLOCK = 1 << 20, BLOCKS = 2000, WINDOW = 32 };
enum { MESSAGES = 500000, DEPTH = 64 };

static struct side side;
static bool is_server, waits;
static DAT_RMR_TRIPLET target;

static void complete(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event;

    if (waits)
        event = next_event(evd);
    else
        while (dat_evd_dequeue(evd, &event) == DAT_QUEUE_EMPTY)
            continue;
    EQUAL(event.event_data.dto_completion_event_data.status, DAT_DTO_SUCCESS);
}

/* Pins only the calling thread to a CPU, as the other benchmarks do. The library's thread is
 * running already, and stays unpinned. */
static void pin(void)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(atoi(need(is_server ? "SERVER_CPU" : "CLIENT_CPU")), &cpus);
    OK(sched_setaffinity(0, sizeof cpus, &cpus));
}

static void connect_to_other(const int *listening, int receives)
{
    struct adapter *adapter = open_adapter();

    side = new_side(adapter);
    side.memory = new_buffer(adapter, BLOCK);
    fill(side.memory.bytes, BLOCK, 1);
    for (int i = 0; i < receives; i++)
        OK(RECEIVE(side, 0, BLOCK, 0));
    if (is_server) {
        OK(dat_psp_create(adapter->ia, QUALIFIER, adapter->requests, 0, &(DAT_PSP_HANDLE){0}));
        EQUAL(write(listening[1], "", 1), 1);
        DAT_CR_HANDLE request = next_request(adapter);
        DAT_CR_PARAM asked;

        OK(dat_cr_query(request, DAT_CR_FIELD_ALL, &asked));
        memcpy(&target, asked.private_data, sizeof target);
        OK(dat_cr_accept(request, side.ep, sizeof target, REMOTE(side.memory, 0, BLOCK)));
        EXPECT_CONNECTION(side, ESTABLISHED);
    } else {
        EQUAL(read(listening[0], &(char){0}, 1), 1);
        OK(connect_locally(&side, QUALIFIER, sizeof target, REMOTE(side.memory, 0, BLOCK)));
        memcpy(&target, EXPECT_CONNECTION(side, ESTABLISHED).private_data, sizeof target);
    }
    pin();
}

static double latency(void)
{
    double start = 0;

    for (int i = -WARM_UP; i < ROUND_TRIPS; i++) {
        if (i == 0)
            start = seconds();
        if (is_server)
            complete(side.received);
        OK(SEND(side, 0, 8, 0, 0));
        OK(RECEIVE(side, 0, BLOCK, 0));
        complete(side.sent);
        if (!is_server)
            complete(side.received);
    }
    return (seconds() - start) / ROUND_TRIPS / 2 * 1e6;
}

/* Each side writes the number of the round trip from its first word to the other's second. */
static double write_latency(void)
{
    uint64_t *words = (uint64_t *)side.memory.bytes;
    DAT_RMR_TRIPLET remote = {target.virtual_address + 8, 8, target.rmr_context};
    double start = 0, elapsed;
    int completed = 0;

    for (int i = 1; i <= WARM_UP + ROUND_TRIPS; i++) {
        if (i == WARM_UP + 1)
            start = seconds();
        words[0] = i;
        if (!is_server)
            OK(WRITE(side, 8, &remote, 0, 0));
        while (__atomic_load_n(&words[1], __ATOMIC_ACQUIRE) != words[0])
            completed += drain(side.sent);
        if (is_server)
            OK(WRITE(side, 8, &remote, 0, 0));
    }
    elapsed = seconds() - start;
    while (completed < WARM_UP + ROUND_TRIPS)
        completed += drain(side.sent);
    return elapsed / ROUND_TRIPS / 2 * 1e6;
}

/* A send counts once it has completed, and so has been placed in a receive. */
static double send_rate(void)
{
    double start = 0;

    for (int i = -WARM_UP; i < MESSAGES + (is_server ? 0 : DEPTH); i++) {
        if (i == 0)
            start = seconds();
        if (is_server) {
            complete(side.received);
            OK(RECEIVE(side, 0, BLOCK, 0));
            continue;
        }
        if (i >= DEPTH - WARM_UP)
            complete(side.sent);
        if (i < MESSAGES)
            OK(SEND(side, 0, 8, 0, 0));
    }
    return MESSAGES / (seconds() - start) / 1e3;
}

static double stream(bool writes)
{
    double start = seconds();

    for (int i = 0; is_server && !writes && i < BLOCKS; i++) {
        complete(side.received);
        OK(RECEIVE(side, 0, BLOCK, 0));
    }
    for (int i = 0; !is_server && i < BLOCKS + WINDOW; i++) {
        if (i >= WINDOW)
            complete(side.sent);
        if (i < BLOCKS)
            OK(writes ? WRITE(side, BLOCK, &target, 0, 0) : SEND(side, 0, BLOCK, 0, 0));
    }
    return (double)BLOCK * BLOCKS / (seconds() - start) / 1e9;
}

static double small_writes(bool counts_sleeps)
{
    double start = seconds();
    struct rusage before, after;

    OK(getrusage(RUSAGE_SELF, &before));
    for (int i = 0; !is_server && i < ROUND_TRIPS + WINDOW; i++) {
        if (i >= WINDOW)
            EXPECT_DTO(side.sent, 0, SUCCESS);
        if (i < ROUND_TRIPS)
            OK(WRITE(side, 8, &target, 0, 0));
    }
    OK(getrusage(RUSAGE_SELF, &after));
    return counts_sleeps ? 1e3 * (after.ru_nvcsw - before.ru_nvcsw) / ROUND_TRIPS
                         : ROUND_TRIPS / (seconds() - start) / 1e3;
}

static double completions(bool suppresses)
{
    DAT_UINT64 count = 0;

    for (int left = 1e9 / BUFFER; !is_server && left >= 0; left--) {
        bool is_suppressed = suppresses && left > 0;

        OK(WRITE(side, BUFFER, &target, 0, is_suppressed ? DAT_COMPLETION_SUPPRESS_FLAG : 0));
        if (!is_suppressed)
            complete(side.sent);
    }
    OK(dat_ib_query_counters(side.sent, DCNT_EVD_DEQUEUE_POLL_FOUND, &count, 0));
    return count;
}

static double calls(void)
{
    enum { CONNECTIONS = 100 };
    struct side more = new_bare_side(side.adapter);
    DAT_EP_ATTR attr = attributes(16);
    double inside = 0;

    more.connection = new_evd(side.adapter, 4 * CONNECTIONS, DAT_EVD_CONNECTION_FLAG);
    /* The two may share a CPU, and the server's time must not be charged to the client. */
    if (is_server)
        sleep(2);
    for (int i = 0; i < CONNECTIONS; i++) {
        double start = seconds();

        OK(dat_ep_create(side.adapter->ia, side.adapter->pz, more.received, more.sent,
                         more.connection, &attr, &more.ep));
        OK(is_server ? dat_cr_accept(next_request(side.adapter), more.ep, 0, NULL)
                     : connect_locally(&more, QUALIFIER, 0, NULL));
        inside += seconds() - start;
    }
    for (int i = 0; i < CONNECTIONS; i++)
        EXPECT_CONNECTION(more, ESTABLISHED);
    return inside / CONNECTIONS * 1e6;
}

static double idle(void)
{
    double start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);

    if (!is_server)
        EQUAL(dat_evd_wait(side.received, 2000000, 1, &(DAT_EVENT){0}, &(DAT_COUNT){0}),
              DAT_TIMEOUT_EXPIRED);
    return (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - start) * 1e6;
}

int main(int argc, char **argv)
{
    const char *what = argc == 2 ? argv[1] : "";
    int status = 0, listening[2];
    double result;

    OK(pipe(listening));
    waits = strcmp(what, "latency-wait") == 0;
    is_server = fork() == 0;
    connect_to_other(listening, strcmp(what, "send-rate") == 0 ? 2 * DEPTH : WINDOW);
    if (waits || strcmp(what, "latency") == 0)
        result = latency();
    else if (strcmp(what, "latency-write") == 0)
        result = write_latency();
    else if (strcmp(what, "send-rate") == 0)
        result = send_rate();
    else if (strcmp(what, "bandwidth") == 0 || strcmp(what, "write") == 0)
        result = stream(what[0] == 'w');
    else if (strcmp(what, "rate") == 0 || strcmp(what, "wake-ups") == 0)
        result = small_writes(what[0] == 'w');
    else if (strcmp(what, "completions") == 0 || strcmp(what, "suppressed") == 0)
        result = completions(what[0] == 's');
    else if (strcmp(what, "calls") == 0)
        result = calls();
    else if (strcmp(what, "idle") == 0)
        result = idle();
    else
        return fprintf(stderr, "there is no measurement \"%s\"\n", what), 2;
    if (!is_server) {
        printf("%.2f\n", result);
        OK(dat_ep_disconnect(side.ep, DAT_CLOSE_GRACEFUL_FLAG));
        wait(&status);
    }
    EXPECT_CONNECTION(side, DISCONNECTED);
    return status != 0;
}
