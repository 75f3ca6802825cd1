#include "norm_trial.h"
#include "device.h"
#include "reference.h"
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { GUARD_BYTES = 64, UNWRITTEN = 0xA5, LANES = 32, MOST_TILES = 256, MOST_HIDDEN = 16384 };

static comm_type_t type_of(const struct norm_trial *trial, enum norm_array array) {
    if (array == SCALES) return COMM_FLOAT32;
    return array == NORMED && trial->float8 ? trial->float8 : trial->type;
}

static size_t row_bytes(const struct norm_trial *trial, enum norm_array array) {
    return (array == SCALES ? 1 : trial->hidden) * reference_bytes(type_of(trial, array));
}

static bool has_row_for_each_token(const struct norm_trial *trial, enum norm_array array) {
    return array != WEIGHT && (array != SCALES || trial->per_token);
}

/* Where a row is in `copy`, which is laid out like the trial's memory. */
static char *row_in(const struct norm_trial *trial, char *copy, enum norm_array array,
                    size_t token) {
    return copy + (trial->arrays[array] - trial->memory) +
           (has_row_for_each_token(trial, array) ? token * row_bytes(trial, array) : 0);
}

/* Exponents vary, so that sums in another order would round differently. */
double norm_trial_input(const struct norm_trial *trial, enum norm_array array, int rank,
                        size_t token, size_t index) {
    uint64_t draw = random_at(random_at(trial->seed + 1) + (token << 24 | index << 10) +
                              (array == SEND ? 8 + rank : (int)array));
    double value = ldexp((double)(int32_t)draw, -29 - (int)(draw >> 32) % 4 * (draw >> 60 ? 1 : 4));
    if (trial->has_odd_rows && array != WEIGHT) {
        bool is_chosen = index == token % trial->hidden && array == SEND && rank == 0;
        const double odd[] = {-0.0,         value * 1e-39,           value * 1e-7,
                              value * 1e25, is_chosen ? NAN : value, is_chosen ? INFINITY : value};
        value = odd[token % 6];
    }
    return reference_decode(reference_encode(value, trial->type), trial->type);
}

static float rounded(float value, comm_type_t type) {
    return (float)reference_decode(reference_encode(value, type), type);
}

static void put(char *row, size_t index, comm_type_t type, double value) {
    uint64_t nan = (1ULL << (8 * reference_bytes(type) - 1)) - 1;
    reference_set(row, index, type, isnan(value) ? nan : reference_encode(value, type));
}

static float add_squares(const float *row, size_t hidden, size_t line_elements) {
    float lines[MOST_TILES][LANES] = {0};
    for (size_t i = 0; i < hidden; i++)
        lines[i / line_elements / LANES][i / line_elements % LANES] += row[i] * row[i];
    for (size_t width = 1; width * LANES * line_elements < hidden; width *= 2)
        for (size_t tile = 0; tile < MOST_TILES; tile += 2 * width)
            for (int lane = 0; lane < LANES; lane++) lines[tile][lane] += lines[tile + width][lane];
    for (int half = LANES / 2; half > 0; half /= 2)
        for (int lane = 0; lane < half; lane++) lines[0][lane] += lines[0][lane + half];
    return lines[0][0];
}

static const float FIXED_SCALE = 0.037F;

static void expect_row(const struct norm_trial *trial, size_t token) {
    static _Thread_local float row[MOST_HIDDEN], weighted[MOST_HIDDEN];
    float largest = 0;
    for (size_t i = 0; i < trial->hidden; i++) {
        float sum = (float)norm_trial_input(trial, SEND, 0, token, i);
        for (int rank = 1; rank < trial->rank->count; rank++)
            sum += (float)norm_trial_input(trial, SEND, rank, token, i);
        row[i] = rounded(sum, trial->type);
        if (!trial->lacks_residual)
            row[i] = rounded(row[i] + (float)norm_trial_input(trial, RESIDUAL, 0, token, i),
                             trial->type);
        put(row_in(trial, trial->expected, NEW_RESIDUAL, token), i, trial->type, row[i]);
        weighted[i] = row[i] * (float)norm_trial_input(trial, WEIGHT, 0, 0, i);
        largest = fmaxf(largest, fabsf(weighted[i]));
    }
    float squares = add_squares(row, trial->hidden, 8 / reference_bytes(trial->type));
    float factor = 1 / sqrtf(squares / (float)trial->hidden + NORM_EPSILON), scale = FIXED_SCALE;
    if (trial->per_token) {
        scale = largest * factor / (trial->float8 == COMM_FLOAT8_E4M3 ? 448.0F : 57344.0F);
        if (scale < FLT_MIN) scale = FLT_MIN;
        put(row_in(trial, trial->expected, SCALES, token), 0, COMM_FLOAT32, scale);
    }
    if (trial->float8) factor /= scale;
    for (size_t i = 0; i < trial->hidden; i++)
        put(row_in(trial, trial->expected, NORMED, token), i, type_of(trial, NORMED),
            weighted[i] * factor);
}

static void lay_out(struct norm_trial *trial) {
    trial->bytes = GUARD_BYTES;
    for (enum norm_array array = 0; array < NORM_ARRAYS; array++) {
        trial->bytes += trial->offset * reference_bytes(type_of(trial, array));
        trial->arrays[array] = trial->memory + trial->bytes;
        trial->bytes +=
            (has_row_for_each_token(trial, array) ? trial->tokens : 1) * row_bytes(trial, array);
        trial->bytes = roundup(trial->bytes, GUARD_BYTES) + GUARD_BYTES;
    }
    if (trial->placement != NORM_APART)
        trial->arrays[NEW_RESIDUAL] =
            trial->arrays[trial->placement == NORM_RESIDUAL_IN_SEND ? SEND : RESIDUAL];
    if (trial->placement == NORM_IN_PLACE && !trial->float8)
        trial->arrays[NORMED] = trial->arrays[SEND];
}

static void repeat_rows(const struct norm_trial *trial, char *copy, size_t period) {
    for (enum norm_array array = 0; array < NORM_ARRAYS; array++)
        for (size_t token = period; token < trial->tokens && has_row_for_each_token(trial, array);
             token++)
            memcpy(row_in(trial, copy, array, token), row_in(trial, copy, array, token - period),
                   row_bytes(trial, array));
}

size_t norm_trial_load(struct norm_trial *trial, struct rank *rank, char *memory) {
    trial->rank = rank;
    trial->memory = memory;
    lay_out(trial);
    trial->loaded = malloc(trial->bytes);
    trial->expected = malloc(trial->bytes);
    CHECK(trial->loaded && trial->expected);
    memset(trial->loaded, UNWRITTEN, trial->bytes);
    size_t period = trial->period ? trial->period : trial->tokens;
    for (enum norm_array array = SEND; array <= WEIGHT; array++)
        for (size_t token = 0; token < (array == WEIGHT ? MIN(period, 1) : period); token++)
            for (size_t i = 0; i < trial->hidden; i++)
                put(row_in(trial, trial->loaded, array, token), i, trial->type,
                    norm_trial_input(trial, array, rank->index, token, i));
    if (!trial->per_token)
        put(row_in(trial, trial->loaded, SCALES, 0), 0, COMM_FLOAT32, FIXED_SCALE);
    repeat_rows(trial, trial->loaded, period);
    memcpy(trial->expected, trial->loaded, trial->bytes);
    for (size_t token = 0; token < period; token++) expect_row(trial, token);
    repeat_rows(trial, trial->expected, period);
    norm_trial_reload(trial);
    return trial->bytes;
}

void norm_trial_reload(const struct norm_trial *trial) {
    device_write(trial->rank, trial->memory, trial->loaded, trial->bytes);
}

void norm_trial_free(struct norm_trial *trial) {
    free(trial->loaded);
    free(trial->expected);
}

comm_result_t norm_trial_call(const struct norm_trial *trial, size_t first, size_t count,
                              comm_t comm) {
    char *at[NORM_ARRAYS];
    for (enum norm_array array = 0; array < NORM_ARRAYS; array++)
        at[array] = row_in(trial, trial->memory, array, first);
    rank_note("norm of tokens %zu + %zu, hidden %zu, type %d, float8 %d%s, placement %d, offset %d",
              first, count, trial->hidden, trial->type, trial->float8,
              trial->per_token ? " per token" : "", trial->placement, trial->offset);
    comm_quantization_t quantization = {trial->float8, trial->per_token, (float *)at[SCALES]};
    return comm_all_reduce_norm(at[SEND], trial->lacks_residual ? NULL : at[RESIDUAL], at[WEIGHT],
                                at[NEW_RESIDUAL], at[NORMED], count, trial->hidden, trial->type,
                                NORM_EPSILON, trial->float8 ? &quantization : NULL, comm,
                                trial->rank->stream);
}

void norm_trial_check(const struct norm_trial *trial) {
    char *found = malloc(trial->bytes);
    CHECK(found != NULL);
    device_read(trial->rank, found, trial->memory, trial->bytes);
    bool is_right = memcmp(found, trial->expected, trial->bytes) == 0;
    for (size_t at = 0; !is_right; at++) {
        if (found[at] == trial->expected[at]) continue;
        enum norm_array array = SEND;
        for (enum norm_array other = SEND; other < NORM_ARRAYS; other++)
            if (trial->arrays[other] >= trial->arrays[array] &&
                trial->arrays[other] <= trial->memory + at)
                array = other;
        FAIL("byte %td of array %d is %02hhx, not %02hhx",
             trial->memory + at - trial->arrays[array], array, found[at], trial->expected[at]);
    }
    free(found);
}

void norm_trial_check_poisoned(const struct norm_trial *trial) {
    for (enum norm_array array = NEW_RESIDUAL; array < NORM_ARRAYS; array++)
        if (has_row_for_each_token(trial, array))
            memset(row_in(trial, trial->expected, array, 0), 0xFF,
                   trial->tokens * row_bytes(trial, array));
    norm_trial_check(trial);
}
