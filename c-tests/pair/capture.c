/* Captures packets on a netdev, to read their type-of-service bytes. */
#include "peer.h"

#include <arpa/inet.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>

int open_capture(const char *netdev)
{
    int capture = socket(AF_PACKET, SOCK_DGRAM, 0);
    struct sockaddr_ll link = {.sll_family = AF_PACKET,
                               .sll_protocol = htons(ETH_P_ALL),
                               .sll_ifindex = if_nametoindex(netdev)};

    if (capture < 0)
        skip("capturing packets is not permitted");
    /* Only root may enlarge the buffer. A failure is ignored, since the default is enough for a few
     * packets. */
    setsockopt(capture, SOL_SOCKET, SO_RCVBUFFORCE, &(int){16 << 20}, sizeof(int));
    OK(bind(capture, (struct sockaddr *)&link, sizeof link));
    return capture;
}

int next_mark(int capture, const char *text)
{
    unsigned char packet[2000];

    for (;;) {
        struct sockaddr_ll link;
        ssize_t size = recvfrom(capture, packet, sizeof packet, 0, (struct sockaddr *)&link,
                                &(socklen_t){sizeof link});

        CHECK(size > 0);
        if (link.sll_protocol == htons(ETH_P_IP) && memmem(packet, size, text, strlen(text)))
            return ((struct iphdr *)packet)->tos & ~IPTOS_ECN_MASK;
    }
}
