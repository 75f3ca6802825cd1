#include "collective.h"
#include "base/types.h"
#include "contender.h"
#include "fatal.h"
#include "workload.h"
#include <stdio.h>
#include <stdlib.h>

/* A collective on one contender, with a call for each local rank. */
struct collective_subject {
    struct subject base;
    struct call calls[MAX_LOCAL_RANKS];
};

static const struct call *calls_of(const struct subject *subject) {
    return ((const struct collective_subject *)subject)->calls;
}

static void issue(const struct subject *subject) {
    subject->contender->variant->library->issue(subject->contender, calls_of(subject));
}

static void prepare(const struct subject *subject, int local, uint64_t input_set) {
    workload_prepare(worker_select(subject->contender->worker, local), &calls_of(subject)[local],
                     input_set);
}

static uint64_t count_wrong(const struct subject *subject, int local, uint64_t input_set) {
    const struct contender *contender = subject->contender;
    const struct library *library = contender->variant->library;
    struct call call = calls_of(subject)[local];
    if (library->predict) call.wire_error = library->predict(contender, &call).wire_error;
    return workload_count_wrong(worker_select(contender->worker, local), &call, input_set);
}

static void describe(struct collective_subject *subject, struct contender *contender,
                     const struct call *call, enum launch launch) {
    subject->base = (struct subject){contender, issue, prepare,
                                     contender->variant->library->is_limit ? NULL : count_wrong,
                                     .changes_inputs = call->in_place};
    snprintf(subject->base.name, sizeof subject->base.name, "%s of %zu bytes (%s, %s, %s place)",
             collective_traits[call->collective].name, workload_bytes(call), type_name(call->type),
             launch_names[launch], call->in_place ? "in" : "out of");
    contender_place(contender, call, subject->calls);
}

void collective_load(const struct contender *contender, const struct call *call) {
    struct call own = *call;
    watchdog_activity("making inputs");
    for (int local = 0; local < contender->worker->local_ranks; local++) {
        own.rank = contender->first_rank + local;
        workload_load(worker_select(contender->worker, local), &own);
    }
}

void collective_measure(struct worker *worker, struct contender *const *contenders, int count,
                        const struct call *call, enum launch launch, struct result *results) {
    struct collective_subject *all = allocate_or_die(count, sizeof *all);
    const struct subject **subjects = allocate_or_die(count, sizeof(void *));
    for (int i = 0; i < count; i++) {
        const struct library *library = contenders[i] ? contenders[i]->variant->library : NULL;
        if (!library || (library->supports && !library->supports(call))) continue;
        describe(&all[i], contenders[i], call, launch);
        subjects[i] = &all[i].base;
    }
    measurement_run(worker, subjects, count, launch, results);
    for (int i = 0; i < count; i++) {
        const struct contender *contender = all[i].base.contender;
        if (contender && contender->variant->library->predict)
            results[i].prediction = contender->variant->library->predict(contender, all[i].calls);
    }
    free(subjects);
    free(all);
}

uint64_t collective_check(struct contender *contender, const struct call *call,
                          enum launch launch) {
    struct collective_subject subject;
    describe(&subject, contender, call, launch);
    return measurement_check(&subject.base, launch);
}
