/* A plain connection and a multipath one go through the same seeded faults, with atomics in both
 * directions. `run_traffic` adds writes that the peer watches. The lab also runs this as irdma, which
 * cannot report what has landed, and has no atomics. */
#include "traffic.h"

#include <poll.h>
#include <stdatomic.h>

enum { FAULTS = 8, DEPTH = 4, COUNTER = 8 * DEPTH };

struct counter {
    struct side side;
    struct card peer;
    uint64_t posted, completed;
};

static atomic_bool have_faults_ended;

/* Each lasts from half of `path_timeout` to three times that. */
static void *cause_faults(void *unused)
{
    unsigned seed = getenv("TEST_SEED") ? atoi(getenv("TEST_SEED")) : 1;

    for (int i = 0; i < FAULTS; i++) {
        int rails = 1 + rand_r(&seed) % 3;
        enum fault fault = rand_r(&seed) % 3 ? DROPS_ALL : DROPS_ACKNOWLEDGEMENTS;

        for (int rail = 0; rail < 2; rail++)
            if (rails & 1 << rail)
                set_fault(rail, fault);
        usleep(300000 + rand_r(&seed) % 1500000);
        for (int rail = 0; rail < 2; rail++)
            if (rails & 1 << rail)
                set_fault(rail, HEALTHY);
        await_progress();
    }
    have_faults_ended = true;
    return unused;
}

/* The atomic with number n must find n in the peer's counter. With no atomics, a write stores n + 1. */
static void count_up(struct counter *counter, bool posts)
{
    struct side *side = &counter->side;
    uint64_t *slots = (uint64_t *)side->memory.bytes;
    bool writes = !has_atomics(side->adapter);
    DAT_EVENT event;

    for (; posts && counter->posted < counter->completed + DEPTH; counter->posted++) {
        DAT_LMR_TRIPLET *slot = LOCAL(side->memory, counter->posted % DEPTH * 8, 8);
        DAT_RMR_TRIPLET *target = REMOTE(counter->peer.memory, COUNTER, 8);

        slots[counter->posted % DEPTH] = counter->posted + 1;
        OK(writes ? dat_ep_post_rdma_write(side->ep, 1, slot, COOKIE(counter->posted), target, 0)
                  : dat_ib_post_fetch_and_add(side->ep, 1, slot, COOKIE(counter->posted), target, 0));
    }
    for (; dat_evd_dequeue(side->sent, &event) == DAT_SUCCESS; counter->completed++) {
        EQUAL(event.event_data.dto_completion_event_data.status, DAT_DTO_SUCCESS);
        EQUAL(slots[counter->completed % DEPTH], counter->completed + writes);
    }
}

static bool goes_on(void)
{
    /* The client's `exchange` below tells the server that the faults are over. */
    return is_server() ? poll(&(struct pollfd){peer_socket(), POLLIN, 0}, 1, 0) == 0 : !have_faults_ended;
}

static void count_through_faults(struct side *busy)
{
    struct counter counters[] = {{.side = new_side(busy->adapter)}, {.side = new_side(busy->adapter)}};
    pthread_t faults;

    counters[0].peer = connect_to_peer(&counters[0].side);
    counters[1].peer = connect_on_all_rails(&counters[1].side);
    if (!is_server())
        OK(pthread_create(&faults, NULL, cause_faults, NULL));
    for (; goes_on(); usleep(5000))
        for (int i = 0; i < 2; i++)
            count_up(&counters[i], true);
    for (int i = 0; i < 2; i++) {
        uint64_t theirs;

        for (; counters[i].completed < counters[i].posted; usleep(1000))
            count_up(&counters[i], false);
        exchange(&counters[i].completed, &theirs, sizeof theirs);
        EQUAL(*(uint64_t *)(counters[i].side.memory.bytes + COUNTER), theirs);
        EXPECT_EMPTY(counters[i].side.connection);
    }
    CHECK(path_of(&counters[1].side, 0).traffic.failovers > 0);
    if (!is_server())
        OK(pthread_join(faults, NULL));
    meet();
}

TEST(multipath_survives_what_a_plain_connection_survives)
{
    run_traffic(count_through_faults);
}
