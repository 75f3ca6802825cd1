/* The reductions for processors with AVX2 and F16C. */
#include "engine/host/reducer.h"

#ifdef __x86_64__
#define VECTOR_REDUCER host_reducer_avx2
#define VECTOR_BYTES 32
#define VECTOR_TARGET __attribute__((target("avx2,f16c")))
#define VECTOR_AVX2 1
#include "engine/host/reduce_loops.h"
#endif
