/* Spreads the collectives of a group over the channels, so that they run side by side. All ranks
 * must then group their collectives alike.
 *
 * The calls are taken a dozen at a time, which is what a launch holds. A call's partition and
 * channels follow from its tag and from the calls before it, and never from its buffers. So ranks
 * agree up to the first call or tag in which they differ, whose headers then clash. A rank still
 * starts a new launch wherever its own buffers make a call depend on an earlier one. */
#ifndef COMM_COLLECTIVES_MERGING_H
#define COMM_COLLECTIVES_MERGING_H

#include "collectives/link_plan.h"

enum { MERGED_CALLS = 12, MERGED_CHANNELS = 256 };

/* A call that runs as it would alone has zeros here. */
struct merged_place {
    uint8_t first_channel;
    uint8_t packed; /* In a pack's first call, the number of its calls; see engine/packing.h. */
    uint16_t tag;   /* It stands for the variant, the share of the channels, and the position. */
};

struct merged_batch {
    int size;
    unsigned kinds;                 /* with a bit for each */
    int side_by_side;               /* This many large calls divide the channels between them. */
    uint64_t load[MERGED_CHANNELS]; /* of each channel so far, as bytes */
    bool has_changed;
    struct variant changed; /* that the first call to leave its own has taken */
    bool has_carrier;
    struct variant carrier; /* of the latest call that was too large to ride along with another */
};

/* Such an average relies on its algorithm's sums in float32; see operators_average. */
bool merging_must_keep_algorithm(const struct work *work);

/* The works have been prepared as single calls. */
void merging_begin(struct merged_batch *batch, const struct link_plan *link_plan,
                   const struct work *const *works, int count);

/* Partitions call number `position` of the batch again, and may change its variant. It has been
 * prepared as a single call, and cannot use zero-copy. */
struct merged_place merging_place(struct merged_batch *batch, const struct link_plan *link_plan,
                                  struct work *work, int position);

#endif
