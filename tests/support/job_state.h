/* The memory that a job's ranks share with the cmocka process. Only the harness uses it. */
#ifndef TESTS_SUPPORT_JOB_STATE_H
#define TESTS_SUPPORT_JOB_STATE_H

#include "job.h"
#include <pthread.h>
#include <stdatomic.h>

enum { JOB_CLAIMS = 1 << 14 };

enum verdict { VERDICT_NONE, VERDICT_FAILED, VERDICT_SKIPPED };

struct job_state {
    struct job job;
    long delay_ms; /* TEST_DELAY_MS */
    pthread_barrier_t barrier;
    comm_unique_id_t id;
    atomic_int blocked_ranks;     /* for blocked_await_others */
    _Atomic enum verdict verdict; /* whoever sets it writes `message`, then exits */
    atomic_bool message_written;
    char message[4096];
    struct rank_state {
        struct rank rank;
        int leader; /* the lowest rank of its process */
        _Atomic pid_t process;
        rank_calls_t *calls;
        void *calls_argument;
        char note[512];
    } ranks[JOB_MAX_RANKS];
    _Atomic uint64_t claims[JOB_CLAIMS]; /* for rank_agrees: hashes of a key and of its value */
    _Alignas(64) char shared[JOB_SHARED_BYTES];
};

extern struct job_state *job_state;

/* Sleeps for a random time, if TEST_DELAY_MS asks for it. */
void rank_delay(void);

/* Runs, in a child process, the ranks that have this leader. */
__attribute__((noreturn)) void rank_run_process(int leader);

#endif
