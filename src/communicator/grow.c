#include "communicator/grow.h"
#include "base/system.h"
#include <string.h>

struct grow_entry {
    int32_t nranks;
    comm_unique_id_t made,
        passed; /* the id that the rank has made, and the one in its call; or zeros */
};

static bool ids_equal(const comm_unique_id_t *a, const comm_unique_id_t *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

static bool is_id(const comm_unique_id_t *id) { return !ids_equal(id, &(comm_unique_id_t){0}); }

comm_result_t grow_create_id(comm_t comm, comm_unique_id_t *id) {
    COMM_TRY(bootstrap_open_id(id, &comm->settings));
    bootstrap_cancel_id(&comm->grow_id, "a newer id has replaced this one");
    comm->grow_id = *id;
    return COMM_SUCCESS;
}

/* All ranks see the same entries, and so come to the same result. */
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

/* Only the parent's ranks confirm the result. So a newcomer's init may succeed although the grow
 * fails, and it is then told that it has been left out. */
static comm_result_t grow(const struct child_request *child_request, comm_t child,
                          struct init_arguments *init) {
    comm_t parent = child_request->parent;
    COMM_TRY(settle_grow(parent, child, &init->id));
    struct membership_change membership_change = child_proposal(child_request, child);
    membership_change.grow_id = &init->id;
    comm_result_t result = bootstrap_agree_membership(parent->peers, &membership_change);
    if (result == COMM_SUCCESS)
        result = child_confirm(parent, child, init_communicator(child, init, NULL));
    if (result == COMM_SUCCESS) return result;
    bootstrap_cancel_id(&init->id, error_message());
    if (child->peers) bootstrap_leave_out(child->peers);
    return result;
}

comm_result_t grow_run(const struct child_request *child_request, comm_t child,
                       struct init_arguments *init) {
    child_await_turn(child_request);
    comm_result_t result = grow(child_request, child, init);
    child_end_turn(child_request);
    return result;
}
