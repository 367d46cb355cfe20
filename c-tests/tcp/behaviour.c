/* What the TCP transport must do in software, and an RDMA adapter does in hardware. */
#include "raw_peer.h"

#include <glob.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

static struct side a, b;

static void set_loopback(bool is_up)
{
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = is_up ? IFF_UP : 0};

    OK(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &request));
}

TEST(an_idle_connection_notices_a_silent_peer)
{
    if (unshare(CLONE_NEWNET) != 0)
        skip("this user may not make a network namespace");
    set_loopback(true);
    setenv("DATRAIL_PEER_TIMEOUT", "1000", 1);
    connected_pair(&a, &b);
    OK(RECEIVE(a, 0, 8, 1));
    set_loopback(false);
    EXPECT_CONNECTION(a, BROKEN);
    EXPECT_DTO(a.received, 1, ERR_FLUSHED);
}

/* How often all threads but this one have gone to sleep. */
static long other_threads_sleeps(void)
{
    long total = 0, count;
    char line[256];
    glob_t found;

    OK(glob("/proc/self/task/*/status", 0, NULL, &found));
    for (size_t i = 0; i < found.gl_pathc; i++) {
        if (atoi(found.gl_pathv[i] + strlen("/proc/self/task/")) == gettid())
            continue;
        FILE *status = fopen(found.gl_pathv[i], "r");
        while (fgets(line, sizeof line, status))
            if (sscanf(line, "voluntary_ctxt_switches: %ld", &count) == 1)
                total += count;
        fclose(status);
    }
    globfree(&found);
    return total;
}

static void poll_for(DAT_EVD_HANDLE evd)
{
    DAT_EVENT event;

    while (dat_evd_dequeue(evd, &event) == DAT_QUEUE_EMPTY)
        continue;
    EQUAL(event.event_data.dto_completion_event_data.status, DAT_DTO_SUCCESS);
}

static void poll_through_messages(void)
{
    for (int i = 0; i < 50; i++) {
        OK(RECEIVE(b, 0, 8, i));
        OK(SEND(a, 0, 8, i, 0));
        poll_for(b.received);
        poll_for(a.sent);
    }
}

TEST(the_library_comes_to_rest_when_a_connection_is_idle)
{
    struct waiter waiter;
    long before;

    connected_pair(&a, &b);
    poll_through_messages();
    start_waiter(&waiter, b.received);
    /* Waits for an interval in which no library thread wakes. With a timer that never stopped, the
     * test would time out. */
    do {
        before = other_threads_sleeps();
        usleep(1200000);
    } while (other_threads_sleeps() != before);
    close_adapter(a.adapter);
    FAILS_WITH(finish_waiter(&waiter), DAT_ABORT);
}

TEST(a_write_lands_after_its_target_stops_polling)
{
    connected_pair(&a, &b);
    for (int round = 0; round < 3; round++) {
        poll_through_messages();
        fill(a.memory.bytes, MESSAGE, round);
        OK(WRITE(a, MESSAGE, REMOTE(b.memory, 0, MESSAGE), 0, 0));
        UNTIL(holds(b.memory.bytes, MESSAGE, round));
        poll_for(a.sent);
    }
}

/* A second connection whose receives complete on the EVD of `b`. */
static void connect_another_pair(struct side *active, struct side *passive)
{
    *active = new_side(a.adapter);
    *passive = new_bare_side(a.adapter);
    passive->received = b.received;
    OK(dat_ep_create(a.adapter->ia, a.adapter->pz, passive->received, passive->sent, passive->connection,
                     NULL, &passive->ep));
    join(active, passive);
}

TEST(a_busy_connection_does_not_starve_another_on_its_evd)
{
    struct side c, d;
    DAT_RETURN code;
    DAT_EVENT event;

    connected_pair(&a, &b);
    poll_through_messages();
    connect_another_pair(&c, &d);
    for (int round = 0; round < 3; round++) {
        poll_through_messages();
        OK(RECEIVE(d, 0, 8, 1));
        OK(SEND(c, 0, 8, 1, 0));
        /* Every poll of the shared EVD finds a write for `b` waiting. */
        do {
            OK(WRITE(a, 8, REMOTE(b.memory, 0, 8), 2, 0));
            code = dat_evd_dequeue(b.received, &event);
            poll_for(a.sent);
        } while (code != DAT_SUCCESS);
        EQUAL(event.event_data.dto_completion_event_data.ep_handle, d.ep);
        poll_for(c.sent);
    }
}

TEST(a_graceful_disconnect_ends_though_the_program_dequeues_only_its_own_completion)
{
    setenv("DATRAIL_DRAIN_TIMEOUT", "3600000", 1);
    for (int round = 0; round < (getenv("UNDER_VALGRIND") ? 3 : 100); round++) {
        connected_pair(&a, &b);
        poll_through_messages();
        OK(SEND(a, 0, 8, 1, 0));
        OK(dat_ep_disconnect(a.ep, DAT_CLOSE_GRACEFUL_FLAG));
        /* The send and the drain WR are acknowledged together, while this thread polls. */
        OK(RECEIVE(b, 0, 8, 1));
        for (int i = 0; i < 10; i++) {
            if (dat_evd_dequeue(b.received, &(DAT_EVENT){0}) == DAT_SUCCESS)
                break;
            dat_evd_dequeue(a.received, &(DAT_EVENT){0});
        }
        dat_evd_dequeue(b.received, &(DAT_EVENT){0});
        poll_for(a.sent);
        EXPECT_CONNECTION(a, DISCONNECTED);
        close_adapter(a.adapter);
    }
}

TEST(a_disconnect_can_be_the_first_to_read_of_a_fault_in_a_long_write)
{
    enum { LONG = 32 << 20 };

    connected_pair(&a, &b);
    poll_through_messages();
    struct buffer source = new_buffer(a.adapter, LONG);
    poll_through_messages();
    OK(dat_ep_post_rdma_write(a.ep, 1, LOCAL(source, 0, LONG), COOKIE(1), REMOTE(b.memory, 0, LONG), 0));
    dat_evd_dequeue(b.received, &(DAT_EVENT){0});
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(a, DISCONNECTED);
}

TEST(a_lone_transfer_from_a_region_that_was_unmapped_fails)
{
    if (getenv("UNDER_QEMU"))
        skip("qemu-user shortens a sendmsg at unreadable memory, and gives no EFAULT");
    if (getenv("UNDER_VALGRIND"))
        skip("valgrind objects to the system call");
    for (int is_read = 0; is_read < 2; is_read++) {
        connected_pair(&a, &b);
        OK(mprotect((is_read ? b : a).memory.bytes, BUFFER, PROT_NONE));
        OK(is_read ? READ(a, MESSAGE, REMOTE(b.memory, 0, MESSAGE), 1)
                   : WRITE(a, MESSAGE, REMOTE(b.memory, 0, MESSAGE), 1, 0));
        EQUAL(next_event(a.sent).event_data.dto_completion_event_data.status,
              is_read ? DAT_DTO_ERR_REMOTE_ACCESS : DAT_DTO_ERR_LOCAL_PROTECTION);
    }
}

TEST(keys_follow_no_pattern)
{
    struct adapter *adapter = open_adapter();
    uint32_t last = 0, ever_set = 0, ever_clear = 0, steps = 0;

    for (int i = 0; i < 100; i++) {
        uint32_t key = new_buffer(adapter, 64).remote_key;

        ever_set |= key, ever_clear |= ~key;
        steps += key - last < 1 << 16;
        last = key;
    }
    CHECK(ever_set == ~0u && ever_clear == ~0u && steps < 10);
}

TEST(read_only_memory_cannot_be_registered_for_writing)
{
    if (getenv("UNDER_QEMU"))
        skip("qemu-user ignores MADV_POPULATE_*, and reports success");
    struct adapter *adapter = open_adapter();
    void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (madvise(page, 4096, MADV_POPULATE_READ) != 0)
        skip("kernels before 5.14 cannot tell");
    for (int is_written = 0; is_written < 2; is_written++)
        EQUAL(dat_lmr_create(adapter->ia, DAT_MEM_TYPE_VIRTUAL,
                             (DAT_REGION_DESCRIPTION){.for_va = page}, 4096, adapter->pz,
                             is_written ? DAT_MEM_PRIV_WRITE_FLAG : DAT_MEM_PRIV_READ_FLAG,
                             DAT_VA_TYPE_VA, &(DAT_LMR_HANDLE){0}, NULL, NULL, NULL, NULL),
              is_written ? DAT_INSUFFICIENT_RESOURCES : DAT_SUCCESS);
}

TEST(a_message_is_acknowledged_though_its_answer_fails)
{
    connected_pair(&a, &b);
    poll_through_messages();
    OK(RECEIVE(b, 0, 8, 1));
    OK(SEND(a, 0, 8, 1, 0));
    poll_for(b.received);
    b.memory.local_key ^= 1;
    OK(SEND(b, 0, MESSAGE, 2, 0));
    EXPECT_DTO(b.sent, 2, ERR_LOCAL_PROTECTION);
    EXPECT_DTO(a.sent, 1, SUCCESS);
}

TEST(an_inline_send_from_unmapped_memory_fails)
{
    connected_pair(&a, &b);
    OK(dat_ep_post_send(a.ep, 1, &(DAT_LMR_TRIPLET){8, 8, 0}, COOKIE(1), 0));
    EXPECT_DTO(a.sent, 1, ERR_LOCAL_PROTECTION);
}
