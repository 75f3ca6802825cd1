/* What the transports within a domain share: passing regions between ranks, and the layout of an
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

/* A region is offered under its own key. Everything else has one of these bits in its key, with the
 * number of a window's call, the key of a multicast object, or the id of a registration. */
#define OFFER_OF_WINDOW (UINT64_C(1) << 63)
#define OFFER_OF_MULTICAST (UINT64_C(1) << 62)
#define OFFER_OF_REGISTRATION (UINT64_C(1) << 61)

/* What another rank of the domain needs to map a region. */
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

/* The same two for the rank's domain, which is its host unless NVLink joins that to others. */
static inline int domain_size(const struct member *me) {
    return grouping_size(&me->plan->domains, me->plan->domains.of[me->rank]);
}

static inline int domain_rank(const struct member *me, int index) {
    return grouping_ranks(&me->plan->domains, me->plan->domains.of[me->rank])[index];
}

/* Whether memory of `device` is shared by fabric handles, and not by descriptors. */
static inline bool local_uses_fabric(const struct member *me, int device) {
    return device >= 0 && plan_uses_mnnvl(me->plan, me->rank);
}

static inline bool local_uses(const struct member *me, int peer, enum transport transport) {
    return peer != me->rank && plan_transport(me->plan, me->rank, peer) == transport;
}

static inline bool local_is_in_process(const struct member *me, int peer) {
    return me->plan->facts[peer].process == me->plan->facts[me->rank].process;
}

/* Makes a region in the memory of the rank's GPU, or without one of its host, for others to open.
 */
comm_result_t local_create(const struct member *me, size_t bytes, struct region **region);

/* Lets other ranks open `region` until it is withdrawn: those of this domain if it is on a GPU, and
 * else those of this host. */
comm_result_t local_offer(const struct member *me, struct region *region, struct region_name *name);
void local_withdraw(const struct member *me, const struct region *region);

/* Lets the ranks of other processes fetch the region's fabric handle under `key`. */
comm_result_t local_offer_to_fabric(const struct member *me, const struct region *region,
                                    uint64_t key);

/* Gives the handle of what `peer`, of another process, offers under `key` for use from `device`. */
comm_result_t local_fetch(const struct member *me, int peer, uint64_t key, int device,
                          struct region_handle *handle, bool *is_offered);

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
