#include "base/system.h"
#include "device.h"
#include "job_state.h"
#include "reference.h"
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Thread_local struct rank_state *self;

__attribute__((format(printf, 3, 0), noreturn)) static void
conclude(enum verdict verdict, const char *prefix, const char *format, va_list arguments) {
    enum verdict none = VERDICT_NONE;
    if (atomic_compare_exchange_strong(&job_state->verdict, &none, verdict)) {
        char *end = stpcpy(job_state->message, prefix);
        vsnprintf(end, sizeof job_state->message - strlen(prefix), format, arguments);
        job_state->message_written = true;
    }
    for (;;) pause(); /* the parent kills the job; an exit would make other ranks fail too */
}

void rank_fail(const char *file, int line, const char *format, ...) {
    char prefix[256];
    snprintf(prefix, sizeof prefix, "%s:%d: rank %d: ", file, line, self ? self->rank.index : -1);
    va_list arguments;
    va_start(arguments, format);
    conclude(VERDICT_FAILED, prefix, format, arguments);
}

void rank_skip(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    conclude(VERDICT_SKIPPED, "", format, arguments);
}

void rank_note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->note, sizeof self->note, format, arguments);
    va_end(arguments);
    if (self->rank.index == 0 && option_number("TEST_VERBOSE", 0))
        fprintf(stderr, "%s\n", self->note);
}

pid_t rank_process(int index) {
    while (!job_state->ranks[index].process) usleep(1000);
    return job_state->ranks[index].process;
}

bool rank_agrees(uint64_t key, uint64_t value) {
    uint64_t place = random_at(key), own = place >> 32 << 32 | (uint32_t)random_at(value);
    uint64_t other =
        atomic_exchange_explicit(&job_state->claims[place % JOB_CLAIMS], own, memory_order_relaxed);
    return other >> 32 != own >> 32 || other == own;
}

void rank_delay(void) {
    uint64_t draw = random_at(system_machine_ns());
    if (job_state->delay_ms && draw % 3 == 0) usleep(draw / 3 % job_state->delay_ms * 1000);
}

void rank_barrier(void) {
    pthread_barrier_wait(&job_state->barrier);
    rank_delay();
}

static void assign(const char *assignments) {
    char *copy = strdup(assignments), *rest = copy;
    for (char *value; (value = strsep(&rest, " "));) {
        const char *name = strsep(&value, "=");
        if (value) CHECK((*value ? setenv(name, value, 1) : unsetenv(name)) == 0);
    }
    free(copy);
}

void rank_set_environment(const struct rank *rank, const char *assignments) {
    rank_barrier();
    if (job_state->ranks[rank->index].leader == rank->index) assign(assignments);
    rank_barrier();
}

static int ranks_led_by(int leader) {
    int count = 0;
    for (int i = leader; i < job_state->job.nranks; i++)
        count += job_state->ranks[i].leader == leader;
    return count;
}

static void *run_rank(void *state) {
    self = state;
    self->process = getpid();
    device_open(&self->rank);
    job_state->job.run(&self->rank);
    return NULL;
}

static void enter_namespace(int rank) {
    const char *list = getenv("TEST_NAMESPACES");
    if (!list) return;
    const char *entry = list;
    for (int i = 0; i < rank; i++) {
        entry += strcspn(entry, ",");
        entry = entry[0] && entry[1] ? entry + 1 : list;
    }
    char path[256];
    snprintf(path, sizeof path, "%.*s", (int)strcspn(entry, ","), entry);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    CHECK_THAT(setns(file, CLONE_NEWNET) == 0, "cannot enter %s", path);
    close(file);
}

static void prepare_environment(int leader, int count) {
    const struct job *job = &job_state->job;
    char text[64];
    /* A stream that shares a hardware queue with a peer's spinning kernel never runs. But the
     * clients of MPS draw their queues from one small pool. */
    snprintf(text, sizeof text, "CUDA_DEVICE_MAX_CONNECTIONS=%d",
             count == job->nranks || count > 8 ? 32 : 4 * count);
    assign(option_on_gpu() ? text : "CUDA_VISIBLE_DEVICES=-1");
    snprintf(text, sizeof text, "COMM_HOST_ID=host%d", leader * job->hosts / job->nranks);
    if (job->hosts > 1) assign(text);
    /* Outside namespaces of their own, tests keep off the machine's real interfaces. */
    if (!getenv("TEST_NAMESPACES")) setenv("COMM_SOCKET_IFNAME", "lo", 0);
    if (job->environment) assign(job->environment);
    if (job->prepare) job->prepare(leader, job->argument);
}

void rank_run_process(int leader) {
    self = &job_state->ranks[leader];
    int count = ranks_led_by(leader);
    enter_namespace(leader);
    prepare_environment(leader, count);
    pthread_t threads[JOB_MAX_RANKS];
    for (int i = 1; i < count; i++)
        CHECK(pthread_create(&threads[i], NULL, run_rank, self + i) == 0);
    run_rank(self);
    for (int i = 1; i < count; i++) pthread_join(threads[i], NULL);
    device_close();
    exit(0); /* not _exit: the sanitizers report now */
}
