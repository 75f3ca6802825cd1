// One kernel for each rank computes values, passes them round the ring and adds them up. Each block
// works on a slice of its own, and computes while the others wait. With one GPU, two ranks share
// it.
//
//     nvcc ring_sum.cu $(pkg-config --cflags --libs comm) && ./a.out
#include "check.h"
#include <comm_device.h>

enum { BLOCKS = 16, THREADS = 256, COUNT = BLOCKS * THREADS, MOST_RANKS = 16 };

// The window has a row for each step, so no rank overwrites what its neighbour has yet to read.
__global__ void ring_sum(comm_device_window_t window, float *sums) {
    __shared__ float slice[THREADS];
    int first = blockIdx.x * THREADS, signal = blockIdx.x;
    int next = (window.rank + 1) % window.nranks;
    int previous = (window.rank + window.nranks - 1) % window.nranks;
    const float *received = (const float *)comm_device_peer_pointer(window, window.rank);

    float sum = slice[threadIdx.x] = float(window.rank + first + threadIdx.x);
    for (int step = 0; step < window.nranks - 1; step++) {
        size_t start = size_t(step) * COUNT + first;
        if (!comm_device_put(window, next, start * sizeof(float), slice, sizeof slice) ||
            !comm_device_signal(window, next, signal) ||
            !comm_device_wait(window, previous, signal))
            return; // The communicator has failed, and comm_get_last_error says why.
        sum += slice[threadIdx.x] = received[start + threadIdx.x];
    }
    sums[first + threadIdx.x] = sum;
}

int main() {
    int gpus, devices[MOST_RANKS];
    CUDA_CHECK(cudaGetDeviceCount(&gpus));
    int nranks = gpus < 2 ? 2 : gpus > MOST_RANKS ? MOST_RANKS : gpus;
    for (int rank = 0; rank < nranks; rank++) devices[rank] = rank % gpus;
    comm_t comms[MOST_RANKS];
    COMM_CHECK(comm_init_all(comms, nranks, devices));

    // One thread makes the collective calls of several ranks, so they go in a group.
    comm_window_t windows[MOST_RANKS];
    COMM_CHECK(comm_group_start());
    for (int rank = 0; rank < nranks; rank++)
        COMM_CHECK(
            comm_window_create(comms[rank], NULL, nranks * COUNT * sizeof(float), &windows[rank]));
    COMM_CHECK(comm_group_end());

    // Loading a kernel or allocating may wait for kernels that run, so all that comes first.
    comm_device_window_t arguments[MOST_RANKS];
    cudaStream_t streams[MOST_RANKS];
    float *sums[MOST_RANKS];
    for (int rank = 0; rank < nranks; rank++) {
        cudaFuncAttributes loaded;
        CUDA_CHECK(cudaSetDevice(devices[rank]));
        CUDA_CHECK(cudaFuncGetAttributes(&loaded, ring_sum));
        CUDA_CHECK(cudaStreamCreateWithFlags(&streams[rank], cudaStreamNonBlocking));
        CUDA_CHECK(cudaMallocHost(&sums[rank], COUNT * sizeof(float)));
        COMM_CHECK(comm_window_get_device(comms[rank], windows[rank], &arguments[rank]));
    }
    for (int rank = 0; rank < nranks; rank++) {
        CUDA_CHECK(cudaSetDevice(devices[rank]));
        ring_sum<<<BLOCKS, THREADS, 0, streams[rank]>>>(arguments[rank], sums[rank]);
        CUDA_CHECK(cudaGetLastError());
    }
    for (int rank = 0; rank < nranks; rank++) {
        CUDA_CHECK(cudaStreamSynchronize(streams[rank]));
        check_sums(sums[rank], COUNT, rank, nranks);
    }

    for (int rank = 0; rank < nranks; rank++) {
        COMM_CHECK(comm_destroy(comms[rank]));
        CUDA_CHECK(cudaStreamDestroy(streams[rank]));
        CUDA_CHECK(cudaFreeHost(sums[rank]));
    }
    return 0;
}
