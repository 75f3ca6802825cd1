#include "collectives/merging.h"
#include <sys/param.h>

enum {
    STEP_BYTES = 8 << 10,    /* A channel moves about this much in the time that a step waits. */
    RIDING_BYTES = 16 << 10, /* Up to this size, a copy takes less time than a launch of its own. */
};
_Static_assert(2 * MAX_ALGORITHMS * MERGED_CALLS * MERGED_CALLS <= 1 << FIFO_TAG_BITS, "too few");

static int channels_for(const struct link_plan *link_plan, const struct work *work,
                        struct variant variant) {
    struct work alone = {.kind = work->kind};
    algorithm_apply(&alone, link_plan->plan, variant);
    int teams = link_plan->plan->waiting_blocks * (alone.has_two_directions ? 1 : 2);
    return MIN(link_plan->choices.channels[work->kind][variant.algorithm][variant.latency],
               MIN(teams, MERGED_CHANNELS));
}

/* Between hosts, the latency protocol saves much less time than a round trip takes, and may have
 * links on only a few channels. */
static struct variant choose_protocol(const struct merged_batch *batch,
                                      const struct link_plan *link_plan, const struct work *work) {
    struct variant own = {work->algorithm, work->latency}, fenced = {work->algorithm, false};
    int channels = channels_for(link_plan, work, own);
    bool is_narrow = 2 * channels <= MIN(batch->size, channels_for(link_plan, work, fenced));
    return link_plan->plan->networked && is_narrow ? fenced : own;
}

/* A small copy between large calls takes their variant, and so shares their launch. A reduction
 * keeps its algorithm, on which its rounding depends. */
static struct variant choose_variant(struct merged_batch *batch, const struct link_plan *link_plan,
                                     const struct work *work) {
    struct variant own = choose_protocol(batch, link_plan, work);
    if (work->total_bytes > RIDING_BYTES) {
        batch->has_carrier = true;
        batch->carrier = own;
    } else if (batch->has_carrier && !kind_reduces(work->kind) &&
               channels_for(link_plan, work, batch->carrier) > 0) {
        return batch->carrier;
    }
    return own;
}

/* A call gets its share of the channels, or more if it would otherwise need several rounds. */
static void narrow(struct work *work, const struct link_plan *link_plan, struct variant variant,
                   int channels, int calls) {
    partition_work(work, link_plan->plan, variant, MAX(channels / calls, 1));
    if (work->pieces > work->channels)
        partition_work(work, link_plan->plan, variant, (int)MIN(work->pieces, (uint64_t)channels));
    work->must_answer = work->tries_handshake = false;
    routes_point_to_root(link_plan->routes, link_plan->plan, work);
}

/* Gives the first of the neighbouring channels that will be free soonest. */
static int take_channels(struct merged_batch *batch, const struct work *work, int channels) {
    int best = 0;
    uint64_t best_load = UINT64_MAX;
    for (int first = 0; first + work->channels <= channels; first += work->channels) {
        uint64_t load = 0;
        for (int i = 0; i < work->channels; i++) load = MAX(load, batch->load[first + i]);
        if (load >= best_load) continue;
        best = first;
        best_load = load;
    }
    for (int i = 0; i < work->channels; i++)
        batch->load[best + i] +=
            howmany(work->pieces, work->channels) * (work->piece_bytes + STEP_BYTES);
    return best;
}

/* The chain's steps assume that channel c starts with piece c. A sum with a wire type is
 * large, and keeps its variant. */
struct merged_place merging_place(struct merged_batch *batch, const struct link_plan *link_plan,
                                  struct work *work, int position) {
    if (batch->size == 1 || work->gated || work->stages == STAGES_IN_RANK_ORDER ||
        algorithm_of(work)->has_wire_type)
        return (struct merged_place){0};
    struct variant variant = choose_variant(batch, link_plan, work);
    int channels = channels_for(link_plan, work, variant);
    narrow(work, link_plan, variant, channels, batch->size);
    int tag = (2 * variant.algorithm + variant.latency) * MERGED_CALLS + batch->size - 1;
    return (struct merged_place){take_channels(batch, work, channels),
                                 tag * MERGED_CALLS + position};
}
