/* The ppoll of wait.rs, in which pthread_cancel may act. It is in C because pthread_cleanup_push,
 * which has on_cancel run in that case, is a macro that Rust cannot use. */

#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>

/* Returns 0 or an error number. A null timeout waits for ever. */
int datrail_sleep(struct pollfd *descriptors, nfds_t count, const struct timespec *timeout,
                  void (*on_cancel)(void *), void *argument)
{
    int error;

    pthread_cleanup_push(on_cancel, argument);
    error = ppoll(descriptors, count, timeout, NULL) < 0 ? errno : 0;
    pthread_cleanup_pop(0);
    return error;
}
