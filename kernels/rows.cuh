// Moves the rows of a dispatch or a combine. Each warp takes a part of a row at a time, so that
// even one token keeps many loads in flight.
#pragma once

#include "launch.cuh"

#include "comm_device.h"
#include "engine/moe/run.h"

constexpr uint32_t ROW_STRIDE_BYTES = WARP_THREADS * sizeof(Vector);

constexpr uint32_t SPREAD_VECTORS = 4; // of each thread, in a copy or a quantisation

DEVICE uint32_t warp_index() { return thread_index() / WARP_THREADS; }
DEVICE uint32_t warp_count() { return thread_count() / WARP_THREADS; }

template <class Pointee>
DEVICE Pointee *warp_read_pointer(Pointee *own, int lane, uint32_t offset) {
    return reinterpret_cast<Pointee *>(warp_read(reinterpret_cast<uintptr_t>(own), lane) + offset);
}

// The part of a row that a warp works on, as one of its threads sees it. Each lane holds one of the
// row's links, or NULL.
template <uint32_t vectors_each>
struct RowPart {
    static constexpr uint32_t bytes = vectors_each * ROW_STRIDE_BYTES;
    char *row;
    uint32_t offset, row_bytes;
    char *link;
    float *link_scales;
    float factor;

    static DEVICE uint32_t count(uint32_t row_bytes) { return (row_bytes + bytes - 1) / bytes; }
    static DEVICE uint32_t offset_of(uint32_t part) {
        return part * bytes + lane_index() * uint32_t(sizeof(Vector));
    }

    DEVICE uint32_t at(uint32_t i) const { return offset + i * ROW_STRIDE_BYTES; }
    DEVICE bool has(uint32_t i) const { return at(i) < row_bytes; }

    // These two take the address of the thread's first vector.
    DEVICE void load(const char *first, Vector (&vectors)[vectors_each],
                     bool is_wanted = true) const {
        FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++) {
            vectors[i] = {};
            load_bulk_if<true>(is_wanted && has(i), first + i * ROW_STRIDE_BYTES, vectors[i]);
        }
    }

    DEVICE void store(char *first, const Vector (&vectors)[vectors_each]) const {
        FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++)
            if (has(i)) store_bulk<true>(first + i * ROW_STRIDE_BYTES, vectors[i]);
    }
};

// ---- Sums ----

// Adds the next `count` links, or as many as are left. No load has a condition, as the assembler
// would then wait for each before the next. Without `weighted`, all factors count as one.
template <int count, bool weighted, class Sum, uint32_t vectors_each>
DEVICE void add_links(const RowPart<vectors_each> &part, uint32_t &links,
                      Sum (&sums)[vectors_each]) {
    if constexpr (count > 1)
        if (count_bits(links) < count) return add_links<count - 1, weighted>(part, links, sums);
    Vector terms[count][vectors_each];
    float factors[count];
    FOR_UNROLLED (int j = 0; j < count; j++) {
        int lane = take_port(links);
        const char *link = warp_read_pointer(part.link, lane, 0);
        factors[j] =
            weighted ? same_bits<float>(uint32_t(warp_read(same_bits<uint32_t>(part.factor), lane)))
                     : 1;
        FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++)
            terms[j][i] = load_bulk<true>(link + (part.has(i) ? part.at(i) : 0));
    }
    warp_barrier(); // Without this, the assembler saves registers by delaying some of the loads.
    FOR_UNROLLED (int j = 0; j < count; j++)
        FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++) {
            Sum term = Sum::of(terms[j][i]);
            FOR_UNROLLED (int e = 0; e < Sum::count; e++) sums[i].at[e] += factors[j] * term.at[e];
        }
}

template <class Element, int links_in_flight, bool weighted, uint32_t vectors_each>
DEVICE void sum_part(const RowPart<vectors_each> &part) {
    Values<Element, Vector> sums[vectors_each] = {};
    FOR_ROLLED (uint32_t links = warp_ballot(part.link); links;)
        add_links<links_in_flight, weighted>(part, links, sums);
    Vector rounded[vectors_each];
    FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++) rounded[i] = sums[i].rounded();
    part.store(part.row + part.offset, rounded);
}

template <int links_in_flight, bool weighted, uint32_t vectors_each>
DEVICE void sum_part(const RowPart<vectors_each> &part, int type) {
    if (type == COMM_BFLOAT16)
        sum_part<BFloat16, links_in_flight, weighted>(part);
    else if (type == COMM_FLOAT16)
        sum_part<Float16, links_in_flight, weighted>(part);
    else
        sum_part<Plain<float>, links_in_flight, weighted>(part);
}

// ---- Copies and quantisations, of a part that has been loaded ----

template <uint32_t vectors_each>
DEVICE void copy_part(const RowPart<vectors_each> &part, const Vector (&vectors)[vectors_each]) {
    FOR_ROLLED (uint32_t links = warp_ballot(part.link); links;)
        part.store(warp_read_pointer(part.link, take_port(links), part.offset), vectors);
}

// Half a warp holds the elements that share a scale. A NaN does not count as the largest.
template <class Wide>
DEVICE float largest_in_group(const Wide &values) {
    float largest = 0;
    FOR_UNROLLED (float value : values.at) {
        float magnitude = value < 0 ? -value : value;
        if (magnitude > largest) largest = magnitude;
    }
    FOR_UNROLLED (int distance = 1; distance < MOE_SCALE_GROUP / Wide::count; distance *= 2) {
        float other =
            same_bits<float>(warp_read(same_bits<uint32_t>(largest), lane_index() ^ distance));
        if (other > largest) largest = other;
    }
    return largest;
}

template <class Element>
DEVICE void quantise_part(const RowPart<SPREAD_VECTORS> &part,
                          const Vector (&vectors)[SPREAD_VECTORS], int float8) {
    constexpr uint32_t GROUP_BYTES = MOE_SCALE_GROUP * sizeof(typename Element::Stored);
    uint64_t narrow[SPREAD_VECTORS];
    float scales[SPREAD_VECTORS];
    FOR_UNROLLED (uint32_t i = 0; i < SPREAD_VECTORS; i++) {
        auto values = Values<Element, Vector>::of(vectors[i]);
        quantisation by = quantisation_of(largest_in_group(values), float8);
        scales[i] = by.scale;
        narrow[i] = 0;
        FOR_UNROLLED (int e = 0; e < values.count; e += 2) {
            FloatPair pair = {values.at[e] * by.multiplier, values.at[e + 1] * by.multiplier};
            narrow[i] |= uint64_t(float8 == COMM_FLOAT8_E4M3 ? narrow_float8<true>(pair)
                                                             : narrow_float8<false>(pair))
                         << 8 * e;
        }
    }
    FOR_ROLLED (uint32_t links = warp_ballot(part.link); links;) {
        int lane = take_port(links);
        char *to = warp_read_pointer(part.link, lane, 0);
        float *to_scales = warp_read_pointer(part.link_scales, lane, 0);
        FOR_UNROLLED (uint32_t i = 0; i < SPREAD_VECTORS; i++) {
            if (!part.has(i)) continue;
            store_element<true>(to + part.at(i) / 2, narrow[i]);
            if (part.at(i) % GROUP_BYTES == 0) to_scales[part.at(i) / GROUP_BYTES] = scales[i];
        }
    }
}

DEVICE void quantise_part(const RowPart<SPREAD_VECTORS> &part,
                          const Vector (&vectors)[SPREAD_VECTORS], int type, int float8) {
    if (type == COMM_BFLOAT16)
        quantise_part<BFloat16>(part, vectors, float8);
    else
        quantise_part<Float16>(part, vectors, float8);
}

// ---- The rows of a table, by a whole block ----

template <uint32_t vectors_each, class Move>
DEVICE void for_each_part(const row_table &table, uint32_t rows, uint32_t width, uint32_t row_bytes,
                          Move move) {
    using Part = RowPart<vectors_each>;
    uint32_t parts = Part::count(row_bytes), lane = lane_index();
    FOR_ROLLED (uint32_t part = warp_index(); part < rows * parts; part += warp_count()) {
        uint32_t row = part / parts, link = row * width + smaller(lane, width - 1);
        if (table.rows[row])
            move(Part{table.rows[row], Part::offset_of(part % parts), row_bytes,
                      lane < width ? table.links[link] : nullptr, table.link_scales[link],
                      table.factors[link]});
    }
}

DEVICE void sum_rows(const row_table &table, uint32_t rows, uint32_t width, uint32_t row_bytes,
                     int type) {
    for_each_part<4>(table, rows, width, row_bytes,
                     [&](const auto &part) { sum_part<3, true>(part, type); });
}

DEVICE void copy_rows(const row_table &table, uint32_t rows, uint32_t width, uint32_t row_bytes) {
    constexpr uint32_t COPIED_VECTORS = 8;
    for_each_part<COPIED_VECTORS>(table, rows, width, row_bytes, [&](const auto &part) {
        Vector vectors[COPIED_VECTORS];
        part.load(part.row + part.offset, vectors);
        copy_part(part, vectors);
    });
}
