#include "collectives/choices.h"
#include "base/log.h"
#include "collectives/zero_copy.h"
#include <limits.h>
#include <math.h>
#include <sys/param.h>

/* The largest size of a class: 5, 6, 7, 8, 10, 12, 14, 16, 20 bytes and so on. */
static uint64_t class_bytes(int size_class) {
    return (uint64_t)(5 + size_class % 4) << size_class / 4;
}

static int class_of(uint64_t bytes) {
    if (bytes <= class_bytes(0)) return 0;
    int doublings = 61 - __builtin_clzll(bytes - 1);
    return MIN(4 * doublings + (int)((bytes - 1) >> doublings) - 4, SIZE_CLASSES - 1);
}

/* False if the family has nothing for this plan. */
static bool allow_family(struct choices *choices, enum kind kind, enum algorithm_family family,
                         enum protocol protocol, const bool *candidates) {
    bool has_any = false;
    for (int index = 0; index < ALGORITHM_COUNT; index++) {
        const struct algorithm *row = &algorithms[index];
        bool is_wanted = family == ALGORITHM_AUTO ? candidates[index] : row->family == family;
        if (!is_wanted || !(row->kinds >> kind & 1) || !row->can_run(choices->plan)) continue;
        bool *allowed = choices->allowed[kind][index];
        allowed[true] = protocol != PROTOCOL_BANDWIDTH &&
                        cut_piece_limit(choices->plan, (struct way){index, true});
        allowed[false] = !(protocol == PROTOCOL_LATENCY && allowed[true]) &&
                         cut_piece_limit(choices->plan, (struct way){index, false});
        has_any |= allowed[true] || allowed[false];
    }
    return has_any;
}

/* Both families give the same bits. Many fabrics do not route between rails, and only in an
 * all-reduce does a chain send no more than the direct algorithm. */
static void allow_rank_order(struct choices *choices, enum kind kind,
                             const struct settings *settings) {
    const struct plan *plan = choices->plan;
    bool only_chain = plan->nranks > 1 && settings->algorithm != ALGORITHM_DIRECT &&
                      (settings->algorithm == ALGORITHM_CHAIN || !plan->direct ||
                       (plan->chain_width > 1 && plan->rdma_gigabytes_s));
    if (only_chain || (kind == KIND_ALL_REDUCE && settings->algorithm != ALGORITHM_DIRECT))
        allow_family(choices, kind, ALGORITHM_CHAIN, settings->protocol, NULL);
    if (!only_chain) allow_family(choices, kind, ALGORITHM_DIRECT, settings->protocol, NULL);
}

static struct work cut_for(const struct plan *plan, enum kind kind, struct way way,
                           uint64_t bytes) {
    struct work work = {.kind = kind, .total_bytes = bytes};
    cut_work(&work, plan, way, INT_MAX);
    return work;
}

float choices_time_us(const struct choices *choices, enum kind kind, struct way way,
                      uint64_t bytes) {
    if (!choices->allowed[kind][way.algorithm][way.latency]) return INFINITY;
    struct work work = cut_for(choices->plan, kind, way, bytes);
    return cost_time_us(choices->plan, &work, algorithms[way.algorithm].demand);
}

static void choose(struct choices *choices, enum kind kind, int size_class) {
    struct way *best = &choices->ways[kind][size_class];
    uint64_t bytes = class_bytes(size_class);
    float best_us = INFINITY;
    for (int i = 0; i < 2 * ALGORITHM_COUNT; i++) {
        struct way way = {i / 2, i % 2 == 0};
        float time_us = choices_time_us(choices, kind, way, bytes);
        if (time_us >= best_us) continue;
        best_us = time_us;
        *best = way;
    }
    struct work work = cut_for(choices->plan, kind, *best, bytes);
    uint16_t *channels = &choices->channels[kind][best->algorithm][best->latency];
    *channels = MAX(*channels, work.channels);
    choices->talk_channels =
        MAX(choices->talk_channels, work_may_offer(&work) ? *channels : work.gated);
}

void choices_make(struct choices *choices, const struct plan *plan,
                  const struct settings *settings) {
    *choices = (struct choices){.plan = plan};
    bool candidates[ALGORITHM_COUNT];
    for (int index = 0; index < ALGORITHM_COUNT; index++)
        candidates[index] = algorithms[index].is_candidate(plan);
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        if (settings->reproducible && kind_reduces(kind))
            allow_rank_order(choices, kind, settings);
        else if (!allow_family(choices, kind, settings->algorithm, settings->protocol, candidates))
            allow_family(choices, kind, ALGORITHM_AUTO, settings->protocol, candidates);
        for (int size_class = 0; size_class < SIZE_CLASSES; size_class++)
            choose(choices, kind, size_class);
    }
}

struct way choices_way(const struct choices *choices, enum kind kind, uint64_t bytes) {
    return choices->ways[kind][class_of(bytes)];
}

void choices_cut(const struct choices *choices, struct work *work) {
    struct way way = choices_way(choices, work->kind, work->total_bytes);
    cut_work(work, choices->plan, way, choices->channels[work->kind][way.algorithm][way.latency]);
}

void choices_log(const struct choices *choices, int rank) {
    const struct way *ways = choices->ways[KIND_ALL_REDUCE];
    for (int i = 0; i < SIZE_CLASSES; i++)
        if (i == 0 || ways[i].algorithm != ways[i - 1].algorithm ||
            ways[i].latency != ways[i - 1].latency)
            log_info(rank, "all-reduce from %llu bytes: %s, %s protocol",
                     i ? class_bytes(i - 1) + 1ULL : 1ULL, algorithms[ways[i].algorithm].name,
                     ways[i].latency ? "latency" : "bandwidth");
}
