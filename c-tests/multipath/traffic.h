/* Traffic in both directions in which any loss, repeat or reordering fails the test.
 *
 * Writes of mixed sizes go to a ring. A thread that makes no DAT call watches each tail, checks
 * the body and clears the slot. Numbered sends, immediate writes and reads go between them. */
#ifndef TRAFFIC_H
#define TRAFFIC_H

#include "rails.h"

/* Keeps the traffic going until `script` has returned on the client, then checks all of it. */
void run_traffic(void (*script)(struct side *side));
/* Returns once more requests have completed than were outstanding. */
void await_progress(void);
/* The longest time without a completion since the last call, in seconds, and when it ended. */
double longest_stall(double *end);

#endif
