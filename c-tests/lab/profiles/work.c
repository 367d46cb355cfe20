/* Posting and polling under a profile. */
#include "profile.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

/* All devices in the lab have one provider, and so the same functions. */
struct ibv_context_ops real_operations;

/* The device would take a length in that SGE for the work request's. */
static void read_first_sge(const volatile struct ibv_sge *list, int count)
{
    if (count == 0 && list && list->length != 0)
        abort();
}

static bool is_refused(const struct profile *profile, const struct ibv_send_wr *work)
{
    bool is_atomic = work->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || work->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;

    for (int i = 0; profile->grants_no_inline && i < work->num_sge; i++)
        if (work->sg_list[i].length && !work->sg_list[i].lkey)
            return true;
    return (is_atomic && profile->lacks_atomics) ||
           (work->opcode == IBV_WR_RDMA_READ && profile->max_sge_rd && work->num_sge > profile->max_sge_rd);
}

/* Neither library posts a list of work requests. */
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    const struct profile *profile = profile_of(qp->context);
    struct ibv_send_wr passed_on = *work;
    int code, cancel_state;

    if (profile->reads_first_sge)
        read_first_sge(work->sg_list, work->num_sge);
    if (profile->grants_no_inline)
        passed_on.send_flags &= ~IBV_SEND_INLINE;
    if (profile->posts_in_user_space)
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (is_refused(profile, work)) {
        code = EINVAL;
    } else if (profile->makes_up_flushes && qp->qp_type == IBV_QPT_RC) {
        lock_profile();
        code = post_send_and_note(find_qp(qp->context, qp->qp_num), &passed_on, refused);
        unlock_profile();
    } else {
        code = real_operations.post_send(qp, &passed_on, refused);
    }
    if (profile->posts_in_user_space)
        pthread_setcancelstate(cancel_state, NULL);
    *refused = work;
    return code;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *work, struct ibv_recv_wr **refused)
{
    const struct profile *profile = profile_of(qp->context);

    if (profile->reads_first_sge)
        read_first_sge(work->sg_list, work->num_sge);
    if (!profile->makes_up_flushes || qp->qp_type != IBV_QPT_RC)
        return real_operations.post_recv(qp, work, refused);
    lock_profile();
    int code = post_recv_and_note(find_qp(qp->context, qp->qp_num), work, refused);
    unlock_profile();
    return code;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
    const struct profile *profile = profile_of(cq->context);
    int count = 0, kept = 0;

    lock_profile();
    do {
        count = (profile->makes_up_flushes ? poll_with_flushes : real_operations.poll_cq)(cq, room, entries);
        for (int i = 0; i < count; i++) {
            struct qp_state *state = find_qp(cq->context, entries[i].qp_num);

            if (state && entries[i].status == IBV_WC_RETRY_EXC_ERR && profile->retry_event)
                raise_event(cq->context, (struct ibv_async_event){{.qp = state->qp}, profile->retry_event});
            if (state || !profile->cleans_cqs)
                entries[kept++] = entries[i];
        }
    } while (count > 0 && kept == 0);
    unlock_profile();
    return count < 0 ? count : kept;
}

void replace_operations(struct ibv_context *context)
{
    const struct profile *profile = profile_of(context);

    real_operations = context->ops;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.poll_cq = poll_cq;
    if (profile->windows == FEIGNS_WINDOWS || profile->windows == LACKS_WINDOWS)
        context->ops.alloc_mw = NULL;
}
