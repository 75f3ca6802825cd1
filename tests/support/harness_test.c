/* The harness passes on what ranks do, and notices each way in which they can go wrong. */
#include "support/batch.h"
#include "support/job.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void introduce(struct rank *rank) {
    fprintf(stderr, "rank %d on %s\n", rank->index, getenv("COMM_HOST_ID"));
    ((int *)rank->shared)[rank->index] = getpid();
    rank_barrier();
    for (int i = 0; i < rank->count; i++) CHECK(((int *)rank->shared)[i] == rank_process(i));
}

static void each_posed_host_is_a_process(void **state) {
    job_run(&(struct job){.run = introduce, .nranks = 4, .hosts = 2});
    const int *processes = job_shared();
    assert_int_equal(processes[0], processes[1]);
    assert_int_not_equal(processes[1], processes[2]);
    assert_non_null(strstr(job_stderr(2), "rank 3 on host1"));
    assert_null(strstr(job_stderr(0), "host1"));
}

static void fail_a_check(struct rank *rank) { CHECK(rank->index == 0); }

static void die(struct rank *rank) {
    if (rank->index == 1) raise(SIGKILL);
}

static void hang(struct rank *rank) {
    if (rank->index == 1) pause();
}

static enum damage { NO_DAMAGE, TO_RESULT, TO_LAST_BIT, TO_INPUT, TO_GUARD } damage;

/* Element 502 may be off by a rounding, but not on one rank alone. */
static void damage_an_all_reduce(struct rank *rank) {
    struct batch *batch = batch_create(rank, 1 << 20);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    struct trial *trial =
        batch_add(batch, comm, (struct trial){.type = COMM_FLOAT32, .op = COMM_AVG, .count = 1001});
    batch_load(batch);
    batch_issue(batch);
    if (damage == TO_RESULT) trial->recv[4 * 502 + 2] ^= 1;
    if (damage == TO_LAST_BIT) trial->recv[4 * 502] ^= rank->index;
    if (damage == TO_INPUT) trial->send[0] ^= 1;
    if (damage == TO_GUARD) trial->recv[4 * 1001] ^= 1;
    batch_check(batch);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* Runs the job in a process of its own, and throws its report away. */
static bool passes(void (*run)(struct rank *), uint64_t doomed) {
    fflush(NULL);
    pid_t process = fork();
    if (process == 0) {
        if (!freopen("/dev/null", "w", stdout) || !freopen("/dev/null", "w", stderr)) abort();
        unsetenv("TEST_LIMIT");
        unsetenv("TEST_MODE");
        unsetenv("TEST_ENGINE");
        struct job job = {.run = run, .nranks = 2, .mode = JOB_PROCESSES, .doomed = doomed};
        job.limit_s = run == hang && !doomed;
        const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(job_test, &job)};
        cmocka_set_test_filter(NULL);
        _exit(cmocka_run_group_tests(tests, NULL, NULL));
    }
    int status;
    assert_int_equal(waitpid(process, &status, 0), process);
    assert_true(WIFEXITED(status));
    return status == 0;
}

static void a_failed_check_a_death_and_a_hang_fail_the_test(void **state) {
    assert_false(passes(fail_a_check, 0));
    assert_false(passes(die, 0));
    assert_false(passes(hang, 0));
}

static void a_doomed_rank_may_die_or_hang(void **state) {
    assert_true(passes(die, 1 << 1));
    assert_true(passes(hang, 1 << 1));
}

static void a_batch_notices_every_kind_of_damage(void **state) {
    for (damage = NO_DAMAGE; damage <= TO_GUARD; damage++)
        assert_int_equal(passes(damage_an_all_reduce, 0), damage == NO_DAMAGE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_posed_host_is_a_process),
        cmocka_unit_test(a_failed_check_a_death_and_a_hang_fail_the_test),
        cmocka_unit_test(a_doomed_rank_may_die_or_hang),
        cmocka_unit_test(a_batch_notices_every_kind_of_damage),
    };
    return RUN_TESTS(tests);
}
