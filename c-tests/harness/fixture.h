/* Adapters, endpoints and connections for tests to start from. TEST_IA names the adapter. */
#ifndef FIXTURE_H
#define FIXTURE_H

#include "check.h"

#include <pthread.h>
#include <time.h>

#define FOR_EVER DAT_TIMEOUT_INFINITE
#ifdef TEST_DAT1
#define ALL_ACCESS DAT_MEM_PRIV_ALL_FLAG
#define TRIPLET(address, size, key) {key, 0, address, size}
#define VA_TYPE_ARGUMENT
#else
#define ALL_ACCESS (DAT_MEM_PRIV_ALL_FLAG | DAT_IB_MEM_PRIV_REMOTE_ATOMIC)
#define TRIPLET(address, size, key) {address, size, key}
#define VA_TYPE_ARGUMENT DAT_VA_TYPE_VA,
#endif
/* A MESSAGE is too large to be sent inline. */
enum { MESSAGE = 1000, BUFFER = 1 << 16 };

struct adapter {
    DAT_IA_HANDLE ia;
    DAT_EVD_HANDLE async, requests;
    DAT_PZ_HANDLE pz;
    DAT_IA_ATTR attr;
    DAT_PROVIDER_ATTR provider;
    bool is_iwarp;
};

struct buffer {
    unsigned char *bytes;
    DAT_LMR_HANDLE lmr;
    DAT_LMR_CONTEXT local_key;
    DAT_RMR_CONTEXT remote_key;
};

struct side {
    struct adapter *adapter;
    DAT_EP_HANDLE ep;
    DAT_EVD_HANDLE received, sent, connection;
    struct buffer memory;
};

struct listener {
    DAT_PSP_HANDLE psp;
    DAT_CONN_QUAL qualifier;
};

/* Adapters are closed, and buffers freed, when the test ends. */
struct adapter *open_named(const char *name);
struct adapter *open_adapter(void);
bool is_on_tcp(void);
/* Whether the adapter uses verbs with the socket connection manager. */
bool is_on_sockets(void);
/* Whether the lab gives Soft-RoCE the behaviour of this family; see lab/profiles. */
bool has_profile(const char *name);
/* The number that a shell command prints. */
long number_from(const char *command);
bool is_soft_iwarp(const struct adapter *adapter);
/* Skips the test if the adapter is iWARP, on which a send cannot wait for its receive. */
void need_rnr_retry(const struct adapter *adapter);
/* Skips the test if the adapter is iWARP, which has neither immediate data nor atomics. */
void need_extensions(const struct adapter *adapter);
void close_adapter(struct adapter *adapter);
bool has_atomics(const struct adapter *adapter);
const char *provider_value(const DAT_PROVIDER_ATTR *provider, const char *name);
/* Has dat.conf hold this text, until the test ends. */
void use_dat_conf(const char *format, ...) __attribute__((format(printf, 1, 2)));

DAT_EVD_HANDLE new_evd(struct adapter *adapter, int length, DAT_EVD_FLAGS flags);
struct buffer new_buffer_in(struct adapter *adapter, DAT_PZ_HANDLE pz, size_t size, int privileges);
struct buffer new_buffer(struct adapter *adapter, size_t size);
DAT_EP_ATTR attributes(int depth);
/* A side with its EVDs and its buffer, but no endpoint yet. */
struct side new_bare_side(struct adapter *adapter);
struct side new_side_with(struct adapter *adapter, const DAT_EP_ATTR *attr);
struct side new_side(struct adapter *adapter);

struct listener listen_anywhere(struct adapter *adapter);
DAT_RETURN connect_locally(struct side *side, DAT_CONN_QUAL qualifier, int size, const void *data);
DAT_CR_HANDLE next_request(struct adapter *adapter);
void join(struct side *active, struct side *passive);
/* Two connected endpoints on one adapter. */
void connected_pair(struct side *active, struct side *passive);

DAT_EP_STATE state_of(DAT_EP_HANDLE ep);
DAT_EVENT next_event(DAT_EVD_HANDLE evd);
/* Dequeues until the EVD is empty, as the progress loop of an MPI library does. Every event must be
 * a successful completion. Returns how many there were. */
int drain(DAT_EVD_HANDLE evd);

#define LOCAL(buffer, offset, size)                                                                \
    (&(DAT_LMR_TRIPLET)TRIPLET((uintptr_t)(buffer).bytes + (offset), size, (buffer).local_key))
#define REMOTE(buffer, offset, size)                                                               \
    (&(DAT_RMR_TRIPLET)TRIPLET((uintptr_t)(buffer).bytes + (offset), size, (buffer).remote_key))
#define COOKIE(value) ((DAT_DTO_COOKIE){.as_64 = (value)})
#define RECEIVE(side, offset, size, cookie)                                                        \
    dat_ep_post_recv((side).ep, 1, LOCAL((side).memory, offset, size), COOKIE(cookie), 0)
#define SEND(side, offset, size, cookie, flags)                                                    \
    dat_ep_post_send((side).ep, 1, LOCAL((side).memory, offset, size), COOKIE(cookie), flags)
#define WRITE(side, size, remote, cookie, flags)                                                   \
    dat_ep_post_rdma_write((side).ep, 1, LOCAL((side).memory, 0, size), COOKIE(cookie), remote,    \
                           flags)
#define READ(side, size, remote, cookie)                                                           \
    dat_ep_post_rdma_read((side).ep, 1, LOCAL((side).memory, 0, size), COOKIE(cookie), remote, 0)

#define EXPECT(evd, number)                                                                        \
    ({                                                                                             \
        DAT_EVENT event_ = next_event(evd);                                                        \
        EQUAL(event_.event_number, number);                                                        \
        event_.event_data;                                                                         \
    })
#define EXPECT_CONNECTION(side, outcome)                                                           \
    ({ EXPECT((side).connection, DAT_CONNECTION_EVENT_##outcome).connect_event_data; })
#define EXPECT_DTO(evd, cookie, outcome)                                                           \
    ({                                                                                             \
        DAT_DTO_COMPLETION_EVENT_DATA dto_ = next_event(evd).event_data.dto_completion_event_data; \
        EQUAL(dto_.status, DAT_DTO_##outcome);                                                     \
        EQUAL(dto_.user_cookie.as_64, cookie);                                                     \
        dto_;                                                                                      \
    })
/* Expects the peer to refuse a request. iWARP has no NAK, and completes a send or a write once TCP
 * has its data. There, a refusal shows only in that the peer ends the connection. */
#define EXPECT_REFUSED(side, cookie, outcome)                                                      \
    do {                                                                                           \
        if ((side).adapter->is_iwarp)                                                              \
            UNTIL(state_of((side).ep) == DAT_EP_STATE_DISCONNECTED);                               \
        else                                                                                       \
            EXPECT_DTO((side).sent, cookie, outcome);                                              \
    } while (0)
/* Expects the data of a write that has completed. On iWARP it may still be on its way. */
#define EXPECT_WRITTEN(side, bytes, size, seed)                                                    \
    do {                                                                                           \
        UNTIL(!(side).adapter->is_iwarp || holds(bytes, size, seed));                              \
        CHECK(holds(bytes, size, seed));                                                           \
    } while (0)
/* Expects a completion with a local error. Soft-RoCE reports `on_soft_roce` for it, where the
 * InfiniBand specification and the TCP transport have `outcome`. */
#define EXPECT_FAULT(side, evd, outcome, on_soft_roce)                                             \
    do {                                                                                           \
        int status_ = next_event(evd).event_data.dto_completion_event_data.status;                 \
        if (strncmp((side).adapter->attr.adapter_name, "rxe", 3) == 0)                             \
            EQUAL(status_, DAT_DTO_##on_soft_roce);                                                \
        else                                                                                       \
            EQUAL(status_, DAT_DTO_##outcome);                                                     \
    } while (0)
#define EXPECT_WATERMARK(adapter, handle, why)                                                     \
    do {                                                                                           \
        DAT_EVENT_DATA data_ = EXPECT((adapter)->async, DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR);  \
        EQUAL(data_.asynch_error_event_data.dat_handle, handle);                                   \
        EQUAL(data_.asynch_error_event_data.reason, why);                                          \
    } while (0)
#define EXPECT_EMPTY(evd) FAILS_WITH(dat_evd_dequeue(evd, &(DAT_EVENT){0}), DAT_QUEUE_EMPTY)

void fill(unsigned char *bytes, size_t size, unsigned seed);
bool holds(const unsigned char *bytes, size_t size, unsigned seed);
bool is_zero(const unsigned char *bytes, size_t size);

/* A thread inside dat_evd_wait. */
struct waiter {
    pthread_t thread;
    DAT_EVD_HANDLE evd;
    DAT_RETURN code;
    DAT_EVENT event;
};
void start_waiter(struct waiter *waiter, DAT_EVD_HANDLE evd);
DAT_RETURN finish_waiter(struct waiter *waiter);
void cancel_thread(pthread_t thread);

double seconds_on(clockid_t clock);
#define seconds() seconds_on(CLOCK_MONOTONIC)

/* How many entries a folder such as /proc/self/fd has. */
int entries_in(const char *folder);

/* A forked process that runs `body` and exits, and its status. */
pid_t start_child(void (*body)(void));
int finish_child(pid_t child);

/* Before the first call of the library: keeps its standard error, and sets DATRAIL_LOG unless null. */
void capture_log(const char *level);
bool log_has(const char *text);

/* Limits the process's data to 128 MiB for the rest of the test. */
void cap_memory(void);

#endif
