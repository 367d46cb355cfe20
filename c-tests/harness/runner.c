/* The main function of every test program: runs each test in a process of its own. */
#include "check.h"

#include <fnmatch.h>
#include <sys/wait.h>

enum { MAX_TESTS = 512, LIMIT_SECONDS = 60 };

static struct test {
    const char *name, *difference;
    void (*body)(void);
} tests[MAX_TESTS];
static int test_count;

void register_test(const char *name, const char *difference, void (*body)(void))
{
    CHECK(test_count < MAX_TESTS);
    tests[test_count++] = (struct test){name, difference, body};
}

static bool is_selected(const char *name, int count, char **patterns)
{
    bool has_choice = false, is_chosen = false;

    for (int i = 0; i < count; i++) {
        if (patterns[i][0] == '!' && fnmatch(patterns[i] + 1, name, 0) == 0)
            return false;
        has_choice |= patterns[i][0] != '!';
        is_chosen |= fnmatch(patterns[i], name, 0) == 0;
    }
    return is_chosen || !has_choice;
}

static bool matches_a_test(const char *pattern)
{
    for (int i = 0; i < test_count; i++)
        if (fnmatch(pattern + (*pattern == '!'), tests[i].name, 0) == 0)
            return true;
    return false;
}

static int run(const struct test *test)
{
    pid_t child = fork();
    int status;

    CHECK(child >= 0);
    if (child == 0) {
        test_name = test->name;
        if (on_stock && test->difference && !getenv("TEST_DIFFERENCES"))
            skip("stock differs (%s)", test->difference);
        alarm(getenv("TEST_SECONDS") ? atoi(getenv("TEST_SECONDS")) : LIMIT_SECONDS);
        if (before_test)
            before_test();
        test->body();
        exit(0);
    }
    EQUAL(waitpid(child, &status, 0), child);
    if (WIFSIGNALED(status))
        printf("  ended by a signal: %s\n", strsignal(WTERMSIG(status)));
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

/* TEST_SHARE, such as 1/4, selects every fourth test from the second on. */
static bool is_in_share(void)
{
    int share = 0, shares = 1;

    if (getenv("TEST_SHARE"))
        EQUAL(sscanf(getenv("TEST_SHARE"), "%d/%d", &share, &shares), 2);
    return test_number % shares == share;
}

/* The arguments are patterns for the names of the tests to run or, after a "!", to leave out. */
int main(int argc, char **argv)
{
    const char *library = getenv("TEST_LIBRARY");
    int passed = 0, failed = 0, skipped = 0;

    setvbuf(stdout, NULL, _IOLBF, 0);
#ifndef TEST_DAT1
    /* Stock is recognised by its dat_strerror, which has no name for DAT_PORT_IN_USE. */
    on_stock = dat_strerror(DAT_PORT_IN_USE, &(const char *){0}, NULL) != DAT_SUCCESS;
#endif
    if (library)
        EQUAL(on_stock, strcmp(library, "stock") == 0);

    /* Otherwise a renamed test would drop out of a suite unnoticed. */
    for (int i = 1; i < argc; i++) {
        if (!matches_a_test(argv[i])) {
            printf("FAIL no test matches %s\n", argv[i]);
            failed++;
        }
    }
    for (test_number = 0; test_number < test_count; test_number++) {
        const struct test *test = &tests[test_number];

        if (!is_selected(test->name, argc - 1, argv + 1) || !is_in_share())
            continue;
        int status = run(test);
        if (status != SKIPPED)
            printf("%s %s\n", status == 0 ? "ok  " : "FAIL", test->name);
        ++*(status == 0 ? &passed : status == SKIPPED ? &skipped : &failed);
    }
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed > 0;
}
