/* Preloaded into stock in the lab, to delay its flushes. Soft-RoCE handles an ACK in a kernel
 * thread, which a peer's DREQ can overtake. Stock then flushes a send that has arrived, and its
 * programs fail. */
#include "real_verbs.h"

#include <unistd.h>

int ibv_modify_qp(struct ibv_qp *queue_pair, struct ibv_qp_attr *attr, int mask)
{
    /* One long sleep would give that thread no time if the host paused the guest throughout. */
    if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_ERR)
        for (int i = 0; i < 5; i++)
            usleep(1000);
    return REAL(ibv_modify_qp)(queue_pair, attr, mask);
}
