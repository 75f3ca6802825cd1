#include "transport/staging.h"
#include "base/system.h"
#include "device/resident.h"
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { CONTROL_BYTES = 4096, LATER_POOL_BYTES = 12 << 20 };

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

comm_result_t staging_reserve(struct staging *staging, size_t bytes) {
    if (!staging->gpu_direct || bytes == 0) return COMM_SUCCESS;
    staging_close(staging);
    COMM_TRY(region_create(&staging->pool, bytes, staging->gpu->device));
    staging->gpu_bytes += staging->pool->bytes;
    return COMM_SUCCESS;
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

static comm_result_t place_on_gpu(struct staging *staging, struct staged_link *staged,
                                  size_t bytes) {
    if (!staging->pool || staging->pool_used + bytes > staging->pool->bytes)
        COMM_TRY(staging_reserve(staging, MAX(bytes, LATER_POOL_BYTES)));
    COMM_TRY(region_share(&staged->gpu_memory, staging->pool->key, staging->gpu->device));
    struct network_link *link = &staged->link;
    link->end.payload = staging->pool->base + staging->pool_used;
    link->payload_on_gpu = true;
    link->dma_buf_owner = &link->payload_dma_buf;
    staging->pool_used += bytes;
    return export_payload(staging, link);
}

comm_result_t staging_add(struct staging *staging, struct staged_link **list,
                          struct network_link link) {
    struct staged_link *staged;
    COMM_TRY(SYSTEM_ALLOCATE(staged, 1));
    size_t bytes = staging_bytes(staging, link.size);
    link.payload_dma_buf = -1;
    link.labelled = is_labelled(staging);
    *staged = (struct staged_link){.next = *list,
                                   .link = link,
                                   .host_bytes = CONTROL_BYTES + (staging->gpu_direct ? 0 : bytes)};
    if (staging->takes_user_buffers) staged->link.user_buffers = &staged->user_buffers;
    *list = staged;
    void *memory;
    COMM_TRY(resident_allocate(staging->gpu, staged->host_bytes, &memory));
    struct fifo_control *control = memory;
    staged->link.end = (struct fifo_end){control, (char *)memory + CONTROL_BYTES, &control->credit};
    return staging->gpu_direct ? place_on_gpu(staging, staged, bytes) : COMM_SUCCESS;
}

void staging_release_memory(const struct staging *staging, struct staged_link *list) {
    for (struct staged_link *staged = list; staged; staged = staged->next) {
        if (staged->link.payload_dma_buf >= 0) close(staged->link.payload_dma_buf);
        staged->link.payload_dma_buf = -1;
        region_release_memory(staged->gpu_memory);
    }
    region_release_memory(staging->pool);
}

comm_result_t staging_restore_memory(const struct staging *staging, struct staged_link *list) {
    for (struct staged_link *staged = list; staged; staged = staged->next) {
        memset(staged->link.end.control, 0, CONTROL_BYTES);
        COMM_TRY(region_restore_memory(staged->gpu_memory));
        if (staged->gpu_memory) COMM_TRY(export_payload(staging, &staged->link));
    }
    return region_restore_memory(staging->pool);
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
    region_release(staging->pool);
    staging->pool = NULL;
    staging->pool_used = 0;
}
