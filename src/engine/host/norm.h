/* The part of comm_all_reduce_norm that follows the sum, on host memory. */
#ifndef COMM_ENGINE_HOST_NORM_H
#define COMM_ENGINE_HOST_NORM_H

#include "collectives/norm.h"

/* `sums` may be one of the norm's outputs. */
void host_norm(const struct norm_call *norm, const char *sums);

void host_norm_poison(const struct norm_call *norm);

#endif
