// The arithmetic of reductions, on units of any size up to 16 bytes.
//
// The common element types have kernels of their own, and the others share the generic kernels of
// generic.cuh. The operator is a branch that all threads take alike, once for each batch of loads,
// which costs nothing beside the memory and keeps the library small.
#pragma once

#include "collectives/step.h"
#include "comm.h"
#include <hardware.cuh>
#include <string.h>
#include <type_traits>

template <class To, class From>
DEVICE To same_bits(const From &from) {
    static_assert(sizeof(To) <= sizeof(From), "takes the low bytes");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// An element type says how it is stored, what it accumulates in, and how many of it convert at a
// time. A group of fewer is padded with zeros.
template <class Number>
struct Plain {
    using Stored = Number;
    using Value = Number;
    using Group = Number;
    static constexpr int group = 1;
    static DEVICE void widen(Group bits, Value *values) { *values = bits; }

    // Every NaN leaves with the same bits as on the host.
    static DEVICE Group narrow(const Value *values) {
        if constexpr (std::is_floating_point_v<Number>)
            if (*values != *values) return same_bits<Number>(~0ULL >> (65 - 8 * sizeof(Number)));
        return *values;
    }
};

template <class Bits, class PairBits, FloatPair (*to_pair)(uint32_t),
          uint32_t (*to_bits)(FloatPair)>
struct NarrowFloat {
    using Stored = Bits;
    using Value = float;
    using Group = PairBits;
    static constexpr int group = 2;

    static DEVICE void widen(Group bits, Value *values) {
        FloatPair pair = to_pair(bits);
        values[0] = pair.first;
        values[1] = pair.second;
    }

    static DEVICE Group narrow(const Value *values) { return to_bits({values[0], values[1]}); }
};

using Float16 = NarrowFloat<uint16_t, uint32_t, widen_float16, narrow_float16>;
using BFloat16 = NarrowFloat<uint16_t, uint32_t, widen_bfloat16, narrow_bfloat16>;
using Float8E4M3 = NarrowFloat<uint8_t, uint16_t, widen_float8<true>, narrow_float8<true>>;
using Float8E5M2 = NarrowFloat<uint8_t, uint16_t, widen_float8<false>, narrow_float8<false>>;

// These stand for the type that the work names: one of 8 bits, or one of 32 or 64. A single kernel
// for both would be so large that the assembler took twice as long.
struct GenericByte {
    using Stored = uint8_t;
};

struct GenericWide {
    using Stored = uint32_t;
};

// X(the end of a kernel's name, element type). type_has_own_kernels has the same list.
#define FOR_EACH_TYPE(X)                                                                           \
    X(uint8, Plain<uint8_t>)                                                                       \
    X(float16, Float16)                                                                            \
    X(float32, Plain<float>)                                                                       \
    X(bfloat16, BFloat16)                                                                          \
    X(generic_byte, GenericByte)                                                                   \
    X(generic_wide, GenericWide)

template <class Element>
constexpr bool is_generic =
    std::is_same_v<Element, GenericByte> || std::is_same_v<Element, GenericWide>;

#define IS_ELEMENT(name, Listed) std::is_same_v<Element, Listed> ||
template <class Element>
constexpr bool has_own_kernels = FOR_EACH_TYPE(IS_ELEMENT) false;
#undef IS_ELEMENT

// Integers wrap, so they add and multiply without their sign.
template <class Value>
using Wrapping = typename std::conditional_t<std::is_integral_v<Value>, std::make_unsigned<Value>,
                                             std::common_type<Value>>::type;

template <int op, class Value>
DEVICE Value combine(Value left, Value right) {
    if constexpr (op == COMM_SUM) return Value(Wrapping<Value>(left) + Wrapping<Value>(right));
    if constexpr (op == COMM_PROD) return Value(Wrapping<Value>(left) * Wrapping<Value>(right));
    bool keeps_left = op == COMM_MIN ? left <= right : left >= right;
    if constexpr (std::is_floating_point_v<Value>) keeps_left |= left != left;
    return keeps_left ? left : right;
}

template <int number>
using Constant = std::integral_constant<int, number>;

// Calls `body` with the operator as a compile-time constant.
template <class Body>
DEVICE void with_op(int op, Body body) {
    if (op == COMM_SUM)
        body(Constant<COMM_SUM>());
    else if (op == COMM_MAX)
        body(Constant<COMM_MAX>());
    else if (op == COMM_MIN)
        body(Constant<COMM_MIN>());
    else
        body(Constant<COMM_PROD>());
}

// This is not inlined, since a division is many instructions, and only averages need it.
template <class Value>
DEVICE_CALLED Value divide_integer(Value value, int divisor) {
    return Value(value / std::common_type_t<Value, int>(divisor));
}

// The elements of one unit, in their accumulator's type.
template <class Element, class Unit>
struct Values {
    using Value = typename Element::Value;
    using Group = typename Element::Group;
    static constexpr int groups = (sizeof(Unit) + sizeof(Group) - 1) / sizeof(Group);
    static constexpr int count = groups * Element::group;
    Value at[count];

    static DEVICE Values of(Unit unit) {
        Group bits[groups] = {};
        memcpy(bits, &unit, sizeof unit);
        Values values;
        FOR_UNROLLED (int i = 0; i < groups; i++)
            Element::widen(bits[i], &values.at[i * Element::group]);
        return values;
    }

    DEVICE Unit rounded() const {
        Group bits[groups];
        FOR_UNROLLED (int i = 0; i < groups; i++)
            bits[i] = Element::narrow(&at[i * Element::group]);
        return same_bits<Unit>(bits);
    }

    // Like `rounded`, but a NaN may have any bits. Making them canonical costs more than the
    // addition.
    DEVICE Unit rounded_loosely() const {
        if constexpr (std::is_same_v<Value, typename Element::Stored>)
            return same_bits<Unit>(at);
        else
            return rounded();
    }

    template <int op>
    DEVICE void fold(const Values &right) {
        FOR_UNROLLED (int i = 0; i < count; i++) at[i] = combine<op>(at[i], right.at[i]);
    }

    DEVICE void divide(int divisor) {
        FOR_UNROLLED (int i = 0; i < count; i++) {
            if constexpr (std::is_integral_v<Value>)
                at[i] = divide_integer(at[i], divisor);
            else
                at[i] /= Value(divisor);
        }
    }
};

// Two 16-bit floats add to the same bits whether or not the sum passes through a float, which has
// over twice their precision.
template <class Element, int op, class Unit>
DEVICE Unit fold_two(Unit left, Unit right) {
    constexpr bool is_half = std::is_same_v<Element, Float16>;
    if constexpr (op == COMM_SUM && sizeof(Unit) > 2 &&
                  (is_half || std::is_same_v<Element, BFloat16>)) {
        auto sums = Values<Plain<uint32_t>, Unit>::of(left), others = sums.of(right);
        FOR_UNROLLED (int i = 0; i < sums.count; i++)
            sums.at[i] = (is_half ? add_float16 : add_bfloat16)(sums.at[i], others.at[i]);
        return sums.rounded();
    } else {
        auto sums = Values<Element, Unit>::of(left);
        sums.template fold<op>(sums.of(right));
        return sums.rounded_loosely();
    }
}

template <class Element>
DEVICE typename Element::Value scale_of(int scaling, const uint64_t &scale) {
    using Stored = typename Element::Stored;
    if (scaling != SCALE_BY_POINTER) return same_bits<typename Element::Value>(scale);
    return Values<Element, Stored>::of(*reinterpret_cast<const Stored *>(scale)).at[0];
}

template <class Element>
DEVICE typename Element::Value scale_of(const work &work) {
    return scale_of<Element>(work.scaling, work.scale);
}

// The input as a scaled work reads it. It is rounded, so a rank folds the bits that it also sends.
template <class Element, class Unit>
DEVICE Unit scaled(Unit unit, typename Element::Value scale) {
    auto values = Values<Element, Unit>::of(unit);
    FOR_UNROLLED (auto &value : values.at) value = combine<COMM_PROD>(value, scale);
    return values.rounded();
}
