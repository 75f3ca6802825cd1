/* A file size limit gives an error or a warning, and never ends the process.
 * Runs beside other tests. */
#include "support/fault.h"
#include "support/outcome.h"
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { ROOMY = 1 << 30, TIGHT = 1 << 14 };

static void limit_file_size(rlim_t bytes) {
    signal(SIGXFSZ, SIG_DFL);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){bytes, bytes}) == 0);
}

static void check_that_no_signal_is_left(void) {
    sigset_t pending, blocked;
    CHECK(sigpending(&pending) == 0 && pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0);
    CHECK(!sigismember(&pending, SIGXFSZ) && !sigismember(&blocked, SIGXFSZ));
}

/* The job's argument is NULL, or the file that becomes standard error. */
static void work_under_the_limit(struct rank *rank) {
    if (rank->argument)
        CHECK(dup2(open(rank->argument, O_WRONLY | O_APPEND | O_CLOEXEC), STDERR_FILENO) >= 0);
    limit_file_size(ROOMY);
    struct batch *batch = batch_create(rank, MIB);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    batch_exercise(batch, comm, 100, 1);
    rank_leave(rank, comm);
    batch_destroy(batch);
    check_that_no_signal_is_left();
}

/* `variables` ends in a name, whose value becomes a file that has reached the limit. */
static void run_with_full_file(const char *variables, bool is_stderr) {
    char path[] = "/tmp/libcomm-full.XXXXXX", environment[256];
    int file = mkstemp(path);
    assert_int_equal(ftruncate(file, ROOMY), 0);
    close(file);
    snprintf(environment, sizeof environment, "%s=%s", variables, path);
    job_run(&(struct job){work_under_the_limit, is_stderr ? path : NULL, 2, JOB_PROCESSES,
                          .environment = environment});
    unlink(path);
}

static void a_full_log_gets_one_warning(void **state) {
    run_with_full_file("COMM_DEBUG=info COMM_DEBUG_FILE", false);
    assert_int_equal(count_occurrences(job_stderr(0), "cannot be written: File too large"), 1);
}

static void a_full_trace_gets_one_warning(void **state) {
    run_with_full_file("COMM_TRACE", false);
    assert_int_equal(count_occurrences(job_stderr(0), "cannot be written: File too large"), 1);
}

static void a_full_standard_error_does_no_harm(void **state) {
    run_with_full_file("COMM_DEBUG=info COMM_TRACE", true);
    assert_string_equal(job_stderr(0), "");
}

static void init_without_room(struct rank *rank) {
    comm_unique_id_t id = rank_share_id(rank);
    comm_config_t config = {sizeof config, .memory = COMM_MEMORY_HOST};
    comm_t comm;
    limit_file_size(TIGHT);
    CHECK(comm_init_rank_config(&comm, rank->count, id, rank->index, &config) != COMM_SUCCESS);
    CHECK(strstr(comm_get_last_error(NULL), "ulimit -f"));
    check_that_no_signal_is_left();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_log_gets_one_warning),
        cmocka_unit_test(a_full_trace_gets_one_warning),
        cmocka_unit_test(a_full_standard_error_does_no_harm),
        JOB_TEST_AS(init_without_room, "_names_the_limit", .nranks = 2, .mode = JOB_PROCESSES),
    };
    return RUN_TESTS(tests);
}
