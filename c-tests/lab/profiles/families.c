/* The profiles, each with the sources of its values. */
#include "profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MELLANOX = 0x02c9, INTEL = 0x8086, BROADCOM = 0x14e4, OMNI_PATH = 0x1175 };
/* 0.54 s. NVIDIA's notes on adaptive retransmission give a floor of 0.27 s, and twice the nominal wait. */
enum { CONNECTX_TIMEOUT = 17 };

static const struct profile profiles[] = {
    {
        .name = "mlx4",
        .vendor_id = MELLANOX,
        .max_qp_wr = 16351, .max_sge = 32, .max_sge_rd = 30, /* hw/mlx4/main.c */
        .windows = HIDES_WINDOWS,                            /* hw/mlx4/main.c */
        .connects_on_port_2 = true,                          /* core/cma.c, core/uverbs_cmd.c */
        .least_timeout = CONNECTX_TIMEOUT,
        .posts_in_user_space = true,                         /* providers/mlx4/qp.c */
        .cleans_cqs = true,                                  /* providers/mlx4/verbs.c */
    },
    {
        .name = "mlx5",
        .vendor_id = MELLANOX,
        .max_qp_wr = 32768, .max_sge = 30, .max_sge_rd = 30, /* hw/mlx5/main.c */
        .send_queue_blocks = 32768,                          /* providers/mlx5/verbs.c */
        .least_timeout = CONNECTX_TIMEOUT,
        .posts_in_user_space = true,                         /* providers/mlx5/qp.c */
        .cleans_cqs = true,                                  /* providers/mlx5/verbs.c */
    },
    {
        /* An E810. */
        .name = "irdma",
        .vendor_id = INTEL,
        .max_qp_wr = 4063, .max_sge = 13, .max_sge_rd = 13,  /* hw/irdma/user.h, hw/irdma/verbs.c */
        .max_inline_data = 101,                              /* hw/irdma/user.h */
        .lacks_atomics = true, .lacks_srqs = true,           /* hw/irdma/verbs.c */
        .fixed_timeout = 17,                                 /* hw/irdma/verbs.c reads none; the value is ours */
        .rq_psn = PSN_THAT_WAS_SET,                          /* hw/irdma/verbs.c */
        .reads_first_sge = true,                             /* providers/irdma/uk.c */
        .cleans_cqs = true,                                  /* providers/irdma/uk.c */
        .retry_event = IBV_EVENT_QP_FATAL,                   /* hw/irdma/hw.c, hw/irdma/cm.c */
    },
    {
        .name = "bnxt_re",
        .vendor_id = BROADCOM,
        .max_msg_sz = 1 << 30,                               /* hw/bnxt_re/ib_verbs.c */
        .windows = FEIGNS_WINDOWS,                           /* hw/bnxt_re/ib_verbs.c, providers/bnxt_re/main.c */
        .max_inline_data = 96,                               /* providers/bnxt_re */
        .makes_up_flushes = true, .cleans_cqs = true,        /* providers/bnxt_re/verbs.c */
        .retry_event = IBV_EVENT_QP_ACCESS_ERR,              /* hw/bnxt_re/main.c */
    },
    {
        .name = "hfi1",
        .vendor_id = OMNI_PATH,
        .grants_no_inline = true,                            /* sw/rdmavt/qp.c, sw/rdmavt/mr.c */
        .windows = LACKS_WINDOWS,                            /* sw/rdmavt/vt.c */
        /* That is so in loopback, where the self-test runs. */
        .rq_psn = PSN_THAT_WAS_SET,                          /* sw/rdmavt/qp.c */
    },

    /* These are no families. The first can fail over exactly, and the self-test must reject the others. */
    {.name = "no-inline", .grants_no_inline = true},
    {.name = "psn-ahead", .rq_psn = PSN_AHEAD},
    /* As hw/hfi1/qp.c does for a virtual lane with a small MTU. */
    {.name = "clamped-mtu", .largest_mtu = IBV_MTU_1024},
};

const struct profile *profile_of(const struct ibv_context *context)
{
    static const struct profile none;
    const char *name = getenv("PROFILE"), *device = getenv("PROFILE_DEVICE");

    if (device && strcmp(device, context->device->name) != 0)
        return &none;
    for (size_t i = 0; name && i < sizeof profiles / sizeof *profiles; i++)
        if (strcmp(name, profiles[i].name) == 0)
            return &profiles[i];
    fputs("PROFILE names none of c-tests/lab/profiles/families.c\n", stderr);
    abort();
}
