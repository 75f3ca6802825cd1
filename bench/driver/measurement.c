#include "trial.h"
#include "base/system.h"
#include "base/types.h"
#include "contender.h"
#include "fatal.h"
#include "workload.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    BATCHES = 5,
    MOST_GRAPH_CALLS = 100,
    MOST_QUEUED = 500, /* beyond its queue's depth, a launch would wait for the GPU */
    MOST_HOST_CALLS = 1 << 20
};

/* One contender's part in the trial. A step is one call, or one replay of the graphs. */
struct trial {
    struct contender *contender;
    struct worker *worker;
    enum launch launch;
    struct call calls[MOST_LOCAL_RANKS];
    cuda_graph_exec_t graphs[MOST_LOCAL_RANKS];
    int calls_per_step, steps;
    double total_us[BATCHES], host_us[BATCHES];
    uint64_t wrong;
};

static void announce(const struct trial *trial) {
    const struct call *call = trial->calls;
    watchdog_activity("%s of %zu bytes (%s, %s, %s place) in %s", shapes[call->collective].name,
                      workload_bytes(call), type_name(call->type), launch_names[trial->launch],
                      call->in_place ? "in" : "out of", trial->contender->variant->name);
}

static void issue(struct trial *trial) {
    trial->contender->variant->library->issue(trial->contender, trial->calls);
}

static void capture(struct trial *trial, int calls) {
    struct worker *worker = trial->worker;
    for (int local = 0; local < worker->local_ranks; local++)
        DRIVER(capture_begin, worker_select(worker, local)->stream, CUDA_CAPTURE_THREAD_LOCAL);
    for (int i = 0; i < calls; i++) issue(trial);
    cuda_graph_t graphs[MOST_LOCAL_RANKS];
    int count = worker->local_ranks;
    for (int local = 0; local < count; local++)
        DRIVER(capture_end, worker_select(worker, local)->stream, &graphs[local]);
    for (int local = 0; local < count; local++) {
        worker_select(worker, local);
        DRIVER(graph_instantiate, &trial->graphs[local], graphs[local], 0);
        DRIVER(graph_destroy, graphs[local]);
    }
    trial->calls_per_step = calls;
}

static void drop_graphs(struct trial *trial) {
    for (int local = 0; local < trial->worker->local_ranks && trial->graphs[local]; local++) {
        worker_select(trial->worker, local);
        DRIVER(graph_exec_destroy, trial->graphs[local]);
        trial->graphs[local] = NULL;
    }
    trial->calls_per_step = 1;
}

static void replay(struct trial *trial) {
    for (int local = 0; local < trial->worker->local_ranks; local++)
        DRIVER(graph_launch, trial->graphs[local], worker_select(trial->worker, local)->stream);
}

/* Gives the time that the other work will take. On the host, one thread does that of all its ranks.
 */
static double queue_other_work(struct worker *worker) {
    int ms = worker->options->behind_ms;
    for (int local = 0; ms && local < (worker_on_gpu(worker) ? worker->local_ranks : 1); local++)
        device_keep_busy(worker_select(worker, local), ms);
    return ms * 1e3;
}

/* Gives the slowest worker's time from a common start until its steps are done. Batches that are
 * timed, and so have `host_us`, may be queued behind other work, which does not count. */
static double run_steps(struct trial *trial, int steps, double *host_us) {
    const struct member *member = trial->worker->member;
    const struct options *options = trial->worker->options;
    void (*step)(struct trial *) = trial->graphs[0] ? replay : issue;
    team_barrier(member);
    int64_t start_ns = system_machine_ns();
    double other_us = host_us ? queue_other_work(trial->worker) : 0;
    int64_t issuing_ns = other_us ? system_machine_ns() : start_ns;
    for (int i = 0; i < steps; i++) {
        step(trial);
        if (options->blocking) contender_wait(trial->contender);
        if (options->blocking % 2) team_barrier(member);
        watchdog_progress();
    }
    int64_t issued_ns = system_machine_ns();
    contender_wait(trial->contender);
    double total_us = team_maximum(member, (system_machine_ns() - start_ns) / 1e3 - other_us);
    if (host_us) *host_us = team_maximum(member, (issued_ns - issuing_ns) / 1e3);
    return total_us;
}

/* How many steps fill a batch. Two probes in a row must be long enough, as one may be a hiccup. */
static int fit_steps(struct trial *trial) {
    double batch_us = trial->worker->options->budget_ms * 1e3 / BATCHES, step_us = INFINITY;
    double most = worker_on_gpu(trial->worker) ? MOST_QUEUED : MOST_HOST_CALLS;
    for (int steps = 1, settled = 0; settled < 2;) {
        step_us = fmin(step_us, run_steps(trial, steps, NULL) / steps);
        int enough = (int)fmin(most, batch_us / 8 / step_us);
        settled = enough > 2 * steps ? 0 : settled + 1;
        if (settled == 0) steps = enough;
    }
    return (int)fmin(most, ceil(batch_us / step_us));
}

static void prepare(struct trial *trial, uint64_t draw) {
    for (int local = 0; local < trial->worker->local_ranks; local++)
        workload_prepare(worker_select(trial->worker, local), &trial->calls[local], draw);
    worker_wait(trial->worker);
}

static bool is_checked(const struct trial *trial) {
    return trial->worker->options->checks > 0 && !trial->contender->variant->library->is_limit;
}

static void verify(struct trial *trial, uint64_t draw) {
    for (int local = 0; local < trial->worker->local_ranks; local++)
        trial->wrong +=
            workload_count_wrong(worker_select(trial->worker, local), &trial->calls[local], draw);
}

/* Single calls, each on inputs that the library has not just seen. It ends on draw `last`. */
static void check(struct trial *trial, uint64_t last) {
    if (trial->launch == LAUNCH_GRAPH) capture(trial, 1);
    for (int left = trial->worker->options->checks; left-- > 0;) {
        prepare(trial, last - left);
        run_steps(trial, 1, NULL);
        verify(trial, last - left);
    }
    drop_graphs(trial);
}

static void size_batches(struct trial *trial) {
    const struct options *options = trial->worker->options;
    run_steps(trial, options->warmups, NULL);
    trial->steps = options->calls ? options->calls : fit_steps(trial);
    if (trial->launch == LAUNCH_EAGER) return;
    int calls = trial->steps;
    capture(trial, options->calls || calls < MOST_GRAPH_CALLS ? calls : MOST_GRAPH_CALLS);
    run_steps(trial, 1, NULL); /* the first launch uploads the graph */
    if (options->replays)
        trial->steps = options->replays;
    else
        trial->steps = options->calls || calls == 1 ? 1 : fit_steps(trial);
}

/* In place, each call changes the next one's input, so only single calls can be checked. */
static void time_batch(struct trial *trial, int batch, uint64_t draw) {
    bool verified = batch == BATCHES - 1 && is_checked(trial) && !trial->calls[0].in_place;
    announce(trial);
    if (verified) prepare(trial, draw);
    trial->total_us[batch] = run_steps(trial, trial->steps, &trial->host_us[batch]);
    if (verified) verify(trial, draw);
}

static int compare_doubles(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static struct result conclude(struct trial *trial) {
    uint64_t calls = (uint64_t)trial->steps * trial->calls_per_step;
    drop_graphs(trial);
    qsort(trial->total_us, BATCHES, sizeof(double), compare_doubles);
    qsort(trial->host_us, BATCHES, sizeof(double), compare_doubles);
    const struct library *library = trial->contender->variant->library;
    if (trial->worker->options->reports_host_time)
        memcpy(trial->total_us, trial->host_us, sizeof trial->total_us);
    return (struct result){.ran = true,
                           .checked = is_checked(trial),
                           .time_us = trial->total_us[BATCHES / 2] / calls,
                           .fastest_us = trial->total_us[0] / calls,
                           .slowest_us = trial->total_us[BATCHES - 1] / calls,
                           .host_us = trial->host_us[BATCHES / 2] / calls,
                           .forecast = library->forecast
                                           ? library->forecast(trial->contender, trial->calls)
                                           : (struct forecast){0},
                           .calls = calls,
                           .wrong = (uint64_t)team_sum(trial->worker->member, trial->wrong)};
}

void trial_run(struct contender *contenders, const struct call *call, enum launch launch,
               struct result *results) {
    struct worker *worker = contenders[0].worker;
    int count = worker->options->variant_count;
    uint64_t draw = worker->draws += worker->options->checks + 1;
    struct trial *trials = allocate_or_die(count, sizeof *trials);
    for (int i = 0; i < count; i++) {
        const struct library *library = contenders[i].variant->library;
        if (library->supports && !library->supports(call)) continue;
        struct trial *trial = &trials[i];
        *trial = (struct trial){&contenders[i], worker, launch, .calls_per_step = 1};
        contender_place(&contenders[i], call, trial->calls);
        announce(trial);
        if (is_checked(trial))
            check(trial, draw - 1);
        else
            prepare(trial, draw - 1);
        size_batches(trial);
    }
    for (int batch = 0; batch < BATCHES; batch++)
        for (int i = 0; i < count; i++)
            if (trials[i].contender) time_batch(&trials[i], batch, draw);
    for (int i = 0; i < count; i++)
        results[i] = trials[i].contender ? conclude(&trials[i]) : (struct result){0};
    free(trials);
}
