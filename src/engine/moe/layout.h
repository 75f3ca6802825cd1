/* Plans the memory of a comm_moe_t and the ways of its tokens, as pure functions of the plan. */
#ifndef COMM_ENGINE_MOE_LAYOUT_H
#define COMM_ENGINE_MOE_LAYOUT_H

#include "engine/moe/call.h"
#include "topology/plan.h"

/* Checks `config`, and fills all of the layout but `owner` and `first_signal`. Unless `start` is
 * NULL, it gets the first `window.experts` bytes of the rank's window. Free them always. */
comm_result_t moe_layout_plan(struct moe_layout *layout, char **start,
                              const comm_moe_config_t *config, const struct plan *plan, int rank);

/* What a window's `moe` points into. */
struct moe_record {
    struct moe_layout layout;
    bool is_released; /* A suspend has freed the window's memory. */
    struct moe_state
        start[]; /* The window's bytes up to `window.experts` are saved here meanwhile. */
};

static inline struct moe_record *moe_record_of(struct moe_layout *layout) {
    return (struct moe_record *)layout;
}

#endif
