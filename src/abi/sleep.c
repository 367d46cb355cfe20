/* A sleep in which the thread can be cancelled. Only C can have a handler run for that. */

#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>

/* Returns 0 or an error number. A null timeout is for ever. */
int datrail_sleep(struct pollfd *descriptors, nfds_t count, const struct timespec *timeout,
                  void (*on_cancel)(void *), void *argument)
{
    int error;

    pthread_cleanup_push(on_cancel, argument);
    error = ppoll(descriptors, count, timeout, NULL) < 0 ? errno : 0;
    pthread_cleanup_pop(0);
    return error;
}
