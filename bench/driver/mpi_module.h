/* All that the benchmarks ask of MPI. It is a module, loaded only under mpirun, so that they start
 * on a machine without MPI. */
#ifndef BENCH_MPI_MODULE_H
#define BENCH_MPI_MODULE_H

#include "call.h"
#include <stdbool.h>

#define MPI_MODULE_FILE "comm-perf-mpi.so"

/* MPI's default error handler ends the job, so nothing here returns an error. */
struct mpi_module {
    void (*start)(int *process, int *processes);
    void (*stop)(void);
    void (*version)(char *text, size_t capacity);
    void (*gather_in_place)(void *all, int bytes_each);
    bool (*supports)(const struct call *call);
    void (*issue)(const struct call *call);
};

#endif
