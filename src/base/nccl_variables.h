/* Applies the table of NCCL's variables, and tells the user what became of those that are set. */
#ifndef COMM_BASE_NCCL_VARIABLES_H
#define COMM_BASE_NCCL_VARIABLES_H

#include "base/nccl_table.h"
#include "comm.h"

/* Gives the value that NCCL's variables ask of a setting, or "". NCCL goes on after most values
 * that make no sense, so those are left out here, and get a warning from nccl_variables_warn. */
comm_result_t nccl_variables_translate(const struct setting *setting,
                                       char value[SETTING_TEXT_BYTES]);

/* Notes that a setting has a value of its own, whatever NCCL's variables say. */
void nccl_variables_override(const char *setting);

/* The warnings that this process has cause for, as a mask that ranks can compare. */
uint64_t nccl_variables_warnings(void);

/* Gives the warnings in `own`, except those that were in `all` at an earlier call. */
void nccl_variables_warn(int rank, uint64_t own, uint64_t all);

/* Lists what becomes of each NCCL_* variable that is set, at the info level. */
void nccl_variables_log(int rank);

#endif
