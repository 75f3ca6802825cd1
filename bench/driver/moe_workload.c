#include "moe_workload.h"
#include "base/types.h"
#include "engine/host/reduce.h"
#include "fatal.h"
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Every 128 values hold the largest, so quantising multiplies all by 448 / 7, without rounding. */
enum { STARTS = 65521, LARGEST = 7, QUANTISED_FACTOR = 64, SCALE_GROUP = 128, MAX_TOP_K = 32 };

static uint64_t mix(uint64_t seed) {
    seed = (seed + 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
    seed = (seed ^ seed >> 29) * 0x94d049bb133111eb;
    return seed ^ seed >> 32;
}

/* ---- Tokens ---- */

struct token {
    size_t start; /* in the values */
    int experts[MAX_TOP_K];
};

static struct token token_at(const struct moe_shape *shape, int nranks, uint64_t input_set,
                             int source, int index) {
    const comm_moe_config_t *config = &shape->config;
    uint64_t random = mix(mix(mix(input_set) + source) + index);
    struct token token = {.start = random % STARTS};
    for (int k = 0; k < config->top_k;) {
        random = mix(random);
        bool is_hot = (int)(random >> 40) % 100 < shape->hot_percent;
        token.experts[k] =
            (int)(random % (is_hot ? howmany(config->experts, nranks) : config->experts));
        int earlier = 0;
        while (token.experts[earlier] != token.experts[k]) earlier++;
        k += earlier == k;
    }
    return token;
}

/* Counts the ranks that have one of the token's experts. */
static int count_ranks(const struct token *token, int top_k, int local_experts) {
    int count = 0;
    for (int k = 0; k < top_k; k++) {
        int earlier = 0;
        while (token->experts[earlier] / local_experts != token->experts[k] / local_experts)
            earlier++;
        count += earlier == k;
    }
    return count;
}

size_t moe_shape_tokens_per_pair(const struct moe_shape *shape, int nranks) {
    size_t copies = 0;
    for (int index = 0; index < shape->config.max_tokens; index++) {
        struct token token = token_at(shape, nranks, 0, 0, index);
        copies += count_ranks(&token, shape->config.top_k, howmany(shape->config.experts, nranks));
    }
    return howmany(copies, nranks);
}

static bool is_by_expert(const struct moe_workload *workload) {
    return workload->shape.config.layout == COMM_MOE_BY_EXPERT;
}

static size_t row_bytes(const struct moe_workload *workload) {
    return workload->shape.config.hidden * type_bytes(workload->shape.config.type);
}

static void encode(void *out, size_t start, size_t count, int factor, comm_type_t type) {
    float *values = allocate_or_die(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        int value = (start + i) % SCALE_GROUP ? (int)(mix(start + i) % LARGEST) + 1 : LARGEST;
        values[i] = (float)(value * factor);
    }
    if (type == COMM_FLOAT32)
        memcpy(out, values, count * sizeof *values);
    else
        host_reduce_carried(out, &(const void *){values}, 1, count, type, COMM_SUM, 1, true, false);
    free(values);
}

/* The values come once for each number of terms that a sum may have, from one on. */
static size_t value_count(const struct moe_workload *workload) {
    return STARTS + (size_t)workload->shape.config.hidden;
}

static const char *row_of(const struct moe_workload *workload, size_t start, int terms) {
    return workload->values +
           ((terms - 1) * value_count(workload) + start) * type_bytes(workload->shape.config.type);
}

/* ---- The rows that a rank must get ---- */

struct rows {
    int64_t *starts; /* -1 for a row that holds no token */
    int *counts, count_length;
};

/* It takes two passes, since an expert's rows start where those of the one before end. */
static struct rows list_rows(const struct moe_workload *workload, uint64_t input_set) {
    const comm_moe_config_t *config = &workload->shape.config;
    int local_experts = workload->sizes.local_experts;
    struct rows rows = {.count_length = is_by_expert(workload) ? local_experts : workload->nranks};
    rows.starts = allocate_or_die(workload->sizes.rows, sizeof *rows.starts);
    rows.counts = allocate_or_die(rows.count_length, sizeof *rows.counts);
    memset(rows.starts, -1, workload->sizes.rows * sizeof *rows.starts);
    int *next = allocate_or_die(rows.count_length, sizeof *next);
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 1; i < rows.count_length; i++)
            next[i] =
                next[i - 1] + (is_by_expert(workload) ? rows.counts[i - 1] : config->max_tokens);
        for (int i = 0; i < workload->nranks * config->max_tokens; i++) {
            int source = i / config->max_tokens;
            struct token token = token_at(&workload->shape, workload->nranks, input_set, source,
                                          i % config->max_tokens);
            for (int k = 0; k < config->top_k; k++) {
                if (token.experts[k] / local_experts != workload->rank) continue;
                int list = is_by_expert(workload) ? token.experts[k] % local_experts : source;
                if (pass == 0) rows.counts[list]++;
                if (pass == 1) rows.starts[next[list]++] = (int64_t)token.start;
                if (!is_by_expert(workload)) break;
            }
        }
    }
    free(next);
    return rows;
}

/* ---- Buffers ---- */

static void copy(const struct moe_workload *workload, const void *to, const void *from,
                 size_t bytes) {
    if (device_is_gpu(workload->device))
        DRIVER(copy_async, (void *)to, from, bytes, workload->device->stream);
    else
        memcpy((void *)to, from, bytes);
    device_wait(workload->device);
}

static size_t scale_bytes(const struct moe_workload *workload) {
    return workload->shape.quantises ? workload->shape.config.hidden / SCALE_GROUP * sizeof(float)
                                     : 0;
}

void moe_workload_open(struct moe_workload *workload) {
    const comm_moe_config_t *config = &workload->shape.config;
    const struct device *device = workload->device;
    device_require(comm_moe_get_sizes(workload->comm, config, &workload->sizes));
    size_t tokens = config->max_tokens, rows = workload->sizes.rows, bytes = row_bytes(workload);
    size_t width = is_by_expert(workload) ? 1 : config->top_k, values = value_count(workload);
    size_t counts = MAX(workload->sizes.local_experts, workload->nranks);
    comm_moe_dispatch_t *dispatch = &workload->dispatch;
    *dispatch = (comm_moe_dispatch_t){
        sizeof *dispatch,
        tokens,
        .tokens = device_allocate(device, tokens * bytes),
        .experts = device_allocate(device, tokens * config->top_k * sizeof(int)),
        .weights = device_allocate(device, tokens * config->top_k * sizeof(float)),
        .row_experts = device_allocate(device, rows * width * sizeof(int)),
        .row_weights = device_allocate(device, rows * width * sizeof(float)),
        .row_counts = device_allocate(device, counts * sizeof(int)),
        .handle = device_allocate(device, workload->sizes.handle_bytes),
        .float8 = workload->shape.quantises ? COMM_FLOAT8_E4M3 : 0,
        .row_scales = device_allocate(device, rows * scale_bytes(workload) + 1)};
    workload->combine = (comm_moe_combine_t){
        sizeof workload->combine, tokens,
        .row_weights = is_by_expert(workload) ? dispatch->row_weights : NULL,
        .tokens = device_allocate(device, tokens * bytes), .handle = dispatch->handle};
    if (workload->shape.uses_window) {
        device_require(comm_moe_get_buffers(workload->comm, workload->moe, &dispatch->rows,
                                            (void **)&workload->combine.rows));
    } else {
        dispatch->rows = device_allocate(device, rows * bytes);
        workload->combine.rows = device_allocate(device, rows * bytes);
    }
    workload->values = allocate_or_die(config->top_k * values, type_bytes(config->type));
    workload->narrow_values = allocate_or_die(values, 1);
    for (int terms = 1; terms <= config->top_k; terms++)
        encode((char *)row_of(workload, 0, terms), 0, values, terms, config->type);
    encode(workload->narrow_values, 0, values, QUANTISED_FACTOR, COMM_FLOAT8_E4M3);
}

void moe_workload_close(struct moe_workload *workload) {
    const comm_moe_dispatch_t *dispatch = &workload->dispatch;
    const void *buffers[] = {dispatch->tokens,      dispatch->experts,     dispatch->weights,
                             dispatch->row_experts, dispatch->row_weights, dispatch->row_counts,
                             dispatch->handle,      dispatch->row_scales,  workload->combine.tokens,
                             dispatch->rows,        workload->combine.rows};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers - (workload->shape.uses_window ? 2 : 0);
         i++)
        device_free(workload->device, (void *)buffers[i]);
    free(workload->values);
    free(workload->narrow_values);
}

/* Gives the length of the run of rows with tokens that starts at `first`, or zero. */
static size_t run_at(const struct moe_workload *workload, const struct rows *rows, size_t first) {
    size_t length = 0;
    while (length < (size_t)workload->shape.config.max_tokens &&
           first + length < (size_t)workload->sizes.rows && rows->starts[first + length] >= 0)
        length++;
    return length;
}

void moe_workload_prepare(const struct moe_workload *workload, uint64_t input_set) {
    const comm_moe_config_t *config = &workload->shape.config;
    size_t tokens = config->max_tokens, choices = tokens * config->top_k,
           bytes = row_bytes(workload);
    char *staged = allocate_or_die(tokens, bytes);
    int *experts = allocate_or_die(choices, sizeof *experts);
    float *weights = allocate_or_die(choices, sizeof *weights);
    for (size_t i = 0; i < tokens; i++) {
        struct token token =
            token_at(&workload->shape, workload->nranks, input_set, workload->rank, (int)i);
        memcpy(staged + i * bytes, row_of(workload, token.start, 1), bytes);
        memcpy(experts + i * config->top_k, token.experts, config->top_k * sizeof *experts);
    }
    for (size_t i = 0; i < choices; i++) weights[i] = 1;
    device_poison(workload->device, workload->combine.tokens, tokens * bytes);
    copy(workload, workload->dispatch.tokens, staged, tokens * bytes);
    copy(workload, workload->dispatch.experts, experts, choices * sizeof *experts);
    copy(workload, workload->dispatch.weights, weights, choices * sizeof *weights);
    struct rows rows = list_rows(workload, input_set);
    for (size_t first = 0, length; first < (size_t)workload->sizes.rows; first += MAX(length, 1)) {
        length = run_at(workload, &rows, first);
        for (size_t i = 0; i < length; i++)
            memcpy(staged + i * bytes, row_of(workload, rows.starts[first + i], 1), bytes);
        if (length)
            copy(workload, (const char *)workload->combine.rows + first * bytes, staged,
                 length * bytes);
    }
    void *const used[] = {staged, experts, weights, rows.starts, rows.counts};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++) free(used[i]);
}

/* ---- Checks, which count whole rows ---- */

static uint64_t count_wrong_run(const struct moe_workload *workload, const struct rows *rows,
                                size_t first, size_t length, char *staged) {
    bool quantises = workload->shape.quantises;
    size_t bytes = quantises ? (size_t)workload->shape.config.hidden : row_bytes(workload);
    size_t scales = scale_bytes(workload) / sizeof(float);
    uint64_t wrong = 0;
    copy(workload, staged, (const char *)workload->dispatch.rows + first * bytes, length * bytes);
    for (size_t i = 0; i < length; i++) {
        int64_t start = rows->starts[first + i];
        wrong += memcmp(staged + i * bytes,
                        quantises ? workload->narrow_values + start : row_of(workload, start, 1),
                        bytes) != 0;
    }
    if (!quantises) return wrong;
    copy(workload, staged, workload->dispatch.row_scales + first * scales,
         length * scale_bytes(workload));
    for (size_t i = 0; i < length * scales; i++)
        wrong += ((float *)staged)[i] != 1.0F / QUANTISED_FACTOR;
    return wrong;
}

uint64_t moe_workload_count_wrong(const struct moe_workload *workload, uint64_t input_set) {
    const comm_moe_config_t *config = &workload->shape.config;
    size_t bytes = row_bytes(workload);
    uint64_t wrong = 0;
    struct rows rows = list_rows(workload, input_set);
    char *staged = allocate_or_die(config->max_tokens * bytes + rows.count_length * sizeof(int), 1);
    copy(workload, staged, workload->dispatch.row_counts, rows.count_length * sizeof(int));
    wrong += memcmp(staged, rows.counts, rows.count_length * sizeof(int)) != 0;
    for (size_t first = 0, length; first < (size_t)workload->sizes.rows; first += MAX(length, 1)) {
        length = run_at(workload, &rows, first);
        if (length) wrong += count_wrong_run(workload, &rows, first, length, staged);
    }
    copy(workload, staged, workload->combine.tokens, config->max_tokens * bytes);
    for (int i = 0; i < config->max_tokens; i++) {
        struct token token =
            token_at(&workload->shape, workload->nranks, input_set, workload->rank, i);
        int terms = is_by_expert(workload)
                        ? config->top_k
                        : count_ranks(&token, config->top_k, workload->sizes.local_experts);
        wrong += memcmp(staged + i * bytes, row_of(workload, token.start, terms), bytes) != 0;
    }
    free(staged);
    free(rows.starts);
    free(rows.counts);
    return wrong;
}
