/* Listening, and the handshake. */
#include "raw_peer.h"

#include <poll.h>
#include <sched.h>
#include <sys/resource.h>

TEST(a_listener_is_at_its_adapters_address_only)
{
    int port = listen_anywhere(open_adapter()).qualifier;

    EQUAL(raw_socket("127.0.0.2", port), -1);
    CHECK(raw_socket("127.0.0.1", port) >= 0);
}

TEST(a_wrong_request_reaches_no_program)
{
    struct adapter *adapter = open_adapter();
    DAT_CONN_QUAL port = listen_anywhere(adapter).qualifier;
    const struct frame wrong[] = {
        {.magic = 'G', .version = 'E', .kind = 'T'},
        {.magic = 0xDA, .version = 2, .kind = CONNECT, .address = port},
        *FRAME(.kind = CONNECT, .length = 257, .address = port),
        *FRAME(.kind = CONNECT, .address = port + 32001),
        *FRAME(.kind = SEND_FRAME, .length = 1 << 30, .address = port),
    };

    for (int i = 0; i < COUNT(wrong); i++) {
        int peer = raw_socket("127.0.0.1", port);

        put_frame(peer, &wrong[i]);
        expect_closed(peer);
    }
    EXPECT_EMPTY(adapter->requests);
    expect_service(adapter, port);
}

TEST(silent_peers_are_bounded_and_keep_nobody_out)
{
    enum { SILENT = 400, KEPT = 256 };
    cap_memory();
    struct adapter *adapter = open_adapter();
    int port = listen_anywhere(adapter).qualifier, peers[SILENT];

    for (int i = 0; i < SILENT; i++)
        peers[i] = raw_socket("127.0.0.1", port);
    for (int i = 0; i < SILENT - KEPT; i++)
        expect_closed(peers[i]);
    expect_service(adapter, port);
    /* No later socket evicts the last one, so it is closed by the timeout. That is slow, and is not
     * repeated under valgrind. */
    if (!getenv("UNDER_VALGRIND"))
        expect_closed(peers[SILENT - 1]);
}

TEST(requests_that_are_never_read_are_bounded)
{
    enum { FLOOD = 400, KEPT = 8 };
    struct pollfd peers[FLOOD];

    cap_memory();
    struct adapter *adapter = open_adapter();
    adapter->requests = new_evd(adapter, KEPT, DAT_EVD_CR_FLAG);
    int port = listen_anywhere(adapter).qualifier;
    for (int i = 0; i < FLOOD; i++) {
        peers[i] = (struct pollfd){.fd = raw_socket("127.0.0.1", port), .events = POLLIN};
        put_frame(peers[i].fd, FRAME(.kind = CONNECT, .address = port));
    }
    UNTIL(poll(peers, FLOOD, 0) == FLOOD - KEPT);
    for (int i = 0; i < KEPT; i++)
        OK(dat_cr_reject(next_request(adapter), 0, NULL));
    EXPECT_EMPTY(adapter->requests);
    expect_service(adapter, port);
}

TEST(a_listener_recovers_from_a_lack_of_descriptors)
{
    if (getenv("UNDER_VALGRIND"))
        skip("valgrind enforces the limit by closing what has been accepted");
    struct adapter *adapter = open_adapter();
    int port = listen_anywhere(adapter).qualifier, spare = dup(STDOUT_FILENO), last = spare;
    struct rlimit limit;

    OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = 64;
    OK(setrlimit(RLIMIT_NOFILE, &limit));
    for (int next; (next = dup(spare)) >= 0;)
        last = next;
    EQUAL(dat_psp_create_any(adapter->ia, &(DAT_CONN_QUAL){0}, adapter->requests, 0,
                             &(DAT_PSP_HANDLE){0}),
          DAT_INSUFFICIENT_RESOURCES);
    close(last);
    int peer = raw_socket("127.0.0.1", port);
    put_frame(peer, FRAME(.kind = CONNECT, .address = port));
    FAILS_WITH(dat_evd_dequeue(adapter->requests, &(DAT_EVENT){0}), DAT_QUEUE_EMPTY);
    close(spare);
    UNTIL(dat_evd_dequeue(adapter->requests, &(DAT_EVENT){0}) == DAT_SUCCESS);
}

TEST(no_privilege_is_needed)
{
    /* Fails, harmlessly, in a user namespace or for whoever is not root. */
    if (setuid(65534) != 0)
        CHECK(getuid() != 65534);
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}));
    struct adapter *adapter = open_adapter();
    OK(dat_psp_create(adapter->ia, 80, adapter->requests, 0, &(DAT_PSP_HANDLE){0}));
    EQUAL(raw_socket("127.0.0.1", 33534 + 80) >= 0, true);
    expect_service(adapter, 80);
}

TEST(an_accept_that_is_never_answered_fails)
{
    setenv("DATRAIL_PEER_TIMEOUT", "1000", 1);
    struct side side = new_side(open_adapter());
    int port = listen_anywhere(side.adapter).qualifier;

    put_frame(raw_socket("127.0.0.1", port), FRAME(.kind = CONNECT, .address = port));
    OK(dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL));
    EXPECT_CONNECTION(side, ACCEPT_COMPLETION_ERROR);
}

TEST(a_join_needs_its_connections_token)
{
    struct side side = new_side(open_adapter());
    int port = listen_anywhere(side.adapter).qualifier, peer = raw_socket("127.0.0.1", port);
    /* A version, the token, and the port for joins. */
    unsigned char offer[24], join[37] = {1};

    put_frame(peer, FRAME(.kind = CONNECT, .detail = 1, .address = port));
    OK(dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL));
    struct frame accept = get_frame(peer);
    EQUAL(accept.detail, 1);
    memcpy(offer, &accept.sequence, sizeof offer);
    port = offer[17] | offer[18] << 8;
    memcpy(join + 1, offer + 1, 16);
    join[22] = 1; /* for control messages */
    for (int is_wrong = 1; is_wrong >= 0; is_wrong--) {
        int joiner = raw_socket("127.0.0.1", port);

        join[16] ^= 1;
        put_frame(joiner, FRAME(.kind = CONNECT, .length = sizeof join, .address = port));
        put(joiner, join, sizeof join);
        EQUAL(get_frame(joiner).kind, is_wrong ? REJECT : ACCEPT);
    }
}

/* Closes the first peer and completes the second one's handshake. As a proxy agent it runs on the
 * reactor, which therefore finds both at once, and the close first. */
static void leave_and_finish(void *peers, DAT_EVD_HANDLE unused)
{
    (void)unused;
    close(((int *)peers)[0]);
    put_frame(((int *)peers)[1], FRAME(.kind = READY));
}

TEST(a_peer_close_does_not_overtake_the_end_of_another_handshake)
{
    struct adapter *adapter = open_adapter();
    struct side side = new_side(adapter);
    int port = listen_anywhere(adapter).qualifier, peers[] = {raw_connect(&side), raw_socket("127.0.0.1", port)};
    DAT_HANDLE second, cno, evd;

    OK(dat_ep_create(adapter->ia, adapter->pz, NULL, NULL, side.connection, NULL, &second));
    put_frame(peers[1], FRAME(.kind = CONNECT, .address = port));
    OK(dat_cr_accept(next_request(adapter), second, 0, NULL));
    EQUAL(get_frame(peers[1]).kind, ACCEPT);
    OK(dat_cno_create(adapter->ia, (DAT_OS_WAIT_PROXY_AGENT){peers, leave_and_finish}, &cno));
    OK(dat_evd_create(adapter->ia, 1, cno, DAT_EVD_SOFTWARE_FLAG, &evd));
    OK(dat_evd_post_se(evd, &(DAT_EVENT){.event_number = DAT_SOFTWARE_EVENT}));
    EQUAL(EXPECT_CONNECTION(side, ESTABLISHED).ep_handle, second);
    EQUAL(EXPECT_CONNECTION(side, DISCONNECTED).ep_handle, side.ep);
}

TEST(freeing_a_listener_logs_nothing)
{
    capture_log("warn");
    /* The library's thread inherits this one CPU, and so runs as soon as a socket wakes it. */
    cpu_set_t one_cpu;
    CPU_ZERO(&one_cpu);
    CPU_SET(sched_getcpu(), &one_cpu);
    OK(sched_setaffinity(0, sizeof one_cpu, &one_cpu));
    struct adapter *adapter = open_adapter();

    for (int i = 0; i < 20; i++) {
        struct listener listener = listen_anywhere(adapter);

        usleep(5000);
        OK(dat_psp_free(listener.psp));
    }
    close_adapter(adapter);
    CHECK(!log_has("accept"));
}
