/* A kernel module that lets Soft-RoCE's devices be removed while they are open. The kernel then cuts each
 * process off, as it does for mlx4, mlx5, irdma and bnxt_re. For a driver without this operation it
 * would wait until the processes have closed the device (core/uverbs_main.c). */
#include <linux/module.h>
#include <rdma/ib_verbs.h>

static void disassociate(struct ib_ucontext *context)
{
}

static int (*driver_mmap)(struct ib_ucontext *context, struct vm_area_struct *area);

/* When a queue is unmapped, Soft-RoCE would use its context, which a removal has freed. So the mapping
 * gives up its reference to the queue at once. It still holds the pages. */
static int mmap_without_reference(struct ib_ucontext *context, struct vm_area_struct *area)
{
    static const struct vm_operations_struct none;
    int code = driver_mmap(context, area);

    if (code == 0) {
        area->vm_ops->close(area);
        area->vm_ops = &none;
    }
    return code;
}

static int make_removable(struct ib_device *device)
{
    driver_mmap = device->ops.mmap;
    device->ops.mmap = mmap_without_reference;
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
