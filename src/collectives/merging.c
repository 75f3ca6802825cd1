#include "collectives/merging.h"
#include "base/types.h"
#include "collectives/cost.h"
#include "collectives/zero_copy.h"
#include <math.h>
#include <sys/param.h>

enum {
    STEP_BYTES = 8 << 10,    /* A channel moves about this much in the time that a step waits. */
    RIDING_BYTES = 16 << 10, /* Up to this size, a copy takes less time than a launch of its own. */
};

/* Large calls run side by side only if that keeps this share of the channels busy. */
static const float LEAST_BUSY = 0.85F;

/* In a tag, this takes the place of the variant for such a call. */
enum { SIDE_BY_SIDE = 2 * MAX_ALGORITHMS };
_Static_assert((SIDE_BY_SIDE + 1) * MERGED_CALLS * MERGED_CALLS <= 1 << FIFO_TAG_BITS, "too few");

static int channels_for(const struct link_plan *link_plan, const struct work *work,
                        struct variant variant) {
    struct work alone = {.kind = work->kind};
    algorithm_apply(&alone, link_plan->plan, variant);
    int teams = link_plan->plan->waiting_blocks * (alone.has_two_directions ? 1 : 2);
    return MIN(link_plan->choices.channels[work->kind][variant.algorithm][variant.latency],
               MIN(teams, MERGED_CHANNELS));
}

static bool goes_round_a_ring(const struct work *work) {
    return work->route == ROUTE_WORLD_RINGS && !work->latency && work->total_bytes > RIDING_BYTES;
}

/* A broadcast or a reduce on all channels has few pieces on each, so its ring is mostly filling or
 * draining. Calls of about one size do better side by side. They must all share one launch, or some
 * channels would stay idle. */
static int count_side_by_side(const struct link_plan *link_plan, const struct work *const *works,
                              int count) {
    const struct work *largest = *works;
    uint64_t bytes = 0;
    int large = 0;
    if (link_plan->plan->networked || !work_has_root(*works)) return 1;
    for (int i = 0; i < count; i++) {
        const struct work *work = works[i];
        if (kind_reduces(work->kind) && work->type != largest->type) return 1;
        if (!kind_reduces(work->kind) && work->total_bytes <= RIDING_BYTES) continue;
        if (!goes_round_a_ring(work) || work->gated) return 1;
        if (work->total_bytes > largest->total_bytes) largest = work;
        bytes += work->total_bytes;
        large++;
    }
    int channels =
        large ? channels_for(link_plan, largest, (struct variant){largest->algorithm, false}) : 0;
    for (int side_by_side = MIN(large, channels); side_by_side > 1; side_by_side--) {
        int turns = howmany(large, side_by_side), each = channels / side_by_side;
        float busy =
            (float)bytes * (float)each / ((float)largest->total_bytes * (float)(turns * channels));
        if (busy >= LEAST_BUSY) return side_by_side;
    }
    return 1;
}

void merging_begin(struct merged_batch *batch, const struct link_plan *link_plan,
                   const struct work *const *works, int count) {
    *batch = (struct merged_batch){count, .side_by_side = 1};
    for (int i = 0; i < count; i++) batch->kinds |= 1U << works[i]->kind;
    if (batch->kinds == 1U << works[0]->kind)
        batch->side_by_side = count_side_by_side(link_plan, works, count);
}

/* A call gets its share of the channels, or more if it would otherwise need several rounds. */
static void narrow(struct work *work, const struct link_plan *link_plan, struct variant variant,
                   int channels, int calls) {
    partition_work(work, link_plan->plan, variant, MAX(channels / calls, 1));
    if (calls > 1 && work->pieces > work->channels)
        partition_work(work, link_plan->plan, variant, (int)MIN(work->pieces, (uint64_t)channels));
    work->must_answer = work->tries_handshake = false;
    routes_point_to_root(link_plan->routes, link_plan->plan, work);
}

/* The time of a batch of such calls, which take turns if the variant has too few channels. A call
 * that leaves the carrier's variant also waits for that launch to end. */
static float batch_us(const struct merged_batch *batch, const struct link_plan *link_plan,
                      struct work work, struct variant variant) {
    int channels = channels_for(link_plan, &work, variant);
    if (channels == 0) return INFINITY;
    narrow(&work, link_plan, variant, channels, batch->size);
    int turns = howmany(batch->size, channels / work.channels);
    turns += batch->has_carrier && (variant.algorithm != batch->carrier.algorithm ||
                                    variant.latency != batch->carrier.latency);
    return cost_time_us(link_plan->plan, &work) * (float)turns;
}

bool merging_must_keep_algorithm(const struct work *work) {
    return work->divisor > 1 && type_has_short_range(work->type);
}

static bool serves_all_kinds(const struct merged_batch *batch, const struct choices *choices,
                             int algorithm) {
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        if (batch->kinds >> kind & 1 && !(choices->allowed[kind][algorithm][false] &&
                                          choices->channels[kind][algorithm][false]))
            return false;
    return algorithms[algorithm].stages != STAGES_IN_RANK_ORDER;
}

/* Between hosts, a variant that only small calls take has links on few channels, and a slower one
 * with more may finish the batch sooner. Calls of several kinds all change to the same one, so that
 * they still share launches. */
static struct variant quickest_for_batch(struct merged_batch *batch,
                                         const struct link_plan *link_plan,
                                         const struct work *work) {
    struct variant best = {work->algorithm, work->latency};
    if (!link_plan->plan->networked || work->pieces > work->channels ||
        merging_must_keep_algorithm(work) ||
        batch->size * work->channels <= channels_for(link_plan, work, best))
        return best;
    if (batch->has_changed && batch->kinds != 1U << work->kind) return batch->changed;
    float best_us = batch_us(batch, link_plan, *work, best);
    for (int index = 0; index < algorithm_count; index++) {
        struct variant fenced = {index, false};
        if (!serves_all_kinds(batch, &link_plan->choices, index)) continue;
        float time_us = batch_us(batch, link_plan, *work, fenced);
        if (time_us >= best_us) continue;
        best_us = time_us;
        best = batch->changed = fenced;
        batch->has_changed = true;
    }
    return best;
}

/* A small copy between large calls takes their variant, and so shares their launch. */
static struct variant choose_variant(struct merged_batch *batch, const struct link_plan *link_plan,
                                     const struct work *work) {
    struct variant own = quickest_for_batch(batch, link_plan, work);
    if (work->total_bytes > RIDING_BYTES) {
        batch->has_carrier = true;
        batch->carrier = own;
    } else if (batch->has_carrier && !kind_reduces(work->kind) &&
               channels_for(link_plan, work, batch->carrier) > 0) {
        return batch->carrier;
    }
    return own;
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
    int tag = (2 * variant.algorithm + variant.latency) * MERGED_CALLS + batch->size - 1;
    if (batch->side_by_side > 1 && goes_round_a_ring(work)) {
        narrow(work, link_plan, variant, channels / batch->side_by_side, 1);
        tag = SIDE_BY_SIDE * MERGED_CALLS + batch->side_by_side - 1;
    } else {
        narrow(work, link_plan, variant, channels, batch->size);
    }
    return (struct merged_place){take_channels(batch, work, channels),
                                 .tag = tag * MERGED_CALLS + position};
}
