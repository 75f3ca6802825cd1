#include "communicator/registrations.h"
#include "base/system.h"
#include <search.h>

struct registration {
    comm_registration_t handle, mapping;
};

static int compare_handles(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const struct registration *)left)->handle,
              b = (uintptr_t)((const struct registration *)right)->handle;
    return a < b ? -1 : a > b;
}

comm_result_t registrations_add(struct registrations *registrations,
                                struct buffer_mappings *mappings, void *pointer, size_t bytes,
                                comm_registration_t *handle) {
    struct registration *added;
    COMM_TRY(SYSTEM_ALLOCATE(added, 1));
    comm_result_t result = buffer_mappings_register(mappings, pointer, bytes, &added->mapping);
    if (result != COMM_SUCCESS) {
        free(added);
        return result;
    }
    comm_registration_t given = added->handle = system_new_handle();
    pthread_mutex_lock(&registrations->lock);
    bool is_listed = tsearch(added, &registrations->by_handle, compare_handles);
    pthread_mutex_unlock(&registrations->lock);
    if (is_listed) {
        *handle = given;
        return COMM_SUCCESS;
    }
    buffer_mappings_deregister(mappings, added->mapping);
    free(added);
    return system_out_of_memory(1, sizeof *added);
}

comm_result_t registrations_remove(struct registrations *registrations,
                                   struct buffer_mappings *mappings, comm_registration_t handle) {
    struct registration key = {.handle = handle};
    pthread_mutex_lock(&registrations->lock);
    struct registration **place = tfind(&key, &registrations->by_handle, compare_handles);
    struct registration *found = place ? *place : NULL;
    if (found) tdelete(found, &registrations->by_handle, compare_handles);
    pthread_mutex_unlock(&registrations->lock);
    if (!found)
        return error_set(COMM_ERROR_ARGUMENT,
                         "%p is no registration of this communicator, or has been ended already",
                         (void *)handle);
    comm_result_t result = buffer_mappings_deregister(mappings, found->mapping);
    free(found);
    return result;
}

void registrations_free(struct registrations *registrations) {
    tdestroy(registrations->by_handle, free);
}
