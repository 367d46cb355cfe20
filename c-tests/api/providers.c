/* Providers other than the library itself: a program's own, and a library that dat.conf names. */
#include "fixture.h"

#include <dat2/dat_registry.h>
#include <dlfcn.h>
#include <link.h>

static DAT_PROVIDER table;
static DAT_PROVIDER_INFO info = {"own", 2, 0, DAT_FALSE};
static struct object {
    DAT_PROVIDER *table;
} own_ia = {&table}, own_pz = {&table};

static DAT_RETURN open_ia(const DAT_NAME_PTR name, DAT_COUNT length, DAT_EVD_HANDLE *async, DAT_IA_HANDLE *ia)
{
    CHECK(strcmp(name, "own") == 0 && length == 8 && async);
    *ia = &own_ia;
    return DAT_SUCCESS;
}

/* When an IA is closed, stock's registry uses this query's answer to find the provider to
 * release. */
static DAT_RETURN query_ia(DAT_IA_HANDLE ia, DAT_EVD_HANDLE *async, DAT_IA_ATTR_MASK ia_mask, DAT_IA_ATTR *attr,
                           DAT_PROVIDER_ATTR_MASK mask, DAT_PROVIDER_ATTR *provider)
{
    (void)async, (void)ia_mask, (void)mask;
    EQUAL(ia, &own_ia);
    if (attr)
        memset(attr, 0, sizeof *attr);
    if (provider) {
        memset(provider, 0, sizeof *provider);
        provider->dapl_version_major = 2;
    }
    return DAT_SUCCESS;
}

static DAT_RETURN close_ia(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags)
{
    EQUAL(ia, &own_ia);
    return flags == DAT_CLOSE_ABRUPT_FLAG ? DAT_SUCCESS : DAT_INVALID_STATE;
}

static DAT_RETURN create_pz(DAT_IA_HANDLE ia, DAT_PZ_HANDLE *pz)
{
    EQUAL(ia, &own_ia);
    *pz = &own_pz;
    return DAT_SUCCESS;
}

static DAT_RETURN free_pz(DAT_PZ_HANDLE pz)
{
    EQUAL(pz, &own_pz);
    return DAT_ABORT;
}

static DAT_IA_HANDLE open_own(void)
{
    DAT_IA_HANDLE ia;

    table = (DAT_PROVIDER){.device_name = "own", .ia_open_func = open_ia, .ia_query_func = query_ia,
                           .ia_close_func = close_ia, .pz_create_func = create_pz, .pz_free_func = free_pz};
    OK(dat_registry_add_provider(&table, &info));
    OK(dat_ia_open("own", 8, &(DAT_EVD_HANDLE){NULL}, &ia));
    return ia;
}

TEST(a_program_registers_a_provider_of_its_own)
{
    DAT_IA_HANDLE ia = open_own();
    DAT_PZ_HANDLE pz;
    struct side a, b;

    FAILS_WITH(dat_registry_add_provider(&table, &info), DAT_PROVIDER_ALREADY_REGISTERED);
    OK(dat_pz_create(ia, &pz));
    EQUAL(dat_pz_free(pz), DAT_ABORT);
    connected_pair(&a, &b);
    EQUAL(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG), DAT_INVALID_STATE);
    FAILS_WITH(dat_registry_remove_provider(&table, &info), DAT_PROVIDER_IN_USE);
    /* Stock also closes the IA, but then returns DAT_PROVIDER_NOT_FOUND because dat.conf lacks its
     * name. */
    FAILS_WITH(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG), on_stock ? DAT_PROVIDER_NOT_FOUND : DAT_SUCCESS);
    OK(dat_registry_remove_provider(&table, &info));
    FAILS_WITH(dat_ia_open("own", 8, &(DAT_EVD_HANDLE){NULL}, &ia), DAT_PROVIDER_NOT_FOUND);
}

static void open_own_again(void)
{
    OK(dat_ia_open("own", 8, &(DAT_EVD_HANDLE){NULL}, &(DAT_IA_HANDLE){NULL}));
}

TEST(a_forked_child_keeps_the_providers_that_were_registered)
{
    open_own();
    EQUAL(finish_child(start_child(open_own_again)), 0);
}

static DAT_RETURN open_through_own(const DAT_NAME_PTR name, DAT_COUNT length, DAT_EVD_HANDLE *async, DAT_IA_HANDLE *ia)
{
    (void)name;
    return dat_ia_open("own", length, async, ia);
}

OURS(a_provider_can_open_another_provider, "providers")
{
    static DAT_PROVIDER wrapper = {.device_name = "wrapper", .ia_open_func = open_through_own};
    DAT_IA_HANDLE ia;

    open_own();
    OK(dat_registry_add_provider(&wrapper, &(DAT_PROVIDER_INFO){"wrapper", 2, 0, DAT_FALSE}));
    OK(dat_ia_open("wrapper", 8, &(DAT_EVD_HANDLE){NULL}, &ia));
    EQUAL(ia, &own_ia);
}

OURS(a_function_that_a_provider_lacks_is_not_implemented, "providers")
{
    DAT_IA_HANDLE ia = open_own();

    FAILS_WITH(dat_evd_create(ia, 4, NULL, DAT_EVD_DTO_FLAG, &(DAT_EVD_HANDLE){0}), DAT_NOT_IMPLEMENTED);
    FAILS_WITH(dat_extension_op(ia, DAT_IB_START_COUNTERS_OP, 0), DAT_NOT_IMPLEMENTED);
    FAILS_WITH(dat_pz_free(&(struct object){NULL}), DAT_INVALID_HANDLE);
    FAILS_WITH(dat_pz_free((DAT_HANDLE)8), DAT_INVALID_HANDLE);
}

/* Stock's provider, under a name that this library does not know, stands for a vendor's. Stock itself
 * reads dat.conf before a test can write one. */
OURS(a_line_loads_a_provider_library_that_is_not_replaced, "names")
{
    char folder[256], path[300];
    struct link_map *stock;

    if (is_on_tcp() || is_on_sockets())
        skip("it is for rdma_cm");
    void *library = dlopen("libdaplofa.so.2", RTLD_LAZY);
    if (!library)
        skip("stock's provider is not installed");
    OK(dlinfo(library, RTLD_DI_LINKMAP, &stock));
    snprintf(folder, sizeof folder, "%s/datrail-provider-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    CHECK(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/libvendor.so", folder);
    OK(symlink(stock->l_name, path));
    use_dat_conf("vendor u2.0 nonthreadsafe default %s dapl.2.0 \"%s 0\" \"\"\n", path, need("TEST_NETDEV"));
    struct adapter *adapter = open_named("vendor");
    OK(unlink(path) || rmdir(folder));
    struct side a = new_side(adapter), b = new_side(adapter);

    EQUAL(adapter->provider.is_thread_safe, DAT_FALSE);
    join(&a, &b);
    fill(a.memory.bytes, MESSAGE, 1);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    /* iWARP has no immediate data. */
    if (adapter->is_iwarp)
        OK(SEND(a, 0, MESSAGE, 1, 0));
    else
        OK(dat_ib_post_rdma_write_immed(a.ep, 1, LOCAL(a.memory, 0, MESSAGE), COOKIE(1), REMOTE(b.memory, 0, MESSAGE), 7, 0));
    EXPECT_DTO(b.received, 1, SUCCESS);
    CHECK(holds(b.memory.bytes, MESSAGE, 1));
    close_adapter(adapter);
}
