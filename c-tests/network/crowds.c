/* Many connections to one host: what they cost when idle, and how they fail over together. */
#include "../multipath/crowd.h"
#include "hosts.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <signal.h>

enum { MIB = 1 << 20 };

static struct crowd crowd;

static void connect_lazily(int count)
{
    setenv("DATRAIL_MULTIPATH", "always", 1);
    crowd = new_crowd(open_adapter(), count, false);
    connect_crowd(&crowd, 0);
}

static void await_paths(int first, int end, int paths)
{
    for (int i = first; i < end; i++)
        UNTIL(paths_up(member(&crowd, i)) == paths);
}

static void connect_eagerly(int count)
{
    crowd = new_crowd(open_adapter(), count, false);
    connect_crowd(&crowd, DAT_CONNECT_MULTIPATH_FLAG);
    await_paths(0, count, 2);
}

/* How many of this process's sockets send data within a few heartbeat intervals. */
static int sockets_that_send(void)
{
    enum { DESCRIPTORS = 1024 };
    static uint32_t segments[DESCRIPTORS];
    int senders = 0;

    for (int look = 0; look < 2; look++) {
        usleep(look * 500000);
        for (int fd = 0; fd < DESCRIPTORS; fd++) {
            struct tcp_info info = {0};

            getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
            senders += look && info.tcpi_data_segs_out != segments[fd];
            segments[fd] = info.tcpi_data_segs_out;
        }
    }
    return senders;
}

TEST(idle_lazy_connections_have_one_socket_each_and_send_nothing)
{
    connect_lazily(100);
    UNTIL(sockets_that_send() == 0 && queue_pairs() == crowd.count);
    meet();
}

/* A socket on each rail sends this side's heartbeats, and the same or another answers the peer's. */
static void await_one_watcher(void)
{
    for (int senders = 0; senders < rail_count() || senders > 2 * rail_count();)
        senders = sockets_that_send();
}

static void expect_an_event_for_each(DAT_EVENT_NUMBER number)
{
    for (int i = 0; i < crowd.count && !is_server(); i++)
        EXPECT(crowd.side.adapter->async, number);
}

TEST(one_idle_connection_sends_heartbeats_and_all_get_their_events)
{
    /* A pause of this machine's must not cost a path, which would add events. */
    setenv("DATRAIL_PATH_TIMEOUT", "1800", 1);
    connect_eagerly(50);
    OK(dat_evd_resize(crowd.side.adapter->async, 2 * crowd.count));
    await_one_watcher();
    meet();
    /* The connection that sends them is among those that end here, or is the last one left. */
    for (; crowd.count > 25; crowd.count--)
        OK(dat_ep_free(crowd.eps[crowd.count - 1]));
    meet();
    await_one_watcher();
    meet();
    if (!is_server())
        set_fault(1, DROPS_ALL);
    expect_an_event_for_each(DAT_HA_DOWN_TO_1);
    if (!is_server())
        set_fault(1, HEALTHY);
    expect_an_event_for_each(DAT_HA_UP_TO_MULTI_PATH);
    meet();
}

enum { MANY = 1000, BUSY = MANY / 10 };

static void rail_0_is_lost_and_returns(struct crowd *crowd)
{
    await_answers();
    set_fault(0, DROPS_ALL);
    await_answers();
    use_idle_connections();
    set_fault(0, HEALTHY);
    for (int i = 0; i < BUSY; i++)
        UNTIL(path_of(member(crowd, i), 0).is_lead);
    await_answers();
}

TEST(a_thousand_lazy_connections_stay_exact_through_the_loss_and_return_of_a_rail)
{
    connect_lazily(MANY);
    UNTIL(queue_pairs() == MANY);
    run_crowd(&crowd, BUSY, rail_0_is_lost_and_returns);
}

TEST(a_thousand_eager_connections_stay_exact_through_the_loss_and_return_of_a_rail)
{
    connect_eagerly(MANY);
    run_crowd(&crowd, BUSY, rail_0_is_lost_and_returns);
}

static pid_t server_pid;

static void the_server_is_stopped(struct crowd *crowd)
{
    await_answers();
    OK(kill(server_pid, SIGSTOP));
    sleep(30);
    OK(kill(server_pid, SIGCONT));
    await_answers();
    use_idle_connections();
    EQUAL(total_failovers(crowd), 0);
}

/* Both kinds of connection are in one test, since it takes so long. */
TEST(a_peer_that_is_stopped_for_30_seconds_causes_no_failover)
{
    exchange(&(pid_t){getpid()}, &server_pid, sizeof server_pid);
    /* A pause of this machine's must not cost a path while the peer runs. */
    setenv("DATRAIL_PATH_TIMEOUT", "3000", 1);
    setenv("DATRAIL_MULTIPATH", "always", 1);
    struct adapter *adapter = open_adapter();
    struct crowd eager = new_crowd(adapter, 4, false);

    crowd = new_crowd(adapter, 8, false);
    connect_crowd(&crowd, 0);
    eager.side.sent = crowd.side.sent;
    connect_crowd(&eager, DAT_CONNECT_MULTIPATH_FLAG);
    for (int i = 0; i < eager.count; i++)
        crowd.eps[2 * i] = eager.eps[i];
    run_crowd(&crowd, 4, the_server_is_stopped);
    EQUAL(total_failovers(&crowd), 0);
    meet();
}

/* Each connection writes `count` times, with four outstanding. */
static void write_on_all(int size, int count)
{
    struct buffer memory = new_buffer(crowd.side.adapter, size), theirs;
    int *left = calloc(crowd.count, sizeof *left);

    exchange(&memory, &theirs, sizeof theirs);
    for (int i = 0; i < crowd.count * (count + 4); i++) {
        int number = i % crowd.count;

        if (i >= 4 * crowd.count) {
            DAT_DTO_COMPLETION_EVENT_DATA dto = next_event(crowd.side.sent).event_data.dto_completion_event_data;

            EQUAL(dto.status, DAT_DTO_SUCCESS);
            number = dto.user_cookie.as_64;
        }
        if (left[number]++ < count)
            OK(dat_ep_post_rdma_write(crowd.eps[number], 1, LOCAL(memory, 0, size), COOKIE(number),
                                      REMOTE(theirs, 0, size), 0));
    }
    free(left);
    meet();
}

TEST(saturated_rails_cause_no_failover)
{
    setenv("DATRAIL_SCHEDULING", "measured", 1);
    /* A pause of this machine's must not cost a path. */
    setenv("DATRAIL_PATH_TIMEOUT", "1800", 0);
    connect_eagerly(16);
    write_on_all(MIB / 32, 100);
    write_on_all(MIB, 6);
    EQUAL(total_failovers(&crowd), 0);
    meet();
}

/* Only the server has work, so it has to act on the choice that the client has made. */
TEST(spread_connections_take_the_rails_in_turn)
{
    if (!is_server())
        setenv("DATRAIL_PRIMARY", "spread", 1);
    /* A failover would move a primary path too. */
    setenv("DATRAIL_PATH_TIMEOUT", "1800", 1);
    connect_lazily(8);
    for (int moved = 0; is_server() && moved != crowd.count / 2;) {
        moved = 0;
        for (int i = 0; i < crowd.count; i++) {
            struct side *side = member(&crowd, i);

            OK(WRITE(*side, 8, REMOTE(crowd.peer.memory, 0, 8), 1, 0));
            EXPECT_DTO(side->sent, 1, SUCCESS);
            DATRAIL_PATH paths[2] = {0};
            OK(datrail_query_paths(side->ep, COUNT(paths), paths, &(DAT_COUNT){0}));
            moved += paths[paths[1].is_lead].is_lead && strcmp(paths[paths[1].is_lead].local_address, "198.18.1.1") == 0;
        }
    }
    EQUAL(total_failovers(&crowd), 0);
    meet();
}

TEST(a_lazy_connection_gets_its_paths_at_once_if_a_firewall_stops_prompts)
{
    if (!is_server())
        run_on(CLIENT, "nft 'add rule inet faults rail0 tcp flags == syn reject with tcp reset'");
    connect_lazily(1);
    await_paths(0, 1, 2);
    meet();
}
