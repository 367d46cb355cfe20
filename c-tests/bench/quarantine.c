/* dat_lmr_create while a peer has yet to acknowledge the end of many regions, for callgrind to
 * count. It runs on tcp-lo, where dropping all that arrives stands in for a stopped peer.
 *
 *   quarantine REGIONS
 */
#include "../tcp/loopback_rails.h"
#include "counting.h"

enum { STRIPED = 128 << 10 };

static struct buffer register_again(struct adapter *adapter, struct buffer buffer)
{
    OK(dat_lmr_create(adapter->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = buffer.bytes}, STRIPED,
                      adapter->pz, ALL_ACCESS, DAT_VA_TYPE_VA, &buffer.lmr, &buffer.local_key, &buffer.remote_key,
                      NULL, NULL));
    return buffer;
}

int main(int argc, char **argv)
{
    int count = argc > 1 ? atoi(argv[1]) : 1;
    struct buffer *known = calloc(count, sizeof *known);
    struct side a, b;

    use_both_rails();
    setenv("DATRAIL_PATH_TIMEOUT", "3600000", 1);
    connected_pair(&a, &b);
    UNTIL(path_of(&a, 1).is_up && path_of(&b, 1).is_up);
    a.memory = new_buffer(a.adapter, STRIPED);
    b.memory = new_buffer(b.adapter, STRIPED);
    for (int i = 0; i < count; i++) {
        known[i] = register_again(b.adapter, b.memory);
        OK(WRITE(a, STRIPED, REMOTE(known[i], 0, STRIPED), i, 0));
        EXPECT_DTO(a.sent, i, SUCCESS);
    }
    for (int rail = 0; rail < 2; rail++)
        set_stalled(rail, true);
    for (int i = 0; i < count; i++)
        OK(dat_lmr_free(known[i].lmr));
    /* The reactor takes the revocations, and must not be counted. */
    sleep(1);
    COUNTED("create", EACH_OPERATION OK(dat_lmr_free(register_again(b.adapter, b.memory).lmr)));
    _exit(0);
}
