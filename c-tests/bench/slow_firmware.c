/* Preload this to have each creation and change of a queue pair take 1 ms more. */
#include "real_verbs.h"

#include <unistd.h>

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr)
{
    usleep(1000);
    return REAL(ibv_create_qp)(domain, attr);
}

int ibv_modify_qp(struct ibv_qp *queue_pair, struct ibv_qp_attr *attr, int mask)
{
    usleep(1000);
    return REAL(ibv_modify_qp)(queue_pair, attr, mask);
}
