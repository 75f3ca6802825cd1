// The arithmetic of the generic kernels, which reduce every type that has no kernels of its own.
// The type is a branch that all threads take alike, as the operator is. So these types share all
// code but their arithmetic, which keeps the library small and quick to compile.
#pragma once

#include "reduce.cuh"

// These call `body` with an object of the element type.
template <class Body>
DEVICE void with_float8_type(int type, Body body) {
    if (type == COMM_FLOAT8_E4M3)
        body(Float8E4M3());
    else
        body(Float8E5M2());
}

template <class Element, class Body>
DEVICE void with_type(int type, Body body) {
    if constexpr (!is_generic<Element>) {
        body(Element());
    } else if constexpr (std::is_same_v<Element, GenericByte>) {
        if (type == COMM_INT8)
            body(Plain<int8_t>());
        else
            with_float8_type(type, body);
    } else if (type == COMM_INT64) {
        body(Plain<int64_t>());
    } else if (type == COMM_INT32) {
        body(Plain<int32_t>());
    } else if (type == COMM_FLOAT64) {
        body(Plain<double>());
    } else if (type == COMM_UINT32) {
        body(Plain<uint32_t>());
    } else {
        body(Plain<uint64_t>());
    }
}

// The sums of one line's payload in the latency protocol. Wide types accumulate in the payload.
template <>
struct Values<GenericWide, uint64_t> {
    uint64_t bits;

    static DEVICE Values of(uint64_t payload) { return {payload}; }

    template <class Element>
    DEVICE Values<Element, uint64_t> as() const {
        return Values<Element, uint64_t>::of(bits);
    }
};

template <>
struct Values<GenericByte, uint64_t> {
    uint64_t bits[4];
    bool is_widened; // `bits` holds the accumulators, and not a payload in its first word.

    static DEVICE Values of(uint64_t payload) { return {{payload}, false}; }

    template <class Element>
    DEVICE Values<Element, uint64_t> as() const {
        using Typed = Values<Element, uint64_t>;
        return is_widened ? same_bits<Typed>(bits) : Typed::of(bits[0]);
    }
};

using ByteSums = Values<GenericByte, uint64_t>;

// Eight elements take many instructions, so this is not inlined.
DEVICE_CALLED ByteSums fold_bytes(ByteSums sums, uint64_t payload, int type, int op) {
    with_type<GenericByte>(type, [&](auto element) {
        auto typed = sums.as<decltype(element)>(), next = typed.of(payload);
        with_op(op, [&](auto constant) { typed.template fold<constant.value>(next); });
        memcpy(sums.bits, &typed, sizeof typed);
    });
    sums.is_widened = true;
    return sums;
}

// Calls body(fold), where fold(sums, next) folds the sums of one payload into `sums`.
template <class Element, class Body>
DEVICE void with_fold(const work &work, Body body) {
    using Sums = Values<Element, uint64_t>;
    if constexpr (!is_generic<Element>) {
        with_op(work.op, [&](auto constant) {
            body([](Sums &sums, const Sums &next) {
                sums.template fold<decltype(constant)::value>(next);
            });
        });
    } else if constexpr (std::is_same_v<Element, GenericWide>) {
        with_type<Element>(work.type, [&](auto element) {
            with_op(work.op, [&](auto constant) {
                body([](Sums &sums, const Sums &next) {
                    sums.bits = fold_two<decltype(element), decltype(constant)::value>(sums.bits,
                                                                                       next.bits);
                });
            });
        });
    } else {
        body([&](Sums &sums, const Sums &next) {
            sums = fold_bytes(sums, next.bits[0], work.type, work.op);
        });
    }
}

template <class Generic>
DEVICE_CALLED uint64_t divided_generic(Values<Generic, uint64_t> sums, int type, int divisor) {
    uint64_t payload;
    with_type<Generic>(type, [&](auto element) {
        auto typed = sums.template as<decltype(element)>();
        if (divisor > 1) typed.divide(divisor);
        payload = typed.rounded();
    });
    return payload;
}

// Wide types need no rounding, so only their averages take a call.
template <class Generic>
DEVICE uint64_t finished_generic(const Values<Generic, uint64_t> &sums, int type, int divisor) {
    if constexpr (std::is_same_v<Generic, GenericWide>)
        if (divisor <= 1)
            return type == COMM_FLOAT64 ? sums.template as<Plain<double>>().rounded() : sums.bits;
    return divided_generic(sums, type, divisor);
}

template <class Generic>
DEVICE_CALLED uint64_t scaled_generic(uint64_t payload, int type, int scaling, uint64_t scale) {
    with_type<Generic>(type, [&](auto element) {
        using Element = decltype(element);
        payload = scaled<Element>(payload, scale_of<Element>(scaling, scale));
    });
    return payload;
}
