/* Many connections with verified messages; see crowd.h. The client asks, and the server answers. */
#include "crowd.h"

#include <poll.h>
#include <stdatomic.h>
#include <sys/resource.h>

/* Every other message has several packets, so that a fault can cut it. */
enum { WINDOW = 2, SLOT = 12 << 10, SHORT = 100 };

static struct crowd *crowd;
static int busy;

static struct ledger {
    uint32_t posted, completed;
    atomic_uint received;
} *ledgers;
/* How many messages an idle connection is to have carried. */
static atomic_uint idle_quota;
static atomic_bool is_stopping;
static bool *is_posted;

struct heading {
    uint32_t connection, number;
};

struct crowd new_crowd(struct adapter *adapter, int count, bool has_srq)
{
    struct crowd made = {.side = new_bare_side(adapter), .count = count, .eps = calloc(count, sizeof *made.eps)};
    struct rlimit files;

    OK(getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = files.rlim_max;
    OK(setrlimit(RLIMIT_NOFILE, &files));
    OK(dat_evd_resize(made.side.connection, count));
    OK(dat_evd_resize(made.side.sent, 512 + 2 * WINDOW * count));
    if (has_srq)
        OK(dat_srq_create(adapter->ia, adapter->pz, &(DAT_SRQ_ATTR){WINDOW * count, 1, 0}, &made.srq));
    mend_rails();
    made.peer = swap_cards(&made.side, 0);
    return made;
}

void connect_crowd(struct crowd *crowd, DAT_CONNECT_FLAGS flags)
{
    struct side *side = &crowd->side;
    struct adapter *adapter = side->adapter;
    DAT_EP_ATTR attr = attributes(16);

    for (int i = 0; i < crowd->count; i++) {
        OK(crowd->srq ? dat_ep_create_with_srq(adapter->ia, adapter->pz, side->sent, side->sent, side->connection,
                                               crowd->srq, &attr, &side->ep)
                      : dat_ep_create(adapter->ia, adapter->pz, side->sent, side->sent, side->connection, &attr,
                                      &side->ep));
        crowd->eps[i] = side->ep;
        OK(is_server() ? dat_cr_accept(next_request(adapter), side->ep, 0, NULL)
                       : connect_with_flags(side, &crowd->peer, flags));
        EXPECT_CONNECTION(*side, ESTABLISHED);
    }
}

struct side *member(struct crowd *crowd, int number)
{
    static __thread struct side side;

    side = crowd->side;
    side.ep = crowd->eps[number];
    return &side;
}

uint64_t total_failovers(struct crowd *crowd)
{
    DATRAIL_TRAFFIC total;

    OK(datrail_query_traffic(crowd->side.adapter->ia, &total));
    return total.failovers;
}

static struct buffer inbox, outbox;

static void post_receive(int slot)
{
    DAT_LMR_TRIPLET *buffer = LOCAL(inbox, (size_t)slot * SLOT, SLOT);

    is_posted[slot] = true;
    OK(crowd->srq ? dat_srq_post_recv(crowd->srq, 1, buffer, COOKIE(slot))
                  : dat_ep_post_recv(crowd->eps[slot / WINDOW], 1, buffer, COOKIE(slot), 0));
}

static int size_of(uint32_t number)
{
    return number % 2 ? SLOT : SHORT;
}

/* Posts messages until the connection has had `limit`, as far as it has buffers. */
static void send_up_to(int connection, uint32_t limit)
{
    struct ledger *ledger = &ledgers[connection];

    for (; ledger->posted < limit && ledger->posted < ledger->completed + WINDOW; ledger->posted++) {
        struct heading heading = {connection, ledger->posted};
        size_t offset = ((size_t)connection * WINDOW + heading.number % WINDOW) * SLOT;
        int size = size_of(heading.number);

        memcpy(outbox.bytes + offset, &heading, sizeof heading);
        fill(outbox.bytes + offset + sizeof heading, size - sizeof heading, connection + heading.number);
        OK(dat_ep_post_send(crowd->eps[connection], 1, LOCAL(outbox, offset, size), COOKIE(connection), 0));
    }
}

/* Returns the number of the message's connection. */
static int take_message(const DAT_DTO_COMPLETION_EVENT_DATA *dto)
{
    int slot = dto->user_cookie.as_64;
    unsigned char *bytes = inbox.bytes + (size_t)slot * SLOT;
    struct heading heading;

    CHECK(is_posted[slot]);
    is_posted[slot] = false;
    memcpy(&heading, bytes, sizeof heading);
    CHECK(heading.connection < (uint32_t)crowd->count && dto->ep_handle == crowd->eps[heading.connection]);
    EQUAL(heading.number, ledgers[heading.connection].received);
    EQUAL(dto->transfered_length, size_of(heading.number));
    CHECK(holds(bytes + sizeof heading, dto->transfered_length - sizeof heading, heading.connection + heading.number));
    memset(bytes, 0xff, sizeof heading);
    post_receive(slot);
    ledgers[heading.connection].received++;
    return heading.connection;
}

static void send_what_is_due(int connection, const uint32_t *last)
{
    uint32_t received = ledgers[connection].received;

    send_up_to(connection, is_server() ? received : last ? last[connection] : connection < busy ? received + WINDOW : idle_quota);
}

/* `last` is NULL, or on the client how many messages each connection is to have had at the end. */
static void step(const uint32_t *last)
{
    DAT_EVENT event;

    if (dat_evd_wait(crowd->side.sent, 10000, 1, &event, &(DAT_COUNT){0}) != DAT_SUCCESS)
        return;
    DAT_DTO_COMPLETION_EVENT_DATA *dto = &event.event_data.dto_completion_event_data;
    int connection = dto->user_cookie.as_64;

    EQUAL(dto->status, DAT_DTO_SUCCESS);
    if (dto->operation == DAT_DTO_RECEIVE)
        connection = take_message(dto);
    else
        ledgers[connection].completed++;
    send_what_is_due(connection, last);
}

static void *ask(void *unused)
{
    uint32_t *last = calloc(crowd->count, sizeof *last);

    for (unsigned quota = -1; !is_stopping; step(NULL)) {
        if (quota == idle_quota)
            continue;
        quota = idle_quota;
        for (int i = 0; i < crowd->count; i++)
            send_what_is_due(i, NULL);
    }
    for (int i = 0; i < crowd->count; i++)
        last[i] = ledgers[i].posted + 1;
    for (int i = 0; i < crowd->count; i++)
        send_what_is_due(i, last);
    for (int i = 0; i < crowd->count; i++)
        while (ledgers[i].received < last[i] || ledgers[i].completed < last[i])
            step(last);
    free(last);
    return unused;
}

void run_crowd(struct crowd *running, int busy_count, void (*script)(struct crowd *crowd))
{
    int slots = running->count * WINDOW;
    pthread_t asker;

    crowd = running;
    busy = busy_count;
    ledgers = calloc(crowd->count, sizeof *ledgers);
    is_posted = calloc(slots, sizeof *is_posted);
    inbox = new_buffer(crowd->side.adapter, (size_t)slots * SLOT);
    outbox = new_buffer(crowd->side.adapter, (size_t)slots * SLOT);
    for (int slot = 0; slot < slots; slot++)
        post_receive(slot);
    meet();
    if (is_server()) {
        /* The client's `meet` below tells the server that all is over. */
        while (poll(&(struct pollfd){peer_socket(), POLLIN, 0}, 1, 0) == 0)
            step(NULL);
    } else {
        OK(pthread_create(&asker, NULL, ask, NULL));
        script(crowd);
        is_stopping = true;
        OK(pthread_join(asker, NULL));
    }
    meet();
    EXPECT_EMPTY(crowd->side.connection);
}

static void await_received(int first, int end, uint32_t more)
{
    uint32_t *wanted = calloc(crowd->count, sizeof *wanted);

    for (int i = first; i < end; i++)
        wanted[i] = i < busy ? ledgers[i].received + more : idle_quota;
    for (int i = first; i < end; i++)
        UNTIL(ledgers[i].received >= wanted[i]);
    free(wanted);
}

void await_answers(void)
{
    await_received(0, busy, 3 * WINDOW);
}

void use_idle_connections(void)
{
    idle_quota++;
    await_received(busy, crowd->count, 0);
}
