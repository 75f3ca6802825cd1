/* Creates and destroys a communicator's windows. */
#ifndef COMM_COMMUNICATOR_WINDOW_REQUEST_H
#define COMM_COMMUNICATOR_WINDOW_REQUEST_H

#include "communicator/child.h"

/* The arguments of comm_window_create. */
struct window_request {
    void *pointer;
    size_t bytes;
    comm_window_t *handle;
    bool is_moe; /* The call is comm_moe_create, and has this config instead of memory. */
    comm_moe_config_t moe;
};

/* Takes its turn among the communicator's splits, since all use the control plane. */
comm_result_t window_request_run(const struct child_request *turn,
                                 const struct window_request *request);

/* As comm_window_destroy, for a communicator that is held. */
comm_result_t window_request_destroy(comm_t comm, comm_window_t handle);

#endif
