// The hierarchical algorithms. One kernel runs any of the patterns in rail_patterns.h along the
// rail.
#include "rail_pattern.cuh"
#include "stages.cuh"

#define STAGES_KERNELS(type, Element) COLLECTIVE_KERNELS(stages, Stages<RailPattern>, type, Element)
FOR_EACH_TYPE(STAGES_KERNELS)
