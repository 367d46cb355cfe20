/* Makes two hosts in network namespaces, and causes faults on their rails; see hosts.h. */
#include "hosts.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static pid_t server;

void run_on(enum host hosts, const char *format, ...)
{
    char command[2000], target[16];
    va_list args;

    va_start(args, format);
    CHECK(vsnprintf(command, sizeof command, format, args) < (int)sizeof command);
    va_end(args);
    for (enum host host = SERVER; host <= CLIENT; host++) {
        pid_t child;

        if (!(hosts & host))
            continue;
        snprintf(target, sizeof target, "%d", host == SERVER ? server : getpid());
        char *argv[] = {"nsenter", "--net", "--target", target, "env", host == SERVER ? "HOST=1" : "HOST=2",
                        "sh",      "-ec",   command,    NULL};
        OK(posix_spawnp(&child, argv[0], NULL, NULL, argv, environ));
        EQUAL(finish_child(child), 0);
    }
}

static void await_carrier(int rail)
{
    run_on(BOTH, "until ip link show rail%d | grep -q 'state UP'; do sleep 0.01; done", rail);
}

void set_rate(int rail, int mbit)
{
    if (mbit)
        run_on(BOTH, "tc qdisc replace dev rail%d root tbf rate %dmbit burst 32k latency 20ms", rail, mbit);
    else
        run_on(BOTH, "tc qdisc delete dev rail%d root", rail);
}

void add_rail(int rail)
{
    run_on(CLIENT, "ip link add name rail%1$d type veth peer name rail%1$d netns %2$d", rail, server);
    run_on(BOTH,
           "nft 'add table inet faults; add chain inet faults rail%1$d { type filter hook input priority 0; }';"
           "ip address add 198.18.%1$d.$HOST/24 dev rail%1$d; ip link set rail%1$d up",
           rail);
    set_rate(rail, DEFAULT_MBIT);
    await_carrier(rail);
}

void use_a_third_rail(void)
{
    if (!is_server())
        add_rail(2);
}

int rail_count(void)
{
    return 2;
}

static void filter_on(enum host hosts, int rail, const char *rule)
{
    run_on(hosts, "nft 'add rule inet faults rail%1$d iifname rail%1$d %2$s'", rail, rule);
}

void filter_rail(int rail, const char *rule)
{
    filter_on(BOTH, rail, rule);
}

/* As in the lab, DROPS_ALL and DROPS_ACKNOWLEDGEMENTS drop only the client's packets. */
void set_fault(int rail, enum fault fault)
{
    run_on(BOTH, "nft flush chain inet faults rail%1$d; ip link set rail%1$d up", rail);
    if (fault == DROPS_ALL || fault == DROPS_ACKNOWLEDGEMENTS)
        filter_on(SERVER, rail, fault == DROPS_ALL ? "drop" : "meta length < 256 drop");
    if (fault == DROPS_LARGE_PACKETS)
        filter_rail(rail, "meta length > 1000 drop");
    if (fault == LOSES_A_FIFTH) {
        /* Otherwise the filter would see one packet for many segments. */
        run_on(BOTH, "ip link set rail%d gso_max_segs 1", rail);
        filter_rail(rail, "numgen random mod 5 0 drop");
    }
    if (fault == NO_CARRIER || fault == SWITCHED_OFF)
        run_on(fault == NO_CARRIER ? SERVER : CLIENT, "ip link set rail%d down", rail);
}

void mend_rails(void)
{
}

void meet_despite_faults(void)
{
    meet();
}

int queue_pairs(void)
{
    return number_from("ss -Htn state established | wc -l");
}

/* A namespace ends with its last user, and deletes the far ends of its veths. A host that finishes first
 * would thus take the other's rails away. */
static void hold_peers_namespace(void)
{
    char path[40];
    pid_t peer;

    exchange(&(pid_t){getpid()}, &peer, sizeof peer);
    snprintf(path, sizeof path, "/proc/%d/ns/net", peer);
    CHECK(open(path, O_RDONLY | O_CLOEXEC) >= 0);
}

void prepare_hosts(void)
{
    int sockets[2];

    OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets));
    /* The first process only waits for both, since a test may end either without its exit handlers. */
    pid_t pids[2];
    for (int node = 0; node < 2; node++) {
        CHECK((pids[node] = fork()) >= 0);
        if (pids[node] > 0)
            continue;
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        OK(unshare(CLONE_NEWNET | CLONE_NEWNS));
        OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
        OK(mount("sysfs", "/sys", "sysfs", 0, NULL));
        setenv("NODE", node ? "1" : "0", 1);
        setenv("TEST_IA", "tcp-rail0", 1);
        close(sockets[1 - node]);
        use_peer_socket(sockets[node]);
        server = pids[0];
        hold_peers_namespace();
        if (!is_server()) {
            run_on(BOTH, "ip link set lo up");
            for (int rail = 0; rail < rail_count(); rail++)
                add_rail(rail);
        }
        meet();
        return;
    }
    close(sockets[0]);
    close(sockets[1]);
    for (int left = 2, status; left > 0; left--) {
        CHECK(wait(&status) > 0);
        if (WIFSIGNALED(status))
            printf("  a host was ended by a signal: %s\n", strsignal(WTERMSIG(status)));
        if (status != 0)
            exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
    }
    exit(0);
}
