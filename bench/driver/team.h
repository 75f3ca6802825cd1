/* Starts the workers of a run, one for each thread of each process, and gives them a barrier and
 * small collectives. These use shared memory, MPI or TCP, never a collective under test. */
#ifndef BENCH_TEAM_H
#define BENCH_TEAM_H

#include "mpi_module.h"

enum { TEAM_MESSAGE_BYTES = 256 };

struct team_member {
    int index, count; /* among all workers; a process's threads are consecutive */
    int process, processes, thread;
};

/* Gives the emulated host, out of `hosts`, that a member's process is on. */
static inline int team_emulated_host(const struct team_member *member, int hosts) {
    return member->process * hosts / member->processes;
}

/* Runs `work` on `threads` threads in each of `processes` new processes; if that is 0, in this
 * process, which a launcher may have started. Gives the exit status. */
int team_run(int processes, int threads, int timeout_seconds,
             int (*work)(const struct team_member *, const void *), const void *argument);

/* Whether mpirun, torchrun or srun started this process. */
bool team_has_launcher(void);

/* Gives NULL unless mpirun started the run. */
const struct mpi_module *team_mpi(void);

/* Every worker calls these in the same order. */
void team_barrier(const struct team_member *self);
void team_gather(const struct team_member *self, const void *mine, void *all, size_t bytes);
void team_broadcast(const struct team_member *self, void *from_first, size_t bytes);
double team_maximum(const struct team_member *self, double value);
double team_sum(const struct team_member *self, double value);

#endif
