#include "contender.h"
#include "base/system.h"
#include "base/types.h"
#include "environment.h"
#include "fatal.h"
#include "workload.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

static void apply_settings(struct overrides *overrides, const struct contender *contender) {
    const struct variant *variant = contender->variant;
    const struct team_member *member = contender->worker->member;
    for (int i = 0; i < variant->setting_count; i++)
        environment_override(overrides, variant->settings[i].name, variant->settings[i].value);
    if (variant->hosts == 0 || !variant->library->host_variable) return;
    char host[32];
    snprintf(host, sizeof host, "host%d", team_emulated_host(member, variant->hosts));
    environment_override(overrides, variant->library->host_variable, host);
}

/* Gives the first GPU's free memory for each rank on it. All workers wait while it is read. */
static double free_mib_per_rank(struct worker *worker) {
    if (!worker_on_gpu(worker)) return 0;
    team_barrier(worker->member);
    double bytes = worker->member->index == 0 ? device_free_bytes(worker_select(worker, 0)) : 0;
    return team_maximum(worker->member, bytes) / (1 << 20) / worker->ranks_per_gpu;
}

static double slowest_ms(struct contender *contender, void (*step)(struct contender *)) {
    const struct team_member *member = contender->worker->member;
    team_barrier(member);
    int64_t start_ns = system_machine_ns();
    step(contender);
    return team_maximum(member, (system_machine_ns() - start_ns) / 1e6);
}

/* A library may put off connecting and allocating until its first call. */
static void make_first_call(struct contender *contender) {
    struct call calls[MAX_LOCAL_RANKS];
    struct call first = {ALL_REDUCE, COMM_FLOAT32, COMM_SUM, .count = 1,
                         .nranks = contender->worker->nranks};
    contender_place(contender, &first, calls);
    contender->variant->library->issue(contender, calls);
    contender_wait(contender);
}

void contender_open(struct contender *contender, struct worker *worker,
                    const struct variant *variant) {
    const struct library *library = variant->library;
    *contender =
        (struct contender){.variant = variant, .worker = worker, .first_rank = worker->first_rank};
    memcpy(contender->buffers, worker->buffers, sizeof worker->buffers);
    watchdog_activity("opening %s", variant->name);
    if (variant->hosts > worker->member->processes)
        worker_usage_error(worker, "emulated hosts need a process for each");

    struct overrides overrides = {0};
    team_barrier(worker->member);
    if (worker->member->thread == 0) {
        apply_settings(&overrides, contender);
        if (library->load) library->load(contender);
    }
    double free_mib = free_mib_per_rank(worker);
    contender->init_ms = slowest_ms(contender, library->open);
    contender->first_call_ms = slowest_ms(contender, make_first_call);
    contender->gpu_mib = free_mib - free_mib_per_rank(worker);
    if (variant->registered && library->register_buffers) library->register_buffers(contender);
    team_barrier(worker->member);
    environment_end_overrides(&overrides, library->keeps_environment);
}

void contender_close(struct contender *contender) {
    const struct variant *variant = contender->variant;
    const struct library *library = variant->library;
    watchdog_activity("closing %s", variant->name);
    if (variant->registered && library->release_buffers) library->release_buffers(contender);
    if (!library->close) return;
    /* The memory that closing frees includes what the library allocated during the run. */
    double free_mib = free_mib_per_rank(contender->worker);
    library->close(contender);
    contender->gpu_mib = fmax(contender->gpu_mib, free_mib_per_rank(contender->worker) - free_mib);
}

void contender_place(const struct contender *contender, const struct call *call,
                     struct call *calls) {
    size_t offset = contender->variant->offset * type_bytes(call->type);
    for (int local = 0; local < contender->worker->local_ranks; local++) {
        const struct buffers *buffers = &contender->buffers[local];
        calls[local] = *call;
        calls[local].rank = contender->first_rank + local;
        workload_place(&calls[local], (char *)buffers->send + offset,
                       (char *)buffers->recv + offset);
    }
}

void contender_wait(struct contender *contender) {
    worker_wait(contender->worker);
    if (contender->variant->library->check_health)
        contender->variant->library->check_health(contender);
}
