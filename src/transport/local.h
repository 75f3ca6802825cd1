/* What the transports within a host share: passing regions between ranks, and the layout of an
 * inbox, which holds every FIFO that one rank receives from one other. */
#ifndef COMM_TRANSPORT_LOCAL_H
#define COMM_TRANSPORT_LOCAL_H

#include "base/fifo.h"
#include "collectives/link_plan.h"
#include "control/bootstrap.h"
#include "device/gpu.h"
#include "device/kernels.h"
#include "device/region.h"

/* The rank that links belong to. All pointers outlive them. */
struct member {
    struct bootstrap *peers;
    const struct plan *plan;
    const struct link_plan *link_plan;
    const struct gpu *gpu;
    const struct kernels *kernels;
    int rank;
};

/* What another rank of the host needs to map a region. */
struct region_name {
    uint64_t key, bytes;
};

static inline int local_count(const struct member *me) {
    return grouping_size(&me->plan->hosts, me->plan->hosts.of[me->rank]);
}

/* The rank that is number `index` on this host. */
static inline int local_rank(const struct member *me, int index) {
    return me->plan->hosts.members[me->plan->hosts.start[me->plan->hosts.of[me->rank]] + index];
}

static inline bool local_uses(const struct member *me, int peer, enum transport transport) {
    return peer != me->rank && plan_transport(me->plan, me->rank, peer) == transport;
}

static inline bool local_is_in_process(const struct member *me, int peer) {
    return me->plan->facts[peer].process == me->plan->facts[me->rank].process;
}

/* Lets the ranks of this host open `region` until it is withdrawn. */
comm_result_t local_offer(const struct member *me, struct region *region, struct region_name *name);
void local_withdraw(const struct member *me, const struct region *region);

/* Maps what `peer` offers, for use from `device`. Gives NULL if the offer has been withdrawn. */
comm_result_t local_open(const struct member *me, int peer, struct region_name name, int device,
                         struct region **region);

/* Gives the size, in whole pages, of this rank's inbox for `peer`, or if `sending` of the peer's
 * inbox for this rank. */
size_t local_inbox_bytes(const struct member *me, int peer, bool sending);

/* No inbox between any two ranks is larger. */
size_t local_largest_inbox_bytes(const struct plan *plan);

/* One end of a link between two ranks, given each one's inbox for the other. */
struct fifo_end local_end(const struct member *me, int peer, char *own_inbox, char *peer_inbox,
                          int channel, bool sending);

#endif
