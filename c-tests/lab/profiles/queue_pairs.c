/* What a profile grants a QP, and how it changes and reports a QP's state. */
#include "profile.h"

#include <errno.h>
#include <stdlib.h>

enum { PSN_MASK = (1 << 24) - 1 };

struct qp_state *all_qps;

struct qp_state *find_qp(const struct ibv_context *context, uint32_t number)
{
    struct qp_state *state = all_qps;

    while (state && !(state->qp->context == context && state->qp->qp_num == number))
        state = state->next;
    return state;
}

/* An RC work request of mlx5 takes 192 bytes, and then its SGEs or its inline data. */
static uint32_t blocks_of(const struct ibv_qp_cap *cap)
{
    uint32_t inline_bytes = cap->max_inline_data ? (cap->max_inline_data + 4 + 15) / 16 * 16 : 0;
    uint32_t sge_bytes = 16 * cap->max_send_sge;

    return (192 + (inline_bytes > sge_bytes ? inline_bytes : sge_bytes) + 63) / 64 * cap->max_send_wr;
}

static bool exceeds(uint32_t value, uint32_t limit)
{
    return limit && value > limit;
}

static bool is_refused(const struct profile *profile, const struct ibv_qp_cap *cap)
{
    return exceeds(cap->max_send_wr, profile->max_qp_wr) || exceeds(cap->max_recv_wr, profile->max_qp_wr) ||
           exceeds(cap->max_send_sge, profile->max_sge) || exceeds(cap->max_recv_sge, profile->max_sge) ||
           exceeds(cap->max_inline_data, profile->max_inline_data) ||
           exceeds(blocks_of(cap), profile->send_queue_blocks);
}

static void reserve(struct outstanding *queue, uint32_t capacity)
{
    queue->entries = calloc(capacity + 1, sizeof *queue->entries);
    queue->capacity = capacity;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr)
{
    const struct profile *profile = profile_of(domain->context);
    /* `start_flushing` posts one work request of its own to each queue. */
    int own = profile->makes_up_flushes && attr->qp_type == IBV_QPT_RC;
    struct ibv_qp_init_attr passed_on = *attr;

    if (is_refused(profile, &attr->cap)) {
        errno = EINVAL;
        return NULL;
    }
    passed_on.cap.max_send_wr += own;
    passed_on.cap.max_recv_wr += own && !attr->srq;
    struct ibv_qp *qp = REAL(ibv_create_qp)(domain, &passed_on);
    if (!qp)
        return NULL;
    if (profile->grants_no_inline)
        attr->cap.max_inline_data = 0;

    struct qp_state *state = calloc(1, sizeof *state);
    state->qp = qp;
    if (own) {
        reserve(&state->sends, attr->cap.max_send_wr);
        reserve(&state->receives, attr->cap.max_recv_wr);
    }
    lock_profile();
    state->next = all_qps;
    all_qps = state;
    unlock_profile();
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct qp_state **link = &all_qps;

    lock_profile();
    while ((*link)->qp != qp)
        link = &(*link)->next;
    struct qp_state *state = *link;
    *link = state->next;
    forget_events_of(qp);
    unlock_profile();
    free(state->sends.entries);
    free(state->receives.entries);
    free(state);
    return REAL(ibv_destroy_qp)(qp);
}

static struct qp_state *state_of(const struct ibv_qp *qp)
{
    lock_profile();
    struct qp_state *state = find_qp(qp->context, qp->qp_num);
    unlock_profile();
    return state;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    const struct profile *profile = profile_of(qp->context);
    struct qp_state *state = state_of(qp);
    struct ibv_qp_attr passed_on = *attr;

    if (state->sends.entries && (mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_ERR) {
        lock_profile();
        int code = start_flushing(state);
        unlock_profile();
        return code;
    }
    if (mask & IBV_QP_PORT)
        state->port = attr->port_num;
    if ((mask & IBV_QP_AV) && attr->ah_attr.port_num != state->port)
        return errno = EINVAL;
    if (profile->connects_on_port_2)
        passed_on.port_num = passed_on.ah_attr.port_num = 1;
    if (mask & IBV_QP_RQ_PSN)
        state->set_psn = attr->rq_psn;
    /* A timeout of 0 is infinite. */
    if (attr->timeout && attr->timeout < profile->least_timeout)
        passed_on.timeout = profile->least_timeout;
    passed_on.timeout = profile->fixed_timeout ?: passed_on.timeout;
    if (exceeds(attr->path_mtu, profile->largest_mtu))
        passed_on.path_mtu = profile->largest_mtu;
    return REAL(ibv_modify_qp)(qp, &passed_on, mask);
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init_attr)
{
    int code = REAL(ibv_query_qp)(qp, attr, mask, init_attr);
    uint32_t set_psn = state_of(qp)->set_psn;

    if (profile_of(qp->context)->rq_psn == PSN_THAT_WAS_SET)
        attr->rq_psn = set_psn;
    if (profile_of(qp->context)->rq_psn == PSN_AHEAD)
        attr->rq_psn = (attr->rq_psn + 1) & PSN_MASK;
    return code;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *attr)
{
    restore_async_fd(domain->context);
    if (!profile_of(domain->context)->lacks_srqs)
        return REAL(ibv_create_srq)(domain, attr);
    errno = EOPNOTSUPP;
    return NULL;
}
