/* How two ranks of a plan reach each other: their path, their transport and their NICs. */
#ifndef COMM_TOPOLOGY_PLAN_PATHS_H
#define COMM_TOPOLOGY_PLAN_PATHS_H

#include "topology/plan_data.h"

/* The best path that the hardware has. */
enum path plan_path(const struct plan *plan, int a, int b);

/* The path that data takes, which is a worse one if the transport cannot use the best. */
enum path plan_taken_path(const struct plan *plan, int a, int b);

/* The speed in each direction of the NVLinks that join the two GPUs without a switch. */
int plan_nvlink_gigabytes_s(const struct plan *plan, int a, int b);

/* Whether each of two ranks of a host can read and write the other's GPU memory. */
bool plan_has_peer_access(const struct plan *plan, int a, int b);

static inline int plan_allowed_transports(const struct plan *plan, int a, int b) {
    return plan->transports &
           ~(plan->facts[a].denied_transports | plan->facts[b].denied_transports);
}

/* TRANSPORT_P2P, TRANSPORT_SHM or TRANSPORT_NETWORK; the same in both directions. */
enum transport plan_transport(const struct plan *plan, int a, int b);

/* The RDMA device that `rank` should use on `channel`, or NULL for no preference. Consecutive
 * channels take the rank's NICs in turn, and so do the channels of each ring. */
const char *plan_nic(const struct plan *plan, int rank, int channel);

/* Whether that gives two ranks the same name, or one of them none. */
bool plan_have_same_nic(const struct plan *plan, int a, int b, int channel);

#endif
