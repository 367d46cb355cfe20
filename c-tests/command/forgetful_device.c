/* Preloaded, makes a device look like one that does not report how far its peer has got. */
#include "real_verbs.h"

int ibv_query_qp(struct ibv_qp *queue_pair, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init_attr)
{
    int code = REAL(ibv_query_qp)(queue_pair, attr, mask, init_attr);

    attr->rq_psn ^= 1;
    return code;
}
