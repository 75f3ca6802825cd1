/* The drop-in, called as NCCL's users call it, on host memory.
 * Runs beside other tests. */
#include "base/system.h"
#include "drop_in.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

comm_result_t ncclSetEncryption(const void *config);

static void call_collectives(struct rank *rank) {
    comm_t comm = join(rank);
    int me = rank->index, in[3] = {10 * me + 1, 10 * me + 2, 10 * me + 3}, out[3];
    OK(ncclAllReduce(in, out, 3, COMM_INT32, COMM_SUM, comm, NULL));
    EQUAL(out, 33, 36, 39);
    OK(ncclReduce(in, me == 1 ? out : NULL, 3, COMM_INT32, COMM_MAX, 1, comm, NULL));
    if (me == 1) EQUAL(out, 21, 22, 23);
    OK(ncclReduceScatter(in, out, 1, COMM_INT32, COMM_AVG, comm, NULL));
    EQUAL(out, 11 + me);
    OK(ncclAllGather(in, out, 1, COMM_INT32, comm, NULL));
    EQUAL(out, 1, 11, 21);
    OK(ncclAlltoAll(in, out, 1, COMM_INT32, comm, NULL));
    EQUAL(out, 1 + me, 11 + me, 21 + me);
    OK(ncclBroadcast(me == 1 ? in : NULL, out, 3, COMM_INT32, 1, comm, NULL));
    EQUAL(out, 11, 12, 13);
    OK(ncclGather(in, me == 2 ? out : NULL, 1, COMM_INT32, 2, comm, NULL));
    if (me == 2) EQUAL(out, 1, 11, 21);
    OK(ncclScatter(me == 2 ? in : NULL, out, 1, COMM_INT32, 2, comm, NULL));
    EQUAL(out, 21 + me);
    OK(ncclAllReduce(NULL, NULL, 0, COMM_INT32, COMM_SUM, comm, NULL));
    struct compat_call_config hints = {{sizeof hints, COMPAT_MAGIC, 23200}, .minCTAs = 7};
    OK(ncclAllReduceConfig(in, out, 3, COMM_INT32, COMM_MIN, comm, NULL, &hints));
    EQUAL(out, 1, 2, 3);
    OK(ncclBcast(in, 3, COMM_INT32, 2, comm, NULL));
    EQUAL(in, 21, 22, 23);
    OK(ncclCommFinalize(comm));
    OK(ncclCommDestroy(comm));
}

static void every_collective_gives_its_result(void **state) { run(call_collectives, 3, NULL); }

static void call_in_a_group(struct rank *rank) {
    comm_t comm = join(rank);
    int me = rank->index, early = me + 1, late = 0, *buffer, out[3];
    comm_op_t copied, referenced;
    void *handle;
    struct compat_window *window;
    OK(ncclGroupStart());
    OK(ncclMemAlloc((void **)&buffer, 8192));
    OK(ncclCommRegister(comm, buffer, 4096, &handle));
    OK(ncclCommWindowRegister(comm, buffer + 1024, 4096, &window, 1));
    OK(ncclRedOpCreatePreMulSum(&copied, &early, COMM_INT32, COMPAT_SCALAR_HOST, comm));
    OK(ncclRedOpCreatePreMulSum(&referenced, &late, COMM_INT32, COMPAT_SCALAR_DEVICE, comm));
    *buffer = 10 + me, early = 0, late = 2;
    OK(ncclAllReduce(buffer, &out[0], 1, COMM_INT32, copied, comm, NULL));
    OK(ncclAllReduce(buffer, &out[1], 1, COMM_INT32, referenced, comm, NULL));
    OK(ncclRedOpDestroy(copied, comm));
    OK(ncclRecv(&out[2], 1, COMM_INT32, 1 - me, comm, NULL));
    OK(ncclSend(buffer, 1, COMM_INT32, 1 - me, comm, NULL));
    OK(ncclGroupEnd());
    EQUAL(out, 32, 42, 11 - me);
    /* nccl-tests does this, and ignores the values. */
    OK(ncclAlltoAll(buffer, buffer, 1, COMM_INT32, comm, NULL));
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommDeregister(comm, handle));
    OK(ncclCommDestroy(comm));
    OK(ncclMemFree(buffer));
}

static void a_group_mixes_memory_operators_and_transfers(void **state) {
    run(call_in_a_group, 2, NULL);
}

static comm_result_t await_state_other_than(comm_t comm, comm_result_t current) {
    comm_result_t state = current;
    for (; state == current; usleep(1000)) OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

static void create_in_every_way(struct rank *rank) {
    comm_t comm, child, pair[2];
    struct compat_config config = unset_config();
    config.blocking = 0;
    comm_unique_id_t ids[2] = {share_id(rank), share_id(rank)};
    EXPECT(ncclCommInitRankScalable(&comm, 3, rank->index, 2, ids, &config), COMM_IN_PROGRESS, "");
    OK(await_state_other_than(comm, COMM_IN_PROGRESS));
    CHECK(count_by_sum(comm) == 3);

    config = unset_config();
    OK(ncclCommSplit(comm, rank->index ? 5 : COMM_SPLIT_NO_COLOR, -rank->index, &child, &config));
    CHECK(!child == (rank->index == 0));
    if (child) {
        int facts[3];
        OK(ncclCommCount(child, &facts[0]));
        OK(ncclCommUserRank(child, &facts[1]));
        OK(ncclCommCuDevice(child, &facts[2]));
        EQUAL(facts, 2, 2 - rank->index, COMM_DEVICE_HOST);
    }
    OK(ncclCommDestroy(child));
    OK(ncclCommDestroy(comm));

    int values[2] = {3, 4};
    OK(ncclCommInitAll(pair, 2, NULL));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        OK(ncclAllReduce(&values[i], &values[i], 1, COMM_INT32, COMM_PROD, pair[i], NULL));
    OK(ncclGroupEnd());
    EQUAL(values, 12, 12);
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(pair[i]));
}

static void every_init_makes_a_communicator(void **state) { run(create_in_every_way, 3, NULL); }

/* The job's last process makes an id too, but is no rank. */
static void pass_an_id_from_each_process(struct rank *rank) {
    OK(ncclCommDestroy(join(rank)));
    usleep(20000);
    struct holdings before = holdings_now();
    comm_unique_id_t *ids = rank->shared;
    int nranks = rank->count - 1;
    rank_barrier();
    OK(ncclGetUniqueId(&ids[rank->index]));
    rank_barrier();
    if (rank->index < nranks) {
        comm_t comm;
        OK(ncclGroupStart());
        OK(ncclCommInitRankScalable(&comm, nranks, rank->index, rank->count, ids, NULL));
        OK(ncclGroupEnd());
        CHECK(count_by_sum(comm) == nranks);
        OK(ncclCommDestroy(comm));
    }
    CHECK(!*ncclGetLastError(NULL));
    holdings_check(before);
    rank_barrier();
}

static void a_scalable_init_leaves_no_id_open(void **state) {
    run(pass_an_id_from_each_process, 4, NULL);
    assert_string_equal(job_stderr(1), "");
    char environment[64];
    int keeper;
    snprintf(environment, sizeof environment, "NCCL_COMM_ID=127.0.0.1:%d", reserve_port(&keeper));
    run(pass_an_id_from_each_process, 4, environment);
    close(keeper);
}

static void misplace_handles(struct rank *rank) {
    comm_t comm = join(rank), *all = rank->shared;
    comm_result_t state;
    all[rank->index] = comm;
    rank_barrier();
    EXPECT(ncclCommGetAsyncError(all[1 - rank->index], &state), COMM_ERROR_ARGUMENT,
           "no communicator");
    CHECK(strstr(ncclGetLastError((comm_t)rank), "no communicator"));
    pid_t child = fork();
    if (child == 0) {
        EXPECT(ncclBcast(all, 1, COMM_INT8, 0, comm, NULL), COMM_ERROR_USAGE, "forked");
        EXPECT(ncclCommAbort(comm), COMM_ERROR_USAGE, "forked");
        EXPECT(ncclCommDestroy(comm), COMM_ERROR_USAGE, "forked");
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(count_by_sum(comm) == 2);
    OK(ncclCommDestroy(comm));
}

static void a_handle_is_valid_only_in_its_process(void **state) { run(misplace_handles, 2, NULL); }

static void pass_configs(struct rank *rank) {
    comm_t comm;
    /* The first release's ends after `blocking`; a later one's is full of hints. */
    const size_t sizes[] = {24, 80, 400};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        struct compat_config known = unset_config(), *config = malloc(sizes[i]);
        known.header.size = sizes[i];
        memset(config, 0x7f, sizes[i]);
        memcpy(config, &known, sizes[i] < sizeof known ? sizes[i] : sizeof known);
        OK(ncclGroupStart());
        OK(ncclCommInitRankConfig(&comm, 2, share_id(rank), rank->index, config));
        free(config);
        OK(ncclGroupEnd());
        CHECK(count_by_sum(comm) == 2);
        OK(ncclCommDestroy(comm));
    }
    struct compat_config blank = {0};
    EXPECT(ncclCommInitRankConfig(&comm, 1, (comm_unique_id_t){0}, 0, &blank), COMM_ERROR_ARGUMENT,
           "NCCL_CONFIG_INITIALIZER");
    CHECK(!comm);
}

static void a_config_of_any_release_is_accepted(void **state) { run(pass_configs, 2, NULL); }

static void *read_last_error(void *text) { return strstr(ncclGetLastError(NULL), text); }

static bool another_thread_reads(char *text) {
    pthread_t thread;
    void *found;
    CHECK(pthread_create(&thread, NULL, read_last_error, text) == 0);
    CHECK(pthread_join(thread, &found) == 0);
    return found;
}

static void call_the_unsupported(struct rank *rank) {
    comm_t comm = join(rank);
    int in = 1, out = 0;
    EXPECT(ncclSetEncryption(NULL), COMM_ERROR_USAGE, "ncclSetEncryption is not supported");
    CHECK(strstr(ncclGetLastError(comm), "ncclSetEncryption"));
    CHECK(another_thread_reads("ncclSetEncryption"));
    EXPECT(ncclBcast(&in, 1, COMM_INT32, 7, comm, NULL), COMM_ERROR_ARGUMENT, "root");
    struct compat_call_config config = {{sizeof config, COMPAT_MAGIC, 23200},
                                        .launchCompletionEvent = &in};
    EXPECT(ncclAllGatherConfig(&in, &out, 1, COMM_INT32, comm, NULL, &config), COMM_ERROR_USAGE,
           "launchCompletionEvent");
    OK(ncclCommDestroy(comm));
}

static void an_unsupported_call_says_so_and_does_nothing(void **state) {
    run(call_the_unsupported, 1, NULL);
    assert_non_null(strstr(job_stderr(0), ": ncclSetEncryption is not supported"));
}

static void await_non_blocking(comm_result_t result, comm_t parent, const comm_t *child) {
    CHECK(result == COMM_IN_PROGRESS);
    if (parent) OK(await_state_other_than(parent, COMM_IN_PROGRESS));
    OK(await_state_other_than(*child, COMM_IN_PROGRESS));
}

/* Rank 1 dies, and rank 4 takes its place. */
static void recover_as_pytorch_does(struct rank *rank) {
    struct {
        comm_unique_id_t id;
        atomic_bool is_for_grow;
    } *board = rank->shared;
    struct compat_config config = unset_config();
    config.blocking = 0;
    comm_unique_id_t id = share_id(rank);
    comm_t comm = NULL, shrunk = NULL, grown;
    if (rank->index < 4)
        await_non_blocking(ncclCommInitRankConfig(&comm, 4, id, rank->index, &config), NULL, &comm);
    rank_barrier();
    if (rank->index == 1) raise(SIGKILL);
    if (comm) {
        EXPECT(await_state_other_than(comm, COMM_SUCCESS), COMM_ERROR_REMOTE, "rank 1");
        EXPECT(ncclCommRevoke(comm, 1), COMM_ERROR_ARGUMENT, "flags");
        OK(ncclCommRevoke(comm, 0));
        OK(await_state_other_than(comm, COMM_IN_PROGRESS));
        await_non_blocking(
            ncclCommShrink(comm, (int[]){1}, 1, &shrunk, &config, COMPAT_SHRINK_ABORT), comm,
            &shrunk);
        OK(ncclCommAbort(comm));
        CHECK(count_by_sum(shrunk) == 3);
        if (rank->index == 3) OK(ncclCommGetUniqueId(shrunk, &board->id));
        if (rank->index == 3) board->is_for_grow = true;
        EXPECT(ncclCommGrow(shrunk, 4, NULL, 0, &grown, &config), COMM_ERROR_ARGUMENT, "rank -1");
    }
    while (!board->is_for_grow) system_sleep_us(1000);
    await_non_blocking(
        ncclCommGrow(shrunk, 4, shrunk ? NULL : &board->id, shrunk ? -1 : 3, &grown, &config),
        shrunk, &grown);
    OK(ncclCommAbort(shrunk));
    int order[4];
    OK(ncclAllGather(&rank->index, order, 1, COMM_INT32, grown, NULL));
    EQUAL(order, 0, 2, 3, 4);
    OK(ncclCommDestroy(grown));
}

static void pytorchs_recovery_sequence_works(void **state) {
    job_run(&(struct job){recover_as_pytorch_does, .nranks = 5, .mode = JOB_PROCESSES,
                          .doomed = 1 << 1});
}

/* Rank 0 waits in an operation, and rank 1 polls, as a watchdog does. */
static void lose_rank_2(struct rank *rank) {
    comm_t comm = join(rank);
    int value = 1;
    void *handle;
    OK(ncclCommRegister(comm, &value, sizeof value, &handle));
    rank_barrier();
    if (rank->index == 2) raise(SIGKILL);
    int64_t start_ms = system_now_ms();
    EXPECT(rank->index == 0 ? ncclAllReduce(&value, &value, 1, COMM_INT32, COMM_SUM, comm, NULL)
                            : await_state_other_than(comm, COMM_SUCCESS),
           COMM_ERROR_REMOTE, "rank 2");
    CHECK(system_now_ms() - start_ms < 2000);
    CHECK(another_thread_reads("rank 2"));
    OK(ncclCommDeregister(comm, handle));
    OK(ncclGroupStart());
    OK(ncclCommAbort(comm));
    OK(ncclGroupEnd());
    OK(ncclCommAbort(comm));
    OK(ncclCommAbort(NULL));
}

static void survivors_name_the_killed_rank_and_can_abort(void **state) {
    job_run(&(struct job){.run = lose_rank_2, .nranks = 3, .mode = JOB_PROCESSES, .doomed = 4});
}

enum way_out { BY_ABORT, BY_EXIT, BY_FAILED_EXIT };

/* Rank 2 leaves from a process of its own making, whose status is then no concern of the job's. */
static void leave_early(struct rank *rank) {
    enum way_out way = *(const enum way_out *)rank->argument;
    int value = 7 * (rank->index == 2);
    pid_t child = rank->index == 2 ? fork() : 0;
    if (child) {
        CHECK(waitpid(child, NULL, 0) == child);
        rank_barrier();
        if (way != BY_FAILED_EXIT) rank_barrier();
        return;
    }
    comm_t comm = join(rank);
    CHECK(count_by_sum(comm) == 3);
    if (rank->index == 2) {
        OK(ncclSend(&value, 1, COMM_INT32, 0, comm, NULL));
        if (way == BY_ABORT) OK(ncclCommAbort(comm));
        exit(way == BY_FAILED_EXIT);
    }
    rank_barrier();
    if (way == BY_FAILED_EXIT) {
        EXPECT(await_state_other_than(comm, COMM_SUCCESS), COMM_ERROR_REMOTE, "rank 2 died");
    } else {
        system_sleep_us(1500000);
        if (rank->index == 0) OK(ncclRecv(&value, 1, COMM_INT32, 2, comm, NULL));
        OK(rank->index ? ncclRecv(&value, 1, COMM_INT32, 0, comm, NULL)
                       : ncclSend(&value, 1, COMM_INT32, 1, comm, NULL));
        CHECK(value == 7);
        rank_barrier();
        int64_t start_ms = system_now_ms();
        EXPECT(way == BY_ABORT ? ncclAllReduce(&value, &value, 1, COMM_INT32, COMM_SUM, comm, NULL)
                               : ncclRecv(&value, 1, COMM_INT32, 2, comm, NULL),
               COMM_ERROR_REMOTE, "rank 2 destroyed the communicator or left");
        CHECK(system_now_ms() - start_ms < (way == BY_ABORT ? 500 : 1000) * outcome_slowdown());
    }
    OK(ncclCommAbort(comm));
}

static void a_rank_that_is_done_breaks_only_what_needs_it(void **state) {
    for (enum way_out way = BY_ABORT; way <= BY_FAILED_EXIT; way++)
        for (int hosts = 1; hosts <= (way == BY_FAILED_EXIT ? 1 : 3); hosts += 2)
            job_run(&(struct job){leave_early, &way, 3, JOB_PROCESSES, .hosts = hosts});
}

static void suspend_and_count(struct rank *rank) {
    comm_t comm = join(rank);
    uint64_t value;
    EXPECT(ncclCommSuspend(comm, 2), COMM_ERROR_ARGUMENT, "flags");
    EXPECT(ncclCommMemStats(comm, COMPAT_TOTAL + 1, &value), COMM_ERROR_ARGUMENT, "no statistic");
    for (unsigned is_suspended = 1; is_suspended < 2; is_suspended--) {
        OK(is_suspended ? ncclCommSuspend(comm, COMPAT_SUSPEND_MEMORY) : ncclCommResume(comm));
        OK(ncclCommMemStats(comm, COMPAT_IS_SUSPENDED, &value));
        CHECK(value == is_suspended);
    }
    EXPECT(ncclCommResume(comm), COMM_ERROR_USAGE, "not suspended");
    CHECK(count_by_sum(comm) == 2);
    OK(ncclCommDestroy(comm));
}

static void a_communicator_suspends_and_resumes(void **state) { run(suspend_and_count, 2, NULL); }

static void disagree_on_the_size(struct rank *rank) {
    comm_t comm = join(rank);
    float values[1000] = {0};
    size_t count = rank->index ? 996 : 1000;
    EXPECT(ncclAllReduce(values, values, count, COMM_FLOAT32, COMM_SUM, comm, NULL),
           COMM_ERROR_USAGE, "rank 1 passed 996");
    CHECK(strstr(ncclGetLastError(comm), "rank 0 passed 1000"));
    rank_barrier();
    OK(ncclCommAbort(comm));
}

static void a_mismatched_size_names_both_ranks(void **state) { run(disagree_on_the_size, 2, NULL); }

static void wait_in_vain(struct rank *rank) {
    comm_t comm = join(rank);
    int value;
    if (rank->index == 0)
        EXPECT(ncclRecv(&value, 1, COMM_INT32, 1, comm, NULL), COMM_ERROR_REMOTE, "rank 1");
    rank_barrier();
    OK(ncclCommAbort(comm));
}

static void a_timeout_has_a_result_that_nccl_knows(void **state) {
    run(wait_in_vain, 2, "COMM_TIMEOUT=200ms");
}

static float estimate_us(comm_t comm, size_t count, bool as_transfers) {
    static int values[2 << 20] = {1};
    struct compat_estimate estimate = {{sizeof estimate, COMPAT_ESTIMATE_MAGIC, COMPAT_VERSION},
                                       -1};
    OK(ncclGroupStart());
    if (as_transfers)
        OK(ncclSend(values, count, COMM_INT32, 0, comm, NULL));
    else
        OK(ncclAllReduce(values, values, count, COMM_INT32, COMM_SUM, comm, NULL));
    OK(ncclGroupSimulateEnd(&estimate));
    CHECK(values[0] == 1);
    return estimate.microseconds;
}

/* Only one rank asks, so a call that started would not match the next. */
static void ask_questions(struct rank *rank) {
    comm_t comm = join(rank);
    for (int as_transfers = 0; as_transfers < 2 && rank->index == 1; as_transfers++) {
        float small_us = estimate_us(comm, 1, as_transfers);
        CHECK(small_us > 0 && small_us < 100 && estimate_us(comm, 2 << 20, as_transfers) > 100);
    }
    EXPECT(ncclGroupSimulateEnd(NULL), COMM_ERROR_USAGE, "no group open");
    struct {
        struct compat_properties known;
        char offers[100], beyond;
    } properties;
    memset(&properties, 1, sizeof properties);
    properties.known.header =
        (struct compat_header){sizeof properties.known + 100, COMPAT_MAGIC, 23200};
    OK(ncclCommQueryProperties(comm, &properties.known));
    CHECK(properties.known.rank == rank->index && properties.known.nranks == 2);
    CHECK(!memchr(properties.offers, 1, 100) && properties.beyond == 1);
    CHECK(count_by_sum(comm) == 2);
    OK(ncclCommDestroy(comm));
}

static void estimates_and_properties_are_answered(void **state) { run(ask_questions, 2, NULL); }

static void move_bytes_under_two_types(struct rank *rank) {
    comm_t comm = join(rank);
    int me = rank->index, in[2] = {5 + me, 7}, out[4];
    comm_type_t type = me ? COMM_UINT8 : COMM_FLOAT32;
    OK(ncclAllGather(in, out, me ? 8 : 2, type, comm, NULL));
    EQUAL(out, 5, 7, 6, 7);
    OK(ncclBcast(in, me ? 8 : 2, type, 0, comm, NULL));
    EQUAL(in, 5, 7);
    CHECK(ncclAllGather(in, out, 2, type, comm, NULL) != COMM_SUCCESS);
    OK(ncclCommAbort(comm));
}

static void collectives_that_only_move_compare_bytes(void **state) {
    run(move_bytes_under_two_types, 2, NULL);
}

static void both_names_open_the_drop_in(void **state) {
    void *library = dlopen("libnccl.so", RTLD_NOW | RTLD_NOLOAD);
    assert_non_null(library);
    assert_ptr_equal(dlsym(library, "ncclAllReduce"), ncclAllReduce);
}

static void init_in_the_background(struct rank *rank) {
    comm_t comm;
    CHECK(ncclCommInitRank(&comm, 2, share_id(rank), 0) == COMM_IN_PROGRESS);
    OK(ncclCommAbort(comm));
}

static void nccls_variables_count_in_the_drop_in(void **state) {
    run(init_in_the_background, 1, "NCCL_COMM_BLOCKING=0 NCCL_DEBUG=INFO");
    assert_non_null(strstr(job_stderr(0), "NCCL_DEBUG=INFO stands for COMM_DEBUG=info"));
}

int main(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    unsetenv("TEST_ENGINE");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_collective_gives_its_result),
        cmocka_unit_test(a_group_mixes_memory_operators_and_transfers),
        cmocka_unit_test(every_init_makes_a_communicator),
        cmocka_unit_test(a_scalable_init_leaves_no_id_open),
        cmocka_unit_test(a_handle_is_valid_only_in_its_process),
        cmocka_unit_test(a_config_of_any_release_is_accepted),
        cmocka_unit_test(an_unsupported_call_says_so_and_does_nothing),
        cmocka_unit_test(survivors_name_the_killed_rank_and_can_abort),
        cmocka_unit_test(pytorchs_recovery_sequence_works),
        cmocka_unit_test(a_rank_that_is_done_breaks_only_what_needs_it),
        cmocka_unit_test(a_communicator_suspends_and_resumes),
        cmocka_unit_test(a_mismatched_size_names_both_ranks),
        cmocka_unit_test(a_timeout_has_a_result_that_nccl_knows),
        cmocka_unit_test(estimates_and_properties_are_answered),
        cmocka_unit_test(collectives_that_only_move_compare_bytes),
        cmocka_unit_test(both_names_open_the_drop_in),
        cmocka_unit_test(nccls_variables_count_in_the_drop_in),
    };
    return RUN_TESTS(tests);
}
