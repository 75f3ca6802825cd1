/* Refuses buffers that overlap in a way that would give wrong results. */
#ifndef COMM_API_OVERLAP_H
#define COMM_API_OVERLAP_H

#include "engine/task.h"

/* For the two buffers of one call, each with the bytes that this rank uses of it. The smaller may
 * be chunk number `rank` of the larger, and one of equal size may be the same. */
comm_result_t overlap_check_call(const char *send, uint64_t send_bytes, const char *recv,
                                 uint64_t recv_bytes, int rank);

/* For a group, whose transfers run beside each other and beside its collectives. Where sends and
 * receives take turns on one buffer, this sets the `after` of `transfers`, which are the list's.
 * Where they overlap otherwise, `may_copy` gives the sends a `copy`, for the caller to free. */
comm_result_t overlap_settle_list(const struct task_list *list, struct task *transfers,
                                  bool may_copy);

#endif
