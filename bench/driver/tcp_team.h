/* Joins the processes that torchrun or srun has started, where there is no MPI. They exchange their
 * few messages over the TCP connections of libcomm's bootstrap. */
#ifndef BENCH_TCP_TEAM_H
#define BENCH_TCP_TEAM_H

#include "mpi_module.h"

bool tcp_team_is_under_torchrun(void);
bool tcp_team_is_under_srun(void);

/* It has only start, stop and gather_in_place. */
extern const struct mpi_module tcp_team;

#endif
