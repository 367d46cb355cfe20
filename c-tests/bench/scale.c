/* Makes many connections between two nodes, and fails if the later ones take more memory each.
 *
 *   scale COUNT [PATHS]    with PATHS, each must get that many
 */
#include "peer.h"

#include <dat2/datrail.h>
#include <malloc.h>

enum { PARTS = 4 };

static double heap(void)
{
    struct mallinfo2 now = mallinfo2();

    return now.uordblks + now.hblkhd;
}

static int paths_up(DAT_EP_HANDLE ep)
{
    DATRAIL_PATH paths[8];
    DAT_COUNT count, up = 0;

    OK(datrail_query_paths(ep, COUNT(paths), paths, &count));
    while (count-- > 0)
        up += paths[count].is_up;
    return up;
}

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    /* mallinfo2 does not see the library's private heap. */
    setenv("DATRAIL_ALLOCATOR", "libc", 1);
    int each = atoi(argv[1]) / PARTS, paths = argc > 2 ? atoi(argv[2]) : 0;
    struct side side = new_bare_side(open_adapter());
    struct card peer = swap_cards(&side, 0);
    DAT_EP_HANDLE *all = calloc(each * PARTS, sizeof *all);
    double bytes[PARTS];

    for (int part = 0; part < PARTS; part++) {
        double start = seconds(), before = heap();

        for (int i = part * each; i < (part + 1) * each; i++) {
            OK(dat_ep_create(side.adapter->ia, side.adapter->pz, side.received, side.sent, side.connection, NULL, &all[i]));
            side.ep = all[i];
            OK(RECEIVE(side, 0, 8, 0));
            OK(is_server() ? dat_cr_accept(next_request(side.adapter), side.ep, 0, NULL)
                           : start_connect(&side, &peer, 0, NULL));
            EXPECT_CONNECTION(side, ESTABLISHED);
            UNTIL(paths_up(side.ep) >= paths);
        }
        bytes[part] = (heap() - before) / each;
        printf("connections %5d to %5d: %7.0f us and %5.1f kB each\n", part * each + 1, (part + 1) * each,
               (seconds() - start) / each * 1e6, bytes[part] / 1000);
    }
    for (int i = 0; i < each * PARTS; i++) {
        side.ep = all[i];
        OK(SEND(side, 8, 8, 0, DAT_COMPLETION_SUPPRESS_FLAG));
        EXPECT_DTO(side.received, 0, SUCCESS);
    }
    /* Guards against measuring the wrong heap: in the library's, a connection takes more than 1000
     * bytes. */
    CHECK(bytes[0] > 1000);
    /* Tables grow by doubling, so the second half of the connections is compared with the first. */
    CHECK(bytes[2] + bytes[3] < 1.25 * (bytes[0] + bytes[1]));
    meet();
    fflush(stdout);
    /* The kernel frees the connections faster than dat_ia_close would. */
    _exit(0);
}
