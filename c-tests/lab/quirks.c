/* Preloaded, gives Soft-RoCE the behaviour of other drivers. QUIRKS lists the names below, and
 * QUIRKS_DEVICE confines them to one device. Paths are those of rdma-core, or of Linux's
 * drivers/infiniband.
 *
 *   first_sge    A post reads the first SGE of a list that has none (providers/irdma/uk.c).
 *   no_inline    A QP is granted no inline data, so every SGE needs an lkey (sw/rdmavt/qp.c, for hfi1).
 *   no_windows   Memory windows are advertised, but the provider has none (providers/bnxt_re).
 *   no_max_mw    Memory windows work, but max_mw is 0 (hw/mlx4/main.c).
 *   set_psn      rq_psn stays as it was set (hw/irdma/verbs.c).
 */
#include "real_verbs.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool has_quirk(struct ibv_context *context, const char *name)
{
    const char *quirks = getenv("QUIRKS"), *device = getenv("QUIRKS_DEVICE");

    return quirks && strstr(quirks, name) && (!device || !strcmp(device, context->device->name));
}

/* All devices in the lab have one provider, and so the same functions. */
static int (*_Atomic real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
static int (*_Atomic real_post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);

/* The device would take a length in that SGE for the work request's. */
static void read_first_sge(const volatile struct ibv_sge *list, int count)
{
    if (count == 0 && list && list->length != 0)
        abort();
}

static int post_send_reading_first_sge(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    read_first_sge(work->sg_list, work->num_sge);
    return real_post_send(qp, work, refused);
}

static int post_recv_reading_first_sge(struct ibv_qp *qp, struct ibv_recv_wr *work, struct ibv_recv_wr **refused)
{
    read_first_sge(work->sg_list, work->num_sge);
    return real_post_recv(qp, work, refused);
}

static int post_send_without_inline(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    struct ibv_send_wr passed_on = *work;

    passed_on.send_flags &= ~IBV_SEND_INLINE;
    int code = real_post_send(qp, &passed_on, refused);
    *refused = work;
    return code;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);

    if (!context)
        return NULL;
    real_post_send = context->ops.post_send;
    real_post_recv = context->ops.post_recv;
    if (has_quirk(context, "first_sge")) {
        context->ops.post_send = post_send_reading_first_sge;
        context->ops.post_recv = post_recv_reading_first_sge;
    }
    if (has_quirk(context, "no_inline"))
        context->ops.post_send = post_send_without_inline;
    if (has_quirk(context, "no_windows"))
        context->ops.alloc_mw = NULL;
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    int code = REAL(ibv_query_device)(context, attr);

    if (has_quirk(context, "no_max_mw"))
        attr->max_mw = 0;
    return code;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp *qp = REAL(ibv_create_qp)(domain, attr);

    if (qp && has_quirk(domain->context, "no_inline"))
        attr->cap.max_inline_data = 0;
    return qp;
}

/* The library leaves qp_context unused, so it holds the PSN. */
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    if (mask & IBV_QP_RQ_PSN && has_quirk(qp->context, "set_psn"))
        qp->qp_context = (void *)(uintptr_t)attr->rq_psn;
    return REAL(ibv_modify_qp)(qp, attr, mask);
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init_attr)
{
    int code = REAL(ibv_query_qp)(qp, attr, mask, init_attr);

    if (has_quirk(qp->context, "set_psn"))
        attr->rq_psn = (uintptr_t)qp->qp_context;
    return code;
}
