/* A rail that passes heartbeats and drops large packets, as behind a switch without jumbo frames. */
#include "rails.h"

enum { LARGE = 1 << 19 };

static struct side side;
static struct card peer;

static void write_large(void)
{
    OK(WRITE(side, LARGE, REMOTE(peer.memory, 0, LARGE), 0, 0));
    EXPECT_DTO(side.sent, 0, SUCCESS);
}

TEST(a_rail_that_drops_large_packets_stays_out_until_it_carries_them)
{
    capture_log("warn");
    unsetenv("DATRAIL_DEMOTION_LIMIT");
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    peer = connect_on_all_rails(&side);
    if (!is_server()) {
        set_fault(1, DROPS_LARGE_PACKETS);
        while (!log_has("Check the MTU"))
            write_large();
        uint64_t before = path_of(&side, 1).traffic.bytes_out;
        while (!log_has("is demoted, and stays out 2s"))
            write_large();
        EQUAL(path_of(&side, 1).traffic.bytes_out, before);
        EQUAL(failovers(&side, 1), 1);
        CHECK(!path_of(&side, 1).is_up);

        set_fault(1, HEALTHY);
        write_until_it_uses(&side, 1, REMOTE(peer.memory, 0, LARGE));
    }
    meet();
}
