/* Moves the rows of a dispatch or a combine in host memory, to the same bits as kernels/rows.cuh.
 */
#ifndef COMM_ENGINE_HOST_ROWS_H
#define COMM_ENGINE_HOST_ROWS_H

#include "engine/host/device_hardware.h"

#include "engine/moe/job.h"

void host_move_rows(const struct row_table *table, const struct moe_job *job, comm_type_t type,
                    comm_type_t float8);

#endif
