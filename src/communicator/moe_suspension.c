#include "communicator/moe_suspension.h"
#include "engine/moe/layout.h"
#include <stdlib.h>

/* Holds the one at `index` if it exists and has a bit in `among`, and else gives NULL. */
static struct window *hold(struct moe_list *list, struct windows *windows, uint64_t among,
                           int index) {
    struct window *window = NULL;
    comm_window_t handle = list->handles[index];
    if (among >> index & 1 && handle && windows_hold(windows, handle, &window) != COMM_SUCCESS)
        atomic_compare_exchange_strong(&list->handles[index], &handle, NULL);
    return window;
}

static char *own_part(const struct windows *windows, const struct window *window) {
    return windows_peer_pointer(windows, window, one_sided_member(&windows->one_sided)->rank);
}

/* Keeps the bits that all ranks have. */
static comm_result_t agree(const struct voter *voter, comm_result_t result, uint64_t *bits) {
    uint64_t *all;
    result = vote_and_gather(voter, result, bits, sizeof *bits, &all);
    for (int rank = 0; rank < voter->nranks && result == COMM_SUCCESS; rank++) *bits &= all[rank];
    free(all);
    return result;
}

comm_result_t moe_list_save(struct moe_list *list, struct windows *windows,
                            const struct voter *voter) {
    comm_result_t result = COMM_SUCCESS;
    list->saved = 0;
    for (int index = 0; index < MOE_MAX_OBJECTS && result == COMM_SUCCESS; index++) {
        struct window *window = hold(list, windows, ~0ULL, index);
        if (!window) continue;
        struct moe_record *record = moe_record_of(window->moe);
        if (!record->is_released && !window->is_exposed) {
            result = one_sided_write(&windows->one_sided, record->start, own_part(windows, window),
                                     window->moe->window.experts);
            list->saved |= (uint64_t)!record->start->sent << index;
        }
        windows_drop(window);
    }
    return windows->one_sided.is_open ? agree(voter, result, &list->saved) : result;
}

void moe_list_release_memory(struct moe_list *list, struct windows *windows) {
    for (int index = 0; index < MOE_MAX_OBJECTS; index++) {
        struct window *window = hold(list, windows, list->saved, index);
        if (!window) continue;
        segments_release_memory(one_sided_member(&windows->one_sided), window->segment);
        moe_record_of(window->moe)->is_released = true;
        windows_drop(window);
    }
}

static comm_result_t restore(struct windows *windows, const struct voter *voter,
                             struct window *window) {
    struct moe_record *record = moe_record_of(window->moe);
    COMM_TRY(
        segments_restore_memory(one_sided_member(&windows->one_sided), voter, window->segment));
    record->is_released = false;
    return vote(voter, one_sided_write(&windows->one_sided, own_part(windows, window),
                                       record->start, window->moe->window.experts));
}

comm_result_t moe_list_restore_memory(struct moe_list *list, struct windows *windows,
                                      const struct voter *voter) {
    if (!list->saved) return COMM_SUCCESS;
    struct window *held[MOE_MAX_OBJECTS];
    uint64_t existing = 0;
    for (int index = 0; index < MOE_MAX_OBJECTS; index++) {
        held[index] = hold(list, windows, list->saved, index);
        existing |= (uint64_t)(held[index] != NULL) << index;
    }
    comm_result_t result = agree(voter, COMM_SUCCESS, &existing);
    for (int index = 0; index < MOE_MAX_OBJECTS; index++) {
        if (!held[index]) continue;
        if (result == COMM_SUCCESS && existing >> index & 1)
            result = restore(windows, voter, held[index]);
        windows_drop(held[index]);
    }
    return result;
}

size_t moe_list_bytes(struct moe_list *list, struct windows *windows) {
    size_t bytes = 0;
    for (int index = 0; index < MOE_MAX_OBJECTS; index++) {
        struct window *window = hold(list, windows, ~0ULL, index);
        if (!window) continue;
        if (!window->is_exposed) bytes += window->segment->own->bytes;
        windows_drop(window);
    }
    return bytes;
}
