/* The handles that users get for a communicator's registered buffers.
 *
 * No two calls get the same one, so a handle that has been ended or belongs elsewhere cannot end
 * another's registration. */
#ifndef COMM_COMMUNICATOR_REGISTRATIONS_H
#define COMM_COMMUNICATOR_REGISTRATIONS_H

#include "transport/buffer_mappings.h"
#include <pthread.h>

/* Starts zeroed, but for `lock`. */
struct registrations {
    pthread_mutex_t lock; /* frameworks register from their allocator's thread */
    void *by_handle;      /* a tree of tsearch */
};

comm_result_t registrations_add(struct registrations *registrations,
                                struct buffer_mappings *mappings, void *pointer, size_t bytes,
                                comm_registration_t *handle);
comm_result_t registrations_remove(struct registrations *registrations,
                                   struct buffer_mappings *mappings, comm_registration_t handle);

/* Frees only the handles. The transports unmap the buffers themselves. */
void registrations_free(struct registrations *registrations);

#endif
