/* For tests that run on two nodes at once, perhaps on different libraries. NODE is 0 on the
 * one that listens, whose IPv4 address is TEST_SERVER. */
#ifndef PEER_H
#define PEER_H

#include "fixture.h"

bool is_server(void);
/* The tests' own connection to the other node. */
int peer_socket(void);
void use_peer_socket(int socket);
/* Sends `size` bytes over a socket, and returns once the peer's are in `theirs`. */
void exchange(const void *ours, void *theirs, size_t size);
void meet(void);

/* What a node needs to know to reach the other's endpoint and memory. */
struct card {
    struct sockaddr_in6 address;
    DAT_CONN_QUAL qualifier;
    struct buffer memory;
};

/* The server listens on the qualifier given, or on any if it is 0. */
struct card swap_cards(struct side *side, DAT_CONN_QUAL qualifier);
DAT_RETURN start_connect(struct side *side, struct card *peer, int size, const void *data);
struct card connect_to_peer(struct side *side);

DAT_EVENT_NUMBER event_for_a_dead_peer(void);

enum { LOW_LATENCY_MARK = 184 };
int open_capture(const char *netdev);
/* The type-of-service byte of the next IPv4 packet that holds `text`. */
int next_mark(int capture, const char *text);

#endif
