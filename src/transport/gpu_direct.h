/* Decides whether NICs read and write GPU memory. Drivers, IOMMUs and PCIe switches can each break
 * that without saying so, so by default it is used only once test transfers have arrived whole. */
#ifndef COMM_TRANSPORT_GPU_DIRECT_H
#define COMM_TRANSPORT_GPU_DIRECT_H

#include "transport/local.h"
#include "transport/placement.h"

/* Called by every rank, in its GPU's context. It tells `placement` which NICs have passed. */
comm_result_t gpu_direct_decide(bool *uses, struct placement *placement, const struct member *me,
                                struct network *network, const struct settings *settings,
                                comm_stream_t stream);

/* Whether a rank would try it, and if not, why. */
comm_result_t gpu_direct_may_try(const struct rank_facts *facts, bool is_offered,
                                 const struct settings *settings);

#endif
