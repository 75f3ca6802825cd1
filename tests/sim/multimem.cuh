// The twin of kernels/multimem.cuh, with which g++ compiles the kernels for the simulator.
#pragma once

#include "hardware.cuh"
#include <type_traits>

#define HAS_MULTIMEM

namespace sim {

enum { MAX_TEAM_DEVICES = 32 };

// Loads `bytes` from every device of the team, and gives their number. Their order depends on the
// device that asks, as nothing promises one.
int load_from_team(const void *at, uint32_t bytes, void *values);
void store_to_team(void *at, uint32_t bytes, const void *value);
void alias_fence();

template <class Unit, class Fold>
DEVICE Unit fold_team(const void *at, Fold fold) {
    Unit values[MAX_TEAM_DEVICES];
    int count = load_from_team(at, sizeof(Unit), values);
    for (int i = 1; i < count; i++) values[0] = fold(values[0], values[i]);
    return values[0];
}

DEVICE Vector sum_pairs_of_team(Format format, const void *at) {
    uint32_t values[MAX_TEAM_DEVICES][4];
    int count = load_from_team(at, sizeof *values, values);
    for (int word = 0; word < 4; word++) {
        FloatPair sum = widen_pair(format, 16, values[0][word]);
        for (int i = 1; i < count; i++) {
            FloatPair next = widen_pair(format, 16, values[i][word]);
            sum = {sum.first + next.first, sum.second + next.second};
        }
        values[0][word] = narrow_pair(format, 16, sum);
    }
    return {values[0][0], values[0][1], values[0][2], values[0][3]};
}

} // namespace sim

DEVICE void fence_alias() { sim::alias_fence(); }

DEVICE Vector multimem_sum_float16(const void *at) {
    return sim::sum_pairs_of_team(sim::Format::float16, at);
}

DEVICE Vector multimem_sum_bfloat16(const void *at) {
    return sim::sum_pairs_of_team(sim::Format::bfloat16, at);
}

DEVICE Vector multimem_sum_float32(const void *at) {
    using Floats = float __attribute__((vector_size(16)));
    return __builtin_bit_cast(Vector,
                              sim::fold_team<Floats>(at, [](Floats a, Floats b) { return a + b; }));
}

template <class Number>
DEVICE Number multimem_sum(const Number *at) {
    using Term = typename std::conditional_t<std::is_integral_v<Number>, std::make_unsigned<Number>,
                                             std::common_type<Number>>::type;
    return Number(sim::fold_team<Term>(at, [](Term a, Term b) { return a + b; }));
}

template <class Integer>
DEVICE Integer multimem_min(const Integer *at) {
    return sim::fold_team<Integer>(at, [](Integer a, Integer b) { return a < b ? a : b; });
}

template <class Integer>
DEVICE Integer multimem_max(const Integer *at) {
    return sim::fold_team<Integer>(at, [](Integer a, Integer b) { return a > b ? a : b; });
}

template <class Bits>
DEVICE void multimem_store(void *at, Bits value) {
    sim::store_to_team(at, sizeof value, &value);
}
