/* Links in host memory, which GPUs reach across PCIe.
 *
 * The ranks of a host share one sparse segment with a small area for each rank and two inboxes
 * for each pair. A rank maps, and on a GPU pins, only the pairs that it uses. */
#ifndef COMM_TRANSPORT_SHM_H
#define COMM_TRANSPORT_SHM_H

#include "transport/local.h"

enum { SHM_RANK_AREA_BYTES = 4096 };

struct shm {
    struct region *segment;
    char *rank_areas;
    struct shm_pair {
        void *inboxes[2]; /* The index is `sending`: this rank's inbox, then the peer's. */
        size_t bytes[2];
    } * pinned; /* A GPU's rank has one for each index on the host. Otherwise it is NULL. */
    int pinned_count;
    size_t inbox_bytes; /* Each inbox has this much room in the segment. */
};

/* Called by every rank. */
comm_result_t shm_attach(struct shm *shm, const struct member *me);
void shm_detach(struct shm *shm, const struct gpu *gpu);

/* Gives one end of a link. On a GPU, only kernels may use its addresses. */
comm_result_t shm_end(const struct shm *shm, const struct member *me, int peer, int channel,
                      bool sending, struct fifo_end *end);

/* Gives the area of `rank`, of this host: zeroed memory that it writes and the others read. */
void *shm_rank_area(const struct shm *shm, const struct member *me, int rank);

#endif
