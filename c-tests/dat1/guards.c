/* Guard bytes and guard pages; see guards.h. */
#include "guards.h"

#include <sys/mman.h>

/* More than a whole 2.0 event. */
enum { GUARD_BYTES = 128, GUARD = 0xA5 };

static struct output {
    struct output *next;
    size_t size;
    unsigned char bytes[];
} *outputs;

bool is_untouched(const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        if (((const unsigned char *)bytes)[i] != GUARD)
            return false;
    return true;
}

static void check_guards(void)
{
    for (struct output *output = outputs; output; output = output->next) {
        CHECK(is_untouched(output->bytes, GUARD_BYTES));
        CHECK(is_untouched(output->bytes + GUARD_BYTES + output->size, GUARD_BYTES));
    }
}

void *between_guard_bytes(size_t size)
{
    struct output *output = malloc(sizeof *output + size + 2 * GUARD_BYTES);

    if (!outputs)
        atexit(check_guards);
    *output = (struct output){outputs, size};
    memset(output->bytes, GUARD, size + 2 * GUARD_BYTES);
    outputs = output;
    return output->bytes + GUARD_BYTES;
}

void *before_unmapped_page(const void *bytes, size_t size)
{
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    OK(mprotect(pages + page, page, PROT_NONE));
    return memcpy(pages + page - size, bytes, size);
}
