/* A peer that writes the TCP transport's frames by hand; see raw_peer.h. */
#include "raw_peer.h"

#include <arpa/inet.h>

int raw_socket(const char *address, int port)
{
    struct sockaddr_in target = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(address)}};
    int own = socket(AF_INET, SOCK_STREAM, 0);

    CHECK(own >= 0);
    if (connect(own, (struct sockaddr *)&target, sizeof target) == 0)
        return own;
    close(own);
    return -1;
}

int raw_connect(struct side *side)
{
    struct listener listener = listen_anywhere(side->adapter);
    int peer = raw_socket("127.0.0.1", listener.qualifier);

    put_frame(peer, FRAME(.kind = CONNECT, .address = listener.qualifier));
    OK(dat_cr_accept(next_request(side->adapter), side->ep, 0, NULL));
    EQUAL(get_frame(peer).kind, ACCEPT);
    put_frame(peer, FRAME(.kind = READY));
    EXPECT_CONNECTION(*side, ESTABLISHED);
    OK(dat_psp_free(listener.psp));
    return peer;
}

void put(int socket, const void *bytes, size_t size)
{
    EQUAL(send(socket, bytes, size, MSG_NOSIGNAL), size);
}

void put_frame(int socket, const struct frame *frame)
{
    put(socket, frame, sizeof *frame);
}

void get(int socket, void *bytes, size_t size)
{
    EQUAL(recv(socket, bytes, size, MSG_WAITALL), size);
}

struct frame get_frame(int socket)
{
    struct frame frame;

    do
        get(socket, &frame, sizeof frame);
    while (frame.kind == ACKNOWLEDGE);
    CHECK(frame.magic == 0xDA && frame.version == 1);
    return frame;
}

void expect_closed(int socket)
{
    static char sink[1 << 16];

    while (recv(socket, sink, sizeof sink, 0) > 0)
        continue;
    close(socket);
}

void expect_service(struct adapter *adapter, DAT_CONN_QUAL qualifier)
{
    struct side a = new_side(adapter), b = new_side(adapter);

    OK(connect_locally(&a, qualifier ? qualifier : listen_anywhere(adapter).qualifier, 0, NULL));
    OK(dat_cr_accept(next_request(adapter), b.ep, 0, NULL));
    EXPECT_CONNECTION(a, ESTABLISHED);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(SEND(a, 0, MESSAGE, 1, 0));
    EXPECT_DTO(b.received, 1, SUCCESS);
}
