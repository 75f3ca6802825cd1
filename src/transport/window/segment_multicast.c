/* Lets the NVSwitch work straight on the allocations of a window. */
#include "base/log.h"
#include "base/system.h"
#include "transport/window/segments.h"

/* Ranks destroy windows at different times, so only some may have found the segment of an earlier
 * one. They then differ in its id. */
struct allocation {
    uint64_t id, bytes;
};

static comm_result_t check_alike(const struct segment *segment, const struct voter *voter) {
    struct allocation mine = {segment->id, segment->own->bytes}, *all;
    comm_result_t result = vote_and_gather(voter, COMM_SUCCESS, &mine, sizeof mine, &all);
    for (int rank = 0; rank < voter->nranks && result == COMM_SUCCESS; rank++)
        if (all[rank].id != mine.id || all[rank].bytes != mine.bytes)
            result = error_set(COMM_ERROR_ARGUMENT, "rank %d's allocation differs", rank);
    free(all);
    return result;
}

comm_result_t segments_bind_multicast(struct segment *segment, const struct member *me,
                                      const struct voter *voter) {
    if (me->link_plan->multicast_channels == 0 || me->plan->nodes.count > 1) return COMM_SUCCESS;
    struct voter binder = *voter;
    binder.verb = "bind it";
    comm_result_t result = check_alike(segment, &binder);
    if (result == COMM_SUCCESS && !segment->has_multicast)
        result = nvls_bind(&segment->multicast, me, &binder, COMM_SUCCESS, segment->own);
    if (result == COMM_SUCCESS)
        segment->has_multicast = true;
    else if (me->rank == 0)
        log_info(me->rank, "NVLS will copy to and from a window, as %s", error_message());
    return failure_check(voter->failure);
}
