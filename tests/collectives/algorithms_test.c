/* Every row of the table of algorithms is complete, and names a kernel file and a word of COMM_ALGO
 * that exist. */
#include "collectives/algorithms.h"
#include "collectives/rail_patterns.h"
#include "device/kernels.h"
#include "support/options.h"
#include <string.h>

static const char *const *family_words(void) {
    const struct setting *setting = settings_table;
    while (strcmp(setting->name, "COMM_ALGO") != 0) setting++;
    return setting->words;
}

static bool has_known_family(const struct algorithm *row) {
    for (int family = ALGORITHM_AUTO + 1; row->family && family_words()[family]; family++)
        if (algorithm_is_in_family(row, family)) return true;
    return false;
}

/* Returns the row's first fault, or "". */
static const char *fault_of(const struct algorithm *row) {
    static const struct kernels unloaded;
    if (!row->name || !row->kinds) return "it lacks a name or collectives";
    if (!row->pattern.name) return "it lacks a pattern";
    if (!row->can_run || !row->is_candidate || !row->demand) return "it lacks a function";
    if (row->rdma_channels < 1 || row->tcp_channels < 1) return "it has no channels on a network";
    if (!has_known_family(row)) return "COMM_ALGO does not have its family's word";
    if (!row->kernel || !kernels_find(&unloaded, row->kernel)) return "its kernel file is missing";
    if (row->stages && !row->uses_multicast &&
        (!row->uneven_kernel || !kernels_find(&unloaded, row->uneven_kernel)))
        return "its kernel for uneven hosts is missing";
    bool is_on_rail = row->route == ROUTE_RAIL || row->route == ROUTE_RAIL_TREES;
    if (is_on_rail != (row->stages == STAGES_BY_RAIL) ||
        (row->route == ROUTE_RANK_ORDER) != (row->stages == STAGES_IN_RANK_ORDER))
        return "its route does not suit its stages";
    if (row->stages == STAGES_BY_RAIL && row->rail_pattern == RAIL_PATTERN_NONE)
        return "the hierarchical kernel lacks its pattern";
    return "";
}

static void every_row_is_complete(void **state) {
    for (const struct algorithm *row = algorithms; row < algorithms + algorithm_count; row++)
        if (*fault_of(row)) fail_msg("row %td, %s: %s", row - algorithms, row->name, fault_of(row));
}

static void every_word_of_comm_algo_has_a_row(void **state) {
    for (int family = ALGORITHM_AUTO + 1; family_words()[family]; family++) {
        int rows = 0;
        for (int index = 0; index < algorithm_count; index++)
            rows += algorithm_is_in_family(&algorithms[index], family);
        if (rows == 0) fail_msg("no row has the family %s", family_words()[family]);
    }
}

#define EXPECT_FAULT(row, field, value, words)                                                     \
    do {                                                                                           \
        struct algorithm spoiled = *(row);                                                         \
        spoiled.field = value;                                                                     \
        assert_non_null(strstr(fault_of(&spoiled), words));                                        \
    } while (0)

static void planted_mistakes_are_found(void **state) {
    const struct algorithm *row = algorithms;
    while (row->stages != STAGES_BY_RAIL) row++;
    EXPECT_FAULT(row, kernel, "stagse", "kernel file");
    EXPECT_FAULT(row, uneven_kernel, NULL, "uneven hosts");
    EXPECT_FAULT(row, family, "hierarchic", "COMM_ALGO");
    EXPECT_FAULT(row, demand, NULL, "lacks a function");
    EXPECT_FAULT(row, tcp_channels, 0, "no channels");
    EXPECT_FAULT(row, route, ROUTE_WORLD, "route");
    EXPECT_FAULT(row, rail_pattern, RAIL_PATTERN_NONE, "lacks its pattern");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_row_is_complete),
        cmocka_unit_test(every_word_of_comm_algo_has_a_row),
        cmocka_unit_test(planted_mistakes_are_found),
    };
    return RUN_TESTS(tests);
}
