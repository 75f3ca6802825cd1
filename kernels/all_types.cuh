// The list of types for the kernels that take only a few microseconds. Each type has its own,
// since a generic kernel's branches would add a fifth to that time.
#pragma once

#include "reduce.cuh"

// X(the type's name, element type)
#define FOR_ALL_TYPES(X)                                                                           \
    X(int8, Plain<int8_t>)                                                                         \
    X(uint8, Plain<uint8_t>)                                                                       \
    X(int32, Plain<int32_t>)                                                                       \
    X(uint32, Plain<uint32_t>)                                                                     \
    X(int64, Plain<int64_t>)                                                                       \
    X(uint64, Plain<uint64_t>)                                                                     \
    X(float16, Float16)                                                                            \
    X(float32, Plain<float>)                                                                       \
    X(float64, Plain<double>)                                                                      \
    X(bfloat16, BFloat16)                                                                          \
    X(float8_e4m3, Float8E4M3)                                                                     \
    X(float8_e5m2, Float8E5M2)
