/* Multipath connections between two nodes, and faults on their rails. The client causes those. */
#ifndef RAILS_H
#define RAILS_H

#include "peer.h"

#include <dat2/datrail.h>

enum fault { HEALTHY, NO_CARRIER, DROPS_ALL, DROPS_ACKNOWLEDGEMENTS, SWITCHED_OFF };

/* Skips the test outside the lab: it would cut real links. */
int rail_count(void);
void set_fault(int rail, enum fault fault);

DAT_RETURN connect_with_flags(struct side *side, struct card *peer, DAT_CONNECT_FLAGS flags);
/* Returns when the connection has a path on every rail. */
struct card connect_on_all_rails(struct side *side);
/* In the lab, path r is on rail r. */
DATRAIL_PATH path_of(struct side *side, int rail);
int paths_up(struct side *side);

#endif
