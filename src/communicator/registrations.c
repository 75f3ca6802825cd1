#include "communicator/registrations.h"
#include "base/system.h"

struct registration {
    struct registration *next;
    comm_registration_t handle, mapping;
};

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
    *handle = added->handle = system_new_handle();
    pthread_mutex_lock(&registrations->lock);
    added->next = registrations->newest;
    registrations->newest = added;
    pthread_mutex_unlock(&registrations->lock);
    return COMM_SUCCESS;
}

comm_result_t registrations_remove(struct registrations *registrations,
                                   struct buffer_mappings *mappings, comm_registration_t handle) {
    pthread_mutex_lock(&registrations->lock);
    struct registration **place = &registrations->newest, *found;
    while ((found = *place) && found->handle != handle) place = &found->next;
    if (found) *place = found->next;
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
    for (struct registration *first; (first = registrations->newest); free(first))
        registrations->newest = first->next;
}
