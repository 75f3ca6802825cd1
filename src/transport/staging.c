#include "transport/staging.h"
#include "base/log.h"
#include "base/system.h"
#include "device/resident.h"
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { CONTROL_BYTES = 4096, LATER_POOL_BYTES = 12 << 20, FORWARDER_POOL_BYTES = 6 << 20 };
enum { POOL_COUNT = 1 + PLAN_MAX_RAILS };

static bool uses_dma_buf(const struct gpu *gpu, const struct network *network) {
    return network_takes_dma_buf(network) && gpu_attribute(gpu->device, CUDA_DMA_BUF);
}

bool staging_offers_gpu_direct(const struct gpu *gpu, const struct network *network) {
    return gpu->context && (uses_dma_buf(gpu, network) || network_takes_gpu_pointer(network));
}

/* Only kernels know of labels. */
static bool is_labelled(const struct staging *staging) {
    return staging->gpu->context && network_prefers_labels(staging->network);
}

size_t staging_bytes(const struct staging *staging, struct fifo_size size) {
    return roundup((size_t)size.depth * fifo_stride(size.slot_bytes, is_labelled(staging)),
                   (size_t)getpagesize());
}

/* The links in the old region keep it alive. */
static comm_result_t renew_pool(struct staging *staging, struct staging_pool *pool, size_t bytes,
                                int device) {
    region_release(pool->region);
    *pool = (struct staging_pool){0};
    COMM_TRY(region_create(&pool->region, bytes, device));
    staging->gpu_bytes += pool->region->bytes;
    return COMM_SUCCESS;
}

comm_result_t staging_reserve(struct staging *staging, size_t bytes) {
    if (!staging->gpu_direct || bytes == 0) return COMM_SUCCESS;
    return renew_pool(staging, staging->pools, bytes, staging->gpu->device);
}

/* By default the dma-buf of a GPU with C2C leads through the processor. A NIC on the GPU's own
 * switch has a shorter way, if the driver knows of it. */
comm_result_t staging_export_dma_buf(int *dma_buf, const struct gpu *gpu, void *memory,
                                     size_t bytes) {
    if (gpu->facts && gpu->facts->has_c2c && gpu->facts->nics.path == PATH_PCIE_SWITCH &&
        cuda.export_range(dma_buf, memory, bytes, CUDA_RANGE_DMA_BUF, CUDA_DMA_BUF_OVER_PCIE) ==
            CUDA_OK)
        return COMM_SUCCESS;
    return CUDA_CALL(export_range, dma_buf, memory, bytes, CUDA_RANGE_DMA_BUF, 0);
}

static comm_result_t export_payload(const struct staging *staging, struct network_link *link) {
    if (!uses_dma_buf(staging->gpu, staging->network)) return COMM_SUCCESS;
    return staging_export_dma_buf(&link->payload_dma_buf, staging->gpu, link->end.payload,
                                  staging_bytes(staging, link->size));
}

static bool has_room(const struct staging_pool *pool, size_t bytes) {
    return pool->region && pool->used + bytes <= pool->region->bytes;
}

/* Gives NULL if the forwarder's GPU is full, since host memory will do for a link. */
static struct staging_pool *find_forwarder_pool(struct staging *staging, int forwarder,
                                                size_t bytes) {
    const struct placement *placement = staging->placement;
    int local = placement->plan->hosts.index[forwarder];
    struct staging_pool *pool = &staging->pools[1 + local];
    if (has_room(pool, bytes) || renew_pool(staging, pool, MAX(bytes, FORWARDER_POOL_BYTES),
                                            placement->forwarders[local].device) == COMM_SUCCESS)
        return pool;
    log_info(placement->rank, "a link by the NIC of rank %d passes through host memory: %s",
             forwarder, error_message());
    return NULL;
}

/* Gives a pool with room for the link's payload, or NULL for host memory. */
static comm_result_t find_pool(struct staging_pool **pool, struct staging *staging,
                               struct network_link *link, size_t bytes) {
    *pool = staging->gpu_direct ? staging->pools : NULL;
    if (*pool && staging->placement) {
        placement_route(staging->placement, link);
        int holder = placement_choose_holder(staging->placement, link);
        if (holder != staging->placement->rank)
            *pool = holder == NO_RANK ? NULL : find_forwarder_pool(staging, holder, bytes);
    }
    if (!*pool || has_room(*pool, bytes)) return COMM_SUCCESS;
    return staging_reserve(staging, MAX(bytes, LATER_POOL_BYTES));
}

/* Sharing a forwarder's region also lets the rank's own GPU write to it. */
static comm_result_t place_on_gpu(const struct staging *staging, struct staging_pool *pool,
                                  struct staged_link *staged, size_t bytes) {
    COMM_TRY(region_share(&staged->gpu_memory, pool->region->key, staging->gpu->device));
    struct network_link *link = &staged->link;
    link->end.payload = pool->region->base + pool->used;
    link->payload_on_gpu = true;
    link->dma_buf_owner = &link->payload_dma_buf;
    pool->used += bytes;
    return export_payload(staging, link);
}

comm_result_t staging_add(struct staging *staging, struct staged_link **list,
                          struct network_link link) {
    struct staged_link *staged;
    struct staging_pool *pool;
    size_t bytes = staging_bytes(staging, link.size);
    COMM_TRY(find_pool(&pool, staging, &link, bytes));
    COMM_TRY(SYSTEM_ALLOCATE(staged, 1));
    link.payload_dma_buf = -1;
    link.labelled = is_labelled(staging);
    *staged = (struct staged_link){
        .next = *list, .link = link, .host_bytes = CONTROL_BYTES + (pool ? 0 : bytes)};
    if (staging->takes_user_buffers) staged->link.user_buffers = &staged->user_buffers;
    *list = staged;
    void *memory;
    COMM_TRY(resident_allocate(staging->gpu, staged->host_bytes, &memory));
    struct fifo_control *control = memory;
    staged->link.end = (struct fifo_end){control, (char *)memory + CONTROL_BYTES, &control->credit};
    return pool ? place_on_gpu(staging, pool, staged, bytes) : COMM_SUCCESS;
}

void staging_release_memory(const struct staging *staging, struct staged_link *list) {
    for (struct staged_link *staged = list; staged; staged = staged->next) {
        if (staged->link.payload_dma_buf >= 0) close(staged->link.payload_dma_buf);
        staged->link.payload_dma_buf = -1;
        region_release_memory(staged->gpu_memory);
    }
    for (int i = 0; i < POOL_COUNT; i++) region_release_memory(staging->pools[i].region);
}

comm_result_t staging_restore_memory(const struct staging *staging, struct staged_link *list) {
    for (struct staged_link *staged = list; staged; staged = staged->next) {
        memset(staged->link.end.control, 0, CONTROL_BYTES);
        COMM_TRY(region_restore_memory(staged->gpu_memory));
        if (staged->gpu_memory) COMM_TRY(export_payload(staging, &staged->link));
    }
    for (int i = 0; i < POOL_COUNT; i++) COMM_TRY(region_restore_memory(staging->pools[i].region));
    return COMM_SUCCESS;
}

void staging_free_links(const struct staging *staging, struct staged_link **list) {
    for (struct staged_link *staged; (staged = *list); free(staged)) {
        *list = staged->next;
        if (staged->link.payload_dma_buf >= 0) close(staged->link.payload_dma_buf);
        region_release(staged->gpu_memory);
        resident_free(staging->gpu, staged->link.end.control, staged->host_bytes);
    }
}

void staging_close(struct staging *staging) {
    for (int i = 0; i < POOL_COUNT; i++) region_release(staging->pools[i].region);
    memset(staging->pools, 0, sizeof staging->pools);
}
