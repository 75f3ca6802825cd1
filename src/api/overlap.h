/* Refuses or copies buffers that overlap in a way that would give wrong results. */
#ifndef COMM_API_OVERLAP_H
#define COMM_API_OVERLAP_H

#include "engine/task.h"

/* For the two buffers of one call, each with the bytes that this rank uses of it. The smaller may
 * be chunk number `rank` of the larger, and one of equal size may be the same. */
comm_result_t overlap_check_call(const char *send, uint64_t send_bytes, const char *recv,
                                 uint64_t recv_bytes, int rank);

/* Checks a list, which is made of `tasks`. Its transfers run beside each other and beside its
 * collectives. Where sends and receives take turns on one buffer, this sets their `after`.
 *
 * With `like_nccl`, input that its own call or a receive would overwrite is read from a `copy`, for
 * the caller to free, and receives may overlap each other. */
comm_result_t overlap_settle_list(const struct task_list *list, struct task *tasks, bool like_nccl);

#endif
