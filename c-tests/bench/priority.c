/* Between two nodes: the round trip of a small write, in ms, on a best-effort and on a low-latency
 * connection, while a third keeps the rail full. */
#include "peer.h"

enum { BLOCK = 256 << 10, ROUND_TRIPS = 25 };

static struct side bulk;
static struct card bulk_peer;

static void *saturate(void *unused)
{
    for (int i = 0;; i++) {
        OK(WRITE(bulk, BLOCK, REMOTE(bulk_peer.memory, 0, BLOCK), 0, 0));
        if (i > 0)
            EXPECT_DTO(bulk.sent, 0, SUCCESS);
    }
    return unused;
}

int main(void)
{
    static const DAT_QOS classes[] = {DAT_QOS_BEST_EFFORT, DAT_QOS_LOW_LATENCY};
    struct side sides[2];
    struct card peers[2];

    bulk = new_side(open_adapter());
    bulk.memory = new_buffer(bulk.adapter, BLOCK);
    bulk_peer = connect_to_peer(&bulk);
    for (int i = 0; i < 2; i++) {
        DAT_EP_ATTR attr = attributes(4);

        attr.qos = classes[i];
        sides[i] = new_side_with(bulk.adapter, &attr);
        peers[i] = connect_to_peer(&sides[i]);
    }
    if (!is_server())
        OK(pthread_create(&(pthread_t){0}, NULL, saturate, NULL));
    sleep(1);
    for (int i = 0; i < 2 && !is_server(); i++) {
        double start = seconds();

        for (int trip = 0; trip < ROUND_TRIPS; trip++) {
            OK(WRITE(sides[i], 8, REMOTE(peers[i].memory, 0, 8), 0, 0));
            EXPECT_DTO(sides[i].sent, 0, SUCCESS);
        }
        printf("%s %.1f ms\n", i ? "low latency" : "best effort", (seconds() - start) / ROUND_TRIPS * 1e3);
    }
    meet();
    fflush(stdout);
    _exit(0);
}
