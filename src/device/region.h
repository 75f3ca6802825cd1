/* Memory that other ranks can map, on a GPU or on the host.
 *
 * Within a process a region is shared by reference, between processes by descriptor, and between
 * the hosts of an NVLink domain by fabric handle. In each case it lives until its last user lets
 * go, so ranks leave in any order with no handshake, and a killed process leaves nothing behind. No
 * call here waits for the device.
 *
 * A GPU without virtual memory management gets plain allocations, which only their own context can
 * reach. Releasing the user's then waits for the device, as freeing any other of theirs does. */
#ifndef COMM_DEVICE_REGION_H
#define COMM_DEVICE_REGION_H

#include "device/gpu.h"

/* In place of a device: host memory that has no `base`, and is mapped by region_map_part. */
enum { REGION_IN_PARTS = -3 };

struct region {
    char *base;
    size_t bytes, page_bytes;
    uint64_t key; /* never zero, and never used again in this process */
    int device;   /* or COMM_DEVICE_HOST, or REGION_IN_PARTS */

    /* The rest is private. */
    struct region *next;
    int references, descriptor;
    cuda_allocation_t allocation;
    void *parts; /* a tree of tsearch */
    bool allocated, mapped, is_plain, for_user, is_for_fabric;
    int fabric_refusal; /* what CUDA answered when it was asked for that */
    struct gpu user_gpu;
    uint64_t granted; /* bit d: device d may use it */
};

/* The region has at least `bytes`. Host memory is zeroed, and takes no room until it is touched. */
comm_result_t region_create(struct region **region, size_t bytes, int device);

/* The same, but a GPU's memory can be exported as a fabric handle too, if CUDA allows that. */
comm_result_t region_create_for_fabric(struct region **region, size_t bytes, int device);

/* What another process has exported. */
struct region_handle {
    int descriptor; /* If it is -1, the fabric handle counts. */
    struct cuda_fabric_handle fabric;
};

/* Maps another process's region for `device`, and takes over the descriptor. */
comm_result_t region_import(struct region **region, struct region_handle handle, size_t bytes,
                            int device);

/* Maps once more an allocation that the program has made with cuMemCreate, and that holds all these
 * bytes. `*pointer` becomes their address in the region, which outlasts the program's mapping.
 * Gives NULL for any other memory. */
comm_result_t region_adopt(struct region **region, void **pointer, size_t bytes);

/* Takes a reference to this process's region `key`, for use from `device`; NULL if it is gone. */
comm_result_t region_share(struct region **region, uint64_t key, int device);

/* Maps whole pages, once for all who share the region and for as long as it lives. Two parts must
 * either be equal or not overlap. */
comm_result_t region_map_part(struct region *region, size_t offset, size_t bytes, char **base);

/* For a region that is not shared yet: lets every GPU that has peer access to its own use it. */
void region_open_to_peers(struct region *region);

/* The descriptor stays the region's. */
comm_result_t region_export(struct region *region, int *descriptor);

/* The descriptor is the caller's, so that the region need not keep one open. */
comm_result_t region_export_once(struct region *region, int *descriptor);

/* The handle is good for as long as the region has its memory. */
comm_result_t region_export_to_fabric(const struct region *region,
                                      struct cuda_fabric_handle *handle);

/* The same for a bare handle of the driver's, such as that of a multicast object. */
comm_result_t region_export_allocation(cuda_allocation_t allocation, int *descriptor);
comm_result_t region_import_allocation(cuda_allocation_t *allocation, struct region_handle handle);

/* Reserves addresses for aliases, for `device` or the host. */
comm_result_t region_reserve(char **base, size_t bytes, int device);
void region_unreserve(char *base, size_t bytes, int device);

/* Maps the whole region once more, at reserved addresses. The alias keeps the memory alive without
 * a reference to the region. */
comm_result_t region_map_alias(const struct region *region, char *at, int device);
void region_unmap_alias(char *at, size_t bytes, int device);

/* The first hands a reference to the user, and stores the context to free it in. The second takes
 * both back, or gives NULL if none of the user's regions starts at `base`. */
void region_give_to_user(struct region *region, const struct gpu *gpu);
struct region *region_take_from_user(const void *base, struct gpu *gpu);

/* A reference to the user's region that holds all these bytes, or NULL. */
struct region *region_find(const void *pointer, size_t bytes);

/* Gives a GPU's memory back, for all in this process who share the region, but keeps its addresses.
 * It does nothing to NULL, to a plain allocation, or a second time. */
void region_release_memory(struct region *region);

/* Undoes that, with new memory of any contents. */
comm_result_t region_restore_memory(struct region *region);

/* The same for an imported region. It takes over the descriptor. */
comm_result_t region_restore_from(struct region *region, struct region_handle handle);

static inline size_t region_bytes(const struct region *region) {
    return region ? region->bytes : 0;
}

/* `region` may be NULL. */
void region_release(struct region *region);

#endif
