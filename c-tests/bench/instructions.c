/* 8-byte operations between two endpoints of the adapter TEST_IA, for callgrind to count. With
 * DATRAIL_MULTIPATH set, some are counted again after a striped write, and after a failover.
 *
 *   instructions [ENDPOINTS [LMRS]]    how many the EVD and the PZ have; both default to 1
 */
#include "counting.h"
#include "fixture.h"
#include "real_verbs.h"

#include <dat2/datrail.h>

enum { STRIPED = 1 << 18 };

static struct side a, b;
static DAT_RETURN failures;
static struct ibv_qp *_Atomic first_qp;

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp *created = REAL(ibv_create_qp)(domain, attr);

    if (!first_qp)
        first_qp = created;
    return created;
}

/* Instructions in `main` are not counted, so this is inlined there. */
static inline __attribute__((always_inline)) void finish(DAT_EVD_HANDLE evd, int count)
{
    DAT_EVENT event;

    AWAIT_COMPLETIONS(count);
    for (int i = 0; i < count; i++) {
        POLL_UNTIL(dat_evd_dequeue(evd, &event) == DAT_SUCCESS);
        failures |= event.event_data.dto_completion_event_data.status;
    }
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

static void await_two_paths(int primary)
{
    static int calls;
    DATRAIL_PATH paths[2];
    DAT_COUNT count;

    /* The function is looked up at run time, because stock lacks it. */
    __typeof__(datrail_query_paths) *query = dlsym(RTLD_DEFAULT, "datrail_query_paths");

    for (int end = 0; end < 2; end++)
        UNTIL(query(end ? b.ep : a.ep, 2, paths, &count) == DAT_SUCCESS && count == 2 &&
              paths[0].is_up && paths[1].is_up && paths[primary].is_lead);
    /* The PSN self-test of each device runs on a worker, whose instructions would be counted.
     * The dat_ia_query in these calls waits for it. */
    if (!calls++) {
        open_adapter();
        open_named(need("TEST_SECOND_IA"));
    }
    sleep(1);
}

static void stripe(void)
{
    struct buffer large = new_buffer(a.adapter, 2 * STRIPED);

    OK(dat_ep_post_rdma_write(a.ep, 1, LOCAL(large, 0, STRIPED), COOKIE(0), REMOTE(large, STRIPED, STRIPED), 0));
    EXPECT_DTO(a.sent, 0, SUCCESS);
    await_two_paths(0);
}

static void fail_over(void)
{
    OK(REAL(ibv_modify_qp)(first_qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 0, 0));
    EXPECT_DTO(a.sent, 0, SUCCESS);
    await_two_paths(1);
}

int main(int argc, char **argv)
{
    connected_pair(&a, &b);
    add_endpoints(argc > 1 ? atoi(argv[1]) - 1 : 0);
    for (int i = 1; argc > 2 && i < atoi(argv[2]); i++)
        OK(dat_lmr_create(a.adapter->ia, DAT_MEM_TYPE_VIRTUAL,
                          (DAT_REGION_DESCRIPTION){.for_va = a.memory.bytes}, 8, a.adapter->pz,
                          ALL_ACCESS, VA_TYPE_ARGUMENT &(DAT_LMR_HANDLE){0}, NULL, NULL, NULL, NULL));
    if (getenv("DATRAIL_MULTIPATH"))
        await_two_paths(0);
    DAT_LMR_TRIPLET *from = LOCAL(a.memory, 0, 8), *to = LOCAL(b.memory, 0, 8);
    DAT_RMR_TRIPLET *remote = REMOTE(b.memory, 0, 8);
    DAT_LMR_TRIPLET pieces[4];
    DAT_EVENT event;

    for (int i = 0; i < COUNT(pieces); i++)
        pieces[i] = *LOCAL(a.memory, 4 * i, 2);

#define WRITE_FROM(count, list, flags) failures |= dat_ep_post_rdma_write(a.ep, count, list, COOKIE(i), remote, flags)
#define WRITES EACH_OPERATION WRITE_FROM(1, from, 0); finish(a.sent, OPERATIONS)
#define EMPTY EACH_OPERATION failures |= dat_evd_dequeue(a.sent, &event) ^ DAT_QUEUE_EMPTY
#define RECEIVES EACH_OPERATION failures |= dat_ep_post_recv(b.ep, 1, to, COOKIE(i), 0)
#define SENDS EACH_OPERATION failures |= dat_ep_post_send(a.ep, 1, from, COOKIE(i), 0); finish(a.sent, OPERATIONS)

    COUNTED("write", WRITES);
    COUNTED("fenced", EACH_OPERATION WRITE_FROM(1, from, DAT_COMPLETION_BARRIER_FENCE_FLAG);
            finish(a.sent, OPERATIONS));
    COUNTED("segments", EACH_OPERATION WRITE_FROM(COUNT(pieces), pieces, 0); finish(a.sent, OPERATIONS));
    COUNTED("alone", EACH_OPERATION { WRITE_FROM(1, from, 0); finish(a.sent, 1); });
    COUNTED("read", EACH_OPERATION failures |= dat_ep_post_rdma_read(a.ep, 1, from, COOKIE(i), remote, 0);
            finish(a.sent, OPERATIONS));
    COUNTED("send", UNCOUNTED(RECEIVES); SENDS; UNCOUNTED(EACH_OPERATION next_event(b.received)));
    COUNTED("receive", RECEIVES;
            UNCOUNTED(EACH_OPERATION OK(SEND(a, 0, 8, 0, 0)); EACH_OPERATION next_event(a.sent));
            finish(b.received, OPERATIONS));
    COUNTED("empty", EMPTY);
    if (getenv("DATRAIL_MULTIPATH")) {
        stripe();
        COUNTED("write-after-striping", WRITES);
        COUNTED("empty-after-striping", EMPTY);
        fail_over();
        COUNTED("write-after-failover", WRITES);
        COUNTED("empty-after-failover", EMPTY);
    }
    OK(failures);
    /* Closing thousands of endpoints would take minutes. */
    _exit(0);
}
