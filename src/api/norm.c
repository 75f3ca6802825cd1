/* comm_all_reduce_norm checks its arguments, and becomes an all-reduce with a norm. */
#include "api/arguments.h"
#include "api/entry.h"
#include "base/types.h"
#include "collectives/norm_plan.h"
#include "engine/task_buffers.h"

static comm_result_t set_shape(struct norm_call *norm, size_t hidden, comm_type_t type) {
    COMM_TRY(type_check(type));
    if (!type_has_norm(type))
        return error_set(COMM_ERROR_ARGUMENT, "the norm takes bfloat16, float16 or float32, not %s",
                         type_name(type));
    if (hidden < 1 || hidden > NORM_MAX_HIDDEN)
        return error_set(COMM_ERROR_ARGUMENT, "the hidden size, %zu, is not between 1 and %d",
                         hidden, NORM_MAX_HIDDEN);
    norm->type = norm->normed_type = type;
    norm->hidden = hidden;
    norm->row_bytes = norm->normed_row_bytes = hidden * type_bytes(type);
    if (norm->tokens > ((1ULL << COUNT_BITS) - 1) / norm->row_bytes)
        return error_set(COMM_ERROR_ARGUMENT,
                         "%llu tokens of %zu %s overflow the largest size, 2^%d bytes",
                         (unsigned long long)norm->tokens, hidden, type_name(type), COUNT_BITS);
    if (!(norm->epsilon >= 0) || isinf(norm->epsilon))
        return error_set(COMM_ERROR_ARGUMENT, "epsilon, %g, is negative or not finite",
                         norm->epsilon);
    return COMM_SUCCESS;
}

static comm_result_t set_quantization(struct norm_call *norm,
                                      const comm_quantization_t *quantization) {
    if (!quantization) return COMM_SUCCESS;
    if (quantization->type != COMM_FLOAT8_E4M3 && quantization->type != COMM_FLOAT8_E5M2)
        return error_set(COMM_ERROR_ARGUMENT,
                         "the quantization's type must be float8_e4m3 or float8_e5m2, not %s",
                         type_name(quantization->type));
    if (!quantization->scales && norm->tokens > 0) return error_null("place of the scales");
    norm->normed_type = quantization->type;
    norm->normed_row_bytes = norm->hidden;
    norm->per_token = quantization->per_token != 0;
    norm->scales = quantization->scales;
    return COMM_SUCCESS;
}

static comm_result_t check_buffers(const struct task *task) {
    static const char *const names[TASK_MOST_BUFFERS] = {"send buffer",   "new residual",
                                                         "normed output", "residual",
                                                         "weight",        "place of the scales"};
    const struct norm_call *norm = &task->norm;
    const comm_type_t types[TASK_MOST_BUFFERS] = {norm->type, norm->type, norm->normed_type,
                                                  norm->type, norm->type, COMM_FLOAT32};
    struct task_buffer buffers[TASK_MOST_BUFFERS];
    int count = task_list_buffers(task, buffers);
    for (int i = 0; i < count; i++) {
        const struct task_buffer *buffer = &buffers[i];
        if (!buffer->bytes) continue;
        COMM_TRY(
            arguments_check_buffer(task->engine, buffer->at, types[i], names[i], task->stream));
        for (int j = 0; j < i; j++) {
            const struct task_buffer *other = &buffers[j];
            bool is_in_place = buffer->holds_rows && other->holds_rows && buffer->at == other->at &&
                               buffer->writes != other->writes;
            if (task_buffers_conflict(buffer, other) && !is_in_place)
                return error_set(
                    COMM_ERROR_ARGUMENT,
                    "the %s (%llu bytes at %p) overlaps the %s (%llu bytes at %p). An output must "
                    "be apart from all else, or be the send buffer or the residual, in their type.",
                    names[j], (unsigned long long)other->bytes, (const void *)other->at, names[i],
                    (unsigned long long)buffer->bytes, (const void *)buffer->at);
        }
    }
    return COMM_SUCCESS;
}

/* Where the sums wait for a norm that is not fused. NULL asks for memory of the library's own. */
static char *place_of_sums(const struct norm_call *norm) {
    if (norm->form != NORM_SEPARATE || norm->new_residual != norm->residual)
        return norm->new_residual;
    return norm->scales ? NULL : norm->normed;
}

static comm_result_t submit(struct task *task, size_t hidden, comm_type_t type,
                            const comm_quantization_t *quantization) {
    struct norm_call *norm = &task->norm;
    struct work *work = &task->work;
    task->engine = task->comm->resources.engine;
    COMM_TRY(set_shape(norm, hidden, type));
    COMM_TRY(set_quantization(norm, quantization));
    COMM_TRY(check_buffers(task));
    work->type = type;
    work->total_bytes = norm->tokens * norm->row_bytes;
    work->signature = signature_pack(norm->tokens * hidden, KIND_ALL_REDUCE_NORM, type, COMM_SUM);
    COMM_TRY(norm_plan_prepare(task->comm->resources.link_plan, work, norm));
    work->root = (int32_t)hidden; /* The ranks compare this field, and no all-reduce uses it. */
    work->output = place_of_sums(norm);
    return group_submit_task(task);
}

comm_result_t comm_all_reduce_norm(const void *send, const void *residual, const void *weight,
                                   void *new_residual, void *normed, size_t tokens, size_t hidden,
                                   comm_type_t type, float epsilon,
                                   const comm_quantization_t *quantization, comm_t comm,
                                   comm_stream_t stream) {
    const char *range = RANGE_PREFIX "all-reduce-norm";
    COMM_TRY(entry_begin(&comm, range));
    ENTRY_LOG(comm, range, "of %zu tokens of %zu %s, from %p to %p on stream %p", tokens, hidden,
              type_name(type), send, normed, (void *)stream);
    struct task task = {
        .comm = comm,
        .stream = stream,
        .work = {.kind = KIND_ALL_REDUCE, .op = COMM_SUM, .divisor = 1, .input = send},
        .norm = {residual, weight, new_residual, normed, .tokens = tokens, .epsilon = epsilon}};
    return entry_end(comm, submit(&task, hidden, type, quantization));
}
