// The chain of pattern_chain.h, between the common stages. It has only the bandwidth protocol.
#include "chain_pattern.cuh"
#include "stages.cuh"

struct Chain : Stages<ChainPattern> {
    static constexpr bool has_handshake = true;
};

#define CHAIN_KERNEL(type, Element) BANDWIDTH_KERNEL(chain, Chain, type, Element)
FOR_EACH_TYPE(CHAIN_KERNEL)
