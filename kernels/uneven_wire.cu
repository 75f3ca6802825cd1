// The hierarchical sums with a wire type, on hosts that differ in size.
#include "uneven_stages.cuh"
#include "wire.cuh"

WIRE_KERNELS(uneven_wire, UnevenHosts)
