/* What instructions.c does, on libibverbs alone, between two queue pairs of the first device. */
#include "counting.h"

#include <assert.h>
#include <infiniband/verbs.h>
#include <stdint.h>

/* On Soft-RoCE, the entry of the GID table that holds the netdev's IPv4 address. */
enum { GID_INDEX = 1 };

static struct ibv_context *context;
static int failures;

static void connect_to(struct ibv_qp *own, struct ibv_qp *peer)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .port_num = 1,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp_num,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .timeout = 18,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}}};

    failures |= ibv_query_gid(context, 1, GID_INDEX, &attr.ah_attr.grh.dgid);
    failures |= ibv_modify_qp(own, &attr,
                              IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    attr.qp_state = IBV_QPS_RTR;
    failures |= ibv_modify_qp(own, &attr,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    attr.qp_state = IBV_QPS_RTS;
    failures |= ibv_modify_qp(own, &attr,
                              IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                  IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

static struct ibv_qp *new_queue_pair(struct ibv_pd *domain)
{
    struct ibv_cq *queue = ibv_create_cq(context, 512, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {
        .send_cq = queue, .recv_cq = queue, .cap = {128, 128, 4, 4, 64}, .qp_type = IBV_QPT_RC};

    return ibv_create_qp(domain, &attr);
}

static inline __attribute__((always_inline)) void finish(struct ibv_cq *queue, int count)
{
    struct ibv_wc completion;

    AWAIT_COMPLETIONS(count);
    for (int i = 0; i < count; i++) {
        POLL_UNTIL(ibv_poll_cq(queue, 1, &completion) == 1);
        failures |= completion.status;
    }
}

int main(void)
{
    static uint64_t word;

    context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    assert(context);
    struct ibv_pd *domain = ibv_alloc_pd(context);
    struct ibv_mr *region = ibv_reg_mr(
        domain, &word, 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_qp *a = new_queue_pair(domain), *b = new_queue_pair(domain);
    assert(region && a && b);
    connect_to(a, b);
    connect_to(b, a);
    struct ibv_sge segment = {(uintptr_t)&word, 8, region->lkey};
    struct ibv_send_wr request = {.sg_list = &segment,
                                  .num_sge = 1,
                                  .wr.rdma = {(uintptr_t)&word, region->rkey}}, *refused;
    struct ibv_recv_wr receive = {.sg_list = &segment, .num_sge = 1}, *refused_receive;

    struct ibv_sge pieces[4];
    struct ibv_wc completion;

    for (int i = 0; i < 4; i++)
        pieces[i] = (struct ibv_sge){(uintptr_t)&word + 2 * i, 2, region->lkey};

#define POST(operation, flags)                                                                     \
    request.opcode = operation, request.send_flags = IBV_SEND_SIGNALED | flags,                    \
    failures |= ibv_post_send(a, &request, &refused)
#define REQUESTS(operation, flags) EACH_OPERATION POST(operation, flags); finish(a->send_cq, OPERATIONS)
#define RECEIVES EACH_OPERATION failures |= ibv_post_recv(b, &receive, &refused_receive)

    COUNTED("write", REQUESTS(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE));
    COUNTED("fenced", REQUESTS(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE | IBV_SEND_FENCE));
    request.sg_list = pieces, request.num_sge = 4;
    COUNTED("segments", REQUESTS(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE));
    request.sg_list = &segment, request.num_sge = 1;
    COUNTED("alone", EACH_OPERATION { POST(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE); finish(a->send_cq, 1); });
    COUNTED("read", REQUESTS(IBV_WR_RDMA_READ, 0));
    COUNTED("send", UNCOUNTED(RECEIVES); REQUESTS(IBV_WR_SEND, IBV_SEND_INLINE);
            UNCOUNTED(EACH_OPERATION while (!ibv_poll_cq(b->recv_cq, 1, &completion)) {}));
    COUNTED("receive", RECEIVES;
            UNCOUNTED(EACH_OPERATION POST(IBV_WR_SEND, IBV_SEND_INLINE);
                      EACH_OPERATION while (!ibv_poll_cq(a->send_cq, 1, &completion)) {});
            finish(b->recv_cq, OPERATIONS));
    COUNTED("empty", EACH_OPERATION failures |= ibv_poll_cq(a->send_cq, 1, &completion));
    return failures != 0;
}
