#include "base/system.h"
#include "job_state.h"
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct job_state *job_state;

/* Each child process is at the index of its leader, the lowest rank that it runs. */
static struct child {
    pid_t process; /* zero once it has been reaped */
    int log_file;
    char *log;
} children[JOB_MAX_RANKS];

const char *job_mode_name(enum job_mode mode) {
    static const char *const names[] = {"threads", "processes", "one-thread"};
    return names[mode];
}

const char *job_stderr(int rank) { return children[job_state->ranks[rank].leader].log; }
void *job_shared(void) { return job_state->shared; }

static bool is_leader(int rank) { return job_state->ranks[rank].leader == rank; }
static bool is_doomed(int rank) { return rank < 64 && job_state->job.doomed >> rank & 1; }

static void create_state(const struct job *job) {
    if (job_state) munmap(job_state, sizeof *job_state);
    job_state =
        mmap(NULL, sizeof *job_state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(job_state != MAP_FAILED);
    job_state->job = *job;
    job_state->delay_ms = option_number("TEST_DELAY_MS", 0);
    int hosts = (int)option_number("TEST_HOSTS", 0);
    if (hosts && (job->mode == JOB_PROCESSES || job->hosts > 1))
        job_state->job.hosts = hosts < job->nranks ? hosts : job->nranks;
    job = &job_state->job;

    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&job_state->barrier, &attributes, job->nranks);

    for (int rank = 0, leader = 0; rank < job->nranks; rank++) {
        bool same_host = rank * job->hosts / job->nranks == leader * job->hosts / job->nranks;
        if (job->mode == JOB_PROCESSES || !same_host) leader = rank;
        job_state->ranks[rank].leader = leader;
        job_state->ranks[rank].rank = (struct rank){.index = rank,
                                                    .count = job->nranks,
                                                    .argument = job->argument,
                                                    .shared = job_state->shared};
    }
}

static void start_child(int leader) {
    struct child *child = &children[leader];
    child->log_file = memfd_create("stderr", MFD_CLOEXEC);
    assert_true(child->log_file >= 0);
    fcntl(child->log_file, F_SETFL, O_APPEND);
    fflush(NULL);
    child->process = fork();
    assert_true(child->process >= 0);
    if (child->process) return;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* cmocka's handlers would carry on with the next test in this process. */
    static const int caught[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};
    for (size_t i = 0; i < sizeof caught / sizeof *caught; i++) signal(caught[i], SIG_DFL);
    dup2(child->log_file, STDERR_FILENO);
    /* Simulated GPUs are on no PCI bus, and in a virtual machine a scan of it takes 25 ms. */
    if (option_on_simulator()) setenv("HWLOC_COMPONENTS", "-linux:pci", false);
    rank_run_process(leader);
}

__attribute__((format(printf, 1, 2))) static void blame(const char *format, ...) {
    enum verdict none = VERDICT_NONE;
    if (!atomic_compare_exchange_strong(&job_state->verdict, &none, VERDICT_FAILED)) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(job_state->message, sizeof job_state->message, format, arguments);
    va_end(arguments);
    job_state->message_written = true;
}

/* Returns whether a process that should end by itself is still running. */
static bool reap_children(void) {
    bool running = false;
    for (int rank = 0; rank < job_state->job.nranks; rank++) {
        struct child *child = &children[rank];
        int status;
        if (!child->process) continue;
        if (waitpid(child->process, &status, WNOHANG) <= 0) {
            running |= !is_doomed(rank);
            continue;
        }
        child->process = 0;
        if (is_doomed(rank) || status == 0) continue;
        if (WIFSIGNALED(status))
            blame("the process of rank %d died: %s", rank, strsignal(WTERMSIG(status)));
        else
            blame("the process of rank %d exited with status %d", rank, WEXITSTATUS(status));
    }
    return running;
}

static void end_child(struct child *child) {
    if (child->process) waitpid(child->process, NULL, 0);
    child->process = 0;
    off_t bytes = lseek(child->log_file, 0, SEEK_END);
    free(child->log);
    child->log = calloc(bytes + 1, 1);
    assert_int_equal(pread(child->log_file, child->log, bytes, 0), bytes);
    close(child->log_file);
}

static void print_ranks(void) {
    for (int rank = 0; rank < job_state->job.nranks; rank++) {
        const char *note = job_state->ranks[rank].note;
        if (*note) fprintf(stderr, "rank %d was at: %s\n", rank, note);
        if (is_leader(rank) && *job_stderr(rank))
            fprintf(stderr, "standard error of rank %d's process:\n%s", rank, job_stderr(rank));
    }
}

void job_run(const struct job *job) {
    assert_in_range(job->nranks, 1, JOB_MAX_RANKS);
    create_state(job);
    for (int rank = 0; rank < job->nranks; rank++)
        if (is_leader(rank)) start_child(rank);

    long limit_s = option_number("TEST_LIMIT", job->limit_s ? job->limit_s : 60);
    int64_t deadline_ms = system_now_ms() + limit_s * 1000;
    while (reap_children() && !job_state->message_written) {
        if (system_now_ms() > deadline_ms) {
            blame("not done after %ld s", limit_s);
            break;
        }
        system_sleep_us(2000);
    }
    for (int rank = 0; rank < job->nranks; rank++)
        if (children[rank].process) kill(children[rank].process, SIGKILL);
    for (int rank = 0; rank < job->nranks; rank++)
        if (is_leader(rank)) end_child(&children[rank]);

    if (job_state->verdict == VERDICT_FAILED || option_number("TEST_VERBOSE", 0)) print_ranks();
    if (job_state->verdict == VERDICT_SKIPPED) skip_because("%s", job_state->message);
    if (job_state->verdict != VERDICT_FAILED) return;
    fprintf(stderr, "%s engine, %d ranks as %s on %d host(s) %s\n%s\n",
            option_on_gpu() ? "GPU" : "host", job->nranks, job_mode_name(job->mode),
            job->hosts ? job->hosts : 1, job->environment ? job->environment : "",
            job_state->message);
    fail();
}

void job_test(void **job) {
    if (!option_allows("TEST_MODE", job_mode_name(((struct job *)*job)->mode)))
        skip_because("TEST_MODE leaves it out");
    job_run(*job);
}

void job_test_on_gpu(void **job) {
    if (!option_on_gpu()) skip_because("it needs a GPU or the simulator");
    job_run(*job);
}

void job_skip_without_simulator(void) {
    if (!option_on_simulator()) skip_because("it needs simulated GPUs");
}

void job_test_on_simulator(void **job) {
    job_skip_without_simulator();
    job_run(*job);
}
