/* Runs a function on several ranks, in child processes, and fails the test if one of them fails.
 *
 * The cmocka process only forks and waits. It must stay free of threads and of CUDA. */
#ifndef TESTS_SUPPORT_JOB_H
#define TESTS_SUPPORT_JOB_H

#include "options.h"
#include "rank.h"

/* With threads or one thread, each emulated host is one process. */
enum job_mode {
    JOB_THREADS,
    JOB_PROCESSES,
    JOB_ONE_THREAD, /* threads, but one of them makes all the calls that go through rank_issue */
};

enum { JOB_MAX_RANKS = 256, JOB_SHARED_BYTES = 1 << 20 };

struct job {
    void (*run)(struct rank *rank);
    const void *argument;
    int nranks;
    enum job_mode mode;
    int hosts;               /* if above 1, rank r has COMM_HOST_ID=host<r * hosts / nranks> */
    const char *environment; /* "NAME=value NAME=value" for all ranks; "NAME=" unsets */
    /* Runs first in each new process, with its lowest rank: for setenv, setns, setrlimit... */
    void (*prepare)(int rank, const void *argument);
    /* A bit for each rank whose process may die or hang. It is killed once the rest are done. */
    uint64_t doomed;
    int limit_s; /* 60 if zero */
};

/* Fails the test, printing the ranks' standard error, if a rank fails a check, dies or overruns. */
void job_run(const struct job *job);

/* An entry of cmocka's table that runs `function` as a job with the given fields, if TEST_MODE
 * allows. The second form adds words to its name. */
#define JOB_TEST(function, ...) JOB_TEST_AS(function, "", __VA_ARGS__)
#define JOB_TEST_AS(function, suffix, ...) JOB_ENTRY(job_test, function, suffix, __VA_ARGS__)
void job_test(void **job);

/* These do the same for a job that needs a GPU or the simulator; TEST_MODE does not narrow it. */
#define GPU_JOB_TEST(function, ...) GPU_JOB_TEST_AS(function, "", __VA_ARGS__)
#define GPU_JOB_TEST_AS(function, suffix, ...)                                                     \
    JOB_ENTRY(job_test_on_gpu, function, suffix, __VA_ARGS__)
void job_test_on_gpu(void **job);

/* These are for a job that needs the simulator. It is skipped before any rank starts CUDA. */
#define SIM_JOB_TEST(function, ...) SIM_JOB_TEST_AS(function, "", __VA_ARGS__)
#define SIM_JOB_TEST_AS(function, suffix, ...)                                                     \
    JOB_ENTRY(job_test_on_simulator, function, suffix, __VA_ARGS__)
void job_test_on_simulator(void **job);
void job_skip_without_simulator(void);

#define JOB_ENTRY(runner, function, suffix, ...)                                                   \
    {                                                                                              \
        .name = #function suffix, .test_func = (runner), .initial_state = &(struct job) {          \
            .run = function, __VA_ARGS__                                                           \
        }                                                                                          \
    }

/* These give, for the latest job, what the process of `rank` wrote to standard error, and
 * rank->shared. */
const char *job_stderr(int rank);
void *job_shared(void);

const char *job_mode_name(enum job_mode mode);

#endif
