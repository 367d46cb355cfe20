/* Many connections between the two nodes, on one set of EVDs, with numbered messages on each. */
#ifndef CROWD_H
#define CROWD_H

#include "rails.h"

struct crowd {
    /* The adapter, the EVDs and the memory. Its `ep` is that of the last connection. */
    struct side side;
    struct card peer;
    /* NULL if each endpoint has its own receives. */
    DAT_SRQ_HANDLE srq;
    int count;
    DAT_EP_HANDLE *eps;
};

/* Prepares room for `count` connections, and a service point. */
struct crowd new_crowd(struct adapter *adapter, int count, bool has_srq);
/* Makes them all, with these flags. */
void connect_crowd(struct crowd *crowd, DAT_CONNECT_FLAGS flags);
/* The connection with this number, for the functions of rails.h. */
struct side *member(struct crowd *crowd, int number);
uint64_t total_failovers(struct crowd *crowd);

/* Keeps messages going both ways on the first `busy` connections until `script` has returned on the
 * client, and then sends one more each way on all. A message that is lost, repeated, out of order or
 * damaged fails the test, and so does a receive that is not accounted for. */
void run_crowd(struct crowd *crowd, int busy, void (*script)(struct crowd *crowd));
/* Returns once each busy connection has had several answers. */
void await_answers(void);
/* Has the idle connections carry one message each, and returns once that is answered. */
void use_idle_connections(void);

#endif
