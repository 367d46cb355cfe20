/* Makes multipath connections, and causes faults on their rails; see rails.h. */
#include "rails.h"

#include <stdarg.h>

enum { MAX_PATHS = 8 };

int rail_count(void)
{
    int count = 1;

    need("IN_LAB");
    for (const char *rails = need("RAILS"); *rails; rails++)
        count += *rails == ' ';
    return count;
}

__attribute__((format(printf, 1, 2))) static void shell(const char *format, ...)
{
    char command[600];
    va_list args;

    va_start(args, format);
    vsnprintf(command, sizeof command, format, args);
    va_end(args);
    OK(system(command));
}

/* Soft-RoCE's connection manager stops for good when the kernel refuses one of its packets, as it
 * may on a link with no carrier. So this filter traps its packets, which are those for QP 1. A
 * trapped packet counts as sent. */
#define TRAP_CONNECTION_MANAGER                                                                    \
    "tc filter add dev rail%1$d egress pref 1 protocol ip u32 match ip protocol 17 0xff"           \
    " match u32 1 0xffffff at 32 action trap"
#define REGAIN_CARRIER                                                                             \
    "ip link set rail%1$d protodown off; until ip link show rail%1$d | grep -q 'state UP'; do :; done;" \
    "tc filter delete dev rail%1$d egress"

void set_fault(int rail, enum fault fault)
{
    static enum fault current[MAX_PATHS];
    /* On TCP, acknowledgements can only be told from data by their size. */
    const char *acknowledgements = is_on_tcp() ? "match u16 0 0xff00 at 2"
                                               : "match ip protocol 17 0xff match u8 17 0xff at 28";

    if (current[rail] == NO_CARRIER)
        shell(REGAIN_CARRIER, rail);
    if (current[rail] == SWITCHED_OFF)
        shell("ip link set rail%d up", rail);
    if (current[rail] == DROPS_ALL || current[rail] == DROPS_ACKNOWLEDGEMENTS)
        shell("tc filter delete dev eth%d parent 2: pref 1", rail);
    current[rail] = fault;
    if (fault == DROPS_ALL || fault == DROPS_ACKNOWLEDGEMENTS)
        shell("tc filter add dev eth%d parent 2: pref 1 protocol %s u32 %s flowid 2:3", rail,
              fault == DROPS_ALL ? "all" : "ip",
              fault == DROPS_ALL ? "match u8 0 0" : acknowledgements);
    if (fault == NO_CARRIER)
        shell(TRAP_CONNECTION_MANAGER " && ip link set rail%1$d protodown on", rail);
    if (fault == SWITCHED_OFF)
        shell("ip link set rail%d down", rail);
}

DAT_RETURN connect_with_flags(struct side *side, struct card *peer, DAT_CONNECT_FLAGS flags)
{
    return dat_ep_connect(side->ep, (DAT_IA_ADDRESS_PTR)&peer->address, peer->qualifier, FOR_EVER,
                          0, NULL, DAT_QOS_BEST_EFFORT, flags);
}

struct card connect_on_all_rails(struct side *side)
{
    int rails = rail_count();

    /* A test that failed may have left a fault behind. */
    for (int rail = 0; rail < rails && !is_server(); rail++)
        shell("ip link set rail%1$d up; tc filter delete dev eth%1$d parent 2: pref 1 2>&-;" REGAIN_CARRIER,
              rail);
    struct card peer = swap_cards(side, 0);

    OK(is_server() ? dat_cr_accept(next_request(side->adapter), side->ep, 0, NULL)
                   : connect_with_flags(side, &peer, DAT_CONNECT_MULTIPATH_FLAG));
    EXPECT_CONNECTION(*side, ESTABLISHED);
    UNTIL(paths_up(side) == rails);
    meet();
    return peer;
}

DATRAIL_PATH path_of(struct side *side, int rail)
{
    DATRAIL_PATH paths[MAX_PATHS];
    DAT_COUNT count;

    OK(datrail_query_paths(side->ep, MAX_PATHS, paths, &count));
    CHECK(rail < count);
    return paths[rail];
}

int paths_up(struct side *side)
{
    DATRAIL_PATH paths[MAX_PATHS];
    DAT_COUNT count, up = 0;

    OK(datrail_query_paths(side->ep, MAX_PATHS, paths, &count));
    while (count-- > 0)
        up += paths[count].is_up;
    return up;
}
