#include "team.h"
#include "base/system.h"
#include "fatal.h"
#include "tcp_team.h"
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { YIELD_NS = 2000000, SURVIVOR_GRACE_US = 1000000 };

/* The workers of this process, and of the processes that were forked with it, exchange messages
 * in this shared memory. */
static struct mailbox {
    unsigned local_workers;
    atomic_uint arrived, round;
    _Alignas(64) char messages[];
} * mailbox;

/* It joins the processes that a launcher has started. */
static const struct mpi_module *launched;

struct job {
    struct team_member member;
    int (*work)(const struct team_member *, const void *);
    const void *argument;
    pthread_t thread;
};

const struct mpi_module *team_mpi(void) { return launched == &tcp_team ? NULL : launched; }

static bool is_under_mpi(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMI_SIZE") || getenv("PMIX_RANK");
}

bool team_has_launcher(void) {
    return is_under_mpi() || tcp_team_is_under_torchrun() || tcp_team_is_under_srun();
}

static void local_barrier(void) {
    unsigned round = atomic_load(&mailbox->round);
    if (atomic_fetch_add(&mailbox->arrived, 1) + 1 == mailbox->local_workers) {
        atomic_store(&mailbox->arrived, 0);
        atomic_fetch_add(&mailbox->round, 1);
        syscall(SYS_futex, &mailbox->round, FUTEX_WAKE, INT_MAX, NULL);
    }
    for (int64_t start_ns = system_machine_ns(); atomic_load(&mailbox->round) == round;)
        if (system_machine_ns() - start_ns < YIELD_NS)
            sched_yield();
        else
            syscall(SYS_futex, &mailbox->round, FUTEX_WAIT, round, NULL);
}

/* Gives every worker's message, readable until the caller's next local barrier. */
static const void *exchange(const struct team_member *self, const void *mine, size_t bytes) {
    memcpy(mailbox->messages + self->index * bytes, mine, bytes);
    local_barrier();
    if (launched && self->thread == 0)
        launched->gather_in_place(mailbox->messages, bytes * mailbox->local_workers);
    if (launched) local_barrier();
    watchdog_progress();
    return mailbox->messages;
}

void team_gather(const struct team_member *self, const void *mine, void *all, size_t bytes) {
    memcpy(all, exchange(self, mine, bytes), self->count * bytes);
    local_barrier();
}

void team_broadcast(const struct team_member *self, void *from_first, size_t bytes) {
    memcpy(from_first, exchange(self, from_first, bytes), bytes);
    local_barrier();
}

static double fold(const struct team_member *self, double value,
                   double (*combine)(double, double)) {
    const double *values = exchange(self, &value, sizeof value);
    value = values[0];
    for (int i = 1; i < self->count; i++) value = combine(value, values[i]);
    local_barrier();
    return value;
}

static double add(double left, double right) { return left + right; }

double team_sum(const struct team_member *self, double value) { return fold(self, value, add); }
double team_maximum(const struct team_member *self, double value) {
    return fold(self, value, fmax);
}

/* The second wait finds everyone awake, so that they leave together. */
void team_barrier(const struct team_member *self) { team_sum(self, 0); }

static void open_mailbox(int workers, int local_workers) {
    mailbox = mmap(NULL, sizeof *mailbox + (size_t)workers * TEAM_MESSAGE_BYTES,
                   PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (mailbox == MAP_FAILED) fatal(STATUS_FAILED, "cannot map memory: %s", strerror(errno));
    mailbox->local_workers = local_workers;
}

static void *run_job(void *argument) {
    struct job *job = argument;
    job->work(&job->member, job->argument);
    return NULL;
}

/* Every worker ends with the same status, so the first thread's is returned. */
static int run_threads(struct job job, int threads) {
    struct job *jobs = allocate_or_die(threads, sizeof *jobs);
    job.member.count = job.member.processes * threads;
    for (int i = 0; i < threads; i++) {
        jobs[i] = job;
        jobs[i].member.thread = i;
        jobs[i].member.index = job.member.process * threads + i;
        if (i > 0 && pthread_create(&jobs[i].thread, NULL, run_job, &jobs[i]))
            fatal(STATUS_FAILED, "cannot start thread %d", i);
    }
    int status = job.work(&jobs[0].member, job.argument);
    for (int i = 1; i < threads; i++) pthread_join(jobs[i].thread, NULL);
    free(jobs);
    return status;
}

/* Gives the first failure's status. The other processes get a moment to print their errors. */
static int wait_for_children(pid_t *children, int count) {
    int first_failure = 0;
    for (int left = count, status; left > 0; left--) {
        pid_t ended = wait(&status);
        int process = 0;
        while (process < count && children[process] != ended) process++;
        if (process < count) children[process] = 0;
        if (status == 0 || first_failure != 0) continue;
        first_failure = WIFEXITED(status) ? WEXITSTATUS(status) : STATUS_FAILED;
        if (WIFSIGNALED(status))
            fprintf(stderr, "%s: process %d: %s\n", program_invocation_short_name, process,
                    strsignal(WTERMSIG(status)));
        usleep(SURVIVOR_GRACE_US);
        for (int i = 0; i < count; i++)
            if (children[i]) kill(children[i], SIGKILL);
    }
    return first_failure;
}

static int run_forked(struct job job, int threads, int timeout_seconds) {
    int count = job.member.processes;
    pid_t parent = getpid(), *children = allocate_or_die(count, sizeof *children);
    open_mailbox(count * threads, count * threads);
    for (int i = 0; i < count; i++) {
        children[i] = fork();
        if (children[i] < 0) fatal(STATUS_FAILED, "cannot start rank %d: %s", i, strerror(errno));
        if (children[i] > 0) continue;
        free(children);
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent) _exit(STATUS_FAILED);
        job.member.process = i;
        watchdog_start(i, timeout_seconds);
        return run_threads(job, threads);
    }
    int status = wait_for_children(children, count);
    free(children);
    return status;
}

static const struct mpi_module *load_mpi(void) {
    /* It is loaded globally, since MPI's own components look for its symbols. */
    void *module = dlopen(MPI_MODULE_FILE, RTLD_NOW | RTLD_GLOBAL);
    const struct mpi_module *functions = module ? dlsym(module, "mpi_module") : NULL;
    if (!functions)
        fatal(STATUS_FAILED,
              "an MPI launcher started this process, but %s. Build with mpicc on the PATH, or use "
              "--ranks or srun --mpi=none.",
              dlerror());
    return functions;
}

int team_run(int processes, int threads, int timeout_seconds,
             int (*work)(const struct team_member *, const void *), const void *argument) {
    struct job job = {.member.processes = processes, .work = work, .argument = argument};
    if (processes > 0) return run_forked(job, threads, timeout_seconds);
    job.member.processes = 1;
    if (team_has_launcher()) {
        /* The innermost launcher counts, and srun or mpirun may have started torchrun. */
        launched = is_under_mpi() && !tcp_team_is_under_torchrun() ? load_mpi() : &tcp_team;
        launched->start(&job.member.process, &job.member.processes);
    }
    watchdog_start(job.member.process, timeout_seconds);
    open_mailbox(job.member.processes * threads, threads);
    int status = run_threads(job, threads);
    if (launched) launched->stop();
    return status;
}
