/* Two rails on loopback, and faults on their sockets; see loopback_rails.h. */
#include "loopback_rails.h"

#include <arpa/inet.h>
#include <linux/filter.h>

/* Weak, for a program that must also load on stock. */
#pragma weak datrail_query_paths

enum { DESCRIPTORS = 1024 };

static const char *const rails[] = {"127.0.0.1", "127.0.0.2"};
static int exempt = -1;

void use_both_rails(void)
{
    setenv("DATRAIL_MULTIPATH", "always", 1);
    setenv("DATRAIL_EXTRA_PATHS", "eager", 1);
    setenv("DATRAIL_RAILS", rails[1], 1);
    /* Where a chunk goes must not depend on timing. */
    setenv("DATRAIL_SCHEDULING", "equal", 1);
    setenv("DATRAIL_DEMOTION_LIMIT", "1", 1);
    /* Valgrind's pauses must not cost the path that is to survive. */
    setenv("DATRAIL_PATH_TIMEOUT", "10000", 1);
}

DATRAIL_PATH path_of(struct side *side, int rail)
{
    DATRAIL_PATH paths[2] = {0};

    OK(datrail_query_paths(side->ep, 2, paths, &(DAT_COUNT){0}));
    return paths[rail];
}

void exempt_from_faults(int descriptor)
{
    exempt = descriptor;
}

static bool is_on_rail(int descriptor, int rail)
{
    struct sockaddr_in peer = {0};

    return descriptor != exempt &&
           getpeername(descriptor, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.sin_family == AF_INET && peer.sin_addr.s_addr == inet_addr(rails[rail]);
}

void shut_down_rail(int rail)
{
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        if (is_on_rail(descriptor, rail))
            shutdown(descriptor, SHUT_RDWR);
}

void set_stalled(int rail, bool is_stalled)
{
    struct sock_filter verdict = BPF_STMT(BPF_RET | BPF_K, is_stalled ? 0 : UINT32_MAX);
    struct sock_fprog filter = {.len = 1, .filter = &verdict};

    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        if (is_on_rail(descriptor, rail))
            OK(setsockopt(descriptor, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter));
}
