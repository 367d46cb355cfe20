/* Opening a device under a profile, and what it advertises. */
#include "profile.h"

#include <pthread.h>
#include <rdma/rdma_cma.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int cancel_state;

void lock_profile(void)
{
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
}

void unlock_profile(void)
{
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
}

__attribute__((constructor)) static void unlock_in_children(void)
{
    pthread_atfork(lock_profile, unlock_profile, unlock_profile);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);

    if (context) {
        lock_profile();
        replace_operations(context);
        add_event_source(context);
        unlock_profile();
    }
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    lock_profile();
    remove_event_source(context);
    unlock_profile();
    return REAL(ibv_close_device)(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    const struct profile *profile = profile_of(context);
    int code = REAL(ibv_query_device)(context, attr);

    attr->vendor_id = profile->vendor_id ?: attr->vendor_id;
    attr->max_qp_wr = profile->max_qp_wr ?: attr->max_qp_wr;
    attr->max_sge = profile->max_sge ?: attr->max_sge;
    attr->max_sge_rd = profile->max_sge_rd ?: attr->max_sge_rd;
    attr->phys_port_cnt += profile->connects_on_port_2;
    if (profile->lacks_atomics)
        attr->atomic_cap = IBV_ATOMIC_NONE;
    if (profile->lacks_srqs)
        attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
    if (profile->windows == HIDES_WINDOWS || profile->windows == LACKS_WINDOWS)
        attr->max_mw = 0;
    if (profile->windows == LACKS_WINDOWS)
        attr->device_cap_flags &=
            ~(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    return code;
}

static uint8_t real_port(const struct ibv_context *context, uint8_t port)
{
    return port == 2 && profile_of(context)->connects_on_port_2 ? 1 : port;
}

#undef ibv_query_port
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat)
{
    struct ibv_port_attr *attr = (struct ibv_port_attr *)compat;
    int code = REAL(ibv_query_port)(context, real_port(context, port), compat);

    attr->max_msg_sz = profile_of(context)->max_msg_sz ?: attr->max_msg_sz;
    return code;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    return REAL(ibv_query_gid)(context, real_port(context, port), index, gid);
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
    __typeof__(rdma_init_qp_attr) *real = dlsym(RTLD_NEXT, "rdma_init_qp_attr");
    int code = real(id, attr, mask);

    if (code == 0 && profile_of(id->verbs)->connects_on_port_2)
        attr->port_num = attr->ah_attr.port_num = 2;
    return code;
}
