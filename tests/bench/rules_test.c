/* The rules that comm-tune derives from planted times. Runs beside other tests. */
#include "../../bench/tune/rules.h"
#include "collectives/tuning.h"
#include "support/options.h"
#include <stdlib.h>

enum { RING, TREE, SIZES = 5, FIRST_BYTES = 1024 };

/* The tree takes 10 us at each of five sizes, and the cost model chooses it. */
static struct tuning *derive(const float ring_us[SIZES]) {
    static struct layout layout = {.candidate_count = 2,
                                   .candidates = {{.algorithm = "ring"}, {.algorithm = "tree"}}};
    struct series *series = &layout.series[ALL_REDUCE];
    series->count = SIZES;
    for (int i = 0; i < SIZES; i++)
        series->points[i] = (struct point){
            (size_t)FIRST_BYTES << i, TREE, {[RING] = {ring_us[i], 0}, [TREE] = {10, 0}}};
    return rules_derive(&layout, 1, "a GPU");
}

/* It spells the winner of each size with the first letter of its name. */
static void expect_winners(const float ring_us[SIZES], const char *expected) {
    struct tuning *tuning = derive(ring_us);
    char winners[SIZES + 1] = "";
    for (int i = 0; i < SIZES; i++)
        for (const struct tuning_rule *rule = tuning->rules;
             rule < tuning->rules + tuning->rule_count; rule++) {
            uint64_t bytes = (uint64_t)FIRST_BYTES << i;
            bool is_ring = rule->variant.algorithm == tuning_find_row("ring", rule->kind);
            if (rule->from_bytes < bytes && bytes <= rule->to_bytes)
                winners[i] = is_ring ? 'r' : 't';
        }
    free(tuning);
    assert_string_equal(winners, expected);
}

static void the_quicker_algorithm_takes_its_sizes(void **state) {
    (void)state;
    expect_winners((float[]){20, 12, 9, 8, 7}, "ttrrr");
    expect_winners((float[]){20, 9, 9, 12, 20}, "trrtt");
}

static void a_lead_within_the_noise_changes_nothing(void **state) {
    (void)state;
    expect_winners((float[]){9.9F, 9.9F, 9.9F, 9.9F, 9.9F}, "ttttt");
}

static void a_win_at_one_size_alone_counts_only_if_it_is_large(void **state) {
    (void)state;
    expect_winners((float[]){14, 14, 8, 14, 14}, "ttttt");
    expect_winners((float[]){14, 14, 5, 14, 14}, "ttrtt");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_quicker_algorithm_takes_its_sizes),
        cmocka_unit_test(a_lead_within_the_noise_changes_nothing),
        cmocka_unit_test(a_win_at_one_size_alone_counts_only_if_it_is_large),
    };
    return RUN_TESTS(tests);
}
