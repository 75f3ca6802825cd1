/* The creation of a window, and the checks of arguments that name a place in one. */
#ifndef COMM_API_WINDOWS_H
#define COMM_API_WINDOWS_H

#include "communicator/window_request.h"

/* Does all of an API call that creates a window. */
comm_result_t window_submit_creation(comm_t comm, struct window_request request);

comm_result_t window_check_range(const struct window *window, int peer, size_t offset,
                                 uint64_t bytes);

#endif
