#include "communicator/moe_request.h"
#include "base/system.h"
#include "engine/moe/layout.h"

/* The ranks may differ in all other fields of the config. */
static const char *const shared_names[] = {"experts",    "top_k", "hidden",
                                           "max_tokens", "type",  "layout"};
enum { SHARED_FIELDS = sizeof shared_names / sizeof *shared_names };

struct proposal {
    int32_t shared[SHARED_FIELDS];
    uint64_t taken_signals;
};

static comm_result_t compare(const struct proposal *all, int nranks, uint64_t *taken_signals) {
    for (int rank = 0; rank < nranks; rank++) {
        *taken_signals |= all[rank].taken_signals;
        for (int i = 0; i < SHARED_FIELDS; i++)
            if (all[rank].shared[i] != all->shared[i])
                return error_set(
                    COMM_ERROR_USAGE,
                    "the ranks' configs differ in %s: rank 0 passed %d, rank %d passed %d",
                    shared_names[i], all->shared[i], rank, all[rank].shared[i]);
    }
    if (~*taken_signals) return COMM_SUCCESS;
    return error_set(COMM_ERROR_USAGE, "a communicator can have only %d comm_moe_t at a time",
                     MOE_MAX_OBJECTS);
}

/* Gives the number of a pair of signals that no rank uses. */
static comm_result_t agree(const struct windows *windows, const struct voter *voter,
                           comm_result_t result, const comm_moe_config_t *config, int *pair) {
    struct proposal mine = {{config->experts, config->top_k, config->hidden, config->max_tokens,
                             config->type, config->layout},
                            windows->taken_signals},
                    *all;
    uint64_t taken_signals = 0;
    result = vote_and_gather(voter, result, &mine, sizeof mine, &all);
    if (result == COMM_SUCCESS) result = compare(all, voter->nranks, &taken_signals);
    free(all);
    if (result == COMM_SUCCESS) *pair = __builtin_ctzll(~taken_signals);
    return result;
}

static comm_result_t equip(comm_t comm, struct window *window, const struct moe_layout *layout,
                           const char *start, int pair) {
    char *record;
    COMM_TRY(SYSTEM_ALLOCATE(record, sizeof(struct moe_record) + layout->window.experts));
    window->moe = &((struct moe_record *)record)->layout;
    *window->moe = *layout;
    window->moe->first_signal = SIGNAL_FIRST_MOE + 2 * pair;
    window->moe->owner =
        (comm->rank_table.comm_hash + (window->id << RANK_BITS) + comm->rank) * 2 + 1;
    window->signals = 1ULL << pair;
    comm->resources.windows.taken_signals |= window->signals;
    const struct moe_link *links = (const struct moe_link *)(start + layout->window.links);
    for (int end = 0; end < 2 * layout->links; end++)
        COMM_TRY(engine_connect(comm->resources.engine, links[end / 2].peer, end % 2));
    const struct windows *windows = &comm->resources.windows;
    return one_sided_write(&windows->one_sided, windows_peer_pointer(windows, window, comm->rank),
                           start, layout->window.experts);
}

/* The last vote keeps any rank from sending before all have written their windows. */
static comm_result_t create(comm_t comm, const struct voter *voter, const struct moe_layout *layout,
                            const char *start, int pair, comm_window_t *handle) {
    struct windows *windows = &comm->resources.windows;
    comm_window_t created;
    struct window *window;
    COMM_TRY(windows_create(windows, voter, COMM_SUCCESS, NULL, layout->window.end, &created));
    COMM_TRY(windows_hold(windows, created, &window));
    comm_result_t result = vote(voter, equip(comm, window, layout, start, pair));
    windows_drop(window);
    if (result == COMM_SUCCESS)
        comm->resources.moes.handles[pair] = *handle = created;
    else
        windows_retire(windows, created);
    return result;
}

comm_result_t moe_request_run(comm_t comm, const struct voter *voter, comm_result_t result,
                              const comm_moe_config_t *config, comm_window_t *handle) {
    struct moe_layout layout;
    char *start = NULL;
    int pair = 0;
    if (result == COMM_SUCCESS)
        result =
            moe_layout_plan(&layout, &start, config, comm->resources.engine->view.plan, comm->rank);
    result = agree(&comm->resources.windows, voter, result, config, &pair);
    if (result == COMM_SUCCESS && start) result = create(comm, voter, &layout, start, pair, handle);
    free(start);
    return result;
}
