/* comm-status's search for a slow rank, on made-up timelines, so that the machine's own load does
 * not count. TEST_RUNS is the number of jobs of each sort. Runs in the background. */
#include "../../tools/comm-status/lateness.h"
#include "control/status/history.h"
#include "support/options.h"
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 32, ASKED_MS = 4500, TIMELINE_MS = 6000, LOADING_MS = 250 };

/* SLOW_START has even steps, but the first two are long, as when a framework loads its kernels. */
enum program { EXPERTS, BUBBLES, EVEN_STEPS, SLOW_START };

struct sort {
    enum program program;
    int nranks, victim;
    double factor; /* The victim works this many times as long. */
};

/* What each rank does in each millisecond. */
static struct moment { bool works, calls; } timelines[MOST_RANKS][TIMELINE_MS];

/* Returns the time at which the work ends, with a call. */
static int work(const struct sort *sort, int rank, int start_ms, double ms) {
    int end_ms = start_ms + (int)(rank == sort->victim ? ms * sort->factor : ms);
    for (int at = start_ms; at < end_ms; at++) timelines[rank][at].works = true;
    timelines[rank][end_ms].calls = true;
    return end_ms;
}

static int run_step(const struct sort *sort, int start_ms) {
    int end_ms = start_ms, nranks = sort->nranks, loading_ms = 0;
    if (sort->program == SLOW_START && start_ms < 2 * LOADING_MS)
        loading_ms = LOADING_MS * (start_ms ? 1 + (int)(lrand48() % 6) : 1);
    for (int i = 0; sort->program == BUBBLES && i < 2 * nranks; i++)
        end_ms = work(sort, i < nranks ? i : 2 * nranks - 1 - i, end_ms, 10 + 1.3 * drand48());
    for (int rank = 0; sort->program != BUBBLES && rank < nranks; rank++) {
        double ms = sort->program == EXPERTS ? 10 + 20 * drand48() : 60;
        int own_ms = work(sort, rank, start_ms, loading_ms ? loading_ms : ms);
        end_ms = own_ms > end_ms ? own_ms : end_ms;
    }
    return end_ms + 1;
}

/* The control thread looks every 50 ms at a rank that makes collectives, and else every 200 ms. */
static struct rank_report observe(const struct moment *timeline, bool has_collectives) {
    struct history history = {0};
    struct snapshot now = {0};
    int tick_ms = has_collectives ? 50 : 200, phase = (int)(lrand48() % tick_ms);
    for (now.ms = 1; now.ms <= ASKED_MS; now.ms++) {
        now.waited_us += timeline[now.ms].works ? 0 : 1000;
        *(has_collectives ? &now.collectives : &now.transfers) += timeline[now.ms].calls;
        if (now.ms % tick_ms == phase || now.ms == ASKED_MS) history_add(&history, &now);
    }
    struct rank_report report = {.period = has_collectives, .age_s = ASKED_MS / 1000.F};
    history_report(&history, &report);
    return report;
}

static int find_latest_rank(const struct sort *sort) {
    memset(timelines, 0, sort->nranks * sizeof *timelines);
    for (int ms = 0; ms < ASKED_MS;) ms = run_step(sort, ms);
    static struct rank_report reports[MOST_RANKS];
    struct status_member members[MOST_RANKS];
    struct status_rank places[MOST_RANKS];
    struct rank_row rows[MOST_RANKS];
    struct status_group group = {.nranks = sort->nranks, .ranks = places}, *groups = &group;
    for (int rank = 0; rank < sort->nranks; rank++) {
        reports[rank] = observe(timelines[rank], sort->program >= EVEN_STEPS);
        places[rank] = (struct status_rank){NULL, &group, &members[rank], .report = &reports[rank]};
        members[rank] = (struct status_member){.ranks = &places[rank], .row = rank};
        rows[rank] = (struct rank_row){.member = &members[rank]};
    }
    lateness_find(
        &(struct job){rows, .groups = &groups, .rank_count = sort->nranks, .group_count = 1});
    int latest = NO_RANK;
    for (int rank = 0; rank < sort->nranks; rank++)
        if (rows[rank].is_late &&
            (latest == NO_RANK || rows[rank].late_share > rows[latest].late_share))
            latest = rank;
    return latest;
}

static void count_mistakes(const struct sort *sorts, int count, long most_a_thousand) {
    long runs = option_number("TEST_RUNS", 200), mistakes = 0;
    srand48(option_number("TEST_SEED", 1));
    for (const struct sort *sort = sorts; sort < sorts + count; sort++)
        for (long run = 0; run < runs; run++) mistakes += find_latest_rank(sort) != sort->victim;
    print_message("%ld mistakes in %ld jobs\n", mistakes, runs * count);
    assert_true(mistakes * 1000 <= most_a_thousand * runs * count);
}

static void chance_and_bubbles_blame_no_rank(void **state) {
    static const struct sort sorts[] = {{EXPERTS, 2, NO_RANK, 1},
                                        {EXPERTS, 4, NO_RANK, 1},
                                        {EXPERTS, 8, NO_RANK, 1},
                                        {EXPERTS, 32, NO_RANK, 1},
                                        {BUBBLES, 8, NO_RANK, 1}};
    count_mistakes(sorts, COUNT_OF(sorts), 2);
}

static void a_rank_that_is_late_all_along_is_found(void **state) {
    static const struct sort sorts[] = {{EXPERTS, 4, 1, 2},
                                        {EXPERTS, 32, 9, 2},
                                        {BUBBLES, 4, 0, 2},
                                        {BUBBLES, 8, 3, 2},
                                        {EVEN_STEPS, 8, 7, 1.1}};
    count_mistakes(sorts, COUNT_OF(sorts), 10);
}

static void a_slow_start_hides_no_late_rank(void **state) {
    static const struct sort sorts[] = {{SLOW_START, 3, 1, 1.1}, {SLOW_START, 8, 7, 1.1}};
    count_mistakes(sorts, COUNT_OF(sorts), 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chance_and_bubbles_blame_no_rank),
        cmocka_unit_test(a_rank_that_is_late_all_along_is_found),
        cmocka_unit_test(a_slow_start_hides_no_late_rank),
    };
    return RUN_TESTS(tests);
}
