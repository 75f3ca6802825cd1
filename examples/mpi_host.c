/* An all-reduce of host memory between MPI processes. MPI only carries the id.
 *
 *     mpicc mpi_host.c $(pkg-config --cflags --libs comm) && mpirun -np 4 ./a.out */
#include "check.h"
#include <comm.h>
#include <mpi.h>

enum { COUNT = 4096 };

int main(int argc, char **argv) {
    int rank, nranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &nranks);

    comm_unique_id_t id;
    if (rank == 0) COMM_CHECK(comm_get_unique_id(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    comm_config_t config = COMM_CONFIG_INIT;
    config.memory = COMM_MEMORY_HOST; /* also on a machine that has a GPU */
    comm_t comm;
    COMM_CHECK(comm_init_rank_config(&comm, nranks, id, rank, &config));

    float values[COUNT];
    fill_values(values, COUNT, rank);
    COMM_CHECK(comm_all_reduce(values, values, COUNT, COMM_FLOAT32, COMM_SUM, comm, NULL));
    check_sums(values, COUNT, rank, nranks);

    COMM_CHECK(comm_destroy(comm));
    return MPI_Finalize();
}
