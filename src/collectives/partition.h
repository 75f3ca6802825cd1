/* Partitions arrays into chunks and pieces, and assigns the pieces to channels. All ranks arrive at
 * the same partition. */
#ifndef COMM_COLLECTIVES_PARTITION_H
#define COMM_COLLECTIVES_PARTITION_H

#include "collectives/algorithms.h"
#include "collectives/transfer.h"

enum { PIECE_ALIGNMENT = 16 }; /* Chunks and pieces start on multiples of this, as elements do. */

/* The longest piece that a variant can move, or zero if it cannot run on this plan. */
uint32_t partition_piece_limit(const struct plan *plan, struct variant variant);

/* Fills in the fields of `work` that are the same on every rank. The caller has set its kind, type,
 * root, scaling and total_bytes. The work gets no more than `channel_limit` channels. */
void partition_work(struct work *work, const struct plan *plan, struct variant variant,
                    int channel_limit);

/* The most thread blocks that may run a work that has been partitioned. */
int partition_blocks(const struct work *work, const struct plan *plan);

/* Whether every rank can map the buffers of every other. */
bool partition_allows_zero_copy(const struct plan *plan);

/* The first limit is on the memory of a rank's links for an all-to-all between hosts. A transfer of
 * at least `long_bytes` gets further links. Tests lower both, so that a few ranks get the links
 * that thousands would. */
extern struct transfer_limits { uint64_t all_to_all_bytes, long_bytes; } partition_transfer_limits;

/* The size of the link to `peer` on one of the channels for sends and receives, which count from
 * zero. */
struct fifo_size partition_transfer_link(const struct plan *plan, int rank, int peer, int channel);

/* Completes `transfer`, whose peer and bytes are set. Both ends get the same partition. */
void partition_transfer(struct transfer *transfer, const struct plan *plan, int rank);

#endif
