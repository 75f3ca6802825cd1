/* Initialises a communicator: it meets the other ranks, agrees on settings, and connects. */
#ifndef COMM_COMMUNICATOR_INIT_H
#define COMM_COMMUNICATOR_INIT_H

#include "communicator/communicator.h"

/* The arguments of one rank's init. */
struct init_arguments {
    comm_unique_id_t id;
    struct pending_init pending_init;
    comm_result_t result; /* if this is an error already, the init only reports it to the others */
    char message[ERROR_MESSAGE_BYTES];
};

/* Blocks until all ranks are connected. The caller has set the rank, the rank count, the config and
 * the GPU. `parent` is as in bootstrap_owner. */
comm_result_t init_communicator(comm_t comm, struct init_arguments *init,
                                const struct failure *parent);

#endif
