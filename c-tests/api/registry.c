/* Adapter names, dat.conf, the log and dat_strerror. */
#include "fixture.h"

#include <arpa/inet.h>
#include <dat2/dat_registry.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define LINE(name, library, parameters)                                                            \
    name " u2.0 nonthreadsafe default " library " dapl.2.0 \"" parameters "\" \"\"\n"
#define CMA(name, parameters) LINE(name, "libdaplofa.so.2", parameters)

static const char *library_under_test(void)
{
    return is_on_tcp() ? "libdatrail-tcp.so" : "libdaplofa.so.2";
}

static DAT_RETURN try_open(const char *name)
{
    DAT_EVD_HANDLE async = NULL;
    DAT_IA_HANDLE ia;
    DAT_RETURN code = dat_ia_open((char *)name, 8, &async, &ia);

    return code == DAT_SUCCESS ? dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG) : code;
}

static DAT_PROVIDER_INFO listed[64];

static int list(int capacity)
{
    DAT_PROVIDER_INFO *pointers[COUNT(listed)];
    DAT_COUNT count;

    for (int i = 0; i < COUNT(listed); i++)
        pointers[i] = &listed[i];
    OK(dat_registry_list_providers(capacity, &count, pointers));
    return count;
}

TEST(open_checks_its_arguments)
{
    char *name = need("TEST_IA"), long_name[300] = "";
    DAT_EVD_HANDLE async = NULL;
    DAT_IA_HANDLE ia;

    memset(long_name, 'x', 256);
    FAILS(dat_ia_open(NULL, 8, &async, &ia), DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
    FAILS(dat_ia_open(long_name, 8, &async, &ia), DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
    FAILS(dat_ia_open(name, 0, &async, &ia), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_ia_open(name, 8, NULL, &ia), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    FAILS(dat_ia_open(name, 8, &async, NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
    FAILS(try_open("no-such-adapter"), DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
    FAILS(dat_ia_openv(name, 8, &async, &ia, 1, 2, DAT_FALSE), DAT_PROVIDER_NOT_FOUND,
          DAT_NAME_NOT_REGISTERED);
    async = DAT_EVD_ASYNC_EXISTS;
    FAILS(dat_ia_open(name, 8, &async, &ia), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_ASYNC);
    OK(try_open(name));
}

TEST(listing_counts_and_truncates)
{
    DAT_COUNT total;

    FAILS(dat_registry_list_providers(0, &total, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
    FAILS(dat_registry_list_providers(1, NULL, NULL), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_registry_list_providers(1, &(DAT_COUNT){0}, NULL), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG3);
    EQUAL(list(COUNT(listed)), total < COUNT(listed) ? total : COUNT(listed));
    EQUAL(list(1), 1);
    EQUAL(listed[0].dapl_version_major, 2);
    OK(try_open(listed[0].ia_name));
}

OURS(thread_safety_is_no_part_of_the_name, "threads")
{
    DAT_EVD_HANDLE async = NULL;
    DAT_IA_HANDLE ia;

    OK(dat_ia_openv(need("TEST_IA"), 8, &async, &ia, 2, 0, DAT_TRUE));
    OK(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG));
}

OURS(a_netdev_opens_and_is_listed_without_a_line, "names")
{
    char name[64];
    bool is_listed = false;

    use_dat_conf("# nothing\n");
    snprintf(name, sizeof name, "%s-%s", is_on_tcp() ? "tcp" : "ofa-v2", need("TEST_NETDEV"));
    OK(try_open(name));
    for (int i = list(COUNT(listed)); i-- > 0;)
        is_listed |= strcmp(listed[i].ia_name, name) == 0;
    /* A host with RDMA lists no TCP adapter that nobody asked for. */
    if (strcmp(name, "tcp-lo") == 0 && list(COUNT(listed)) > is_listed)
        CHECK(!is_listed);
    else
        EQUAL(is_listed, is_on_tcp() != (access("/sys/class/infiniband_verbs/uverbs0", F_OK) == 0));
    FAILS(try_open("tcp-absent0"), DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
    FAILS(try_open("ofa-v2-absent0"), DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
}

OURS(working_lines_are_listed_first, "names")
{
    use_dat_conf(CMA("absent", "absent0 0") LINE("lost", "/absent/libnone.so", "") LINE("alien", "libdaplomcm.so.2", "mlx4_0 1")
                     "broken line\r\n" LINE("good", "%s", "%s 2"),
                 library_under_test(), need("TEST_NETDEV"));
    int count = list(COUNT(listed));
    EQUAL(strcmp(listed[0].ia_name, "good"), 0);
    EQUAL(strcmp(listed[count - 1].ia_name, "alien"), 0);
    EQUAL(try_open("absent"), DAT_INVALID_ADDRESS);
    FAILS(try_open("lost"), DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
    FAILS(try_open("alien"), DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
    OK(try_open("good"));
}

OURS(lines_for_dat_1_2_are_listed_with_that_version_and_never_first, "names")
{
    use_dat_conf("old u1.2 nonthreadsafe default %s dapl.1.2 \"%s\" \"\"\n" CMA("absent", "absent0 0"),
                 library_under_test(), need("TEST_NETDEV"));
    int count = list(COUNT(listed));
    DAT_PROVIDER_INFO *old = &listed[count - 2];
    CHECK(count > 2 && strcmp(old->ia_name, "old") == 0);
    CHECK(old->dapl_version_major == 1 && old->dapl_version_minor == 2);
    FAILS(try_open("old"), DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
    OK(try_open(listed[0].ia_name));
}

OURS(a_line_may_give_an_address, "names")
{
    struct sockaddr_in *own = (struct sockaddr_in *)open_adapter()->attr.ia_address_ptr;

    for (const char *const *port = (const char *[]){"", " 0", NULL}; *port; port++) {
        use_dat_conf(LINE("numeric", "%s", "%s%s"), library_under_test(), inet_ntoa(own->sin_addr), *port);
        EQUAL(memcmp(open_named("numeric")->attr.ia_address_ptr, own, sizeof *own), 0);
    }
}

OURS(a_relative_override_is_found, "names")
{
    use_dat_conf(LINE("good", "%s", "%s"), library_under_test(), need("TEST_NETDEV"));
    OK(chdir("/"));
    setenv("DAT_OVERRIDE", getenv("DAT_OVERRIDE") + 1, 1);
    OK(try_open("good"));
    setenv("DAT_OVERRIDE", "absent.conf", 1);
    CHECK(try_open("good") != DAT_SUCCESS);
}

OURS(dat_conf_is_found_in_each_usual_place, "names")
{
    const char *last_first[] = {"/usr/local/etc/dat.conf", "/etc/rdma/dat.conf", "/etc/dat.conf"};

    if (!is_on_tcp())
        skip("it hides /etc, which libibverbs needs");
    if (unshare(CLONE_NEWNS) != 0 || mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) != 0)
        skip("it needs a mount namespace");
    OK(mount("none", "/etc", "tmpfs", 0, NULL) || mkdir("/etc/rdma", 0755));
    OK(mount("none", "/usr/local", "tmpfs", 0, NULL) || mkdir("/usr/local/etc", 0755));
    unsetenv("DAT_OVERRIDE");
    for (int i = 0; i < COUNT(last_first); i++) {
        FILE *file = fopen(last_first[i], "w");

        fprintf(file, LINE("%s", "libdatrail-tcp.so", "lo"), last_first[i]);
        fclose(file);
        for (int named = 0; named < COUNT(last_first); named++)
            EQUAL(try_open(last_first[named]) == DAT_SUCCESS, named == i);
    }
}

OURS(the_environment_can_choose_the_adapter, "names")
{
    setenv("DATRAIL_IA", need("TEST_IA"), 1);
    OK(try_open("built-in-name"));
}

OURS(variables_may_end_in_a_carriage_return, "names")
{
    char path[64];

    use_dat_conf(LINE("good", "%s", "%s"), library_under_test(), need("TEST_NETDEV"));
    snprintf(path, sizeof path, "%s\r", getenv("DAT_OVERRIDE"));
    setenv("DAT_OVERRIDE", path, 1);
    setenv("DATRAIL_IA", "good\r", 1);
    OK(try_open("built-in-name"));
}

static void open_fails(int major, int minor)
{
    CHECK(dat_ia_openv("wanted", 8, &(DAT_EVD_HANDLE){NULL}, &(DAT_IA_HANDLE){0}, major, minor, DAT_FALSE));
}

OURS(a_failure_prints_nothing, "log")
{
    int output = dup(STDOUT_FILENO);

    unsetenv("DATRAIL_LOG");
    capture_log(NULL);
    use_dat_conf("broken line\n" CMA("wanted", "absent0 0") LINE("lost", "/absent/libnone.so", ""));
    dup2(STDERR_FILENO, STDOUT_FILENO);
    open_fails(2, 0);
    try_open("lost");
    fflush(stdout);
    dup2(output, STDOUT_FILENO);
    EQUAL(lseek(STDERR_FILENO, 0, SEEK_END), 0);
}

OURS(the_log_says_what_failed_and_why, "log")
{
    capture_log("warn");
    use_dat_conf("broken line\n" CMA("wanted", "absent0 0"));
    open_fails(2, 0);
    CHECK(log_has(":1: skipped: it has 2 fields"));
    CHECK(log_has("dat_ia_openv: DAT_INVALID_ADDRESS: absent0 is not a netdev"));
    CHECK(log_has("lo 127.0.0.1"));
    open_fails(1, 2);
    CHECK(log_has("DAT 1.2"));
}

OURS(the_log_says_that_a_netdev_has_no_address, "log")
{
    need("IN_LAB");
    capture_log("warn");
    use_dat_conf(CMA("wanted", "blank 0"));
    OK(system("ip link add blank type veth peer name blank-peer"));
    open_fails(2, 0);
    OK(system("ip link delete blank"));
    CHECK(log_has("DAT_INVALID_ADDRESS: blank has no IP address") && log_has("lo 127.0.0.1"));
}

OURS(stocks_variable_switches_the_log_on, "log")
{
    capture_log(NULL);
    setenv("DAPL_DBG_TYPE", "0x1", 1);
    setenv("DAT_OVERRIDE", "/absent/dat.conf", 1);
    open_fails(2, 0);
    CHECK(log_has("cannot read /absent/dat.conf"));
}

OURS(an_endless_dat_conf_is_refused, "names")
{
    cap_memory();
    capture_log("error");
    setenv("DAT_OVERRIDE", "/dev/zero", 1);
    open_fails(2, 0);
    CHECK(log_has("/dev/zero, which DAT_OVERRIDE names: it is larger than 1 MiB"));
}

TEST(strerror_names_types_and_subtypes)
{
    const char *type, *subtype;

    OK(dat_strerror(DAT_CLASS_ERROR | DAT_INVALID_HANDLE | DAT_INVALID_HANDLE_EP, &type, &subtype));
    CHECK(!strcmp(type, "DAT_INVALID_HANDLE") && !strcmp(subtype, "DAT_INVALID_HANDLE_EP"));
    OK(dat_strerror(DAT_QUEUE_EMPTY, &type, &subtype));
    CHECK(!strcmp(type, "DAT_QUEUE_EMPTY") && !strcmp(subtype, ""));
    OK(dat_strerror(DAT_SUCCESS, &type, NULL));
    EQUAL(dat_strerror(0x0FFF0000, &type, &subtype), DAT_INVALID_PARAMETER);
    EQUAL(strcmp(type, "unknown error"), 0);
}

OURS(strerror_knows_every_code, "queries")
{
    const char *type, *subtype;

    for (DAT_RETURN code = 0; code <= DAT_COMM_NOT_SUPPORTED; code += 1 << 16)
        OK(dat_strerror(code, &type, &subtype));
    for (DAT_RETURN code = 0; code <= DAT_THREAD_SAFETY_NOT_FOUND; code++)
        OK(dat_strerror(DAT_INVALID_STATE | code, &type, &subtype));
}
