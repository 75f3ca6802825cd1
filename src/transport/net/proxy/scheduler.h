/* Owns a communicator's connections, and decides which of them get to progress in a pass.
 *
 * The links of collectives are few, and always in the active list. Those of sends may number
 * thousands, so each is active only while it is busy. Kernels tell nobody what they publish, so
 * every pass also polls a few of the inactive ones, and more of them when there is little else to
 * do. */
#ifndef COMM_TRANSPORT_NET_PROXY_SCHEDULER_H
#define COMM_TRANSPORT_NET_PROXY_SCHEDULER_H

#include "transport/net/proxy/connection.h"
#include <pthread.h>

/* Starts zeroed, but for `context`. One thread adds connections while others walk the lists. */
struct proxy_scheduler {
    struct proxy_context context;
    struct proxy_connection *_Atomic connections; /* The newest comes first. */
    uint64_t passes; /* This counts the passes over all receivers, which only one thread makes. */

    struct proxy_connection *_Atomic active;
    pthread_mutex_t active_lock; /* It is held to change that list, but not to walk it. */
    atomic_int inactive_count;
    struct proxy_connection *_Atomic next_polled; /* The poll of inactive ones goes on from here. */
    _Atomic uint64_t age;         /* It grows with each pass, and tells which are no longer busy. */
    _Atomic uint32_t idle_passes; /* This many passes have gone by since anything moved. */
    _Atomic int64_t polled_ns;    /* Inactive connections were last polled at this time. */
};

/* Adds a connection and starts connecting it. */
comm_result_t proxy_scheduler_add(struct proxy_scheduler *scheduler,
                                  const struct network_link *link, struct proxy_connection **added);

/* Makes one pass, in which each connection progresses that has work and is not locked. Returns
 * whether anything moved. A receiving end has work while it `wants_data`, or with `all_receivers`
 * at least every few passes. An inactive connection may take many passes to be noticed. */
bool proxy_scheduler_run(struct proxy_scheduler *scheduler, bool all_receivers);

/* Makes the next pass look at this end, for data or for a slot that has been published. */
void proxy_scheduler_request(struct proxy_scheduler *scheduler,
                             struct proxy_connection *connection);

/* Closes and frees all connections. No other thread may be using them. */
void proxy_scheduler_clear(struct proxy_scheduler *scheduler);

#endif
