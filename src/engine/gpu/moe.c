#include "engine/gpu/moe.h"
#include "engine/gpu/launch.h"
#include "engine/gpu/moe_arguments.h"
#include "engine/moe/launch.h"
#include <sys/param.h>

/* A single block needs no atomic operations to share its work, so small calls keep to one. */
enum { BYTES_PER_BLOCK = 128 << 10 };

/* The blocks of dispatch.cu and combine.cu work apart, so more of them cost next to nothing. */
enum {
    SENT_BYTES_PER_BLOCK = 32 << 10,
    SUMMED_BYTES_PER_BLOCK = 2 << 10,
    FEW_BYTES_PER_THREAD = 32,
    GATED_BYTES_PER_BLOCK = 2 << 20,   /* From here on, more blocks make up for a gate. */
    MOST_DESCRIBED_CHOICES = 32 << 10, /* One block does this many sooner than the stages start. */
    LEAST_PULLED_BYTES = 1 << 20,      /* Fewer tokens are not worth a round trip. */
};

/* These are for the kernels of permute.cuh. */
enum { PERMUTED_BYTES_PER_BLOCK = 32 << 10, LONG_BYTES_PER_BLOCK = 1 << 20 };

static uint64_t copied_bytes(const struct moe_launch *launch, uint64_t tokens) {
    return tokens * MIN(launch->layout.top_k, launch->window.nranks) * launch->layout.row_bytes;
}

/* The host knows only its own number of tokens. Where a rank works on those of others, it expects
 * as many as the capacity allows. */
static uint64_t expected_bytes(const struct moe_launch *launch) {
    if (launch->call.kind == MOE_ALL_TO_ALL_V) {
        const struct all_to_all_v_call *call = &launch->call.all_to_all_v;
        return MAX(MAX(call->send_elements, call->recv_elements) * call->element_bytes,
                   (uint64_t)launch->window.nranks * BYTES_PER_BLOCK);
    }
    const struct moe_layout *layout = &launch->layout;
    const struct moe_call *call = &launch->call.moe;
    bool moves_rows = !call->rows_are_in_window && !call->is_permuted_apart;
    uint64_t tokens = moves_rows || layout->domains > 1 ? layout->max_tokens : call->count;
    return copied_bytes(launch, tokens) +
           (call->routes ? (uint64_t)layout->max_rows * moe_row_width(layout) * 8 : 0);
}

static int blocks_for(uint64_t bytes, uint64_t bytes_each, int limit) {
    return (int)MAX(MIN(howmany(bytes, bytes_each), (uint64_t)limit), 1);
}

/* A kernel whose blocks may all wait for a late rank keeps to what a shared GPU allows. */
static comm_result_t launch_kernel(struct gpu_engine *engine, cuda_function_t function, int blocks,
                                   bool waits, struct gpu_moe *arguments) {
    if (waits) blocks = MIN(blocks, (int)arguments->waiting_blocks);
    int usual = MIN(blocks, engine->base.view.plan->waiting_blocks);
    return gpu_launch(engine, QUEUE_TRANSFERS, function, blocks,
                      waits ? sharing_block_threads(&engine->sharing, usual) : BLOCK_THREADS,
                      arguments);
}

static comm_result_t launch_stages(struct gpu_engine *engine, int limit, bool waits,
                                   struct gpu_moe *arguments) {
    return launch_kernel(engine, engine->moe->functions[false][COMM_UINT8],
                         blocks_for(expected_bytes(&arguments->launch), BYTES_PER_BLOCK, limit),
                         waits, arguments);
}

/* ---- Within one domain, a call takes the kernels of one_domain.cuh as far as they go ---- */

static struct gpu_moe *in_phases(struct gpu_moe *arguments, bool sends, bool receives) {
    arguments->launch.call.moe.sends = sends;
    arguments->launch.call.moe.receives = receives;
    return arguments;
}

static comm_result_t launch_dispatch(struct gpu_engine *engine, int limit,
                                     struct gpu_moe *arguments) {
    const struct moe_launch *launch = &arguments->launch;
    const struct moe_call call = launch->call.moe;
    if (!call.sends)
        return launch_stages(engine, call.is_permuted_apart ? 1 : limit, true, arguments);
    if (howmany(call.count, WARP_THREADS) * launch->window.nranks > MOE_TOKEN_GROUPS)
        return launch_stages(engine, limit, true, arguments);
    bool needs_stages = call.receives && !call.is_permuted_apart &&
                        (!call.rows_are_in_window ||
                         launch->layout.max_rows * launch->layout.top_k > MOST_DESCRIBED_CHOICES);
    /* A pull saves a pass over the rows. But a send that is issued apart should do the work, and
     * over PCIe loads from a peer are slow. */
    arguments->keeps_tokens = launch->layout.may_pull && call.receives &&
                              engine->base.view.plan->host_path <= PATH_NVLINK &&
                              (uint64_t)call.count * launch->layout.row_bytes >= LEAST_PULLED_BYTES;
    int blocks = blocks_for(copied_bytes(launch, call.count), SENT_BYTES_PER_BLOCK,
                            MIN(limit, MOE_FLAG_WORDS));
    arguments->awaits_flags = call.receives;
    COMM_TRY(launch_kernel(engine, engine->dispatch->functions[false][COMM_UINT8], blocks, false,
                           in_phases(arguments, true, call.receives && !needs_stages)));
    return needs_stages ? launch_stages(engine, limit, false, in_phases(arguments, false, true))
                        : COMM_SUCCESS;
}

/* On a shared GPU, a long combine takes all blocks after a gate of one, which does the waiting. */
static comm_result_t launch_combine(struct gpu_engine *engine, int limit,
                                    struct gpu_moe *arguments) {
    const struct moe_launch *launch = &arguments->launch;
    const struct moe_call call = launch->call.moe;
    const struct kernel_file *kernels = engine->combine;
    bool needs_stages = call.sends && moe_has_parts_to_write(&call);
    if (needs_stages)
        COMM_TRY(launch_stages(engine, limit, false, in_phases(arguments, true, false)));
    if (needs_stages && !call.receives) return COMM_SUCCESS;
    uint64_t tokens = call.receives ? call.count : 0, bytes = tokens * launch->layout.row_bytes;
    int waiting = MIN(limit, (int)arguments->waiting_blocks);
    bool sends = call.sends && !needs_stages;
    bool has_gate =
        waiting < limit && copied_bytes(launch, tokens) > (uint64_t)waiting * GATED_BYTES_PER_BLOCK;
    arguments->awaits_flags = call.receives;
    if (has_gate) {
        COMM_TRY(launch_kernel(engine, kernels->functions[true][COMM_UINT8], 1, true,
                               in_phases(arguments, sends, false)));
        arguments->awaits_flags = sends = false;
    }
    int blocks = blocks_for(bytes, SUMMED_BYTES_PER_BLOCK, has_gate ? limit : waiting);
    bool are_few = bytes <= (uint64_t)blocks * BLOCK_THREADS * FEW_BYTES_PER_THREAD;
    return launch_kernel(engine, kernels->functions[are_few][COMM_UINT8], blocks, !has_gate,
                         in_phases(arguments, sends, call.receives));
}

/* ---- Any call ---- */

static int within_cap(const struct moe_launch *launch, int blocks) {
    return launch->layout.max_blocks ? MIN(blocks, launch->layout.max_blocks) : blocks;
}

static comm_result_t launch_exchange(struct gpu_engine *engine, struct gpu_moe arguments) {
    const struct moe_launch *launch = &arguments.launch;
    int limit = within_cap(launch, engine->base.view.plan->blocks);
    if (launch->layout.flag_words != MOE_FLAG_WORDS)
        return launch_stages(engine, limit, true, &arguments);
    return launch->call.kind == MOE_DISPATCH ? launch_dispatch(engine, limit, &arguments)
                                             : launch_combine(engine, limit, &arguments);
}

/* These kernels are as quick as the GPU's memory, so they are not held to what the links need. A
 * block is slow to begin, so on a shared GPU only a long call takes more than the rank's share. */
static comm_result_t launch_permute(struct gpu_engine *engine, const struct kernel_file *kernels,
                                    int blocks_per_multiprocessor, struct gpu_moe *arguments) {
    const struct moe_launch *launch = &arguments->launch;
    const struct plan *plan = engine->base.view.plan;
    uint64_t bytes = copied_bytes(launch, launch->layout.max_tokens);
    int share = 2 * engine->sharing.max_full_blocks, all = engine->sharing.multiprocessors;
    int blocks = MAX(blocks_for(bytes, PERMUTED_BYTES_PER_BLOCK, share * blocks_per_multiprocessor),
                     blocks_for(bytes, LONG_BYTES_PER_BLOCK, all * blocks_per_multiprocessor));
    if (plan->is_capped) blocks = MIN(blocks, plan->blocks);
    return launch_kernel(engine, kernels->functions[false][COMM_UINT8], within_cap(launch, blocks),
                         false, arguments);
}

static comm_result_t launch_kernels(struct gpu_engine *engine, struct gpu_moe *arguments) {
    if (!arguments->launch.layout.has_permute_kernels) return launch_exchange(engine, *arguments);
    struct moe_call *call = &arguments->launch.call.moe;
    bool is_dispatch = arguments->launch.call.kind == MOE_DISPATCH;
    call->is_permuted_apart = true;
    if (!is_dispatch && call->sends)
        COMM_TRY(launch_permute(engine, engine->unpermute, 1, arguments));
    COMM_TRY(launch_exchange(engine, *arguments));
    return is_dispatch && call->receives ? launch_permute(engine, engine->permute, 2, arguments)
                                         : COMM_SUCCESS;
}

static comm_result_t launch_call(struct gpu_engine *engine, const struct one_sided_call *call,
                                 const comm_device_window_t *all) {
    const struct rank_view *view = &engine->base.view;
    struct gpu_moe arguments = {engine->rank, engine->sharing.moe_blocks,
                                .launch = moe_launch_of(call, *all)};
    if (!engine->rank.eager) windows_note_capture(call->window);
    struct trace_subject subject = moe_trace_subject(&arguments.launch);
    if (view->trace) COMM_TRY(gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, &subject, 1));
    COMM_TRY(launch_kernels(engine, &arguments));
    return view->trace ? gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, NULL, 0) : COMM_SUCCESS;
}

comm_result_t gpu_launch_moe(struct gpu_engine *engine, const struct task_list *list,
                             const comm_device_window_t *all) {
    for (int i = 0; i < list->one_sided_count; i++)
        if (list->one_sided[i].one_sided.moe.kind != MOE_NONE)
            COMM_TRY(launch_call(engine, &list->one_sided[i].one_sided, all));
    return COMM_SUCCESS;
}
