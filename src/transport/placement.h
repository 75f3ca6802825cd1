/* Decides in whose memory a network link has its payload: that of a GPU only if every NIC that the
 * link can take has passed a test transfer with that GPU, and else the host's.
 *
 * A send to another rail may be forwarded, which NCCL calls PXN. It then takes the NIC of the
 * forwarder: the rank of the sender's host that is on the receiver's rail. The sender allocates the
 * payload on the forwarder's GPU, its kernel writes there over NVLink, and its own proxy drives
 * that NIC. So the forwarder does nothing, and may be in another call, stopped or gone. */
#ifndef COMM_TRANSPORT_PLACEMENT_H
#define COMM_TRANSPORT_PLACEMENT_H

#include "transport/net/network.h"

/* A transport that names no NICs has one with an empty name. */
struct nic_set {
    int32_t count;
    char names[2 * FACTS_MAX_NICS][NIC_NAME_BYTES];
};

/* The NICs that have passed with one GPU. A spare may be far from it, and serves only failover. */
struct passed_nics {
    struct nic_set near, any;
};

struct placement {
    const struct plan *plan;
    const struct network *network;
    int rank;
    bool takes_any_nic;           /* Every NIC counts as having passed. */
    struct passed_nics passed[2]; /* with this rank's GPU, indexed by `sending` */

    bool forwards; /* All ranks agree on this. */
    /* These are by local index. A GPU on which this rank cannot allocate is COMM_DEVICE_HOST. */
    struct forwarder {
        int device;
        struct passed_nics passed; /* at sending ends */
    } forwarders[PLAN_MAX_RAILS];
};

/* A set that is full stays as it is. `nic` may be NULL. */
void nic_set_add(struct nic_set *set, const char *nic);

/* Whether a rank can write the memory of another GPU of its host over NVLink. */
bool placement_has_nvlink(const struct plan *plan, int rank, int other);

/* Gives NO_RANK if the sender is on the receiver's rail, or has no NVLink to a rank that is. */
int placement_find_forwarder(const struct placement *placement, int sender, int receiver,
                             int channel);

/* Gives `link` a forwarder if it should have one. Both ends arrive at the same. The links of
 * collectives keep to the rails by themselves, and never have one. */
void placement_route(const struct placement *placement, struct network_link *link);

/* Gives the rank whose GPU is to hold the payload of this end, or NO_RANK for host memory. */
int placement_choose_holder(const struct placement *placement, const struct network_link *link);

#endif
