/* A stretch of a program whose instructions callgrind counts, on all threads. */
#ifndef COUNTING_H
#define COUNTING_H

#include <stdbool.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

/* The first round is a warm-up. */
enum { OPERATIONS = 64, ROUNDS = 2 };

/* How long the device gets to complete an operation before the program polls, in microseconds. */
static useconds_t pause_per_operation = 2000;
/* A poll of the current stretch has come too early, and found nothing. */
static bool has_polled_in_vain;

/* A stretch with an early poll is run again with longer pauses, so that no count depends on time. */
#define COUNTED(name, statements)                                                                  \
    for (int round_ = 0; round_ < ROUNDS; round_++) {                                              \
        has_polled_in_vain = false;                                                                \
        CALLGRIND_START_INSTRUMENTATION;                                                           \
        CALLGRIND_ZERO_STATS;                                                                      \
        statements;                                                                                \
        if (has_polled_in_vain)                                                                    \
            round_--, pause_per_operation *= 2;                                                    \
        else if (round_ > 0)                                                                       \
            CALLGRIND_DUMP_STATS_AT(name);                                                         \
    }
#define EACH_OPERATION for (int i = 0; i < OPERATIONS; i++)
#define UNCOUNTED(statements)                                                                      \
    do {                                                                                           \
        CALLGRIND_TOGGLE_COLLECT;                                                                  \
        statements;                                                                                \
        CALLGRIND_TOGGLE_COLLECT;                                                                  \
    } while (0)
#define AWAIT_COMPLETIONS(count) UNCOUNTED(usleep(((count) + 2) * pause_per_operation))
#define POLL_UNTIL(has_found)                                                                      \
    while (!(has_found))                                                                           \
    has_polled_in_vain = true

#endif
