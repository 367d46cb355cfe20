/* A small test runner. Each test runs in a process of its own, on the library that the
 * loader finds; TEST_LIBRARY says whether that should be "datrail", "stock" or
 * "release", which is the earlier datrail that c-tests/release-suite tests against.
 * With TEST_DAT1, the harness is built for DAT 1.2. */
#ifndef CHECK_H
#define CHECK_H

#ifdef TEST_DAT1
#include <dat/udat.h>
#else
#include <dat2/udat.h>

#include <dat2/dat_ib_extensions.h>
#endif
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* These symbols are weak, because stock lacks them and the same binary must load there. */
#pragma weak dat_cno_fd_create
#pragma weak dat_cno_trigger
#pragma weak dat_csp_create
#pragma weak dat_csp_free
#pragma weak dat_csp_query
#pragma weak dat_ep_common_connect
#pragma weak dat_ep_post_rdma_read_to_rmr
#pragma weak dat_ep_post_send_with_invalidate
#pragma weak dat_rmr_create_for_ep

void register_test(const char *name, const char *difference, void (*body)(void));

/* A program may define this. It runs in the process of each test, before its body. */
__attribute__((weak)) void before_test(void);

#define DEFINE_TEST(name, difference)                                                              \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        register_test(#name, difference, name);                                                    \
    }                                                                                              \
    static void name(void)

/* A test that both libraries pass. */
#define TEST(name) DEFINE_TEST(name, NULL)
/* A test that stock does not pass. `difference` names a row of docs/differences.md. */
#define OURS(name, difference) DEFINE_TEST(name, difference)

extern bool on_stock;
extern const char *test_name;
/* The position of the running test among all, the same on both nodes. */
extern int test_number;

/* The exit status of a test that is skipped. */
enum { SKIPPED = 77 };
__attribute__((noreturn, format(printf, 1, 2))) void skip(const char *reason, ...);
void check_equal(const char *file, int line, const char *what, uint64_t got, uint64_t expected);

#define EQUAL(got, expected)                                                                       \
    check_equal(__FILE__, __LINE__, #got, (uint64_t)(got), (uint64_t)(expected))
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, DAT_SUCCESS)
#define FAILS(call, type, subtype) EQUAL(call, DAT_CLASS_ERROR | (type) | (subtype))
#define FAILS_WITH(call, type) EQUAL(DAT_GET_TYPE(call), type)
#define COUNT(array) ((int)(sizeof(array) / sizeof(*(array))))

/* Polls for something that must happen. The runner's time limit ends a test where it never does. */
#define UNTIL(condition)                                                                           \
    while (!(condition))                                                                           \
    usleep(1000)

/* The value of a variable that the test cannot do without. */
char *need(const char *variable);

#endif
