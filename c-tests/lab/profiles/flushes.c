/* Flush completions as bnxt_re's provider gives them. Once a QP is in the error state, each poll makes
 * one up for every work request that no completion has retired. So they raise no completion event,
 * and an unsignalled request is flushed even if it has succeeded. Soft-RoCE's own are dropped. */
#include "profile.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The `wr_id`s that show when Soft-RoCE has flushed a send queue and a receive queue. */
static const uint64_t LAST_SEND = 0x5e5e5e5e5e5e5e5e, LAST_RECEIVE = 0x7e7e7e7e7e7e7e7e;

/* The real completions that have been polled and not yet passed on, oldest first. */
static struct held {
    struct ibv_cq *cq;
    struct ibv_wc entry;
    struct held *next;
} *held, **held_end = &held;

static void drop_oldest(struct outstanding *queue, uint32_t count)
{
    queue->count -= count;
    memmove(queue->entries, queue->entries + count, queue->count * sizeof *queue->entries);
}

int post_send_and_note(struct qp_state *state, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    struct outstanding *queue = &state->sends;

    if (queue->count == queue->capacity)
        return ENOMEM;
    int code = state->is_flushing ? 0 : real_operations.post_send(state->qp, work, refused);
    if (code == 0)
        queue->entries[queue->count++] = (struct entry){work->wr_id, work->send_flags & IBV_SEND_SIGNALED};
    return code;
}

int post_recv_and_note(struct qp_state *state, struct ibv_recv_wr *work, struct ibv_recv_wr **refused)
{
    struct outstanding *queue = &state->receives;

    if (queue->count == queue->capacity)
        return ENOMEM;
    int code = state->is_flushing ? 0 : real_operations.post_recv(state->qp, work, refused);
    if (code == 0)
        queue->entries[queue->count++] = (struct entry){work->wr_id, true};
    return code;
}

/* How many of the queue's work requests `entry` would retire. 0 if it is for none of them. */
static uint32_t retired_by(const struct outstanding *queue, const struct ibv_wc *entry)
{
    for (uint32_t i = 0; i < queue->count; i++)
        if (queue->entries[i].id == entry->wr_id && (queue->entries[i].is_signalled || entry->status))
            return i + 1;
    return 0;
}

/* Notes a real completion, and returns whether it is to be passed on. */
static bool take(struct qp_state *state, const struct ibv_wc *entry)
{
    bool is_receive = entry->status ? !retired_by(&state->sends, entry) : entry->opcode & IBV_WC_RECV;
    struct outstanding *queue = is_receive ? &state->receives : &state->sends;

    state->has_failed |= entry->status != IBV_WC_SUCCESS;
    if (entry->wr_id == LAST_SEND || entry->wr_id == LAST_RECEIVE) {
        (entry->wr_id == LAST_SEND ? &state->sends : &state->receives)->is_flushed = true;
        return false;
    }
    if (entry->status == IBV_WC_WR_FLUSH_ERR)
        return is_receive && state->qp->srq;
    drop_oldest(queue, retired_by(queue, entry));
    return true;
}

static void hold_real_completions(struct ibv_cq *cq)
{
    struct ibv_wc entry;

    while (real_operations.poll_cq(cq, 1, &entry) > 0) {
        struct qp_state *state = find_qp(cq->context, entry.qp_num);

        if (!state || (state->sends.entries && !take(state, &entry)))
            continue;
        *held_end = malloc(sizeof **held_end);
        **held_end = (struct held){cq, entry, NULL};
        held_end = &(*held_end)->next;
    }
}

/* Waits until Soft-RoCE has flushed the QP, so that no real completion follows one that is made up. */
int start_flushing(struct qp_state *state)
{
    struct ibv_qp *qp = state->qp;
    struct ibv_qp_attr error = {.qp_state = IBV_QPS_ERR};
    struct ibv_send_wr send = {.wr_id = LAST_SEND, .send_flags = IBV_SEND_SIGNALED}, *refused_send;
    struct ibv_recv_wr receive = {.wr_id = LAST_RECEIVE}, *refused_receive;

    if (state->is_flushing)
        return 0;
    int code = REAL(ibv_modify_qp)(qp, &error, IBV_QP_STATE);
    if (code)
        return code;
    state->sends.is_flushed = real_operations.post_send(qp, &send, &refused_send) != 0;
    state->receives.is_flushed = qp->srq || real_operations.post_recv(qp, &receive, &refused_receive) != 0;
    /* Soft-RoCE flushes a receive that is posted in the error state only now. */
    REAL(ibv_modify_qp)(qp, &error, IBV_QP_STATE);
    /* The limit is for a CQ that has overflowed. */
    for (int i = 0; i < 5000 && !(state->sends.is_flushed && state->receives.is_flushed); i++) {
        usleep(200);
        hold_real_completions(qp->send_cq);
        hold_real_completions(qp->recv_cq);
    }
    state->is_flushing = true;
    return 0;
}

static int make_up(const struct ibv_qp *qp, struct outstanding *queue, int room, struct ibv_wc *entries)
{
    int count = (int)queue->count < room ? (int)queue->count : room;

    for (int i = 0; i < count; i++)
        entries[i] =
            (struct ibv_wc){.wr_id = queue->entries[i].id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->qp_num};
    drop_oldest(queue, count);
    return count;
}

/* Removes up to `room` of the completions that are held for `cq`. */
static int release(const struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
    int count = 0;

    for (held_end = &held; *held_end;) {
        struct held *next = *held_end;

        if (next->cq == cq && count < room) {
            entries[count++] = next->entry;
            *held_end = next->next;
            free(next);
        } else {
            held_end = &next->next;
        }
    }
    return count;
}

int poll_with_flushes(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
    hold_real_completions(cq);
    for (struct qp_state *state = all_qps; state; state = state->next)
        if (state->has_failed && state->qp->context == cq->context)
            start_flushing(state);
    int count = release(cq, room, entries);
    for (struct qp_state *state = all_qps; state; state = state->next) {
        if (state->is_flushing && state->qp->send_cq == cq)
            count += make_up(state->qp, &state->sends, room - count, entries + count);
        if (state->is_flushing && state->qp->recv_cq == cq)
            count += make_up(state->qp, &state->receives, room - count, entries + count);
    }
    return count;
}

/* A CQ also needs room for the two work requests of `start_flushing`. */
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *data,
                             struct ibv_comp_channel *channel, int vector)
{
    struct ibv_device_attr device;

    restore_async_fd(context);
    if (profile_of(context)->makes_up_flushes && ibv_query_device(context, &device) == 0 &&
        depth + 2 <= device.max_cqe)
        depth += 2;
    return REAL(ibv_create_cq)(context, depth, data, channel, vector);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    lock_profile();
    while (release(cq, 1, &(struct ibv_wc){0}))
        continue;
    unlock_profile();
    return REAL(ibv_destroy_cq)(cq);
}
