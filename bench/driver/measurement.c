#include "measurement.h"
#include "base/system.h"
#include "contender.h"
#include "fatal.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    BATCHES = 5,
    MAX_GRAPH_CALLS = 100,
    MAX_QUEUED = 500, /* beyond its queue's depth, a launch would wait for the GPU */
    MAX_HOST_CALLS = 1 << 20
};

/* The measurement of one subject. A step is one call, or one replay of the graphs. */
struct measurement {
    const struct subject *subject;
    struct worker *worker;
    enum launch launch;
    cuda_graph_exec_t graphs[MAX_LOCAL_RANKS];
    int calls_per_step, steps;
    double total_us[BATCHES], host_us[BATCHES];
    uint64_t wrong;
};

static void set_activity(const struct measurement *measurement) {
    const struct subject *subject = measurement->subject;
    watchdog_activity("%s in %s", subject->name, subject->contender->variant->name);
}

static void issue(struct measurement *measurement) {
    measurement->subject->issue(measurement->subject);
}

static void capture(struct measurement *measurement, int calls) {
    struct worker *worker = measurement->worker;
    for (int local = 0; local < worker->local_ranks; local++)
        DRIVER(capture_begin, worker_select(worker, local)->stream, CUDA_CAPTURE_THREAD_LOCAL);
    for (int i = 0; i < calls; i++) issue(measurement);
    cuda_graph_t graphs[MAX_LOCAL_RANKS];
    int count = worker->local_ranks;
    for (int local = 0; local < count; local++)
        DRIVER(capture_end, worker_select(worker, local)->stream, &graphs[local]);
    for (int local = 0; local < count; local++) {
        worker_select(worker, local);
        DRIVER(graph_instantiate, &measurement->graphs[local], graphs[local], 0);
        DRIVER(graph_destroy, graphs[local]);
    }
    measurement->calls_per_step = calls;
}

static void drop_graphs(struct measurement *measurement) {
    for (int local = 0; local < measurement->worker->local_ranks && measurement->graphs[local];
         local++) {
        worker_select(measurement->worker, local);
        DRIVER(graph_exec_destroy, measurement->graphs[local]);
        measurement->graphs[local] = NULL;
    }
    measurement->calls_per_step = 1;
}

static void replay(struct measurement *measurement) {
    for (int local = 0; local < measurement->worker->local_ranks; local++)
        DRIVER(graph_launch, measurement->graphs[local],
               worker_select(measurement->worker, local)->stream);
}

/* Queues the work that --behind asks for, and gives the time that it will take. On the host, a
 * thread does that work once for all of its ranks. */
static double queue_other_work(struct worker *worker) {
    int ms = worker->options->behind_ms;
    for (int local = 0; ms && local < (worker_on_gpu(worker) ? worker->local_ranks : 1); local++)
        device_keep_busy(worker_select(worker, local), ms);
    return ms * 1e3;
}

/* Gives the slowest worker's time from a common start until its steps are done. Batches that are
 * timed, and so have `host_us`, may be queued behind other work, which does not count. */
static double run_steps(struct measurement *measurement, int steps, double *host_us) {
    const struct team_member *member = measurement->worker->member;
    const struct options *options = measurement->worker->options;
    void (*step)(struct measurement *) = measurement->graphs[0] ? replay : issue;
    team_barrier(member);
    int64_t start_ns = system_machine_ns();
    double other_us = host_us ? queue_other_work(measurement->worker) : 0;
    int64_t issuing_ns = other_us ? system_machine_ns() : start_ns;
    for (int i = 0; i < steps; i++) {
        step(measurement);
        if (options->blocking) contender_wait(measurement->subject->contender);
        if (options->blocking % 2) team_barrier(member);
        watchdog_progress();
    }
    int64_t issued_ns = system_machine_ns();
    contender_wait(measurement->subject->contender);
    double total_us = team_maximum(member, (system_machine_ns() - start_ns) / 1e3 - other_us);
    if (host_us) *host_us = team_maximum(member, (issued_ns - issuing_ns) / 1e3);
    return total_us;
}

/* Gives the number of steps that fill a batch. Two probes in a row must be long enough, since one
 * alone may have been delayed by chance. */
static int fit_steps(struct measurement *measurement) {
    double batch_us = measurement->worker->options->budget_ms * 1e3 / BATCHES, step_us = INFINITY;
    double most = worker_on_gpu(measurement->worker) ? MAX_QUEUED : MAX_HOST_CALLS;
    for (int steps = 1, settled = 0; settled < 2;) {
        step_us = fmin(step_us, run_steps(measurement, steps, NULL) / steps);
        int enough = (int)fmin(most, batch_us / 8 / step_us);
        settled = enough > 2 * steps ? 0 : settled + 1;
        if (settled == 0) steps = enough;
    }
    return (int)fmin(most, ceil(batch_us / step_us));
}

static void prepare(struct measurement *measurement, uint64_t input_set) {
    for (int local = 0; local < measurement->worker->local_ranks; local++)
        measurement->subject->prepare(measurement->subject, local, input_set);
    worker_wait(measurement->worker);
}

static bool is_checked(const struct measurement *measurement) {
    return measurement->worker->options->checks > 0 && measurement->subject->count_wrong;
}

static void verify(struct measurement *measurement, uint64_t input_set) {
    for (int local = 0; local < measurement->worker->local_ranks; local++)
        measurement->wrong +=
            measurement->subject->count_wrong(measurement->subject, local, input_set);
}

/* Checks single calls, each on inputs that the library has not just seen. The last call uses
 * input set `last`. */
static void check(struct measurement *measurement, uint64_t last) {
    if (measurement->launch == LAUNCH_GRAPH) capture(measurement, 1);
    for (int left = measurement->worker->options->checks; left-- > 0;) {
        prepare(measurement, last - left);
        run_steps(measurement, 1, NULL);
        verify(measurement, last - left);
    }
    drop_graphs(measurement);
}

static void size_batches(struct measurement *measurement) {
    const struct options *options = measurement->worker->options;
    /* Each warm-up runs alone, since the first may connect the ranks. */
    for (int i = 0; i < options->warmups; i++) run_steps(measurement, 1, NULL);
    measurement->steps = options->calls ? options->calls : fit_steps(measurement);
    if (measurement->launch == LAUNCH_EAGER) return;
    int calls = measurement->steps;
    capture(measurement, options->calls || calls < MAX_GRAPH_CALLS ? calls : MAX_GRAPH_CALLS);
    run_steps(measurement, 1, NULL); /* the first launch uploads the graph */
    if (options->replays)
        measurement->steps = options->replays;
    else
        measurement->steps = options->calls || calls == 1 ? 1 : fit_steps(measurement);
}

static void time_batch(struct measurement *measurement, int batch, uint64_t input_set) {
    bool verified =
        batch == BATCHES - 1 && is_checked(measurement) && !measurement->subject->changes_inputs;
    set_activity(measurement);
    if (verified) prepare(measurement, input_set);
    measurement->total_us[batch] =
        run_steps(measurement, measurement->steps, &measurement->host_us[batch]);
    if (verified) verify(measurement, input_set);
}

static int compare_doubles(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static struct result summarize(struct measurement *measurement) {
    uint64_t calls = (uint64_t)measurement->steps * measurement->calls_per_step;
    drop_graphs(measurement);
    qsort(measurement->total_us, BATCHES, sizeof(double), compare_doubles);
    qsort(measurement->host_us, BATCHES, sizeof(double), compare_doubles);
    if (measurement->worker->options->reports_host_time)
        memcpy(measurement->total_us, measurement->host_us, sizeof measurement->total_us);
    return (struct result){.ran = true,
                           .checked = is_checked(measurement),
                           .time_us = measurement->total_us[BATCHES / 2] / calls,
                           .fastest_us = measurement->total_us[0] / calls,
                           .slowest_us = measurement->total_us[BATCHES - 1] / calls,
                           .host_us = measurement->host_us[BATCHES / 2] / calls,
                           .calls = calls,
                           .wrong =
                               (uint64_t)team_sum(measurement->worker->member, measurement->wrong)};
}

void measurement_run(struct worker *worker, const struct subject *const *subjects, int count,
                     enum launch launch, struct result *results) {
    uint64_t input_set = worker->input_sets += worker->options->checks + 1;
    struct measurement *measurements = allocate_or_die(count, sizeof *measurements);
    for (int i = 0; i < count; i++) {
        if (!subjects[i]) continue;
        struct measurement *measurement = &measurements[i];
        *measurement = (struct measurement){subjects[i], worker, launch, .calls_per_step = 1};
        set_activity(measurement);
        if (is_checked(measurement))
            check(measurement, input_set - 1);
        else
            prepare(measurement, input_set - 1);
        size_batches(measurement);
    }
    for (int batch = 0; batch < BATCHES; batch++)
        for (int i = 0; i < count; i++)
            if (subjects[i]) time_batch(&measurements[i], batch, input_set);
    for (int i = 0; i < count; i++)
        results[i] = subjects[i] ? summarize(&measurements[i]) : (struct result){0};
    free(measurements);
}

uint64_t measurement_check(const struct subject *subject, enum launch launch) {
    struct worker *worker = subject->contender->worker;
    struct measurement measurement = {subject, worker, launch, .calls_per_step = 1};
    set_activity(&measurement);
    check(&measurement, worker->input_sets += worker->options->checks);
    return (uint64_t)team_sum(worker->member, (double)measurement.wrong);
}
