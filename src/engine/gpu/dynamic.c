#include "engine/gpu/dynamic.h"
#include "engine/dynamic/launch.h"
#include "engine/gpu/dynamic_arguments.h"
#include "engine/gpu/launch.h"
#include <sys/param.h>

/* A single block needs no atomic operations to share its work, so small calls keep to one. */
enum { BYTES_PER_BLOCK = 128 << 10 };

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
    uint64_t copies = MIN(layout->top_k, launch->window.nranks);
    return tokens * copies * layout->row_bytes +
           (call->routes ? (uint64_t)layout->max_rows * moe_row_width(layout) * 8 : 0);
}

static comm_result_t launch_call(struct gpu_engine *engine, const struct one_sided_call *call,
                                 const comm_device_window_t *all) {
    const struct rank_view *view = &engine->base.view;
    struct gpu_dynamic arguments = {engine->rank, dynamic_launch_of(call, *all)};
    uint64_t limit = view->plan->waiting_blocks, own_limit = arguments.launch.layout.max_blocks;
    if (own_limit) limit = MIN(limit, own_limit);
    int blocks =
        (int)MAX(MIN(howmany(expected_bytes(&arguments.launch), BYTES_PER_BLOCK), limit), 1);
    if (!engine->rank.eager) windows_note_capture(call->window);
    struct trace_subject subject = dynamic_trace_subject(&arguments.launch);
    if (view->trace) COMM_TRY(gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, &subject, 1));
    COMM_TRY(gpu_launch(engine, QUEUE_TRANSFERS, engine->dynamic->functions[false][COMM_UINT8],
                        blocks, sharing_block_threads(&engine->sharing, blocks), &arguments));
    return view->trace ? gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, NULL, 0) : COMM_SUCCESS;
}

comm_result_t gpu_launch_dynamic(struct gpu_engine *engine, const struct task_list *list,
                                 const comm_device_window_t *all) {
    for (int i = 0; i < list->one_sided_count; i++)
        if (list->one_sided[i].one_sided.dynamic.kind != DYNAMIC_NONE)
            COMM_TRY(launch_call(engine, &list->one_sided[i].one_sided, all));
    return COMM_SUCCESS;
}
