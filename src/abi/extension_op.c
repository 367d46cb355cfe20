/* dat_extension_op is variadic, which stable Rust cannot define. This fetches the arguments
 * of each operation and passes them to extension.rs. */

#include <dat2/dat_ib_extensions.h>
#include <dat2/dat_registry.h>
#include <stdarg.h>
#include <stddef.h>

/* event.rs writes this structure through its own ExtensionData, and asserts the same numbers. */
_Static_assert(sizeof(DAT_IB_EXTENSION_EVENT_DATA) == 64, "size");
_Static_assert(offsetof(DAT_IB_EXTENSION_EVENT_DATA, status) == 4, "status");
_Static_assert(offsetof(DAT_IB_EXTENSION_EVENT_DATA, val) == 8, "val");
_Static_assert(offsetof(DAT_IB_EXTENSION_EVENT_DATA, remote_ah) == 16, "remote_ah");
_Static_assert(offsetof(DAT_IB_EXTENSION_EVENT_DATA, context) == 56, "context");

DAT_RETURN datrail_post_extension(DAT_EP_HANDLE ep, DAT_EXTENDED_OP op, DAT_UINT64 operand,
                                  DAT_UINT64 swap, DAT_COUNT count, const DAT_LMR_TRIPLET *local,
                                  DAT_DTO_COOKIE cookie, const DAT_RMR_TRIPLET *remote,
                                  DAT_COMPLETION_FLAGS flags);
DAT_RETURN datrail_post_datagram(DAT_EP_HANDLE ep, DAT_COUNT count, const DAT_LMR_TRIPLET *local,
                                 const DAT_IB_ADDR_HANDLE *to, DAT_DTO_COOKIE cookie,
                                 DAT_COMPLETION_FLAGS flags);
DAT_RETURN datrail_free_peer(DAT_EP_HANDLE ep, DAT_EXTENDED_OP op, DAT_UINT64 what);
DAT_RETURN datrail_open_query(const char *name, DAT_HANDLE *query, DAT_IA_ATTR_MASK ia_mask,
                              DAT_IA_ATTR *ia_attr, DAT_PROVIDER_ATTR_MASK provider_mask,
                              DAT_PROVIDER_ATTR *provider_attr);
DAT_RETURN datrail_close_query(DAT_HANDLE query);
DAT_RETURN datrail_counters(DAT_HANDLE handle, DAT_EXTENDED_OP op, int counter, DAT_UINT64 *values,
                            int resets);
DAT_RETURN datrail_unknown_extension(DAT_EXTENDED_OP op);
const DAT_PROVIDER *datrail_foreign_table(DAT_HANDLE handle);

static DAT_RETURN post(DAT_EP_HANDLE ep, DAT_EXTENDED_OP op, va_list args)
{
    int is_write = op == DAT_IB_RDMA_WRITE_IMMED_OP;
    DAT_COUNT count = is_write ? va_arg(args, DAT_COUNT) : 1;
    DAT_UINT64 operand = is_write ? 0 : va_arg(args, DAT_UINT64);
    DAT_UINT64 swap = op == DAT_IB_CMP_AND_SWAP_OP ? va_arg(args, DAT_UINT64) : 0;
    DAT_LMR_TRIPLET *local = va_arg(args, DAT_LMR_TRIPLET *);
    DAT_DTO_COOKIE cookie = va_arg(args, DAT_DTO_COOKIE);
    DAT_RMR_TRIPLET *remote = va_arg(args, DAT_RMR_TRIPLET *);

    if (is_write)
        operand = va_arg(args, DAT_UINT32);
    return datrail_post_extension(ep, op, operand, swap, count, local, cookie, remote,
                                  va_arg(args, DAT_COMPLETION_FLAGS));
}

static DAT_RETURN post_datagram(DAT_EP_HANDLE ep, va_list args)
{
    DAT_COUNT count = va_arg(args, DAT_COUNT);
    DAT_LMR_TRIPLET *local = va_arg(args, DAT_LMR_TRIPLET *);
    DAT_IB_ADDR_HANDLE *to = va_arg(args, DAT_IB_ADDR_HANDLE *);
    DAT_DTO_COOKIE cookie = va_arg(args, DAT_DTO_COOKIE);

    return datrail_post_datagram(ep, count, local, to, cookie, va_arg(args, DAT_COMPLETION_FLAGS));
}

static DAT_RETURN open_query(const char *name, va_list args)
{
    DAT_HANDLE *query = va_arg(args, DAT_HANDLE *);
    DAT_IA_ATTR_MASK ia_mask = va_arg(args, DAT_IA_ATTR_MASK);
    DAT_IA_ATTR *ia_attr = va_arg(args, DAT_IA_ATTR *);
    DAT_PROVIDER_ATTR_MASK provider_mask = va_arg(args, DAT_PROVIDER_ATTR_MASK);

    return datrail_open_query(name, query, ia_mask, ia_attr, provider_mask,
                              va_arg(args, DAT_PROVIDER_ATTR *));
}

static DAT_RETURN counters(DAT_HANDLE handle, DAT_EXTENDED_OP op, va_list args)
{
    int counter = va_arg(args, int);
    DAT_UINT64 *values = op == DAT_IB_QUERY_COUNTERS_OP ? va_arg(args, DAT_UINT64 *) : NULL;
    int is_read = op == DAT_IB_QUERY_COUNTERS_OP || op == DAT_IB_PRINT_COUNTERS_OP;

    return datrail_counters(handle, op, counter, values, is_read && va_arg(args, int));
}

/* The provider table's handle_extendedop_func. As in stock uDAPL, `handle` is the IA's name when
 * the operation is DAT_IB_OPEN_QUERY_OP. */
DAT_RETURN datrail_extension_entry(DAT_HANDLE handle, DAT_EXTENDED_OP op, va_list args)
{
    DAT_RETURN code;

    switch (op) {
    case DAT_IB_FETCH_AND_ADD_OP:
    case DAT_IB_CMP_AND_SWAP_OP:
    case DAT_IB_RDMA_WRITE_IMMED_OP:
        code = post(handle, op, args);
        break;
    case DAT_IB_UD_SEND_OP:
        code = post_datagram(handle, args);
        break;
    case DAT_IB_UD_CM_FREE_OP:
    case DAT_IB_UD_AH_FREE_OP:
        code = datrail_free_peer(handle, op, va_arg(args, DAT_UINT64));
        break;
    case DAT_IB_QUERY_COUNTERS_OP:
    case DAT_IB_PRINT_COUNTERS_OP:
    case DAT_IB_START_COUNTERS_OP:
    case DAT_IB_STOP_COUNTERS_OP:
        code = counters(handle, op, args);
        break;
    case DAT_IB_OPEN_QUERY_OP:
        code = open_query(handle, args);
        break;
    case DAT_IB_CLOSE_QUERY_OP:
        code = datrail_close_query(handle);
        break;
    default:
        code = datrail_unknown_extension(op);
    }
    return code;
}

DAT_RETURN dat_extension_op(DAT_HANDLE handle, DAT_EXTENDED_OP op, ...)
{
    const DAT_PROVIDER *foreign = op == DAT_IB_OPEN_QUERY_OP ? NULL : datrail_foreign_table(handle);
    DAT_RETURN code = DAT_CLASS_ERROR | DAT_NOT_IMPLEMENTED;
    va_list args;

    va_start(args, op);
    if (op == DAT_IB_OPEN_QUERY_OP)
        handle = va_arg(args, char *);
    if (!foreign)
        code = datrail_extension_entry(handle, op, args);
    else if (foreign->handle_extendedop_func)
        code = foreign->handle_extendedop_func(handle, op, args);
    va_end(args);
    return code;
}
