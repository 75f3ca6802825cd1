/* Chooses the fastest variant for each collective and size, by the cost model and the tuning file.
 * All ranks choose the same, at init, so that only the chosen variants need links. */
#ifndef COMM_COLLECTIVES_CHOICES_H
#define COMM_COLLECTIVES_CHOICES_H

#include "collectives/cost.h"
#include "collectives/partition.h"
#include "collectives/tuning.h"

/* There are four classes of size to each doubling. The last also takes all larger sizes. */
enum { SIZE_CLASSES = 4 * 34 };

struct multicast_choice {
    uint8_t row; /* It is zero if no row with multicast is chosen. */
    uint16_t blocks;
};

struct choices {
    const struct plan *plan;
    bool allowed[COLLECTIVE_KINDS][MAX_ALGORITHMS][2]; /* The last index is variant.latency. */
    struct variant variants[COLLECTIVE_KINDS][SIZE_CLASSES];
    uint16_t blocks[COLLECTIVE_KINDS][SIZE_CLASSES]; /* a tuning rule's limit, or zero */

    /* These replace the two above for the works that their rows take. */
    struct multicast_choice multicast[COLLECTIVE_KINDS][SIZE_CLASSES];

    /* It is COMM_WIRE_EXACT if the plan can use no other. The variants are those for sums in it. */
    comm_wire_type_t wire_type;
    struct variant wire_variants[COLLECTIVE_KINDS][SIZE_CLASSES];

    /* The most channels that a variant uses at any size for which it is chosen. */
    uint16_t channels[COLLECTIVE_KINDS][MAX_ALGORITHMS][2];
    /* On this many channels, zero-copy and gates need links between all pairs of ranks. */
    int all_pairs_channels;
};

/* `settings` are those that the ranks have agreed on. */
void choices_make(struct choices *choices, const struct plan *plan,
                  const struct settings *settings);

/* `bytes` is the size of the whole array, with the chunks of all ranks. */
struct variant choices_variant(const struct choices *choices, enum kind kind, uint64_t bytes);

/* The time is infinite for a variant that the plan or the settings do not allow. */
float choices_time_us(const struct choices *choices, enum kind kind, struct variant variant,
                      uint64_t bytes);

/* Calls partition_work with the variant that was chosen for the work. With a wire type, that
 * also depends on its type, operator and scaling. */
void choices_partition(const struct choices *choices, struct work *work);

/* The same, but never with a wire type. */
void choices_partition_exactly(const struct choices *choices, struct work *work);

/* Logs the choices for all-reduce at the info level. */
void choices_log(const struct choices *choices, int rank);

#endif
