// The test transfer between two GPUs, made with the loads and stores that collectives use. A copy
// would not do: the driver may take it by another path.
#include "move.cuh"
#include "transport/probe.h"

COMM_KERNEL(probe_bandwidth_uint8, WARP_THREADS, probe) {
    await_previous_kernel();
    if (thread_index() != 0) return;
    store_relaxed(&arguments.own->read, load_relaxed(arguments.beacon));
    store_relaxed(&arguments.peer->written, PROBE_VALUE);
}
