/* The API's calls for mixtures of experts. A comm_moe_t is the handle of its window. */
#include "api/moe_calls.h"
#include "api/windows.h"
#include "base/types.h"
#include "engine/moe/layout.h"
#include <string.h>
#include <sys/param.h>

/* The caller's struct starts with its size, and may be from an earlier or a later release. */
static comm_result_t read_sized(void *own, size_t own_bytes, const void *given, const char *name) {
    memset(own, 0, own_bytes);
    if (!given) return error_null(name);
    size_t bytes = *(const size_t *)given;
    if (bytes < sizeof bytes)
        return error_set(COMM_ERROR_ARGUMENT, "the size of the %s is %zu. Set it with sizeof.",
                         name, bytes);
    memcpy(own, given, MIN(bytes, own_bytes));
    return COMM_SUCCESS;
}

static comm_result_t check_moe(const struct window *window) {
    if (window->moe && moe_record_of(window->moe)->is_released)
        return error_set(COMM_ERROR_USAGE, "the comm_moe_t has no memory: the communicator is "
                                           "suspended, or another rank has destroyed it meanwhile");
    if (window->moe) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "%p is a window, but no comm_moe_t",
                     (void *)window->handle);
}

static char *own_part(comm_t comm, const struct window *window) {
    return windows_peer_pointer(&comm->resources.windows, window, comm->rank);
}

/* ---- Creating and describing ---- */

static comm_result_t find_sizes(comm_t comm, const comm_moe_config_t *given,
                                comm_moe_sizes_t *sizes) {
    comm_moe_config_t config;
    struct moe_layout layout;
    if (!sizes) return error_null("place for the sizes");
    COMM_TRY(read_sized(&config, sizeof config, given, "config"));
    COMM_TRY(
        moe_layout_plan(&layout, NULL, &config, comm->resources.engine->view.plan, comm->rank));
    *sizes = (comm_moe_sizes_t){layout.window.end, layout.handle.end, (int)layout.max_rows,
                                layout.local_experts};
    return COMM_SUCCESS;
}

comm_result_t comm_moe_get_sizes(comm_t comm, const comm_moe_config_t *config,
                                 comm_moe_sizes_t *sizes) {
    comm_result_t result = communicator_hold_initialised(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    return communicator_return(comm, find_sizes(comm, config, sizes));
}

/* A config that cannot be read stays zero, and so fails on all ranks together. */
comm_result_t comm_moe_create(comm_t comm, const comm_moe_config_t *config, comm_moe_t *moe) {
    struct window_request request = {.handle = (comm_window_t *)moe, .is_moe = true};
    read_sized(&request.moe, sizeof request.moe, config, "config");
    return window_submit_creation(comm, request);
}

comm_result_t comm_moe_destroy(comm_t comm, comm_moe_t moe) {
    return comm_window_destroy(comm, (comm_window_t)moe);
}

static comm_result_t find_buffers(comm_t comm, const struct window *window, void **dispatched,
                                  void **combined) {
    COMM_TRY(check_moe(window));
    if (!dispatched || !combined) return error_null("place for a pointer");
    if (window->moe->by_expert)
        return error_set(COMM_ERROR_USAGE, "only COMM_MOE_BY_RANK has buffers for the caller");
    *dispatched = own_part(comm, window) + window->moe->window.rows;
    *combined = own_part(comm, window) + window->moe->window.parts;
    return COMM_SUCCESS;
}

comm_result_t comm_moe_get_buffers(comm_t comm, comm_moe_t moe, void **dispatch_rows,
                                   void **combine_rows) {
    comm_result_t result = communicator_hold_initialised(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    struct window *window;
    result = windows_hold(&comm->resources.windows, (comm_window_t)moe, &window);
    if (result != COMM_SUCCESS) return communicator_return(comm, result);
    result = find_buffers(comm, window, dispatch_rows, combine_rows);
    if (result == COMM_SUCCESS) windows_expose(&comm->resources.windows, window);
    windows_drop(window);
    return communicator_return(comm, result);
}

/* ---- Dispatch and combine ---- */

static comm_result_t start_call(comm_t comm, const struct moe_layout *layout, size_t count,
                                comm_moe_phase_t phase, struct moe_call *call) {
    if (count > (size_t)layout->max_tokens)
        return error_set(COMM_ERROR_ARGUMENT, "rank %d passed %zu tokens, but max_tokens is %d",
                         comm->rank, count, layout->max_tokens);
    if ((unsigned)phase > COMM_MOE_RECEIVE)
        return error_set(COMM_ERROR_ARGUMENT, "the phase, %d, is no comm_moe_phase_t", phase);
    call->count = (int32_t)count;
    call->sends = phase != COMM_MOE_RECEIVE;
    call->receives = phase != COMM_MOE_SEND;
    return COMM_SUCCESS;
}

/* If a receive never comes, its signals stay raised, and no later comm_moe_t may get them. */
static void note_phase(struct window *window, const struct moe_call *call) {
    window->signals =
        call->receives ? 1ULL << (window->moe->first_signal - SIGNAL_FIRST_MOE) / 2 : 0;
}

static comm_result_t check_float8(const struct moe_layout *layout,
                                  const comm_moe_dispatch_t *given) {
    if (!given->float8 && given->scales)
        return error_set(COMM_ERROR_ARGUMENT, "tokens with scales need a type in `float8`");
    if (!given->float8) return COMM_SUCCESS;
    if (given->float8 != COMM_FLOAT8_E4M3 && given->float8 != COMM_FLOAT8_E5M2)
        return error_set(COMM_ERROR_ARGUMENT, "`float8` is %s, which is no 8-bit float",
                         type_name(given->float8));
    if (layout->hidden % MOE_SCALE_GROUP || layout->type == COMM_FLOAT32)
        return error_set(
            COMM_ERROR_ARGUMENT,
            "8-bit floats need rows of a multiple of %d bfloat16 or float16, not of %d %s",
            MOE_SCALE_GROUP, layout->hidden, type_name(layout->type));
    return COMM_SUCCESS;
}

static comm_result_t check_dispatch(comm_t comm, const struct window *window,
                                    const struct moe_operation *prepared, comm_stream_t stream) {
    const struct moe_layout *layout = window->moe;
    const struct moe_call *call = &prepared->moe;
    uint64_t tokens = call->sends ? call->count : 0, rows = layout->max_rows;
    uint64_t choice_bytes = call->routes ? tokens * layout->top_k * 4 : 0;
    uint64_t scale_bytes = moe_scale_count(layout, call) * sizeof(float);
    uint64_t row_choice_bytes = rows * moe_row_width(layout) * 4;
    uint64_t counts = layout->by_expert ? layout->local_experts : comm->nranks;
    uint64_t token_bytes = call->token_scales ? (uint32_t)layout->hidden : layout->row_bytes;
    const struct moe_buffer buffers[] = {
        {"comm_moe_t's own memory", own_part(comm, window), layout->window.end, COMM_UINT8,
         WRITTEN},
        {"array of tokens", call->tokens, tokens * token_bytes, COMM_UINT8, READ | IN_VECTORS},
        {"array of scales", call->token_scales, tokens * scale_bytes, COMM_FLOAT32,
         READ | OPTIONAL},
        {"array of experts", call->token_experts, choice_bytes, COMM_INT32, READ},
        {"array of weights", call->token_weights, choice_bytes, COMM_FLOAT32, READ | OPTIONAL},
        {"handle", call->handle, layout->handle.end, COMM_UINT8, WRITTEN | IN_VECTORS},
        {"array of rows", call->rows,
         call->rows_are_in_window ? 0 : rows * moe_sent_row_bytes(layout, call), COMM_UINT8,
         WRITTEN | IN_VECTORS},
        {"array of the rows' scales", call->row_scales, rows * scale_bytes, COMM_FLOAT32, WRITTEN},
        {"array of the rows' experts", call->row_experts, row_choice_bytes, COMM_INT32,
         WRITTEN | OPTIONAL},
        {"array of the rows' weights", call->row_weights, row_choice_bytes, COMM_FLOAT32,
         WRITTEN | OPTIONAL},
        {"array of counts", call->row_counts, counts * 4, COMM_INT32, WRITTEN | OPTIONAL},
    };
    return moe_check_buffers(comm, stream, buffers, sizeof buffers / sizeof *buffers);
}

static comm_result_t prepare_dispatch(comm_t comm, struct window *window, const void *arguments,
                                      comm_stream_t stream, struct moe_operation *prepared) {
    comm_moe_dispatch_t given;
    COMM_TRY(check_moe(window));
    COMM_TRY(read_sized(&given, sizeof given, arguments, "dispatch"));
    const struct moe_layout *layout = window->moe;
    COMM_TRY(check_float8(layout, &given));
    if (given.reuses_handle && (given.experts || given.weights || given.row_experts ||
                                given.row_weights || given.row_counts))
        return error_set(COMM_ERROR_ARGUMENT,
                         "a dispatch that reuses a handle has no experts, weights or counts");
    prepared->kind = MOE_DISPATCH;
    prepared->moe = (struct moe_call){.tokens = (char *)given.tokens,
                                      .rows = given.rows,
                                      .handle = given.handle,
                                      .token_experts = given.experts,
                                      .token_scales = given.scales,
                                      .token_weights = (float *)given.weights,
                                      .row_weights = given.row_weights,
                                      .row_scales = given.row_scales,
                                      .row_experts = given.row_experts,
                                      .row_counts = given.row_counts,
                                      .float8 = given.float8,
                                      .routes = !given.reuses_handle,
                                      .rows_are_in_window = !layout->by_expert &&
                                                            given.rows == own_part(comm, window) +
                                                                              layout->window.rows};
    COMM_TRY(start_call(comm, layout, given.count, given.phase, &prepared->moe));
    COMM_TRY(check_dispatch(comm, window, prepared, stream));
    note_phase(window, &prepared->moe);
    return COMM_SUCCESS;
}

static comm_result_t check_combine(comm_t comm, const struct window *window,
                                   const struct moe_call *call, comm_stream_t stream) {
    const struct moe_layout *layout = window->moe;
    uint64_t tokens = call->count, rows = layout->max_rows, gradients = call->has_gradients ? 4 : 0;
    /* The rows of a dispatch stay as they are until the next one, so they may be combined. */
    bool is_in_window =
        call->rows_are_in_window ||
        (!layout->by_expert && call->rows == own_part(comm, window) + layout->window.rows);
    const struct moe_buffer buffers[] = {
        {"comm_moe_t's own memory", own_part(comm, window), layout->window.end, COMM_UINT8,
         WRITTEN},
        {"array of rows", call->rows, is_in_window || !call->sends ? 0 : rows * layout->row_bytes,
         COMM_UINT8, READ | IN_VECTORS},
        {"array of the rows' weights", call->factors, rows * 4, COMM_FLOAT32, READ | OPTIONAL},
        {"array of the rows' gradients", call->row_weights,
         rows * moe_row_width(layout) * gradients, COMM_FLOAT32, READ},
        {"handle", call->handle, layout->handle.end, COMM_UINT8, READ | IN_VECTORS},
        {"array of tokens", call->tokens, tokens * layout->row_bytes, COMM_UINT8,
         WRITTEN | IN_VECTORS},
        {"array of gradients", call->token_weights, tokens * layout->top_k * gradients,
         COMM_FLOAT32, WRITTEN},
    };
    return moe_check_buffers(comm, stream, buffers, sizeof buffers / sizeof *buffers);
}

static comm_result_t prepare_combine(comm_t comm, struct window *window, const void *arguments,
                                     comm_stream_t stream, struct moe_operation *prepared) {
    comm_moe_combine_t given;
    COMM_TRY(check_moe(window));
    COMM_TRY(read_sized(&given, sizeof given, arguments, "combine"));
    const struct moe_layout *layout = window->moe;
    if (given.row_weights && !layout->by_expert)
        return error_set(COMM_ERROR_ARGUMENT,
                         "by rank, a row stands for several experts, and the caller applies their "
                         "weights before the combine");
    prepared->kind = MOE_COMBINE;
    prepared->moe = (struct moe_call){.tokens = given.tokens,
                                      .rows = (char *)given.rows,
                                      .handle = (char *)given.handle,
                                      .token_weights = given.gradients,
                                      .row_weights = (float *)given.row_gradients,
                                      .factors = given.row_weights,
                                      .has_gradients = given.row_gradients || given.gradients,
                                      .rows_are_in_window = !layout->by_expert &&
                                                            given.rows == own_part(comm, window) +
                                                                              layout->window.parts};
    COMM_TRY(start_call(comm, layout, given.count, given.phase, &prepared->moe));
    COMM_TRY(check_combine(comm, window, &prepared->moe, stream));
    note_phase(window, &prepared->moe);
    return COMM_SUCCESS;
}

comm_result_t comm_moe_dispatch(const comm_moe_dispatch_t *dispatch, comm_moe_t moe, comm_t comm,
                                comm_stream_t stream) {
    return moe_issue("libcomm dispatch", prepare_dispatch, dispatch, (comm_window_t)moe, comm,
                     stream);
}

comm_result_t comm_moe_combine(const comm_moe_combine_t *combine, comm_moe_t moe, comm_t comm,
                               comm_stream_t stream) {
    return moe_issue("libcomm combine", prepare_combine, combine, (comm_window_t)moe, comm, stream);
}
