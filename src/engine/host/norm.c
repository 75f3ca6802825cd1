#include "engine/host/norm.h"
#include "base/types.h"
#include "engine/host/reduce.h"
#include <string.h>
#include <sys/param.h>

enum {
    MOST_TILE_ELEMENTS = NORM_TILE_BYTES / sizeof(uint16_t),
    TREE_LEVELS = 9,
};
_Static_assert(NORM_MAX_HIDDEN * sizeof(float) / NORM_TILE_BYTES < 1 << TREE_LEVELS, "too few");

static void widen(float *values, const void *elements, size_t count, comm_type_t type) {
    host_reduce_carried(values, &elements, 1, count, type, COMM_SUM, 1, false, true);
}

/* Every NaN gets the same bits. */
static void narrow(void *elements, const float *values, size_t count, comm_type_t type) {
    host_reduce_carried(elements, (const void *[]){values}, 1, count, type, COMM_SUM, 1, true,
                        false);
}

/* Level l holds the sums of 2^l tiles, if that bit of `tiles` is set. */
struct tile_tree {
    float levels[TREE_LEVELS][NORM_TILE_LINES];
    unsigned tiles;
};

static void add_lines(float *sums, const float *others, int count) {
    for (int line = 0; line < count; line++) sums[line] += others[line];
}

static void add_tile(struct tile_tree *tree, const float *values, size_t count, comm_type_t type) {
    float sums[NORM_TILE_LINES] = {0};
    int line_shift = type == COMM_FLOAT32 ? 1 : 2, level = 0;
    for (size_t i = 0; i < count; i++) sums[i >> line_shift] += values[i] * values[i];
    for (; tree->tiles >> level & 1; level++) add_lines(sums, tree->levels[level], NORM_TILE_LINES);
    memcpy(tree->levels[level], sums, sizeof sums);
    tree->tiles++;
}

static float total_of(const struct tile_tree *tree) {
    float sums[NORM_TILE_LINES] = {0};
    for (int level = 0; level < TREE_LEVELS; level++)
        if (tree->tiles >> level & 1) add_lines(sums, tree->levels[level], NORM_TILE_LINES);
    for (int half = NORM_TILE_LINES / 2; half > 0; half /= 2) add_lines(sums, sums + half, half);
    return sums[0];
}

/* Writes a row's new residual. */
static struct norm_factors add_residual(const struct norm_call *norm, const char *sums,
                                        uint64_t row) {
    size_t element_bytes = type_bytes(norm->type), start = row * norm->row_bytes;
    struct tile_tree tree = {.tiles = 0};
    float values[MOST_TILE_ELEMENTS], others[MOST_TILE_ELEMENTS], largest = 0;
    for (size_t at = 0; at < norm->row_bytes; at += NORM_TILE_BYTES) {
        size_t count = MIN(NORM_TILE_BYTES, norm->row_bytes - at) / element_bytes;
        widen(values, sums + start + at, count, norm->type);
        if (norm->residual) {
            widen(others, norm->residual + start + at, count, norm->type);
            add_lines(values, others, (int)count);
        }
        narrow(norm->new_residual + start + at, values, count, norm->type);
        widen(values, norm->new_residual + start + at, count, norm->type);
        add_tile(&tree, values, count, norm->type);
        if (!norm->per_token) continue;
        widen(others, norm->weight + at, count, norm->type);
        for (size_t i = 0; i < count; i++) largest = fmaxf(largest, fabsf(values[i] * others[i]));
    }
    return norm_factors_of(norm, total_of(&tree), largest,
                           norm->scales && !norm->per_token ? *norm->scales : 1);
}

static void write_normed(const struct norm_call *norm, uint64_t row, float factor) {
    size_t element_bytes = type_bytes(norm->type), normed_bytes = type_bytes(norm->normed_type);
    float values[MOST_TILE_ELEMENTS], weights[MOST_TILE_ELEMENTS];
    for (size_t first = 0; first < norm->hidden; first += MOST_TILE_ELEMENTS) {
        size_t count = MIN(MOST_TILE_ELEMENTS, norm->hidden - first),
               index = row * norm->hidden + first;
        widen(values, norm->new_residual + index * element_bytes, count, norm->type);
        widen(weights, norm->weight + first * element_bytes, count, norm->type);
        for (size_t i = 0; i < count; i++) values[i] = values[i] * weights[i] * factor;
        narrow(norm->normed + index * normed_bytes, values, count, norm->normed_type);
    }
}

void host_norm(const struct norm_call *norm, const char *sums) {
    for (uint64_t row = 0; row < norm->tokens; row++) {
        struct norm_factors factors = add_residual(norm, sums, row);
        write_normed(norm, row, factors.factor);
        if (norm->per_token) narrow(&norm->scales[row], &factors.scale, 1, COMM_FLOAT32);
    }
}

void host_norm_poison(const struct norm_call *norm) {
    for (int index = 0; index < NORM_OUTPUTS && norm->tokens > 0; index++) {
        struct norm_output output = norm_output_at(norm, index);
        if (output.row_bytes) memset(output.at, 0xFF, norm->tokens * output.row_bytes);
    }
}
