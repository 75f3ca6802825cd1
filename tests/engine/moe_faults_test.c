/* Dispatch and combine with bad input and lost ranks. Runs on both engines.
 * Runs beside background tests. */
#include "base/system.h"
#include "support/moe_trial.h"
#include "support/outcome.h"
#include <signal.h>

static const comm_moe_config_t usual = {
    sizeof usual, 6, 2, 128, 8, COMM_BFLOAT16, .layout = COMM_MOE_BY_EXPERT};

static struct moe_trial open_loaded(struct rank *rank, comm_moe_config_t config) {
    struct moe_trial trial = moe_trial_open(rank, rank_connect(rank, rank->count, NULL), config);
    for (int i = 0; i < rank->count; i++) trial.routing.counts[i] = config.max_tokens;
    moe_trial_load_dispatch(&trial, 0);
    rank_barrier();
    return trial;
}

static comm_result_t dispatch(const struct moe_trial *trial) {
    return comm_moe_dispatch(&trial->dispatch, trial->moe, trial->comm, trial->rank->stream);
}

static comm_result_t combine(const struct moe_trial *trial) {
    return comm_moe_combine(&trial->combine, trial->moe, trial->comm, trial->rank->stream);
}

static int32_t first_word(const struct moe_trial *trial, const void *buffer) {
    int32_t word;
    device_read(trial->rank, &word, buffer, sizeof word);
    return word;
}

/* A rank that the fault does not depend on may come so late that its call is refused instead. */
static bool is_poisoned(const struct moe_trial *trial, const void *buffer) {
    return first_word(trial, buffer) == -1;
}

static void await_and_leave(struct moe_trial *trial, comm_result_t result, const char *text) {
    outcome_await(trial->rank, trial->comm, result, text);
    device_wait(trial->rank->stream);
    rank_barrier();
    moe_trial_close(trial);
    CHECK_OK(comm_abort(trial->comm));
}

/* ---- Found while the call runs ---- */

static void an_expert_out_of_range_is_named_on_all_ranks(struct rank *rank) {
    struct moe_trial trial = open_loaded(rank, usual);
    if (rank->index == 1)
        device_write(rank, (int *)trial.dispatch.experts + 7, &(int){6}, sizeof(int));
    dispatch(&trial);
    CHECK(rank->index != 1 || (is_poisoned(&trial, trial.dispatch.rows) &&
                               is_poisoned(&trial, trial.dispatch.row_counts)));
    await_and_leave(&trial, COMM_ERROR_USAGE,
                    "rank 1 routed its token 3 to expert 6, but there are 6");
}

static void too_many_rows_are_counted_and_none_is_written_past_the_end(struct rank *rank) {
    comm_moe_config_t config = usual;
    config.max_rows = 31;
    struct moe_trial trial = open_loaded(rank, config);
    trial.routing.pattern = MOE_ONE_EXPERT;
    moe_trial_load_dispatch(&trial, 0);
    size_t bytes = config.max_rows * sizeof(uint16_t) * config.hidden;
    char *rows = trial.dispatch.rows = device_allocate(bytes + sizeof(int));
    device_write(rank, rows + bytes, &(int){-1}, sizeof(int));
    dispatch(&trial);
    CHECK(is_poisoned(&trial, rows + bytes) && (rank->index > 0 || is_poisoned(&trial, rows)));
    await_and_leave(&trial, COMM_ERROR_USAGE, "rank 0's experts need 32 rows, but max_rows is 31");
}

enum misuse { OTHER_TYPE, OTHER_CALL, OTHER_HANDLE, NO_HANDLE, OTHER_COUNT, NO_SEND, MISUSES };

static void misuse_is_explained(struct rank *rank) {
    static const char *const texts[] = {
        "#2 does not match: rank 0 called dispatch, rank 1 called dispatch of float8_e4m3",
        "#2 does not match: rank 0 called combine with gradients, rank 1 called dispatch",
        "their handles come from different dispatches",
        "rank 1 passed a handle that no dispatch",
        "rank 1 passed 7 tokens with the handle of a dispatch of 8",
        "rank 1 passed COMM_MOE_RECEIVE with no COMM_MOE_SEND"};
    for (enum misuse misuse = 0; misuse < MISUSES; misuse++) {
        rank_note("misuse %d", misuse);
        struct moe_trial trial = open_loaded(rank, usual);
        bool errs = rank->index == 1;
        moe_trial_load_combine(&trial);
        CHECK_OK(dispatch(&trial));
        trial.dispatch.handle = device_allocate(trial.sizes.handle_bytes);
        device_write(rank, trial.dispatch.handle, &(uint64_t){0}, sizeof(uint64_t));
        if (misuse == OTHER_HANDLE) CHECK_OK(dispatch(&trial));
        device_wait(rank->stream);
        rank_barrier();
        if (errs && misuse == OTHER_TYPE) trial.dispatch.float8 = COMM_FLOAT8_E4M3;
        if (errs && (misuse == OTHER_HANDLE || misuse == NO_HANDLE))
            trial.combine.handle = trial.dispatch.handle;
        if (errs && misuse == OTHER_COUNT) trial.combine.count--;
        if (errs && misuse == NO_SEND) trial.combine.phase = COMM_MOE_RECEIVE;
        bool dispatches = misuse == OTHER_TYPE || (errs && misuse == OTHER_CALL);
        (dispatches ? dispatch : combine)(&trial);
        if (errs || misuse <= OTHER_HANDLE)
            CHECK(is_poisoned(&trial, dispatches ? trial.dispatch.rows : trial.combine.tokens));
        await_and_leave(&trial, COMM_ERROR_USAGE, texts[misuse]);
    }
}

/* The calls before it agree, although rank 0 makes its dispatch in phases and rank 1 is late. */
static void a_collective_in_place_of_a_call_is_a_mismatch(struct rank *rank) {
    bool combines = rank->argument;
    struct moe_trial trial = open_loaded(rank, usual);
    moe_trial_load_combine(&trial);
    float *sum = device_allocate(sizeof *sum);
    CHECK_OK(comm_all_reduce(sum, sum, 1, COMM_FLOAT32, COMM_SUM, trial.comm, rank->stream));
    if (rank->index == 1 && !combines) system_sleep_us(700000);
    moe_trial_dispatch(&trial, rank->index == 0);
    device_wait(rank->stream);
    rank_barrier();
    if (rank->index == rank->count - 1)
        comm_all_reduce(sum, sum, 1, COMM_FLOAT32, COMM_SUM, trial.comm, rank->stream);
    else
        (combines ? combine : dispatch)(&trial);
    await_and_leave(&trial, COMM_ERROR_USAGE,
                    combines ? "called combine, rank 2 called all-reduce #2 of 1 float32"
                             : "rank 0 called dispatch, rank 1 called all-reduce #2 of 1 float32");
}

/* The victim has sent its tokens, but has forwarded none. Afterwards the survivors go on. */
static void survivors_name_a_rank_killed_in_mid_dispatch(struct rank *rank) {
    struct moe_trial trial = open_loaded(rank, usual);
    moe_trial_load_combine(&trial);
    int victim = rank->count - 2, before = first_word(&trial, trial.combine.tokens);
    rank_barrier();
    if (rank->index == victim) {
        trial.dispatch.phase = COMM_MOE_SEND;
        CHECK_OK(dispatch(&trial));
        device_wait(rank->stream);
        outcome_mark_fault(rank);
        raise(SIGKILL);
    }
    if (dispatch(&trial) == COMM_SUCCESS) combine(&trial);
    outcome_await(rank, trial.comm, COMM_ERROR_REMOTE, "rank 2");
    CHECK(is_poisoned(&trial, trial.combine.tokens) ||
          first_word(&trial, trial.combine.tokens) == before);
    comm_t broken = trial.comm;
    CHECK_OK(comm_shrink(broken, NULL, COMM_SHRINK_LOST, &trial.comm, NULL));
    CHECK_OK(comm_moe_destroy(broken, trial.moe));
    CHECK_OK(comm_abort(broken));
    comm_moe_config_t config = usual;
    config.max_rows = trial.sizes.rows;
    CHECK_OK(comm_moe_create(trial.comm, &config, &trial.moe));
    CHECK_OK(comm_moe_get_sizes(trial.comm, &config, &trial.sizes));
    trial.combine.handle = trial.dispatch.handle = device_allocate(trial.sizes.handle_bytes);
    CHECK_OK(dispatch(&trial));
    CHECK_OK(combine(&trial));
    CHECK(!is_poisoned(&trial, trial.dispatch.row_counts));
    CHECK_OK(comm_destroy(trial.comm));
}

/* ---- Refused at once ---- */

#define CHECK_REFUSED(call, change, text)                                                          \
    do {                                                                                           \
        struct moe_trial bad = trial;                                                              \
        (change);                                                                                  \
        CHECK_RESULT(call, COMM_ERROR_ARGUMENT, text);                                             \
    } while (0)

static void bad_arguments_are_refused_and_break_nothing(struct rank *rank) {
    struct moe_trial trial = open_loaded(rank, usual);
    CHECK_REFUSED(dispatch(&bad), bad.dispatch.count = 9, "passed 9 tokens, but max_tokens is 8");
    CHECK_REFUSED(dispatch(&bad), bad.dispatch.size = 0, "Set it with sizeof");
    CHECK_REFUSED(dispatch(&bad), bad.dispatch.experts = NULL, "array of experts");
    CHECK_REFUSED(dispatch(&bad), bad.dispatch.tokens = (char *)bad.dispatch.tokens + 2,
                  "16 bytes");
    CHECK_REFUSED(dispatch(&bad), bad.dispatch.tokens = bad.dispatch.rows, "overlaps");
    CHECK_REFUSED(dispatch(&bad), bad.dispatch.float8 = COMM_UINT8, "no 8-bit float");
    CHECK_REFUSED(dispatch(&bad), bad.dispatch.reuses_handle = 1, "has no experts");
    CHECK_REFUSED(combine(&bad), bad.combine.handle = NULL, "handle");
    CHECK_REFUSED(combine(&bad), bad.combine.phase = 3, "the phase, 3,");
    CHECK_REFUSED(combine(&bad), bad.moe = NULL, "is no window");
    CHECK_REFUSED(comm_moe_get_sizes(bad.comm, &bad.config, &bad.sizes), bad.config.top_k = 33,
                  "top_k, 33, is not between 1 and 32");
    CHECK_REFUSED(comm_moe_get_sizes(bad.comm, &bad.config, &bad.sizes),
                  bad.config.max_tokens = INT32_MAX, "over 2^31 rows");
    CHECK_REFUSED(comm_moe_create(bad.comm, &bad.config, &bad.moe),
                  bad.config.hidden += rank->index,
                  "rank 1 cannot create the comm_moe_t: a row of 129 bfloat16");
    comm_moe_config_t config = usual;
    config.experts += rank->index;
    CHECK_RESULT(comm_moe_create(trial.comm, &config, &(comm_moe_t){NULL}), COMM_ERROR_USAGE,
                 "differ in experts: rank 0 passed 6, rank 1 passed 7");
    moe_trial_exercise(&trial, 1);
    rank_leave(rank, trial.comm);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        JOB_TEST(an_expert_out_of_range_is_named_on_all_ranks, .nranks = 3, .hosts = 2),
        GPU_JOB_TEST_AS(an_expert_out_of_range_is_named_on_all_ranks, " of one host", .nranks = 2),
        JOB_TEST(too_many_rows_are_counted_and_none_is_written_past_the_end, .nranks = 2),
        JOB_TEST(misuse_is_explained, .nranks = 2),
        JOB_TEST_AS(misuse_is_explained, " between hosts", .nranks = 2, .hosts = 2),
        JOB_TEST(a_collective_in_place_of_a_call_is_a_mismatch, .nranks = 2),
        JOB_TEST_AS(a_collective_in_place_of_a_call_is_a_mismatch, " between hosts", .argument = "",
                    .nranks = 3, .hosts = 2),
        JOB_TEST(survivors_name_a_rank_killed_in_mid_dispatch, .nranks = 4, .mode = JOB_PROCESSES,
                 .hosts = 2, .doomed = 1 << 2),
        GPU_JOB_TEST_AS(survivors_name_a_rank_killed_in_mid_dispatch, " on one host", .nranks = 4,
                        .mode = JOB_PROCESSES, .doomed = 1 << 2),
        JOB_TEST(bad_arguments_are_refused_and_break_nothing, .nranks = 2),
    };
    return RUN_TESTS(tests);
}
