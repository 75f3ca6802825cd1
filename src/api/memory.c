/* The API's calls for memory that ranks share. */
#include "communicator/communicator.h"
#include "device/kernels.h"
#include "transport/buffer_mappings.h"

static comm_result_t allocate(void **pointer, size_t bytes) {
    if (!pointer) return error_null("place for the pointer");
    *pointer = NULL;
    if (bytes == 0) return COMM_SUCCESS;
    if (bytes >> COUNT_BITS)
        return error_set(COMM_ERROR_ARGUMENT, "%zu bytes are too many to allocate", bytes);
    int device;
    COMM_TRY(gpu_device_for(kernels_are_built() ? COMM_MEMORY_AUTO : COMM_MEMORY_HOST, &device));
    struct gpu gpu;
    COMM_TRY(gpu_attach(&gpu, device));
    struct gpu_scope scope = gpu_enter(&gpu);
    struct region *region;
    comm_result_t result = region_create_for_fabric(&region, bytes, gpu.device);
    if (result == COMM_SUCCESS) region_open_to_peers(region);
    gpu_leave(&gpu, scope);
    if (result != COMM_SUCCESS) {
        gpu_detach(&gpu);
        return result;
    }
    region_give_to_user(region, &gpu);
    *pointer = region->base;
    return COMM_SUCCESS;
}

comm_result_t comm_mem_alloc(void **pointer, size_t bytes) {
    return error_report(NO_RANK, allocate(pointer, bytes));
}

comm_result_t comm_mem_free(void *pointer) {
    if (!pointer) return COMM_SUCCESS;
    struct gpu gpu;
    struct region *region = region_take_from_user(pointer, &gpu);
    if (!region)
        return error_report(NO_RANK, error_set(COMM_ERROR_ARGUMENT,
                                               "%p did not come from comm_mem_alloc, or has been "
                                               "freed already",
                                               pointer));
    struct gpu_scope scope = gpu_enter(&gpu);
    region_release(region);
    gpu_leave(&gpu, scope);
    gpu_detach(&gpu);
    return COMM_SUCCESS;
}

comm_result_t comm_register(comm_t comm, void *pointer, size_t bytes,
                            comm_registration_t *registration) {
    if (!registration) return error_report(NO_RANK, error_null("place for the registration"));
    *registration = NULL;
    comm_result_t result = communicator_hold_usable(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    if (!pointer && bytes) return communicator_return(comm, error_null("buffer"));
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    result = registrations_add(&comm->registrations,
                               comm->settings.zero_copy ? comm->resources.mappings : NULL, pointer,
                               bytes, registration);
    gpu_leave(&comm->gpu, scope);
    return communicator_return(comm, result);
}

comm_result_t comm_deregister(comm_t comm, comm_registration_t registration) {
    comm_result_t result = handle_table_find(comm, &(comm_t){NULL});
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    /* A communicator that is gone has ended its registrations. */
    if (!registration || communicator_hold(comm, &comm) != COMM_SUCCESS) return COMM_SUCCESS;
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    result = registrations_remove(&comm->registrations, comm->resources.mappings, registration);
    gpu_leave(&comm->gpu, scope);
    return communicator_return(comm, result);
}
