/* The program behind allreduce_perf and its siblings. It runs every case that the flags ask for. */
#include "command_line.h"
#include "contender.h"
#include "emulated_nic.h"
#include "fatal.h"
#include "json_report.h"
#include "table.h"
#include <stdlib.h>

struct sweep {
    struct worker worker;
    struct contender contenders[MAX_VARIANTS];
    bool reports; /* only the first worker does */
    struct table table;
    struct json_report json;
    uint64_t wrong;
};

static void sweep_sizes(struct sweep *sweep, struct row row) {
    const struct options *options = sweep->worker.options;
    if (sweep->reports) table_heading(&sweep->table, &row);
    for (long i = 0; !options->cycles || i < (long)options->cycles * options->size_count; i++) {
        row.asked_bytes = options->sizes[i % options->size_count];
        row.call.count = workload_count(&row.call, row.asked_bytes);
        FOR_EACH_IN(placement, options->placements) {
            row.call.in_place = placement == IN_PLACE;
            if (row.call.in_place && !collective_traits[row.call.collective].can_be_in_place)
                continue;
            measurement_run(sweep->contenders, &row.call, row.launch, row.results[placement]);
            for (int j = 0; j < options->variant_count; j++)
                sweep->wrong += row.results[placement][j].wrong;
        }
        if (!sweep->reports) continue;
        table_row(&sweep->table, &row);
        json_report_row(&sweep->json, &row);
    }
}

static void sweep_roots(struct sweep *sweep, struct row row) {
    struct worker *worker = &sweep->worker;
    watchdog_activity("making inputs");
    for (int local = 0; local < worker->local_ranks; local++) {
        row.call.rank = worker->first_rank + local;
        workload_load(worker_select(worker, local), &row.call);
    }
    int root = collective_traits[row.call.collective].has_root ? worker->options->root : 0;
    for (row.call.root = 0; row.call.root < worker->nranks; row.call.root++)
        if (root == EVERY_ROOT || root == row.call.root) sweep_sizes(sweep, row);
}

static void sweep_collective(struct sweep *sweep, enum collective collective, enum launch launch) {
    const struct options *options = sweep->worker.options;
    unsigned types = options->types, ops = options->ops;
    if (!collective_traits[collective].reduces) {
        ops = 1U << COMM_SUM;
        /* Beside other collectives, the first type is enough for one that only copies. */
        if (options->collectives != 1U << collective) types &= -types;
    }
    FOR_EACH_IN(type, types) {
        FOR_EACH_IN(op, ops) {
            struct call call = {collective, type, op, .nranks = sweep->worker.nranks};
            sweep_roots(sweep, (struct row){.call = call, .launch = launch});
        }
    }
}

static int work(const struct team_member *member, const void *argument) {
    const struct options *options = argument;
    struct sweep *sweep = allocate_or_die(1, sizeof *sweep);
    sweep->reports = member->index == 0;
    worker_open(&sweep->worker, member, options);
    emulated_nic_begin(&sweep->worker);
    for (int i = 0; i < options->variant_count; i++)
        contender_open(&sweep->contenders[i], &sweep->worker, &options->variants[i]);
    emulated_nic_end(&sweep->worker);
    if (sweep->reports) {
        json_report_open(&sweep->json, sweep->contenders);
        table_open(&sweep->table, sweep->contenders);
    }
    /* Graphs come last: once a communicator has been captured, its eager calls may cost more. */
    FOR_EACH_IN(launch, options->launches) {
        FOR_EACH_IN(collective, options->collectives) sweep_collective(sweep, collective, launch);
    }
    for (int i = 0; i < options->variant_count; i++) contender_close(&sweep->contenders[i]);
    if (sweep->reports) {
        table_close(&sweep->table, sweep->wrong);
        json_report_close(&sweep->json);
    }
    team_barrier(member);
    worker_close(&sweep->worker);
    int status = sweep->wrong ? STATUS_WRONG : 0;
    free(sweep);
    return status;
}

int main(int argc, char **argv) {
    static struct options options;
    command_line_parse(&options, argc, argv);
    emulated_nic_prepare_process(&options);
    /* Ranks of one process that share a GPU need a hardware queue each; the default is 8. */
    if (options.threads * options.ranks_per_thread > 1)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    return team_run(options.processes, options.threads, options.timeout_seconds, work, &options);
}
