/* The adapters, endpoints and connections that tests start from; see fixture.h. */
#include "fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { MAX_ADAPTERS = 8 };
static struct adapter adapters[MAX_ADAPTERS];
static int opens;

static void close_adapters(void)
{
    /* Stock is left open: it can hang or crash when it closes an IA that still has objects. */
    for (int i = 0; i < MAX_ADAPTERS && !on_stock; i++)
        if (adapters[i].ia)
            close_adapter(&adapters[i]);
    if (on_stock)
        _exit(0);
}

static bool is_rnic(const char *device)
{
    char path[400], type[32] = "";

    snprintf(path, sizeof path, "/sys/class/infiniband/%s/node_type", device);
    /* With "c", reading is no cancellation point. */
    FILE *file = fopen(path, "rce");
    if (file) {
        CHECK(fgets(type, sizeof type, file));
        fclose(file);
    }
    return strstr(type, "RNIC");
}

struct adapter *open_named(const char *name)
{
    struct adapter *adapter = adapters;

    while (adapter->ia)
        CHECK(++adapter < adapters + MAX_ADAPTERS);
    *adapter = (struct adapter){0};
    OK(dat_ia_open((char *)name, 8, &adapter->async, &adapter->ia));
    OK(dat_ia_query(adapter->ia, NULL, DAT_IA_FIELD_ALL, &adapter->attr, DAT_PROVIDER_FIELD_ALL,
                    &adapter->provider));
    adapter->is_iwarp = is_rnic(adapter->attr.adapter_name);
    OK(dat_pz_create(adapter->ia, &adapter->pz));
    adapter->requests = new_evd(adapter, 256, DAT_EVD_CR_FLAG);
    if (opens++ == 0)
        atexit(close_adapters);
    return adapter;
}

struct adapter *open_adapter(void)
{
    return open_named(need("TEST_IA"));
}

bool is_on_tcp(void)
{
    return strncmp(need("TEST_IA"), "tcp-", 4) == 0;
}

bool is_on_sockets(void)
{
    return strncmp(need("TEST_IA"), "scm", 3) == 0;
}

bool has_profile(const char *name)
{
    return getenv("PROFILE") && strcmp(getenv("PROFILE"), name) == 0;
}

long number_from(const char *command)
{
    FILE *output = popen(command, "r");
    long number;

    EQUAL(fscanf(output, "%ld", &number), 1);
    pclose(output);
    return number;
}

bool is_soft_iwarp(const struct adapter *adapter)
{
    return strncmp(adapter->attr.adapter_name, "siw", 3) == 0;
}

void need_rnr_retry(const struct adapter *adapter)
{
    if (adapter->is_iwarp)
        skip("iWARP has no RNR retry, so a send cannot wait for its receive");
}

void need_extensions(const struct adapter *adapter)
{
    if (adapter->is_iwarp)
        skip("iWARP has neither immediate data nor atomics");
}

void close_adapter(struct adapter *adapter)
{
    OK(dat_ia_close(adapter->ia, DAT_CLOSE_ABRUPT_FLAG));
    adapter->ia = NULL;
}

const char *provider_value(const DAT_PROVIDER_ATTR *provider, const char *name)
{
    for (int i = 0; i < provider->num_provider_specific_attr; i++)
        if (strcmp(provider->provider_specific_attr[i].name, name) == 0)
            return provider->provider_specific_attr[i].value;
    return "";
}

bool has_atomics(const struct adapter *adapter)
{
    return strcmp(provider_value(&adapter->provider, "DAT_IB_FETCH_AND_ADD"), "TRUE") == 0;
}

void use_dat_conf(const char *format, ...)
{
    int file = memfd_create("dat.conf", MFD_CLOEXEC);
    char path[32];
    va_list args;

    va_start(args, format);
    CHECK(vdprintf(file, format, args) >= 0);
    va_end(args);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    setenv("DAT_OVERRIDE", path, 1);
}

DAT_EVD_HANDLE new_evd(struct adapter *adapter, int length, DAT_EVD_FLAGS flags)
{
    DAT_EVD_HANDLE evd;

    OK(dat_evd_create(adapter->ia, length, NULL, flags, &evd));
    return evd;
}

struct buffer new_buffer_in(struct adapter *adapter, DAT_PZ_HANDLE pz, size_t size, int privileges)
{
    struct buffer buffer = {
        .bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)};

    CHECK(buffer.bytes != MAP_FAILED);
    OK(dat_lmr_create(adapter->ia, DAT_MEM_TYPE_VIRTUAL,
                      (DAT_REGION_DESCRIPTION){.for_va = buffer.bytes}, size, pz, privileges,
                      VA_TYPE_ARGUMENT &buffer.lmr, &buffer.local_key, &buffer.remote_key, NULL,
                      NULL));
    return buffer;
}

struct buffer new_buffer(struct adapter *adapter, size_t size)
{
    return new_buffer_in(adapter, adapter->pz, size, ALL_ACCESS);
}

DAT_EP_ATTR attributes(int depth)
{
    return (DAT_EP_ATTR){.max_recv_dtos = depth,
                         .max_request_dtos = depth,
                         .max_recv_iov = 4,
                         .max_request_iov = 4,
                         .max_rdma_read_in = 4,
                         .max_rdma_read_out = 4};
}

struct side new_bare_side(struct adapter *adapter)
{
    return (struct side){.adapter = adapter,
                         .received = new_evd(adapter, 512, DAT_EVD_DTO_FLAG),
                         .sent = new_evd(adapter, 512, DAT_EVD_DTO_FLAG),
                         .connection = new_evd(adapter, 8, DAT_EVD_CONNECTION_FLAG),
                         .memory = new_buffer(adapter, BUFFER)};
}

struct side new_side_with(struct adapter *adapter, const DAT_EP_ATTR *attr)
{
    struct side side = new_bare_side(adapter);

    OK(dat_ep_create(adapter->ia, adapter->pz, side.received, side.sent, side.connection, attr,
                     &side.ep));
    return side;
}

struct side new_side(struct adapter *adapter)
{
    DAT_EP_ATTR attr = attributes(128);

    return new_side_with(adapter, &attr);
}

struct listener listen_anywhere(struct adapter *adapter)
{
    struct listener listener;

    OK(dat_psp_create_any(adapter->ia, &listener.qualifier, adapter->requests,
                          DAT_PSP_CONSUMER_FLAG, &listener.psp));
    return listener;
}

DAT_RETURN connect_locally(struct side *side, DAT_CONN_QUAL qualifier, int size, const void *data)
{
    return dat_ep_connect(side->ep, side->adapter->attr.ia_address_ptr, qualifier, FOR_EVER, size,
                          (void *)data, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG);
}

DAT_CR_HANDLE next_request(struct adapter *adapter)
{
    return EXPECT(adapter->requests, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data.cr_handle;
}

void join(struct side *active, struct side *passive)
{
    struct listener listener = listen_anywhere(passive->adapter);

    OK(connect_locally(active, listener.qualifier, 0, NULL));
    OK(dat_cr_accept(next_request(passive->adapter), passive->ep, 0, NULL));
    EQUAL(EXPECT_CONNECTION(*active, ESTABLISHED).ep_handle, active->ep);
    EQUAL(EXPECT_CONNECTION(*passive, ESTABLISHED).ep_handle, passive->ep);
    OK(dat_psp_free(listener.psp));
}

void connected_pair(struct side *active, struct side *passive)
{
    struct adapter *adapter = open_adapter();

    *active = new_side(adapter);
    *passive = new_side(adapter);
    join(active, passive);
}

DAT_EP_STATE state_of(DAT_EP_HANDLE ep)
{
    DAT_EP_STATE state;

    OK(dat_ep_get_status(ep, &state, NULL, NULL));
    return state;
}

int drain(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event;
    int count = 0;

    for (; dat_evd_dequeue(evd, &event) == DAT_SUCCESS; count++)
        EQUAL(event.event_data.dto_completion_event_data.status, DAT_DTO_SUCCESS);
    return count;
}

DAT_EVENT next_event(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event;
    DAT_COUNT more;

    OK(dat_evd_wait(evd, FOR_EVER, 1, &event, &more));
    EQUAL(event.evd_handle, evd);
    return event;
}

static unsigned char pattern(size_t index, unsigned seed)
{
    return 1 + (index + index / 251 + seed * 7) % 255;
}

void fill(unsigned char *bytes, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = pattern(i, seed);
}

bool holds(const unsigned char *bytes, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != pattern(i, seed))
            return false;
    return true;
}

bool is_zero(const unsigned char *bytes, size_t size)
{
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static void *wait_for_event(void *argument)
{
    struct waiter *waiter = argument;
    DAT_COUNT more;

    waiter->code = dat_evd_wait(waiter->evd, FOR_EVER, 1, &waiter->event, &more);
    return NULL;
}

void start_waiter(struct waiter *waiter, DAT_EVD_HANDLE evd)
{
    *waiter = (struct waiter){.evd = evd};
    OK(pthread_create(&waiter->thread, NULL, wait_for_event, waiter));
    UNTIL(DAT_GET_TYPE(dat_evd_dequeue(evd, &(DAT_EVENT){0})) == DAT_INVALID_STATE);
}

DAT_RETURN finish_waiter(struct waiter *waiter)
{
    OK(pthread_join(waiter->thread, NULL));
    return waiter->code;
}

void cancel_thread(pthread_t thread)
{
    void *result;

    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    EQUAL(result, PTHREAD_CANCELED);
}

double seconds_on(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int entries_in(const char *folder)
{
    DIR *listing = opendir(folder);
    int count = 0;

    CHECK(listing);
    for (struct dirent *entry; (entry = readdir(listing));)
        count += entry->d_name[0] != '.';
    closedir(listing);
    return count;
}

pid_t start_child(void (*body)(void))
{
    pid_t child = fork();

    CHECK(child >= 0);
    if (child == 0) {
        memset(adapters, 0, sizeof adapters);
        alarm(30);
        body();
        exit(0);
    }
    return child;
}

int finish_child(pid_t child)
{
    int status;

    EQUAL(waitpid(child, &status, 0), child);
    return status;
}

void capture_log(const char *level)
{
    int file = memfd_create("log", 0);

    OK(fcntl(file, F_SETFL, O_APPEND));
    EQUAL(dup2(file, STDERR_FILENO), STDERR_FILENO);
    close(file);
    if (level)
        setenv("DATRAIL_LOG", level, 1);
}

bool log_has(const char *text)
{
    static char log[1 << 16];

    CHECK(pread(STDERR_FILENO, log, sizeof log - 1, 0) >= 0);
    return strstr(log, text);
}

void cap_memory(void)
{
    /* Under valgrind no limit is set, since valgrind's own memory would count against it. */
    if (!getenv("UNDER_VALGRIND"))
        OK(setrlimit(RLIMIT_DATA, &(struct rlimit){128 << 20, 128 << 20}));
}
