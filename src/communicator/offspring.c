#include "communicator/offspring.h"
#include "base/system.h"
#include <string.h>
#include <sys/param.h>

static struct assembly assembly_for(const struct descent *descent, comm_t child) {
    comm_t parent = descent->parent;
    return (struct assembly){.stays = descent->stays,
                             .finds_lost = descent->finds_lost,
                             .needs_health = descent->kind == DESCENT_GROW,
                             .aborted = {&parent->aborted, &(child ? child : parent)->aborted},
                             .doom = {.rank = parent->rank, .roster = &parent->roster}};
}

static comm_result_t confirm(comm_t parent, comm_t child, comm_result_t result) {
    failure_raise(&child->failure, result); /* which ends the other ranks' inits too */
    return bootstrap_confirm(parent->peers, result == COMM_SUCCESS);
}

/* ---- Split ---- */

struct split_entry {
    int32_t color, key;
    comm_unique_id_t id; /* from each new rank 0 */
};

/* Numbers the child, and gives the old rank of its rank 0. */
static int place_child(const struct descent *split, comm_t child, const struct split_entry *all) {
    int leader = -1, rank = 0;
    for (int old = 0; old < split->parent->nranks; old++) {
        if (all[old].color != split->color) continue;
        child->nranks++;
        rank +=
            all[old].key < split->key || (all[old].key == split->key && old < split->parent->rank);
        if (leader < 0 || all[old].key < all[leader].key) leader = old;
    }
    child->rank = child->failure.rank = rank;
    return leader;
}

static comm_result_t exchange_colors(const struct descent *split, comm_t child,
                                     comm_unique_id_t *id, struct bootstrap *peers,
                                     struct split_entry *all) {
    comm_t parent = split->parent;
    all[parent->rank] = (struct split_entry){.color = split->color, .key = split->key};
    COMM_TRY(bootstrap_all_gather(peers, all, sizeof *all));
    int leader = child ? place_child(split, child, all) : -1;
    if (leader == parent->rank) {
        COMM_TRY(bootstrap_open_id(id, &parent->settings));
        all[leader].id = *id;
    }
    COMM_TRY(bootstrap_all_gather(peers, all, sizeof *all));
    if (leader >= 0) *id = all[leader].id;
    return COMM_SUCCESS;
}

/* A rank that fails here breaks `peers`, or the others would wait for it. */
static comm_result_t settle_split(const struct descent *split, comm_t child, comm_unique_id_t *id,
                                  struct bootstrap *peers, struct failure *failure) {
    struct split_entry *all;
    comm_result_t result = SYSTEM_ALLOCATE(all, split->parent->nranks);
    if (result == COMM_SUCCESS) result = exchange_colors(split, child, id, peers, all);
    free(all);
    return result == COMM_SUCCESS ? result : failure_raise(failure, result);
}

/* The parent's ties carry no more gathers, so the ranks first meet anew, as if to shrink by none.
 */
static comm_result_t split_revoked(const struct descent *split, comm_t child,
                                   struct entrance *entrance) {
    comm_t parent = split->parent;
    struct assembly assembly = assembly_for(split, child);
    COMM_TRY(bootstrap_assemble(parent->peers, &assembly));
    struct journal journal = {0};
    struct failure failure = {.rank = parent->rank, .roster = &parent->roster};
    struct bootstrap *peers;
    comm_result_t result = bootstrap_join(
        &peers, &assembly.id, parent->rank, parent->nranks, COMM_SUCCESS,
        &(struct bootstrap_owner){&parent->settings, &failure, &journal, &assembly.doom, NULL});
    result = bootstrap_confirm(parent->peers, result == COMM_SUCCESS);
    if (result == COMM_SUCCESS) result = settle_split(split, child, &entrance->id, peers, &failure);
    if (result == COMM_SUCCESS && child) result = join_communicator(child, entrance, &failure);
    bootstrap_leave(peers);
    return result;
}

/* ---- Shrink ---- */

/* Kernels that a revoke has released end at once, unless other work is ahead of them. */
enum { RELEASED_KERNELS_MS = 200 };

static comm_result_t find_least_finished(comm_t parent, comm_t child, uint64_t *least) {
    uint64_t *counts;
    COMM_TRY(SYSTEM_ALLOCATE(counts, child->nranks));
    *least = counts[child->rank] = communicator_count_finished(parent, RELEASED_KERNELS_MS);
    comm_result_t result = bootstrap_all_gather(child->peers, counts, sizeof *counts);
    for (int rank = 0; rank < child->nranks; rank++) *least = MIN(*least, counts[rank]);
    free(counts);
    return result;
}

static comm_result_t shrink(const struct descent *descent, comm_t child,
                            struct entrance *entrance) {
    comm_t parent = descent->parent;
    struct assembly assembly = assembly_for(descent, child);
    COMM_TRY(bootstrap_assemble(parent->peers, &assembly));
    entrance->id = assembly.id;
    for (int old = 0; old < parent->nranks; old++) {
        if (old == parent->rank) child->rank = child->failure.rank = child->nranks;
        child->nranks += assembly.stays[old] != 0;
    }
    uint64_t finished = 0;
    comm_result_t result = join_communicator(child, entrance, &assembly.doom);
    if (result == COMM_SUCCESS) result = find_least_finished(parent, child, &finished);
    COMM_TRY(confirm(parent, child, result));
    parent->finished_on_all = finished + 1;
    return COMM_SUCCESS;
}

/* ---- Grow ---- */

struct grow_entry {
    int32_t nranks;
    comm_unique_id_t made, passed; /* zeros if there is none */
};

static bool ids_equal(const comm_unique_id_t *a, const comm_unique_id_t *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

static bool is_id(const comm_unique_id_t *id) { return !ids_equal(id, &(comm_unique_id_t){0}); }

comm_result_t offspring_invite(comm_t comm, comm_unique_id_t *id) {
    COMM_TRY(bootstrap_open_id(id, &comm->settings));
    bootstrap_cancel_id(&comm->grow_id, "a newer id has replaced this one");
    comm->grow_id = *id;
    return COMM_SUCCESS;
}

/* All ranks judge the same entries, and so come to the same result. */
static comm_result_t choose_grow_id(const struct grow_entry *all, int count, comm_unique_id_t *id) {
    int passer = NO_RANK, maker = NO_RANK;
    for (int rank = 0; rank < count; rank++) {
        if (all[rank].nranks != all[0].nranks)
            return error_set(COMM_ERROR_USAGE, "rank 0 grows to %d ranks, but rank %d to %d",
                             all[0].nranks, rank, all[rank].nranks);
        if (!is_id(&all[rank].passed)) continue;
        if (passer != NO_RANK && !ids_equal(&all[rank].passed, &all[passer].passed))
            return error_set(COMM_ERROR_USAGE, "rank %d and rank %d grow with different ids",
                             passer, rank);
        passer = rank;
    }
    for (int rank = 0; rank < count; rank++) {
        const comm_unique_id_t *made = &all[rank].made;
        if (!is_id(made) || (passer != NO_RANK && !ids_equal(made, &all[passer].passed))) continue;
        if (maker != NO_RANK)
            return error_set(COMM_ERROR_USAGE,
                             "rank %d and rank %d have both made an id to grow with. Pass the one "
                             "that the newcomers have.",
                             maker, rank);
        maker = rank;
    }
    if (maker == NO_RANK)
        return error_set(COMM_ERROR_USAGE,
                         "no rank of the communicator has made %s id to grow with. Each grow needs "
                         "a new one from comm_get_grow_id.",
                         passer == NO_RANK ? "an" : "this");
    *id = all[maker].made;
    return COMM_SUCCESS;
}

static comm_result_t settle_grow(comm_t parent, comm_t child, comm_unique_id_t *id) {
    struct grow_entry *all, own = {child->nranks, parent->grow_id, *id};
    parent->grow_id = *id = (comm_unique_id_t){0};
    comm_result_t result = failure_raise(&parent->failure, SYSTEM_ALLOCATE(all, parent->nranks));
    if (result == COMM_SUCCESS) {
        all[parent->rank] = own;
        result = bootstrap_all_gather(parent->peers, all, sizeof *all);
    }
    if (result == COMM_SUCCESS) result = choose_grow_id(all, parent->nranks, id);
    free(all);
    if (!ids_equal(&own.made, id))
        bootstrap_cancel_id(&own.made, result ? error_message() : "the ranks grew with another id");
    return result;
}

/* Newcomers have no say in the confirmation, so the init of one may succeed in vain. */
static comm_result_t grow(const struct descent *descent, comm_t child, struct entrance *entrance) {
    comm_t parent = descent->parent;
    COMM_TRY(settle_grow(parent, child, &entrance->id));
    struct assembly assembly = assembly_for(descent, child);
    comm_result_t result = bootstrap_assemble(parent->peers, &assembly);
    if (result == COMM_SUCCESS)
        result = confirm(parent, child, join_communicator(child, entrance, &assembly.doom));
    if (result == COMM_SUCCESS) return result;
    bootstrap_cancel_id(&entrance->id, error_message());
    if (child->peers) bootstrap_leave_out(child->peers);
    return result;
}

/* ---- All three ---- */

comm_result_t offspring_create(const struct descent *descent, comm_t child,
                               struct entrance *entrance) {
    comm_t parent = descent->parent;
    while (parent->descents_settled < descent->turn) system_sleep_us(100);
    comm_result_t result;
    if (descent->kind == DESCENT_SHRINK)
        result = shrink(descent, child, entrance);
    else if (descent->kind == DESCENT_GROW)
        result = grow(descent, child, entrance);
    else if (descent->stays)
        result = split_revoked(descent, child, entrance);
    else
        result = settle_split(descent, child, &entrance->id, parent->peers, &parent->failure);
    parent->descents_settled++;
    if (result != COMM_SUCCESS || !child || descent->stays) return result;
    return join_communicator(child, entrance, &parent->failure);
}
