/* A 1.2 provider that is not datrail, for registry.c to register and for dat.conf to name. */
#include <dat/dat_registry.h>

static DAT_PROVIDER table;
static DAT_PROVIDER *object = &table;

static DAT_RETURN open_ia(DAT_NAME_PTR name, DAT_COUNT length, DAT_EVD_HANDLE *async, DAT_IA_HANDLE *ia)
{
    (void)name, (void)async;
    *ia = &object;
    return length > 0 ? DAT_SUCCESS : DAT_INVALID_PARAMETER | DAT_INVALID_ARG2;
}

static DAT_RETURN close_ia(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags)
{
    return ia == &object && flags == DAT_CLOSE_ABRUPT_FLAG ? DAT_SUCCESS : DAT_INVALID_STATE;
}

/* It returns the upper half of the length, which shows that neither that nor the code is converted. */
static DAT_RETURN post_send(DAT_EP_HANDLE ep, DAT_COUNT count, DAT_LMR_TRIPLET *local, DAT_DTO_COOKIE cookie,
                            DAT_COMPLETION_FLAGS flags)
{
    (void)ep, (void)count, (void)cookie, (void)flags;
    return local->segment_length >> 32;
}

DAT_PROVIDER *foreign_provider(void)
{
    table = (DAT_PROVIDER){.ia_open_func = open_ia, .ia_close_func = close_ia, .ep_post_send_func = post_send};
    return &table;
}

void dat_provider_init(const DAT_PROVIDER_INFO *info, const char *parameters)
{
    /* The registry never frees these, since a provider may keep them. */
    static const void *volatile kept[2];

    kept[0] = info, kept[1] = parameters;
    dat_registry_add_provider(foreign_provider(), kept[0]);
}
