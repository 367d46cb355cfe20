/* Generates and verifies the traffic that runs while rails fail; see traffic.h. */
#include "traffic.h"

#include <stdatomic.h>

enum { SLOTS = 4, SLOT = 320 << 10, DEPTH = 32, READ_SIZE = 140 << 10, NOTE_SIZE = 6000 };
/* The layout of each side's memory. */
enum {
    RING = 0,
    SOURCES = RING + SLOTS * SLOT,
    CONSTANT = SOURCES + SLOTS * SLOT,
    READ_BACK = CONSTANT + READ_SIZE,
    NOTES_IN = READ_BACK + READ_SIZE,
    NOTE_OUT = NOTES_IN + DEPTH * NOTE_SIZE,
    TOTAL = NOTE_OUT + NOTE_SIZE,
};

struct note {
    uint64_t number, consumed, written, is_last;
};

static struct side side;
static struct card peer;
static atomic_ulong consumed, completed;
static atomic_bool is_stopping, has_finished;
static uint64_t posted, written, messages_out, messages_in, read_cookie, note_cookie;
static struct note told, heard;
static _Atomic double stall, stall_end;

static int words_in(uint64_t write)
{
    static const int sizes[] = {8, 64, 4096, SLOT, 72, 30000, 200000};

    return sizes[write % COUNT(sizes)] / 8;
}

/* The words of a write in `area`. They end where the write's slot does, and none of them is
 * zero. */
static uint64_t *words_of(int area, uint64_t write)
{
    return (uint64_t *)(side.memory.bytes + area + (write % SLOTS + 1) * SLOT) - words_in(write);
}

static uint64_t word(uint64_t write, int index)
{
    return write << 24 | (uint64_t)(index + 1);
}

static void *consume(void *unused)
{
    for (uint64_t write = 0;; consumed = ++write) {
        uint64_t *words = words_of(RING, write);
        int count = words_in(write);

        while (!__atomic_load_n(&words[count - 1], __ATOMIC_ACQUIRE)) {
            if (has_finished)
                return unused;
            usleep(500);
        }
        /* An adapter need not store even the last word at once. */
        if (words[count - 1] != word(write, count - 1))
            usleep(20000);
        for (int i = 0; i < count; i++)
            if (words[i] != word(write, i))
                EQUAL(words[i], word(write, i));
        memset(words, 0, count * 8);
    }
}

static void post_write(void)
{
    uint64_t *words = words_of(SOURCES, written);
    int size = words_in(written) * 8, offset = (unsigned char *)words - side.memory.bytes;

    for (int i = 0; i < size / 8; i++)
        words[i] = word(written, i);
    OK(dat_ep_post_rdma_write(side.ep, 1, LOCAL(side.memory, offset, size), COOKIE(++posted),
                              REMOTE(peer.memory, offset - SOURCES, size), 0));
    if (++written % 3 == 0)
        OK(dat_ib_post_rdma_write_immed(side.ep, 0, NULL, COOKIE(++posted), NULL, messages_out++, 0));
    if (written % 5 == 0 && !read_cookie) {
        memset(side.memory.bytes + READ_BACK, 0, READ_SIZE);
        OK(dat_ep_post_rdma_read(side.ep, 1, LOCAL(side.memory, READ_BACK, READ_SIZE),
                                 COOKIE(read_cookie = ++posted),
                                 REMOTE(peer.memory, CONSTANT, READ_SIZE), 0));
    }
}

static void post_note(bool is_last)
{
    told = (struct note){messages_out++, consumed, written, is_last};
    memcpy(side.memory.bytes + NOTE_OUT, &told, sizeof told);
    OK(SEND(side, NOTE_OUT, told.number % 2 ? NOTE_SIZE : sizeof told, note_cookie = ++posted, 0));
}

static void take_receive(const DAT_EVENT *event)
{
    int slot = messages_in % DEPTH;

    EQUAL(event->event_data.dto_completion_event_data.user_cookie.as_64, messages_in);
    if (event->event_number == (DAT_EVENT_NUMBER)DAT_IB_DTO_EVENT) {
        DAT_IB_EXTENSION_EVENT_DATA data;

        memcpy(&data, event->event_extension_data, sizeof data);
        EQUAL(data.val.immed.data, messages_in);
    } else {
        memcpy(&heard, side.memory.bytes + NOTES_IN + slot * NOTE_SIZE, sizeof heard);
        EQUAL(heard.number, messages_in);
    }
    OK(RECEIVE(side, NOTES_IN + slot * NOTE_SIZE, NOTE_SIZE, messages_in++ + DEPTH));
}

static void take_request(uint64_t cookie)
{
    static double last;
    double now = seconds();

    EQUAL(cookie, ++completed);
    if (cookie == read_cookie) {
        CHECK(holds(side.memory.bytes + READ_BACK, 64, 1));
        EQUAL(memcmp(side.memory.bytes + READ_BACK, side.memory.bytes + CONSTANT, READ_SIZE), 0);
        read_cookie = 0;
    }
    if (last && now - last > stall) {
        stall = now - last;
        stall_end = now;
    }
    last = now;
}

static bool step(void)
{
    bool is_last = is_stopping || heard.is_last;
    DAT_EVENT event;

    while (!is_last && written - heard.consumed < SLOTS && posted - completed < DEPTH - 4)
        post_write();
    if (completed >= note_cookie && (told.consumed != consumed || told.is_last != is_last))
        post_note(is_last);
    if (dat_evd_wait(side.sent, 2000, 1, &event, &(DAT_COUNT){0}) == DAT_SUCCESS) {
        DAT_DTO_COMPLETION_EVENT_DATA *dto = &event.event_data.dto_completion_event_data;

        EQUAL(dto->status, DAT_DTO_SUCCESS);
        if (dto->operation == DAT_DTO_RECEIVE || dto->operation == (DAT_DTOS)DAT_IB_DTO_RECV_IMMED)
            take_receive(&event);
        else
            take_request(dto->user_cookie.as_64);
    }
    return !(heard.is_last && told.is_last && heard.consumed == written &&
             told.consumed == heard.written && completed == posted);
}

static void *keep_going(void *unused)
{
    while (step())
        continue;
    return unused;
}

void run_traffic(void (*script)(struct side *side))
{
    DAT_EP_ATTR attr = attributes(DEPTH);
    pthread_t consumer, driver;

    side = new_bare_side(open_adapter());
    side.memory = new_buffer(side.adapter, TOTAL);
    fill(side.memory.bytes + CONSTANT, READ_SIZE, 1);
    OK(dat_ep_create(side.adapter->ia, side.adapter->pz, side.sent, side.sent, side.connection,
                     &attr, &side.ep));
    for (int i = 0; i < DEPTH; i++)
        OK(RECEIVE(side, NOTES_IN + i * NOTE_SIZE, NOTE_SIZE, i));
    peer = connect_on_all_rails(&side);
    OK(pthread_create(&consumer, NULL, consume, NULL));
    OK(pthread_create(&driver, NULL, keep_going, NULL));
    script(&side);
    is_stopping = !is_server();
    OK(pthread_join(driver, NULL));
    meet();
    has_finished = true;
    OK(pthread_join(consumer, NULL));
    EQUAL(consumed, heard.written);
    CHECK(is_zero(side.memory.bytes + RING, SLOTS * SLOT));
}

void await_progress(void)
{
    uint64_t enough = completed + DEPTH;

    UNTIL(completed > enough);
}

double longest_stall(double *end)
{
    *end = stall_end;
    return atomic_exchange(&stall, 0);
}
