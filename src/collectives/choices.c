#include "collectives/choices.h"
#include "base/log.h"
#include "base/types.h"
#include "collectives/wire.h"
#include "collectives/zero_copy.h"
#include <limits.h>
#include <math.h>
#include <string.h>
#include <sys/param.h>

/* A smaller sum takes its time from hops, and would be rounded for nothing. */
enum { MIN_WIRE_BYTES = 1 << 20 };

/* On a layout that was not measured, a rule holds until the model sees it lose this much ground. */
static const float TUNED_MARGIN = 1.1F;

typedef bool variant_set[MAX_ALGORITHMS][2];

/* The largest size of a class: 5, 6, 7, 8, 10, 12, 14, 16, 20 bytes and so on. */
static uint64_t class_bytes(int size_class) {
    return (uint64_t)(5 + size_class % 4) << size_class / 4;
}

static int class_of(uint64_t bytes) {
    if (bytes <= class_bytes(0)) return 0;
    int doublings = 61 - __builtin_clzll(bytes - 1);
    return MIN(4 * doublings + (int)((bytes - 1) >> doublings) - 4, SIZE_CLASSES - 1);
}

/* Allows the family's variants, and returns false if it has none for this plan. Without
 * `candidates`, ALGORITHM_AUTO stands for all rows. */
static bool allow_family(variant_set allowed, const struct plan *plan, enum kind kind, int family,
                         enum protocol protocol, const bool *candidates) {
    bool has_any = false;
    for (int index = 0; index < algorithm_count; index++) {
        const struct algorithm *row = &algorithms[index];
        bool is_wanted = family == ALGORITHM_AUTO ? !candidates || candidates[index]
                                                  : algorithm_is_in_family(row, family);
        if (!is_wanted || row->has_wire_type || row->uses_multicast || !(row->kinds >> kind & 1) ||
            !row->can_run(plan))
            continue;
        bool *own = allowed[index];
        own[true] = protocol != PROTOCOL_BANDWIDTH &&
                    partition_piece_limit(plan, (struct variant){index, true});
        own[false] = !(protocol == PROTOCOL_LATENCY && own[true]) &&
                     partition_piece_limit(plan, (struct variant){index, false});
        has_any |= own[true] || own[false];
    }
    return has_any;
}

/* Reproducible mode allows the direct algorithm and the chain, which give the same bits. The direct
 * one is left out where it would cross rails, which many fabrics cannot do. Elsewhere the chain
 * competes only for all-reduce, since for other collectives it sends more. */
static void allow_rank_order(struct choices *choices, enum kind kind,
                             const struct settings *settings) {
    const struct plan *plan = choices->plan;
    bool only_chain =
        plan->nranks > 1 && settings->algorithm != ALGORITHM_DIRECT &&
        (settings->algorithm == ALGORITHM_CHAIN || !plan->direct ||
         ((plan->chain_width > 1 || plan->has_uneven_chain) && plan->rdma_gigabytes_s));
    if (only_chain || (kind == KIND_ALL_REDUCE && settings->algorithm != ALGORITHM_DIRECT))
        allow_family(choices->allowed[kind], plan, kind, ALGORITHM_CHAIN, settings->protocol, NULL);
    if (!only_chain)
        allow_family(choices->allowed[kind], plan, kind, ALGORITHM_DIRECT, settings->protocol,
                     NULL);
}

static struct work partitioned(const struct plan *plan, enum kind kind, struct variant variant,
                               uint64_t bytes) {
    struct work work = {.kind = kind, .total_bytes = bytes};
    partition_work(&work, plan, variant, INT_MAX);
    return work;
}

static float time_on(const struct plan *plan, enum kind kind, struct variant variant,
                     uint64_t bytes) {
    if (!partition_piece_limit(plan, variant)) return INFINITY;
    struct work work = partitioned(plan, kind, variant, bytes);
    return cost_time_us(plan, &work);
}

float choices_time_us(const struct choices *choices, enum kind kind, struct variant variant,
                      uint64_t bytes) {
    if (!choices->allowed[kind][variant.algorithm][variant.latency]) return INFINITY;
    return time_on(choices->plan, kind, variant, bytes);
}

/* The allowed variant that the model finds quickest on `plan`. */
static struct variant quickest(const struct choices *choices, const struct plan *plan,
                               enum kind kind, uint64_t bytes) {
    struct variant best = {0};
    float best_us = INFINITY;
    for (int i = 0; i < 2 * algorithm_count; i++) {
        struct variant variant = {i / 2, i % 2 == 0};
        if (!choices->allowed[kind][variant.algorithm][variant.latency]) continue;
        float time_us = time_on(plan, kind, variant, bytes);
        if (time_us >= best_us) continue;
        best_us = time_us;
        best = variant;
    }
    return best;
}

/* ---- The tuning file ---- */

/* The rules that apply to one collective of a communicator. */
struct rules {
    const struct tuning *tuning;
    const struct tuning_table *table; /* NULL if there are none */
    variant_set permitted;
};

/* The model's time for the rule's variant, over that for the model's own choice. */
static float handicap(const struct choices *choices, const struct plan *plan,
                      const struct tuning_rule *rule, uint64_t bytes) {
    return time_on(plan, rule->kind, rule->variant, bytes) /
           time_on(plan, rule->kind, quickest(choices, plan, rule->kind, bytes), bytes);
}

/* The rule's variant won where it was measured, so whatever handicap the model gives it there is
 * the model's error. A greater one here comes from the layout, as a ring's does with more hosts. */
static bool carries_over(const struct choices *choices, const struct tuning_table *table,
                         const struct tuning_rule *rule, uint64_t bytes) {
    if (tuning_is_exact(table, choices->plan)) return true;
    struct plan measured = tuning_measured_plan(table, choices->plan);
    return handicap(choices, choices->plan, rule, bytes) <=
           TUNED_MARGIN * fmaxf(handicap(choices, &measured, rule, bytes), 1);
}

static const struct tuning_rule *find_rule(const struct choices *choices, const struct rules *rules,
                                           enum kind kind, uint64_t bytes) {
    for (int i = 0; rules->table && i < rules->tuning->rule_count; i++) {
        const struct tuning_rule *rule = &rules->tuning->rules[i];
        if (&rules->tuning->tables[rule->table] == rules->table && rule->kind == kind &&
            bytes > rule->from_bytes && bytes <= rule->to_bytes &&
            rules->permitted[rule->variant.algorithm][rule->variant.latency] &&
            carries_over(choices, rules->table, rule, bytes))
            return rule;
    }
    return NULL;
}

/* A rule may name any variant that can run, unless the settings have narrowed the choice. */
static struct rules rules_for(const struct choices *choices, enum kind kind,
                              const struct settings *settings) {
    struct rules rules = {.tuning = settings->tuning};
    if (!rules.tuning) return rules;
    rules.table = tuning_find_table(rules.tuning, choices->plan);
    struct plan wide = tuning_widen(choices->plan);
    if (settings->algorithm != ALGORITHM_AUTO || (settings->reproducible && kind_reduces(kind)))
        memcpy(rules.permitted, choices->allowed[kind], sizeof rules.permitted);
    else
        allow_family(rules.permitted, &wide, kind, ALGORITHM_AUTO, settings->protocol, NULL);
    return rules;
}

/* ---- Choosing ---- */

/* A limit of n blocks is one of n channels, since each channel gets a block if there are enough. */
static int channel_limit(int channels, int blocks) {
    return blocks ? MIN(channels, blocks) : channels;
}

static void plan_links(struct choices *choices, enum kind kind, struct variant variant,
                       uint64_t bytes, int blocks) {
    struct work work = {.kind = kind, .total_bytes = bytes};
    partition_work(&work, choices->plan, variant, channel_limit(INT_MAX, blocks));
    uint16_t *channels = &choices->channels[kind][variant.algorithm][variant.latency];
    *channels = MAX(*channels, work.channels);
    choices->all_pairs_channels =
        MAX(choices->all_pairs_channels, work_may_offer(&work) ? *channels : work.gated);
}

/* comm_all_reduce_norm runs on the links of the rows that fold in rank order, so a rule does not
 * take those away. */
static void choose(struct choices *choices, const struct rules *rules, enum kind kind,
                   int size_class) {
    uint64_t bytes = class_bytes(size_class);
    struct variant modelled = quickest(choices, choices->plan, kind, bytes);
    const struct tuning_rule *rule = find_rule(choices, rules, kind, bytes);
    choices->variants[kind][size_class] = rule ? rule->variant : modelled;
    if (!rule || algorithms[modelled.algorithm].folds_in_rank_order)
        plan_links(choices, kind, modelled, bytes, 0);
    if (!rule) return;
    int blocks = tuning_is_exact(rules->table, choices->plan) ? rule->blocks : 0;
    choices->blocks[kind][size_class] = blocks;
    plan_links(choices, kind, rule->variant, bytes, blocks);
}

/* A row with multicast is taken by a rule that stands before the usual one, by COMM_ALGO, or with
 * COMM_NVLS=1 where there is no rule and the model finds it quicker. */
static void choose_multicast(struct choices *choices, const struct rules *usual,
                             const struct rules *rules, enum kind kind, int size_class,
                             const struct settings *settings) {
    const struct plan *plan = choices->plan;
    uint64_t bytes = class_bytes(size_class);
    bool is_forced = settings->algorithm == ALGORITHM_NVLS;
    const struct tuning_rule *rival = is_forced ? NULL : find_rule(choices, usual, kind, bytes),
                             *rule = find_rule(choices, rules, kind, bytes);
    if (rival && !(rule && rule < rival)) return;
    if (!rule && !is_forced && settings->nvls != TRISTATE_ON) return;
    struct variant best = rule ? rule->variant : choices->variants[kind][size_class];
    float best_us = is_forced ? INFINITY : time_on(plan, kind, best, bytes);
    for (int index = 0; index < algorithm_count && !rule; index++) {
        struct variant variant = {index, false};
        float time_us =
            rules->permitted[index][false] ? time_on(plan, kind, variant, bytes) : INFINITY;
        if (time_us >= best_us) continue;
        best_us = time_us;
        best = variant;
    }
    if (!algorithms[best.algorithm].uses_multicast) return;
    int blocks = rule && tuning_is_exact(rules->table, plan) ? rule->blocks : 0;
    choices->multicast[kind][size_class] = (struct multicast_choice){best.algorithm, blocks};
    plan_links(choices, kind, best, bytes, blocks);
}

static void choose_multicast_rows(struct choices *choices, const struct rules *usual,
                                  enum kind kind, const struct settings *settings) {
    bool is_free = settings->algorithm == ALGORITHM_AUTO && settings->protocol != PROTOCOL_LATENCY;
    if (settings->reproducible || !(is_free || settings->algorithm == ALGORITHM_NVLS)) return;
    struct rules rules = {.tuning = usual->tuning, .table = usual->table};
    bool has_any = false;
    for (int index = 0; index < algorithm_count; index++) {
        const struct algorithm *row = &algorithms[index];
        has_any |= rules.permitted[index][false] =
            row->uses_multicast && row->kinds >> kind & 1 && row->can_run(choices->plan);
    }
    for (int size_class = 0; has_any && size_class < SIZE_CLASSES; size_class++)
        choose_multicast(choices, usual, &rules, kind, size_class, settings);
}

/* Returns false if no row with a wire type can run. */
static bool choose_for_wire(struct choices *choices, enum kind kind, int size_class, int family) {
    struct work best = {0};
    float best_us = INFINITY;
    for (int index = 0; index < algorithm_count; index++) {
        const struct algorithm *row = &algorithms[index];
        struct variant variant = {index, false};
        if (!row->has_wire_type || !(row->kinds >> kind & 1) || !row->can_run(choices->plan) ||
            !partition_piece_limit(choices->plan, variant))
            continue;
        if (family == ALGORITHM_TREE && !algorithm_is_in_family(row, family)) continue;
        struct work work = partitioned(choices->plan, kind, variant, class_bytes(size_class));
        float time_us = cost_time_us(choices->plan, &work);
        if (time_us >= best_us) continue;
        best_us = time_us;
        best = work;
    }
    if (isinf(best_us)) return false;
    choices->wire_variants[kind][size_class].algorithm = best.algorithm;
    uint16_t *channels = &choices->channels[kind][best.algorithm][false];
    *channels = MAX(*channels, best.channels);
    return true;
}

static void choose_wire_type(struct choices *choices, const struct settings *settings) {
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        for (int i = class_of(MIN_WIRE_BYTES); kind_reduces(kind) && i < SIZE_CLASSES; i++)
            if (!choose_for_wire(choices, kind, i, settings->algorithm)) return;
    choices->wire_type = settings->wire_type;
}

void choices_make(struct choices *choices, const struct plan *plan,
                  const struct settings *settings) {
    *choices = (struct choices){.plan = plan};
    bool candidates[MAX_ALGORITHMS];
    for (int index = 0; index < algorithm_count; index++)
        candidates[index] = algorithms[index].is_candidate(plan);
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        if (settings->reproducible && kind_reduces(kind))
            allow_rank_order(choices, kind, settings);
        else if (!allow_family(choices->allowed[kind], plan, kind, settings->algorithm,
                               settings->protocol, candidates))
            allow_family(choices->allowed[kind], plan, kind, ALGORITHM_AUTO, settings->protocol,
                         candidates);
        struct rules rules = rules_for(choices, kind, settings);
        for (int size_class = 0; size_class < SIZE_CLASSES; size_class++)
            choose(choices, &rules, kind, size_class);
        choose_multicast_rows(choices, &rules, kind, settings);
    }
    if (settings->wire_type != COMM_WIRE_EXACT) choose_wire_type(choices, settings);
}

struct variant choices_variant(const struct choices *choices, enum kind kind, uint64_t bytes) {
    return choices->variants[kind][class_of(bytes)];
}

/* Leaves the work alone unless it is a large float sum whose pieces get shorter on the wire. */
static bool partition_for_wire(const struct choices *choices, struct work *work) {
    if (!kind_reduces(work->kind) || work->op != COMM_SUM || work->scaling != SCALE_NONE ||
        !type_takes_wire(work->type) || work->total_bytes < MIN_WIRE_BYTES)
        return false;
    struct variant variant = choices->wire_variants[work->kind][class_of(work->total_bytes)];
    struct work narrow = *work;
    partition_work(&narrow, choices->plan, variant,
                   choices->channels[work->kind][variant.algorithm][false]);
    narrow.parameter = choices->wire_type;
    if (wire_bytes(&narrow, narrow.piece_bytes) >= narrow.piece_bytes) return false;
    *work = narrow;
    return true;
}

void choices_partition_exactly(const struct choices *choices, struct work *work) {
    int size_class = class_of(work->total_bytes);
    struct variant variant = choices->variants[work->kind][size_class];
    int blocks = choices->blocks[work->kind][size_class];
    struct multicast_choice multicast = choices->multicast[work->kind][size_class];
    if (multicast.row && algorithm_takes(&algorithms[multicast.row], work)) {
        variant = (struct variant){multicast.row, false};
        blocks = multicast.blocks;
    }
    partition_work(
        work, choices->plan, variant,
        channel_limit(choices->channels[work->kind][variant.algorithm][variant.latency], blocks));
}

void choices_partition(const struct choices *choices, struct work *work) {
    if (choices->wire_type == COMM_WIRE_EXACT || !partition_for_wire(choices, work))
        choices_partition_exactly(choices, work);
}

void choices_log(const struct choices *choices, int rank) {
    const struct variant *variants = choices->variants[KIND_ALL_REDUCE];
    for (int i = 0; i < SIZE_CLASSES; i++)
        if (i == 0 || variants[i].algorithm != variants[i - 1].algorithm ||
            variants[i].latency != variants[i - 1].latency)
            log_info(rank, "all-reduce from %llu bytes: %s, %s protocol",
                     i ? class_bytes(i - 1) + 1ULL : 1ULL, algorithms[variants[i].algorithm].name,
                     variants[i].latency ? "latency" : "bandwidth");
    const struct multicast_choice *multicast = choices->multicast[KIND_ALL_REDUCE];
    for (int i = 0; i < SIZE_CLASSES; i++)
        if (multicast[i].row != (i ? multicast[i - 1].row : 0))
            log_info(rank, "all-reduce from %llu bytes, of the types that the NVSwitch takes: %s",
                     i ? class_bytes(i - 1) + 1ULL : 1ULL,
                     multicast[i].row ? algorithms[multicast[i].row].name : "as of the others");
}
