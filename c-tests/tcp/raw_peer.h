/* A peer that speaks the TCP protocol by hand, from docs/tcp.md, and so can speak it wrongly. */
#ifndef RAW_PEER_H
#define RAW_PEER_H

#include "fixture.h"

enum kind {
    CONNECT = 1, ACCEPT, REJECT, READY,
    SEND_FRAME = 16, WRITE_FRAME, WRITE_IMMEDIATE, READ_FRAME, FETCH_ADD, COMPARE_SWAP,
    ACKNOWLEDGE = 32, REPLY, PAUSE, RESUME, FAULT, PROBE,
};

struct frame {
    uint8_t magic, version, kind, detail;
    uint32_t length, sequence, acknowledged, key, immediate;
    uint64_t address;
};

#define FRAME(...) (&(struct frame){.magic = 0xDA, .version = 1, __VA_ARGS__})
#define AT(buffer) .key = (buffer).remote_key, .address = (uintptr_t)(buffer).bytes

/* A socket connected to a port on loopback, or -1 if nothing listens there. */
int raw_socket(const char *address, int port);
/* A socket that `side` has accepted a connection from. */
int raw_connect(struct side *side);
void put(int socket, const void *bytes, size_t size);
void put_frame(int socket, const struct frame *frame);
void get(int socket, void *bytes, size_t size);
/* The next header that is not a bare acknowledgement. */
struct frame get_frame(int socket);
/* Reads until the library has closed the connection. */
void expect_closed(int socket);
/* Proves that the adapter still works. */
void expect_service(struct adapter *adapter, DAT_CONN_QUAL qualifier);

#endif
