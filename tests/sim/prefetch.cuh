// The twin of kernels/prefetch.cuh. The simulator has no cache.
#pragma once

#include "hardware.cuh"

DEVICE void prefetch(const void *) {}
