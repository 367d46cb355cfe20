/* A kernel module that lets the lab's devices be removed while they are open. The kernel then cuts each
 * process off, as it does for mlx4, mlx5, irdma and bnxt_re. For a driver without this operation it
 * would wait until the processes have closed the device (core/uverbs_main.c). */
#include <linux/module.h>
#include <rdma/ib_verbs.h>

static void disassociate(struct ib_ucontext *context)
{
}

static int make_removable(struct ib_device *device)
{
    device->ops.disassociate_ucontext = disassociate;
    return 0;
}

static struct ib_client client = {.name = "removable", .add = make_removable};

/* The devices keep a pointer into this module, so it cannot be unloaded. */
static int __init load(void)
{
    return ib_register_client(&client);
}
module_init(load);

MODULE_DESCRIPTION("Makes RDMA devices removable while they are open");
MODULE_LICENSE("Dual MIT/GPL");
