#include "checks.h"
#include "../driver/collective.h"
#include "../driver/contender.h"
#include "../driver/variant.h"
#include "../driver/workload.h"
#include "base/signature.h"
#include "progress.h"
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

/* The large size fills every slot of a link, and is past the thresholds for zero-copy and gates. */
enum { ODD_BYTES = 4100, TYPED_BYTES = 64 << 10, LARGE_BYTES = 16 << 20 };

static const char STEP[] = "checking results";

void checks_record(struct session *session, const char *name, uint64_t wrong) {
    session->wrong += wrong;
    if (session->check_count < MAX_CHECKS) {
        struct check *check = &session->checks[session->check_count++];
        snprintf(check->name, sizeof check->name, "%s", name);
        check->wrong = wrong;
    }
    if (wrong)
        progress_print(session, "WRONG  %s: %llu elements\n", name, (unsigned long long)wrong);
    else
        progress_print(session, "ok     %s\n", name);
}

static uint64_t check_collectives(struct session *session, struct contender *contender, int nranks,
                                  enum launch launch) {
    const size_t sizes[] = {sizeof(float) * nranks, ODD_BYTES, LARGE_BYTES};
    enum collective last = contender->variant->has_windows ? PUT : SEND_RECV;
    uint64_t wrong = 0;
    for (enum collective collective = 0; collective <= last; collective++) {
        struct call call = {collective, COMM_FLOAT32, COMM_SUM, nranks - 1, .nranks = nranks};
        collective_load(contender, &call);
        for (int i = 0; i < 3; i++) {
            call.count = workload_count(&call, MIN(sizes[i], session->largest_bytes));
            call.in_place = sizes[i] == ODD_BYTES && collective_traits[collective].can_be_in_place;
            wrong += collective_check(contender, &call, launch);
        }
    }
    return wrong;
}

static uint64_t check_types(struct session *session, struct contender *contender, int nranks) {
    uint64_t wrong = 0;
    for (int type = 0; type < TYPE_COUNT; type++)
        for (int op = 0; op <= COMM_AVG; op++) {
            struct call call = {ALL_REDUCE, type, op, .nranks = nranks};
            collective_load(contender, &call);
            call.count = workload_count(&call, MIN(TYPED_BYTES, session->largest_bytes));
            wrong += collective_check(contender, &call, LAUNCH_EAGER);
        }
    return wrong;
}

/* On a machine with a GPU, only GPU buffers can be registered. */
static bool can_register(const struct worker *worker) {
    return team_sum(worker->member, !worker_on_gpu(worker) && device_gpu_count() > 0) == 0;
}

static uint64_t check_registered(struct session *session, const struct contender *contender,
                                 int nranks, bool as_windows) {
    struct variant variant = *contender->variant;
    struct contender registered = *contender;
    variant.registered = true;
    variant.has_windows = as_windows;
    registered.variant = &variant;
    variant.library->register_buffers(&registered);
    uint64_t wrong = check_collectives(session, &registered, nranks, LAUNCH_EAGER);
    if (as_windows) wrong += check_types(session, &registered, nranks);
    variant.library->release_buffers(&registered);
    return wrong;
}

uint64_t checks_run_on(struct session *session, struct contender *contender, int nranks) {
    return check_collectives(session, contender, nranks, LAUNCH_EAGER) +
           check_types(session, contender, nranks) +
           check_registered(session, contender, nranks, true);
}

/* Checks the path that jobs fall back to if a better one fails, unless the user has chosen. */
static void check_fallback(struct session *session, const char *name, const char *words) {
    struct variant variant = {0};
    struct contender contender;
    variant_parse(&variant, words);
    if (team_sum(session->worker->member, getenv(variant.settings[0].name) != NULL) > 0) return;
    contender_open(&contender, session->worker, &variant);
    checks_record(session, name,
                  check_collectives(session, &contender, session->worker->nranks, LAUNCH_EAGER));
    contender_close(&contender);
    team_barrier(session->worker->member);
}

void checks_run(struct session *session) {
    struct worker *worker = session->worker;
    struct contender *world = session->contenders;
    int nranks = worker->nranks;
    progress_show(session, STEP, 0);
    checks_record(session, "every collective",
                  check_collectives(session, world, nranks, LAUNCH_EAGER));
    checks_record(session, "every type and operator", check_types(session, world, nranks));
    progress_show(session, STEP, 0.4);
    if (can_register(worker)) {
        checks_record(session, "registered buffers",
                      check_registered(session, world, nranks, false));
        checks_record(session, "windows", check_registered(session, world, nranks, true));
    }
    if (!worker_on_gpu(worker)) return;
    progress_show(session, STEP, 0.8);
    checks_record(session, "graphs", check_collectives(session, world, nranks, LAUNCH_GRAPH));
    if (worker->options->emulated_nic_hosts) return;
    if (nranks > session->health.hosts)
        check_fallback(session, "without p2p", "libcomm,COMM_TRANSPORT=^p2p");
    if (*session->health.ranks->nic)
        check_fallback(session, "without GPUDirect", "libcomm,COMM_GPU_DIRECT=0");
}
