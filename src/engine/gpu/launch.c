#include "engine/gpu/launch.h"
#include <sys/param.h>

comm_result_t gpu_launch_local(struct gpu_engine *engine, enum queue queue,
                               cuda_function_t function, int blocks, int threads, void *arguments) {
    COMM_TRY(kernels_launch(engine->base.view.kernels, function, blocks, threads, arguments,
                            engine->streams[queue]));
    order_count_launch(&engine->order, blocks);
    return COMM_SUCCESS;
}

comm_result_t gpu_launch(struct gpu_engine *engine, enum queue queue, cuda_function_t function,
                         int blocks, int threads, void *arguments) {
    __atomic_store_n(&engine->rank.journal->gpu_permille[queue],
                     sharing_permille(&engine->sharing, blocks, threads), __ATOMIC_RELAXED);
    return gpu_launch_local(engine, queue, function, blocks, threads, arguments);
}

struct gpu_direct_single gpu_direct_arguments(const struct gpu_engine *engine,
                                              const struct work *work) {
    struct gpu_direct_single arguments = {.me = engine->rank, .work = *work};
    for (int index = 0; index < direct_phases(work); index++)
        arguments.phases[index] = direct_phase(work, engine->base.view.link_plan->routes, index);
    return arguments;
}

comm_result_t gpu_launch_trace_marker(struct gpu_engine *engine, enum queue queue,
                                      const struct trace_subject *subjects, int count) {
    struct gpu_trace_marker marker = {.me = engine->rank,
                                      .ring = engine->base.view.trace,
                                      .launched_ns = engine->rank.eager ? trace_clock_ns() : 0,
                                      .is_transfer = queue == QUEUE_TRANSFERS};
    do {
        marker.count = MIN(count - marker.earlier, MAX_BATCH);
        for (int i = 0; i < marker.count; i++) marker.subjects[i] = subjects[marker.earlier + i];
        COMM_TRY(gpu_launch_local(engine, queue, engine->trace_marker->functions[0][COMM_UINT8], 1,
                                  WARP_THREADS, &marker));
    } while ((marker.earlier += MAX_BATCH) < count);
    return COMM_SUCCESS;
}
