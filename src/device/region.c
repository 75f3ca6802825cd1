#include "device/region.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/system.h"
#include "device/resident.h"
#include <fcntl.h>
#include <search.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

enum { TRACKED_DEVICES = 64 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;
static uint64_t last_key;

struct part {
    size_t offset, bytes;
    char *base;
};

static bool is_on_host(int device) {
    return device == COMM_DEVICE_HOST || device == REGION_IN_PARTS;
}

static comm_result_t grant(struct region *region, int device) {
    uint64_t bit = device < TRACKED_DEVICES ? 1ULL << device : 0;
    if ((region->granted & bit) || (region->is_plain && device == region->device))
        return COMM_SUCCESS;
    struct cuda_access access = {CUDA_LOCATION_DEVICE, device, CUDA_ACCESS_READ_WRITE};
    CUDA_TRY(set_access, region->base, region->bytes, &access, 1);
    region->granted |= bit;
    return COMM_SUCCESS;
}

static comm_result_t map_on_gpu(struct region *region) {
    region->allocated = true;
    if (!region->base) CUDA_TRY(reserve, (void **)&region->base, region->bytes, 0, NULL, 0);
    CUDA_TRY(map, region->base, region->bytes, 0, region->allocation, 0);
    region->mapped = true;
    uint64_t earlier = region->granted; /* before it was vacated */
    region->granted = 0;
    comm_result_t result = grant(region, region->device);
    for (int device = 0; device < TRACKED_DEVICES && result == COMM_SUCCESS; device++)
        if (earlier >> device & 1) result = grant(region, device);
    region->granted |= earlier;
    return result;
}

static comm_result_t map_file(int descriptor, size_t offset, size_t bytes, char **base) {
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, descriptor,
                        (off_t)offset);
    if (mapped == MAP_FAILED)
        return error_from_errno("cannot map %zu bytes of shared memory", bytes);
    *base = mapped;
    return COMM_SUCCESS;
}

static comm_result_t map_on_host(struct region *region) {
    if (region->device == REGION_IN_PARTS) return COMM_SUCCESS;
    return map_file(region->descriptor, 0, region->bytes, &region->base);
}

static comm_result_t cannot_allocate(size_t bytes) {
    return error_set(COMM_ERROR_CUDA, "cannot allocate %zu bytes of GPU memory: %s", bytes,
                     error_message());
}

static comm_result_t create_plain(struct region *region) {
    region->is_plain = true;
    if (CUDA_CALL(allocate, (void **)&region->base, region->bytes) != COMM_SUCCESS)
        return cannot_allocate(region->bytes);
    return COMM_SUCCESS;
}

/* Many GPUs report fabric handles that CUDA then refuses, as it does without an IMEX channel. */
static comm_result_t allocate(struct region *region, struct cuda_allocation_properties properties) {
    if (region->is_for_fabric && gpu_attribute(region->device, CUDA_FABRIC_MEMORY)) {
        struct cuda_allocation_properties for_fabric = properties;
        for_fabric.handle_types |= CUDA_HANDLE_FABRIC;
        int status = cuda.create(&region->allocation, region->bytes, &for_fabric, 0);
        region->fabric_refusal = status;
        if (status == CUDA_OK || status == CUDA_OUT_OF_MEMORY) return cuda_check(status, "create");
    }
    return CUDA_CALL(create, &region->allocation, region->bytes, &properties, 0);
}

static comm_result_t create_on_gpu(struct region *region) {
    int device = region->device;
    if (!gpu_attribute(device, CUDA_VIRTUAL_MEMORY)) return create_plain(region);
    struct cuda_allocation_properties properties = {
        .type = CUDA_ALLOCATION_PINNED,
        .handle_types = gpu_attribute(device, CUDA_SHAREABLE_MEMORY) ? CUDA_HANDLE_DESCRIPTOR : 0,
        .location_type = CUDA_LOCATION_DEVICE,
        .device = device,
        .rdma_capable = gpu_attribute(device, CUDA_RDMA_MEMORY) != 0};
    size_t granularity;
    CUDA_TRY(granularity, &granularity, &properties, 0);
    region->page_bytes = granularity;
    region->bytes = roundup(region->bytes, granularity);
    if (allocate(region, properties) != COMM_SUCCESS) return cannot_allocate(region->bytes);
    return map_on_gpu(region);
}

/* A memfd has no name, and does not draw on /dev/shm. */
static comm_result_t create_on_host(struct region *region) {
    region->page_bytes = getpagesize();
    region->bytes = roundup(region->bytes, region->page_bytes);
    region->descriptor = memfd_create("libcomm", MFD_CLOEXEC);
    if (region->descriptor < 0 || !file_resize(region->descriptor, region->bytes))
        return error_from_errno("cannot create %zu bytes of shared memory", region->bytes);
    return map_on_host(region);
}

comm_result_t region_import_allocation(cuda_allocation_t *allocation, struct region_handle handle) {
    if (handle.descriptor < 0)
        return CUDA_CALL(import_handle, allocation, &handle.fabric, CUDA_HANDLE_FABRIC);
    comm_result_t result = CUDA_CALL(import_handle, allocation, (void *)(intptr_t)handle.descriptor,
                                     CUDA_HANDLE_DESCRIPTOR);
    close(handle.descriptor);
    return result;
}

static void free_part(void *argument) {
    struct part *part = argument;
    if (part->base) munmap(part->base, part->bytes);
    free(part);
}

void region_release_memory(struct region *region) {
    if (!region || !region->allocated) return;
    if (region->mapped) cuda.unmap(region->base, region->bytes);
    cuda.release(region->allocation);
    if (region->descriptor >= 0) close(region->descriptor);
    region->descriptor = -1;
    region->allocated = region->mapped = false;
}

comm_result_t region_restore_memory(struct region *region) {
    return !region || region->allocated || region->is_plain ? COMM_SUCCESS : create_on_gpu(region);
}

comm_result_t region_restore_from(struct region *region, struct region_handle handle) {
    COMM_TRY(region_import_allocation(&region->allocation, handle));
    return map_on_gpu(region);
}

static void unmake(struct region *region) {
    if (is_on_host(region->device)) {
        if (region->base) munmap(region->base, region->bytes);
        tdestroy(region->parts, free_part);
    } else if (region->is_plain) {
        if (region->user_gpu.context)
            cuda.free(region->base);
        else if (region->base)
            resident_discard(region->base, region->bytes);
    } else {
        region_release_memory(region);
        if (region->base) cuda.unreserve(region->base, region->bytes);
    }
    if (region->descriptor >= 0) close(region->descriptor);
}

static comm_result_t make(struct region **made, comm_result_t (*fill)(struct region *),
                          struct region draft) {
    draft.references = 1;
    comm_result_t result = fill(&draft);
    if (result == COMM_SUCCESS) result = SYSTEM_ALLOCATE(*made, 1);
    if (result != COMM_SUCCESS) {
        unmake(&draft);
        return result;
    }
    pthread_mutex_lock(&lock);
    draft.key = ++last_key;
    draft.next = regions;
    **made = draft;
    regions = *made;
    pthread_mutex_unlock(&lock);
    return COMM_SUCCESS;
}

comm_result_t region_create(struct region **region, size_t bytes, int device) {
    return make(region, is_on_host(device) ? create_on_host : create_on_gpu,
                (struct region){.bytes = bytes, .device = device, .descriptor = -1});
}

comm_result_t region_create_for_fabric(struct region **region, size_t bytes, int device) {
    return make(
        region, is_on_host(device) ? create_on_host : create_on_gpu,
        (struct region){.bytes = bytes, .device = device, .descriptor = -1, .is_for_fabric = true});
}

comm_result_t region_import(struct region **region, struct region_handle handle, size_t bytes,
                            int device) {
    struct region draft = {.bytes = bytes, .device = device, .descriptor = handle.descriptor};
    if (is_on_host(device)) return make(region, map_on_host, draft);
    draft.descriptor = -1;
    COMM_TRY(region_import_allocation(&draft.allocation, handle));
    return make(region, map_on_gpu, draft);
}

comm_result_t region_adopt(struct region **region, void **pointer, size_t bytes) {
    *region = NULL;
    struct region draft = {.descriptor = -1};
    if (cuda.retain(&draft.allocation, *pointer) != CUDA_OK) return COMM_SUCCESS;
    struct cuda_allocation_properties properties;
    void *start;
    if (cuda.address_range(&start, &draft.bytes, *pointer) != CUDA_OK ||
        bytes > (size_t)((char *)start + draft.bytes - (char *)*pointer) ||
        cuda.allocation_properties(&properties, draft.allocation) != CUDA_OK ||
        properties.location_type != CUDA_LOCATION_DEVICE ||
        cuda.granularity(&draft.page_bytes, &properties, 0) != CUDA_OK) {
        cuda.release(draft.allocation);
        return COMM_SUCCESS;
    }
    draft.device = properties.device;
    draft.is_for_fabric = properties.handle_types & CUDA_HANDLE_FABRIC;
    COMM_TRY(make(region, map_on_gpu, draft));
    *pointer = (*region)->base + ((char *)*pointer - (char *)start);
    return COMM_SUCCESS;
}

comm_result_t region_share(struct region **region, uint64_t key, int device) {
    pthread_mutex_lock(&lock);
    struct region *found = regions;
    while (found && found->key != key) found = found->next;
    comm_result_t result = found && !is_on_host(device) ? grant(found, device) : COMM_SUCCESS;
    *region = result == COMM_SUCCESS ? found : NULL;
    if (*region) found->references++;
    pthread_mutex_unlock(&lock);
    return result;
}

static int compare_parts(const void *left, const void *right) {
    const struct part *a = left, *b = right;
    return a->offset < b->offset ? -1 : a->offset > b->offset;
}

static comm_result_t add_part(struct region *region, struct part wanted, char **base) {
    struct part *part;
    COMM_TRY(SYSTEM_ALLOCATE(part, 1));
    *part = wanted;
    comm_result_t result = map_file(region->descriptor, part->offset, part->bytes, &part->base);
    if (result == COMM_SUCCESS && !tsearch(part, &region->parts, compare_parts))
        result = system_out_of_memory(1, sizeof *part);
    if (result == COMM_SUCCESS)
        *base = part->base;
    else
        free_part(part);
    return result;
}

comm_result_t region_map_part(struct region *region, size_t offset, size_t bytes, char **base) {
    struct part wanted = {offset, bytes, NULL};
    pthread_mutex_lock(&lock);
    struct part **found = tfind(&wanted, &region->parts, compare_parts);
    if (found) *base = (*found)->base;
    comm_result_t result = found ? COMM_SUCCESS : add_part(region, wanted, base);
    pthread_mutex_unlock(&lock);
    return result;
}

/* A refusal leaves the memory good for its owner: a GPU may have too many peers already. */
void region_open_to_peers(struct region *region) {
    int count = 0;
    if (region->mapped) cuda.device_count(&count);
    for (int device = 0; device < count; device++) {
        int capable = 0;
        if (device != region->device) cuda.device_can_access_peer(&capable, device, region->device);
        if (capable && grant(region, device) != COMM_SUCCESS)
            log_info(NO_RANK, "GPU %d cannot use an allocation of GPU %d: %s", device,
                     region->device, error_message());
    }
}

comm_result_t region_export_allocation(cuda_allocation_t allocation, int *descriptor) {
    int exported;
    CUDA_TRY(export_handle, &exported, allocation, CUDA_HANDLE_DESCRIPTOR, 0);
    fcntl(exported, F_SETFD, FD_CLOEXEC);
    *descriptor = exported;
    return COMM_SUCCESS;
}

comm_result_t region_export(struct region *region, int *descriptor) {
    pthread_mutex_lock(&lock);
    comm_result_t result = region->descriptor < 0
                               ? region_export_allocation(region->allocation, &region->descriptor)
                               : COMM_SUCCESS;
    *descriptor = region->descriptor;
    pthread_mutex_unlock(&lock);
    return result;
}

comm_result_t region_export_once(struct region *region, int *descriptor) {
    if (!is_on_host(region->device))
        return region_export_allocation(region->allocation, descriptor);
    *descriptor = fcntl(region->descriptor, F_DUPFD_CLOEXEC, 0);
    return *descriptor < 0 ? error_from_errno("cannot share memory") : COMM_SUCCESS;
}

comm_result_t region_export_to_fabric(const struct region *region,
                                      struct cuda_fabric_handle *handle) {
    if (!gpu_attribute(region->device, CUDA_FABRIC_MEMORY))
        return error_set(COMM_ERROR_CUDA,
                         "CUDA has no fabric handles for the GPU. Update its driver");
    if (!region->is_for_fabric)
        return error_set(COMM_ERROR_ARGUMENT,
                         "other hosts of the NVLink domain cannot map its memory. Allocate it with "
                         "comm_mem_alloc or CU_MEM_HANDLE_TYPE_FABRIC, or set COMM_MNNVL=0");
    if (cuda_check(region->fabric_refusal, "create") != COMM_SUCCESS)
        return error_set(COMM_ERROR_CUDA,
                         "%s. Give the process an IMEX channel in /dev/nvidia-caps-imex-channels",
                         error_message());
    if (CUDA_CALL(export_handle, handle, region->allocation, CUDA_HANDLE_FABRIC, 0) == COMM_SUCCESS)
        return COMM_SUCCESS;
    return error_set(COMM_ERROR_CUDA, "%s. Check the IMEX daemon with `nvidia-imex-ctl -N`",
                     error_message());
}

void region_give_to_user(struct region *region, const struct gpu *gpu) {
    pthread_mutex_lock(&lock);
    region->for_user = true;
    region->user_gpu = *gpu;
    pthread_mutex_unlock(&lock);
}

struct region *region_take_from_user(const void *base, struct gpu *gpu) {
    pthread_mutex_lock(&lock);
    struct region *region = regions;
    while (region && !(region->for_user && region->base == base)) region = region->next;
    if (region) {
        region->for_user = false;
        *gpu = region->user_gpu;
    }
    pthread_mutex_unlock(&lock);
    return region;
}

struct region *region_find(const void *pointer, size_t bytes) {
    pthread_mutex_lock(&lock);
    struct region *region = regions;
    for (; region; region = region->next) {
        size_t offset = (uintptr_t)pointer - (uintptr_t)region->base;
        if (region->for_user && offset < region->bytes && bytes <= region->bytes - offset) break;
    }
    if (region) region->references++;
    pthread_mutex_unlock(&lock);
    return region;
}

void region_release(struct region *region) {
    if (!region) return;
    pthread_mutex_lock(&lock);
    bool last = --region->references == 0;
    if (last) {
        struct region **at = &regions;
        while (*at != region) at = &(*at)->next;
        *at = region->next;
    }
    pthread_mutex_unlock(&lock);
    if (!last) return;
    unmake(region);
    free(region);
}
