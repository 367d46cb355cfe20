/* How the two nodes of a test meet and connect; see peer.h. */
#include "peer.h"

#include <arpa/inet.h>

/* The first port for the tests' own sockets, below the ephemeral range. Each test has its own port,
 * so that a failure spoils no other test. */
enum { FIRST_PORT = 15900 };

bool is_server(void)
{
    return strcmp(need("NODE"), "0") == 0;
}

static int open_socket(void)
{
    struct sockaddr_in server = {.sin_family = AF_INET,
                                 .sin_port = htons(FIRST_PORT + test_number),
                                 .sin_addr = {inet_addr(need("TEST_SERVER"))}};

    for (;; usleep(20000)) {
        int own = socket(AF_INET, SOCK_STREAM, 0), accepted;

        if (is_server()) {
            OK(setsockopt(own, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
            OK(bind(own, (struct sockaddr *)&server, sizeof server));
            OK(listen(own, 1));
            accepted = accept(own, NULL, NULL);
            close(own);
            return accepted;
        }
        if (connect(own, (struct sockaddr *)&server, sizeof server) == 0)
            return own;
        close(own);
    }
}

static int own_socket = -1;

void use_peer_socket(int socket)
{
    own_socket = socket;
}

int peer_socket(void)
{
    if (own_socket < 0)
        own_socket = open_socket();
    return own_socket;
}

void exchange(const void *ours, void *theirs, size_t size)
{
    EQUAL(send(peer_socket(), ours, size, MSG_NOSIGNAL), size);
    EQUAL(recv(peer_socket(), theirs, size, MSG_WAITALL), size);
}

void meet(void)
{
    exchange("", &(char){0}, 1);
}

struct card swap_cards(struct side *side, DAT_CONN_QUAL qualifier)
{
    struct adapter *adapter = side->adapter;
    struct card ours, theirs;

    memset(&ours, 0, sizeof ours);
    memcpy(&ours.address, adapter->attr.ia_address_ptr, sizeof ours.address);
    ours.memory = side->memory;
    ours.qualifier = qualifier;
    if (is_server() && qualifier)
        OK(dat_psp_create(adapter->ia, qualifier, adapter->requests, 0, &(DAT_PSP_HANDLE){0}));
    else if (is_server())
        ours.qualifier = listen_anywhere(adapter).qualifier;
    exchange(&ours, &theirs, sizeof ours);
    return theirs;
}

DAT_RETURN start_connect(struct side *side, struct card *peer, int size, const void *data)
{
    return dat_ep_connect(side->ep, (DAT_IA_ADDRESS_PTR)&peer->address, peer->qualifier, FOR_EVER,
                          size, (void *)data, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG);
}

struct card connect_to_peer(struct side *side)
{
    struct card peer = swap_cards(side, 0);

    OK(is_server() ? dat_cr_accept(next_request(side->adapter), side->ep, 0, NULL)
                   : start_connect(side, &peer, 0, NULL));
    EXPECT_CONNECTION(*side, ESTABLISHED);
    return peer;
}

DAT_EVENT_NUMBER event_for_a_dead_peer(void)
{
    return is_on_tcp() ? DAT_CONNECTION_EVENT_BROKEN : DAT_CONNECTION_EVENT_DISCONNECTED;
}
