/* Maps regions a second time, at addresses that the caller chooses. */
#include "base/error.h"
#include "device/region.h"
#include <sys/mman.h>

enum { RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

comm_result_t region_reserve(char **base, size_t bytes, int device) {
    if (device != COMM_DEVICE_HOST) return CUDA_CALL(reserve, (void **)base, bytes, 0, NULL, 0);
    *base = mmap(NULL, bytes, PROT_NONE, RESERVED, -1, 0);
    if (*base != MAP_FAILED) return COMM_SUCCESS;
    return error_from_errno("cannot reserve %zu bytes of addresses", bytes);
}

void region_unreserve(char *base, size_t bytes, int device) {
    if (device == COMM_DEVICE_HOST)
        munmap(base, bytes);
    else
        cuda.unreserve(base, bytes);
}

comm_result_t region_map_alias(const struct region *region, char *at, int device) {
    if (device == COMM_DEVICE_HOST) {
        void *mapped = mmap(at, region->bytes, PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_FIXED | MAP_NORESERVE, region->descriptor, 0);
        if (mapped != MAP_FAILED) return COMM_SUCCESS;
        return error_from_errno("cannot map %zu bytes of shared memory", region->bytes);
    }
    CUDA_TRY(map, at, region->bytes, 0, region->allocation, 0);
    struct cuda_access access = {CUDA_LOCATION_DEVICE, device, CUDA_ACCESS_READ_WRITE};
    comm_result_t result = CUDA_CALL(set_access, at, region->bytes, &access, 1);
    if (result != COMM_SUCCESS) cuda.unmap(at, region->bytes);
    return result;
}

/* On the host, the addresses must stay reserved. */
void region_unmap_alias(char *at, size_t bytes, int device) {
    if (device == COMM_DEVICE_HOST)
        (void)mmap(at, bytes, PROT_NONE, RESERVED | MAP_FIXED, -1, 0);
    else
        cuda.unmap(at, bytes);
}
