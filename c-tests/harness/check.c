/* The checks that fail or skip a test; see check.h. */
#include "check.h"

#include <stdarg.h>

bool on_stock;
const char *test_name = "";
int test_number;

void check_equal(const char *file, int line, const char *what, uint64_t got, uint64_t expected)
{
    if (got == expected)
        return;
    printf("  %s:%d: %s is %#llx, not %#llx\n", file, line, what, (unsigned long long)got,
           (unsigned long long)expected);
    _exit(1);
}

void skip(const char *reason, ...)
{
    va_list args;

    printf("skip %s: ", test_name);
    va_start(args, reason);
    vprintf(reason, args);
    va_end(args);
    putchar('\n');
    (on_stock ? _exit : exit)(SKIPPED);
}

char *need(const char *variable)
{
    if (!getenv(variable) || !*getenv(variable))
        skip("%s is not set", variable);
    return getenv(variable);
}
