/* New connections while the rail of the IAs' own addresses is dead. */
#include "rails.h"

#include <netinet/in.h>

enum { LARGE = 1 << 18 };

static struct side side;
static struct card peer;

/* In the lab the tests' own socket is on rail 0 too, so nothing here uses it while that is dead. */
static void set_up(void)
{
    mend_rails();
    meet();
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    peer = swap_cards(&side, 0);
}

static void request_connection(void)
{
    char data[56];

    fill((unsigned char *)data, sizeof data, 7);
    OK(dat_ep_connect(side.ep, (DAT_IA_ADDRESS_PTR)&peer.address, peer.qualifier, FOR_EVER, sizeof data, data,
                      DAT_QOS_BEST_EFFORT, DAT_CONNECT_MULTIPATH_FLAG));
}

static DAT_CR_HANDLE take_request(void)
{
    DAT_CR_HANDLE cr = next_request(side.adapter);
    DAT_CR_PARAM request;

    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    CHECK(holds(request.private_data, 56, 7));
    EQUAL(((struct sockaddr_in *)request.remote_ia_address_ptr)->sin_addr.s_addr,
          ((struct sockaddr_in *)&peer.address)->sin_addr.s_addr);
    return cr;
}

/* Each side must have posted a receive. */
static void transfer(void)
{
    fill(side.memory.bytes + 8, LARGE / 2 - 8, 3 + is_server());
    OK(dat_ep_post_rdma_write(side.ep, 1, LOCAL(side.memory, 8, LARGE / 2 - 8), COOKIE(2),
                              REMOTE(peer.memory, LARGE / 2, LARGE / 2 - 8), 0));
    OK(SEND(side, 8, 8, 3, 0));
    EXPECT_DTO(side.sent, 2, SUCCESS);
    EXPECT_DTO(side.sent, 3, SUCCESS);
    EXPECT_DTO(side.received, 1, SUCCESS);
    CHECK(holds(side.memory.bytes + LARGE / 2, LARGE / 2 - 8, 3 + !is_server()));
}

static void connect_and_transfer(unsigned seconds_to_accept)
{
    OK(RECEIVE(side, 0, 8, 1));
    if (is_server()) {
        DAT_CR_HANDLE cr = take_request();

        sleep(seconds_to_accept);
        OK(dat_cr_accept(cr, side.ep, 0, NULL));
    } else {
        request_connection();
    }
    EXPECT_CONNECTION(side, ESTABLISHED);
    transfer();
}

static void heal_and_expect_no_further_request(void)
{
    if (!is_server())
        set_fault(0, HEALTHY);
    UNTIL(paths_up(&side) == rail_count());
    meet();
    EXPECT_EMPTY(side.adapter->requests);
    meet();
}

static void connect_despite(enum fault fault)
{
    if (!is_server())
        set_fault(0, fault);
    connect_and_transfer(0);
    heal_and_expect_no_further_request();
}

TEST(a_first_connection_is_made_while_rail_0_is_silent)
{
    set_up();
    connect_despite(DROPS_ALL);
}

/* A worker has the new QP only for as long as it takes to connect it, so the receives come close together. */
TEST(receives_can_be_posted_while_the_connection_moves_off_rail_0)
{
    enum { RECEIVES = 8000 };
    DAT_EP_ATTR attr = attributes(8);

    attr.max_recv_dtos = RECEIVES;
    set_up();
    OK(dat_ep_modify(side.ep, DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS, &(DAT_EP_PARAM){.ep_attr = attr}));
    OK(RECEIVE(side, 0, 8, 1));
    if (is_server()) {
        OK(dat_cr_accept(take_request(), side.ep, 0, NULL));
    } else {
        set_fault(0, DROPS_ALL);
        request_connection();
        /* The library gives rail 0 a quarter of a second. */
        usleep(200000);
    }
    for (int cookie = 2; cookie <= RECEIVES; cookie++) {
        for (double start = seconds(); !is_server() && seconds() < start + 15e-6;)
            continue;
        OK(RECEIVE(side, 0, 8, cookie));
    }
    EXPECT_CONNECTION(side, ESTABLISHED);
    transfer();
    for (int cookie = 2; cookie <= RECEIVES; cookie++) {
        OK(SEND(side, 8, 8, cookie, 0));
        EXPECT_DTO(side.sent, cookie, SUCCESS);
        EXPECT_DTO(side.received, cookie, SUCCESS);
    }
    heal_and_expect_no_further_request();
}

TEST(a_first_connection_is_made_while_rail_0_has_no_carrier)
{
    set_up();
    connect_despite(NO_CARRIER);
}

TEST(a_first_connection_is_made_while_rail_0_is_switched_off)
{
    if (!is_on_tcp())
        skip("Soft-RoCE's connection manager never works again on such a link");
    set_up();
    connect_despite(SWITCHED_OFF);
}

/* The second request goes to another IA, with an address that has no hint, as if it had been typed. */
TEST(a_host_that_was_reached_before_is_found_while_rail_0_is_silent)
{
    for (int round = 0; round < 2; round++) {
        set_up();
        memset(((struct sockaddr_in *)&peer.address)->sin_zero, 0x5a, 8);
        connect_despite(round ? DROPS_ALL : HEALTHY);
    }
}

/* The server connects here, since the faults drop the client's packets. */
static void answer_as_rail_0_dies(bool rejects_first)
{
    char data[60];

    set_up();
    DAT_CONN_QUAL qualifier = is_server() ? 0 : listen_anywhere(side.adapter).qualifier;
    exchange(&qualifier, &peer.qualifier, sizeof qualifier);
    fill((unsigned char *)data, sizeof data, 9);
    for (int accepts = !rejects_first; accepts < 2; accepts++) {
        if (accepts)
            OK(RECEIVE(side, 0, 8, 1));
        if (is_server()) {
            request_connection();
            DAT_EVENT event = next_event(side.connection);
            DAT_CONNECTION_EVENT_DATA *answer = &event.event_data.connect_event_data;

            EQUAL(event.event_number, accepts ? DAT_CONNECTION_EVENT_ESTABLISHED : DAT_CONNECTION_EVENT_PEER_REJECTED);
            EQUAL(answer->private_data_size, sizeof data);
            CHECK(holds(answer->private_data, sizeof data, 9));
            if (!accepts)
                OK(dat_ep_reset(side.ep));
        } else {
            DAT_CR_HANDLE cr = take_request();

            set_fault(0, DROPS_ALL);
            OK(accepts ? dat_cr_accept(cr, side.ep, sizeof data, data) : dat_cr_reject(cr, sizeof data, data));
            if (accepts)
                EXPECT_CONNECTION(side, ESTABLISHED);
        }
    }
    transfer();
    heal_and_expect_no_further_request();
}

TEST(an_accept_that_is_lost_with_rail_0_arrives_on_another)
{
    answer_as_rail_0_dies(false);
}

TEST(a_reject_that_is_lost_with_rail_0_arrives_on_another)
{
    answer_as_rail_0_dies(true);
}

TEST(a_program_that_is_slow_to_accept_gets_one_request)
{
    set_up();
    connect_and_transfer(2);
    CHECK(strcmp(path_of(&side, 0).local_address, is_server() ? "198.18.0.1" : "198.18.0.2") == 0);
    EXPECT_EMPTY(side.adapter->requests);
    meet();
}

TEST(an_adapter_opens_while_its_port_is_down)
{
    setenv("DATRAIL_MULTIPATH", "always", 1);
    mend_rails();
    if (!is_server())
        set_fault(0, NO_CARRIER);
    side = new_side(open_adapter());
    side.memory = new_buffer(side.adapter, LARGE);
    if (!is_server())
        set_fault(0, HEALTHY);
    peer = swap_cards(&side, 0);
    connect_despite(HEALTHY);
}
