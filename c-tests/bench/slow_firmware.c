/* Preload this to add FIRMWARE_MS milliseconds, by default 1, to each call that creates, changes or
 * destroys a QP, a CQ or an MR. It aborts a process whose reactor makes such a call. */
#include "real_verbs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static void take_time(const char *function)
{
    const char *milliseconds = getenv("FIRMWARE_MS");
    char thread[16] = "";

    prctl(PR_GET_NAME, thread);
    if (strcmp(thread, "datrail") == 0 && gettid() != getpid()) {
        fprintf(stderr, "the reactor has called %s\n", function);
        abort();
    }
    usleep(1000 * (milliseconds ? atoi(milliseconds) : 1));
}

#define SLOW(result, function, parameters, ...)                                                    \
    result function parameters                                                                     \
    {                                                                                              \
        take_time(#function);                                                                      \
        return REAL(function)(__VA_ARGS__);                                                        \
    }

#undef ibv_reg_mr
SLOW(struct ibv_mr *, ibv_reg_mr, (struct ibv_pd *pd, void *start, size_t size, int access), pd, start, size, access)
SLOW(int, ibv_dereg_mr, (struct ibv_mr *mr), mr)
SLOW(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *attr), pd, attr)
SLOW(int, ibv_modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask), qp, attr, mask)
SLOW(int, ibv_query_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init),
     qp, attr, mask, init)
SLOW(int, ibv_destroy_qp, (struct ibv_qp *qp), qp)
SLOW(struct ibv_cq *, ibv_create_cq,
     (struct ibv_context *context, int depth, void *data, struct ibv_comp_channel *channel, int vector),
     context, depth, data, channel, vector)
SLOW(int, ibv_resize_cq, (struct ibv_cq *cq, int depth), cq, depth)
SLOW(int, ibv_destroy_cq, (struct ibv_cq *cq), cq)
