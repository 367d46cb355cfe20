/* Requests whose payload is copied when they are posted. */
#include "fixture.h"

/* The sends wait for their receives, so a payload that was not copied would be read too late. */
TEST(the_buffer_of_a_send_of_max_inline_bytes_can_be_reused_at_once)
{
    enum { SIZE = 200, SENDS = 4 };
    struct side a, b;

    setenv("DAPL_MAX_INLINE", "200", 1);
    connected_pair(&a, &b);
    need_rnr_retry(a.adapter);
    for (int i = 0; i < SENDS; i++) {
        fill(a.memory.bytes, SIZE, i);
        OK(SEND(a, 0, SIZE, i, 0));
    }
    memset(a.memory.bytes, 0, SIZE);
    for (int i = 0; i < SENDS; i++)
        OK(RECEIVE(b, i * SIZE, SIZE, i));
    for (int i = 0; i < SENDS; i++) {
        EXPECT_DTO(b.received, i, SUCCESS);
        CHECK(holds(b.memory.bytes + i * SIZE, SIZE, i));
    }
}

TEST(an_inline_send_needs_no_registered_memory)
{
    char text[] = "unregistered";
    struct side a, b;

    if (getenv("UNDER_QEMU"))
        skip("qemu-user has no process_vm_readv");
    connected_pair(&a, &b);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(dat_ep_post_send(a.ep, 1, &(DAT_LMR_TRIPLET){(uintptr_t)text, sizeof text, 0}, COOKIE(2), 0));
    EXPECT_DTO(a.sent, 2, SUCCESS);
    EXPECT_DTO(b.received, 1, SUCCESS);
    EQUAL(strcmp((char *)b.memory.bytes, text), 0);
}
