#include "communicator/split.h"
#include "base/system.h"

struct split_entry {
    int32_t color, key;
    comm_unique_id_t id; /* set by each rank that becomes a rank 0 */
};

/* Numbers the child, and gives the old rank of its rank 0. */
static int place_child(const struct child_request *split, comm_t child,
                       const struct split_entry *all) {
    int leader = -1, rank = 0;
    for (int old = 0; old < split->parent->nranks; old++) {
        if (all[old].color != split->color) continue;
        child->nranks++;
        rank +=
            all[old].key < split->key || (all[old].key == split->key && old < split->parent->rank);
        if (leader < 0 || all[old].key < all[leader].key) leader = old;
    }
    child->failure.rank = child->rank = rank;
    return leader;
}

static comm_result_t exchange_colors(const struct child_request *split, comm_t child,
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
static comm_result_t settle_split(const struct child_request *split, comm_t child,
                                  comm_unique_id_t *id, struct bootstrap *peers,
                                  struct failure *failure) {
    struct split_entry *all;
    comm_result_t result = SYSTEM_ALLOCATE(all, split->parent->nranks);
    if (result == COMM_SUCCESS) result = exchange_colors(split, child, id, peers, all);
    free(all);
    return result == COMM_SUCCESS ? result : failure_raise(failure, result);
}

/* A revoked parent can run no all-gather, so the ranks first build a new control plane, as a shrink
 * that excludes nobody would.
 */
static comm_result_t split_revoked(const struct child_request *split, comm_t child,
                                   struct init_arguments *init) {
    comm_t parent = split->parent;
    struct failure failure = {.rank = parent->rank, .rank_table = &parent->rank_table};
    struct membership_change membership_change = child_proposal(split, child);
    membership_change.init_failure = &failure;
    COMM_TRY(bootstrap_agree_membership(parent->peers, &membership_change));
    struct journal journal = {0};
    struct bootstrap *peers;
    comm_result_t result = bootstrap_join(
        &peers, &membership_change.id, parent->rank, parent->nranks, COMM_SUCCESS,
        &(struct bootstrap_owner){&parent->settings, &failure, &journal, NULL, NULL});
    result = bootstrap_confirm_membership(parent->peers, result == COMM_SUCCESS);
    if (result == COMM_SUCCESS) result = settle_split(split, child, &init->id, peers, &failure);
    if (result == COMM_SUCCESS && child) result = init_communicator(child, init, &failure);
    bootstrap_leave(peers);
    return result;
}

comm_result_t split_run(const struct child_request *child_request, comm_t child,
                        struct init_arguments *init) {
    comm_t parent = child_request->parent;
    child_await_turn(child_request);
    comm_result_t result = child_request->stays ? split_revoked(child_request, child, init)
                                                : settle_split(child_request, child, &init->id,
                                                               parent->peers, &parent->failure);
    child_end_turn(child_request);
    if (result != COMM_SUCCESS || !child || child_request->stays) return result;
    return init_communicator(child, init, &parent->failure);
}
