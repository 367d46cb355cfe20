/* Adapters of the socket manager. driver.c checks what their settings ask of the device. */
#include "fixture.h"

static struct adapter *open_on_sockets(void)
{
    if (!is_on_sockets())
        skip("it is for the socket manager");
    return open_adapter();
}

static DAT_RETURN try_open(const char *name)
{
    return dat_ia_open((char *)name, 8, &(DAT_EVD_HANDLE){NULL}, &(DAT_IA_HANDLE){0});
}

OURS(a_port_opens_by_name_and_its_kinds_of_line_meet, "sockets")
{
    struct adapter *scm = open_on_sockets();
    const char *port = provider_value(&scm->provider, "DAT_IB_PORT_NUMBER");
    char name[300];

    for (int is_ucm = 0; is_ucm < 2; is_ucm++) {
        snprintf(name, sizeof name, "ofa-v2-%s-%s%s", scm->attr.adapter_name, port, is_ucm ? "u" : "");
        struct side a = new_side(open_named(name)), b = new_side(scm);
        join(&a, &b);
    }
    snprintf(name, sizeof name, "ofa-v2-%s-9", scm->attr.adapter_name);
    FAILS_WITH(try_open(name), DAT_PROVIDER_NOT_FOUND);
    use_dat_conf("absent u2.0 nonthreadsafe default libdaploucm.so.2 dapl.2.0 \"%s 9\" \"\"\n",
                 scm->attr.adapter_name);
    EQUAL(try_open("absent"), DAT_INVALID_ADDRESS);
}

OURS(the_address_of_stocks_ucm_is_refused, "sockets")
{
    struct side side = new_side(open_on_sockets());
    /* The ucm provider passes a LID and a QP number in the fields of an IPv6 socket address. */
    struct sockaddr_in6 block = {.sin6_family = AF_INET6, .sin6_port = 7, .sin6_flowinfo = 99};

    FAILS(dat_ep_connect(side.ep, (DAT_IA_ADDRESS_PTR)&block, 5000, FOR_EVER, 0, NULL, 0, 0),
          DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED);
    EQUAL(state_of(side.ep), DAT_EP_STATE_UNCONNECTED);
}

OURS(a_setting_that_the_port_cannot_meet_fails_the_open, "sockets")
{
    const char *wrong[][2] = {{"DATRAIL_GID_INDEX", "200"}, {"DAPL_SCM_NETDEV", "absent0"}};

    open_on_sockets();
    for (int i = 0; i < COUNT(wrong); i++) {
        setenv(wrong[i][0], wrong[i][1], 1);
        EQUAL(try_open(need("TEST_IA")), DAT_INVALID_ADDRESS);
        unsetenv(wrong[i][0]);
    }
}

TEST(a_partition_that_the_port_lacks_means_its_first)
{
    struct side a, b;

    setenv("DAPL_IB_PKEY", "0x1234", 1);
    connected_pair(&a, &b);
}

/* Such a port is addressed by its link-local GID, which every port has. */
OURS(a_port_with_no_ip_address_of_its_own_connects, "sockets")
{
    open_on_sockets();
    need("IN_LAB");
    OK(system("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad &&"
              "ip link add bare type veth peer name bare-peer && ip link set bare-peer up &&"
              "ip link set bare up && rdma link add rxe8 type rxe netdev bare"));
    UNTIL(system("ip -6 address show bare | grep -v tentative | grep -q fe80") == 0);
    setenv("DAPL_SCM_NETDEV", "lo", 1);
    setenv("DATRAIL_MULTIPATH", "off", 1);
    struct side a = new_side(open_named("ofa-v2-rxe8-1")), b = new_side(a.adapter);

    EQUAL(((struct sockaddr_in *)a.adapter->attr.ia_address_ptr)->sin_addr.s_addr, htonl(INADDR_LOOPBACK));
    join(&a, &b);
    fill(a.memory.bytes, MESSAGE, 1);
    OK(WRITE(a, MESSAGE, REMOTE(b.memory, 0, MESSAGE), 1, 0));
    EXPECT_DTO(a.sent, 1, SUCCESS);
    CHECK(holds(b.memory.bytes, MESSAGE, 1));
    close_adapter(a.adapter);
    OK(system("ip link delete bare"));
}
