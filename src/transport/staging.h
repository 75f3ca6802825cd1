/* Allocates the staging buffers of links to other hosts, which an engine and the proxy share. */
#ifndef COMM_TRANSPORT_STAGING_H
#define COMM_TRANSPORT_STAGING_H

#include "device/region.h"
#include "transport/placement.h"

struct staged_link {
    struct staged_link *next;
    struct network_link link;
    size_t host_bytes;
    struct user_buffers user_buffers;
    struct region *gpu_memory; /* This region holds its payload, unless it is NULL. */
};

/* A GPU allocates 2 MiB at a time, so links share regions. */
struct staging_pool {
    struct region *region;
    size_t used;
};

/* Starts zeroed, but for the first five fields. */
struct staging {
    const struct gpu *gpu;
    const struct network *network;
    bool gpu_direct; /* Payloads are in GPU memory, and otherwise behind their link's control. */
    /* With GPUDirect, this decides for each link. If it is NULL, all are on the rank's own GPU. */
    const struct placement *placement;
    bool takes_user_buffers; /* Links may use the caller's memory in place of their slots. */

    /* The first is on the rank's own GPU. Those on forwarders follow, by local index. */
    struct staging_pool pools[1 + PLAN_MAX_RAILS];
    size_t gpu_bytes; /* This is the size of all pools so far. */
};

/* Whether the transport and the GPU say that a payload can be in GPU memory. */
bool staging_offers_gpu_direct(const struct gpu *gpu, const struct network *network);

/* Makes a dma-buf of whole pages of GPU memory, for the rank's NICs. */
comm_result_t staging_export_dma_buf(int *dma_buf, const struct gpu *gpu, void *memory,
                                     size_t bytes);

/* Gives the size of a link's payload, in whole pages. */
size_t staging_bytes(const struct staging *staging, struct fifo_size size);

/* Makes room for links with that many bytes in all. */
comm_result_t staging_reserve(struct staging *staging, size_t bytes);

/* Puts a new link at the head of `list`, and may do so on an error too. `link` gives its peer,
 * channel, direction and size. */
comm_result_t staging_add(struct staging *staging, struct staged_link **list,
                          struct network_link link);

/* These free the GPU memory of a list of links, and take it again. The second leaves the links
 * empty. The network must not have them meanwhile. */
void staging_release_memory(const struct staging *staging, struct staged_link *list);
comm_result_t staging_restore_memory(const struct staging *staging, struct staged_link *list);

/* Neither the network nor a kernel may be using them. */
void staging_free_links(const struct staging *staging, struct staged_link **list);
void staging_close(struct staging *staging);

#endif
