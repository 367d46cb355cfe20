/* Connects two processes, writes to one's memory from the other, and checks what arrived.
 *
 *   transfer ADAPTER             both ends, on this host: try tcp-lo
 *   transfer ADAPTER -s          serves one client
 *   transfer ADAPTER ADDRESS     is that client
 *
 * Build: cc transfer.c $(pkg-config --cflags --libs dat2)
 */
#include <dat2/udat.h>

#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { QUALIFIER = 7471, BLOCK = 1 << 20, BLOCKS = 16, ROUND_TRIPS = 200, PING = 8 };
#define TIMEOUT_US 60000000

static DAT_IA_HANDLE ia;
static DAT_EP_HANDLE ep;
static DAT_EVD_HANDLE connection_events, sends, receives;
static DAT_LMR_CONTEXT local_key;
static DAT_RMR_CONTEXT remote_key;
static struct {
    unsigned char data[BLOCKS * BLOCK], ping[PING];
} memory;

#define CHECK(call) check(#call, call)
static void check(const char *call, DAT_RETURN code)
{
    const char *type, *subtype;

    if (code == DAT_SUCCESS)
        return;
    dat_strerror(code, &type, &subtype);
    fprintf(stderr, "%s: %s %s\nDATRAIL_LOG=warn tells why.\n", call, type, subtype);
    exit(1);
}

static DAT_EVENT_DATA await(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER expected)
{
    DAT_EVENT event;
    DAT_COUNT more;

    CHECK(dat_evd_wait(evd, TIMEOUT_US, 1, &event, &more));
    if (event.event_number != expected ||
        (expected == DAT_DTO_COMPLETION_EVENT && event.event_data.dto_completion_event_data.status)) {
        fprintf(stderr, "event %#x failed, or is not %#x\n", event.event_number, expected);
        exit(1);
    }
    return event.event_data;
}

static DAT_LMR_TRIPLET local(void *start, DAT_SEG_LENGTH length)
{
    return (DAT_LMR_TRIPLET){(DAT_VADDR)start, length, local_key};
}

static void expect_ping(void)
{
    DAT_LMR_TRIPLET buffer = local(memory.ping, PING);

    CHECK(dat_ep_post_recv(ep, 1, &buffer, (DAT_DTO_COOKIE){0}, 0));
}

static void send_ping(void)
{
    DAT_LMR_TRIPLET buffer = local(memory.ping, PING);

    CHECK(dat_ep_post_send(ep, 1, &buffer, (DAT_DTO_COOKIE){0}, 0));
    await(sends, DAT_DTO_COMPLETION_EVENT);
}

static void open_endpoint(char *adapter)
{
    DAT_EVD_HANDLE async = DAT_HANDLE_NULL;
    DAT_REGION_DESCRIPTION region = {.for_va = &memory};
    DAT_LMR_HANDLE lmr;
    DAT_PZ_HANDLE pz;

    CHECK(dat_ia_open(adapter, 8, &async, &ia));
    CHECK(dat_pz_create(ia, &pz));
    CHECK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, region, sizeof memory, pz, DAT_MEM_PRIV_ALL_FLAG,
                         DAT_VA_TYPE_VA, &lmr, &local_key, &remote_key, NULL, NULL));
    CHECK(dat_evd_create(ia, 8, NULL, DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG, &connection_events));
    CHECK(dat_evd_create(ia, BLOCKS, NULL, DAT_EVD_DTO_FLAG, &sends));
    CHECK(dat_evd_create(ia, 8, NULL, DAT_EVD_DTO_FLAG, &receives));
    CHECK(dat_ep_create(ia, pz, receives, sends, connection_events, NULL, &ep));
    expect_ping();
}

static unsigned char pattern(size_t index)
{
    return index % 251;
}

static double seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int serve(void)
{
    /* The answer to the request tells the client where it may write. */
    DAT_RMR_TRIPLET offer = {(DAT_VADDR)memory.data, sizeof memory.data, remote_key};
    DAT_PSP_HANDLE psp;
    size_t wrong = 0;

    CHECK(dat_psp_create(ia, QUALIFIER, connection_events, DAT_PSP_CONSUMER_FLAG, &psp));
    DAT_EVENT_DATA request = await(connection_events, DAT_CONNECTION_REQUEST_EVENT);
    CHECK(dat_cr_accept(request.cr_arrival_event_data.cr_handle, ep, sizeof offer, &offer));
    await(connection_events, DAT_CONNECTION_EVENT_ESTABLISHED);

    for (int i = 0; i < ROUND_TRIPS; i++) {
        await(receives, DAT_DTO_COMPLETION_EVENT);
        expect_ping();
        send_ping();
    }
    /* The writes need nothing from this side. */
    await(connection_events, DAT_CONNECTION_EVENT_DISCONNECTED);
    for (size_t i = 0; i < sizeof memory.data; i++)
        wrong += memory.data[i] != pattern(i);
    printf("server: checked %d MiB, %zu bytes wrong\n", BLOCKS, wrong);
    return wrong > 0;
}

/* With no host, calls the adapter's own address. */
static int call(const char *host)
{
    struct addrinfo *server = NULL;
    DAT_RMR_TRIPLET target;
    DAT_IA_ATTR own;

    CHECK(dat_ia_query(ia, NULL, DAT_IA_FIELD_IA_ADDRESS_PTR, &own, 0, NULL));
    if (host && getaddrinfo(host, NULL, NULL, &server) != 0)
        return fprintf(stderr, "cannot resolve %s\n", host), 1;
    for (size_t i = 0; i < sizeof memory.data; i++)
        memory.data[i] = pattern(i);
    CHECK(dat_ep_connect(ep, server ? server->ai_addr : own.ia_address_ptr, QUALIFIER, TIMEOUT_US, 0,
                         NULL, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
    if (server)
        freeaddrinfo(server);
    DAT_EVENT_DATA answer = await(connection_events, DAT_CONNECTION_EVENT_ESTABLISHED);
    memcpy(&target, answer.connect_event_data.private_data, sizeof target);

    double start = seconds();
    for (int i = 0; i < ROUND_TRIPS; i++) {
        send_ping();
        await(receives, DAT_DTO_COMPLETION_EVENT);
        expect_ping();
    }
    printf("client: %d round trips, %.1f us each\n", ROUND_TRIPS,
           (seconds() - start) / ROUND_TRIPS * 1e6);

    start = seconds();
    for (int i = 0; i < BLOCKS; i++, target.virtual_address += BLOCK) {
        DAT_LMR_TRIPLET block = local(memory.data + i * BLOCK, BLOCK);
        CHECK(dat_ep_post_rdma_write(ep, 1, &block, (DAT_DTO_COOKIE){0}, &target, 0));
    }
    for (int i = 0; i < BLOCKS; i++)
        await(sends, DAT_DTO_COMPLETION_EVENT);
    printf("client: wrote %d MiB at %.0f MB/s\n", BLOCKS,
           sizeof memory.data / (seconds() - start) / 1e6);

    CHECK(dat_ep_disconnect(ep, DAT_CLOSE_GRACEFUL_FLAG));
    await(connection_events, DAT_CONNECTION_EVENT_DISCONNECTED);
    return 0;
}

static int run(char *adapter, int is_server, const char *host)
{
    open_endpoint(adapter);
    int status = is_server ? serve() : call(host);
    CHECK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    return status;
}

int main(int argc, char **argv)
{
    int server_status;

    if (argc == 3)
        return run(argv[1], strcmp(argv[2], "-s") == 0, argv[2]);
    if (argc != 2)
        return fprintf(stderr, "usage: %s ADAPTER [-s | SERVER_ADDRESS]\n", argv[0]), 2;
    /* Here the client may be ready first, so let it wait for the server. */
    setenv("DATRAIL_LISTENER_WAIT", "30000", 0);
    if (fork() == 0)
        return run(argv[1], 1, NULL);
    return run(argv[1], 0, NULL) || wait(&server_status) < 0 || server_status != 0;
}
