/* The API's calls that create, describe and destroy windows. */
#include "api/windows.h"
#include "api/arguments.h"
#include "api/group.h"
#include "api/prepare.h"
#include "comm_device.h"

static comm_result_t submit_creation(comm_t comm, struct window_request window) {
    struct request *request;
    COMM_TRY(prepare_request(&request, &(comm_config_t){0}, false));
    comm->references++;
    request->child_request = (struct child_request){.parent = comm, .kind = CHILD_WINDOW};
    request->window = window;
    return group_submit_request(request);
}

/* A rank with a bad argument still takes part, to tell the others. */
comm_result_t window_submit_creation(comm_t comm, struct window_request request) {
    if (request.handle) *request.handle = NULL;
    comm_result_t result = communicator_hold_usable(comm, &comm);
    if (result != COMM_SUCCESS) return group_return(NO_RANK, result);
    result = group_return_for(comm, submit_creation(comm, request));
    communicator_drop(comm);
    return result;
}

comm_result_t comm_window_create(comm_t comm, void *pointer, size_t bytes, comm_window_t *window) {
    return window_submit_creation(comm, (struct window_request){pointer, bytes, .handle = window});
}

comm_result_t comm_window_destroy(comm_t comm, comm_window_t window) {
    comm_t handle = comm;
    comm_result_t result = handle_table_find(handle, &comm);
    if (result != COMM_SUCCESS || !window) return error_report(NO_RANK, result);
    if (communicator_hold_initialised(handle, &comm) == COMM_SUCCESS)
        return communicator_return(comm, window_request_destroy(comm, window));
    communicator_release_window(handle, window);
    return COMM_SUCCESS;
}

comm_result_t window_check_range(const struct window *window, int peer, size_t offset,
                                 uint64_t bytes) {
    uint64_t size = window->bytes[peer];
    if (offset <= size && bytes <= size - offset) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT,
                     "%llu bytes at offset %zu lie outside rank %d's part of the window, which has "
                     "%llu",
                     (unsigned long long)bytes, offset, peer, (unsigned long long)size);
}

static comm_result_t find_pointer(comm_t comm, struct window *window, int peer, size_t offset,
                                  void **pointer) {
    if (!pointer) return error_null("place for the pointer");
    COMM_TRY(arguments_check_rank(comm, peer, "peer"));
    COMM_TRY(window_check_range(window, peer, offset, 1));
    char *part = windows_peer_pointer(&comm->resources.windows, window, peer);
    windows_expose(&comm->resources.windows, window);
    *pointer = part ? part + offset : NULL;
    return COMM_SUCCESS;
}

comm_result_t comm_window_peer_pointer(comm_t comm, comm_window_t window, int peer, size_t offset,
                                       void **pointer) {
    if (pointer) *pointer = NULL;
    comm_result_t result = communicator_hold_initialised(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    struct window *found;
    result = windows_hold(&comm->resources.windows, window, &found);
    if (result != COMM_SUCCESS) return communicator_return(comm, result);
    result = find_pointer(comm, found, peer, offset, pointer);
    windows_drop(found);
    return communicator_return(comm, result);
}

static comm_result_t describe_for_kernels(comm_t comm, struct window *window,
                                          comm_device_window_t *argument, int layout) {
    if (layout != COMM_DEVICE_LAYOUT)
        return error_set(COMM_ERROR_USAGE,
                         "the program was built with the comm_device.h of another release of "
                         "libcomm (layout %d, not %d). Build it again.",
                         layout, COMM_DEVICE_LAYOUT);
    if (!argument) return error_null("place for the argument");
    if (!comm->gpu.context)
        return error_set(COMM_ERROR_USAGE, "kernels cannot use a communicator in host memory");
    COMM_TRY(engine_open_to_kernels(comm->resources.engine, window, argument));
    windows_expose(&comm->resources.windows, window);
    return COMM_SUCCESS;
}

comm_result_t comm_window_get_device_layout(comm_t comm, comm_window_t window,
                                            comm_device_window_t *argument, int layout) {
    comm_result_t result = communicator_hold_usable(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    struct window *found;
    result = windows_hold(&comm->resources.windows, window, &found);
    if (result != COMM_SUCCESS) return communicator_return(comm, result);
    result = describe_for_kernels(comm, found, argument, layout);
    windows_drop(found);
    return communicator_return(comm, result);
}
