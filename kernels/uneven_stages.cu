// The hierarchical algorithms on hosts that differ in size.
#include "rail_pattern.cuh"
#include "uneven_stages.cuh"

#define UNEVEN_STAGES_KERNELS(type, Element)                                                       \
    COLLECTIVE_KERNELS(uneven_stages, UnevenStages<RailPattern>, type, Element)
FOR_EACH_TYPE(UNEVEN_STAGES_KERNELS)
