// Moves the rows of a dispatch or a combine. Each warp takes a part of a row at a time, so that
// even one token keeps many loads in flight.
#pragma once

#include "launch.cuh"

#include "comm_device.h"
#include "engine/dynamic/job.h"

constexpr uint32_t ROW_VECTORS = 4; // of each thread
constexpr uint32_t ROW_STRIDE_BYTES = WARP_THREADS * sizeof(Vector);
constexpr uint32_t ROW_PART_BYTES = ROW_VECTORS * ROW_STRIDE_BYTES;

// The part of a row that a warp works on, as one of its threads sees it.
struct RowPart {
    uint32_t row, offset, row_bytes;
    uint32_t first_link, links; // The second has a bit for each link that is not NULL.

    DEVICE uint32_t at(uint32_t i) const { return offset + i * ROW_STRIDE_BYTES; }
    DEVICE bool has(uint32_t i) const { return at(i) < row_bytes; }
    DEVICE uint32_t take_link() { return first_link + take_port(links); }

    DEVICE void load(const char *start, Vector (&vectors)[ROW_VECTORS]) const {
        FOR_UNROLLED (uint32_t i = 0; i < ROW_VECTORS; i++)
            vectors[i] = start && has(i) ? load_bulk<true>(start + at(i)) : Vector{};
    }
};

template <class Move>
DEVICE void for_each_part(const row_table &table, const dynamic_job &job, Move move) {
    uint32_t parts = (job.row_bytes + ROW_PART_BYTES - 1) / ROW_PART_BYTES, lane = lane_index();
    FOR_ROLLED (uint32_t part = thread_index() / WARP_THREADS; part < job.rows * parts;
                part += thread_count() / WARP_THREADS) {
        uint32_t row = part / parts, first_link = row * job.width;
        if (!table.rows[row]) continue;
        move(RowPart{row, part % parts * ROW_PART_BYTES + lane * uint32_t(sizeof(Vector)),
                     job.row_bytes, first_link,
                     warp_ballot(lane < job.width && table.links[first_link + lane])});
    }
}

DEVICE void copy_rows(const row_table &table, const dynamic_job &job) {
    for_each_part(table, job, [&](RowPart part) {
        Vector vectors[ROW_VECTORS];
        part.load(table.rows[part.row], vectors);
        while (part.links) {
            char *to = table.links[part.take_link()];
            FOR_UNROLLED (uint32_t i = 0; i < ROW_VECTORS; i++)
                if (part.has(i)) store_bulk<false>(to + part.at(i), vectors[i]);
        }
    });
}

template <class Element>
DEVICE void sum_rows(const row_table &table, const dynamic_job &job) {
    constexpr int LINKS_IN_FLIGHT = 3;
    using Sum = Values<Element, Vector>;
    for_each_part(table, job, [&](RowPart part) {
        Sum sums[ROW_VECTORS] = {};
        while (part.links) {
            Vector terms[LINKS_IN_FLIGHT][ROW_VECTORS];
            float factors[LINKS_IN_FLIGHT];
            // A sum starts from +0 and so is never -0. Adding zeros then changes none of its bits.
            FOR_UNROLLED (int j = 0; j < LINKS_IN_FLIGHT; j++) {
                bool is_used = part.links;
                uint32_t link = is_used ? part.take_link() : 0;
                factors[j] = is_used ? table.factors[link] : 0;
                part.load(is_used ? table.links[link] : nullptr, terms[j]);
            }
            FOR_UNROLLED (int j = 0; j < LINKS_IN_FLIGHT; j++)
                FOR_UNROLLED (uint32_t i = 0; i < ROW_VECTORS; i++) {
                    Sum term = Sum::of(terms[j][i]);
                    FOR_UNROLLED (int e = 0; e < Sum::count; e++)
                        sums[i].at[e] += factors[j] * term.at[e];
                }
        }
        FOR_UNROLLED (uint32_t i = 0; i < ROW_VECTORS; i++)
            if (part.has(i))
                store_bulk<false>(table.rows[part.row] + part.at(i), sums[i].rounded());
    });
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
    constexpr uint32_t GROUP_BYTES = MOE_SCALE_GROUP * sizeof(typename Element::Stored);
    for_each_part(table, job, [&](RowPart part) {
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

DEVICE void move_rows(const row_table &table, const dynamic_job &job, int type, int float8) {
    if (job.move == MOVE_COPY)
        copy_rows(table, job);
    else if (job.move == MOVE_QUANTISE && type == COMM_BFLOAT16)
        quantise_rows<BFloat16>(table, job, float8);
    else if (job.move == MOVE_QUANTISE)
        quantise_rows<Float16>(table, job, float8);
    else if (type == COMM_BFLOAT16)
        sum_rows<BFloat16>(table, job);
    else if (type == COMM_FLOAT16)
        sum_rows<Float16>(table, job);
    else
        sum_rows<Plain<float>>(table, job);
}
