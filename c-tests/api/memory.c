/* Protection zones and memory regions. */
#include "fixture.h"

#include <sys/mman.h>

static char bytes[4096];

static DAT_RETURN try_lmr(struct adapter *adapter, DAT_MEM_TYPE type, void *address, size_t size,
                          DAT_PZ_HANDLE pz)
{
    return dat_lmr_create(adapter->ia, type, (DAT_REGION_DESCRIPTION){.for_va = address}, size, pz,
                          DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &(DAT_LMR_HANDLE){0}, NULL, NULL,
                          NULL, NULL);
}

TEST(a_pz_outlives_its_members)
{
    struct adapter *adapter = open_adapter();
    struct side side = new_side(adapter);
    DAT_PZ_PARAM param;

    OK(dat_pz_query(adapter->pz, DAT_PZ_FIELD_ALL, &param));
    EQUAL(param.ia_handle, adapter->ia);
    FAILS(dat_pz_create(adapter->ia, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    OK(dat_lmr_free(side.memory.lmr));
    FAILS(dat_pz_free(adapter->pz), DAT_INVALID_STATE, DAT_INVALID_STATE_PZ_IN_USE);
    OK(dat_ep_free(side.ep));
    struct buffer buffer = new_buffer(adapter, 64);
    FAILS(dat_pz_free(adapter->pz), DAT_INVALID_STATE, DAT_INVALID_STATE_PZ_IN_USE);
    OK(dat_lmr_free(buffer.lmr));
    OK(dat_pz_free(adapter->pz));
}

TEST(an_lmr_reports_what_was_registered)
{
    struct adapter *adapter = open_adapter();
    DAT_LMR_CONTEXT local;
    DAT_RMR_CONTEXT remote;
    DAT_LMR_HANDLE lmr;
    DAT_LMR_PARAM param;
    DAT_VADDR address;
    DAT_VLEN size;

    OK(dat_lmr_create(adapter->ia, DAT_MEM_TYPE_VIRTUAL,
                      (DAT_REGION_DESCRIPTION){.for_va = bytes + 3}, 100, adapter->pz,
                      DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &lmr, &local, &remote, &size,
                      &address));
    CHECK(size == 100 && address == (uintptr_t)bytes + 3);
    OK(dat_lmr_query(lmr, DAT_LMR_FIELD_ALL, &param));
    CHECK(param.lmr_context == local && param.rmr_context == remote && param.length == 100);
    CHECK(param.ia_handle == adapter->ia && param.pz_handle == adapter->pz);
    CHECK(param.region_desc.for_va == bytes + 3 && param.mem_priv == DAT_MEM_PRIV_ALL_FLAG);
    OK(dat_lmr_sync_rdma_read(adapter->ia, &(DAT_LMR_TRIPLET){address, 100, local}, 1));
    OK(dat_lmr_sync_rdma_write(adapter->ia, &(DAT_LMR_TRIPLET){address, 100, local}, 1));
    OK(dat_lmr_free(lmr));
}

TEST(lmr_create_refuses_what_it_cannot_register)
{
    if (getenv("UNDER_QEMU"))
        skip("qemu-user ignores MADV_POPULATE_*, and reports success");
    struct adapter *adapter = open_adapter();

    FAILS(try_lmr(adapter, DAT_MEM_TYPE_VIRTUAL, bytes, 64, NULL), DAT_INVALID_HANDLE,
          DAT_INVALID_HANDLE_PZ);
    EQUAL(try_lmr(adapter, DAT_MEM_TYPE_VIRTUAL, (void *)4096, 64, adapter->pz),
          DAT_INSUFFICIENT_RESOURCES);
    OK(try_lmr(adapter, DAT_MEM_TYPE_VIRTUAL, bytes, 64, adapter->pz));
}

TEST(an_empty_region_is_registered_if_it_starts_inside_a_page)
{
    struct adapter *adapter = open_adapter();

    if (is_soft_iwarp(adapter))
        skip("Soft-iWARP registers no empty region");
    OK(try_lmr(adapter, DAT_MEM_TYPE_VIRTUAL, (void *)((uintptr_t)bytes | 1), 0, adapter->pz));
    /* With pages of 64 KiB, this address is a multiple of smaller page sizes. */
    OK(try_lmr(adapter, DAT_MEM_TYPE_VIRTUAL,
               new_buffer(adapter, getpagesize()).bytes + getpagesize() / 2, 0, adapter->pz));
}

OURS(an_empty_region_that_covers_no_page_is_a_length_error, "arguments")
{
    struct adapter *adapter = open_adapter();

    FAILS_WITH(try_lmr(adapter, DAT_MEM_TYPE_VIRTUAL, NULL, 0, adapter->pz), DAT_LENGTH_ERROR);
}

/* In the tests that follow, one side attempts a remote access that the other must refuse. */
static struct side a, b;

static void expect_refusal(const struct buffer *target)
{
    EXPECT_REFUSED(a, 1, ERR_REMOTE_ACCESS);
    CHECK(is_zero(target->bytes, MESSAGE));
    UNTIL(state_of(a.ep) == DAT_EP_STATE_DISCONNECTED);
}

static struct buffer target_with(int privileges)
{
    connected_pair(&a, &b);
    fill(a.memory.bytes, MESSAGE, 1);
    return new_buffer_in(b.adapter, b.adapter->pz, MESSAGE, privileges);
}

TEST(a_wrong_key_is_refused)
{
    struct buffer target = target_with(ALL_ACCESS);

    target.remote_key ^= 1;
    OK(WRITE(a, MESSAGE, REMOTE(target, 0, MESSAGE), 1, 0));
    expect_refusal(&target);
}

TEST(a_write_past_the_end_is_refused)
{
    struct buffer target = target_with(ALL_ACCESS);

    OK(WRITE(a, MESSAGE, REMOTE(target, 1, MESSAGE), 1, 0));
    expect_refusal(&target);
}

TEST(a_write_needs_its_privilege)
{
    struct buffer target = target_with(ALL_ACCESS & ~DAT_MEM_PRIV_REMOTE_WRITE_FLAG);

    OK(WRITE(a, MESSAGE, REMOTE(target, 0, MESSAGE), 1, 0));
    expect_refusal(&target);
}

TEST(a_read_needs_its_privilege)
{
    struct buffer target = target_with(ALL_ACCESS & ~DAT_MEM_PRIV_REMOTE_READ_FLAG);

    OK(READ(a, MESSAGE, REMOTE(target, 0, MESSAGE), 1));
    expect_refusal(&target);
    CHECK(holds(a.memory.bytes, MESSAGE, 1));
}

TEST(an_atomic_needs_its_privilege)
{
    struct buffer target = target_with(DAT_MEM_PRIV_ALL_FLAG);

    need_extensions(a.adapter);
    OK(dat_ib_post_fetch_and_add(a.ep, 1, LOCAL(a.memory, 0, 8), COOKIE(1), REMOTE(target, 0, 8),
                                 0));
    expect_refusal(&target);
}

TEST(another_zones_memory_is_refused)
{
    DAT_PZ_HANDLE other;

    target_with(ALL_ACCESS);
    OK(dat_pz_create(b.adapter->ia, &other));
    struct buffer target = new_buffer_in(b.adapter, other, MESSAGE, ALL_ACCESS);
    OK(WRITE(a, MESSAGE, REMOTE(target, 0, MESSAGE), 1, 0));
    expect_refusal(&target);
}

TEST(a_freed_region_is_refused)
{
    struct buffer target = target_with(ALL_ACCESS);

    OK(dat_lmr_free(target.lmr));
    OK(WRITE(a, MESSAGE, REMOTE(target, 0, MESSAGE), 1, DAT_COMPLETION_SUPPRESS_FLAG));
    expect_refusal(&target);
}

TEST(a_wrong_local_key_fails_the_request)
{
    struct buffer target = target_with(ALL_ACCESS);

    a.memory.local_key ^= 1;
    OK(WRITE(a, MESSAGE, REMOTE(target, 0, MESSAGE), 1, 0));
    /* Multipath checks the lkey of a flushed request itself, to know whether a replay could help. */
    if (getenv("DATRAIL_MULTIPATH") && !a.adapter->is_iwarp)
        EXPECT_DTO(a.sent, 1, ERR_LOCAL_PROTECTION);
    else if (is_soft_iwarp(a.adapter))
        EXPECT_DTO(a.sent, 1, ERR_LOCAL_EP);
    else
        EXPECT_FAULT(a, a.sent, ERR_LOCAL_PROTECTION, ERR_FLUSHED);
    if (!on_stock)
        EXPECT_CONNECTION(a, BROKEN);
    CHECK(is_zero(target.bytes, MESSAGE));
}

TEST(a_receive_into_a_freed_region_fails)
{
    target_with(ALL_ACCESS);
    OK(RECEIVE(b, 0, MESSAGE, 2));
    OK(dat_lmr_free(b.memory.lmr));
    OK(SEND(a, 0, MESSAGE, 1, 0));
    /* The sender's failure is taken first. Taking the receiver's moves its QP to the error state,
     * and Soft-RoCE may not have sent the NAK by then. */
    EXPECT_REFUSED(a, 1, ERR_REMOTE_RESPONDER);
    if (is_soft_iwarp(b.adapter))
        EXPECT_DTO(b.received, 2, ERR_TRANSPORT);
    else
        EXPECT_FAULT(b, b.received, ERR_LOCAL_PROTECTION, ERR_LOCAL_EP);
    CHECK(is_zero(b.memory.bytes, MESSAGE));
}

OURS(a_violation_breaks_both_ends, "events")
{
    struct buffer target = target_with(DAT_MEM_PRIV_LOCAL_WRITE_FLAG);

    OK(RECEIVE(a, 0, MESSAGE, 2));
    OK(WRITE(a, MESSAGE, REMOTE(target, 0, MESSAGE), 1, 0));
    EXPECT_DTO(a.received, 2, ERR_FLUSHED);
    /* Soft-iWARP reports the peer's Terminate message as an ordinary close. */
    if (is_soft_iwarp(a.adapter))
        EXPECT_CONNECTION(a, DISCONNECTED);
    else
        EXPECT_CONNECTION(a, BROKEN);
    EXPECT_REFUSED(a, 1, ERR_REMOTE_ACCESS);
    next_event(b.connection);
    EQUAL(state_of(b.ep), DAT_EP_STATE_DISCONNECTED);
    EXPECT_EMPTY(a.connection);
    EXPECT_EMPTY(b.connection);
}

static DAT_RETURN try_kind(DAT_MEM_TYPE type, DAT_REGION_DESCRIPTION region, DAT_VA_TYPE addressing,
                           struct buffer *made)
{
    return dat_lmr_create(b.adapter->ia, type, region, MESSAGE, b.adapter->pz, ALL_ACCESS, addressing,
                          &made->lmr, &made->local_key, &made->remote_key, NULL, NULL);
}

static DAT_LMR_PARAM expect_writable(struct buffer target, int offset)
{
    DAT_LMR_PARAM param;

    fill(a.memory.bytes, MESSAGE, 1);
    OK(WRITE(a, MESSAGE, REMOTE(target, offset, MESSAGE), 1, 0));
    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_WRITTEN(a, target.bytes + offset, MESSAGE, 1);
    OK(dat_lmr_query(target.lmr, DAT_LMR_FIELD_ALL, &param));
    return param;
}

OURS(an_lmr_made_from_an_lmr_has_its_own_zone_and_rights, "lmrs")
{
    DAT_PZ_HANDLE other;

    connected_pair(&a, &b);
    OK(dat_pz_create(b.adapter->ia, &other));
    struct buffer first = new_buffer_in(b.adapter, other, BUFFER, DAT_MEM_PRIV_LOCAL_READ_FLAG);
    struct buffer second = first;
    DAT_REGION_DESCRIPTION region = {.for_lmr_handle = first.lmr};

    FAILS_WITH(try_kind(DAT_MEM_TYPE_LMR, region, DAT_VA_TYPE_ZB, &second), DAT_MODEL_NOT_SUPPORTED);
    OK(try_kind(DAT_MEM_TYPE_LMR, region, DAT_VA_TYPE_VA, &second));
    OK(dat_lmr_free(first.lmr));
    DAT_LMR_PARAM param = expect_writable(second, BUFFER - MESSAGE);
    CHECK(param.mem_type == DAT_MEM_TYPE_LMR && param.region_desc.for_lmr_handle == first.lmr);
    FAILS(try_kind(DAT_MEM_TYPE_LMR, region, DAT_VA_TYPE_VA, &second), DAT_INVALID_HANDLE,
          DAT_INVALID_HANDLE_LMR);
}

OURS(shared_memory_is_written_for_all_who_map_it, "lmrs")
{
    int file = memfd_create("shared", 0);
    char id[DAT_LMR_COOKIE_SIZE] = "ours";

    OK(ftruncate(file, MESSAGE));
    struct buffer shared = {.bytes = mmap(NULL, MESSAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)};
    DAT_REGION_DESCRIPTION region = {.for_shared_memory = {shared.bytes, NULL}};

    connected_pair(&a, &b);
    FAILS(try_kind(DAT_MEM_TYPE_SHARED_VIRTUAL, region, DAT_VA_TYPE_VA, &shared),
          DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    region.for_shared_memory.shared_memory_id = &id;
    OK(try_kind(DAT_MEM_TYPE_SHARED_VIRTUAL, region, DAT_VA_TYPE_VA, &shared));
    DAT_LMR_PARAM param = expect_writable(shared, 0);
    CHECK(holds(mmap(NULL, MESSAGE, PROT_READ, MAP_SHARED, file, 0), MESSAGE, 1));
    EQUAL(param.mem_type, DAT_MEM_TYPE_SHARED_VIRTUAL);
    EQUAL(memcmp(param.region_desc.for_shared_memory.shared_memory_id, id, sizeof id), 0);
}
