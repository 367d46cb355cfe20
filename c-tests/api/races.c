/* Concurrent calls and random sequences of calls on the same objects. Valgrind and the counts here
 * check the outcome. */
#include "fixture.h"

#include <stdatomic.h>
#include <sys/mman.h>

static struct side a, b;
static atomic_int posted, completed;

static int rounds(int most)
{
    return getenv("UNDER_VALGRIND") || getenv("IN_LAB") ? most / 10 : most;
}

/* Fails the test unless `code` is a success, one of the types listed, or DAT_INVALID_HANDLE, which any
 * call gets once another thread has freed its object. Returns whether the object may still exist. */
#define GOES_ON(code, ...) goes_on(__LINE__, code, (DAT_RETURN[]){DAT_INVALID_HANDLE, ##__VA_ARGS__, DAT_SUCCESS})

/* The list `allowed` ends with DAT_SUCCESS. */
static bool goes_on(int line, DAT_RETURN code, const DAT_RETURN *allowed)
{
    DAT_RETURN type = DAT_GET_TYPE(code);

    while (*allowed != type && *allowed != DAT_SUCCESS)
        allowed++;
    if (*allowed == DAT_SUCCESS)
        check_equal(__FILE__, line, "the return code", code, DAT_SUCCESS);
    sched_yield();
    return type != DAT_INVALID_HANDLE && type != DAT_ABORT;
}

static void *post(void *argument)
{
    struct side *side = argument;
    DAT_RETURN code;
    int turn = 0;

    do {
        code = turn++ % 2 ? RECEIVE(*side, 0, MESSAGE, 0) : SEND(*side, 0, MESSAGE, 0, 0);
        posted += code == DAT_SUCCESS;
    } while (GOES_ON(code, DAT_INSUFFICIENT_RESOURCES) && turn < 300);
    return NULL;
}

static void *reap(void *evd)
{
    DAT_EVENT event;
    DAT_RETURN code;
    /* Only this EVD has two threads, of which one is refused while the other waits. */
    DAT_RETURN refusal = evd == a.sent ? DAT_INVALID_STATE : DAT_SUCCESS;

    for (bool waits = true;; waits = !waits) {
        code = waits ? dat_evd_wait(evd, FOR_EVER, 1, &event, &(DAT_COUNT){0}) : dat_evd_dequeue(evd, &event);
        completed += code == DAT_SUCCESS;
        if (!GOES_ON(code, waits ? DAT_ABORT : DAT_QUEUE_EMPTY, refusal))
            return NULL;
    }
}

static void *end(void *argument)
{
    struct side *side = argument;

    GOES_ON(dat_ep_disconnect(side->ep, rand() % 2));
    GOES_ON(dat_ep_free(side->ep));
    GOES_ON(dat_lmr_free(side->memory.lmr));
    return NULL;
}

OURS(posts_waits_frees_and_closes_race, "threads")
{
    for (int round = 0; round < rounds(200); round++) {
        pthread_t posters[4], reapers[5], enders[3];
        bool closes_early = round % 2;

        connected_pair(&a, &b);
        DAT_EVD_HANDLE evds[] = {a.sent, a.sent, a.received, b.sent, b.received};
        posted = completed = 0;
        for (int i = 0; i < COUNT(reapers); i++)
            OK(pthread_create(&reapers[i], NULL, reap, evds[i]));
        for (int i = 0; i < COUNT(posters); i++)
            OK(pthread_create(&posters[i], NULL, post, i % 2 ? &a : &b));
        usleep(round % 7 * 200);
        for (int i = 0; i < COUNT(enders); i++)
            OK(pthread_create(&enders[i], NULL, end, i % 2 ? &a : &b));
        if (closes_early)
            close_adapter(a.adapter);
        for (int i = 0; i < COUNT(enders); i++)
            OK(pthread_join(enders[i], NULL));
        for (int i = 0; i < COUNT(posters); i++)
            OK(pthread_join(posters[i], NULL));
        if (!closes_early) {
            UNTIL(completed >= posted);
            close_adapter(a.adapter);
        }
        for (int i = 0; i < COUNT(reapers); i++)
            OK(pthread_join(reapers[i], NULL));
        CHECK(closes_early ? completed <= posted : completed == posted);
        munmap(a.memory.bytes, BUFFER), munmap(b.memory.bytes, BUFFER);
    }
}

static struct listener listener;
static atomic_int clients_left;

static void *connect_again_and_again(void *argument)
{
    struct side *side = argument;

    for (int i = 0; i < rounds(150); i++) {
        OK(connect_locally(side, listener.qualifier, 0, NULL));
        if (next_event(side->connection).event_number == DAT_CONNECTION_EVENT_ESTABLISHED) {
            OK(dat_ep_disconnect(side->ep, i % 2));
            EXPECT_CONNECTION(*side, DISCONNECTED);
        }
        OK(dat_ep_reset(side->ep));
        EXPECT_EMPTY(side->connection);
    }
    clients_left--;
    return NULL;
}

OURS(each_attempt_ends_in_one_event_while_listeners_come_and_go, "events")
{
    struct side clients[3];
    pthread_t threads[COUNT(clients)];
    DAT_EVENT event;
    int accepted = 0, ended = 0;

    setenv("DATRAIL_LISTENER_WAIT", "4", 1);
    struct adapter *adapter = open_adapter();
    DAT_EVD_HANDLE connections = new_evd(adapter, 1, DAT_EVD_CONNECTION_FLAG);
    adapter->requests = new_evd(adapter, 1, DAT_EVD_CR_FLAG);
    listener = listen_anywhere(adapter);
    for (int i = 0; i < COUNT(clients); i++, clients_left++)
        clients[i] = new_side(adapter);
    for (int i = 0; i < COUNT(clients); i++)
        OK(pthread_create(&threads[i], NULL, connect_again_and_again, &clients[i]));
    for (int turn = 1; clients_left > 0 || ended < accepted; turn++) {
        DAT_EP_HANDLE ep;

        if (dat_evd_wait(adapter->requests, 500, 1, &event, &(DAT_COUNT){0}) == DAT_SUCCESS) {
            OK(dat_ep_create(adapter->ia, adapter->pz, NULL, NULL, connections, NULL, &ep));
            OK(dat_cr_accept(event.event_data.cr_arrival_event_data.cr_handle, ep, 0, NULL));
            accepted++;
        }
        while (dat_evd_dequeue(connections, &event) == DAT_SUCCESS)
            if (event.event_number != DAT_CONNECTION_EVENT_ESTABLISHED)
                ended++, OK(dat_ep_free(event.event_data.connect_event_data.ep_handle));
        if (turn % 16 == 0 && listener.psp)
            OK(dat_psp_free(listener.psp)), listener.psp = NULL;
        /* On rdma_cm, the port is taken for as long as a connection to it lasts. */
        else if (!listener.psp)
            CHECK(GOES_ON(dat_psp_create(adapter->ia, listener.qualifier, adapter->requests, 0, &listener.psp),
                          DAT_CONN_QUAL_IN_USE));
    }
    for (int i = 0; i < COUNT(clients); i++)
        OK(pthread_join(threads[i], NULL));
    CHECK(accepted > 0 && ended == accepted);
}

/* An endpoint's state, as a random walk infers it from events alone. */
struct model {
    struct side side;
    enum { IDLE, TRYING, CONNECTED } phase;
    uint64_t posted[2], completed[2];
};

static void take_events(struct model *model)
{
    DAT_EVD_HANDLE evds[] = {model->side.received, model->side.sent};
    DAT_EVENT event;

    while (dat_evd_dequeue(model->side.connection, &event) == DAT_SUCCESS) {
        bool is_start = event.event_number == DAT_CONNECTION_EVENT_ESTABLISHED;

        CHECK(is_start ? model->phase == TRYING : model->phase != IDLE);
        model->phase = is_start ? CONNECTED : IDLE;
        CHECK(is_start || state_of(model->side.ep) == DAT_EP_STATE_DISCONNECTED);
    }
    for (int way = 0; way < 2; way++)
        while (dat_evd_dequeue(evds[way], &event) == DAT_SUCCESS)
            EQUAL(event.event_data.dto_completion_event_data.user_cookie.as_64, model->completed[way]++);
}

static void step(struct model *model, unsigned choice)
{
    struct side *side = &model->side;
    DAT_EVENT event;
    DAT_RETURN code = DAT_SUCCESS;

    take_events(model);
    /* Nothing but a call changes the state of an endpoint that is idle. */
    bool is_idle = model->phase == IDLE, is_unconnected = state_of(side->ep) == DAT_EP_STATE_UNCONNECTED;
    switch (choice % 16) {
    case 0:
        code = connect_locally(side, listener.qualifier, 0, NULL);
        EQUAL(code == DAT_SUCCESS, is_unconnected);
        model->phase = is_unconnected ? TRYING : model->phase;
        break;
    case 1 ... 4:
        if (dat_evd_wait(side->adapter->requests, 300, 1, &event, &(DAT_COUNT){0}) != DAT_SUCCESS)
            break;
        code = dat_cr_accept(event.event_data.cr_arrival_event_data.cr_handle, side->ep, 0, NULL);
        EQUAL(code == DAT_SUCCESS, is_unconnected);
        if (is_unconnected)
            model->phase = TRYING;
        else
            OK(dat_cr_reject(event.event_data.cr_arrival_event_data.cr_handle, 0, NULL));
        break;
    case 5:
        code = choice / 16 % 3 ? DAT_SUCCESS : dat_ep_disconnect(side->ep, choice / 48 % 2);
        break;
    case 6 ... 8:
        if (is_idle)
            OK(dat_ep_reset(side->ep));
        break;
    case 9 ... 11:
        code = RECEIVE(*side, 0, MESSAGE, model->posted[0]);
        model->posted[0] += code == DAT_SUCCESS;
        break;
    default:
        code = SEND(*side, 0, MESSAGE, model->posted[1], 0);
        CHECK(!is_idle || (code == DAT_SUCCESS) != is_unconnected);
        model->posted[1] += code == DAT_SUCCESS;
    }
    CHECK(DAT_GET_TYPE(code) != DAT_INTERNAL_ERROR && DAT_GET_TYPE(code) != DAT_INVALID_HANDLE);
}

OURS(random_walks_keep_to_the_state_machine_and_complete_every_post_once, "events")
{
    for (int walk = 0; walk < rounds(30); walk++) {
        struct adapter *adapter = open_adapter();
        struct model models[3];
        unsigned seed = walk;

        listener = listen_anywhere(adapter);
        for (int i = 0; i < COUNT(models); i++)
            models[i] = (struct model){.side = new_side(adapter)};
        for (int i = 0; i < 1000; i++) {
            struct model *model = &models[rand_r(&seed) % COUNT(models)];

            step(model, rand_r(&seed));
        }
        for (struct model *model = models; model < models + COUNT(models); model++) {
            dat_ep_disconnect(model->side.ep, DAT_CLOSE_ABRUPT_FLAG);
            take_events(model);
            EQUAL(model->phase, IDLE);
            OK(dat_ep_free(model->side.ep));
            take_events(model);
            EQUAL(memcmp(model->posted, model->completed, sizeof model->posted), 0);
        }
        close_adapter(adapter);
    }
}
