/* SPDX-License-Identifier: MIT OR Apache-2.0 */

/* Lets sources that were written for DAT 1.2 compile against the DAT 2.0 library. The triplets
 * have 1.2's members in 1.2's order, and the calls that take them convert them. */

#ifndef DATRAIL_DAT1_UDAT_H
#define DATRAIL_DAT1_UDAT_H

#include <dat2/udat.h>

/* The most segments in one call. */
#define DAT1_MAX_SEGMENTS 64

typedef struct dat1_lmr_triplet {
    DAT_LMR_CONTEXT lmr_context;
    DAT_UINT32 pad;
    DAT_VADDR virtual_address;
    DAT_VLEN segment_length;
} DAT1_LMR_TRIPLET;

typedef struct dat1_rmr_triplet {
    DAT_RMR_CONTEXT rmr_context;
    DAT_UINT32 pad;
    DAT_VADDR target_address;
    DAT_VLEN segment_length;
} DAT1_RMR_TRIPLET;

typedef struct dat1_rmr_param {
    DAT_IA_HANDLE ia_handle;
    DAT_PZ_HANDLE pz_handle;
    DAT1_LMR_TRIPLET lmr_triplet;
    DAT_MEM_PRIV_FLAGS mem_priv;
    DAT_RMR_CONTEXT rmr_context;
} DAT1_RMR_PARAM;

typedef struct dat1_cno_param {
    DAT_IA_HANDLE ia_handle;
    DAT_OS_WAIT_PROXY_AGENT agent;
} DAT1_CNO_PARAM;

static __inline__ DAT_RETURN dat1_convert(DAT_COUNT count, const DAT1_LMR_TRIPLET *from,
                                          DAT_LMR_TRIPLET *to)
{
    DAT_COUNT i;

    if (count < 0 || count > DAT1_MAX_SEGMENTS)
        return DAT_CLASS_ERROR | DAT_INVALID_PARAMETER | DAT_INVALID_ARG2;
    if (count > 0 && !from)
        return DAT_CLASS_ERROR | DAT_INVALID_PARAMETER | DAT_INVALID_ARG3;
    for (i = 0; i < count; i++) {
        to[i].virtual_address = from[i].virtual_address;
        to[i].segment_length = (DAT_SEG_LENGTH)from[i].segment_length;
        to[i].lmr_context = from[i].lmr_context;
        if (to[i].segment_length != from[i].segment_length)
            return DAT_CLASS_ERROR | DAT_LENGTH_ERROR;
    }
    return DAT_SUCCESS;
}

static __inline__ DAT_RETURN dat1_post(DAT_BOOLEAN is_send, DAT_EP_HANDLE ep, DAT_COUNT count,
                                       const DAT1_LMR_TRIPLET *local, DAT_DTO_COOKIE cookie,
                                       DAT_COMPLETION_FLAGS flags)
{
    DAT_LMR_TRIPLET list[DAT1_MAX_SEGMENTS];
    DAT_RETURN code = dat1_convert(count, local, list);

    return code ? code : (is_send ? dat_ep_post_send : dat_ep_post_recv)(ep, count, list, cookie, flags);
}

static __inline__ DAT_RETURN dat1_post_rdma(DAT_BOOLEAN is_write, DAT_EP_HANDLE ep, DAT_COUNT count,
                                            const DAT1_LMR_TRIPLET *local, DAT_DTO_COOKIE cookie,
                                            const DAT1_RMR_TRIPLET *remote, DAT_COMPLETION_FLAGS flags)
{
    DAT_LMR_TRIPLET list[DAT1_MAX_SEGMENTS];
    DAT_RMR_TRIPLET target = {0, 0, 0};
    DAT_RETURN code = dat1_convert(count, local, list);

    if (count > 0 && remote) {
        target.virtual_address = remote->target_address;
        target.segment_length = (DAT_SEG_LENGTH)remote->segment_length;
        target.rmr_context = remote->rmr_context;
    }
    return code ? code
                : (is_write ? dat_ep_post_rdma_write : dat_ep_post_rdma_read)(
                      ep, count, list, cookie, remote ? &target : NULL, flags);
}

static __inline__ DAT_RETURN dat1_srq_post_recv(DAT_SRQ_HANDLE srq, DAT_COUNT count,
                                                const DAT1_LMR_TRIPLET *local, DAT_DTO_COOKIE cookie)
{
    DAT_LMR_TRIPLET list[DAT1_MAX_SEGMENTS];
    DAT_RETURN code = dat1_convert(count, local, list);

    return code ? code : dat_srq_post_recv(srq, count, list, cookie);
}

/* Memory is coherent with the adapter, so only the handle matters. */
static __inline__ DAT_RETURN dat1_lmr_sync(DAT_IA_HANDLE ia, const DAT1_LMR_TRIPLET *segments,
                                           DAT_VLEN count)
{
    (void)segments;
    (void)count;
    return dat_lmr_sync_rdma_write(ia, NULL, 0);
}

static __inline__ DAT_RETURN dat1_rmr_bind(DAT_RMR_HANDLE rmr, const DAT1_LMR_TRIPLET *range,
                                           DAT_MEM_PRIV_FLAGS privileges, DAT_EP_HANDLE ep,
                                           DAT_RMR_COOKIE cookie, DAT_COMPLETION_FLAGS flags,
                                           DAT_RMR_CONTEXT *rmr_context)
{
    DAT_LMR_TRIPLET converted;
    DAT_RETURN code = dat1_convert(1, range, &converted);

    return code ? code
                : dat_rmr_bind(rmr, DAT_HANDLE_NULL, &converted, privileges, DAT_VA_TYPE_VA, ep,
                               cookie, flags, rmr_context);
}

static __inline__ DAT_RETURN dat1_rmr_query(DAT_RMR_HANDLE rmr, DAT_RMR_PARAM_MASK mask,
                                            DAT1_RMR_PARAM *param)
{
    DAT_RMR_PARAM found;
    DAT_RETURN code = dat_rmr_query(rmr, mask, param ? &found : NULL);

    if (param && code == DAT_SUCCESS) {
        param->ia_handle = found.ia_handle;
        param->pz_handle = found.pz_handle;
        param->lmr_triplet.lmr_context = found.lmr_triplet.lmr_context;
        param->lmr_triplet.pad = 0;
        param->lmr_triplet.virtual_address = found.lmr_triplet.virtual_address;
        param->lmr_triplet.segment_length = found.lmr_triplet.segment_length;
        param->mem_priv = found.mem_priv;
        param->rmr_context = found.rmr_context;
    }
    return code;
}

static __inline__ DAT_RETURN dat1_cno_query(DAT_CNO_HANDLE cno, DAT_CNO_PARAM_MASK mask,
                                            DAT1_CNO_PARAM *param)
{
    DAT_CNO_PARAM found;
    DAT_RETURN code = dat_cno_query(cno, mask, param ? &found : NULL);

    if (param && code == DAT_SUCCESS) {
        param->ia_handle = found.ia_handle;
        param->agent = found.proxy.agent;
    }
    return code;
}

#define DAT_LMR_TRIPLET DAT1_LMR_TRIPLET
#define DAT_RMR_TRIPLET DAT1_RMR_TRIPLET
#define DAT_RMR_PARAM DAT1_RMR_PARAM
#define DAT_CNO_PARAM DAT1_CNO_PARAM
#define dat_lmr_triplet dat1_lmr_triplet
#define dat_rmr_triplet dat1_rmr_triplet
#define dat_rmr_param dat1_rmr_param
#define dat_cno_param dat1_cno_param
#define DAT_CNO_FIELD_AGENT DAT_CNO_FIELD_PROXY
/* No adapter reports it. */
#define DAT_PZ_SAME ((DAT_PZ_SUPPORT)(DAT_PZ_SHAREABLE + 1))

#define dat_ep_post_send(ep, count, local, cookie, flags) \
    dat1_post(DAT_TRUE, ep, count, local, cookie, flags)
#define dat_ep_post_recv(ep, count, local, cookie, flags) \
    dat1_post(DAT_FALSE, ep, count, local, cookie, flags)
#define dat_ep_post_rdma_write(ep, count, local, cookie, remote, flags) \
    dat1_post_rdma(DAT_TRUE, ep, count, local, cookie, remote, flags)
#define dat_ep_post_rdma_read(ep, count, local, cookie, remote, flags) \
    dat1_post_rdma(DAT_FALSE, ep, count, local, cookie, remote, flags)
#define dat_srq_post_recv dat1_srq_post_recv
#define dat_lmr_sync_rdma_read dat1_lmr_sync
#define dat_lmr_sync_rdma_write dat1_lmr_sync
#define dat_rmr_bind dat1_rmr_bind
#define dat_rmr_query dat1_rmr_query
#define dat_cno_query dat1_cno_query
#define dat_cr_reject(cr) dat_cr_reject(cr, 0, NULL)
#define dat_lmr_create(ia, type, region, length, pz, privileges, lmr, lmr_context, rmr_context, \
                       size, address) \
    dat_lmr_create(ia, type, region, length, pz, privileges, DAT_VA_TYPE_VA, lmr, lmr_context, \
                   rmr_context, size, address)

/* A source that can be built for either version must choose 1.2's spelling. */
#undef DAT_VERSION_MAJOR
#undef DAT_VERSION_MINOR
#define DAT_VERSION_MAJOR 1
#define DAT_VERSION_MINOR 2
#undef dat_ia_open
#define dat_ia_open(name, async_evd_qlen, async_evd, ia) \
    dat_ia_openv(name, async_evd_qlen, async_evd, ia, 2, 0, DAT_THREADSAFE)

#endif
