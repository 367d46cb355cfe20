/* The device of rail 1 is removed and added again, as by a reload of its driver. */
#include "traffic.h"

enum { LARGE = 1 << 19 };

static void prepare(void)
{
    if (is_on_tcp())
        skip("TCP has no device");
    need("IN_LAB");
    if (access("/sys/module/removable", F_OK) != 0)
        skip("the lab could not build removable.ko");
    /* The removal of the primary path's device would break the connection. With these settings, neither
     * a measurement nor a busy host moves that path to rail 1. */
    setenv("DATRAIL_SCHEDULING", "equal", 1);
    setenv("DATRAIL_PATH_TIMEOUT", "5000", 1);
}

static void remove_and_add(struct side *side, bool is_own_device)
{
    meet();
    if (is_own_device)
        OK(system("rdma link delete rxe1"));
    UNTIL(!path_of(side, 1).is_up);
    meet();
    if (is_own_device)
        OK(system("rdma link add rxe1 type rxe netdev rail1"));
    UNTIL(path_of(side, 1).is_up);
}

static void each_side_in_turn(struct side *side)
{
    int descriptors = 0;

    for (int round = 0; round < 3; round++) {
        remove_and_add(side, is_server() == round % 2);
        heal(side, 1);
        descriptors = descriptors ?: entries_in("/proc/self/fd");
    }
    /* The client's second removal leaves no more open than its first. */
    UNTIL(is_server() || entries_in("/proc/self/fd") <= descriptors);
    meet();
}

TEST(exact_while_a_device_is_removed_and_returns)
{
    prepare();
    run_traffic(each_side_in_turn);
}

TEST(an_rmr_outlives_a_device_that_is_removed)
{
    DAT_RMR_HANDLE rmr;

    prepare();
    struct side side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    struct card peer = connect_on_all_rails(&side);
    struct buffer window = side.memory, theirs;

    OK(dat_rmr_create_for_ep(side.adapter->pz, &rmr));
    OK(dat_rmr_bind(rmr, window.lmr, LOCAL(window, 0, LARGE), DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, side.ep,
                    COOKIE(0), 0, &window.remote_key));
    OK(EXPECT(side.sent, DAT_RMR_BIND_COMPLETION_EVENT).rmr_completion_event_data.status);
    exchange(&window, &theirs, sizeof window);
    remove_and_add(&side, is_server());
    if (!is_server()) {
        write_until_it_uses(&side, 1, REMOTE(peer.memory, 0, LARGE));
        fill(side.memory.bytes, LARGE, 1);
        OK(WRITE(side, LARGE, REMOTE(theirs, 0, LARGE), 1, 0));
        EXPECT_DTO(side.sent, 1, SUCCESS);
    }
    meet();
    CHECK(holds(side.memory.bytes, LARGE, 1));
}
