#include "transport/net/flush.h"

#include "base/nccl_table.h"
#include "topology/rank_facts.h"

enum { FIRST_ORDERED_CAPABILITY = 9 };

#if defined(__x86_64__)
static const bool PROCESSOR_KEEPS_ORDER = true;
#else
static const bool PROCESSOR_KEEPS_ORDER = false;
#endif

/* From Hopper on, a GPU orders a NIC's writes before whatever reaches it later over PCIe. C2C is a
 * second path, over which a slot's header could overtake its data, whatever CUDA's attribute says.
 */
bool flush_is_needed(const struct gpu *gpu) {
    return nccl_variable_is_on("NCCL_NET_FORCE_FLUSH") || !PROCESSOR_KEEPS_ORDER || !gpu ||
           !gpu->context || (gpu->facts && gpu->facts->has_c2c) ||
           gpu_attribute(gpu->device, CUDA_CAPABILITY_MAJOR) < FIRST_ORDERED_CAPABILITY ||
           gpu_attribute(gpu->device, CUDA_RDMA_ORDERING) < CUDA_ORDERED_FOR_OWNER;
}
