/* Running out of descriptors or of locked memory. */
#include "fixture.h"

#include <dat2/datrail.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#pragma weak datrail_query_paths

/* Creates the objects for a connection, waits for all its paths, and writes on it. Returns false at
 * the first step that fails. */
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
    /* A connect or join that lacks a resource may wait for it. Giving up here fails nothing: the
     * caller only moves on to a higher limit. */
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

/* Raises a resource limit step by step, so that each allocation in turn is the one that fails. */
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
    struct side a, b;
    connected_pair(&a, &b);
    OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 1, 0));
    EXPECT_DTO(a.sent, 1, SUCCESS);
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

TEST(too_little_locked_memory_spoils_nothing)
{
    static char large[10 << 20];

    if (is_on_tcp())
        skip("TCP locks no memory");
    capture_log("error");
    struct adapter *adapter = open_adapter();
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){1 << 20, 1 << 20}));
    CHECK(getuid() != 0 || setuid(65534) == 0);
    EQUAL(dat_lmr_create(adapter->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = large},
                         sizeof large, adapter->pz, DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA,
                         &(DAT_LMR_HANDLE){0}, NULL, NULL, NULL, NULL),
          DAT_INSUFFICIENT_RESOURCES);
    CHECK(on_stock || log_has("this process may lock 1024 KiB"));
    new_buffer(adapter, 4096);
}
