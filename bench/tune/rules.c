#include "rules.h"
#include "../driver/fatal.h"
#include "../driver/introspect.h"
#include "collectives/tuning.h"
#include <math.h>
#include <stdio.h>

/* The library has this many classes of size to each doubling. */
enum { CLASSES = 4 };

/* A candidate that wins one size alone must be this much quicker than the winner around it. */
static const float LONE_WIN = 1.5F;

static struct tuning *create(const struct layout *layouts, int count, const char *device) {
    struct tuning *tuning = allocate_or_die(1, sizeof *tuning);
    snprintf(tuning->path, sizeof tuning->path, "of comm-tune");
    snprintf(tuning->device, sizeof tuning->device, "%s", device);
    for (const struct layout *layout = layouts; layout < layouts + count; layout++) {
        struct tuning_table *table = &tuning->tables[tuning->table_count++];
        *table = (struct tuning_table){layout->hosts, layout->ranks_per_host, layout->blocks, ""};
        snprintf(table->links, sizeof table->links, "%s", layout->links);
    }
    return tuning;
}

/* Lengthens the last rule if this one only continues it. Sizes that get no rule, for want of room,
 * are left to the cost model. */
static void add(struct tuning *tuning, struct tuning_rule rule, const struct candidate *candidate) {
    int row = tuning_find_row(candidate->algorithm, rule.kind);
    if (row < 0) return;
    rule.variant = (struct variant){row, candidate->latency};
    struct tuning_rule *last = tuning->rule_count ? &tuning->rules[tuning->rule_count - 1] : NULL;
    if (last && last->table == rule.table && last->kind == rule.kind &&
        last->to_bytes == rule.from_bytes && last->variant.algorithm == row &&
        last->variant.latency == candidate->latency && last->blocks == rule.blocks)
        last->to_bytes = rule.to_bytes;
    else if (tuning->rule_count < TUNING_MAX_RULES)
        tuning->rules[tuning->rule_count++] = rule;
}

static bool is_as_quick(const struct point *point, int candidate, int best) {
    return candidate != NO_CANDIDATE && point->timings[candidate].us > 0 &&
           point->timings[candidate].us <= TIMING_NOISE * point->timings[best].us;
}

/* Among equals the winner of the size before stays, which keeps the file short, and then the
 * model's choice. Multicast must be quicker than all others, and not only as quick. */
static int choose(const struct layout *layout, const struct point *point, int before,
                  bool with_multicast) {
    int best = point_quickest(layout, point, with_multicast),
        usual = point_quickest(layout, point, false);
    if (best == NO_CANDIDATE) return best;
    if (is_as_quick(point, usual, best)) best = usual;
    if (before != NO_CANDIDATE && is_as_quick(point, before, best) &&
        layout->candidates[before].uses_multicast == layout->candidates[best].uses_multicast)
        return before;
    return is_as_quick(point, point->modelled, best) ? point->modelled : best;
}

/* The same for a point of a series. If the winner of the size before also wins the size after, it
 * was probably just unlucky here. */
static int choose_at(const struct layout *layout, const struct series *series, int at, int before,
                     bool with_multicast) {
    const struct point *point = &series->points[at];
    int winner = choose(layout, point, before, with_multicast);
    if (before == NO_CANDIDATE || winner == NO_CANDIDATE || at + 1 == series->count ||
        layout->candidates[before].uses_multicast ||
        choose(layout, point + 1, before, with_multicast) != before)
        return winner;
    float us = point->timings[before].us;
    return us > 0 && us < LONE_WIN * point->timings[winner].us ? before : winner;
}

/* The size between two points at which the lines of their winners' times cross. */
static uint64_t crossing(const struct point *low, int first, int second) {
    const struct point *high = low + 1;
    float share = 0.5F;
    if (first != second && first != NO_CANDIDATE && second != NO_CANDIDATE &&
        low->timings[second].us > 0 && high->timings[first].us > 0) {
        float lead = fmaxf(low->timings[second].us - low->timings[first].us, 0);
        float lag = fmaxf(high->timings[first].us - high->timings[second].us, 0);
        if (lead + lag > 0) share = lead / (lead + lag);
    }
    uint64_t classes = (uint64_t)fminf(roundf(share * CLASSES), CLASSES - 1);
    return low->bytes + (high->bytes - low->bytes) / CLASSES * classes;
}

/* Adds the rules for the winners that use multicast, or for those that win without it. */
static void add_series(struct tuning *tuning, struct tuning_rule rule, const struct layout *layout,
                       const struct series *series, bool multicast) {
    int winner = choose(layout, series->points, NO_CANDIDATE, multicast);
    for (int i = 0; i < series->count; i++) {
        const struct point *point = &series->points[i];
        bool is_last = i + 1 == series->count;
        int next = is_last ? NO_CANDIDATE : choose_at(layout, series, i + 1, winner, multicast);
        rule.to_bytes = !is_last               ? crossing(point, winner, next)
                        : series->holds_beyond ? UINT64_MAX
                                               : point->bytes;
        if (winner != NO_CANDIDATE && layout->candidates[winner].uses_multicast == multicast) {
            rule.blocks = point->timings[winner].blocks;
            add(tuning, rule, &layout->candidates[winner]);
        }
        rule.from_bytes = rule.to_bytes;
        winner = next;
    }
}

struct tuning *rules_derive(const struct layout *layouts, int count, const char *device) {
    struct tuning *tuning = create(layouts, count, device);
    for (int table = 0; table < count; table++)
        for (enum collective collective = 0; collective <= REDUCE; collective++) {
            struct tuning_rule rule = {.table = table, .kind = introspect_kind(collective)};
            add_series(tuning, rule, &layouts[table], &layouts[table].series[collective], true);
            add_series(tuning, rule, &layouts[table], &layouts[table].series[collective], false);
        }
    return tuning;
}

struct tuning *rules_force(const struct layout *layout, const struct candidate *candidate,
                           const char *device) {
    struct tuning *tuning = create(layout, 1, device);
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        add(tuning, (struct tuning_rule){.to_bytes = UINT64_MAX, .kind = kind}, candidate);
    return tuning;
}
