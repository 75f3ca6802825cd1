#include "control/vote.h"
#include "base/system.h"
#include <stdio.h>
#include <string.h>

struct ballot {
    int32_t result;
    char cause[252];
};

/* A rank without memory breaks the communicator, or the others would wait for it. */
static comm_result_t gather(const struct voter *voter, const void *mine, size_t bytes, void **all) {
    *all = calloc(voter->nranks, bytes);
    if (!*all) return failure_raise(voter->failure, system_out_of_memory(voter->nranks, bytes));
    memcpy((char *)*all + voter->rank * bytes, mine, bytes);
    return bootstrap_all_gather(voter->peers, *all, bytes);
}

comm_result_t vote(const struct voter *voter, comm_result_t own) {
    struct ballot mine = {own, ""};
    if (own != COMM_SUCCESS) snprintf(mine.cause, sizeof mine.cause, "%.251s", error_message());
    void *all;
    comm_result_t result = gather(voter, &mine, sizeof mine, &all);
    const struct ballot *ballots = all;
    for (int rank = 0; rank < voter->nranks && result == COMM_SUCCESS; rank++)
        if (ballots[rank].result != COMM_SUCCESS)
            result = error_set(ballots[rank].result, "rank %d cannot %s: %.251s", rank, voter->verb,
                               ballots[rank].cause);
    free(all);
    return result;
}

comm_result_t vote_and_gather(const struct voter *voter, comm_result_t own, const void *mine,
                              size_t bytes, void *all) {
    void *gathered = NULL;
    comm_result_t result = vote(voter, own);
    if (result == COMM_SUCCESS) result = gather(voter, mine, bytes, &gathered);
    memcpy(all, &gathered, sizeof gathered);
    return result;
}
