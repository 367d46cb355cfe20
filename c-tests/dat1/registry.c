/* The names that a 1.2 program sees, its return codes, and providers' tables. */
#include "guards.h"

#include <dat/dat_registry.h>
#include <dlfcn.h>
#include <libgen.h>

#define LINE(name, version, library, device)                                                       \
    name " u" version " nonthreadsafe default " library " dapl." version " \"" device "\" \"\"\n"
#define TCP(name, version, device) LINE(name, version, "libdatrail-tcp.so", device)

static DAT_RETURN try_open(const char *name)
{
    DAT_IA_HANDLE *ia = GUARDED(DAT_IA_HANDLE);
    DAT_EVD_HANDLE *async = GUARDED(DAT_EVD_HANDLE);

    *async = NULL;
    DAT_RETURN code = dat_ia_openv((char *)name, 8, async, ia, 1, 2, DAT_FALSE);
    return code ? code : dat_ia_close(*ia, DAT_CLOSE_ABRUPT_FLAG);
}

#define NOT_FOUND(call) FAILS(call, DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED)

/* The position of a name in the registry's list, or -1. Every entry must be of version 1.2. */
static int position_of(const char *name)
{
    DAT_PROVIDER_INFO *list[32];
    DAT_COUNT *count = GUARDED(DAT_COUNT);
    int position = -1;

    for (int i = 0; i < COUNT(list); i++)
        list[i] = GUARDED(DAT_PROVIDER_INFO);
    FAILS(dat_registry_list_providers(0, count, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
    OK(dat_registry_list_providers(COUNT(list), count, list));
    for (int i = 0; i < *count; i++) {
        CHECK(list[i]->dapl_version_major == 1 && list[i]->dapl_version_minor == 2);
        position = strcmp(list[i]->ia_name, name) == 0 ? i : position;
    }
    return position;
}

static void *dat2_function(const char *name)
{
    void *function = dlsym(dlopen("libdat2.so.2", RTLD_NOW), name);

    CHECK(function);
    return function;
}

TEST(lines_for_1_2_are_listed_and_win_over_those_for_2_0)
{
    use_dat_conf(TCP("new", "2.0", "lo") TCP("both", "2.0", "absent0") TCP("both", "1.2", "lo") TCP("old", "1.2", "lo")
                 TCP("older", "1.1", "lo") LINE("cma", "1.2", "libdaplcma.so.1", "absent0 0")
                 LINE("scm", "1.2", "/usr/lib64/libdaplscm.so.2", "absent0 1"));
    CHECK(position_of("both") == 0 && position_of("old") == 1 && position_of("new") == -1);
    OK(try_open("both"));
    OK(try_open("old"));
    OK(try_open("new"));
    NOT_FOUND(try_open("older"));
    /* A library that datrail does not replace would give DAT_PROVIDER_NOT_FOUND. */
    FAILS_WITH(try_open("cma"), DAT_INVALID_ADDRESS);
    FAILS_WITH(try_open("scm"), DAT_INVALID_ADDRESS);
}

TEST(names_for_absent_hardware_and_other_versions_are_refused)
{
    DAT_IA_HANDLE ia;

    capture_log("error");
    NOT_FOUND(try_open("OpenIB-cma-7"));
    NOT_FOUND(try_open("OpenIB-absent0-1"));
    NOT_FOUND(dat_ia_openv("tcp-lo", 8, &(DAT_EVD_HANDLE){NULL}, &ia, 1, 1, DAT_FALSE));
    NOT_FOUND(dat_ia_openv("tcp-lo", 8, &(DAT_EVD_HANDLE){NULL}, &ia, 2, 0, DAT_FALSE));
    CHECK(log_has("built for DAT 2.0, whose structures differ from 1.2's"));
    setenv("DATRAIL_IA", "tcp-lo", 1);
    OK(try_open("OpenIB-cma-name"));
}

TEST(openib_names_open_without_a_line)
{
    if (is_on_tcp())
        skip("they are names of RDMA ports");
    struct adapter *adapter = open_adapter();
    const char *netdev = need("TEST_NETDEV"), *device = adapter->attr.adapter_name;
    const char *formats[] = {"OpenIB-%s", "OpenIB-cma-roe-%s", "OpenIB-%s-1", "OpenIB-scm-roe-%s-1"};
    char name[300];

    use_dat_conf("\n");
    for (int i = 0; i < (adapter->is_iwarp ? 2 : 4); i++) {
        snprintf(name, sizeof name, formats[i], i < 2 ? netdev : device);
        EQUAL(strcmp(open_named(name)->attr.adapter_name, device), 0);
        EQUAL(position_of(name) >= 0, i % 2 == 0);
    }
    OK(try_open("OpenIB-cma"));
    EQUAL(try_open("OpenIB-iwarp") == DAT_SUCCESS, adapter->is_iwarp);
}

/* That provider's requests are 64 bytes long, and begin with version 2. */
TEST(a_peer_on_the_socket_provider_of_1_2_is_named_in_the_log)
{
    if (!is_on_sockets())
        skip("it needs the socket manager");
    capture_log("warn");
    struct side side = new_side(open_adapter());
    struct listener listener = listen_anywhere(side.adapter);
    struct sockaddr_in address = *(struct sockaddr_in *)side.adapter->attr.ia_address_ptr;
    int peer = socket(AF_INET, SOCK_STREAM, 0);
    char request[64] = {0, 2};

    address.sin_port = htons(listener.qualifier + 1000);
    OK(connect(peer, (struct sockaddr *)&address, sizeof address));
    EQUAL(write(peer, request, sizeof request), sizeof request);
    CHECK(read(peer, request, 1) <= 0);
    UNTIL(log_has("was refused: it is DAT 1.2's libdaplscm"));
    OK(dat_psp_free(listener.psp));
    OK(connect_locally(&side, listener.qualifier, 0, NULL));
    EXPECT_CONNECTION(side, NON_PEER_REJECTED);
    CHECK(log_has("nothing listens, or the peer is DAT 1.2's libdaplscm"));
}

TEST(return_codes_have_their_names)
{
    const char **type = GUARDED(const char *), **subtype = GUARDED(const char *);

#define NAMES(major, minor)                                                                        \
    OK(dat_strerror(DAT_CLASS_ERROR | major | minor, type, subtype));                              \
    CHECK(strcmp(*type, #major) == 0 && strcmp(*subtype, #minor) == 0)
    NAMES(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_SRQ);
    NAMES(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE1);
    NAMES(DAT_INVALID_STATE, DAT_INVALID_STATE_SRQ_IN_USE);
    NAMES(DAT_PRIVILEGES_VIOLATION, DAT_PRIVILEGES_READ);
    NAMES(DAT_NOT_IMPLEMENTED, DAT_THREAD_SAFETY_NOT_FOUND);
    FAILS_WITH(dat_strerror(DAT_THREAD_SAFETY_NOT_FOUND + 1, type, subtype), DAT_INVALID_PARAMETER);
    FAILS_WITH(dat_strerror(0xffff, type, subtype), DAT_INVALID_PARAMETER);
}

TEST(each_handle_points_to_a_table_of_1_2)
{
    struct side side = new_side(open_adapter());
    DAT_PROVIDER *table = DAT_HANDLE_TO_PROVIDER(side.adapter->ia);
    DAT_IA_HANDLE second;

    EQUAL(strcmp(table->device_name, need("TEST_IA")), 0);
    CHECK(DAT_HANDLE_TO_PROVIDER(side.ep) == table && DAT_HANDLE_TO_PROVIDER(side.adapter->async) == table);
    OK(table->ia_open_func(need("TEST_IA"), 8, &(DAT_EVD_HANDLE){NULL}, &second));
    EQUAL(DAT_HANDLE_TO_PROVIDER(second), table);
    OK(table->ia_close_func(second, DAT_CLOSE_ABRUPT_FLAG));
#define HOLDS(name) CHECK(table->name##_func == dat_##name)
#define HOLDS_QUERY_AND_FREE(kind) HOLDS(kind##_query), HOLDS(kind##_free)
#define HOLDS_ALL_THREE(kind) HOLDS(kind##_create), HOLDS_QUERY_AND_FREE(kind)
    HOLDS_ALL_THREE(cno), HOLDS_ALL_THREE(evd), HOLDS_ALL_THREE(ep), HOLDS_ALL_THREE(lmr), HOLDS_ALL_THREE(rmr);
    HOLDS_ALL_THREE(psp), HOLDS_ALL_THREE(rsp), HOLDS_ALL_THREE(pz), HOLDS_ALL_THREE(srq);
    HOLDS(ia_query), HOLDS(ia_close), HOLDS(set_consumer_context), HOLDS(get_consumer_context), HOLDS(get_handle_type);
    HOLDS(cno_modify_agent), HOLDS(cno_wait), HOLDS(cr_query), HOLDS(cr_accept), HOLDS(cr_reject), HOLDS(cr_handoff);
    HOLDS(evd_modify_cno), HOLDS(evd_enable), HOLDS(evd_disable), HOLDS(evd_wait), HOLDS(evd_resize);
    HOLDS(evd_post_se), HOLDS(evd_dequeue), HOLDS(evd_set_unwaitable), HOLDS(evd_clear_unwaitable);
    HOLDS(ep_modify), HOLDS(ep_connect), HOLDS(ep_dup_connect), HOLDS(ep_disconnect), HOLDS(ep_get_status);
    HOLDS(ep_post_send), HOLDS(ep_post_recv), HOLDS(ep_post_rdma_read), HOLDS(ep_post_rdma_write), HOLDS(ep_reset);
    HOLDS(ep_create_with_srq), HOLDS(ep_recv_query), HOLDS(ep_set_watermark), HOLDS(rmr_bind), HOLDS(psp_create_any);
    HOLDS(lmr_sync_rdma_read), HOLDS(lmr_sync_rdma_write), HOLDS(srq_post_recv), HOLDS(srq_resize), HOLDS(srq_set_lw);
}

TEST(one_process_uses_both_libraries)
{
    typeof(dat_ia_openv) *open2 = dat2_function("dat_ia_openv");
    typeof(dat_pz_create) *create_pz2 = dat2_function("dat_pz_create");
    struct adapter *adapter = open_named("tcp-lo");
    DAT_IA_HANDLE ia;

    use_dat_conf(TCP("old", "1.2", "lo"));
    FAILS_WITH(open2("old", 8, &(DAT_EVD_HANDLE){NULL}, &ia, 2, 0, DAT_FALSE), DAT_PROVIDER_NOT_FOUND);
    OK(open2("tcp-lo", 8, &(DAT_EVD_HANDLE){NULL}, &ia, 2, 0, DAT_FALSE));
    CHECK(DAT_HANDLE_TO_PROVIDER(ia)->pz_create_func == create_pz2);
    CHECK(DAT_HANDLE_TO_PROVIDER(adapter->ia)->pz_create_func == dat_pz_create);
    /* 2.0 has one more subtype before this one. */
    FAILS(dat_pz_create(adapter->ia, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(create_pz2(ia, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2 + 1);
    OK(DAT_HANDLE_TO_PROVIDER(ia)->ia_close_func(ia, DAT_CLOSE_ABRUPT_FLAG));
}

DAT_PROVIDER *foreign_provider(void);

static DAT_IA_HANDLE open_foreign(char *name)
{
    const DAT_RETURN code = DAT_INVALID_PARAMETER | DAT_INVALID_ARG3;
    DAT_IA_HANDLE ia, copy;

    EQUAL(dat_ia_open(name, 0, &(DAT_EVD_HANDLE){NULL}, &ia), DAT_INVALID_PARAMETER | DAT_INVALID_ARG2);
    OK(dat_ia_open(name, 8, &(DAT_EVD_HANDLE){NULL}, &ia));
    OK(dats_get_ia_handle(ia, &copy));
    EQUAL(dat_ep_post_send(ia, 1, &(DAT_LMR_TRIPLET){.segment_length = (DAT_VLEN)code << 32}, COOKIE(0), 0), code);
    EQUAL(dat_pz_create(ia, &copy), DAT_NOT_IMPLEMENTED);
    /* libdat2 must not call that table with 2.0's arguments. */
    FAILS_WITH(((typeof(dat_pz_create) *)dat2_function("dat_pz_create"))(ia, &copy), DAT_INVALID_HANDLE);
    return ia;
}

TEST(a_program_registers_a_provider_of_its_own)
{
    DAT_PROVIDER_INFO info = {"own", 1, 2, DAT_FALSE};
    struct side a, b;

    OK(dat_registry_add_provider(foreign_provider(), &info));
    DAT_IA_HANDLE ia = open_foreign("own");
    connected_pair(&a, &b);
    EQUAL(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG), DAT_INVALID_STATE);
    FAILS_WITH(dat_registry_remove_provider(foreign_provider(), &info), DAT_PROVIDER_IN_USE);
    OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    OK(dat_registry_remove_provider(foreign_provider(), &info));
    NOT_FOUND(try_open("own"));
}

TEST(a_line_loads_a_provider_of_1_2_and_none_of_2_0)
{
    char *program = realpath("/proc/self/exe", NULL), *folder = dirname(program);

    use_dat_conf(LINE("old", "1.2", "%s/dat1-provider.so", "") LINE("new", "2.0", "%s/dat1-provider.so", ""), folder,
                 folder);
    free(program);
    OK(dat_ia_close(open_foreign("old"), DAT_CLOSE_ABRUPT_FLAG));
    NOT_FOUND(try_open("new"));
}
