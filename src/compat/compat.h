/* What the drop-in's files share: results, NCCL's structs, and NCCL's environment. */
#ifndef COMM_COMPAT_COMPAT_H
#define COMM_COMPAT_COMPAT_H

#include "compat/nccl_api.h"

#define COMPAT_TRY(call)                                                                           \
    do {                                                                                           \
        comm_result_t tried = (call);                                                              \
        if (tried != COMM_SUCCESS) return tried;                                                   \
    } while (0)

/* Turns libcomm's result into one that NCCL has, and keeps a failure's message for
 * ncclGetLastError. Every result of libcomm's leaves through here or through compat_state. */
comm_result_t compat_result(comm_result_t result);

/* The same for the state of `comm`, which no call of this thread need have caused. */
comm_result_t compat_state(comm_t comm, comm_result_t state);

/* Prints and keeps an error that the drop-in itself found, and returns `result`. */
__attribute__((format(printf, 2, 3), cold)) comm_result_t compat_fail(comm_result_t result,
                                                                      const char *format, ...);

/* Copies a caller's struct, which may be NULL or of any release, over the defaults in `ours`. */
comm_result_t compat_read_struct(void *ours, size_t bytes, const void *theirs);

/* Before every id and communicator: makes libcomm behave like NCCL, and read its variables. */
comm_result_t compat_set_defaults(void);

#endif
