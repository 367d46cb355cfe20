/* Two loopback addresses as two rails, and faults on this process's sockets for each. */
#ifndef LOOPBACK_RAILS_H
#define LOOPBACK_RAILS_H

#include "fixture.h"

#include <dat2/datrail.h>

/* Before the first call of the library: gives every connection a path on each rail. */
void use_both_rails(void);
/* Path r is on rail r. */
DATRAIL_PATH path_of(struct side *side, int rail);

/* Exempts a socket of the test's own from the faults below. */
void exempt_from_faults(int descriptor);
/* Fails the rail's paths at both ends. The library connects them again. */
void shut_down_rail(int rail);
/* Has the rail's sockets drop all that arrives, or no longer. TCP repeats it after 200 ms or more. */
void set_stalled(int rail, bool is_stalled);

#endif
