/* The program behind allreduce_perf and its siblings. It runs every case that the flags ask for. */
#include "collective.h"
#include "command_line.h"
#include "fatal.h"
#include "json_report.h"
#include "launcher.h"
#include "table.h"
#include <stdlib.h>

struct sweep {
    struct worker *worker;
    struct contender *contenders[MAX_VARIANTS];
    bool reports; /* only the first worker does */
    struct table table;
    struct json_report json;
    uint64_t wrong;
};

static void sweep_sizes(struct sweep *sweep, struct row row) {
    const struct options *options = sweep->worker->options;
    if (sweep->reports) table_heading(&sweep->table, &row);
    for (long i = 0; !options->cycles || i < (long)options->cycles * options->size_count; i++) {
        row.asked_bytes = options->sizes[i % options->size_count];
        row.call.count = workload_count(&row.call, row.asked_bytes);
        FOR_EACH_IN(placement, options->placements) {
            row.call.in_place = placement == IN_PLACE;
            if (row.call.in_place && !collective_traits[row.call.collective].can_be_in_place)
                continue;
            collective_measure(sweep->worker, sweep->contenders, options->variant_count, &row.call,
                               row.launch, row.results[placement]);
            for (int j = 0; j < options->variant_count; j++)
                sweep->wrong += row.results[placement][j].wrong;
        }
        if (!sweep->reports) continue;
        table_row(&sweep->table, &row);
        json_report_row(&sweep->json, &row);
    }
}

static void sweep_roots(struct sweep *sweep, struct row row) {
    struct worker *worker = sweep->worker;
    collective_load(sweep->contenders[0], &row.call);
    int root = collective_traits[row.call.collective].has_root ? worker->options->root : 0;
    for (row.call.root = 0; row.call.root < worker->nranks; row.call.root++)
        if (root == EVERY_ROOT || root == row.call.root) sweep_sizes(sweep, row);
}

static void sweep_collective(struct sweep *sweep, enum collective collective, enum launch launch) {
    const struct options *options = sweep->worker->options;
    unsigned types = options->types, ops = options->ops;
    if (!collective_traits[collective].reduces) {
        ops = 1U << COMM_SUM;
        /* Beside other collectives, the first type is enough for one that only copies. */
        if (options->collectives != 1U << collective) types &= -types;
    }
    FOR_EACH_IN(type, types) {
        FOR_EACH_IN(op, ops) {
            struct call call = {collective, type, op, .nranks = sweep->worker->nranks};
            sweep_roots(sweep, (struct row){.call = call, .launch = launch});
        }
    }
}

static uint64_t measure(struct contender *contenders, void **state) {
    struct sweep *sweep = *state = allocate_or_die(1, sizeof *sweep);
    sweep->worker = contenders->worker;
    const struct options *options = sweep->worker->options;
    for (int i = 0; i < options->variant_count; i++) sweep->contenders[i] = &contenders[i];
    sweep->reports = sweep->worker->member->index == 0;
    if (sweep->reports) {
        json_report_open(&sweep->json, contenders);
        table_open(&sweep->table, contenders);
    }
    /* Graphs come last: once a communicator has been captured, its eager calls may cost more. */
    FOR_EACH_IN(launch, options->launches) {
        FOR_EACH_IN(collective, options->collectives) sweep_collective(sweep, collective, launch);
    }
    return sweep->wrong;
}

static void finish(void *state, uint64_t wrong) {
    struct sweep *sweep = state;
    if (sweep->reports) {
        table_close(&sweep->table, wrong);
        json_report_close(&sweep->json);
    }
    free(sweep);
}

int main(int argc, char **argv) {
    static struct options options;
    command_line_parse(&options, NULL, argc, argv);
    return launcher_run(&options, &(struct benchmark){measure, finish});
}
