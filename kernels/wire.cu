// The hierarchical sums with a wire type.
#include "wire.cuh"

WIRE_KERNELS(wire, EvenHosts)
