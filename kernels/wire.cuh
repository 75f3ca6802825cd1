// The stages with a wire type: sums leave the host in that type, and are added in float32. A warp
// takes groups of wire.h, and each of its lanes a block of each.
#pragma once

#include "collectives/wire.h"
#include "rail_pattern.cuh"
#include "stages.cuh"

static_assert(int{WIRE_LANES} == WARP_THREADS, "a lane for each block");

DEVICE wire_block load_wire_block(const char *group, bool is_int8) {
    const char *at = group + lane_index() * WIRE_VECTOR_BYTES;
    Vector vectors[2] = {load_bulk<true>(at),
                         is_int8 ? Vector() : load_bulk<true>(at + WIRE_ROW_BYTES)};
    wire_block block = {};
    memcpy(block.vectors, vectors, sizeof vectors);
    if (is_int8)
        block.scale = load_element<false, uint16_t>(group + WIRE_ROW_BYTES + 2 * lane_index());
    return block;
}

DEVICE void store_wire_block(char *group, bool is_int8, const wire_block &block) {
    char *at = group + lane_index() * WIRE_VECTOR_BYTES;
    store_bulk<false>(at, same_bits<Vector>(block.vectors[0]));
    if (is_int8)
        store_element<false>(group + WIRE_ROW_BYTES + 2 * lane_index(), block.scale);
    else
        store_bulk<false>(at + WIRE_ROW_BYTES, same_bits<Vector>(block.vectors[1]));
}

// A lane's block of a group of the array, of which `present` elements exist. If the group is
// known to be `whole` and aligned, no access needs a test.
template <class Element, bool whole>
struct ArrayBlock {
    using Stored = typename Element::Stored;
    using Row = Values<Element, Vector>;
    static constexpr int rows = WIRE_BLOCK / Row::count;
    uint32_t present;

    DEVICE bool takes_vectors(const char *group) const {
        return whole ||
               (present >= WIRE_GROUP && reinterpret_cast<uintptr_t>(group) % sizeof(Vector) == 0);
    }

    static DEVICE uint32_t place_of(int i) {
        return wire_element_at(sizeof(Stored), lane_index(), i);
    }

    DEVICE void add_to(float (&sums)[WIRE_BLOCK], const char *group) const {
        Vector vectors[rows];
        if (takes_vectors(group)) {
            FOR_UNROLLED (int row = 0; row < rows; row++)
                vectors[row] = load_bulk<true>(group + place_of(row * Row::count) * sizeof(Stored));
        } else {
            Stored elements[WIRE_BLOCK];
            FOR_UNROLLED (int i = 0; i < WIRE_BLOCK; i++)
                elements[i] =
                    place_of(i) < present
                        ? load_element<false, Stored>(group + place_of(i) * sizeof(Stored))
                        : Stored();
            memcpy(vectors, elements, sizeof vectors);
        }
        FOR_UNROLLED (int row = 0; row < rows; row++) {
            Row values = Row::of(vectors[row]);
            FOR_UNROLLED (int i = 0; i < Row::count; i++)
                sums[row * Row::count + i] += values.at[i];
        }
    }

    DEVICE void store(char *group, const float (&sums)[WIRE_BLOCK]) const {
        FOR_UNROLLED (int row = 0; row < rows; row++) {
            Row values;
            memcpy(values.at, &sums[row * Row::count], sizeof values.at);
            Vector vector = values.rounded();
            uint32_t first = place_of(row * Row::count);
            if (takes_vectors(group)) {
                store_bulk<true>(group + first * sizeof(Stored), vector);
                continue;
            }
            Stored elements[Row::count];
            memcpy(elements, &vector, sizeof vector);
            FOR_UNROLLED (int i = 0; i < Row::count; i++)
                if (first + i < present)
                    store_element<false>(group + (first + i) * sizeof(Stored), elements[i]);
        }
    }
};

// What the loops of a move need besides its addresses.
struct WireFold {
    uint32_t elements, group_bytes;
    int divisor;
    bool passes_on;
};

// Folds `count` groups from `group` on. Their loads from the first source on the wire and the first
// in the host are all in flight together. The addresses in `ends` of ports to other hosts are those
// on the wire.
template <class Element, bool is_int8, int count, bool whole>
DEVICE void fold_groups(const Ends &ends, WireFold fold, uint32_t group) {
    constexpr uint32_t array_bytes = WIRE_GROUP * sizeof(typename Element::Stored);
    ArrayBlock<Element, whole> array = {fold.elements - group * WIRE_GROUP};
    uint32_t in_array = group * array_bytes, on_wire = group * fold.group_bytes;
    uint32_t wire_sources = wire_ports(ends.from), wire_targets = wire_ports(ends.to);
    float sums[count][WIRE_BLOCK] = {};
    wire_block blocks[count] = {};
    auto load_next_blocks = [&] {
        if (!wire_sources) return false;
        const char *source = ends.source_of(take_port(wire_sources)) + on_wire;
        FOR_UNROLLED (int g = 0; g < count; g++)
            blocks[g] = load_wire_block(source + g * fold.group_bytes, is_int8);
        return true;
    };

    bool has_blocks = load_next_blocks() && !fold.passes_on;
    FOR_ROLLED (uint32_t ports = ends.from & ~wire_ports(ends.from); ports;) {
        const char *source = ends.source_of(take_port(ports)) + in_array;
        FOR_UNROLLED (int g = 0; g < count; g++) array.add_to(sums[g], source + g * array_bytes);
    }
    FOR_ROLLED (; has_blocks; has_blocks = load_next_blocks())
        FOR_UNROLLED (int g = 0; g < count; g++) {
            float values[WIRE_BLOCK];
            wire_decode(is_int8, &blocks[g], values);
            FOR_UNROLLED (int i = 0; i < WIRE_BLOCK; i++) sums[g][i] += values[i];
        }
    if (fold.divisor > 1)
        FOR_UNROLLED (int g = 0; g < count; g++)
            FOR_UNROLLED (float &sum : sums[g]) sum /= float(fold.divisor);

    if (wire_targets && !fold.passes_on)
        FOR_UNROLLED (int g = 0; g < count; g++) blocks[g] = wire_encode(is_int8, sums[g]);
    FOR_ROLLED (uint32_t ports = wire_targets; ports;) {
        char *target = ends.target_of(take_port(ports)) + on_wire;
        FOR_UNROLLED (int g = 0; g < count; g++)
            store_wire_block(target + g * fold.group_bytes, is_int8, blocks[g]);
    }
    if (wire_targets == ends.to) return;
    if (wire_targets || fold.passes_on)
        FOR_UNROLLED (int g = 0; g < count; g++) wire_decode(is_int8, &blocks[g], sums[g]);
    FOR_ROLLED (uint32_t ports = ends.to & ~wire_targets; ports;) {
        char *target = ends.target_of(take_port(ports)) + in_array;
        FOR_UNROLLED (int g = 0; g < count; g++) array.store(target + g * array_bytes, sums[g]);
    }
}

// One group at a time would leave a warp waiting for memory, so it takes pairs while it can.
template <class Element, bool is_int8>
DEVICE_CALLED void fold_over_wire(Ends ends, ThreadGroup threads, WireFold fold) {
    uint32_t warp = threads.thread / WARP_THREADS, warps = threads.threads / WARP_THREADS;
    uint32_t pairs = is_aligned(ends) ? fold.elements / (2 * WIRE_GROUP) : 0;
    FOR_ROLLED (uint32_t pair = warp; pair < pairs; pair += warps)
        fold_groups<Element, is_int8, 2, true>(ends, fold, 2 * pair);
    FOR_ROLLED (uint32_t group = 2 * pairs + warp; group * WIRE_GROUP < fold.elements;
                group += warps)
        fold_groups<Element, is_int8, 1, false>(ends, fold, group);
}

// Moves within the host only copy, since every fold sends or receives.
template <class Element>
struct WireMover {
    using Stored = typename Element::Stored;

    static DEVICE void make(Ends ends, const work &work, const move &move, ThreadGroup group) {
        if (!wire_ports(move.from | move.to)) return copy_bulk<Stored>(ends, move.bytes, group);
        if (lane_index() >= HOST_PORTS) {
            ends.source -= move.from_offset - wire_bytes(&work, move.from_offset);
            ends.target -= move.to_offset - wire_bytes(&work, move.to_offset);
        }
        WireFold fold = {uint32_t(move.bytes / sizeof(Stored)), wire_group_bytes(&work),
                         move.finishes ? work.divisor : 1, wire_passes_on(move)};
        if (wire_is_int8(&work))
            fold_over_wire<Element, true>(ends, group, fold);
        else if constexpr (sizeof(Stored) == sizeof(float))
            fold_over_wire<Element, false>(ends, group, fold);
    }
};

struct WirePattern : RailPattern {
    template <class Element>
    using Mover = WireMover<Element>;
};

template <class Hosts>
struct WireHosts : Hosts {
    static DEVICE step step_of(const cursor &at, const stage_batch &batch) {
        return wire_shorten(at.work, Hosts::step_of(at, batch));
    }
};

template <class Hosts>
using WireStages = Stages<WirePattern, WireHosts<Hosts>>;

#define WIRE_KERNELS(file, Hosts)                                                                  \
    BANDWIDTH_KERNEL(file, WireStages<Hosts>, float32, Plain<float>)                               \
    BANDWIDTH_KERNEL(file, WireStages<Hosts>, float16, Float16)                                    \
    BANDWIDTH_KERNEL(file, WireStages<Hosts>, bfloat16, BFloat16)
