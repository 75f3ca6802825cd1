/* The steps from a call's arguments to a request for a communicator. */
#ifndef COMM_API_PREPARE_H
#define COMM_API_PREPARE_H

#include "communicator/request.h"

comm_result_t prepare_check_rank(int nranks, int rank);

/* The caller's struct may be NULL, or from an earlier or a later release. */
comm_result_t prepare_config(comm_config_t *config, const comm_config_t *given);

comm_result_t prepare_request(struct request **request, const comm_config_t *config,
                              bool with_communicator);
comm_result_t prepare_gpu(struct gpu *gpu, comm_memory_t memory);

/* `attached` is the result of attaching to the GPU. A rank for which that has failed still goes to
 * the rendezvous, to tell the others. */
comm_result_t prepare_submit(struct request *request, comm_t *handle, comm_result_t attached);

#endif
