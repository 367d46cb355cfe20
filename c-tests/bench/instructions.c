/* 8-byte operations between two endpoints of the adapter TEST_IA, for callgrind to count.
 *
 *   instructions [ENDPOINTS [LMRS]]    how many the EVD and the PZ have; both default to 1
 */
#include "counting.h"
#include "fixture.h"

#include <dat2/datrail.h>
#include <dlfcn.h>

static struct side a, b;
static DAT_RETURN failures;

static inline void finish(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event;

    AWAIT_COMPLETIONS;
    EACH_OPERATION
    failures |= dat_evd_dequeue(evd, &event) | event.event_data.dto_completion_event_data.status;
}

static void add_endpoints(int count)
{
    struct listener listener = listen_anywhere(a.adapter);
    DAT_EP_ATTR attr = attributes(1);
    /* Both ends of each connection count towards `count`, since valgrind cannot follow the mappings
     * of twice as many QPs. */
    struct side ends[] = {a, a};

    for (; count > 0; count -= 2) {
        for (struct side *end = ends; end < ends + 2; end++)
            OK(dat_ep_create(a.adapter->ia, a.adapter->pz, end->received, end->sent,
                             end->connection, &attr, &end->ep));
        OK(connect_locally(&ends[0], listener.qualifier, 0, NULL));
        OK(dat_cr_accept(next_request(a.adapter), ends[1].ep, 0, NULL));
        EXPECT_CONNECTION(a, ESTABLISHED);
        EXPECT_CONNECTION(a, ESTABLISHED);
    }
}

static void await_two_paths(void)
{
    DATRAIL_PATH paths[2];
    DAT_COUNT count;

    /* The function is looked up at run time, because stock lacks it. */
    __typeof__(datrail_query_paths) *query = dlsym(RTLD_DEFAULT, "datrail_query_paths");

    UNTIL(query(a.ep, 2, paths, &count) == DAT_SUCCESS && count == 2 &&
          paths[0].is_up && paths[1].is_up);
    sleep(1);
}

int main(int argc, char **argv)
{
    connected_pair(&a, &b);
    add_endpoints(argc > 1 ? atoi(argv[1]) - 1 : 0);
    for (int i = 1; argc > 2 && i < atoi(argv[2]); i++)
        OK(dat_lmr_create(a.adapter->ia, DAT_MEM_TYPE_VIRTUAL,
                          (DAT_REGION_DESCRIPTION){.for_va = a.memory.bytes}, 8, a.adapter->pz,
                          ALL_ACCESS, DAT_VA_TYPE_VA, &(DAT_LMR_HANDLE){0}, NULL, NULL, NULL, NULL));
    if (getenv("DATRAIL_MULTIPATH"))
        await_two_paths();
    DAT_LMR_TRIPLET *from = LOCAL(a.memory, 0, 8), *to = LOCAL(b.memory, 0, 8);
    DAT_RMR_TRIPLET *remote = REMOTE(b.memory, 0, 8);
    DAT_EVENT event;

    for (int round = 0; round < ROUNDS; round++) {
        COUNTED("write", round,
                EACH_OPERATION failures |= dat_ep_post_rdma_write(a.ep, 1, from, COOKIE(i), remote, 0);
                finish(a.sent));
        COUNTED("read", round,
                EACH_OPERATION failures |= dat_ep_post_rdma_read(a.ep, 1, from, COOKIE(i), remote, 0);
                finish(a.sent));
        COUNTED("receive-post", round,
                EACH_OPERATION failures |= dat_ep_post_recv(b.ep, 1, to, COOKIE(i), 0));
        COUNTED("send", round,
                EACH_OPERATION failures |= dat_ep_post_send(a.ep, 1, from, COOKIE(i), 0);
                finish(a.sent));
        COUNTED("receive-completion", round, finish(b.received));
        COUNTED("empty", round,
                EACH_OPERATION failures |= dat_evd_dequeue(a.sent, &event) ^ DAT_QUEUE_EMPTY);
    }
    OK(failures);
    /* Closing thousands of endpoints would take minutes. */
    _exit(0);
}
