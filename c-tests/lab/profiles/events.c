/* Asynchronous events that Soft-RoCE does not raise. A new context's `async_fd` is an epoll set of the
 * kernel's descriptor and an eventfd. datrail polls a copy of it, and so learns of both. */
#include "profile.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static struct source {
    struct ibv_context *context;
    int kernel_fd, own_fd, both_fd;
    struct source *next;
} *sources;

static struct pending {
    struct ibv_context *context;
    struct ibv_async_event event;
    struct pending *next;
} *pending;

/* The thread's latest event was one of these. It holds the lock until it has acknowledged that,
 * which keeps the event's QP from being destroyed. libibverbs must not count the acknowledgement. */
static _Thread_local bool has_own_event;

static struct source **link_to(const struct ibv_context *context)
{
    struct source **link = &sources;

    while ((*link)->context != context)
        link = &(*link)->next;
    return link;
}

void add_event_source(struct ibv_context *context)
{
    struct source *source = malloc(sizeof *source);

    *source = (struct source){context, context->async_fd, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                              epoll_create1(EPOLL_CLOEXEC), sources};
    fcntl(source->kernel_fd, F_SETFL, O_NONBLOCK);
    epoll_ctl(source->both_fd, EPOLL_CTL_ADD, source->kernel_fd, &(struct epoll_event){.events = EPOLLIN});
    epoll_ctl(source->both_fd, EPOLL_CTL_ADD, source->own_fd, &(struct epoll_event){.events = EPOLLIN});
    context->async_fd = source->both_fd;
    sources = source;
}

void restore_async_fd(struct ibv_context *context)
{
    lock_profile();
    context->async_fd = (*link_to(context))->kernel_fd;
    unlock_profile();
}

/* Removes the oldest event of `context`, or of `qp` if that is given. Returns whether there was one. */
static bool take_event(const struct ibv_context *context, const struct ibv_qp *qp, struct ibv_async_event *event)
{
    for (struct pending **link = &pending, *next; (next = *link); link = &next->next) {
        if (next->context == context && (!qp || next->event.element.qp == qp)) {
            *event = next->event;
            *link = next->next;
            free(next);
            return true;
        }
    }
    return false;
}

void remove_event_source(struct ibv_context *context)
{
    struct source **link = link_to(context), *source = *link;

    while (take_event(context, NULL, &(struct ibv_async_event){0}))
        continue;
    context->async_fd = source->kernel_fd;
    close(source->own_fd);
    close(source->both_fd);
    *link = source->next;
    free(source);
}

void raise_event(struct ibv_context *context, struct ibv_async_event event)
{
    struct pending **link = &pending;

    while (*link)
        link = &(*link)->next;
    *link = malloc(sizeof **link);
    **link = (struct pending){context, event, NULL};
    eventfd_write((*link_to(context))->own_fd, 1);
}

/* For tests: raises the event on every open device. The port itself goes on working. */
void profile_raise_port_error(int port)
{
    lock_profile();
    for (struct source *source = sources; source; source = source->next)
        raise_event(source->context, (struct ibv_async_event){{.port_num = port}, IBV_EVENT_PORT_ERR});
    unlock_profile();
}

void forget_events_of(const struct ibv_qp *qp)
{
    while (take_event(qp->context, qp, &(struct ibv_async_event){0}))
        continue;
}

/* It never blocks. Both libraries poll the descriptor first. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    lock_profile();
    struct source *source = *link_to(context);
    has_own_event = take_event(context, NULL, event);
    if (has_own_event)
        return 0;
    eventfd_read(source->own_fd, &(eventfd_t){0});
    context->async_fd = source->kernel_fd;
    int code = REAL(ibv_get_async_event)(context, event);
    unlock_profile();
    return code;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (!has_own_event)
        return REAL(ibv_ack_async_event)(event);
    has_own_event = false;
    unlock_profile();
}
