/* What the API's dispatch, combine and all-to-all-v have in common: the checks of their buffers,
 * and the way to a task. */
#ifndef COMM_API_MOE_CALLS_H
#define COMM_API_MOE_CALLS_H

#include "communicator/state.h"

struct moe_buffer {
    const char *name;
    const void *at;
    uint64_t bytes; /* A buffer of none is not checked. */
    comm_type_t type;
    enum { READ = 0, WRITTEN = 1, OPTIONAL = 2, IN_VECTORS = 4 } use; /* These may be combined. */
};

/* Refuses buffers that are missing, misaligned or out of reach, or that overlap a written one. */
comm_result_t moe_check_buffers(comm_t comm, comm_stream_t stream, const struct moe_buffer *buffers,
                                int count);

/* Checks the caller's `arguments`, and fills `call`. */
typedef comm_result_t moe_prepare_t(comm_t comm, struct window *window, const void *arguments,
                                    comm_stream_t stream, struct moe_operation *call);

/* Does all the rest of an API call. `range` is its name for profilers, which starts "libcomm ". */
comm_result_t moe_issue(const char *range, moe_prepare_t *prepare, const void *arguments,
                        comm_window_t window, comm_t comm, comm_stream_t stream);

#endif
