// The chain on hosts that differ in size. It has only the bandwidth protocol.
#include "chain_pattern.cuh"
#include "uneven_stages.cuh"

#define UNEVEN_CHAIN_KERNEL(type, Element)                                                         \
    BANDWIDTH_KERNEL(uneven_chain, UnevenStages<ChainPattern>, type, Element)
FOR_EACH_TYPE(UNEVEN_CHAIN_KERNEL)
