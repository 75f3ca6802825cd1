/* An all-reduce over all GPUs from one thread. With one GPU, two ranks share it.
 *
 *     nvcc multi_gpu.c $(pkg-config --cflags --libs comm) && ./a.out */
#include "check.h"
#include <comm.h>
#include <cuda_runtime_api.h>

enum { COUNT = 4096, MOST_RANKS = 16 };

int main(void) {
    int gpus, devices[MOST_RANKS];
    CUDA_CHECK(cudaGetDeviceCount(&gpus));
    int nranks = gpus < 2 ? 2 : gpus > MOST_RANKS ? MOST_RANKS : gpus;

    float values[COUNT];
    void *buffers[MOST_RANKS];
    cudaStream_t streams[MOST_RANKS];
    for (int rank = 0; rank < nranks; rank++) {
        devices[rank] = rank % gpus;
        fill_values(values, COUNT, rank);
        CUDA_CHECK(cudaSetDevice(devices[rank]));
        CUDA_CHECK(cudaMalloc(&buffers[rank], sizeof values));
        CUDA_CHECK(cudaStreamCreate(&streams[rank]));
        CUDA_CHECK(cudaMemcpyAsync(buffers[rank], values, sizeof values, cudaMemcpyDefault,
                                   streams[rank]));
        CUDA_CHECK(cudaStreamSynchronize(streams[rank]));
    }

    comm_t comms[MOST_RANKS];
    COMM_CHECK(comm_init_all(comms, nranks, devices));

    /* One thread makes the calls of several ranks, so they go in a group. */
    COMM_CHECK(comm_group_start());
    for (int rank = 0; rank < nranks; rank++)
        COMM_CHECK(comm_all_reduce(buffers[rank], buffers[rank], COUNT, COMM_FLOAT32, COMM_SUM,
                                   comms[rank], streams[rank]));
    COMM_CHECK(comm_group_end());

    for (int rank = 0; rank < nranks; rank++) {
        CUDA_CHECK(cudaSetDevice(devices[rank]));
        CUDA_CHECK(cudaMemcpyAsync(values, buffers[rank], sizeof values, cudaMemcpyDefault,
                                   streams[rank]));
        CUDA_CHECK(cudaStreamSynchronize(streams[rank]));
        check_sums(values, COUNT, rank, nranks);
    }

    for (int rank = 0; rank < nranks; rank++) {
        COMM_CHECK(comm_destroy(comms[rank]));
        CUDA_CHECK(cudaSetDevice(devices[rank]));
        CUDA_CHECK(cudaStreamDestroy(streams[rank]));
        CUDA_CHECK(cudaFree(buffers[rank]));
    }
    return 0;
}
