/* Divides ranks into groups, such as hosts or NVLink domains. */
#ifndef COMM_TOPOLOGY_GROUPING_H
#define COMM_TOPOLOGY_GROUPING_H

#include "comm.h"
#include <stdint.h>

/* Groups are numbered in the order of their lowest ranks. */
struct grouping {
    int count;
    int largest, smallest; /* in ranks */
    int *of;               /* by rank: its group */
    int *index;            /* by rank: its place among the ranks of its group */
    int *members;          /* all ranks, by group and then by rank */
    int *start;            /* Group g has members[start[g]] up to members[start[g + 1]]. */
};

/* Puts the ranks with equal `keys` together. `grouping` starts zeroed, and is to be freed whatever
 * the result. */
comm_result_t grouping_create(struct grouping *grouping, const uint64_t *keys, int nranks);
void grouping_free(struct grouping *grouping);

static inline int grouping_size(const struct grouping *grouping, int group) {
    return grouping->start[group + 1] - grouping->start[group];
}

static inline const int *grouping_ranks(const struct grouping *grouping, int group) {
    return grouping->members + grouping->start[group];
}

#endif
