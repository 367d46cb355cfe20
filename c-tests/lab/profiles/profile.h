/* Preloaded, this library gives Soft-RoCE the limits, events and quirks of another driver. PROFILE
 * names one of families.c, and PROFILE_DEVICE confines it to one device.
 *
 * Sources that start with providers/ are rdma-core's. The others are in Linux's drivers/infiniband. */
#ifndef PROFILE_H
#define PROFILE_H

#include "real_verbs.h"

#include <stdbool.h>

/* A field that is zero leaves Soft-RoCE as it is. */
struct profile {
    const char *name;
    uint32_t vendor_id;

    int max_qp_wr, max_sge, max_sge_rd;
    uint32_t max_inline_data, max_msg_sz;
    /* A send queue has at most this many blocks of 64 bytes. */
    uint32_t send_queue_blocks;
    bool lacks_atomics, lacks_srqs;
    /* A QP is granted no inline data, the flag is ignored, and every SGE needs an lkey. */
    bool grants_no_inline;
    enum { HAS_WINDOWS, HIDES_WINDOWS, FEIGNS_WINDOWS, LACKS_WINDOWS } windows;

    /* The device has a second port, on which rdma_cm makes its connections, as after the failover of
     * a bond. Both are Soft-RoCE's one port. */
    bool connects_on_port_2;
    /* The least ACK timeout, and one that replaces whatever is asked for. */
    uint8_t least_timeout, fixed_timeout;
    enum ibv_mtu largest_mtu;
    enum { EXPECTED_PSN, PSN_THAT_WAS_SET, PSN_AHEAD } rq_psn;

    /* A post enters the kernel at no cancellation point, as if it made no system call. */
    bool posts_in_user_space;
    /* A post reads the first SGE of a list that has none. */
    bool reads_first_sge;
    /* Destroying a QP removes its completions from the CQs. */
    bool cleans_cqs;
    /* The poll makes up the flush completions, of unsignalled requests too. They raise no event. */
    bool makes_up_flushes;
    /* The asynchronous event of a QP that has run out of retries. */
    enum ibv_event_type retry_event;
};

const struct profile *profile_of(const struct ibv_context *context);

/* The `wr_id`s of the work requests on a work queue that have yet to complete, oldest first. */
struct outstanding {
    struct entry {
        uint64_t id;
        bool is_signalled;
    } *entries;
    uint32_t count, capacity;
    /* Whether Soft-RoCE has flushed all of them. */
    bool is_flushed;
};

struct qp_state {
    struct ibv_qp *qp;
    struct qp_state *next;
    uint8_t port;
    uint32_t set_psn;
    /* Only under `makes_up_flushes`, for an RC QP. */
    struct outstanding sends, receives;
    bool has_failed, is_flushing;
};

/* One lock guards all that this library keeps. No thread is cancelled while it holds the lock. */
void lock_profile(void);
void unlock_profile(void);

/* queue_pairs.c; the caller holds the lock. */
extern struct qp_state *all_qps;
struct qp_state *find_qp(const struct ibv_context *context, uint32_t number);

/* work.c */
void replace_operations(struct ibv_context *context);

/* flushes.c; the caller holds the lock. */
int post_send_and_note(struct qp_state *state, struct ibv_send_wr *work, struct ibv_send_wr **refused);
int post_recv_and_note(struct qp_state *state, struct ibv_recv_wr *work, struct ibv_recv_wr **refused);
int poll_with_flushes(struct ibv_cq *cq, int room, struct ibv_wc *entries);
int start_flushing(struct qp_state *state);
extern struct ibv_context_ops real_operations;

/* events.c. libibverbs passes `async_fd` to the kernel when it creates a CQ, an SRQ or a QP. */
void restore_async_fd(struct ibv_context *context);
/* For the rest, the caller holds the lock. */
void add_event_source(struct ibv_context *context);
void remove_event_source(struct ibv_context *context);
void raise_event(struct ibv_context *context, struct ibv_async_event event);
void forget_events_of(const struct ibv_qp *qp);

#endif
