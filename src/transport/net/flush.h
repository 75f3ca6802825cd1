/* Decides whether what a NIC has written to GPU memory must be flushed before a kernel is told. */
#ifndef COMM_TRANSPORT_NET_FLUSH_H
#define COMM_TRANSPORT_NET_FLUSH_H

#include "device/gpu.h"

/* `gpu` may be NULL. Call it once the transport has started, since a plug-in may set
 * NCCL_NET_FORCE_FLUSH. */
bool flush_is_needed(const struct gpu *gpu);

#endif
