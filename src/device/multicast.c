#include "device/multicast.h"
#include "base/error.h"
#include "base/system.h"
#include <pthread.h>

struct multicast_object {
    struct multicast_object *next;
    cuda_allocation_t handle;
    uint64_t key;
    int references;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct multicast_object *objects;
static uint64_t last_key;

bool multicast_is_supported(int device) {
    return cuda.multicast_create && gpu_attribute(device, CUDA_MULTICAST);
}

static struct cuda_multicast_properties properties_of(struct multicast_team team, size_t bytes) {
    return (struct cuda_multicast_properties){team.devices, bytes, team.handle_type, 0};
}

comm_result_t multicast_granularity(struct multicast_team team, size_t *bytes) {
    enum { ANY_BYTES = 2 << 20 };
    struct cuda_multicast_properties properties = properties_of(team, ANY_BYTES);
    return CUDA_CALL(multicast_granularity, bytes, &properties, CUDA_MULTICAST_LEAST_GRANULARITY);
}

/* Takes over the handle. */
static comm_result_t hold(struct multicast *multicast, cuda_allocation_t handle) {
    comm_result_t result = SYSTEM_ALLOCATE(multicast->object, 1);
    if (result != COMM_SUCCESS) {
        cuda.release(handle);
        return result;
    }
    pthread_mutex_lock(&lock);
    *multicast->object = (struct multicast_object){objects, handle, ++last_key, 1};
    objects = multicast->object;
    pthread_mutex_unlock(&lock);
    return COMM_SUCCESS;
}

comm_result_t multicast_create(struct multicast *multicast, struct multicast_team team,
                               size_t bytes, uint64_t *key) {
    struct cuda_multicast_properties properties = properties_of(team, bytes);
    cuda_allocation_t handle;
    CUDA_TRY(multicast_create, &handle, &properties);
    COMM_TRY(hold(multicast, handle));
    *key = multicast->object->key;
    return COMM_SUCCESS;
}

comm_result_t multicast_share(struct multicast *multicast, uint64_t key) {
    pthread_mutex_lock(&lock);
    struct multicast_object *object = objects;
    while (object && object->key != key) object = object->next;
    if (object) object->references++;
    pthread_mutex_unlock(&lock);
    multicast->object = object;
    return object ? COMM_SUCCESS : error_set(COMM_ERROR_REMOTE, "the multicast object is gone");
}

comm_result_t multicast_export(const struct multicast *multicast, struct multicast_team team,
                               struct region_handle *handle) {
    cuda_allocation_t object = multicast->object->handle;
    *handle = (struct region_handle){.descriptor = -1};
    if (team.handle_type == CUDA_HANDLE_FABRIC)
        return CUDA_CALL(export_handle, &handle->fabric, object, CUDA_HANDLE_FABRIC, 0);
    return region_export_allocation(object, &handle->descriptor);
}

comm_result_t multicast_import(struct multicast *multicast, struct region_handle handle) {
    cuda_allocation_t imported;
    COMM_TRY(region_import_allocation(&imported, handle));
    return hold(multicast, imported);
}

comm_result_t multicast_add_device(const struct multicast *multicast, int device) {
    return CUDA_CALL(multicast_add_device, multicast->object->handle, device);
}

comm_result_t multicast_bind(const struct multicast *multicast, const struct region *region,
                             bool *may_pass) {
    int status =
        cuda.multicast_bind(multicast->object->handle, 0, region->allocation, 0, region->bytes, 0);
    *may_pass = status == CUDA_SYSTEM_NOT_READY;
    return cuda_check(status, "multicast_bind");
}

comm_result_t multicast_map(struct multicast *multicast, struct multicast_team team, size_t bytes,
                            int device) {
    size_t alignment;
    COMM_TRY(multicast_granularity(team, &alignment));
    if (!multicast->base) CUDA_TRY(reserve, (void **)&multicast->base, bytes, alignment, NULL, 0);
    multicast->bytes = bytes;
    CUDA_TRY(map, multicast->base, bytes, 0, multicast->object->handle, 0);
    multicast->is_mapped = true;
    struct cuda_access access = {CUDA_LOCATION_DEVICE, device, CUDA_ACCESS_READ_WRITE};
    return CUDA_CALL(set_access, multicast->base, bytes, &access, 1);
}

void multicast_release(struct multicast *multicast) {
    struct multicast_object *object = multicast->object;
    if (!object) return;
    if (multicast->is_mapped) cuda.unmap(multicast->base, multicast->bytes);
    multicast->is_mapped = false;
    multicast->object = NULL;
    pthread_mutex_lock(&lock);
    bool is_last = --object->references == 0;
    struct multicast_object **place = &objects;
    while (*place != object) place = &(*place)->next;
    if (is_last) *place = object->next;
    pthread_mutex_unlock(&lock);
    if (!is_last) return;
    cuda.release(object->handle);
    free(object);
}

void multicast_free(struct multicast *multicast) {
    multicast_release(multicast);
    if (multicast->base) cuda.unreserve(multicast->base, multicast->bytes);
    multicast->base = NULL;
}
