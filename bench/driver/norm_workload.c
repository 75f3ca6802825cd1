/* The summands and the residual are small integers, so the new residual is exact. The normed rows
 * must be within their rounding of a result in float64. */
#include "norm_workload.h"
#include "base/types.h"
#include "fatal.h"
#include "test_data.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { ALIGNMENT = 256, SUMMING_RANKS = 8, LARGEST_TERM = 13 };

static const float EPSILON = 1e-5F, FIXED_SCALE = 1 / 32.0F, LARGEST_FLOAT8 = 448;

static size_t rows_bytes(size_t tokens, size_t hidden, comm_type_t type) {
    return roundup(tokens * hidden * type_bytes(type), ALIGNMENT);
}

size_t norm_workload_bytes(size_t tokens, size_t hidden, comm_type_t type) {
    return 2 * rows_bytes(tokens, hidden, type) + MAX(tokens, hidden) * sizeof(float);
}

void norm_workload_place(struct norm_workload *workload, const struct contender *contender,
                         int local) {
    struct worker *worker = contender->worker;
    comm_type_t type = workload->sum.type;
    size_t bytes = rows_bytes(workload->tokens, workload->hidden, type),
           offset = contender->variant->offset * type_bytes(type);
    char *inputs = (char *)contender->buffers[local].send + offset,
         *outputs = contender->buffers[local].recv;
    workload->sum = (struct call){ALL_REDUCE,
                                  type,
                                  COMM_SUM,
                                  .rank = worker->first_rank + local,
                                  .nranks = worker->nranks,
                                  .count = workload->tokens * workload->hidden,
                                  .send = inputs,
                                  .recv = outputs + offset};
    workload->device = &worker->devices[local];
    workload->residual = inputs + bytes;
    workload->weight = inputs + 2 * bytes;
    workload->normed = outputs + offset + bytes;
    workload->scales = (float *)(outputs + roundup(offset, sizeof(float)) + 2 * bytes);
}

comm_result_t norm_workload_call(const struct norm_workload *workload, comm_t comm) {
    comm_quantization_t quantization = {COMM_FLOAT8_E4M3, workload->scale == NORM_SCALE_PER_TOKEN,
                                        workload->scales};
    return comm_all_reduce_norm(
        workload->sum.send, workload->residual, workload->weight, workload->sum.recv,
        workload->normed, workload->tokens, workload->hidden, workload->sum.type, EPSILON,
        workload->scale ? &quantization : NULL, comm, workload->device->stream);
}

/* One draw holds all terms of an element: a byte for each of eight ranks, which take turns. */
static uint64_t draw(uint64_t input_set, int stream, size_t index) {
    return test_data_random(3 * input_set + stream, index);
}

static int small_integer(uint64_t bits) {
    return (int)(uint8_t)bits % (2 * LARGEST_TERM + 1) - LARGEST_TERM;
}

static int residual_at(uint64_t input_set, size_t index) {
    return small_integer(draw(input_set, 1, index));
}

static int weight_at(uint64_t input_set, size_t index) {
    return small_integer(draw(input_set, 2, index));
}

static int summand_at(const struct call *sum, uint64_t input_set, size_t index) {
    size_t term = (sum->rank + index) % sum->nranks;
    return term < SUMMING_RANKS ? small_integer(draw(input_set, 0, index) >> 8 * term) : 0;
}

static int sum_at(const struct call *sum, uint64_t input_set, size_t index) {
    int total = 0;
    uint64_t bits = draw(input_set, 0, index);
    for (int term = 0; term < MIN(sum->nranks, SUMMING_RANKS); term++)
        total += small_integer(bits >> 8 * term);
    return total;
}

void norm_workload_prepare(const struct norm_workload *workload, uint64_t input_set) {
    const struct call *sum = &workload->sum;
    uint32_t bytes = type_bytes(sum->type);
    size_t array_bytes = workload->residual - sum->send,
           all_bytes = 2 * array_bytes + workload->hidden * bytes;
    uint64_t codes[2 * LARGEST_TERM + 1], *code = codes + LARGEST_TERM;
    for (int value = -LARGEST_TERM; value <= LARGEST_TERM; value++)
        code[value] = test_data_encode(sum->type, value, 1);
    char *inputs = allocate_or_die(all_bytes, 1);
    for (size_t i = 0; i < sum->count; i++) {
        element_store(inputs, i, bytes, code[summand_at(sum, input_set, i)]);
        element_store(inputs + array_bytes, i, bytes, code[residual_at(input_set, i)]);
    }
    for (size_t i = 0; i < workload->hidden; i++)
        element_store(inputs + 2 * array_bytes, i, bytes, code[weight_at(input_set, i)]);
    device_copy(workload->device, sum->send, inputs, all_bytes);
    free(inputs);
    device_poison(workload->device, sum->recv,
                  (char *)(workload->scales + workload->tokens) - sum->recv);
    if (workload->scale == NORM_SCALE_FIXED)
        device_copy(workload->device, workload->scales, &FIXED_SCALE, sizeof FIXED_SCALE);
}

/* The slack is for the arithmetic in float32. A NaN is never close. */
static bool is_close(double found, double right, comm_type_t type) {
    return fabs(found - right) <= test_data_spacing(type, right) / 2 + 2e-6 * fabs(right);
}

static double element_at(const void *array, size_t index, comm_type_t type) {
    return test_data_decode(type, element_load(array, index, type_bytes(type)));
}

/* `row` is the token's right new residual. */
static uint64_t count_wrong_normed(const struct norm_workload *workload, uint64_t input_set,
                                   size_t token, const int *row, const char *outputs) {
    double squares = 0, largest = 0;
    for (size_t i = 0; i < workload->hidden; i++) {
        squares += row[i] * row[i];
        largest = fmax(largest, abs(row[i] * weight_at(input_set, i)));
    }
    double factor = 1 / sqrt(squares / (double)workload->hidden + EPSILON);
    float scale = workload->scale ? FIXED_SCALE : 1;
    uint64_t wrong = 0;
    if (workload->scale == NORM_SCALE_PER_TOKEN) {
        memcpy(&scale, outputs + ((char *)&workload->scales[token] - workload->sum.recv),
               sizeof scale);
        wrong += largest > 0 && !is_close(scale, largest * factor / LARGEST_FLOAT8, COMM_FLOAT32);
    }
    comm_type_t type = workload->scale ? COMM_FLOAT8_E4M3 : workload->sum.type;
    const char *normed = outputs + (workload->normed - workload->sum.recv);
    for (size_t i = 0; i < workload->hidden; i++) {
        double right = row[i] * weight_at(input_set, i) * factor / scale;
        if (workload->scale) right = fmin(fmax(right, -LARGEST_FLOAT8), LARGEST_FLOAT8);
        wrong += !is_close(element_at(normed, token * workload->hidden + i, type), right, type);
    }
    return wrong;
}

uint64_t norm_workload_count_wrong(const struct norm_workload *workload, uint64_t input_set,
                                   bool has_norm) {
    const struct call *sum = &workload->sum;
    size_t bytes = (char *)(workload->scales + workload->tokens) - sum->recv;
    char *outputs = allocate_or_die(bytes, 1);
    int *row = allocate_or_die(workload->hidden, sizeof *row);
    device_copy(workload->device, outputs, sum->recv, bytes);
    uint64_t wrong = 0;
    for (size_t token = 0; token < workload->tokens; token++) {
        for (size_t i = 0, index = token * workload->hidden; i < workload->hidden; i++, index++) {
            row[i] = sum_at(sum, input_set, index) + (has_norm ? residual_at(input_set, index) : 0);
            wrong += element_at(outputs, index, sum->type) != row[i];
        }
        if (has_norm) wrong += count_wrong_normed(workload, input_set, token, row, outputs);
    }
    free(row);
    free(outputs);
    return wrong;
}
