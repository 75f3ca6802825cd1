// The stages with a wire type: sums leave the host in that type, and are added in float32. A warp
// takes one group of wire.h at a time, and each of its lanes a block.
#pragma once

#include "collectives/wire.h"
#include "rail_pattern.cuh"
#include "stages.cuh"

static_assert(int{WIRE_LANES} == WARP_THREADS, "a lane for each block");

DEVICE wire_block load_wire_block(const char *group, bool is_int8) {
    const char *at = group + lane_index() * WIRE_VECTOR_BYTES;
    Vector vectors[2] = {load_bulk<false>(at),
                         is_int8 ? Vector() : load_bulk<false>(at + WIRE_ROW_BYTES)};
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

// A lane's block of a group of the array, of which `present` elements exist.
template <class Element>
struct ArrayBlock {
    using Stored = typename Element::Stored;
    using Row = Values<Element, Vector>;
    static constexpr int rows = WIRE_BLOCK / Row::count;
    uint32_t present;

    DEVICE bool takes_vectors(const char *group) const {
        return present >= WIRE_GROUP && reinterpret_cast<uintptr_t>(group) % sizeof(Vector) == 0;
    }

    static DEVICE uint32_t place_of(int i) {
        return wire_element_at(sizeof(Stored), lane_index(), i);
    }

    DEVICE void add_to(float (&sums)[WIRE_BLOCK], const char *group) const {
        Vector vectors[rows];
        if (takes_vectors(group)) {
            FOR_UNROLLED (int row = 0; row < rows; row++)
                vectors[row] =
                    load_bulk<false>(group + place_of(row * Row::count) * sizeof(Stored));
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
                store_bulk<false>(group + first * sizeof(Stored), vector);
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

// The addresses in `ends` of ports to other hosts are those on the wire.
template <class Element, bool is_int8>
DEVICE_CALLED void fold_over_wire(Ends ends, ThreadGroup threads, uint32_t count,
                                  uint32_t group_bytes, int divisor, bool passes_on) {
    FOR_ROLLED (uint32_t group = threads.thread / WARP_THREADS; group * WIRE_GROUP < count;
                group += threads.threads / WARP_THREADS) {
        ArrayBlock<Element> array = {count - group * WIRE_GROUP};
        uint32_t in_array = group * WIRE_GROUP * sizeof(typename Element::Stored);
        float sums[WIRE_BLOCK] = {};
        wire_block block = {};
        FOR_ROLLED (uint32_t ports = ends.from & ~wire_ports(ends.from); ports;)
            array.add_to(sums, ends.source_of(take_port(ports)) + in_array);
        FOR_ROLLED (uint32_t ports = wire_ports(ends.from); ports;) {
            block =
                load_wire_block(ends.source_of(take_port(ports)) + group * group_bytes, is_int8);
            FOR_UNROLLED (int i = 0; i < WIRE_BLOCK; i++)
                sums[i] += wire_decode(is_int8, &block, i);
        }
        if (divisor > 1)
            FOR_UNROLLED (float &sum : sums) sum /= float(divisor);
        if (wire_ports(ends.to) && !passes_on) block = wire_encode(is_int8, sums);
        FOR_ROLLED (uint32_t ports = wire_ports(ends.to); ports;)
            store_wire_block(ends.target_of(take_port(ports)) + group * group_bytes, is_int8,
                             block);
        if (wire_ports(ends.to) == ends.to) continue;
        if (wire_ports(ends.to) || passes_on)
            FOR_UNROLLED (int i = 0; i < WIRE_BLOCK; i++) sums[i] = wire_decode(is_int8, &block, i);
        FOR_ROLLED (uint32_t ports = ends.to & ~wire_ports(ends.to); ports;)
            array.store(ends.target_of(take_port(ports)) + in_array, sums);
    }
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
        uint32_t count = move.bytes / sizeof(Stored), group_bytes = wire_group_bytes(&work);
        int divisor = move.finishes ? work.divisor : 1;
        if (wire_is_int8(&work))
            fold_over_wire<Element, true>(ends, group, count, group_bytes, divisor,
                                          wire_passes_on(move));
        else if constexpr (sizeof(Stored) == sizeof(float))
            fold_over_wire<Element, false>(ends, group, count, group_bytes, divisor,
                                           wire_passes_on(move));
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
