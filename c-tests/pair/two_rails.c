/* One IA on each of two ports, with traffic on both at once. */
#include "peer.h"

enum { WRITES = 32 };

static bool read_number(const char *path, unsigned long long *number)
{
    FILE *file = fopen(path, "r");
    bool is_read = file && fscanf(file, "%llu", number) == 1;

    if (file)
        fclose(file);
    return is_read;
}

/* Hardware bypasses its netdev, and counts on the port instead, in words of four bytes. */
static unsigned long long bytes_sent(struct adapter *adapter, const char *netdev)
{
    unsigned long long count;
    char path[400];

    snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/%s/counters/port_xmit_data",
             adapter->attr.adapter_name, provider_value(&adapter->provider, "DAT_IB_PORT_NUMBER"));
    if (read_number(path, &count))
        return count * 4;
    snprintf(path, sizeof path, "/sys/class/net/%s/statistics/tx_bytes", netdev);
    CHECK(read_number(path, &count));
    return count;
}

TEST(two_ias_carry_data_on_two_rails)
{
    const char *netdevs[] = {need("TEST_NETDEV"), need("TEST_SECOND_NETDEV")};
    struct side sides[] = {new_side(open_adapter()), new_side(open_named(need("TEST_SECOND_IA")))};
    unsigned long long before[2];
    struct buffer sources[2];
    struct card peers[2];

    for (int rail = 0; rail < 2; rail++) {
        sources[rail] = new_buffer(sides[rail].adapter, BUFFER);
        fill(sources[rail].bytes, BUFFER, rail);
        peers[rail] = connect_to_peer(&sides[rail]);
        before[rail] = bytes_sent(sides[rail].adapter, netdevs[rail]);
    }
    for (int i = 0; i < WRITES; i++) {
        for (int rail = 0; rail < 2; rail++)
            OK(dat_ep_post_rdma_write(sides[rail].ep, 1, LOCAL(sources[rail], 0, BUFFER), COOKIE(i),
                                      REMOTE(peers[rail].memory, 0, BUFFER), 0));
        for (int rail = 0; rail < 2; rail++)
            EXPECT_DTO(sides[rail].sent, i, SUCCESS);
    }
    meet();
    for (int rail = 0; rail < 2; rail++) {
        CHECK(holds(sides[rail].memory.bytes, BUFFER, rail));
        CHECK(bytes_sent(sides[rail].adapter, netdevs[rail]) - before[rail] >= WRITES * BUFFER);
    }
}
