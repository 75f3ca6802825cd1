/* Writes to files in such a way that a failure is an error, and never a signal.
 *
 * The kernel sends SIGPIPE for a pipe without a reader, and SIGXFSZ at the limit of `ulimit -f`.
 * By default either would end the caller's process. */
#ifndef COMM_BASE_FILE_H
#define COMM_BASE_FILE_H

#include <stdbool.h>
#include <stddef.h>

/* Each gives false with errno set if it fails. */
bool file_write(int descriptor, const void *data, size_t bytes);
bool file_resize(int descriptor, size_t bytes);

#endif
