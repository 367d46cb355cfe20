/* Which netdevs become rails, and how rails that come or change later are picked up. */
#include "hosts.h"

enum { LARGE = 1 << 20 };

static struct side side;
static struct card peer;

static void connect_hosts(void)
{
    meet();
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    peer = swap_cards(&side, 0);
    OK(is_server() ? dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL)
                   : connect_with_flags(&side, &peer, DAT_CONNECT_MULTIPATH_FLAG));
    EXPECT_CONNECTION(side, ESTABLISHED);
}

static int path_count(void)
{
    DAT_COUNT count;

    OK(datrail_query_paths(side.ep, 0, NULL, &count));
    return count;
}

static void write_large(void)
{
    OK(WRITE(side, LARGE, REMOTE(peer.memory, 0, LARGE), 1, 0));
    EXPECT_DTO(side.sent, 1, SUCCESS);
}

/* The active side pairs all rails at once, so a second path that is up shows that it has. */
static void expect_paths(int count)
{
    UNTIL(paths_up(&side) >= count);
    EQUAL(path_count(), count);
    meet();
}

/* A bridge has a carrier only with a port that has one, as while a container runs. */
static void add_bridge(int number, const char *last_byte)
{
    run_on(BOTH,
           "ip link add name docker%1$d type bridge; ip link add name port%1$d type veth peer name guest%1$d;"
           "ip address add 172.%1$d.0.%2$s/16 dev docker%1$d; ip link set port%1$d master docker%1$d up;"
           "ip link set guest%1$d up; ip link set docker%1$d up",
           number, last_byte);
}

static void await_bridge(int number)
{
    run_on(BOTH, "until ip link show docker%d | grep -q 'state UP'; do sleep 0.01; done", number);
}

TEST(container_bridges_are_no_rails_and_push_out_no_port)
{
    for (int number = 16; number < 24 && !is_server(); number++)
        add_bridge(number, number % 2 ? "1" : "$HOST");
    if (!is_server()) {
        await_bridge(23);
        add_rail(2);
    }
    connect_hosts();
    expect_paths(3);
}

TEST(a_bridge_is_a_rail_if_it_is_named)
{
    if (!is_server())
        run_on(BOTH, "ip address flush dev rail1; ip link add name br0 type bridge; ip link set rail1 master br0;"
                     "ip address add 198.18.1.$HOST/24 dev br0; ip link set br0 up");
    setenv("DATRAIL_RAILS", "br0", 1);
    connect_hosts();
    expect_paths(2);
}

TEST(an_address_that_both_hosts_have_is_no_rail)
{
    if (!is_server()) {
        add_rail(2);
        run_on(BOTH, "ip address flush dev rail2; ip address add 169.254.3.1/24 dev rail2");
    }
    connect_hosts();
    expect_paths(2);
}

TEST(further_addresses_of_a_port_are_no_further_rails)
{
    if (!is_server())
        run_on(BOTH, "ip address add 198.18.7.$HOST/24 dev rail0 label rail0:1;"
                     "ip address add 198.18.8.$HOST/24 dev rail1; ip address add 198.18.9.$HOST/24 dev rail1 label rail1:1");
    connect_hosts();
    expect_paths(2);
}

static unsigned long long bytes_sent_on(int rail)
{
    unsigned long long bytes;
    char path[64];

    snprintf(path, sizeof path, "/sys/class/net/rail%d/statistics/tx_bytes", rail);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%llu", &bytes) == 1);
    fclose(file);
    return bytes;
}

TEST(rails_in_one_subnet_use_their_own_ports)
{
    if (!is_server())
        run_on(BOTH, "ip address flush dev rail1; ip address add 198.18.0.1$HOST/24 dev rail1");
    connect_hosts();
    expect_paths(2);
    write_until_it_uses(&side, 1, REMOTE(peer.memory, 0, LARGE));
    for (int rail = 0; rail < 2; rail++)
        CHECK(bytes_sent_on(rail) >= path_of(&side, rail).traffic.bytes_out);
    meet();
    if (!is_server())
        filter_rail(0, "drop");
    meet();
    write_large();
    meet();
}

static void join_later(enum host host)
{
    if (!is_server())
        run_on(host, "ip link set rail1 down");
    connect_hosts();
    write_large();
    EQUAL(paths_up(&side), 1);
    meet();
    if (!is_server())
        run_on(host, "ip link set rail1 up");
    expect_paths(2);
    write_until_it_uses(&side, 1, REMOTE(peer.memory, 0, LARGE));
    meet();
}

TEST(a_rail_with_no_carrier_joins_when_it_comes_up)
{
    join_later(SERVER);
}

TEST(a_rail_that_is_switched_off_joins_when_it_comes_up)
{
    join_later(CLIENT);
}

/* Both sides have had the rkeys of the region before there was a third rail. */
TEST(a_rail_that_is_plugged_in_later_carries_known_regions)
{
    connect_hosts();
    expect_paths(2);
    write_until_it_uses(&side, 1, REMOTE(peer.memory, 0, LARGE));
    meet();
    if (!is_server())
        add_rail(2);
    expect_paths(3);
    write_until_it_uses(&side, 2, REMOTE(peer.memory, 0, LARGE));
    meet();
}

TEST(a_rail_whose_address_changes_is_joined_at_the_new_one)
{
    connect_hosts();
    expect_paths(2);
    if (!is_server())
        run_on(BOTH, "ip address flush dev rail1; ip address add 198.18.5.$HOST/24 dev rail1");
    UNTIL(strncmp(path_of(&side, 1).remote_address, "198.18.5.", 9) == 0 && path_of(&side, 1).is_up);
    EQUAL(path_count(), 2);
    write_until_it_uses(&side, 1, REMOTE(peer.memory, 0, LARGE));
    meet();
}

TEST(a_firewall_on_the_join_ports_leaves_one_path_up_and_one_warning)
{
    static const char warning[] = "no firewall blocks ports 20000 to 31999";
    static char log[1 << 12];

    capture_log("warn");
    for (int rail = 0; rail < 2 && !is_server(); rail++)
        filter_rail(rail, "tcp dport 20000-31999 drop");
    connect_hosts();
    write_large();
    CHECK(path_of(&side, 0).is_up && path_of(&side, 0).is_lead);
    if (!is_server()) {
        UNTIL(log_has(warning));
        /* A hiccup must not cost the only path, which could not be joined again. */
        set_fault(0, DROPS_ALL);
        OK(WRITE(side, MESSAGE, REMOTE(peer.memory, 0, MESSAGE), 2, 0));
        sleep(1);
        run_on(SERVER, "nft 'flush chain inet faults rail0; add rule inet faults rail0 tcp dport 20000-31999 drop'");
        EXPECT_DTO(side.sent, 2, SUCCESS);
        CHECK(pread(STDERR_FILENO, log, sizeof log - 1, 0) > 0);
        CHECK(strchr(log, '\n') == strrchr(log, '\n'));
    }
    meet();
}
