/* Looks after a network's links from a thread that the whole process shares: it heals them, and
 * sends what an engine without a proxy has left behind. */
#ifndef COMM_TRANSPORT_NET_FAILOVER_BACKGROUND_PROGRESS_H
#define COMM_TRANSPORT_NET_FAILOVER_BACKGROUND_PROGRESS_H

#include "control/loop.h"

struct pumps;

/* Starts zeroed, but for `pumps`. */
struct tender {
    struct loop_member member;
    struct pumps *pumps;
    atomic_bool is_sending;
    int64_t moved_ms;
};

comm_result_t tender_start(struct tender *tender);

/* It need not have started. No other thread may be running the pumps. */
void tender_stop(struct tender *tender);

/* Has it run the sending ends until they have no slot left. */
void tender_send_rest(struct tender *tender);

#endif
