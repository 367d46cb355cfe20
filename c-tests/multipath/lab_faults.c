/* Causes faults on the lab's rails; see rails.h. */
#include "rails.h"

#include <fcntl.h>
#include <stdarg.h>

void prepare_hosts(void)
{
}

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

void use_a_third_rail(void)
{
    setenv("DATRAIL_RAILS", "rail1,rail2", 1);
}

/* It limits what this node sends. */
void set_rate(int rail, int mbit)
{
    shell("tc qdisc change dev eth%d root handle 1: tbf rate %dmbit burst 64k limit 4m", rail, mbit ? mbit : 100000);
}

/* The u32 selector and the class of `limit_cables` for a fault that drops packets, or else NULL. */
static const char *filter_of(enum fault fault)
{
    switch (fault) {
    case DROPS_ALL:
        return "all u32 match u8 0 0 flowid 2:3";
    case DROPS_ACKNOWLEDGEMENTS:
        /* On TCP, acknowledgements can only be told from data by their size. */
        return is_on_tcp() ? "ip u32 match u16 0 0xff00 at 2 flowid 2:3"
                           : "ip u32 match ip protocol 17 0xff match u8 17 0xff at 28 flowid 2:3";
    case DROPS_LARGE_PACKETS:
        /* Those of 4096 bytes or more, which every full packet is. */
        return "ip u32 match u16 0x1000 0x1000 at 2 flowid 2:3";
    case LOSES_A_FIFTH:
        return "all u32 match u8 0 0 flowid 2:4";
    default:
        return NULL;
    }
}

void set_fault(int rail, enum fault fault)
{
    static enum fault current[MAX_PATHS];

    if (current[rail] == NO_CARRIER)
        shell(REGAIN_CARRIER, rail);
    if (current[rail] == SWITCHED_OFF)
        shell("ip link set rail%d up", rail);
    if (filter_of(current[rail]))
        shell("tc filter delete dev eth%d parent 2: pref 1", rail);
    current[rail] = fault;
    if (filter_of(fault))
        shell("tc filter add dev eth%d parent 2: pref 1 protocol %s", rail, filter_of(fault));
    if (fault == NO_CARRIER)
        shell(TRAP_CONNECTION_MANAGER " && ip link set rail%1$d protodown on", rail);
    if (fault == SWITCHED_OFF)
        shell("ip link set rail%d down", rail);
}

void mend_rails(void)
{
    for (int rail = 0; rail < rail_count() && !is_server(); rail++)
        shell("ip link set rail%1$d up; tc filter delete dev eth%1$d parent 2: pref 1 2>&-;" REGAIN_CARRIER,
              rail);
}

void meet_despite_faults(void)
{
    static int meetings;
    char draft[4096], ours[4096], theirs[4096];

    snprintf(draft, sizeof draft, "%s/meeting.%d", need("OUT"), is_server());
    snprintf(ours, sizeof ours, "%s/meeting.%s.%d.%d", need("OUT"), test_name, meetings, is_server());
    snprintf(theirs, sizeof theirs, "%s/meeting.%s.%d.%d", need("OUT"), test_name, meetings++, !is_server());
    /* On 9p, creat fails if the other node removes the file before the call has returned. */
    OK(close(creat(draft, 0600)));
    OK(rename(draft, ours));
    while (unlink(theirs) != 0)
        usleep(20000);
}

int queue_pairs(void)
{
    return number_from("rdma resource show qp | grep -c 'type RC'");
}
