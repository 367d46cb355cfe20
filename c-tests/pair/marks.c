/* The type-of-service bytes that each class puts on the wire, in both directions. */
#include "peer.h"

static void expect_mark(DAT_QOS asked, DAT_QOS own_attribute, DAT_QOS peer_attribute, int out, int back)
{
    DAT_EP_ATTR attr = attributes(4);
    static int round;

    if (!is_on_tcp())
        need("IN_LAB");
    if (on_stock || strcmp(need("TEST_PEER_LIBRARY"), "stock") == 0)
        skip("it needs this library at both ends");
    attr.qos = is_server() ? peer_attribute : own_attribute;
    struct side side = new_side_with(open_adapter(), &attr);
    struct card peer = swap_cards(&side, 0);
    OK(is_server() ? dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL)
                   : dat_ep_connect(side.ep, (DAT_IA_ADDRESS_PTR)&peer.address, peer.qualifier,
                                    FOR_EVER, 0, NULL, asked, 0));
    EXPECT_CONNECTION(side, ESTABLISHED);
    int capture = open_capture(need("TEST_NETDEV"));
    int size = sprintf((char *)side.memory.bytes, "round %d of node %d", round++, !is_server());
    OK(WRITE(side, size, REMOTE(peer.memory, MESSAGE, size), 1, 0));
    EXPECT_DTO(side.sent, 1, SUCCESS);
    EQUAL(next_mark(capture, (char *)side.memory.bytes), is_server() ? back : out);
    close(capture);
    meet();
    close_adapter(side.adapter);
}

TEST(each_class_marks_both_directions)
{
    expect_mark(DAT_QOS_BEST_EFFORT, 0, 0, 0, 0);
    expect_mark(DAT_QOS_HIGH_THROUGHPUT, 0, 0, 40, 40);
    expect_mark(DAT_QOS_LOW_LATENCY, DAT_QOS_ECONOMY, DAT_QOS_ECONOMY, LOW_LATENCY_MARK, LOW_LATENCY_MARK);
    expect_mark(DAT_QOS_BEST_EFFORT, DAT_QOS_ECONOMY, 0, 32, 32);
    expect_mark(DAT_QOS_PREMIUM, 0, 0, 136, 136);
    expect_mark(DAT_QOS_BEST_EFFORT, 0, DAT_QOS_LOW_LATENCY, 0, LOW_LATENCY_MARK);
}

TEST(settings_give_the_default_class_and_its_mark)
{
    if (!is_server()) {
        setenv("DATRAIL_QOS", "economy", 1);
        setenv("DATRAIL_QOS_MAP", "economy:0x48", 1);
    }
    expect_mark(DAT_QOS_BEST_EFFORT, 0, 0, 0x48, 0x48);
}
