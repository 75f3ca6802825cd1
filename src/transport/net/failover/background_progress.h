/* Progresses a network's links from a thread that the whole process shares. It runs their failover,
 * and sends the slots that an engine without a proxy thread has left behind. */
#ifndef COMM_TRANSPORT_NET_FAILOVER_BACKGROUND_PROGRESS_H
#define COMM_TRANSPORT_NET_FAILOVER_BACKGROUND_PROGRESS_H

#include "transport/net/proxy/scheduler.h"

struct failover;

/* Starts zeroed, but for `scheduler`. */
struct background_progress {
    struct event_loop_member member;
    struct proxy_scheduler *scheduler;
    struct failover *_Atomic failovers; /* One thread adds to this list while another walks it. */
    atomic_bool is_sending;             /* There may be slots that an engine has left behind. */
    int64_t moved_ms;                   /* One of those last moved at this time. */
};

comm_result_t background_progress_start(struct background_progress *background);

/* It need not have started. No other thread may be running the connections. */
void background_progress_stop(struct background_progress *background);

/* Adds a connection to the scheduler, with failover if the transport has it. */
comm_result_t background_progress_add_link(struct background_progress *background,
                                           const struct network_link *link,
                                           struct proxy_connection **added);

/* Once it has stopped, this closes and frees all of the scheduler's connections. */
void background_progress_drop_links(struct background_progress *background);

/* Makes the thread progress the sending ends until they have no slot left. */
void background_progress_send_rest(struct background_progress *background);

#endif
