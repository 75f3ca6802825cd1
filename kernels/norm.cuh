// A thread's share of one row of comm_all_reduce_norm, in registers. src/collectives/norm.h gives
// the order of the arithmetic.
#pragma once

#include "engine/gpu/norm_arguments.h"
#include "launch.cuh"
#include "lines.cuh"

static_assert(int(NORM_LINE_BYTES) == int(LINE_PAYLOAD_BYTES) &&
                  int(NORM_TILE_LINES) == int(WARP_THREADS),
              "a lane takes a line of each tile");

constexpr int BLOCK_WARPS = BLOCK_THREADS / WARP_THREADS;

struct RowTotals {
    float squares, largest;
};

struct alignas(16) WarpQuartet {
    float at[NORM_LEAST_WARPS];
};

// Each thread's totals for a row, by lane and warp, with padding against bank conflicts. Rows use
// the two halves in turn, so each needs only one barrier.
struct PartialTotals {
    using ByWarp = WarpQuartet[BLOCK_WARPS / NORM_LEAST_WARPS + 1];
    ByWarp squares[2][WARP_THREADS], largest[2][WARP_THREADS];
};

template <int count>
DEVICE float add_as_tree(float (&values)[count]) {
    FOR_UNROLLED (int width = 1; width < count; width *= 2)
        FOR_UNROLLED (int i = 0; i < count; i += 2 * width) values[i] += values[i + width];
    return values[0];
}

DEVICE float largest_of(WarpQuartet values) {
    return fmaxf(fmaxf(values.at[0], values.at[1]), fmaxf(values.at[2], values.at[3]));
}

// Adds the totals of a warp's lanes. Every lane gets the same result.
DEVICE RowTotals total_of_lanes(RowTotals totals) {
    FOR_UNROLLED (int distance = WARP_THREADS / 2; distance > 0; distance /= 2) {
        auto other =
            same_bits<RowTotals>(warp_read(same_bits<uint64_t>(totals), lane_index() ^ distance));
        totals = {totals.squares + other.squares, fmaxf(totals.largest, other.largest)};
    }
    return totals;
}

// The 4, 8 or 16 warps that share a row.
struct RowTeam {
    PartialTotals &partials;
    uint32_t first_warp, warps, turn;

    // Adds the totals of this lane in all warps. `barrier` waits for the team, and returns true to
    // give up.
    template <class Barrier>
    DEVICE bool add_warps(RowTotals &totals, bool per_token, Barrier barrier) {
        WarpQuartet *squares = partials.squares[turn][lane_index()],
                    *largest = partials.largest[turn][lane_index()];
        uint32_t warp = thread_index() / WARP_THREADS, first = first_warp / NORM_LEAST_WARPS;
        turn ^= 1;
        reinterpret_cast<float *>(squares)[warp] = totals.squares;
        if (per_token) reinterpret_cast<float *>(largest)[warp] = totals.largest;
        if (barrier()) return false;
        auto add_quartet = [&](int i) {
            WarpQuartet values = squares[first + i];
            return add_as_tree(values.at);
        };
        totals.squares = add_quartet(0);
        if (warps > NORM_LEAST_WARPS) totals.squares += add_quartet(1);
        if (warps == BLOCK_WARPS) totals.squares += add_quartet(2) + add_quartet(3);
        FOR_ROLLED (uint32_t i = 0; per_token && i < warps / NORM_LEAST_WARPS; i++)
            totals.largest = fmaxf(totals.largest, largest_of(largest[first + i]));
        return true;
    }
};

// The barriers' numbers must be constants; see Team::any.
DEVICE bool norm_team_any(uint32_t team_index, uint32_t warps, bool vote) {
    uint32_t threads = warps * WARP_THREADS;
    if (team_index < 2)
        return team_index ? barrier_any(2, threads, vote) : barrier_any(1, threads, vote);
    return team_index > 2 ? barrier_any(4, threads, vote) : barrier_any(3, threads, vote);
}

// One line from each of `count` neighbouring tiles. Lines beyond the row's end count as zeros.
// Unless `aligned`, the buffers are accessed one element at a time.
template <class Element, int count, bool aligned>
struct RowShare {
    using Bits = BitsOf<typename Element::Stored>;
    using Sums = Values<Element, uint64_t>;
    using Lines = uint64_t[count];

    const norm_call &call;
    bool streams;
    uint32_t offset; // of the first line, within a row
    int left;        // the bytes of the row from there on

    DEVICE RowShare(const gpu_norm &arguments, uint32_t first_tile)
        : call(arguments.call), streams(arguments.streams),
          offset(first_tile * NORM_TILE_BYTES + lane_index() * NORM_LINE_BYTES),
          left(int(call.row_bytes - offset)) {}

    DEVICE bool has(int k) const { return k * NORM_TILE_BYTES < left; }

    // The rows are not needed again, so they should leave the cache to the slots.
    template <bool streaming = true>
    DEVICE void load(const char *rows, uint64_t row, Lines &lines) const {
        const char *at = rows + row * call.row_bytes + offset;
        FOR_UNROLLED (int k = 0; k < count; k++) {
            const char *line = at + k * NORM_TILE_BYTES;
            if constexpr (aligned)
                lines[k] = has(k) ? load_element<streaming, uint64_t>(line) : 0;
            else
                lines[k] = load_elements<Bits>(line, left - k * NORM_TILE_BYTES);
        }
    }

    DEVICE void load_weights(Lines &lines) const { load<false>(call.weight, 0, lines); }

    template <bool streaming>
    DEVICE void store_at(char *at, const Lines &lines) const {
        FOR_UNROLLED (int k = 0; k < count; k++) {
            char *line = at + k * NORM_TILE_BYTES;
            if constexpr (!aligned)
                store_elements<Bits>(line, left - k * NORM_TILE_BYTES, lines[k]);
            else if (has(k))
                store_element<streaming>(line, lines[k]);
        }
    }

    DEVICE void store(char *rows, uint64_t row, const Lines &lines) const {
        char *at = rows + row * call.row_bytes + offset;
        if (aligned && count > 1 && streams)
            store_at<true>(at, lines);
        else
            store_at<false>(at, lines);
    }

    // Without a residual this gives negative zeros, which leave even a sum's sign alone.
    DEVICE void load_residual(uint64_t row, Lines &lines) const {
        if (call.residual) return load(call.residual, row, lines);
        FOR_UNROLLED (auto &line : lines)
            line = sizeof(Bits) == 2 ? 0x8000800080008000 : 0x8000000080000000;
    }

    DEVICE void add_residual(uint64_t row, Lines &lines, const Lines &residual) const {
        FOR_UNROLLED (int k = 0; k < count; k++) {
            lines[k] = fold_two<Element, COMM_SUM>(lines[k], residual[k]);
            if constexpr (sizeof(Bits) == sizeof(float)) lines[k] = Sums::of(lines[k]).rounded();
        }
        store(call.new_residual, row, lines);
    }

    DEVICE RowTotals totals_of(const Lines &lines, const Lines &weights) const {
        float squares[count], largest = 0;
        FOR_UNROLLED (int k = 0; k < count; k++) {
            Sums values = Sums::of(lines[k]);
            squares[k] = values.at[0] * values.at[0];
            FOR_UNROLLED (int i = 1; i < Sums::count; i++)
                squares[k] += values.at[i] * values.at[i];
        }
        if (call.per_token) {
            FOR_UNROLLED (int k = 0; k < count; k++)
                FOR_UNROLLED (float value : weighted(lines[k], weights[k]).at)
                    largest = fmaxf(largest, fabsf(value));
        }
        return {add_as_tree(squares), largest};
    }

    static DEVICE Sums weighted(uint64_t line, uint64_t weights) {
        Sums values = Sums::of(line);
        values.template fold<COMM_PROD>(Sums::of(weights));
        return values;
    }

    static DEVICE Sums normed(uint64_t line, uint64_t weights, float factor) {
        Sums values = weighted(line, weights);
        FOR_UNROLLED (float &value : values.at) value *= factor;
        return values;
    }

    template <class Float8>
    DEVICE void store_float8(uint64_t row, const Lines &lines, const Lines &weights,
                             float factor) const {
        using Bytes = std::conditional_t<Sums::count == 4, uint32_t, uint16_t>;
        char *at = call.normed + row * call.hidden + offset / sizeof(Bits);
        FOR_UNROLLED (int k = 0; k < count; k++) {
            Bytes bytes =
                same_bits<Values<Float8, Bytes>>(normed(lines[k], weights[k], factor)).rounded();
            char *line = at + k * NORM_TILE_BYTES / sizeof(Bits);
            int elements = (left - k * NORM_TILE_BYTES) / int(sizeof(Bits));
            if constexpr (!aligned)
                store_elements<uint8_t>(line, elements < Sums::count ? elements : Sums::count,
                                        bytes);
            else if (has(k))
                *reinterpret_cast<Bytes *>(line) = bytes;
        }
    }

    DEVICE void store_normed(uint64_t row, const Lines &lines, const Lines &weights,
                             norm_factors factors) const {
        if (!call.scales) {
            Lines results;
            FOR_UNROLLED (int k = 0; k < count; k++)
                results[k] = normed(lines[k], weights[k], factors.factor).rounded();
            return store(call.normed, row, results);
        }
        if (call.normed_type == COMM_FLOAT8_E4M3)
            store_float8<Float8E4M3>(row, lines, weights, factors.factor);
        else
            store_float8<Float8E5M2>(row, lines, weights, factors.factor);
        if (call.per_token && offset == 0) call.scales[row] = Plain<float>::narrow(&factors.scale);
    }
};

// The number of rows in the piece that starts at `first_row`.
DEVICE uint32_t rows_from(const gpu_norm &arguments, uint32_t first_row) {
    return piece_length(first_row, arguments.call.tokens, arguments.piece_rows);
}

DEVICE float fixed_scale_of(const norm_call &call) {
    return call.scales && !call.per_token ? *call.scales : 1;
}

// `totals` are those of this lane in all of the row's tiles.
DEVICE norm_factors factors_of(const norm_call &call, RowTotals totals, float fixed_scale) {
    totals = total_of_lanes(totals);
    return norm_factors_of(&call, totals.squares, totals.largest, fixed_scale);
}

DEVICE void poison_rows(const norm_call &call, uint64_t first, uint64_t rows) {
    FOR_ROLLED (int index = 0; index < NORM_OUTPUTS; index++) {
        norm_output output = norm_output_at(&call, index);
        poison(output.at + first * output.row_bytes, rows * output.row_bytes);
    }
}

// X(the end of a kernel's name, element type). type_has_norm has the same list.
#define FOR_EACH_NORM_TYPE(X)                                                                      \
    X(float16, Float16)                                                                            \
    X(bfloat16, BFloat16)                                                                          \
    X(float32, Plain<float>)
