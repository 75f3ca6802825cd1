#include "engine/host/reduce.h"
#include <stdatomic.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

/* What every 64-bit processor has: SSE2, or NEON on Arm. */
#define VECTOR_REDUCER host_reducer_baseline
#define VECTOR_BYTES 16
#define VECTOR_TARGET
#define VECTOR_AVX2 0
#include "engine/host/reduce_loops.h"

static const struct host_reducer *detect(void) {
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C)
        return &host_reducer_avx2;
#endif
    return &host_reducer_baseline;
}

static const struct host_reducer *widest(void) {
    static const struct host_reducer *_Atomic known;
    const struct host_reducer *reducer = atomic_load_explicit(&known, memory_order_relaxed);
    if (!reducer) known = reducer = detect();
    return reducer;
}

void host_reduce(void *out, const void *const *sources, int source_count, size_t count,
                 comm_type_t type, comm_op_t op, int divisor) {
    if (source_count > 1 || divisor != 1)
        widest()->reduce(out, sources, source_count, count, type, op, divisor);
    else if (count > 0 && out != sources[0])
        memcpy(out, sources[0], count * type_bytes(type));
}

void host_reduce_carried(void *out, const void *const *sources, int source_count, size_t count,
                         comm_type_t type, comm_op_t op, int divisor, bool takes_wide,
                         bool gives_wide) {
    widest()->reduce_carried(out, sources, source_count, count, type, op, divisor, takes_wide,
                             gives_wide);
}

void host_scale(void *out, const void *in, size_t count, comm_type_t type, uint64_t scale) {
    widest()->scale(out, in, count, type, scale);
}

uint64_t host_widen(const void *element, comm_type_t type) {
    return widest()->widen(element, type);
}
