/* Connections between programs of DAT 1.2 and 2.0. This file is built for each, and either may be the
 * server. */
#include "../multipath/rails.h"
#include "../tcp/loopback_rails.h"

enum { SIZE = 1 << 19, END = -1 };

struct stream {
    struct side side;
    struct buffer data;
    struct card peer;
    int round;
};

static struct stream connect_stream(DAT_CONNECT_FLAGS flags)
{
    struct stream stream = {.side = new_side(open_adapter())};
    struct side *side = &stream.side;

    stream.data = new_buffer(side->adapter, SIZE);
    stream.peer = swap_cards(&(struct side){side->adapter, .memory = stream.data}, 0);
    exempt_from_faults(peer_socket());
    OK(RECEIVE(*side, 0, MESSAGE, 0));
    OK(is_server() ? dat_cr_accept(next_request(side->adapter), side->ep, 0, NULL)
                   : dat_ep_connect(side->ep, (DAT_IA_ADDRESS_PTR)&stream.peer.address, stream.peer.qualifier,
                                    FOR_EVER, 0, NULL, DAT_QOS_BEST_EFFORT, flags));
    EXPECT_CONNECTION(*side, ESTABLISHED);
    return stream;
}

static void send_number(struct side *side, int number)
{
    memcpy(side->memory.bytes + MESSAGE, &number, sizeof number);
    OK(SEND(*side, MESSAGE, MESSAGE, 1, 0));
    EXPECT_DTO(side->sent, 1, SUCCESS);
}

static int receive_number(struct side *side)
{
    int number;

    EQUAL(EXPECT_DTO(side->received, 0, SUCCESS).transfered_length, MESSAGE);
    memcpy(&number, side->memory.bytes, sizeof number);
    OK(RECEIVE(*side, 0, MESSAGE, 0));
    return number;
}

/* In each round, the server verifies what the client has written, and leaves other data for it to read. */
static void serve(struct stream *stream)
{
    for (int round; (round = receive_number(&stream->side)) != END; stream->round++) {
        EQUAL(round, stream->round);
        CHECK(holds(stream->data.bytes, SIZE, 2 * round));
        fill(stream->data.bytes, SIZE, 2 * round + 1);
        send_number(&stream->side, round);
    }
    CHECK(stream->round > 0);
    meet();
}

/* `meanwhile`, unless it is null, is called right after the write has been posted. */
static void run_round(struct stream *stream, void (*meanwhile)(void))
{
    DAT_LMR_TRIPLET *local = LOCAL(stream->data, 0, SIZE);
    DAT_RMR_TRIPLET *remote = REMOTE(stream->peer.memory, 0, SIZE);
    struct side *side = &stream->side;
    int round = stream->round++;

    fill(stream->data.bytes, SIZE, 2 * round);
    OK(dat_ep_post_rdma_write(side->ep, 1, local, COOKIE(2), remote, 0));
    if (meanwhile)
        meanwhile();
    EXPECT_DTO(side->sent, 2, SUCCESS);
    send_number(side, round);
    EQUAL(receive_number(side), round);
    OK(dat_ep_post_rdma_read(side->ep, 1, local, COOKIE(3), remote, 0));
    EXPECT_DTO(side->sent, 3, SUCCESS);
    CHECK(holds(stream->data.bytes, SIZE, 2 * round + 1));
}

static void finish(struct stream *stream)
{
    run_round(stream, NULL);
    send_number(&stream->side, END);
    if (getenv("IN_LAB") && getenv("DATRAIL_MULTIPATH"))
        set_fault(0, HEALTHY);
    meet();
}

TEST(verified_data_moves_both_ways)
{
    struct stream stream = connect_stream(DAT_CONNECT_DEFAULT_FLAG);

    if (is_server())
        return serve(&stream);
    run_round(&stream, NULL);
    finish(&stream);
}

static void cut_first_rail(void)
{
    if (getenv("IN_LAB"))
        set_fault(0, DROPS_ALL);
    else
        shut_down_rail(0);
}

/* Returns the client's adapter, and null on the server. */
static struct adapter *lose_a_rail(DAT_CONNECT_FLAGS flags)
{
    if (is_on_tcp())
        use_both_rails();
    else
        need("IN_LAB");
    setenv("DATRAIL_MULTIPATH", "always", 1);
    setenv("DATRAIL_SCHEDULING", "equal", 1);
    unsetenv("DATRAIL_EXTRA_PATHS");
    struct stream stream = connect_stream(flags);

    if (is_server())
        return serve(&stream), NULL;
    while (path_of(&stream.side, 1).traffic.bytes_out == 0)
        run_round(&stream, NULL);
    /* A path that was demoted just then is lost without a failover, so the fault is repeated. */
    for (int round = 0; path_of(&stream.side, 0).traffic.failovers == 0; round++) {
        if (getenv("IN_LAB") && round % 20 == 10)
            set_fault(0, HEALTHY);
        run_round(&stream, round % 20 ? NULL : cut_first_rail);
    }
    finish(&stream);
    return stream.side.adapter;
}

TEST(with_multipath_always_the_loss_of_a_rail_is_survived)
{
    lose_a_rail(DAT_CONNECT_DEFAULT_FLAG);
}

TEST(a_program_of_1_2_hears_of_no_lost_rail_even_if_it_asks_for_multipath)
{
    struct adapter *client = lose_a_rail(DAT_CONNECT_MULTIPATH_FLAG);

    if (client)
        EQUAL(dat_evd_dequeue(client->async, &(DAT_EVENT){0}) == DAT_SUCCESS, DAT_VERSION_MAJOR == 2);
}
