/* Makes NCCL's windows out of libcomm's. */
#ifndef COMM_COMPAT_WINDOWS_H
#define COMM_COMPAT_WINDOWS_H

#include "compat/registry.h"

/* Called by every rank, outside a group. `made` comes from compat_window_start, and a NULL
 * `pointer` in it asks for zeroed memory. `contents` gets what kernels find at the handle. */
comm_result_t compat_window_create(struct registered *made, size_t bytes,
                                   struct compat_window *contents);

/* Fills in what all windows of `comm` have in common. */
comm_result_t compat_window_start(comm_t comm, void *pointer, struct registered *registered);

comm_result_t compat_window_destroy(const struct registered *registered);

/* Fails in the name of `call` unless `handle` is a window that peers can reach. `comm` may be NULL.
 */
comm_result_t compat_window_find(const char *call, comm_t comm, const struct compat_window *handle,
                                 struct registered *found);

#endif
