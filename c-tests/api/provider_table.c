/* Calls through the provider table that a handle points to, as Intel MPI makes them. */
#include "fixture.h"

#include <dat2/dat_registry.h>
#include <stdarg.h>
#include <stddef.h>

#define TABLE DAT_HANDLE_TO_PROVIDER

static DAT_RETURN extension(DAT_PROVIDER *table, DAT_HANDLE handle, DAT_EXTENDED_OP op, ...)
{
    va_list args;

    va_start(args, op);
    DAT_RETURN code = table->handle_extendedop_func(handle, op, args);
    va_end(args);
    return code;
}

TEST(data_moves_through_the_provider_table)
{
    struct side a, b;
    DAT_EVENT event;

    connected_pair(&a, &b);
    fill(a.memory.bytes, MESSAGE, 1);
    OK(TABLE(b.ep)->ep_post_recv_func(b.ep, 1, LOCAL(b.memory, 0, MESSAGE), COOKIE(1), 0));
    /* iWARP has no immediate data. */
    if (a.adapter->is_iwarp)
        OK(TABLE(a.ep)->ep_post_send_func(a.ep, 1, LOCAL(a.memory, 0, MESSAGE), COOKIE(2), 0));
    else
        OK(extension(TABLE(a.ep), a.ep, DAT_IB_RDMA_WRITE_IMMED_OP, 1, LOCAL(a.memory, 0, MESSAGE), COOKIE(2),
                     REMOTE(b.memory, 0, MESSAGE), 7, 0));
    OK(TABLE(b.received)->evd_wait_func(b.received, FOR_EVER, 1, &event, &(DAT_COUNT){0}));
    CHECK(holds(b.memory.bytes, MESSAGE, 1));
    EQUAL(TABLE(event.evd_handle), TABLE(b.ep));
    EQUAL(TABLE(event.event_data.dto_completion_event_data.ep_handle), TABLE(b.ep));
}

OURS(every_kind_of_handle_points_to_a_full_provider_table, "handles")
{
    struct adapter *adapter = open_adapter();
    struct side side = new_side(adapter);
    struct listener listener = listen_anywhere(adapter);
    DAT_PROVIDER *table = TABLE(adapter->ia);
    DAT_HANDLE ia, cno, rmr, srq, query;
    DAT_IA_ATTR attr;

    OK(dats_get_ia_handle(adapter->ia, &ia));
    OK(table->cno_create_func(ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(table->rmr_create_func(adapter->pz, &rmr));
    OK(table->srq_create_func(ia, adapter->pz, &(DAT_SRQ_ATTR){4, 1, 0}, &srq));
    OK(extension(table, need("TEST_IA"), DAT_IB_OPEN_QUERY_OP, &query, (DAT_IA_ATTR_MASK)DAT_IA_FIELD_ALL, &attr,
                 (DAT_PROVIDER_ATTR_MASK)0, NULL));
    OK(connect_locally(&side, listener.qualifier, 0, NULL));
    DAT_HANDLE handles[] = {ia, cno, rmr, srq, query, adapter->async, adapter->pz, side.ep, side.sent,
                            side.memory.lmr, listener.psp, next_request(adapter)};
    for (int i = 0; i < COUNT(handles); i++)
        EQUAL(TABLE(handles[i]), table);
    OK(extension(table, query, DAT_IB_CLOSE_QUERY_OP));
    EQUAL(strcmp(table->device_name, need("TEST_IA")), 0);
    for (size_t at = offsetof(DAT_PROVIDER, ia_open_func); at < sizeof *table; at += sizeof(void *))
        CHECK(!is_zero((unsigned char *)table + at, sizeof(void *)));

    DAT_BOOLEAN is_related = DAT_FALSE;
    OK(DAT_IA_HA_RELATED(ia, need("TEST_IA"), &is_related));
    EQUAL(is_related, DAT_TRUE);
    OK(table->ia_open_func(need("TEST_IA"), 8, &(DAT_EVD_HANDLE){NULL}, &ia));
    OK(TABLE(ia)->ia_close_func(ia, DAT_CLOSE_GRACEFUL_FLAG));
}

OURS(a_stale_handle_is_refused_while_65536_more_are_freed, "handles")
{
    struct adapter *adapter = open_adapter();
    DAT_RMR_HANDLE stale, rmr;

    OK(dat_rmr_create(adapter->pz, &stale));
    OK(dat_rmr_free(stale));
    for (int frees = 0; frees < 65536; frees++) {
        OK(dat_rmr_create(adapter->pz, &rmr));
        FAILS_WITH(TABLE(stale)->rmr_free_func(stale), DAT_INVALID_HANDLE);
        OK(dat_rmr_free(rmr));
    }
    /* The oldest freed handle is reused now, so handles take bounded memory. */
    OK(dat_rmr_create(adapter->pz, &rmr));
    EQUAL(rmr, stale);
    FAILS_WITH(dat_rmr_free((char *)rmr + 8), DAT_INVALID_HANDLE);
    OK(dat_rmr_free(rmr));
}
