// Moves the rows of a dispatch or a combine. Each warp takes a part of a row at a time, so that
// even one token keeps many loads in flight.
#pragma once

#include "launch.cuh"

#include "comm_device.h"
#include "engine/dynamic/job.h"

constexpr uint32_t ROW_STRIDE_BYTES = WARP_THREADS * sizeof(Vector);

// The part of a row that a warp works on, as one of its threads sees it.
template <uint32_t vectors_each>
struct RowPart {
    static constexpr uint32_t bytes = vectors_each * ROW_STRIDE_BYTES;
    uint32_t row, offset, row_bytes;
    uint32_t first_link, links; // The second has a bit for each link that is not NULL.

    DEVICE uint32_t at(uint32_t i) const { return offset + i * ROW_STRIDE_BYTES; }
    DEVICE bool has(uint32_t i) const { return at(i) < row_bytes; }
    // After the last link it gives any index in the table.
    DEVICE uint32_t take_link() { return (first_link + take_port(links)) % TABLE_LINKS; }

    DEVICE void load(const char *start, Vector (&vectors)[vectors_each],
                     bool is_wanted = true) const {
        uintptr_t own = reinterpret_cast<uintptr_t>(start) + offset;
        FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++)
            vectors[i] =
                is_wanted && has(i)
                    ? load_bulk<true>(reinterpret_cast<const char *>(own) + i * ROW_STRIDE_BYTES)
                    : Vector{};
    }
};

template <uint32_t vectors_each, class Move>
DEVICE void for_each_part(const row_table &table, const dynamic_job &job, Move move) {
    using Part = RowPart<vectors_each>;
    uint32_t parts = (job.row_bytes + Part::bytes - 1) / Part::bytes, lane = lane_index();
    FOR_ROLLED (uint32_t part = thread_index() / WARP_THREADS; part < job.rows * parts;
                part += thread_count() / WARP_THREADS) {
        uint32_t row = part / parts, first_link = row * job.width;
        if (!table.rows[row]) continue;
        move(Part{row, part % parts * Part::bytes + lane * uint32_t(sizeof(Vector)), job.row_bytes,
                  first_link, warp_ballot(lane < job.width && table.links[first_link + lane])});
    }
}

template <uint32_t vectors_each>
DEVICE void copy_rows(const row_table &table, const dynamic_job &job) {
    for_each_part<vectors_each>(table, job, [&](RowPart<vectors_each> part) {
        Vector vectors[vectors_each];
        part.load(table.rows[part.row], vectors);
        FOR_ROLLED (; part.links;) {
            char *to = table.links[part.take_link()] + part.offset;
            FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++)
                if (part.has(i)) store_bulk<false>(to + i * ROW_STRIDE_BYTES, vectors[i]);
        }
    });
}

// Without `weighted`, all factors must be one.
template <class Element, uint32_t vectors_each, int links_in_flight, bool weighted>
DEVICE void sum_rows(const row_table &table, const dynamic_job &job) {
    using Sum = Values<Element, Vector>;
    for_each_part<vectors_each>(table, job, [&](RowPart<vectors_each> part) {
        Sum sums[vectors_each] = {};
        FOR_ROLLED (; part.links;) {
            Vector terms[links_in_flight][vectors_each];
            float factors[links_in_flight];
            int loaded = count_bits(part.links);
            FOR_UNROLLED (int j = 0; j < links_in_flight; j++) {
                uint32_t link = part.take_link();
                factors[j] = weighted ? table.factors[link] : 1;
                part.load(table.links[link], terms[j], j < loaded);
            }
            FOR_UNROLLED (int j = 0; j < links_in_flight; j++) {
                if (j >= loaded) break;
                FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++) {
                    Sum term = Sum::of(terms[j][i]);
                    FOR_UNROLLED (int e = 0; e < Sum::count; e++)
                        sums[i].at[e] += factors[j] * term.at[e];
                }
            }
        }
        char *to = table.rows[part.row] + part.offset;
        FOR_UNROLLED (uint32_t i = 0; i < vectors_each; i++)
            if (part.has(i)) store_bulk<false>(to + i * ROW_STRIDE_BYTES, sums[i].rounded());
    });
}

template <uint32_t vectors_each, int links_in_flight, bool weighted>
DEVICE void sum_rows(const row_table &table, const dynamic_job &job, int type) {
    if (type == COMM_BFLOAT16)
        sum_rows<BFloat16, vectors_each, links_in_flight, weighted>(table, job);
    else if (type == COMM_FLOAT16)
        sum_rows<Float16, vectors_each, links_in_flight, weighted>(table, job);
    else
        sum_rows<Plain<float>, vectors_each, links_in_flight, weighted>(table, job);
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
DEVICE void quantise_rows(const row_table &table, const dynamic_job &job, int float8) {
    constexpr uint32_t ROW_VECTORS = 4;
    constexpr uint32_t GROUP_BYTES = MOE_SCALE_GROUP * sizeof(typename Element::Stored);
    for_each_part<ROW_VECTORS>(table, job, [&](RowPart<ROW_VECTORS> part) {
        Vector vectors[ROW_VECTORS];
        uint64_t narrow[ROW_VECTORS];
        float scales[ROW_VECTORS];
        part.load(table.rows[part.row], vectors);
        FOR_UNROLLED (uint32_t i = 0; i < ROW_VECTORS; i++) {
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
        while (part.links) {
            uint32_t link = part.take_link();
            FOR_UNROLLED (uint32_t i = 0; i < ROW_VECTORS; i++) {
                if (!part.has(i)) continue;
                store_element<false>(table.links[link] + part.at(i) / 2, narrow[i]);
                if (part.at(i) % GROUP_BYTES == 0)
                    table.link_scales[link][part.at(i) / GROUP_BYTES] = scales[i];
            }
        }
    });
}

// Makes any move but a sum.
template <uint32_t vectors_each>
DEVICE void spread_rows(const row_table &table, const dynamic_job &job, int type, int float8) {
    if (job.move == MOVE_COPY)
        copy_rows<vectors_each>(table, job);
    else if (job.move == MOVE_QUANTISE && type == COMM_BFLOAT16)
        quantise_rows<BFloat16>(table, job, float8);
    else if (job.move == MOVE_QUANTISE)
        quantise_rows<Float16>(table, job, float8);
}
