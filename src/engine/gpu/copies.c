/* Copies of a caller's data, made and freed in stream order. */
#include "engine/gpu/gpu_engine.h"
#include "engine/gpu/state.h"

/* An earlier operation on another stream may still write the data. */
static comm_result_t copy_in_order(struct order *order, void **copy, const void *data, size_t bytes,
                                   comm_stream_t stream) {
    COMM_TRY(order_begin(order, stream));
    CUDA_TRY(allocate_async, copy, bytes, stream);
    if (data) CUDA_TRY(copy_async, *copy, data, bytes, stream);
    return order_end(order, stream);
}

comm_result_t gpu_engine_copy(struct engine *base, void **copy, const void *data, size_t bytes,
                              comm_stream_t stream) {
    struct gpu_scope scope = gpu_enter(base->view.gpu);
    comm_result_t result =
        copy_in_order(&((struct gpu_engine *)base)->order, copy, data, bytes, stream);
    gpu_leave(base->view.gpu, scope);
    return result;
}

void gpu_engine_free_copy(struct engine *base, void *copy, comm_stream_t stream) {
    struct gpu_scope scope = gpu_enter(base->view.gpu);
    cuda.free_async(copy, stream);
    gpu_leave(base->view.gpu, scope);
}
