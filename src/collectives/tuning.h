/* What comm-tune has measured on a machine: for each layout of ranks a table, whose rules name the
 * quickest variant for a collective and a range of sizes. tuning_file.h stores it. */
#ifndef COMM_COLLECTIVES_TUNING_H
#define COMM_COLLECTIVES_TUNING_H

#include "collectives/algorithms.h"

enum { TUNING_MAX_TABLES = 32, TUNING_MAX_RULES = 1024, TUNING_NAME_BYTES = 96 };

/* The communicator that a table was measured on. */
struct tuning_table {
    int hosts, ranks_per_host, blocks;
    char links[TUNING_NAME_BYTES];
};

/* It covers the sizes above `from_bytes`, up to and with `to_bytes`. */
struct tuning_rule {
    uint64_t from_bytes, to_bytes;
    uint8_t table, kind;
    struct variant variant;
    uint16_t blocks; /* the most to use, or zero for no limit */
};

/* Plain data, which init sends from rank 0 to the others. */
struct tuning {
    char path[SETTING_TEXT_BYTES];
    char device[TUNING_NAME_BYTES];
    int table_count, rule_count;
    struct tuning_table tables[TUNING_MAX_TABLES];
    struct tuning_rule rules[TUNING_MAX_RULES]; /* Where two overlap, the earlier is preferred. */
};

/* Whether two names are equal apart from case, spaces, hyphens and underscores. */
bool tuning_same_name(const char *left, const char *right);

/* The row that has this name and serves the collective, or -1. */
int tuning_find_row(const char *name, enum kind kind);

struct tuning_table tuning_describe(const struct plan *plan);

/* Of the tables for the plan's links, the one whose layout is nearest; or NULL. */
const struct tuning_table *tuning_find_table(const struct tuning *tuning, const struct plan *plan);

/* A table that would serve the plan if it had been measured on the same links, or NULL. */
const struct tuning_table *tuning_find_other_links(const struct tuning *tuning,
                                                   const struct plan *plan);

/* Whether the table was measured on just this layout. */
bool tuning_is_exact(const struct tuning_table *table, const struct plan *plan);

/* The plan with the table's numbers of hosts, ranks and blocks. It is good only for costs. */
struct plan tuning_measured_plan(const struct tuning_table *table, const struct plan *plan);

/* The plan by which a tuned row's can_run is judged. A measurement overrules the estimate that
 * links between all pairs do not pay on a network. */
static inline struct plan tuning_widen(const struct plan *plan) {
    struct plan wide = *plan;
    wide.direct |= plan->networked && plan->nranks <= PLAN_MAX_DIRECT_RANKS;
    return wide;
}

#endif
