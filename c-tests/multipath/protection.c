/* Striped transfers that the device has to refuse. c-tests/tcp/paths.c has more, with a stalled rail. */
#include "rails.h"

#include <sys/mman.h>

enum { STRIPED = 1 << 18, PAGE = 4096, OVERRUN = 16 };

static struct side side;
static struct buffer own, peers;

static void connect_with_large_buffers(void)
{
    side = new_side(open_adapter());
    connect_on_all_rails(&side);
    own = new_buffer(side.adapter, 2 * STRIPED);
    exchange(&own, &peers, sizeof own);
}

static void write_to_peer(DAT_LMR_TRIPLET *source, DAT_RMR_TRIPLET *target, int cookie)
{
    OK(dat_ep_post_rdma_write(side.ep, 1, source, COOKIE(cookie), target, 0));
}

/* Only the write's tail, which is short enough to be sent inline, reaches outside the LMR. */
static void overrun_the_source(int protection_beyond)
{
    connect_with_large_buffers();
    if (!is_server()) {
        struct buffer source = {
            .bytes = mmap(NULL, STRIPED + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
        };

        CHECK(source.bytes != MAP_FAILED);
        memset(source.bytes, 1, STRIPED + PAGE);
        OK(mprotect(source.bytes + STRIPED, PAGE, protection_beyond));
        OK(dat_lmr_create(side.adapter->ia, DAT_MEM_TYPE_VIRTUAL,
                          (DAT_REGION_DESCRIPTION){.for_va = source.bytes}, STRIPED, side.adapter->pz,
                          DAT_MEM_PRIV_ALL_FLAG, DAT_VA_TYPE_VA, &source.lmr, &source.local_key,
                          &source.remote_key, &(DAT_VLEN){0}, &(DAT_VADDR){0}));
        write_to_peer(LOCAL(source, 0, STRIPED + OVERRUN), REMOTE(peers, 0, STRIPED + OVERRUN), 1);
        EXPECT_DTO(side.sent, 1, ERR_LOCAL_PROTECTION);
        EXPECT_CONNECTION(side, BROKEN);
    }
    meet();
    CHECK(is_zero(own.bytes + STRIPED, OVERRUN));
}

TEST(a_striped_write_that_overruns_its_lmr_fails)
{
    overrun_the_source(PROT_READ);
}

TEST(a_striped_write_that_overruns_its_lmr_into_an_unreadable_page_fails)
{
    overrun_the_source(PROT_NONE);
}

TEST(a_striped_write_with_a_wrong_rkey_does_not_fail_the_good_one_before_it)
{
    connect_with_large_buffers();
    if (!is_server()) {
        DAT_RMR_TRIPLET wrong = *REMOTE(peers, STRIPED, STRIPED);

        wrong.rmr_context = ~peers.remote_key;
        write_to_peer(LOCAL(own, 0, 2 * STRIPED), REMOTE(peers, 0, 2 * STRIPED), 1);
        EXPECT_DTO(side.sent, 1, SUCCESS);
        fill(own.bytes, STRIPED, 1);
        write_to_peer(LOCAL(own, 0, STRIPED), REMOTE(peers, 0, STRIPED), 2);
        write_to_peer(LOCAL(own, 0, STRIPED), &wrong, 3);
        EXPECT_DTO(side.sent, 2, SUCCESS);
        /* The peer's disconnect may overtake its NAK, and the write is then flushed. */
        CHECK(next_event(side.sent).event_data.dto_completion_event_data.status != DAT_DTO_SUCCESS);
    }
    meet();
    CHECK(holds(own.bytes, STRIPED, 1));
}
