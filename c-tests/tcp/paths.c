/* Failover on loopback, where valgrind can watch it. c-tests/multipath has the faults of real rails. */
#include "fixture.h"

#include <arpa/inet.h>
#include <dat2/datrail.h>

static const char *const rails[] = {"127.0.0.1", "127.0.0.2"};
static struct side a, b;

static DATRAIL_PATH path_of(struct side *side, int rail)
{
    DATRAIL_PATH paths[2] = {0};

    OK(datrail_query_paths(side->ep, 2, paths, &(DAT_COUNT){0}));
    return paths[rail];
}

static void connect_on_both_rails(void)
{
    setenv("DATRAIL_MULTIPATH", "always", 1);
    setenv("DATRAIL_RAILS", rails[1], 1);
    /* Valgrind's pauses must not cost the path that is to survive. */
    setenv("DATRAIL_PATH_TIMEOUT", "10000", 1);
    connected_pair(&a, &b);
    for (int rail = 0; rail < 2; rail++)
        UNTIL(path_of(&a, rail).is_up && path_of(&b, rail).is_up);
}

static void cut(int rail)
{
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        struct sockaddr_in peer = {0};

        if (getpeername(descriptor, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
            peer.sin_family == AF_INET && peer.sin_addr.s_addr == inet_addr(rails[rail]))
            shutdown(descriptor, SHUT_RDWR);
    }
    UNTIL(path_of(&a, rail).traffic.failovers > 0);
}

TEST(a_path_that_has_carried_nothing_is_lost_and_returns)
{
    connect_on_both_rails();
    cut(1);
    UNTIL(path_of(&a, 1).is_up && path_of(&b, 1).is_up);
    EQUAL(state_of(a.ep), DAT_EP_STATE_CONNECTED);
}

TEST(requests_that_wait_on_a_lost_lead_arrive_once_and_in_order)
{
    connect_on_both_rails();
    struct buffer target = new_buffer(b.adapter, BUFFER);

    CHECK(path_of(&a, 0).is_lead);
    fill(a.memory.bytes, BUFFER, 1);
    /* With no receive for it, the send holds back the write too. */
    OK(SEND(a, 0, MESSAGE, 1, 0));
    OK(WRITE(a, BUFFER, REMOTE(target, 0, BUFFER), 2, 0));
    cut(0);
    OK(RECEIVE(b, 0, MESSAGE, 3));
    OK(RECEIVE(b, MESSAGE, MESSAGE, 4));
    OK(SEND(a, 0, 8, 5, 0));

    EXPECT_DTO(a.sent, 1, SUCCESS);
    EXPECT_DTO(a.sent, 2, SUCCESS);
    EXPECT_DTO(a.sent, 5, SUCCESS);
    EQUAL(EXPECT_DTO(b.received, 3, SUCCESS).transfered_length, MESSAGE);
    EQUAL(EXPECT_DTO(b.received, 4, SUCCESS).transfered_length, 8);
    CHECK(holds(b.memory.bytes, MESSAGE, 1) && holds(target.bytes, BUFFER, 1));
}
