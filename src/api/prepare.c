#include "api/prepare.h"
#include "api/group.h"
#include "base/system.h"
#include "base/text.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

comm_result_t prepare_config(comm_config_t *config, const comm_config_t *given) {
    *config = (comm_config_t)COMM_CONFIG_INIT;
    if (!given) return COMM_SUCCESS;
    if (given->size < sizeof given->size)
        return error_set(COMM_ERROR_ARGUMENT,
                         "the config's size is %zu. Start it from COMM_CONFIG_INIT.", given->size);
    memcpy(config, given, MIN(given->size, sizeof *config));
    config->size = sizeof *config;
    if ((unsigned)config->memory > COMM_MEMORY_GPU)
        return error_set(COMM_ERROR_ARGUMENT, "the config's memory, %d, is no comm_memory_t",
                         config->memory);
    if ((unsigned)config->wire_type > COMM_WIRE_INT8)
        return error_set(COMM_ERROR_ARGUMENT, "the config's wire_type, %d, is no comm_wire_type_t",
                         config->wire_type);
    if (config->max_blocks < 0)
        return error_set(COMM_ERROR_ARGUMENT, "the config's max_blocks, %d, is negative",
                         config->max_blocks);
    if (config->traffic_class < 0)
        return error_set(COMM_ERROR_ARGUMENT, "the config's traffic_class, %d, is negative",
                         config->traffic_class);
    if (config->network && strlen(config->network) >= SETTING_TEXT_BYTES)
        return error_set(COMM_ERROR_ARGUMENT, "the config's network has over %d characters",
                         SETTING_TEXT_BYTES - 1);
    return COMM_SUCCESS;
}

comm_result_t prepare_request(struct request **request, const comm_config_t *config,
                              bool with_communicator) {
    COMM_TRY(SYSTEM_ALLOCATE(*request, 1));
    (*request)->nonblocking = config->nonblocking;
    if (!with_communicator) return COMM_SUCCESS;
    comm_result_t result = communicator_create(&(*request)->comm);
    if (result != COMM_SUCCESS) {
        free(*request);
        return result;
    }
    (*request)->comm->config = *config;
    (*request)->comm->config.name = NULL;
    snprintf((*request)->comm->network_name, SETTING_TEXT_BYTES, "%s",
             config->network ? config->network : "");
    (*request)->comm->config.network = text_trim((*request)->comm->network_name);
    if (config->name && *config->name) {
        char *label = strcpy((*request)->comm->rank_table.label, "\"");
        text_append_printable(label, LABEL_BYTES - 1, config->name);
        text_append(label, LABEL_BYTES, "\"");
    }
    (*request)->comm->references++;
    return COMM_SUCCESS;
}

comm_result_t prepare_submit(struct request *request, comm_t *handle, comm_result_t attached) {
    request->init.result = attached;
    snprintf(request->init.message, sizeof request->init.message, "%s", error_message());
    request->handle = handle;
    __atomic_store_n(handle, request->comm ? request->comm->handle : NULL, __ATOMIC_RELEASE);
    return group_submit_request(request);
}

comm_result_t prepare_gpu(struct gpu *gpu, comm_memory_t memory) {
    int device;
    COMM_TRY(gpu_device_for(memory, &device));
    return gpu_attach(gpu, device);
}

comm_result_t prepare_check_rank(int nranks, int rank) {
    if (nranks < 1 || nranks > MAX_RANKS)
        return error_set(COMM_ERROR_ARGUMENT, "the rank count, %d, is not between 1 and %d", nranks,
                         MAX_RANKS);
    if (rank < 0 || rank >= nranks)
        return error_set(COMM_ERROR_ARGUMENT, "rank %d is not between 0 and %d", rank, nranks - 1);
    return COMM_SUCCESS;
}
