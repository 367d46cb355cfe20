/* Remote memory regions. The owner binds, and its peer tries the key. */
#include "fixture.h"

enum { START = 4096, SIZE = 2 * MESSAGE, BIND = 77 };

static struct side owner, peer;
/* An LMR that the peer can access only through an RMR. */
static struct buffer hidden;
static DAT_RMR_HANDLE rmr;

static DAT_RETURN try_bind(struct side *side, int offset, int size, int privileges, int flags,
                           struct buffer *window)
{
    *window = hidden;
    return dat_rmr_bind(rmr, hidden.lmr, LOCAL(hidden, offset, size), privileges, DAT_VA_TYPE_VA,
                        side->ep, COOKIE(BIND), flags, &window->remote_key);
}

static void expect_bind(DAT_DTO_COMPLETION_STATUS status)
{
    DAT_RMR_BIND_COMPLETION_EVENT_DATA done =
        EXPECT(owner.sent, DAT_RMR_BIND_COMPLETION_EVENT).rmr_completion_event_data;

    CHECK(done.rmr_handle == rmr && done.user_cookie.as_64 == BIND);
    EQUAL(done.status, status);
}

/* Binds the RMR to a range of `hidden`, and returns that buffer with the RMR's rkey. */
static struct buffer bind_range(int offset, int size, int privileges)
{
    struct buffer window;

    OK(try_bind(&owner, offset, size, privileges, 0, &window));
    expect_bind(DAT_DTO_SUCCESS);
    return window;
}

static struct buffer set_up(DAT_RMR_SCOPE scope, int privileges)
{
    if (!owner.ep)
        connected_pair(&owner, &peer);
    struct adapter *adapter = owner.adapter;

    if (scope == DAT_RMR_SCOPE_EP && adapter->provider.rmr_scope_supported != DAT_RMR_SCOPE_ANY) {
        FAILS_WITH(dat_rmr_create_for_ep(adapter->pz, &rmr), DAT_MODEL_NOT_SUPPORTED);
        skip("the device has no windows for one endpoint");
    }
    hidden = new_buffer_in(adapter, adapter->pz, BUFFER,
                           DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_LOCAL_WRITE_FLAG);
    OK((scope == DAT_RMR_SCOPE_EP ? dat_rmr_create_for_ep : dat_rmr_create)(adapter->pz, &rmr));
    fill(peer.memory.bytes, SIZE, 1);
    return bind_range(START, SIZE, privileges);
}

static void expect_admitted(struct side *side, struct buffer window, int offset)
{
    fill(side->memory.bytes, SIZE, offset);
    OK(WRITE(*side, SIZE, REMOTE(window, offset, SIZE), 1, 0));
    EXPECT_DTO(side->sent, 1, SUCCESS);
    EXPECT_WRITTEN(*side, hidden.bytes + offset, SIZE, offset);
    memset(hidden.bytes + offset, 0, SIZE);
}

static void expect_refused(struct side *side, struct buffer window, int offset)
{
    fill(side->memory.bytes, 8, 1);
    OK(WRITE(*side, 8, REMOTE(window, offset, 8), 1, 0));
    EXPECT_REFUSED(*side, 1, ERR_REMOTE_ACCESS);
    CHECK(is_zero(hidden.bytes, BUFFER));
}

static DAT_RMR_PARAM query(void)
{
    DAT_RMR_PARAM param;

    OK(dat_rmr_query(rmr, DAT_RMR_FIELD_ALL, &param));
    return param;
}

#define IN_BOTH_SCOPES(name)                                                                       \
    static void name(DAT_RMR_SCOPE scope);                                                         \
    OURS(name##_for_a_pz, "rmrs") { name(DAT_RMR_SCOPE_PZ); }                                      \
    OURS(name##_for_an_ep, "rmrs") { name(DAT_RMR_SCOPE_EP); }                                     \
    static void name(DAT_RMR_SCOPE scope)

IN_BOTH_SCOPES(an_rmr_admits_its_range_and_nothing_after_it)
{
    struct buffer window = set_up(scope, DAT_MEM_PRIV_ALL_FLAG);
    DAT_RMR_PARAM param = query();

    CHECK(param.ia_handle == owner.adapter->ia && param.pz_handle == owner.adapter->pz);
    CHECK(param.rmr_scope == scope && param.rmr_context == window.remote_key);
    EQUAL(memcmp(&param.lmr_triplet, LOCAL(hidden, START, SIZE), sizeof param.lmr_triplet), 0);
    EQUAL(param.mem_priv, DAT_MEM_PRIV_ALL_FLAG);
    expect_admitted(&peer, window, START);
    expect_refused(&peer, window, START + SIZE - 7);
}

IN_BOTH_SCOPES(an_rmr_admits_nothing_before_its_range)
{
    expect_refused(&peer, set_up(scope, DAT_MEM_PRIV_ALL_FLAG), START - 1);
}

IN_BOTH_SCOPES(an_rmr_admits_only_what_it_allows)
{
    struct buffer window = set_up(scope, DAT_MEM_PRIV_REMOTE_READ_FLAG);

    OK(READ(peer, SIZE, REMOTE(window, START, SIZE), 1));
    EXPECT_DTO(peer.sent, 1, SUCCESS);
    CHECK(is_zero(peer.memory.bytes, SIZE));
    expect_refused(&peer, window, START);
}

IN_BOTH_SCOPES(an_unbound_rmr_admits_nothing)
{
    struct buffer window = set_up(scope, DAT_MEM_PRIV_ALL_FLAG);

    expect_admitted(&peer, window, START);
    FAILS(dat_lmr_free(hidden.lmr), DAT_INVALID_STATE, DAT_INVALID_STATE_LMR_IN_USE);
    bind_range(0, 0, 0);
    EQUAL(query().lmr_triplet.segment_length, 0);
    expect_refused(&peer, window, START);
    OK(dat_lmr_free(hidden.lmr));
}

IN_BOTH_SCOPES(a_freed_rmr_admits_nothing)
{
    struct buffer window = set_up(scope, DAT_MEM_PRIV_ALL_FLAG);

    OK(dat_rmr_free(rmr));
    FAILS(dat_rmr_free(rmr), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_RMR);
    expect_refused(&peer, window, START);
}

IN_BOTH_SCOPES(binds_replace_each_other_in_order_with_sends)
{
    struct buffer first = set_up(scope, DAT_MEM_PRIV_ALL_FLAG), last;

    OK(RECEIVE(peer, SIZE, 8, 1));
    /* More binds than the send queue holds. */
    for (int i = 0; i < 200; i++)
        OK(try_bind(&owner, 4 * START, SIZE, DAT_MEM_PRIV_ALL_FLAG, DAT_COMPLETION_SUPPRESS_FLAG, &last));
    OK(SEND(owner, 0, 8, 2, 0));
    EXPECT_DTO(peer.received, 1, SUCCESS);
    expect_admitted(&peer, last, 4 * START);
    EXPECT_DTO(owner.sent, 2, SUCCESS);
    expect_refused(&peer, first, START);
}

IN_BOTH_SCOPES(the_scope_decides_whether_another_connection_is_admitted)
{
    struct buffer window = set_up(scope, DAT_MEM_PRIV_ALL_FLAG);
    struct side other = new_side(owner.adapter), stranger = new_side(owner.adapter);

    join(&other, &stranger);
    (scope == DAT_RMR_SCOPE_PZ ? expect_admitted : expect_refused)(&stranger, window, START);
    expect_admitted(&peer, window, START);
    OK(dat_ep_free(owner.ep));
    EQUAL(query().lmr_triplet.segment_length, scope == DAT_RMR_SCOPE_PZ ? SIZE : 0);
}

IN_BOTH_SCOPES(a_read_fills_an_rmr)
{
    struct buffer window = set_up(scope, DAT_MEM_PRIV_REMOTE_WRITE_FLAG), wrong = window;
    DAT_RMR_TRIPLET *source = REMOTE(peer.memory, 0, SIZE);

    wrong.remote_key ^= 1 << 30;
#define READ_TO(target) dat_ep_post_rdma_read_to_rmr(owner.ep, target, COOKIE(1), source, 0)
    FAILS(READ_TO(NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(READ_TO(REMOTE(window, START + 1, SIZE)), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS_WITH(READ_TO(REMOTE(wrong, START, SIZE)), DAT_PROTECTION_VIOLATION);
    OK(READ_TO(REMOTE(window, START, SIZE)));
    EQUAL(EXPECT_DTO(owner.sent, 1, SUCCESS).transfered_length, SIZE);
    CHECK(holds(hidden.bytes + START, SIZE, 1));
    window = bind_range(START, SIZE, DAT_MEM_PRIV_REMOTE_READ_FLAG);
    FAILS_WITH(READ_TO(REMOTE(window, START, SIZE)), DAT_PRIVILEGES_VIOLATION);
}

static DAT_RETURN send_invalidating(bool invalidates, struct buffer window)
{
    OK(RECEIVE(owner, 0, SIZE, 2));
    return dat_ep_post_send_with_invalidate(peer.ep, 1, LOCAL(peer.memory, 0, SIZE), COOKIE(3), 0,
                                            invalidates, window.remote_key);
}

OURS(a_send_invalidates_an_rmr, "rmrs")
{
    struct buffer window = set_up(DAT_RMR_SCOPE_EP, DAT_MEM_PRIV_ALL_FLAG);

    OK(send_invalidating(false, window));
    EQUAL(EXPECT_DTO(owner.received, 2, SUCCESS).operation, DAT_DTO_RECEIVE);
    EXPECT_DTO(peer.sent, 3, SUCCESS);
    OK(WRITE(peer, SIZE, REMOTE(window, START, SIZE), 1, DAT_COMPLETION_SUPPRESS_FLAG));
    OK(send_invalidating(true, window));
    DAT_DTO_COMPLETION_EVENT_DATA done = EXPECT_DTO(owner.received, 2, SUCCESS);
    CHECK(done.operation == DAT_DTO_RECEIVE_WITH_INVALIDATE && done.rmr_context == window.remote_key);
    CHECK(done.transfered_length == SIZE && holds(owner.memory.bytes, SIZE, 1));
    CHECK(holds(hidden.bytes + START, SIZE, 1));
    EXPECT_DTO(peer.sent, 3, SUCCESS);
    EQUAL(query().lmr_triplet.segment_length, 0);
    OK(dat_lmr_free(hidden.lmr));
    memset(hidden.bytes, 0, BUFFER);
    expect_refused(&peer, window, START);
}

OURS(a_send_cannot_invalidate_an_rmr_of_the_whole_pz, "rmrs")
{
    struct buffer window = set_up(DAT_RMR_SCOPE_PZ, DAT_MEM_PRIV_ALL_FLAG);

    OK(send_invalidating(true, window));
    CHECK(next_event(owner.received).event_data.dto_completion_event_data.status != DAT_DTO_SUCCESS);
    UNTIL(state_of(owner.ep) == DAT_EP_STATE_DISCONNECTED);
    EQUAL(query().rmr_context, window.remote_key);
}

OURS(an_rmr_works_on_a_connection_that_got_one_path_only, "rmrs")
{
    setenv("DATRAIL_MULTIPATH", "always", 1);
    owner = new_side(open_adapter());
    setenv("DATRAIL_MULTIPATH", "off", 1);
    peer = new_side(open_adapter());
    join(&owner, &peer);
    a_send_invalidates_an_rmr();
}

OURS(a_bind_that_is_refused_changes_nothing, "rmrs")
{
    struct buffer window = set_up(DAT_RMR_SCOPE_PZ, DAT_MEM_PRIV_ALL_FLAG), unused, usual = hidden;
    struct adapter *adapter = owner.adapter;
    struct side idle = new_side(adapter), foreign = new_side(open_adapter());
    int all = DAT_MEM_PRIV_ALL_FLAG;
    DAT_PZ_HANDLE pz;

    FAILS(try_bind(&owner, BUFFER - 1, 2, all, 0, &unused), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    FAILS_WITH(try_bind(&idle, 0, 8, all, 0, &unused), DAT_INVALID_STATE);
    FAILS_WITH(try_bind(&foreign, 0, 8, all, 0, &unused), DAT_PROTECTION_VIOLATION);
    FAILS_WITH(dat_rmr_bind(rmr, hidden.lmr, LOCAL(hidden, 0, 8), all, DAT_VA_TYPE_ZB, owner.ep,
                            COOKIE(0), 0, NULL),
               DAT_MODEL_NOT_SUPPORTED);
    hidden = new_buffer_in(adapter, adapter->pz, 8, DAT_MEM_PRIV_LOCAL_READ_FLAG);
    FAILS_WITH(try_bind(&owner, 0, 8, all, 0, &unused), DAT_PRIVILEGES_VIOLATION);
    OK(dat_pz_create(adapter->ia, &pz));
    hidden = new_buffer_in(adapter, pz, 8, all);
    FAILS_WITH(try_bind(&owner, 0, 8, all, 0, &unused), DAT_PROTECTION_VIOLATION);
    OK(dat_lmr_free(hidden.lmr));
    FAILS(try_bind(&owner, 0, 8, all, 0, &unused), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_LMR);
    hidden = usual;
    EXPECT_EMPTY(owner.sent);
    expect_admitted(&peer, window, START);

    OK(dat_rmr_create(pz, &rmr));
    FAILS(dat_pz_free(pz), DAT_INVALID_STATE, DAT_INVALID_STATE_PZ_IN_USE);
    FAILS(dat_rmr_create(rmr, &rmr), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_PZ);
}

OURS(binds_that_wait_behind_a_send_are_flushed, "rmrs")
{
    struct buffer window = set_up(DAT_RMR_SCOPE_EP, DAT_MEM_PRIV_ALL_FLAG);

    OK(SEND(owner, 0, 8, 1, 0));
    OK(try_bind(&owner, 0, 8, DAT_MEM_PRIV_ALL_FLAG, 0, &window));
    OK(dat_ep_disconnect(owner.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_DTO(owner.sent, 1, ERR_FLUSHED);
    expect_bind(DAT_DTO_ERR_FLUSHED);
    OK(dat_lmr_free(hidden.lmr));
}

OURS(a_bind_on_a_disconnected_endpoint_is_flushed_and_unbinds, "rmrs")
{
    struct buffer window = set_up(DAT_RMR_SCOPE_PZ, DAT_MEM_PRIV_ALL_FLAG), unused;
    struct side other = new_side(owner.adapter), stranger = new_side(owner.adapter);

    join(&other, &stranger);
    OK(dat_ep_disconnect(owner.ep, DAT_CLOSE_ABRUPT_FLAG));
    OK(try_bind(&owner, START, SIZE, DAT_MEM_PRIV_ALL_FLAG, 0, &unused));
    expect_bind(DAT_DTO_ERR_FLUSHED);
    expect_refused(&stranger, window, START);
}

OURS(a_suppressed_bind_does_not_keep_its_lmr_after_an_invalidation, "rmrs")
{
    struct buffer window = set_up(DAT_RMR_SCOPE_EP, DAT_MEM_PRIV_ALL_FLAG);

    OK(RECEIVE(peer, SIZE, 8, 1));
    OK(try_bind(&owner, START, SIZE, DAT_MEM_PRIV_ALL_FLAG, DAT_COMPLETION_SUPPRESS_FLAG, &window));
    OK(SEND(owner, 0, 8, 0, DAT_COMPLETION_SUPPRESS_FLAG));
    EXPECT_DTO(peer.received, 1, SUCCESS);
    /* The send with invalidate must not revoke the rkey before this read has completed. */
    OK(dat_ep_post_rdma_read(peer.ep, 1, LOCAL(peer.memory, SIZE, SIZE), COOKIE(1),
                             REMOTE(window, START, SIZE), 0));
    OK(send_invalidating(true, window));
    EXPECT_DTO(peer.sent, 1, SUCCESS);
    EXPECT_DTO(owner.received, 2, SUCCESS);
    OK(dat_lmr_free(hidden.lmr));
}
