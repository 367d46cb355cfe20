/* Makes multipath connections; see rails.h. */
#include "rails.h"

DAT_RETURN connect_with_flags(struct side *side, struct card *peer, DAT_CONNECT_FLAGS flags)
{
    return dat_ep_connect(side->ep, (DAT_IA_ADDRESS_PTR)&peer->address, peer->qualifier, FOR_EVER,
                          0, NULL, DAT_QOS_BEST_EFFORT, flags);
}

struct card connect_on_all_rails(struct side *side)
{
    int rails = rail_count();

    mend_rails();
    struct card peer = swap_cards(side, 0);

    OK(is_server() ? dat_cr_accept(next_request(side->adapter), side->ep, 0, NULL)
                   : connect_with_flags(side, &peer, DAT_CONNECT_MULTIPATH_FLAG));
    EXPECT_CONNECTION(*side, ESTABLISHED);
    UNTIL(paths_up(side) >= rails);
    meet();
    return peer;
}

DATRAIL_PATH path_of(struct side *side, int rail)
{
    DATRAIL_PATH paths[MAX_PATHS];
    DAT_COUNT count;

    OK(datrail_query_paths(side->ep, MAX_PATHS, paths, &count));
    CHECK(rail < count);
    return paths[rail];
}

int paths_up(struct side *side)
{
    DATRAIL_PATH paths[MAX_PATHS];
    DAT_COUNT count, up = 0;

    OK(datrail_query_paths(side->ep, MAX_PATHS, paths, &count));
    while (count-- > 0)
        up += paths[count].is_up;
    return up;
}

uint64_t failovers(struct side *side, int rail)
{
    return path_of(side, rail).traffic.failovers;
}

void write_until_it_uses(struct side *side, int rail, DAT_RMR_TRIPLET *target)
{
    uint64_t before = path_of(side, rail).traffic.bytes_out;

    while (path_of(side, rail).traffic.bytes_out == before) {
        OK(WRITE(*side, target->segment_length, target, 1, 0));
        EXPECT_DTO(side->sent, 1, SUCCESS);
    }
}

bool await_failover(struct side *side, int rail, uint64_t before)
{
    /* The library counts a failover at most 500 ms after it has noticed the loss. */
    double end = seconds() + 3;

    UNTIL(failovers(side, rail) > before || seconds() > end);
    return failovers(side, rail) > before;
}

void heal(struct side *side, int rail)
{
    set_fault(rail, HEALTHY);
    UNTIL(path_of(side, rail).is_up);
    uint64_t before = path_of(side, rail).traffic.bytes_out;
    UNTIL(path_of(side, rail).traffic.bytes_out > before + 50000);
}

void settle(struct side *side)
{
    UNTIL(path_of(side, 0).is_lead && paths_up(side) == rail_count());
}

void cut(struct side *side, int rail, enum fault fault)
{
    for (;;) {
        uint64_t before = failovers(side, rail);

        set_fault(rail, fault);
        UNTIL(!path_of(side, rail).is_up || failovers(side, rail) > before);
        if (await_failover(side, rail, before))
            return;
        printf("the fault found rail %d out of use, and is repeated\n", rail);
        heal(side, rail);
    }
}
