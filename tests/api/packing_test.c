/* Merged groups between hosts, whose small collectives share messages. Runs on both engines.
 * Runs beside other tests. */
#include "communicator/communicator.h"
#include "engine/packing.h"
#include "support/device.h"
#include "support/outcome.h"
#include "support/reference.h"
#include <signal.h>
#include <string.h>

#define MERGED "COMM_MERGE_GROUPS=1 SIM_MULTIPROCESSORS=8 "

enum { BATCH_BYTES = 8 << 20 };

/* A pack's first call has the combined call's hash in the journal. */
static bool begins_a_pack(comm_t handle, uint64_t number) {
    comm_t comm;
    CHECK_OK(handle_table_find(handle, &comm));
    return journal_load(&comm->journal->started[number % JOURNAL_DEPTH].signature) >> PACKED_BIT &
           1;
}

static void await_finished(comm_t comm, size_t calls) {
    size_t finished = 0;
    while (finished < calls) CHECK_OK(comm_finished_count(comm, &finished));
    CHECK(finished == calls);
}

/* ---- Results ---- */

/* Calls are drawn from `first` to `last`. */
struct run {
    enum call first, last;
    comm_type_t type;
    comm_op_t op;
    int calls;
    bool has_one_root;
};

static void draw_run(struct batch *batch, comm_t comm, const struct run *run, uint64_t seed) {
    static const comm_type_t copied[] = {COMM_INT8, COMM_FLOAT16, COMM_FLOAT32, COMM_INT64};
    const struct rank *rank = batch->rank;
    for (int i = 0; i < run->calls; i++) {
        uint64_t draw = random_next(&seed);
        enum call call = run->first + draw % (run->last - run->first + 1);
        comm_type_t type = (int)call < CALL_REDUCTIONS ? run->type : copied[(draw >> 8) % 4];
        size_t count = i == 1 ? 0 : (draw >> 16) % 60 * (draw >> 63 ? 1 : 4);
        struct trial trial = trial_draw(call, type, run->op, count, draw, rank->index, rank->count);
        if (run->has_one_root) trial.root = rank->count - 1;
        batch_add(batch, comm, trial);
    }
}

/* A job with an argument is in reproducible mode. */
static void packs_give_the_right_results(struct rank *rank) {
    static const struct run runs[] = {
        {CALL_ALL_REDUCE, CALL_ALL_REDUCE, COMM_BFLOAT16, COMM_SUM, .calls = PACKED_CALLS + 1},
        {CALL_ALL_GATHER, CALL_BROADCAST, .calls = 20},
        {CALL_REDUCE_SCATTER, CALL_REDUCE, COMM_FLOAT32, COMM_AVG, .calls = 20},
        {CALL_ALL_REDUCE, CALL_REDUCE, COMM_INT8, COMM_MAX, .calls = 20},
        {CALL_BROADCAST, CALL_BROADCAST, .calls = 14, .has_one_root = true},
        {CALL_REDUCE, CALL_REDUCE, COMM_FLOAT16, COMM_SUM, .calls = 14, .has_one_root = true},
        {CALL_BROADCAST, CALL_BROADCAST, .calls = 14}};
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    batch->in_rank_order = rank->argument != NULL;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    size_t calls = 0;
    for (size_t round = 0; round < option_scaled(1); round++) {
        for (int i = 0; i < COUNT_OF(runs); i++)
            draw_run(batch, comm, &runs[i], option_number("TEST_SEED", 1) * 1000 + round * 10 + i);
        batch_load(batch);
        CHECK_OK(outcome_run(batch, /*replayed=*/(rank->index + round) % 2).result);
        for (int i = 0; i < COUNT_OF(runs); calls += runs[i++].calls)
            CHECK(i == 1 || begins_a_pack(comm, calls + 1));
        await_finished(comm, calls);
    }
    CHECK_OK(comm_suspend(comm));
    CHECK_OK(comm_resume(comm));
    draw_run(batch, comm, &runs[1], 1);
    batch_run_grouped(batch);
    CHECK(begins_a_pack(comm, calls + 1));
    batch_exercise(batch, comm, 100, 1);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* Together the sums are large enough for a wire type, which none of them would get alone. */
static void packed_sums_stay_exact_with_a_wire_type(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    for (int i = 0; i < PACKED_CALLS; i++)
        outcome_add(batch, comm, CALL_ALL_REDUCE, 4100 + 4 * i, 0);
    batch_run_grouped(batch);
    CHECK(begins_a_pack(comm, 1));
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* ---- Calls that share buffers ---- */

enum { WORDS = 16 };

/* Word i of row r starts as 1000 * r + 100 * rank + i. */
static int32_t *load_rows(struct rank *rank, int32_t rows[2][WORDS]) {
    int32_t *memory = device_allocate(sizeof(int32_t[2][WORDS]));
    for (int i = 0; i < 2 * WORDS; i++)
        rows[i / WORDS][i % WORDS] = 1000 * (i / WORDS) + 100 * rank->index + i % WORDS;
    device_write(rank, memory, rows, sizeof(int32_t[2][WORDS]));
    return memory;
}

static void broadcast_word(const struct rank *rank, comm_t comm, const int32_t *from, int32_t *to,
                           int root) {
    CHECK_OK(comm_broadcast(from, to, 1, COMM_INT32, root, comm, rank->stream));
}

static void packs_keep_the_order_of_calls_that_share_buffers(struct rank *rank) {
    int32_t rows[2][WORDS], *first = load_rows(rank, rows), *second = first + WORDS;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(comm_group_start());
    /* Rank 1 receives every word into one place. */
    for (int i = 0; i < WORDS; i++)
        broadcast_word(rank, comm, first + i, rank->index == 1 ? second : first + i, 0);
    /* Only rank 0 has read the word that this overwrites. */
    broadcast_word(rank, comm, second + 1, first, 2);
    /* The second round needs the first one's results, on all ranks. */
    for (int i = 0; i < 2 * (WORDS - 2); i++) {
        int32_t *word = second + 2 + i % (WORDS - 2);
        CHECK_OK(comm_all_reduce(word, word, 1, COMM_INT32, COMM_SUM, comm, rank->stream));
    }
    CHECK_OK(comm_group_end());
    device_read(rank, rows, first, sizeof rows);
    CHECK(rows[0][0] == 1201 &&
          rows[1][0] == (rank->index == 1 ? WORDS - 1 : 1000 + 100 * rank->index));
    for (int i = 1; i < WORDS; i++) CHECK(rows[0][i] == (rank->index == 1 ? 100 : 0) + i);
    for (int i = 2; i < WORDS; i++) CHECK(rows[1][i] == 3 * (3300 + 3 * i));
    CHECK(begins_a_pack(comm, 1) && begins_a_pack(comm, WORDS + 2) &&
          begins_a_pack(comm, 2 * WORDS));
    rank_leave(rank, comm);
}

/* Only the root of the last call sees that it passes on a result. */
static void a_dependency_on_only_some_ranks_is_an_error(struct rank *rank) {
    int32_t rows[2][WORDS], *first = load_rows(rank, rows), *second = first + WORDS;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(comm_group_start());
    for (int i = 0; i < WORDS; i++) broadcast_word(rank, comm, first + i, first + i, i % 2);
    broadcast_word(rank, comm, first, second, 1);
    comm_group_end();
    outcome_await(rank, comm, COMM_ERROR_USAGE, "are out of step");
    device_read(rank, rows, first, sizeof rows);
    CHECK(rows[1][0] == -1);
    rank_barrier();
    CHECK_OK(comm_abort(comm));
}

/* ---- Failures ---- */

enum mishap { OTHER_COUNT, OTHER_TYPE, OTHER_ROOT, DEATH, MISHAPS };
enum { AT_FAULT = 14, CALLS = 50 };

/* One call comes before the group, and rank 1 is at fault in the group's 15th. */
static void fail_in_a_pack(struct rank *rank) {
    static const char *const messages[] = {"all-reduce #16 does not match: rank ",
                                           "all-reduce #16 does not match: rank ",
                                           "broadcast #16 does not match: rank ", "rank 1"};
    enum mishap mishap = *(const enum mishap *)rank->argument;
    bool is_odd = rank->index == 1;
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 10, 0));
    rank_barrier();
    for (int i = 0; i < CALLS; i++) {
        struct trial trial = {CALL_ALL_REDUCE, COMM_FLOAT32, COMM_SUM, 10 + i, .in_place = i % 3};
        bool errs = is_odd && i == AT_FAULT;
        trial.count += errs && mishap == OTHER_COUNT;
        if (errs && mishap == OTHER_TYPE) trial.type = COMM_INT32;
        if (mishap == OTHER_ROOT) trial.call = i % 2 ? CALL_ALL_GATHER : CALL_BROADCAST;
        trial.root = errs && mishap == OTHER_ROOT;
        batch_add(batch, comm, trial);
    }
    if (is_odd && mishap == DEATH) raise(SIGKILL);
    batch_load(batch);
    struct outcome outcome = outcome_run(batch, /*replayed=*/rank->index % 2);
    outcome_await(rank, comm, mishap == DEATH ? COMM_ERROR_REMOTE : COMM_ERROR_USAGE,
                  messages[mishap]);
    size_t finished;
    CHECK_OK(comm_finished_count(comm, &finished));
    CHECK_THAT(finished == 1, "%zu calls finished", finished);
    /* A root's buffer in place keeps its data. */
    CHECK(mishap == OTHER_ROOT ? outcome.poisoned > CALLS / 2 : outcome.poisoned == CALLS);
    if (mishap != DEATH) rank_barrier();
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void a_failure_in_a_pack_names_the_call(void **state) {
    for (enum mishap mishap = 0; mishap < MISHAPS; mishap++)
        job_test_on_gpu(&(void *){
            &(struct job){fail_in_a_pack, &mishap, .nranks = 3, .mode = JOB_PROCESSES, .hosts = 3,
                          .environment = MERGED, .doomed = mishap == DEATH ? 1 << 1 : 0}});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        GPU_JOB_TEST(packs_give_the_right_results, .nranks = 4, .hosts = 2, .environment = MERGED),
        GPU_JOB_TEST_AS(packs_give_the_right_results, "_in_rank_order_on_unequal_hosts",
                        .nranks = 3, .hosts = 2, .argument = "",
                        .environment = MERGED "COMM_REPRODUCIBLE=1"),
        GPU_JOB_TEST(packed_sums_stay_exact_with_a_wire_type, .nranks = 2, .hosts = 2,
                     .environment = MERGED "COMM_WIRE_TYPE=int8"),
        GPU_JOB_TEST(packs_keep_the_order_of_calls_that_share_buffers, .nranks = 3, .hosts = 2,
                     .environment = MERGED),
        GPU_JOB_TEST(a_dependency_on_only_some_ranks_is_an_error, .nranks = 2, .hosts = 2,
                     .mode = JOB_PROCESSES, .environment = MERGED),
        cmocka_unit_test(a_failure_in_a_pack_names_the_call),
    };
    return RUN_TESTS(tests);
}
