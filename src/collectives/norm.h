/* What comm_all_reduce_norm does after its sum, and the arithmetic that both engines share.
 *
 * The sum of a row's squares has one order, whoever computes it. A row is cut into lines of 8
 * bytes, and 32 lines make a tile. A line adds its squares from left to right. The lines at one
 * place of all tiles are added as a binary tree, neighbouring tiles first. The 32 results are added
 * in halves: i and i + 16, then i and i + 8, and so on. Adding zero changes nothing, so any number
 * of warps may each take a power of two of the tiles. Shared with kernels. */
#ifndef COMM_COLLECTIVES_NORM_H
#define COMM_COLLECTIVES_NORM_H

#include "base/signature.h"
#include "comm.h"
#include <float.h>
#include <math.h>

enum {
    NORM_MAX_HIDDEN = 16384,
    NORM_LINE_BYTES = 8,
    NORM_TILE_LINES = 32,
    NORM_TILE_BYTES = NORM_TILE_LINES * NORM_LINE_BYTES,
    /* The fused kernels have registers for rows of up to this size, from this many ranks. */
    NORM_FUSED_ROW_BYTES = 16384,
    NORM_FUSED_RANKS = 8,
    NORM_SLICE_BYTES = 2048, /* With few rows, each block takes this much of one. */
    NORM_TWO_SHOT_TILES = 8, /* In a two-shot each warp takes this many, which the ranks share. */
};

/* The kernel that computes the norm. All but the first are fused: they also make the sum, which
 * then needs no place in memory. */
enum norm_form { NORM_SEPARATE, NORM_SLICED, NORM_ONE_SHOT, NORM_TWO_SHOT };

/* The summands, and the place for their sum, are the input and the output of a work. */
struct norm_call {
    const char *residual; /* or NULL */
    const char *weight;
    char *new_residual, *normed;
    float *scales; /* NULL unless `normed` has 8-bit floats */
    uint64_t tokens;
    uint32_t hidden; /* It is zero in a task that has no norm. */
    uint32_t row_bytes, normed_row_bytes;
    float epsilon;
    uint8_t type, normed_type;
    uint8_t per_token; /* It writes a scale for each token, and does not read a fixed one. */
    uint8_t form;      /* enum norm_form */
};

/* Whether every row of every buffer consists of whole, aligned lines. */
PORTABLE bool norm_is_aligned(const struct norm_call *norm, const void *sum) {
    return ((uintptr_t)sum | (uintptr_t)norm->residual | (uintptr_t)norm->weight |
            (uintptr_t)norm->new_residual | (uintptr_t)norm->normed | norm->row_bytes) %
               NORM_LINE_BYTES ==
           0;
}

/* The room that a row takes in the slots of all its owners together, in a fused two-shot. */
PORTABLE uint32_t norm_two_shot_row_bytes(uint32_t row_bytes) {
    uint32_t warp_bytes = NORM_TWO_SHOT_TILES * NORM_TILE_BYTES;
    return (row_bytes + warp_bytes - 1) / warp_bytes * warp_bytes;
}

/* What a row's elements are multiplied by after their weights, and the scale that 8-bit floats are
 * to be multiplied by to undo that. */
struct norm_factors {
    float factor, scale;
};

/* `largest` is the greatest magnitude of an element times its weight, for a scale per token. */
PORTABLE struct norm_factors norm_factors_of(const struct norm_call *norm, float squares,
                                             float largest, float fixed_scale) {
    struct norm_factors result = {1 / sqrtf(squares / (float)norm->hidden + norm->epsilon),
                                  fixed_scale};
    if (!norm->scales) return result;
    if (norm->per_token) {
        float limit = norm->normed_type == COMM_FLOAT8_E4M3 ? 448 : 57344;
        result.scale = largest * result.factor / limit;
        if (result.scale < FLT_MIN) result.scale = FLT_MIN;
    }
    result.factor /= result.scale;
    return result;
}

struct norm_output {
    char *at;
    uint64_t row_bytes;
};

enum { NORM_OUTPUTS = 3 };

PORTABLE struct norm_output norm_output_at(const struct norm_call *norm, int index) {
    struct norm_output output = {(char *)norm->scales, norm->per_token ? sizeof(float) : 0};
    if (index == 2) return output;
    output.at = index ? norm->normed : norm->new_residual;
    output.row_bytes = index ? norm->normed_row_bytes : norm->row_bytes;
    return output;
}

#endif
