/* Every function, with each of its arguments wrong in turn. It must fail, and change nothing. */
#include "hooks.h"

#include <dat2/dat_registry.h>
#include <dat2/datrail.h>
#include <limits.h>

#pragma weak dat_registry_providers_related
#pragma weak datrail_dat1_ia_openv
#pragma weak datrail_query_paths
#pragma weak datrail_query_traffic

/* Its header would change the types of DAT 2.0. */
extern typeof(dat_ia_openv) datrail_dat1_ia_openv;

/* Every argument is an integer or a pointer. A structure that is passed by value is two of them. */
typedef DAT_RETURN (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t,
                               uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

struct argument {
    enum { END, ANY, HANDLE, OPTIONAL_HANDLE, POINTER, NUMBER, FLAGS } kind;
    uintptr_t value;
};

#define V(value) {ANY, (uintptr_t)(value)}
#define H(value) {HANDLE, (uintptr_t)(value)}
#define O(value) {OPTIONAL_HANDLE, (uintptr_t)(value)}
#define P(value) {POINTER, (uintptr_t)(value)}
#define N(value) {NUMBER, value}
#define F(value) {FLAGS, value}

static DAT_HANDLE stale[3], live[3];
static union {
    unsigned char bytes[4096];
    long aligned;
} out;
static int calls;

static DAT_HANDLE another_kind(DAT_HANDLE handle)
{
    DAT_HANDLE_TYPE own, other;

    OK(dat_get_handle_type(handle, &own));
    OK(dat_get_handle_type(live[0], &other));
    return live[own == other];
}

static void expect_refusal(const char *name, function call, const struct argument *arguments, int wrong,
                           uintptr_t value)
{
    uintptr_t a[13] = {0};
    bool is_handle = arguments[wrong].kind == HANDLE || arguments[wrong].kind == OPTIONAL_HANDLE;

    for (int i = 0; arguments[i].kind != END; i++)
        a[i] = i == wrong ? value : arguments[i].value;
    DAT_RETURN type = DAT_GET_TYPE(call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12]));
    bool is_right = is_handle ? type == DAT_INVALID_HANDLE
                              : type == DAT_INVALID_PARAMETER || type == DAT_MODEL_NOT_SUPPORTED ||
                                    (type == DAT_INSUFFICIENT_RESOURCES && value == INT_MAX);
    if (!is_right || !is_zero(out.bytes, sizeof out))
        printf("  %s, argument %d as %#lx: %#x\n", name, wrong + 1, value, type);
    CHECK(is_right && is_zero(out.bytes, sizeof out));
    calls++;
}

static void try_each(const char *name, function call, bool takes_any_kind, const struct argument *arguments)
{
#define REFUSED(value) expect_refusal(name, call, arguments, i, (uintptr_t)(value))
    for (int i = 0; arguments[i].kind != END; i++) {
        int kind = arguments[i].kind;

        if (kind == HANDLE || kind == POINTER)
            REFUSED(NULL);
        if (kind == HANDLE || kind == OPTIONAL_HANDLE) {
            for (int n = 0; n < COUNT(stale); n++)
                REFUSED(stale[n]);
            REFUSED(&out), REFUSED(3), REFUSED(-1), REFUSED(arguments[i].value ^ 1ul << 40);
            if (!takes_any_kind)
                REFUSED(another_kind((DAT_HANDLE)arguments[i].value));
        }
        if (kind == NUMBER)
            REFUSED(-7), REFUSED(INT_MIN), REFUSED(INT_MAX);
        if (kind == FLAGS)
            REFUSED(arguments[i].value | 1 << 20);
    }
}

#define TRY_WITH(any, name, ...)                                                                   \
    try_each(#name, (function)(void (*)(void))name, any, (struct argument[]){__VA_ARGS__, {END, 0}})
#define TRY(name, ...) TRY_WITH(false, name, __VA_ARGS__)
#define QUERY_AND_FREE(kind, handle)                                                               \
    TRY(dat_##kind##_query, H(handle), V(1), P(&out));                                             \
    TRY(dat_##kind##_free, H(handle))

OURS(every_wrong_argument_is_refused_and_changes_nothing, "arguments")
{
    struct side a, b;
    DAT_HANDLE cno, srq, rmr, rsp, csp;
    DAT_UINT64 before[DCNT_IA_ALL_COUNTERS], after[DCNT_IA_ALL_COUNTERS];
    DAT_COMM comm = {AF_INET, SOCK_STREAM, 0};
    DAT_SRQ_ATTR sizes = {4, 1, 0};
    DAT_EVENT software = {.event_number = DAT_SOFTWARE_EVENT};
    DAT_CSP_PARAM common;

    connected_pair(&a, &b);
    struct adapter *adapter = a.adapter;
    struct side idle = new_side(adapter), asker = new_side(adapter), reserved = new_side(adapter);
    struct listener listener = listen_anywhere(adapter), spare = listen_anywhere(adapter);
    DAT_HANDLE ia = adapter->ia, pz = adapter->pz, evd = a.sent, requests = adapter->requests, lmr = a.memory.lmr;
    DAT_IA_ADDRESS_PTR address = adapter->attr.ia_address_ptr;
    DAT_LMR_TRIPLET *local = LOCAL(a.memory, 0, 8);
    DAT_RMR_TRIPLET *remote = REMOTE(b.memory, 0, 8), *sink = REMOTE(a.memory, 0, 8);
    char *name = need("TEST_IA");

    OK(dat_cno_create(ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_srq_create(ia, pz, &sizes, &srq));
    OK(dat_rmr_create(pz, &rmr));
    OK(dat_psp_free(spare.psp));
    OK(dat_rsp_create(ia, spare.qualifier, reserved.ep, requests, &rsp));
    OK(dat_csp_create(ia, &comm, address, requests, &csp));
    OK(dat_csp_query(csp, DAT_CSP_FIELD_ALL, &common));
    OK(connect_locally(&asker, listener.qualifier, 0, NULL));
    DAT_CR_HANDLE cr = next_request(adapter);
    struct side gone = new_side(adapter);
    OK(dat_ep_free(stale[0] = gone.ep));
    OK(dat_evd_free(stale[1] = gone.sent));
    OK(dat_lmr_free(stale[2] = gone.memory.lmr));
    /* The new objects reuse the table slots that the freed ones have left. */
    new_side(adapter);
    live[0] = ia, live[1] = pz;
    OK(dat_ib_query_counters(ia, DCNT_IA_ALL_COUNTERS, before, 0));

    TRY(dat_ia_openv, P(name), N(8), P(&out), V(&out), V(2), V(0), V(0));
    TRY(datrail_dat1_ia_openv, P(name), N(8), P(&out), V(&out), V(2), V(0), V(0));
    TRY(dat_ia_query, H(ia), V(NULL), V(1), P(&out), V(1), P(&out));
    TRY(dat_ia_close, H(ia), F(0));
    TRY(dats_get_ia_handle, H(ia), P(&out));
    TRY(dat_registry_list_providers, V(1), P(&out), P(&out));
    TRY(dat_registry_add_provider, P(&out), P(&out));
    TRY(dat_registry_remove_provider, P(&out), P(&out));
    TRY(dat_registry_providers_related, P(name), P(name), P(&out));
    /* dat_strerror accepts any code, and either of its outputs may be null. */
    OK(dat_strerror(-7, NULL, NULL));
    TRY_WITH(true, dat_get_handle_type, H(pz), P(&out));
    TRY_WITH(true, dat_get_consumer_context, H(pz), P(&out));
    TRY_WITH(true, dat_set_consumer_context, H(pz), V(1));
    TRY_WITH(true, datrail_query_traffic, H(a.ep), P(&out));
    TRY(datrail_query_paths, H(a.ep), V(1), P(&out), P(&out));
    FAILS_WITH(datrail_query_paths(a.ep, -7, (void *)&out, (void *)&out), DAT_INVALID_PARAMETER);
    FAILS_WITH(dat_registry_list_providers(-7, &(DAT_COUNT){0}, NULL), DAT_INVALID_PARAMETER);

    TRY(dat_pz_create, H(ia), P(&out));
    QUERY_AND_FREE(pz, pz);
    TRY(dat_lmr_create, H(ia), F(0), V(a.memory.bytes), V(0), V(8), H(pz), V(0), V(0), P(&out), V(&out));
    TRY(dat_lmr_sync_rdma_read, H(ia), V(local), V(1));
    TRY(dat_lmr_sync_rdma_write, H(ia), V(local), V(1));
    QUERY_AND_FREE(lmr, lmr);
    TRY(dat_rmr_create, H(pz), P(&out));
    TRY(dat_rmr_create_for_ep, H(pz), P(&out));
    TRY(dat_rmr_bind, H(rmr), O(lmr), P(local), V(2), V(0), H(a.ep), V(0), V(0), V(&out));
    QUERY_AND_FREE(rmr, rmr);

    TRY(dat_cno_create, H(ia), V(0), V(0), P(&out));
    TRY(dat_cno_fd_create, H(ia), P(&out), P(&out));
    TRY(dat_cno_modify_agent, H(cno), V(0), V(0));
    TRY(dat_cno_wait, H(cno), V(0), P(&out));
    TRY(dat_cno_trigger, H(cno), P(&out));
    QUERY_AND_FREE(cno, cno);
    TRY(dat_evd_create, H(ia), N(8), O(cno), V(DAT_EVD_DTO_FLAG), P(&out));
    TRY(dat_evd_dequeue, H(evd), P(&out));
    TRY(dat_evd_wait, H(evd), V(0), N(1), P(&out), P(&out));
    TRY(dat_evd_post_se, H(evd), P(&software));
    TRY(dat_evd_resize, H(evd), N(8));
    TRY(dat_evd_modify_cno, H(evd), O(cno));
    TRY(dat_evd_enable, H(evd));
    TRY(dat_evd_disable, H(evd));
    TRY(dat_evd_set_unwaitable, H(evd));
    TRY(dat_evd_clear_unwaitable, H(evd));
    QUERY_AND_FREE(evd, evd);

    TRY(dat_ep_create, H(ia), O(pz), O(evd), O(evd), O(a.connection), V(NULL), P(&out));
    TRY(dat_ep_create_with_srq, H(ia), O(pz), H(evd), O(evd), O(a.connection), H(srq), V(NULL), P(&out));
    TRY(dat_ep_modify, H(idle.ep), V(0), P(&out));
    TRY(dat_ep_get_status, H(a.ep), V(&out), V(&out), V(&out));
    TRY(dat_ep_recv_query, H(a.ep), V(&out), V(&out));
    TRY(dat_ep_set_watermark, H(a.ep), V(-1), V(-1));
    TRY(dat_ep_connect, H(idle.ep), P(address), V(listener.qualifier), V(-1), N(1), P(name), F(0), F(0));
    TRY(dat_ep_dup_connect, H(idle.ep), H(a.ep), V(-1), N(1), P(name), F(0));
    TRY(dat_ep_common_connect, H(idle.ep), P(common.address_ptr), V(-1), N(1), P(name));
    TRY(dat_ep_disconnect, H(a.ep), V(0));
    TRY(dat_ep_reset, H(idle.ep));
    QUERY_AND_FREE(ep, a.ep);
    TRY(dat_ep_post_recv, H(a.ep), N(1), P(local), V(0), V(0));
    TRY(dat_ep_post_send, H(a.ep), N(1), P(local), V(0), V(0));
    TRY(dat_ep_post_send_with_invalidate, H(a.ep), N(1), P(local), V(0), V(0), V(0), V(0));
    TRY(dat_ep_post_rdma_read, H(a.ep), N(1), P(local), V(0), P(remote), V(0));
    TRY(dat_ep_post_rdma_write, H(a.ep), N(1), P(local), V(0), P(remote), V(0));
    TRY(dat_ep_post_rdma_read_to_rmr, H(a.ep), P(sink), V(0), P(remote), V(0));
    TRY(dat_extension_op, H(a.ep), V(DAT_IB_RDMA_WRITE_IMMED_OP), N(1), P(local), V(0), P(remote), V(0), V(0));
    TRY(dat_extension_op, H(a.ep), V(DAT_IB_FETCH_AND_ADD_OP), V(1), P(local), V(0), P(remote), V(0));
    TRY(dat_extension_op, H(a.ep), V(DAT_IB_CMP_AND_SWAP_OP), V(1), V(2), P(local), V(0), P(remote), V(0));
    TRY(dat_extension_op, H(a.ep), V(DAT_IB_UD_SEND_OP), N(1), P(local), P(&out), V(0), V(0));
    TRY(dat_extension_op, H(a.ep), V(DAT_IB_UD_CM_FREE_OP), V(0));
    TRY(dat_extension_op, H(a.ep), V(DAT_IB_UD_AH_FREE_OP), V(0));
    TRY_WITH(true, dat_extension_op, H(ia), V(DAT_IB_QUERY_COUNTERS_OP), N(0), P(&out), V(0));
    TRY(dat_extension_op, V(NULL), V(DAT_IB_OPEN_QUERY_OP), P(name), P(&out), V(1), P(&out), V(0), V(NULL));

    TRY(dat_srq_create, H(ia), H(pz), P(&sizes), P(&out));
    TRY(dat_srq_post_recv, H(srq), N(1), P(local), V(0));
    TRY(dat_srq_resize, H(srq), N(8));
    TRY(dat_srq_set_lw, H(srq), N(1));
    QUERY_AND_FREE(srq, srq);
    TRY(dat_psp_create, H(ia), V(spare.qualifier), H(requests), F(0), P(&out));
    TRY(dat_psp_create_any, H(ia), P(&out), H(requests), F(0), P(&out));
    QUERY_AND_FREE(psp, listener.psp);
    TRY(dat_rsp_create, H(ia), V(spare.qualifier), H(idle.ep), H(requests), P(&out));
    QUERY_AND_FREE(rsp, rsp);
    TRY(dat_csp_create, H(ia), P(&comm), P(address), H(requests), P(&out));
    QUERY_AND_FREE(csp, csp);
    TRY(dat_cr_query, H(cr), V(1), P(&out));
    TRY(dat_cr_accept, H(cr), H(idle.ep), N(1), P(name));
    TRY(dat_cr_reject, H(cr), N(1), P(name));
    TRY(dat_cr_handoff, H(cr), V(listener.qualifier));

    CHECK(calls > 1000);
    OK(dat_ib_query_counters(ia, DCNT_IA_ALL_COUNTERS, after, 0));
    if (cache_is_on) {
        before[DCNT_IA_LMR_CREATE] = after[DCNT_IA_LMR_CREATE];
        before[DCNT_IA_LMR_FREE] = after[DCNT_IA_LMR_FREE];
    }
    EQUAL(memcmp(before, after, sizeof before), 0);
    EXPECT_EMPTY(a.sent);
    OK(dat_cr_accept(cr, idle.ep, 0, NULL));
    EXPECT_CONNECTION(asker, ESTABLISHED);
    OK(RECEIVE(a, 0, 8, 1));
    OK(SEND(b, 0, 8, 1, 0));
    EXPECT_DTO(a.received, 1, SUCCESS);
}

TEST(unknown_flags_are_ignored_where_stock_ignores_them)
{
    const int UNKNOWN = 1 << 20;
    struct adapter *adapter = open_adapter();
    struct side a = new_side(adapter), b = new_bare_side(adapter);
    DAT_REGION_DESCRIPTION region = {.for_va = b.memory.bytes};

    OK(dat_lmr_create(adapter->ia, DAT_MEM_TYPE_VIRTUAL, region, BUFFER, adapter->pz, -1, UNKNOWN,
                      &b.memory.lmr, &b.memory.local_key, NULL, NULL, NULL));
    b.received = new_evd(adapter, 4, DAT_EVD_DTO_FLAG | UNKNOWN);
    OK(dat_ep_create(adapter->ia, adapter->pz, b.received, b.sent, b.connection, NULL, &b.ep));
    join(&a, &b);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(SEND(a, 0, MESSAGE, 1, UNKNOWN));
    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_DTO(b.received, 1, SUCCESS);
    OK(dat_ep_disconnect(a.ep, UNKNOWN));
    EXPECT_CONNECTION(a, DISCONNECTED);
}

TEST(an_endpoint_takes_the_unset_attributes_that_stock_takes)
{
    DAT_EP_ATTR attr = attributes(4);

    attr.service_type = 7;
    attr.max_rdma_read_in = attr.max_rdma_read_out = -1;
    new_side_with(open_adapter(), &attr);
}

TEST(ep_modify_ignores_unknown_fields)
{
    struct side side = new_side(open_adapter());

    OK(dat_ep_modify(side.ep, 1ull << 40, &(DAT_EP_PARAM){0}));
    /* Stock cannot free an EP that it has modified. */
    if (on_stock)
        _exit(0);
}

TEST(the_family_of_an_ipv4_address_may_be_unset)
{
    if (on_stock && is_on_sockets())
        skip("stock's socket provider reads the family");
    struct side side = new_side(open_adapter());
    struct sockaddr_in address = *(struct sockaddr_in *)side.adapter->attr.ia_address_ptr;

    address.sin_family = htons(AF_INET);
    OK(dat_ep_connect(side.ep, (DAT_IA_ADDRESS_PTR)&address, listen_anywhere(side.adapter).qualifier,
                      FOR_EVER, 0, NULL, 0, 0));
    OK(dat_cr_reject(next_request(side.adapter), 0, NULL));
    EXPECT_CONNECTION(side, PEER_REJECTED);
}
