/* The checks of arguments that name a place in a window. */
#ifndef COMM_API_WINDOWS_H
#define COMM_API_WINDOWS_H

#include "communicator/state.h"

comm_result_t window_check_peer(comm_t comm, int peer);
comm_result_t window_check_range(const struct window *window, int peer, size_t offset,
                                 uint64_t bytes);

#endif
