/* What the library asks of libibverbs, and from which thread. These functions stand in for it. */
#include "hooks.h"
#include "real_verbs.h"

#include <dat2/datrail.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdatomic.h>

#pragma weak datrail_query_paths

enum { VECTORS = 4, PARTITION = 0x8002 };

static atomic_int creations, creations_held, service_levels[2], routes;
static atomic_bool holds_creations, fails_creations, has_vectors, has_partitions, has_tiny_queues;
static atomic_int failing_route = -1, routes_in_partition;
static atomic_bool owes_migration;
static struct ibv_qp_attr to_receive, to_send;
static int queues_on[VECTORS];
static struct ibv_context *_Atomic last_context;
static struct ibv_qp *_Atomic last_sender;
static atomic_int polls_until_acknowledged;
static atomic_bool is_flushed_early;
static struct ibv_qp *_Atomic held_at_destruction;
static atomic_bool is_destruction_held;
static atomic_bool checks_registrations;
static void *programs_buffers[2];
static atomic_int own_registrations, partial_pages;

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr)
{
    /* Held calls are released in reverse order, so the first QP is created last. */
    int place = holds_creations ? creations_held++ : -1;

    UNTIL(place < 0 || (!holds_creations && creations_held == place + 1));
    struct ibv_qp *made = fails_creations ? NULL : REAL(ibv_create_qp)(domain, attr);
    creations++;
    creations_held -= place >= 0;
    if (fails_creations)
        errno = ENOMEM;
    return made;
}

int ibv_destroy_qp(struct ibv_qp *queue_pair)
{
    if (queue_pair == held_at_destruction) {
        is_destruction_held = true;
        UNTIL(!held_at_destruction);
    }
    return REAL(ibv_destroy_qp)(queue_pair);
}

int ibv_modify_qp(struct ibv_qp *queue_pair, struct ibv_qp_attr *attr, int mask)
{
    struct ibv_qp_attr passed_on = *attr;

    /* Soft-RoCE has only one P_Key, so index 0 is passed on, and qp_context records that the QP
     * asked for another. */
    if (has_partitions && (mask & IBV_QP_PKEY_INDEX)) {
        queue_pair->qp_context = attr->pkey_index ? queue_pair : NULL;
        passed_on.pkey_index = 0;
    }
    if (mask & IBV_QP_AV) {
        int route = routes++;

        service_levels[route % 2] = attr->ah_attr.sl;
        routes_in_partition += queue_pair->qp_context != NULL;
        if (route == failing_route)
            return errno = ETIMEDOUT;
    }
    if (attr->qp_state == IBV_QPS_RTR || attr->qp_state == IBV_QPS_RTS)
        *(attr->qp_state == IBV_QPS_RTR ? &to_receive : &to_send) = *attr;
    if (attr->qp_state == IBV_QPS_ERR && queue_pair == last_sender && polls_until_acknowledged > 0)
        is_flushed_early = true;
    return REAL(ibv_modify_qp)(queue_pair, &passed_on, mask);
}

#undef ibv_reg_mr
struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t size, int access)
{
    if (checks_registrations && start != programs_buffers[0] && start != programs_buffers[1]) {
        own_registrations++;
        partial_pages += ((uintptr_t)start | size) % getpagesize() != 0;
    }
    return REAL(ibv_reg_mr)(domain, start, size, access);
}

#undef ibv_query_port
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    int code = REAL(ibv_query_port)(context, port, attr);

    ((struct ibv_port_attr *)attr)->pkey_tbl_len += has_partitions;
    return code;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    *key = htons(PARTITION);
    return has_partitions && index == 1 ? 0 : REAL(ibv_query_pkey)(context, port, index, key);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    *event = (struct ibv_async_event){.event_type = IBV_EVENT_PATH_MIG};
    return atomic_exchange(&owes_migration, false) ? 0 : REAL(ibv_get_async_event)(context, event);
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (event->event_type != IBV_EVENT_PATH_MIG)
        REAL(ibv_ack_async_event)(event);
}

int ibv_resize_cq(struct ibv_cq *queue, int depth)
{
    return has_tiny_queues ? 0 : REAL(ibv_resize_cq)(queue, depth);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *data,
                             struct ibv_comp_channel *channel, int vector)
{
    last_context = context;
    if (has_vectors) {
        context->num_comp_vectors = VECTORS;
        queues_on[vector]++;
        vector = 0;
    }
    return REAL(ibv_create_cq)(context, has_tiny_queues ? 1 : depth, data, channel, vector);
}

static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
static _Thread_local bool holds_posts, refuses_posts;
static atomic_bool is_post_held;

static int post_send(struct ibv_qp *queue_pair, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    if (holds_posts) {
        is_post_held = true;
        UNTIL(!is_post_held);
    }
    errno = 0;
    *refused = work;
    last_sender = queue_pair;
    return refuses_posts ? ENOMEM : real_post_send(queue_pair, work, refused);
}

static int (*real_poll_cq)(struct ibv_cq *, int, struct ibv_wc *);

static int poll_cq(struct ibv_cq *queue, int room, struct ibv_wc *entries)
{
    if (polls_until_acknowledged == 0 || !last_sender || queue != last_sender->send_cq)
        return real_poll_cq(queue, room, entries);
    polls_until_acknowledged--;
    return 0;
}

static struct adapter *open_one_path_on_verbs(void)
{
    if (is_on_tcp())
        skip("TCP has no driver");
    unsetenv("DATRAIL_MULTIPATH");
    return open_adapter();
}

OURS(connects_overlap_in_the_background_and_leave_in_order, "set-up")
{
    struct adapter *adapter = open_one_path_on_verbs();
    struct listener listener = listen_anywhere(adapter);
    struct side sides[4], passive;
    DAT_CR_HANDLE request = NULL;
    DAT_CR_PARAM param;

    holds_creations = true;
    for (int i = 0; i < COUNT(sides); i++) {
        sides[i] = new_side(adapter);
        OK(connect_locally(&sides[i], listener.qualifier, sizeof i, &i));
        UNTIL(creations_held == i + 1);
    }
    holds_creations = false;
    for (int i = 0; i < COUNT(sides); i++) {
        OK(dat_cr_query(request = next_request(adapter), DAT_CR_FIELD_ALL, &param));
        EQUAL(*(int *)param.private_data, i);
    }
    holds_creations = true;
    passive = new_side(adapter);
    OK(dat_cr_accept(request, passive.ep, 0, NULL));
    UNTIL(creations_held == 1);
    OK(RECEIVE(passive, 0, 8, 1));
    holds_creations = false;
    EXPECT_CONNECTION(sides[3], ESTABLISHED);
    OK(SEND(sides[3], 0, 8, 1, 0));
    EXPECT_DTO(passive.received, 1, SUCCESS);
}

OURS(an_endpoint_can_give_up_before_it_has_its_queue_pair, "set-up")
{
    holds_creations = true;
    struct side side = new_side(open_one_path_on_verbs());

    OK(RECEIVE(side, 0, 8, 1));
    OK(connect_locally(&side, listen_anywhere(side.adapter).qualifier, 0, NULL));
    UNTIL(creations_held == 1);
    OK(dat_ep_disconnect(side.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(side, DISCONNECTED);
    EXPECT_DTO(side.received, 1, ERR_FLUSHED);
    holds_creations = false;
    OK(dat_ep_reset(side.ep));
    struct side other = new_side(side.adapter);
    join(&side, &other);
    EXPECT_EMPTY(side.adapter->requests);
}

OURS(a_queue_pair_that_cannot_be_made_is_a_connection_event, "set-up")
{
    /* On iWARP the refusal of a request looks like the lack of a listener, and would be retried. */
    if (open_one_path_on_verbs()->is_iwarp)
        setenv("DATRAIL_LISTENER_WAIT", "0", 1);
    fails_creations = true;
    struct side a = new_side(open_one_path_on_verbs());
    struct listener listener = listen_anywhere(a.adapter);

    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    EXPECT_CONNECTION(a, NON_PEER_REJECTED);
    fails_creations = false;
    OK(dat_ep_reset(a.ep));
    OK(connect_locally(&a, listener.qualifier, 0, NULL));
    DAT_CR_HANDLE request = next_request(a.adapter);
    fails_creations = true;
    struct side b = new_side(a.adapter);
    OK(RECEIVE(b, 0, 8, 1));
    OK(dat_cr_accept(request, b.ep, 0, NULL));
    EXPECT_CONNECTION(b, ACCEPT_COMPLETION_ERROR);
    EXPECT_DTO(b.received, 1, ERR_FLUSHED);
    EXPECT_CONNECTION(a, NON_PEER_REJECTED);
}

OURS(a_queue_pair_is_made_ahead_and_used_unless_its_endpoint_changes, "set-up")
{
    struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter);

    UNTIL(creations == 2);
    OK(dat_ep_modify(b.ep, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS,
                     &(DAT_EP_PARAM){.ep_attr.max_recv_dtos = 300}));
    join(&a, &b);
    EQUAL(creations, 3);
    for (int i = 0; i < 300; i++)
        OK(RECEIVE(b, 0, 8, i));
}

OURS(queues_are_spread_over_the_completion_vectors, "waiting")
{
    has_vectors = true;
    for (int used = VECTORS; used > 0; used -= 2) {
        setenv("DATRAIL_COMPLETION_VECTORS", used == VECTORS ? "0" : "2", 1);
        struct adapter *adapter = open_one_path_on_verbs();

        new_evd(adapter, 1, DAT_EVD_DTO_FLAG);
        memset(queues_on, 0, sizeof queues_on);
        for (int i = 0; i < 8; i++)
            new_evd(adapter, 1, DAT_EVD_DTO_FLAG);
        for (int vector = 0; vector < VECTORS; vector++)
            EQUAL(queues_on[vector], vector < used ? 8 / used : 0);
    }
}

OURS(both_ends_take_the_service_level_of_the_class, "qos")
{
    DAT_EP_ATTR attr = attributes(4);

    setenv("DATRAIL_QOS_MAP", "premium:96:5", 1);
    attr.qos = DAT_QOS_PREMIUM;
    struct side a = new_side_with(open_one_path_on_verbs(), &attr), b = new_side(a.adapter);
    if (a.adapter->is_iwarp)
        skip("an iWARP QP has no address vector");
    join(&a, &b);
    CHECK(routes == 2 && service_levels[0] == 5 && service_levels[1] == 5);
}

static void *write_slowly(void *argument)
{
    struct side *side = argument;

    holds_posts = true;
    OK(dat_ep_post_rdma_write(side->ep, 0, NULL, COOKIE(1), NULL, 0));
    return NULL;
}

OURS(a_thread_inside_a_post_holds_up_no_other_endpoint, "threads")
{
    struct side a = new_side(open_one_path_on_verbs()), b = a;
    pthread_t thread;

    b.connection = new_evd(a.adapter, 8, DAT_EVD_CONNECTION_FLAG);
    OK(dat_ep_create(a.adapter->ia, a.adapter->pz, b.received, b.sent, b.connection, NULL, &b.ep));
    join(&a, &b);
    real_post_send = last_context->ops.post_send;
    last_context->ops.post_send = post_send;
    OK(pthread_create(&thread, NULL, write_slowly, &a));
    UNTIL(is_post_held);
    OK(WRITE(b, 8, REMOTE(a.memory, 8, 8), 2, 0));
    EXPECT_DTO(b.sent, 2, SUCCESS);
    is_post_held = false;
    OK(pthread_join(thread, NULL));
    EXPECT_DTO(a.sent, 1, SUCCESS);
}

OURS(a_post_that_the_driver_refuses_fails_and_takes_no_slot, "arguments")
{
    DAT_EP_ATTR attr = attributes(2);
    struct side a = new_side_with(open_one_path_on_verbs(), &attr), b = new_side(a.adapter);

    join(&a, &b);
    real_post_send = last_context->ops.post_send;
    last_context->ops.post_send = post_send;
    OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 1, 0));
    refuses_posts = true;
    FAILS_WITH(WRITE(a, 8, REMOTE(b.memory, 0, 8), 2, 0), DAT_INSUFFICIENT_RESOURCES);
    refuses_posts = false;
    OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 3, 0));
    FAILS_WITH(WRITE(a, 8, REMOTE(b.memory, 0, 8), 4, 0), DAT_INSUFFICIENT_RESOURCES);
    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_DTO(a.sent, 3, SUCCESS);
}

OURS(a_dreq_that_overtakes_an_acknowledgement_flushes_nothing, "events")
{
    struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter);

    join(&a, &b);
    real_post_send = last_context->ops.post_send;
    real_poll_cq = last_context->ops.poll_cq;
    last_context->ops.post_send = post_send;
    last_context->ops.poll_cq = poll_cq;
    polls_until_acknowledged = 3;
    OK(RECEIVE(a, 0, 8, 1));
    OK(SEND(b, 0, 8, 2, 0));
    EXPECT_DTO(a.received, 1, SUCCESS);
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(b, DISCONNECTED);
    CHECK(!is_flushed_early);
    EXPECT_DTO(b.sent, 2, SUCCESS);
}

/* Has `active` disconnect, and returns while the library is destroying the QP of `passive`. */
static void hold_the_passive_sides_close(struct side *active, struct side *passive)
{
    join(active, passive);
    real_post_send = last_context->ops.post_send;
    last_context->ops.post_send = post_send;
    OK(WRITE(*passive, 8, REMOTE(active->memory, 0, 8), 1, 0));
    EXPECT_DTO(passive->sent, 1, SUCCESS);
    OK(RECEIVE(*passive, 0, 8, 2));
    held_at_destruction = last_sender;
    OK(dat_ep_disconnect(active->ep, DAT_CLOSE_ABRUPT_FLAG));
    UNTIL(is_destruction_held);
}

OURS(a_slow_close_holds_up_no_other_connection, "set-up")
{
    struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter);
    struct side c = new_side(a.adapter), d = new_side(a.adapter);

    OK(connect_locally(&c, listen_anywhere(a.adapter).qualifier, 0, NULL));
    DAT_CR_HANDLE request = next_request(a.adapter);
    hold_the_passive_sides_close(&a, &b);
    OK(dat_cr_accept(request, d.ep, 0, NULL));
    EXPECT_CONNECTION(c, ESTABLISHED);
    EXPECT_CONNECTION(d, ESTABLISHED);
    EXPECT_EMPTY(b.connection);
    held_at_destruction = NULL;
    /* A call that depends on the state waits for the close, and for all of its events. */
    EQUAL(state_of(b.ep), DAT_EP_STATE_DISCONNECTED);
    OK(dat_evd_dequeue(b.received, &(DAT_EVENT){0}));
    OK(dat_evd_dequeue(b.connection, &(DAT_EVENT){0}));
}

OURS(a_slow_close_is_reported_before_the_same_hosts_next_request, "events")
{
    struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter), c = new_side(a.adapter);
    DAT_UINT64 before, now;

    hold_the_passive_sides_close(&a, &b);
    OK(dat_ib_query_counters(a.adapter->ia, DCNT_IA_SP_CR, &before, 0));
    OK(connect_locally(&c, listen_anywhere(a.adapter).qualifier, 0, NULL));
    UNTIL(dat_ib_query_counters(a.adapter->ia, DCNT_IA_SP_CR, &now, 0) == DAT_SUCCESS && now > before);
    EXPECT_EMPTY(a.adapter->requests);
    held_at_destruction = NULL;
    next_request(a.adapter);
    OK(dat_evd_dequeue(b.connection, &(DAT_EVENT){0}));
}

OURS(an_endpoint_that_is_seen_disconnected_has_its_event_despite_a_slow_close, "events")
{
    struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter);
    struct side c = new_side(a.adapter), d = new_side(a.adapter);

    join(&c, &d);
    hold_the_passive_sides_close(&a, &b);
    OK(dat_ep_disconnect(c.ep, DAT_CLOSE_ABRUPT_FLAG));
    OK(dat_evd_dequeue(c.connection, &(DAT_EVENT){0}));
    UNTIL(state_of(d.ep) == DAT_EP_STATE_DISCONNECTED);
    OK(dat_evd_dequeue(d.connection, &(DAT_EVENT){0}));
    held_at_destruction = NULL;
}

TEST(stocks_variables_reach_the_queue_pair)
{
    const char *variables[] = {"DAPL_IB_SL=3",      "DAPL_IB_MTU=512",  "DAPL_IB_PKEY=0xffff",
                               "DAPL_ACK_TIMER=21", "DAPL_ACK_RETRY=5", "DAPL_RNR_TIMER=9",
                               "DAPL_RNR_RETRY=6",  "DAPL_HOP_LIMIT=33", "DAPL_TCLASS=96"};

    if (!is_on_sockets())
        skip("they are for the socket manager");
    for (int i = 0; i < COUNT(variables); i++)
        putenv((char *)variables[i]);
    struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter);
    join(&a, &b);
    CHECK(to_receive.ah_attr.sl == 3 && to_receive.path_mtu == IBV_MTU_512);
    CHECK(to_receive.ah_attr.grh.hop_limit == 33 && to_receive.ah_attr.grh.traffic_class == 96);
    CHECK(to_send.timeout == 21 && to_send.retry_cnt == 5);
    CHECK(to_receive.min_rnr_timer == 9 && to_send.rnr_retry == 6);
}

OURS(a_queue_pair_that_finds_no_route_is_not_established, "set-up")
{
    struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter);

    if (a.adapter->is_iwarp)
        skip("an iWARP QP has no address vector");
    /* Fails the first transition to RTR, which is that of the passive side. */
    failing_route = 1;
    OK(connect_locally(&a, listen_anywhere(a.adapter).qualifier, 0, NULL));
    OK(dat_cr_accept(next_request(a.adapter), b.ep, 0, NULL));
    EXPECT_CONNECTION(a, UNREACHABLE);
    EXPECT_CONNECTION(b, ACCEPT_COMPLETION_ERROR);
}

OURS(a_failed_queue_is_reported_to_a_full_async_evd_and_a_migration_is_not, "devices")
{
    struct side a = new_side(open_one_path_on_verbs());
    DAT_EVD_HANDLE full = new_evd(a.adapter, 1, DAT_EVD_SOFTWARE_FLAG);
    int overflows = -1;

    has_tiny_queues = true;
    struct side b = new_side(a.adapter);
    join(&a, &b);
    while (++overflows <= 8)
        dat_evd_post_se(full, &(DAT_EVENT){.event_number = DAT_SOFTWARE_EVENT});
    owes_migration = true;
    /* These posts are not checked, since they may fail once the CQ has. */
    for (int i = 0; i < 16; i++)
        WRITE(b, 8, REMOTE(a.memory, 0, 8), i, 0);
    UNTIL(!owes_migration);
    for (int i = 0; i <= 8; i++)
        EQUAL(EXPECT(a.adapter->async, DAT_ASYNC_ERROR_EVD_OVERFLOW).asynch_error_event_data.dat_handle,
              i < 8 ? full : b.sent);
}

OURS(the_gid_is_routable_unless_a_setting_names_another, "sockets")
{
    need("IN_LAB");
    if (!is_on_sockets())
        skip("rdma_cm chooses its own");
    for (int is_named = 0; is_named < 2; is_named++) {
        if (is_named)
            setenv("DATRAIL_GID_INDEX", "0", 1);
        struct side a = new_side(open_one_path_on_verbs()), b = new_side(a.adapter);
        struct in6_addr *gid = (struct in6_addr *)&to_receive.ah_attr.grh.dgid;

        join(&a, &b);
        EQUAL(to_receive.ah_attr.grh.sgid_index == 0, is_named);
        CHECK(is_named ? IN6_IS_ADDR_LINKLOCAL(gid) : IN6_IS_ADDR_V4MAPPED(gid));
    }
}

OURS(every_path_is_in_the_partition, "sockets")
{
    DATRAIL_PATH paths[2];
    DAT_COUNT count;
    struct side a, b;

    need("IN_LAB");
    if (!is_on_sockets())
        skip("for rdma_cm, the netdev gives the partition");
    has_partitions = true;
    setenv("DAPL_IB_PKEY", "0x8002", 1);
    setenv("DATRAIL_MULTIPATH", "always", 1);
    setenv("DATRAIL_EXTRA_PATHS", "eager", 1);
    connected_pair(&a, &b);
    UNTIL(!datrail_query_paths(a.ep, 2, paths, &count) && count == 2 && paths[0].is_up && paths[1].is_up);
    close_adapter(a.adapter);
    CHECK(routes >= 8);
    EQUAL(routes_in_partition, routes);
}

/* In its fork-safe mode, libibverbs keeps every page of an MR from a child. */
OURS(the_librarys_own_mrs_are_whole_pages, "forks")
{
    struct side a, b;

    if (is_on_tcp())
        skip("TCP pins no page");
    /* The MRs of the hooks' registration cache would be counted as the library's. */
    cache_is_on = false;
    setenv("DATRAIL_MULTIPATH", "always", 1);
    setenv("DATRAIL_EXTRA_PATHS", "eager", 1);
    a = new_side(open_adapter());
    if (a.adapter->is_iwarp)
        skip("iWARP has no multipath, for which the library registers memory");
    b = new_side(a.adapter);
    programs_buffers[0] = a.memory.bytes;
    programs_buffers[1] = b.memory.bytes;
    checks_registrations = true;
    join(&a, &b);
    /* The receive buffers of each side's control QP, a probe buffer, and that of the self-test. */
    UNTIL(own_registrations >= 4);
    EQUAL(partial_pages, 0);
}

OURS(windows_are_offered_if_the_driver_can_allocate_one, "rmrs")
{
    struct adapter *adapter = open_one_path_on_verbs();

    new_evd(adapter, 1, DAT_EVD_DTO_FLAG);
    struct ibv_pd *domain = REAL(ibv_alloc_pd)(last_context);
    struct ibv_mw *window = ibv_alloc_mw(domain, IBV_MW_TYPE_2);

    EQUAL(adapter->provider.rmr_scope_supported == DAT_RMR_SCOPE_ANY, window != NULL);
    if (window)
        OK(ibv_dealloc_mw(window));
    OK(REAL(ibv_dealloc_pd)(domain));
}
