/* Calls that only the drop-in needs, for NCCL's windows. libcomm.so does not export them. */
#ifndef COMM_API_FOR_DROP_IN_H
#define COMM_API_FOR_DROP_IN_H

#include "comm.h"

/* Gives the largest count such that ranks 0 to count-1 have pointers to each other, as have the
 * next `count` ranks, and so on to the last. It is zero if this rank's GPU cannot hold windows. */
comm_result_t comm_mapped_count(comm_t comm, int *count);

/* Copies host memory to `offset` in this rank's part at once, in no stream's order, and so also
 * during a graph capture. */
comm_result_t comm_window_write(comm_t comm, comm_window_t window, size_t offset, const void *data,
                                size_t bytes);

#endif
