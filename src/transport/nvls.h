/* Joins the memory of a node's ranks in multicast objects, through which the NVSwitch reduces and
 * multicasts (NVLS).
 *
 * Every rank makes the calls that take a voter, and they succeed on all or on none. Unless the
 * communicator has failed, it can then go on without. */
#ifndef COMM_TRANSPORT_NVLS_H
#define COMM_TRANSPORT_NVLS_H

#include "control/vote.h"
#include "device/multicast.h"
#include "transport/local.h"

/* Whether this rank may use NVLS. If the settings could choose it for any communicator, this loads
 * its kernel: a later load would wait for kernels that may be waiting for this rank. */
bool nvls_prepare(const struct settings *settings, const struct gpu *gpu, int gpu_sharers,
                  int rank);

/* Binds the whole of each rank's `region`, which has the same size on all ranks of a node. `result`
 * says how the rank's preparations went. After an error, `multicast` has been released. */
comm_result_t nvls_bind(struct multicast *multicast, const struct member *me,
                        const struct voter *voter, comm_result_t result,
                        const struct region *region);

/* The multicast FIFOs of kernels/nvls.cu, one for each of link_plan.multicast_channels. Starts
 * zeroed, and stays so if there are none. */
struct nvls {
    struct region *memory;
    struct multicast multicast;
};

/* This also undoes nvls_release_memory, at the same addresses. */
comm_result_t nvls_open(struct nvls *nvls, const struct member *me, const struct voter *voter);
void nvls_release_memory(struct nvls *nvls);
void nvls_close(struct nvls *nvls);

/* The size of one FIFO, in which each slot has a part for every rank of the node. */
static inline size_t nvls_fifo_bytes(const struct plan *plan) {
    return (size_t)plan->local.depth * plan->nodes.largest * plan->local.slot_bytes;
}

#endif
