/* Sends, receives, reads, writes and the extensions. */
#include "fixture.h"

static struct side a, b;

TEST(messages_of_every_size_arrive_whole)
{
    static const int sizes[] = {1, 7, 8, 63, 64, 65, 200, 257, 4096, 4097, BUFFER};

    connected_pair(&a, &b);
    for (int i = 0; i < COUNT(sizes); i++) {
        fill(a.memory.bytes, sizes[i], i);
        OK(RECEIVE(b, 0, BUFFER, i));
        OK(SEND(a, 0, sizes[i], i, 0));
        DAT_DTO_COMPLETION_EVENT_DATA got = EXPECT_DTO(b.received, i, SUCCESS);
        CHECK(got.ep_handle == b.ep && got.transfered_length == (unsigned)sizes[i]);
        EQUAL(EXPECT_DTO(a.sent, i, SUCCESS).transfered_length, sizes[i]);
        CHECK(holds(b.memory.bytes, sizes[i], i));
    }
}

TEST(segments_are_gathered_and_scattered_in_order)
{
    unsigned char joined[700];

    connected_pair(&a, &b);
    fill(joined, sizeof joined, 1);
    memcpy(a.memory.bytes + 5000, joined, 100);
    memcpy(a.memory.bytes, joined + 100, 600);
    DAT_LMR_TRIPLET from[] = {*LOCAL(a.memory, 5000, 100), *LOCAL(a.memory, 0, 600)};
    DAT_LMR_TRIPLET to[] = {*LOCAL(b.memory, 9000, 3), *LOCAL(b.memory, 0, 690),
                            *LOCAL(b.memory, 2000, 500)};
    OK(dat_ep_post_recv(b.ep, 3, to, COOKIE(1), 0));
    OK(dat_ep_post_send(a.ep, 2, from, COOKIE(1), 0));
    memset(from, 0xFF, sizeof from);
    EQUAL(EXPECT_DTO(b.received, 1, SUCCESS).transfered_length, 700);
    CHECK(!memcmp(b.memory.bytes + 9000, joined, 3) && !memcmp(b.memory.bytes, joined + 3, 690));
    CHECK(!memcmp(b.memory.bytes + 2000, joined + 693, 7) && is_zero(b.memory.bytes + 2007, 493));
}

TEST(empty_operations_need_no_memory)
{
    connected_pair(&a, &b);
    /* Soft-iWARP refuses a receive that has no segment. */
    OK(is_soft_iwarp(b.adapter) ? RECEIVE(b, 0, 8, 1) : dat_ep_post_recv(b.ep, 0, NULL, COOKIE(1), 0));
    OK(dat_ep_post_rdma_write(a.ep, 0, NULL, COOKIE(1), NULL, 0));
    OK(dat_ep_post_rdma_read(a.ep, 0, NULL, COOKIE(2), NULL, 0));
    OK(dat_ep_post_send(a.ep, 0, NULL, COOKIE(3), 0));
    for (int i = 1; i <= 3; i++)
        EXPECT_DTO(a.sent, i, SUCCESS);
    EQUAL(EXPECT_DTO(b.received, 1, SUCCESS).transfered_length, 0);
}

TEST(a_send_waits_for_a_receive_and_holds_up_nothing_else)
{
    connected_pair(&a, &b);
    need_rnr_retry(a.adapter);
    fill(a.memory.bytes, MESSAGE, 1);
    fill(a.memory.bytes + MESSAGE, 8, 2);
    OK(SEND(a, 0, MESSAGE, 1, 0));
    OK(SEND(a, MESSAGE, 8, 2, 0));
    /* The second send was inline, so its buffer may be overwritten already. */
    memset(a.memory.bytes + MESSAGE, 0, 8);
    OK(READ(b, 100, REMOTE(a.memory, 0, 100), 3));
    EXPECT_DTO(b.sent, 3, SUCCESS);
    EXPECT_EMPTY(a.sent);
    for (int i = 1; i <= 2; i++) {
        OK(RECEIVE(b, 0, MESSAGE, i));
        CHECK(holds(b.memory.bytes, EXPECT_DTO(b.received, i, SUCCESS).transfered_length, i));
        EXPECT_DTO(a.sent, i, SUCCESS);
    }
}

TEST(a_large_write_can_be_read_back)
{
    enum { SIZE = 6 << 20 };

    connected_pair(&a, &b);
    struct buffer target = new_buffer(b.adapter, SIZE), back = new_buffer(a.adapter, SIZE);
    a.memory = new_buffer(a.adapter, SIZE);
    fill(a.memory.bytes, SIZE, 1);
    OK(WRITE(a, SIZE, REMOTE(target, 0, SIZE), 1, 0));
    OK(dat_ep_post_rdma_read(a.ep, 1, LOCAL(back, 0, SIZE), COOKIE(2), REMOTE(target, 0, SIZE), 0));
    EQUAL(EXPECT_DTO(a.sent, 1, SUCCESS).transfered_length, SIZE);
    EXPECT_DTO(a.sent, 2, SUCCESS);
    CHECK(holds(back.bytes, SIZE, 1));
}

TEST(a_read_completes_before_a_later_write)
{
    enum { SIZE = 1 << 20 };

    connected_pair(&a, &b);
    struct buffer source = new_buffer(b.adapter, SIZE), copy = new_buffer(a.adapter, SIZE);
    for (int round = 0; round < 5; round++) {
        OK(dat_ep_post_rdma_read(a.ep, 1, LOCAL(copy, 0, SIZE), COOKIE(1), REMOTE(source, 0, SIZE), 0));
        OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 2, 0));
        EXPECT_DTO(a.sent, 1, SUCCESS);
        EXPECT_DTO(a.sent, 2, SUCCESS);
    }
}

TEST(a_write_lands_tail_last_while_nobody_calls)
{
    connected_pair(&a, &b);
    for (int i = 0; i < 20; i++) {
        int size = 1 + i * 3001;

        memset(b.memory.bytes, 0, size);
        fill(a.memory.bytes, size, i);
        OK(WRITE(a, size, REMOTE(b.memory, 0, size), i, 0));
        while (!__atomic_load_n(&b.memory.bytes[size - 1], __ATOMIC_ACQUIRE))
            sched_yield();
        CHECK(holds(b.memory.bytes, size, i));
        EXPECT_DTO(a.sent, i, SUCCESS);
    }
}

TEST(a_fence_holds_a_write_behind_a_read)
{
    enum { SIZE = 1 << 20 };

    connected_pair(&a, &b);
    struct buffer source = new_buffer(b.adapter, SIZE), copy = new_buffer(b.adapter, SIZE);
    a.memory = new_buffer(a.adapter, SIZE);
    fill(source.bytes, SIZE, 1);
    OK(READ(a, SIZE, REMOTE(source, 0, SIZE), 1));
    OK(WRITE(a, SIZE, REMOTE(copy, 0, SIZE), 2, DAT_COMPLETION_BARRIER_FENCE_FLAG));
    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_DTO(a.sent, 2, SUCCESS);
    EXPECT_WRITTEN(a, copy.bytes, SIZE, 1);
}

TEST(suppressed_requests_keep_their_slots_until_a_later_completion)
{
    DAT_EP_ATTR attr = attributes(4);

    a = new_side_with(open_adapter(), &attr);
    b = new_side(a.adapter);
    join(&a, &b);
    for (int round = 0; round < 10; round++) {
        for (int i = 0; i < 4; i++)
            OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), i, i < 3 ? DAT_COMPLETION_SUPPRESS_FLAG : 0));
        FAILS(WRITE(a, 8, REMOTE(b.memory, 0, 8), 4, 0), DAT_INSUFFICIENT_RESOURCES,
              DAT_RESOURCE_MEMORY);
        EXPECT_DTO(a.sent, 3, SUCCESS);
    }
    EXPECT_EMPTY(a.sent);
}

TEST(a_short_receive_fails_both_ends)
{
    connected_pair(&a, &b);
    OK(RECEIVE(b, 0, 100, 1));
    OK(SEND(a, 0, MESSAGE, 2, 0));
    EXPECT_REFUSED(a, 2, ERR_REMOTE_RESPONDER);
    EXPECT_FAULT(b, b.received, ERR_LOCAL_LENGTH, ERR_LOCAL_EP);
    UNTIL(state_of(b.ep) == DAT_EP_STATE_DISCONNECTED);
}

OURS(a_refused_post_changes_nothing, "arguments")
{
    static DAT_LMR_TRIPLET many[600];

    connected_pair(&a, &b);
    FAILS_WITH(dat_ep_post_send(a.ep, COUNT(many), many, COOKIE(0), 0), DAT_INVALID_PARAMETER);
    FAILS_WITH(dat_ep_post_recv(a.ep, COUNT(many), many, COOKIE(0), 0), DAT_INVALID_PARAMETER);
    FAILS(dat_ep_post_send(a.ep, -1, many, COOKIE(0), 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_ep_post_send(a.ep, 1, NULL, COOKIE(0), 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    FAILS(WRITE(a, 8, NULL, 0, 0), DAT_INVALID_PARAMETER, DAT_INVALID_ARG5);
    FAILS_WITH(dat_ib_post_fetch_and_add(a.ep, 1, LOCAL(a.memory, 0, 8), COOKIE(0),
                                         REMOTE(b.memory, 1, 8), 0),
               DAT_INVALID_PARAMETER);
    OK(READ(a, 8, REMOTE(b.memory, 0, 8), 1));
    EQUAL(EXPECT_DTO(a.sent, 1, SUCCESS).operation, DAT_DTO_RDMA_READ);
}

static DAT_IB_EXTENSION_EVENT_DATA extension_event(DAT_EVD_HANDLE evd, int operation, int length)
{
    DAT_EVENT event = next_event(evd);
    DAT_DTO_COMPLETION_EVENT_DATA *dto = &event.event_data.dto_completion_event_data;
    DAT_IB_EXTENSION_EVENT_DATA data;

    EQUAL(event.event_number, DAT_IB_DTO_EVENT);
    EQUAL(dto->status, DAT_DTO_SUCCESS);
    EQUAL(dto->operation, operation);
    if (length)
        EQUAL(dto->transfered_length, length);
    memcpy(&data, event.event_extension_data, sizeof data);
    EQUAL(data.status, DAT_OP_SUCCESS);
    return data;
}

TEST(immediate_data_consumes_a_receive)
{
    connected_pair(&a, &b);
    need_extensions(a.adapter);
    fill(a.memory.bytes, MESSAGE, 1);
    OK(dat_ep_post_recv(b.ep, 0, NULL, COOKIE(1), 0));
    OK(dat_ib_post_rdma_write_immed(a.ep, 1, LOCAL(a.memory, 0, MESSAGE), COOKIE(1),
                                    REMOTE(b.memory, 0, MESSAGE), 0x11223344, 0));
    DAT_IB_EXTENSION_EVENT_DATA got = extension_event(b.received, DAT_IB_DTO_RECV_IMMED, MESSAGE);
    CHECK(got.type == DAT_IB_RDMA_WRITE_IMMED_DATA && got.val.immed.data == 0x11223344);
    CHECK(holds(b.memory.bytes, MESSAGE, 1));
    EQUAL(extension_event(a.sent, DAT_IB_DTO_RDMA_WRITE_IMMED, MESSAGE).type,
          DAT_IB_RDMA_WRITE_IMMED);
}

TEST(atomics_return_the_old_value)
{
    connected_pair(&a, &b);
    need_extensions(a.adapter);
    uint64_t *old = (uint64_t *)a.memory.bytes, *word = (uint64_t *)b.memory.bytes;
    DAT_LMR_TRIPLET *local = LOCAL(a.memory, 0, 8);
    DAT_RMR_TRIPLET *remote = REMOTE(b.memory, 0, 8);

    *word = 40;
    OK(dat_ib_post_fetch_and_add(a.ep, 1ull << 40, local, COOKIE(1), remote, 0));
    EQUAL(extension_event(a.sent, DAT_IB_DTO_FETCH_ADD, 0).type, DAT_IB_FETCH_AND_ADD);
    CHECK(*old == 40 && *word == 40 + (1ull << 40));
    OK(dat_ib_post_cmp_and_swap(a.ep, 40, 7, local, COOKIE(2), remote, 0));
    EQUAL(extension_event(a.sent, DAT_IB_DTO_CMP_SWAP, 0).type, DAT_IB_CMP_AND_SWAP);
    EQUAL(*old, *word);
    OK(dat_ib_post_cmp_and_swap(a.ep, *old, 7, local, COOKIE(3), remote, 0));
    extension_event(a.sent, DAT_IB_DTO_CMP_SWAP, 0);
    EQUAL(*word, 7);
}

enum { THREADS = 4, POSTS = 500 };

static void *post_many(void *thread)
{
    for (int i = 0; i < POSTS; i++) {
        DAT_RETURN code;

        UNTIL(DAT_GET_TYPE(code = WRITE(a, 8, REMOTE(b.memory, 0, 8), (uintptr_t)thread * POSTS + i,
                                        0)) != DAT_INSUFFICIENT_RESOURCES);
        OK(code);
    }
    return NULL;
}

OURS(threads_share_an_endpoint, "threads")
{
    pthread_t threads[THREADS];
    int completed[THREADS] = {0};

    connected_pair(&a, &b);
    for (uintptr_t i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, post_many, (void *)i));
    for (int i = 0; i < THREADS * POSTS; i++) {
        uint64_t cookie = next_event(a.sent).event_data.dto_completion_event_data.user_cookie.as_64;
        EQUAL(cookie % POSTS, completed[cookie / POSTS]++);
    }
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
}

/* Receives come late and one at a time, so sends are held up again and again, with reads and
 * writes queued between them. */
static void *mixed_traffic(void *argument)
{
    enum { ROUNDS = 30, BURST = 4, SLOT = 8192 };
    struct side *own = argument, *peer = own == &a ? &b : &a;
    struct buffer from = new_buffer(own->adapter, BURST * SLOT), back = new_buffer(own->adapter, SLOT);

    for (int round = 0; round < ROUNDS; round++) {
        int size = 1 + round * 277;

        for (int i = 0; i < BURST; i++) {
            fill(from.bytes + i * SLOT, size, round + i);
            OK(dat_ep_post_rdma_write(own->ep, 1, LOCAL(from, i * SLOT, size), COOKIE(0),
                                      REMOTE(peer->memory, SLOT, size),
                                      DAT_COMPLETION_SUPPRESS_FLAG));
            OK(dat_ep_post_send(own->ep, 1, LOCAL(from, i * SLOT, size), COOKIE(i), 0));
        }
        OK(dat_ep_post_rdma_read(own->ep, 1, LOCAL(back, 0, size), COOKIE(BURST),
                                 REMOTE(peer->memory, SLOT, size), 0));
        for (int i = 0; i < BURST; i++) {
            OK(RECEIVE(*own, 0, SLOT, i));
            EQUAL(EXPECT_DTO(own->received, i, SUCCESS).transfered_length, size);
            CHECK(holds(own->memory.bytes, size, round + i));
        }
        for (int i = 0; i <= BURST; i++)
            EXPECT_DTO(own->sent, i, SUCCESS);
        CHECK(holds(back.bytes, size, round + BURST - 1));
    }
    return NULL;
}

OURS(mixed_traffic_keeps_its_order_both_ways, "threads")
{
    pthread_t other;

    connected_pair(&a, &b);
    need_rnr_retry(a.adapter);
    OK(pthread_create(&other, NULL, mixed_traffic, &b));
    mixed_traffic(&a);
    OK(pthread_join(other, NULL));
}
