#include "topology/grouping.h"
#include "base/error.h"
#include "base/system.h"
#include <stdlib.h>
#include <sys/param.h>

static int compare_keys(const void *left, const void *right, void *context) {
    const uint64_t *keys = context;
    int a = *(const int *)left, b = *(const int *)right;
    if (keys[a] == keys[b]) return a - b;
    return keys[a] < keys[b] ? -1 : 1;
}

comm_result_t grouping_create(struct grouping *grouping, const uint64_t *keys, int nranks) {
    COMM_TRY(SYSTEM_ALLOCATE(grouping->of, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(grouping->index, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(grouping->members, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(grouping->start, nranks + 1));
    int *of = grouping->of, *members = grouping->members, *start = grouping->start;

    /* Keys may be random, so groups are numbered by rank: `of` first names the lowest one. */
    for (int rank = 0; rank < nranks; rank++) members[rank] = rank;
    qsort_r(members, nranks, sizeof *members, compare_keys, (void *)keys);
    for (int i = 0, first = 0; i < nranks; i++) {
        if (keys[members[i]] != keys[members[first]]) first = i;
        of[members[i]] = members[first];
        grouping->index[members[i]] = i - first;
    }
    for (int rank = 0; rank < nranks; rank++) {
        of[rank] = of[rank] == rank ? grouping->count++ : of[of[rank]];
        start[of[rank] + 1]++;
    }
    grouping->smallest = nranks;
    for (int group = 0; group < grouping->count; group++) {
        grouping->largest = MAX(grouping->largest, start[group + 1]);
        grouping->smallest = MIN(grouping->smallest, start[group + 1]);
        start[group + 1] += start[group];
    }
    for (int rank = 0; rank < nranks; rank++)
        members[start[of[rank]] + grouping->index[rank]] = rank;
    return COMM_SUCCESS;
}

void grouping_free(struct grouping *grouping) {
    free(grouping->of);
    free(grouping->index);
    free(grouping->members);
    free(grouping->start);
}
