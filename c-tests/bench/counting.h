/* A stretch of a program whose instructions callgrind counts, on all threads. */
#ifndef COUNTING_H
#define COUNTING_H

#include <unistd.h>
#include <valgrind/callgrind.h>

/* The first round is a warm-up. */
enum { OPERATIONS = 64, ROUNDS = 4 };

#define COUNTED(name, round, statements)                                                           \
    do {                                                                                           \
        CALLGRIND_START_INSTRUMENTATION;                                                           \
        CALLGRIND_ZERO_STATS;                                                                      \
        statements;                                                                                \
        if (round > 0)                                                                             \
            CALLGRIND_DUMP_STATS_AT(name);                                                         \
    } while (0)
#define EACH_OPERATION for (int i = 0; i < OPERATIONS; i++)
#define AWAIT_COMPLETIONS usleep(200000)

#endif
