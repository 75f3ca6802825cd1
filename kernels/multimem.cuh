// The instructions that load, reduce and store through the NVSwitch, at multicast addresses.
//
// Such an address stands for one location on every GPU of a team, and no other instruction may use
// it. It is an alias of each location's own address.
#pragma once

#include <hardware.cuh>

// Sums of 16-bit floats accumulate in float32 only from PTX 8.2.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
#define HAS_MULTIMEM

// Two accesses through different aliases are ordered only if this lies on the path between them.
DEVICE void fence_alias() { asm volatile("fence.proxy.alias;" ::: "memory"); }

#define MULTIMEM_LOAD "multimem.ld_reduce.relaxed.sys.global."
#define MULTIMEM_STORE "multimem.st.relaxed.sys.global."

#define MULTIMEM_VECTOR_LOAD(name, modifiers)                                                      \
    DEVICE Vector name(const void *at) {                                                           \
        Vector value;                                                                              \
        asm volatile(MULTIMEM_LOAD modifiers " {%0, %1, %2, %3}, [%4];"                            \
                     : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)                  \
                     : "l"(at)                                                                     \
                     : "memory");                                                                  \
        return value;                                                                              \
    }

MULTIMEM_VECTOR_LOAD(multimem_sum_float16, "add.acc::f32.v4.f16x2")
MULTIMEM_VECTOR_LOAD(multimem_sum_bfloat16, "add.acc::f32.v4.bf16x2")
MULTIMEM_VECTOR_LOAD(multimem_sum_float32, "add.v4.f32")

// The other types have no vector form. Integers add without their sign.
#define MULTIMEM_SCALAR_LOAD(name, Number, modifiers, constraint)                                  \
    DEVICE Number name(const Number *at) {                                                         \
        Number value;                                                                              \
        asm volatile(MULTIMEM_LOAD modifiers " %0, [%1];"                                          \
                     : constraint(value)                                                           \
                     : "l"(at)                                                                     \
                     : "memory");                                                                  \
        return value;                                                                              \
    }

#define MULTIMEM_INTEGER_LOADS(Number, sign, bits, constraint)                                     \
    MULTIMEM_SCALAR_LOAD(multimem_sum, Number, "add.u" bits, constraint)                           \
    MULTIMEM_SCALAR_LOAD(multimem_min, Number, "min." sign bits, constraint)                       \
    MULTIMEM_SCALAR_LOAD(multimem_max, Number, "max." sign bits, constraint)

MULTIMEM_SCALAR_LOAD(multimem_sum, double, "add.f64", "=d")
MULTIMEM_INTEGER_LOADS(int32_t, "s", "32", "=r")
MULTIMEM_INTEGER_LOADS(uint32_t, "u", "32", "=r")
MULTIMEM_INTEGER_LOADS(int64_t, "s", "64", "=l")
MULTIMEM_INTEGER_LOADS(uint64_t, "u", "64", "=l")

// A store keeps all bits, whatever type it names.
DEVICE void multimem_store(void *at, Vector value) {
    asm volatile(MULTIMEM_STORE "v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(value.x),
                 "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
}

DEVICE void multimem_store(void *at, uint32_t value) {
    asm volatile(MULTIMEM_STORE "b32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

DEVICE void multimem_store(void *at, uint64_t value) {
    asm volatile(MULTIMEM_STORE "b64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
#endif
