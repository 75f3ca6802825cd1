/* Times MPI's collectives, for --compare mpi. */
#include "library.h"

static void open_mpi(struct contender *contender) {
    const struct worker *worker = contender->worker;
    if (!team_mpi() || worker->nranks != worker->member->processes)
        worker_usage_error(worker, "--compare mpi needs mpirun, with one rank in each process");
    if (worker_on_gpu(worker)) worker_usage_error(worker, "--compare mpi needs --memory host");
    team_mpi()->version(contender->version, sizeof contender->version);
}

static bool supports(const struct call *call) { return team_mpi()->supports(call); }

static void issue(struct contender *contender, const struct call *calls) {
    (void)contender;
    team_mpi()->issue(calls);
}

const struct library library_mpi = {
    .name = "mpi", .open = open_mpi, .supports = supports, .issue = issue};
