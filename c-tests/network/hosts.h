/* Two hosts on this machine: network namespaces that veth pairs join, with TCP as the transport.
 * Rail r is the netdev rail<r>, at 198.18.<r>.1 on the server and .2 on the client. */
#ifndef HOSTS_H
#define HOSTS_H

#include "../multipath/rails.h"

enum { DEFAULT_MBIT = 200 };

/* `prepare_hosts` makes two rails. Only the client calls the functions below. */
void add_rail(int rail);
/* Gives each host this nftables rule for what arrives on the rail. `set_fault` removes it. */
void filter_rail(int rail, const char *rule);
/* Runs a shell command on one host, or on both. There, $HOST is the last byte of its addresses. */
enum host { SERVER = 1, CLIENT = 2, BOTH = 3 };
__attribute__((format(printf, 2, 3))) void run_on(enum host hosts, const char *format, ...);

#endif
