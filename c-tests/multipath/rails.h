/* Multipath connections between two nodes, and faults on their rails. The client causes those. */
#ifndef RAILS_H
#define RAILS_H

#include "peer.h"

#include <dat2/datrail.h>

enum fault { HEALTHY, NO_CARRIER, SWITCHED_OFF, DROPS_ALL, DROPS_ACKNOWLEDGEMENTS, DROPS_LARGE_PACKETS, LOSES_A_FIFTH };

enum { MAX_PATHS = 8 };

/* lab_faults.c has the next eight for the lab, and network/hosts.c for network namespaces. */

/* Returns on each of two hosts. */
void prepare_hosts(void);
/* Skips the test on real hosts: it would cut their links. */
int rail_count(void);
/* Gives the adapters that are opened later a third rail. Both hosts call it. */
void use_a_third_rail(void);
/* In Mbit/s. 0 lifts the limit. */
void set_rate(int rail, int mbit);
void set_fault(int rail, enum fault fault);
/* Ends the faults that a test which failed has left behind. */
void mend_rails(void);
/* As `meet`, whose socket is on rail 0 in the lab. */
void meet_despite_faults(void);
/* How many RC QPs this host has. On TCP, that is its connected sockets. */
int queue_pairs(void);

DAT_RETURN connect_with_flags(struct side *side, struct card *peer, DAT_CONNECT_FLAGS flags);
/* Returns when the connection has a path on every rail. */
struct card connect_on_all_rails(struct side *side);
/* Path r is on rail r, if the connection has started on rail 0. */
DATRAIL_PATH path_of(struct side *side, int rail);
int paths_up(struct side *side);
uint64_t failovers(struct side *side, int rail);
/* Repeats a write until the rail carries some of it. A write leaves out a path that is slow or demoted
 * just then, as on a busy host. */
void write_until_it_uses(struct side *side, int rail, DAT_RMR_TRIPLET *target);
/* After a path's loss, returns whether its failovers exceed `before`. They do not if the path was
 * demoted just then, or was being drained for a move of the primary path. */
bool await_failover(struct side *side, int rail, uint64_t before);

/* These three need traffic on the connection. */

/* Starts a fault, and returns once it has caused a failover. */
void cut(struct side *side, int rail, enum fault fault);
/* Ends the rail's fault, and returns once the rail carries chunks again. */
void heal(struct side *side, int rail);
/* Returns once the primary path is back on rail 0, and the path that it has left is up again. */
void settle(struct side *side);

#endif
