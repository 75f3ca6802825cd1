// Makes moves of which the NVSwitch folds the sources within the host, or serves the targets there.
//
// Slots and multicast memory are aligned and padded to whole vectors, so only a caller's buffer
// needs care at its ends.
#pragma once

#include "bulk.cuh"
#include <multimem.cuh>

struct SwitchMove {
    const char *reduced; // If not NULL, the fold starts with the reduction at this address.
    char *multicast;     // If not NULL, the result is also stored at this address.
    uint32_t bytes;
    bool finishes;
};

// These two move the first `bytes` of a vector, or all of it, at any address.
DEVICE_CALLED Vector load_ragged(const char *at, int bytes) {
    if (bytes >= int(sizeof(Vector)) && reinterpret_cast<uintptr_t>(at) % sizeof(Vector) == 0)
        return load_bulk<true>(at);
    uint32_t words[4] = {};
    FOR_UNROLLED (int i = 0; i < int(sizeof(Vector)); i++)
        if (i < bytes) words[i / 4] |= uint32_t(load_element<true, uint8_t>(at + i)) << i % 4 * 8;
    return same_bits<Vector>(words);
}

DEVICE_CALLED void store_ragged(char *at, int bytes, Vector value) {
    if (bytes >= int(sizeof(Vector)) && reinterpret_cast<uintptr_t>(at) % sizeof(Vector) == 0)
        return store_bulk<true>(at, value);
    const uint32_t words[] = {value.x, value.y, value.z, value.w};
    FOR_UNROLLED (int i = 0; i < int(sizeof(Vector)); i++)
        if (i < bytes) store_element<true>(at + i, uint8_t(words[i / 4] >> i % 4 * 8));
}

template <class Unit>
struct SwitchTile : Tile<Unit, std::is_same_v<Unit, Vector> ? 4 : 8, false> {
    using Base = Tile<Unit, std::is_same_v<Unit, Vector> ? 4 : 8, false>;
    using Base::count, Base::first, Base::has, Base::remaining, Base::stride;
    using Bits = std::conditional_t<sizeof(Unit) == 4, uint32_t,
                                    std::conditional_t<sizeof(Unit) == 8, uint64_t, Vector>>;
    uint32_t bytes;

    DEVICE SwitchTile(uint32_t move_bytes, ThreadGroup group)
        : Base(Share{0, move_bytes, group}), bytes(move_bytes) {}

    DEVICE bool is_ragged(const Ends &ends, int port, const char *start) const {
        return port == ends.own && (reinterpret_cast<uintptr_t>(start) | bytes) % sizeof(Unit);
    }

    DEVICE void read_port(Unit (&units)[count], const Ends &ends, int port) const {
        const char *source = ends.source_of(port);
        if constexpr (std::is_same_v<Unit, Vector>)
            if (is_ragged(ends, port, source)) {
                FOR_UNROLLED (int i = 0; i < count; i++)
                    units[i] = load_ragged(source + first + i * stride, remaining - i * stride);
                return;
            }
        Base::read(units, source);
    }

    DEVICE void write_port(const Unit (&units)[count], const Ends &ends, int port) const {
        char *target = ends.target_of(port);
        if constexpr (std::is_same_v<Unit, Vector>)
            if (is_ragged(ends, port, target)) {
                FOR_UNROLLED (int i = 0; i < count; i++)
                    store_ragged(target + first + i * stride, remaining - i * stride, units[i]);
                return;
            }
        Base::template write<false>(target, units);
    }

    DEVICE void write_all(const Unit (&units)[count], const Ends &ends, char *multicast) const {
        FOR_UNROLLED (int i = 0; i < count; i++)
            if (multicast && has(i))
                multimem_store(multicast + first + i * stride, same_bits<Bits>(units[i]));
        FOR_ROLLED (uint32_t ports = ends.to; ports;) write_port(units, ends, take_port(ports));
    }
};

DEVICE_CALLED void copy_through_switch(Ends ends, SwitchMove move, ThreadGroup group) {
    FOR_ROLLED (SwitchTile<Vector> tile(move.bytes, group); tile.warp_has_any(); tile.advance()) {
        Vector units[SwitchTile<Vector>::count];
        tile.read_port(units, ends, lowest_bit(ends.from));
        tile.write_all(units, ends, move.multicast);
    }
}

// Like with_op, for the operators that algorithm_takes lets through.
template <class Element, class Body>
DEVICE void with_switch_op(int op, Body body) {
    if constexpr (std::is_integral_v<typename Element::Value>) {
        if (op == COMM_MAX) return body(Constant<COMM_MAX>());
        if (op == COMM_MIN) return body(Constant<COMM_MIN>());
    }
    body(Constant<COMM_SUM>());
}

template <class Element, int op>
DEVICE auto load_reduced(const char *at) {
    const auto *element = reinterpret_cast<const typename Element::Stored *>(at);
    if constexpr (std::is_same_v<Element, Float16>)
        return multimem_sum_float16(at);
    else if constexpr (std::is_same_v<Element, BFloat16>)
        return multimem_sum_bfloat16(at);
    else if constexpr (std::is_same_v<Element, Plain<float>>)
        return multimem_sum_float32(at);
    else if constexpr (op == COMM_MAX)
        return multimem_max(element);
    else if constexpr (op == COMM_MIN)
        return multimem_min(element);
    else
        return multimem_sum(element);
}

// Without an address to reduce, the move's only source is the input, which this then scales.
template <class Element>
DEVICE_CALLED void fold_through_switch(Ends ends, const work &work, SwitchMove move,
                                       ThreadGroup group) {
    using Unit = decltype(load_reduced<Element, COMM_SUM>(nullptr));
    using Sums = Values<Element, Unit>;
    constexpr int count = SwitchTile<Unit>::count;
    int op = work.op, divisor = move.finishes ? work.divisor : 1;
    auto scale = scale_of<Element>(work);
    FOR_ROLLED (SwitchTile<Unit> tile(move.bytes, group); tile.warp_has_any(); tile.advance()) {
        Unit units[count] = {};
        if (move.reduced) {
            with_switch_op<Element>(op, [&](auto constant) {
                const char *at = move.reduced + tile.first;
                FOR_UNROLLED (int i = 0; i < count; i++, at += tile.stride)
                    if (tile.has(i)) units[i] = load_reduced<Element, constant.value>(at);
            });
        } else {
            tile.read_port(units, ends, ends.own);
            FOR_UNROLLED (auto &unit : units) unit = scaled<Element>(unit, scale);
        }
        Sums sums[count];
        FOR_UNROLLED (int i = 0; i < count; i++) sums[i] = Sums::of(units[i]);
        FOR_ROLLED (uint32_t ports = ends.from & ~port_bit(ends.own); ports;) {
            tile.read(units, ends.source_of(take_port(ports)));
            with_switch_op<Element>(op, [&](auto constant) {
                FOR_UNROLLED (int i = 0; i < count; i++)
                    sums[i].template fold<constant.value>(Sums::of(units[i]));
            });
        }
        FOR_UNROLLED (int i = 0; i < count; i++) {
            if (divisor > 1) sums[i].divide(divisor);
            units[i] = sums[i].rounded();
        }
        tile.write_all(units, ends, move.multicast);
    }
}

// Copies from one port to one other, in the widest units that suit both.
DEVICE void copy_locally(const Ends &ends, uint32_t bytes, ThreadGroup group) {
    uintptr_t bits = reinterpret_cast<uintptr_t>(ends.source_of(lowest_bit(ends.from))) |
                     reinterpret_cast<uintptr_t>(ends.target_of(lowest_bit(ends.to))) | bytes;
    if (bits % sizeof(uint32_t) == 0)
        copy_bulk<uint32_t>(ends, bytes, group);
    else if (bits % sizeof(uint16_t) == 0)
        copy_bulk<uint16_t>(ends, bytes, group);
    else
        copy_bulk<uint8_t>(ends, bytes, group);
}

// `ends` has only the ports that the switch does not serve. The type is a branch like the operator,
// since a move through the switch does little arithmetic.
DEVICE_CALLED void make_switch_move(Ends ends, const work &work, SwitchMove move,
                                    ThreadGroup group) {
    bool scales = work.scaling != SCALE_NONE && (ends.from & port_bit(ends.own));
    if (!move.reduced && !scales)
        return move.multicast ? copy_through_switch(ends, move, group)
                              : copy_locally(ends, move.bytes, group);
    switch (work.type) {
    case COMM_FLOAT16: return fold_through_switch<Float16>(ends, work, move, group);
    case COMM_BFLOAT16: return fold_through_switch<BFloat16>(ends, work, move, group);
    case COMM_FLOAT32: return fold_through_switch<Plain<float>>(ends, work, move, group);
    case COMM_FLOAT64: return fold_through_switch<Plain<double>>(ends, work, move, group);
    case COMM_INT32: return fold_through_switch<Plain<int32_t>>(ends, work, move, group);
    case COMM_UINT32: return fold_through_switch<Plain<uint32_t>>(ends, work, move, group);
    case COMM_INT64: return fold_through_switch<Plain<int64_t>>(ends, work, move, group);
    default: return fold_through_switch<Plain<uint64_t>>(ends, work, move, group);
    }
}
