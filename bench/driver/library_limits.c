/* Times the bare limits of the hardware: only a call's launch, or only its memory traffic, with no
 * rank waiting for another. */
#include "fatal.h"
#include "library.h"
#include "workload.h"
#include <stdlib.h>
#include <sys/param.h>

static void require_kernels(struct contender *contender) {
    if (!contender->worker->devices[0].has_kernels)
        worker_usage_error(contender->worker, "this limit needs a GPU and a build with nvcc");
}

static void launch_empty(struct contender *contender, const struct call *calls) {
    (void)calls;
    for (int local = 0; local < contender->worker->local_ranks; local++)
        device_launch(worker_select(contender->worker, local), KERNEL_EMPTY, 1, &(int){0});
}

static bool is_all_reduce(const struct call *call) { return call->collective == ALL_REDUCE; }

static void launch_zero_copy(struct contender *contender, const struct call *calls) {
    for (int local = 0; local < contender->worker->local_ranks; local++) {
        struct buffers aligned = contender->buffers[local];
        int nranks = calls[local].nranks;
        uint64_t vectors = workload_bytes(&calls[local]) / nranks / VECTOR_BYTES;
        device_launch(worker_select(contender->worker, local), KERNEL_ZERO_COPY,
                      vectors / BLOCK_THREADS + 1,
                      &(struct zero_copy_arguments){aligned.send, aligned.recv, vectors, nranks});
    }
}

/* Pinned host memory, and a second stream so that both directions run at once. */
struct staging {
    char *memory;
    comm_stream_t inbound;
    cuda_event_t forked, joined;
};

static void open_staging(struct contender *contender) {
    struct worker *worker = contender->worker;
    if (!worker_on_gpu(worker)) worker_usage_error(worker, "--compare pcie needs a GPU");
    for (int local = 0; local < worker->local_ranks; local++) {
        struct staging *staging = contender->handles[local] = allocate_or_die(1, sizeof *staging);
        worker_select(worker, local);
        staging->memory = device_allocate_host(2 * worker->buffer_bytes);
        DRIVER(host_register, staging->memory, 2 * worker->buffer_bytes, CUDA_HOST_PORTABLE);
        DRIVER(stream_create, &staging->inbound, CUDA_STREAM_NON_BLOCKING);
        DRIVER(event_create, &staging->forked, CUDA_EVENT_NO_TIMING);
        DRIVER(event_create, &staging->joined, CUDA_EVENT_NO_TIMING);
    }
}

static void close_staging(struct contender *contender) {
    for (int local = 0; local < contender->worker->local_ranks; local++) {
        struct staging *staging = contender->handles[local];
        worker_select(contender->worker, local);
        DRIVER(event_destroy, staging->forked);
        DRIVER(event_destroy, staging->joined);
        DRIVER(stream_destroy, staging->inbound);
        DRIVER(host_unregister, staging->memory);
        free(staging->memory);
        free(staging);
    }
}

/* Copies the bytes that cross a rank's link to the host, and as many back. */
static void copy_both_ways(struct contender *contender, const struct call *calls) {
    size_t buffer_bytes = contender->worker->buffer_bytes;
    for (int local = 0; local < contender->worker->local_ranks; local++) {
        const struct staging *staging = contender->handles[local];
        const struct buffers *buffers = &contender->buffers[local];
        comm_stream_t outbound = worker_select(contender->worker, local)->stream;
        size_t left = workload_bytes(&calls[local]) * workload_bus_factor(&calls[local]);
        DRIVER(event_record, staging->forked, outbound);
        DRIVER(stream_wait_event, staging->inbound, staging->forked, 0);
        for (size_t bytes; left > 0; left -= bytes) {
            bytes = MIN(left, buffer_bytes);
            DRIVER(copy_async, staging->memory, buffers->send, bytes, outbound);
            DRIVER(copy_async, buffers->recv, staging->memory + buffer_bytes, bytes,
                   staging->inbound);
        }
        DRIVER(event_record, staging->joined, staging->inbound);
        DRIVER(stream_wait_event, outbound, staging->joined, 0);
    }
}

const struct library library_empty = {
    .name = "empty-kernel", .is_limit = true, .open = require_kernels, .issue = launch_empty};

const struct library library_zero_copy = {.name = "zero-copy",
                                          .is_limit = true,
                                          .open = require_kernels,
                                          .supports = is_all_reduce,
                                          .issue = launch_zero_copy};

const struct library library_pcie = {.name = "pcie",
                                     .is_limit = true,
                                     .open = open_staging,
                                     .close = close_staging,
                                     .issue = copy_both_ways};
