/* Endpoints that take their receives from an SRQ. `run_crowd` keeps the ledger of those. */
#include "crowd.h"

enum { CONNECTIONS = 4, LARGE = 1 << 20 };

static struct crowd connect_on_an_srq(int paths)
{
    struct crowd crowd = new_crowd(open_adapter(), CONNECTIONS, true);

    connect_crowd(&crowd, DAT_CONNECT_MULTIPATH_FLAG);
    for (int i = 0; i < CONNECTIONS; i++)
        UNTIL(paths_up(member(&crowd, i)) == paths);
    return crowd;
}

static void await_primary_paths(struct crowd *crowd, int rail)
{
    for (int i = 0; i < CONNECTIONS; i++)
        UNTIL(path_of(member(crowd, i), rail).is_lead);
    await_answers();
}

static void rail_0_fails_again_and_again(struct crowd *crowd)
{
    static const enum fault faults[] = {DROPS_ALL, DROPS_ACKNOWLEDGEMENTS, DROPS_LARGE_PACKETS, NO_CARRIER};

    for (int i = 0; i < COUNT(faults); i++) {
        set_fault(0, faults[i]);
        await_primary_paths(crowd, 1);
        set_fault(0, HEALTHY);
        await_primary_paths(crowd, 0);
    }
}

/* Each receive that the SRQ has lost would leave one message of these without any. */
static void check_that_the_srq_is_whole(struct crowd *crowd)
{
    DAT_SRQ_PARAM srq;
    int filled = 0;

    OK(dat_srq_query(crowd->srq, DAT_SRQ_FIELD_ALL, &srq));
    EQUAL(srq.outstanding_dto_count, srq.max_recv_dtos);
    for (int i = 0; i < srq.max_recv_dtos; i++)
        OK(SEND(*member(crowd, 0), 0, 8, 0, DAT_COMPLETION_SUPPRESS_FLAG));
    while (filled < srq.max_recv_dtos) {
        DAT_DTO_COMPLETION_EVENT_DATA dto = next_event(crowd->side.sent).event_data.dto_completion_event_data;

        EQUAL(dto.status, DAT_DTO_SUCCESS);
        filled += dto.operation == DAT_DTO_RECEIVE;
    }
    meet();
}

TEST(the_receives_of_an_srq_stay_exact_through_failovers)
{
    if (!is_on_tcp())
        skip("each of the lab's rails has a device of its own");
    struct crowd crowd = connect_on_an_srq(2);

    run_crowd(&crowd, CONNECTIONS, rail_0_fails_again_and_again);
    check_that_the_srq_is_whole(&crowd);
}

static void some_primary_path_moves(struct crowd *crowd)
{
    for (int i = 0; !path_of(member(crowd, i), 1).is_lead; i = (i + 1) % CONNECTIONS)
        usleep(1000);
    await_answers();
}

/* A second address on rail 0 stands for a second port of its device. */
TEST(the_receives_of_an_srq_follow_the_primary_path_within_a_device)
{
    char address[32], command[128];

    if (is_on_tcp())
        skip("TCP has no devices");
    need("IN_LAB");
    snprintf(address, sizeof address, "198.18.100.%d", is_server() ? 1 : 2);
    snprintf(command, sizeof command, "ip address add %s/24 dev rail0", address);
    OK(system(command));
    setenv("DATRAIL_RAILS", address, 1);
    setenv("DATRAIL_PRIMARY", "spread", 1);
    meet();
    struct crowd crowd = connect_on_an_srq(2);

    run_crowd(&crowd, CONNECTIONS, some_primary_path_moves);
    check_that_the_srq_is_whole(&crowd);
    close_adapter(crowd.side.adapter);
    meet();
    snprintf(command, sizeof command, "ip address delete %s/24 dev rail0", address);
    OK(system(command));
}

static void each_rail_fails_for_a_while(struct crowd *crowd)
{
    for (int rail = 1; rail >= 0; rail--) {
        set_fault(rail, DROPS_ALL);
        for (int i = 0; i < CONNECTIONS; i++)
            UNTIL(!path_of(member(crowd, i), rail).is_up);
        if (rail == 1)
            await_answers();
        for (int i = 0; i < CONNECTIONS; i++)
            CHECK(!path_of(member(crowd, i), 1).is_lead);
        set_fault(rail, HEALTHY);
        for (int i = 0; i < CONNECTIONS; i++)
            UNTIL(paths_up(member(crowd, i)) == 2);
        await_answers();
    }
}

TEST(an_srq_keeps_the_primary_path_on_its_device_and_writes_use_the_others)
{
    if (is_on_tcp())
        skip("TCP has no devices");
    struct crowd crowd = connect_on_an_srq(2);
    struct side *side = member(&crowd, 0);

    side->memory = new_buffer(side->adapter, LARGE);
    struct buffer theirs;
    exchange(&side->memory, &theirs, sizeof theirs);
    if (!is_server())
        write_until_it_uses(side, 1, REMOTE(theirs, 0, LARGE));
    run_crowd(&crowd, CONNECTIONS, each_rail_fails_for_a_while);
    check_that_the_srq_is_whole(&crowd);
}
