/* An all-reduce between MPI processes, each with a GPU. MPI only carries the id.
 *
 *     mpicc mpi_gpu.c $(pkg-config --cflags --libs comm) \
 *         -I$CUDA_HOME/include -L$CUDA_HOME/lib64 -lcudart && mpirun -np 8 ./a.out */
#include "check.h"
#include <comm.h>
#include <cuda_runtime_api.h>
#include <mpi.h>

enum { COUNT = 4096 };

/* The processes of a host take its GPUs in turn. */
static void choose_gpu(void) {
    MPI_Comm host;
    int local_rank, gpus;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &local_rank);
    MPI_Comm_free(&host);
    CUDA_CHECK(cudaGetDeviceCount(&gpus));
    CUDA_CHECK(cudaSetDevice(local_rank % gpus));
}

int main(int argc, char **argv) {
    int rank, nranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &nranks);
    choose_gpu();

    comm_unique_id_t id;
    if (rank == 0) COMM_CHECK(comm_get_unique_id(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    comm_t comm;
    COMM_CHECK(comm_init_rank(&comm, nranks, id, rank));

    float values[COUNT];
    void *buffer;
    cudaStream_t stream;
    fill_values(values, COUNT, rank);
    CUDA_CHECK(cudaMalloc(&buffer, sizeof values));
    CUDA_CHECK(cudaStreamCreate(&stream));
    CUDA_CHECK(cudaMemcpyAsync(buffer, values, sizeof values, cudaMemcpyDefault, stream));
    COMM_CHECK(comm_all_reduce(buffer, buffer, COUNT, COMM_FLOAT32, COMM_SUM, comm, stream));
    CUDA_CHECK(cudaMemcpyAsync(values, buffer, sizeof values, cudaMemcpyDefault, stream));
    CUDA_CHECK(cudaStreamSynchronize(stream));

    /* The call only enqueued the operation: this says whether it succeeded. */
    comm_result_t outcome;
    COMM_CHECK(comm_get_async_error(comm, &outcome));
    COMM_CHECK(outcome);
    check_sums(values, COUNT, rank, nranks);

    COMM_CHECK(comm_destroy(comm));
    CUDA_CHECK(cudaStreamDestroy(stream));
    CUDA_CHECK(cudaFree(buffer));
    return MPI_Finalize();
}
