#include "engine/gpu/dynamic.h"
#include "engine/dynamic/launch.h"
#include "engine/gpu/dynamic_arguments.h"
#include "engine/gpu/launch.h"
#include <sys/param.h>

/* A single block needs no atomic operations to share its work, so small calls keep to one. */
enum { BYTES_PER_BLOCK = 128 << 10 };

static uint64_t copied_bytes(const struct dynamic_launch *launch, uint64_t tokens) {
    return tokens * MIN(launch->layout.top_k, launch->window.nranks) * launch->layout.row_bytes;
}

/* The host knows only its own number of tokens. Where a rank works on those of others, it expects
 * as many as the capacity allows. */
static uint64_t expected_bytes(const struct dynamic_launch *launch) {
    if (launch->call.kind == DYNAMIC_ALL_TO_ALL_V) {
        const struct all_to_all_v_call *call = &launch->call.all_to_all_v;
        return MAX(MAX(call->send_elements, call->recv_elements) * call->element_bytes,
                   (uint64_t)launch->window.nranks * BYTES_PER_BLOCK);
    }
    const struct moe_layout *layout = &launch->layout;
    const struct moe_call *call = &launch->call.moe;
    uint64_t tokens =
        call->rows_are_in_window && layout->domains == 1 ? call->count : layout->max_tokens;
    return copied_bytes(launch, tokens) +
           (call->routes ? (uint64_t)layout->max_rows * moe_row_width(layout) * 8 : 0);
}

static int blocks_for(uint64_t bytes, int limit) {
    return (int)MAX(MIN(howmany(bytes, BYTES_PER_BLOCK), (uint64_t)limit), 1);
}

/* Blocks that may wait for a late rank are kept to what a shared GPU allows. */
static comm_result_t launch_kernel(struct gpu_engine *engine, const struct kernel_file *kernel,
                                   int blocks, bool waits, struct gpu_dynamic *arguments) {
    if (waits) blocks = MIN(blocks, (int)arguments->waiting_blocks);
    return gpu_launch(engine, QUEUE_TRANSFERS, kernel->functions[false][COMM_UINT8], blocks,
                      waits ? sharing_block_threads(&engine->sharing, blocks) : BLOCK_THREADS,
                      arguments);
}

/* ---- Within one domain, a call takes the kernels of one_domain.cuh as far as they go ---- */

static struct gpu_dynamic *in_phases(struct gpu_dynamic *arguments, bool sends, bool receives) {
    arguments->launch.call.moe.sends = sends;
    arguments->launch.call.moe.receives = receives;
    return arguments;
}

static int blocks_for_tokens(const struct dynamic_launch *launch, int limit) {
    int count = launch->call.moe.count;
    return blocks_for(copied_bytes(launch, count), MIN(limit, count));
}

static comm_result_t launch_dispatch(struct gpu_engine *engine, struct gpu_dynamic *arguments,
                                     int limit) {
    const struct dynamic_launch *launch = &arguments->launch;
    const struct moe_call call = launch->call.moe;
    bool needs_stages =
        call.receives && (!call.sends || !call.rows_are_in_window || call.float8 ||
                          launch->layout.max_rows * launch->layout.top_k > CHOICES_PER_ITEM);
    arguments->awaits_flags = call.receives;
    if (call.sends)
        COMM_TRY(launch_kernel(engine, engine->dispatch, blocks_for_tokens(launch, limit), false,
                               in_phases(arguments, true, call.receives && !needs_stages)));
    if (!needs_stages) return COMM_SUCCESS;
    return launch_kernel(engine, engine->dynamic, blocks_for(expected_bytes(launch), limit),
                         !call.sends, in_phases(arguments, false, true));
}

/* If there are more blocks than may wait, a gate of one block does the waiting. */
static comm_result_t launch_combine(struct gpu_engine *engine, struct gpu_dynamic *arguments,
                                    int limit) {
    const struct dynamic_launch *launch = &arguments->launch;
    const struct moe_call call = launch->call.moe;
    int blocks = call.receives ? blocks_for_tokens(launch, limit) : 1;
    bool needs_stages = call.sends && (!call.rows_are_in_window || call.has_gradients);
    bool sends = call.sends && !needs_stages, has_gate = blocks > (int)arguments->waiting_blocks;
    if (needs_stages)
        COMM_TRY(launch_kernel(engine, engine->dynamic, blocks_for(expected_bytes(launch), limit),
                               false, in_phases(arguments, true, false)));
    if (!sends && !call.receives) return COMM_SUCCESS;
    arguments->awaits_flags = call.receives;
    if (!has_gate)
        return launch_kernel(engine, engine->combine, blocks, true,
                             in_phases(arguments, sends, call.receives));
    COMM_TRY(launch_kernel(engine, engine->combine, 1, true, in_phases(arguments, sends, false)));
    arguments->awaits_flags = false;
    return launch_kernel(engine, engine->combine, blocks, false, in_phases(arguments, false, true));
}

/* ---- Any call ---- */

static comm_result_t launch_kernels(struct gpu_engine *engine, struct gpu_dynamic *arguments) {
    const struct dynamic_launch *launch = &arguments->launch;
    int limit = engine->base.view.plan->blocks;
    if (launch->layout.max_blocks) limit = MIN(limit, launch->layout.max_blocks);
    if (launch->layout.domains != 1 || launch->window.nranks > WARP_THREADS)
        return launch_kernel(engine, engine->dynamic, blocks_for(expected_bytes(launch), limit),
                             true, arguments);
    return launch->call.kind == DYNAMIC_DISPATCH ? launch_dispatch(engine, arguments, limit)
                                                 : launch_combine(engine, arguments, limit);
}

static comm_result_t launch_call(struct gpu_engine *engine, const struct one_sided_call *call,
                                 const comm_device_window_t *all) {
    const struct rank_view *view = &engine->base.view;
    struct gpu_dynamic arguments = {engine->rank, view->plan->waiting_blocks,
                                    .launch = dynamic_launch_of(call, *all)};
    if (!engine->rank.eager) windows_note_capture(call->window);
    struct trace_subject subject = dynamic_trace_subject(&arguments.launch);
    if (view->trace) COMM_TRY(gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, &subject, 1));
    COMM_TRY(launch_kernels(engine, &arguments));
    return view->trace ? gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, NULL, 0) : COMM_SUCCESS;
}

comm_result_t gpu_launch_dynamic(struct gpu_engine *engine, const struct task_list *list,
                                 const comm_device_window_t *all) {
    for (int i = 0; i < list->one_sided_count; i++)
        if (list->one_sided[i].one_sided.dynamic.kind != DYNAMIC_NONE)
            COMM_TRY(launch_call(engine, &list->one_sided[i].one_sided, all));
    return COMM_SUCCESS;
}
