/* The drop-in never lets a failure, or something that the caller asked for, pass in silence.
 * Runs on both engines.
 * Runs beside other tests. */
#include "base/system.h"
#include "drop_in.h"
#include "support/device.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <signal.h>

static void *abort_as_pytorchs_watchdog(void *comm) {
    pthread_setname_np(pthread_self(), "pt_nccl_watchdg");
    OK(ncclCommAbort(comm));
    return NULL;
}

/* The job's argument says whether the stream must stay held after the watchdog's abort. */
static void hold_after_a_death(struct rank *rank) {
    comm_t comm = join(rank);
    void *data = device_allocate(sizeof(float));
    if (rank->index == 0)
        OK(ncclAllReduce(data, data, 1, COMM_FLOAT32, COMM_SUM, comm, rank->stream));
    rank_barrier();
    if (rank->index == 1) raise(SIGKILL);
    comm_result_t state = COMM_SUCCESS;
    for (; state == COMM_SUCCESS; system_sleep_us(1000)) OK(ncclCommGetAsyncError(comm, &state));
    EXPECT(state, COMM_ERROR_REMOTE, "rank 1 died");
    system_sleep_us(500000);
    CHECK(cuda.stream_query(rank->stream) == CUDA_NOT_READY);
    pthread_t watchdog;
    CHECK(pthread_create(&watchdog, NULL, abort_as_pytorchs_watchdog, comm) == 0);
    CHECK(pthread_join(watchdog, NULL) == 0);
    if (*(const bool *)rank->argument) {
        system_sleep_us(1000000);
        CHECK(cuda.stream_query(rank->stream) == CUDA_NOT_READY);
    }
    device_wait(rank->stream);
}

static void run_death(const char *environment, bool outlasts_abort) {
    if (!option_on_gpu()) skip_because("on the host there is no stream to hold");
    job_run(&(struct job){hold_after_a_death, &outlasts_abort, 2, JOB_PROCESSES,
                          .environment = environment, .doomed = 1 << 1});
    assert_int_equal(count_occurrences(job_stderr(0), "holding the stream"), 1);
}

static void a_failed_stream_is_held_until_the_abort(void **state) {
    run_death("TORCH_NCCL_ASYNC_ERROR_HANDLING=2", false);
}

static void it_stays_held_while_pytorch_ends_the_process(void **state) {
    run_death("TORCH_NCCL_ASYNC_ERROR_HANDLING=1", true);
}

static void destroy_unaware(struct rank *rank) {
    comm_t comm = join(rank);
    rank_barrier();
    if (rank->index == 1) raise(SIGKILL);
    system_sleep_us(2000000L + 100000L * outcome_slowdown());
    EXPECT(ncclCommDestroy(comm), COMM_ERROR_REMOTE, "rank 1 died");
}

static void destroy_reports_a_failure_that_nothing_else_has(void **state) {
    job_run(&(struct job){destroy_unaware, .nranks = 2, .mode = JOB_PROCESSES, .doomed = 1 << 1});
}

static void set_every_field(struct rank *rank) {
    struct compat_config config = unset_config();
    for (int *field = &config.collnetEnable; field <= &config.nvlsHostMode; field++) *field = 1;
    config.cgaClusterSize = config.minCTAs = config.maxCTAs = config.splitShare = 1;
    config.netName = "socket";
    config.trafficClass = 3;
    struct compat_call_config hints = {
        {sizeof hints, COMPAT_MAGIC, 23200}, .maxCTAs = 2, .algSelection = "ring"};
    for (int round = 0; round < 2; round++) {
        comm_t comm;
        OK(ncclCommInitRankConfig(&comm, rank->count, share_id(rank), rank->index, &config));
        OK(ncclAllReduceConfig(NULL, NULL, 0, COMM_INT32, COMM_SUM, comm, rank->stream, &hints));
        device_wait(rank->stream);
        rank_barrier();
        OK(ncclCommDestroy(comm));
    }
}

static void each_field_of_a_config_is_followed_or_reported_once(void **state) {
    job_run(&(struct job){set_every_field, NULL, 2, JOB_PROCESSES, 2,
                          .environment = "NCCL_DEBUG=INFO"});
    assert_int_equal(count_occurrences(job_stderr(0), "=1 in the config is not followed"), 3);
    assert_int_equal(count_occurrences(job_stderr(0), "=1 in the config is tuning"), 14);
    assert_int_equal(count_occurrences(job_stderr(0), "one call's maxCTAs=2"), 1);
    assert_int_equal(count_occurrences(job_stderr(0), "one call's algSelection=ring"), 1);
    assert_non_null(strstr(job_stderr(0), "traffic class"));
}

static void set_graph_usage_mode(struct rank *rank) {
    struct compat_config config = unset_config();
    config.graphUsageMode = *(const int *)rank->argument;
    comm_t comm, child;
    OK(ncclCommInitRankConfig(&comm, 1, share_id(rank), 0, &config));
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    OK(ncclCommDestroy(child));
    OK(ncclCommDestroy(comm));
}

static void the_config_or_the_variable_turns_graph_mixing_off(void **state) {
    static const struct {
        const char *environment;
        int mode;
        bool is_off;
    } cases[] = {{"NCCL_DEBUG=INFO", COMPAT_UNSET, false},
                 {"NCCL_DEBUG=INFO", 1, true},
                 {"NCCL_DEBUG=INFO", 2, false},
                 {"NCCL_DEBUG=INFO NCCL_GRAPH_MIXING_SUPPORT=0", 2, true},
                 {"NCCL_DEBUG=INFO NCCL_GRAPH_MIXING_SUPPORT=1", 0, false}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        job_run(&(struct job){set_graph_usage_mode, &cases[i].mode, 1,
                              .environment = cases[i].environment});
        assert_int_equal(count_occurrences(job_stderr(0), "graph mixing is off"),
                         2 * cases[i].is_off);
    }
}

static void name_an_absent_network(struct rank *rank) {
    struct compat_config config = unset_config();
    config.netName = "Absent";
    comm_t comm;
    CHECK(ncclCommInitRankConfig(&comm, rank->count, share_id(rank), rank->index, &config) !=
          COMM_SUCCESS);
    CHECK_THAT(strstr(ncclGetLastError(NULL), "config"), "%s", ncclGetLastError(NULL));
}

int main(void) {
    if (!option_on_gpu()) setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_stream_is_held_until_the_abort),
        cmocka_unit_test(it_stays_held_while_pytorch_ends_the_process),
        cmocka_unit_test(destroy_reports_a_failure_that_nothing_else_has),
        cmocka_unit_test(the_config_or_the_variable_turns_graph_mixing_off),
        cmocka_unit_test(each_field_of_a_config_is_followed_or_reported_once),
        JOB_TEST_AS(name_an_absent_network, "_is_refused", .nranks = 2, .mode = JOB_PROCESSES,
                    .hosts = 2),
    };
    return RUN_TESTS(tests);
}
