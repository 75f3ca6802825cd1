/* Groups whose collectives share launches, and with COMM_MERGE_GROUPS run side by side. With
 * TEST_VERBOSE=1 it prints what each group costs. Runs on both engines.
 * Runs beside other tests. */
#include "base/types.h"
#include "communicator/communicator.h"
#include "engine/gpu/state.h"
#include "support/device.h"
#include "support/outcome.h"
#include "support/reference.h"
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MERGED "COMM_MERGE_GROUPS=1 "

enum { BATCH_BYTES = 16 << 20 };

/* ---- Results ---- */

static void draw_calls(struct batch *batch, comm_t comm, int count, uint64_t seed) {
    static const comm_type_t types[] = {COMM_BFLOAT16, COMM_BFLOAT16, COMM_FLOAT32, COMM_INT8};
    for (int i = 0; i < count; i++) {
        uint64_t draw = random_next(&seed);
        batch_draw(batch, comm, draw % CALL_COLLECTIVES, types[(draw >> 8) % COUNT_OF(types)],
                   (draw >> 16) % (COMM_AVG + 1), (draw >> 24) % (draw >> 61 ? 700 : 20000), draw);
    }
}

/* Only the root of the reduce sees that the broadcast depends on it. */
static void a_broadcast_follows_a_reduce_on_one_rank(struct batch *batch, comm_t comm) {
    enum { COUNT = 3 };
    struct rank *rank = batch->rank;
    int32_t values[COUNT] = {1, 2, 3}, *input = (int32_t *)batch->buffer, *result = input + COUNT;
    int32_t *sums = rank->index == 1 ? result + COUNT : NULL;
    device_write(rank, input, values, sizeof values);
    CHECK_OK(comm_group_start());
    CHECK_OK(comm_reduce(input, sums, COUNT, COMM_INT32, COMM_SUM, 1, comm, rank->stream));
    CHECK_OK(comm_broadcast(sums, result, COUNT, COMM_INT32, 1, comm, rank->stream));
    CHECK_OK(comm_all_reduce(result, result, COUNT, COMM_INT32, COMM_SUM, comm, rank->stream));
    CHECK_OK(comm_group_end());
    device_read(rank, values, result, sizeof values);
    for (int i = 0; i < COUNT; i++) CHECK(values[i] == (i + 1) * rank->count * rank->count);
}

/* Such calls run side by side if they take a ring. */
static void rooted_calls_of_about_one_size(struct batch *batch, comm_t comm) {
    for (int i = 0; i < MERGED_CALLS + 4; i++) {
        bool is_broadcast = i < MERGED_CALLS;
        batch_draw(batch, comm, is_broadcast ? CALL_BROADCAST : CALL_REDUCE, COMM_FLOAT32, COMM_SUM,
                   is_broadcast && i % 3 == 0 ? 5 : 9000 + 7 * i, i);
    }
    batch_run_grouped(batch);
}

/* A job with an argument is in reproducible mode. */
static void merged_groups_give_the_right_results(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    batch->in_rank_order = rank->argument != NULL;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    size_t calls = 3, finished = 0;
    for (size_t round = 0; round < 2 * option_scaled(1); round++) {
        uint64_t seed = random_at(option_number("TEST_SEED", 1) * 1000 + round * 10 + rank->count);
        draw_calls(batch, comm, round % 2 ? 2 + (int)(seed % 5) : 25, seed);
        calls += batch->count;
        batch_load(batch);
        CHECK_OK(outcome_run(batch, /*replayed=*/(rank->index + round) % 2).result);
        if (round > 0) continue;
        rank_note("suspend and resume");
        CHECK_OK(comm_suspend(comm));
        CHECK_OK(comm_resume(comm));
    }
    SCENARIO(a_broadcast_follows_a_reduce_on_one_rank, batch, comm);
    while (finished < calls) CHECK_OK(comm_finished_count(comm, &finished));
    CHECK(finished == calls);
    SCENARIO(rooted_calls_of_about_one_size, batch, comm);
    batch_exercise(batch, comm, 100, 1);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* Alone, each call takes the direct algorithm, which keeps its sums in float32. */
static void merged_averages_do_not_overflow(struct rank *rank) {
    enum { COUNT = 8, ALL = MERGED_CALLS * COUNT };
    uint16_t values[ALL], large = reference_encode(60000, COMM_FLOAT16);
    uint16_t *memory = device_allocate(sizeof values);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    for (int i = 0; i < ALL; i++) values[i] = large;
    device_write(rank, memory, values, sizeof values);
    CHECK_OK(comm_group_start());
    for (uint16_t *at = memory; at < memory + ALL; at += COUNT)
        CHECK_OK(comm_all_reduce(at, at, COUNT, COMM_FLOAT16, COMM_AVG, comm, rank->stream));
    CHECK_OK(comm_group_end());
    device_read(rank, values, memory, sizeof values);
    for (int i = 0; i < ALL; i++)
        CHECK(fabs(reference_decode(values[i], COMM_FLOAT16) - 60000) < 100);
    rank_leave(rank, comm);
}

static void ask_for_merging_on_rank_zero(int rank, const void *argument) {
    if (rank == 0) setenv("COMM_MERGE_GROUPS", "1", 1);
}

/* Rank r ends a group after every r + 1 calls. */
static void ranks_may_group_differently_unless_all_merge(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    draw_calls(batch, comm, 12, 5);
    batch_load(batch);
    for (int i = 0; i < batch->count; i++) {
        if (i % (rank->index + 1) == 0) CHECK_OK(comm_group_start());
        CHECK_OK(trial_call(&batch->trials[i], rank->stream));
        if ((i + 1) % (rank->index + 1) == 0) CHECK_OK(comm_group_end());
    }
    batch_check(batch);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* ---- Costs ---- */

/* What rank 0 has sent. A link has two slots, so the messages on its busiest one, which go one
 * after another, stand for the round trips. */
struct cost {
    int launches, messages, in_series;
    int pack_copies; /* launches of pack.cu, which waits for no rank and is not among `launches` */
    int least_on_a_rail; /* the fewest messages that a rank of its host has sent to other hosts */
};

static __typeof__(cuda.launch_with) real_launch;
static cuda_function_t pack_kernel;
static int launches, pack_copies;

static int count_launch(const struct cuda_launch *launch, cuda_function_t function,
                        void **arguments, void **extra) {
    ++*(function == pack_kernel ? &pack_copies : &launches);
    return real_launch(launch, function, arguments, extra);
}

static void start_counting(comm_t handle) {
    comm_t comm;
    CHECK_OK(communicator_hold_usable(handle, &comm));
    pack_kernel = kernels_find(comm->kernels, "pack")->functions[false][COMM_UINT8];
    communicator_drop(comm);
    if (!real_launch) real_launch = cuda.launch_with;
    cuda.launch_with = count_launch;
    launches = pack_copies = 0;
}

static struct cost read_links(const struct rank *rank, comm_t handle) {
    comm_t comm;
    CHECK_OK(communicator_hold_usable(handle, &comm));
    const struct gpu_engine *engine = (const struct gpu_engine *)comm->resources.engine;
    uint32_t count = gpu_link_index(rank->count, engine->rank.channels, 0, false);
    struct gpu_link *links = aligned_alloc(sizeof(struct fifo_header), count * sizeof *links);
    CHECK(links != NULL);
    device_read(rank, links, engine->rank.links, count * sizeof *links);
    struct cost cost = {.launches = launches, .pack_copies = pack_copies};
    int *on_rails = rank->shared, *host_of = comm->resources.plan->hosts.of;
    on_rails[rank->index] = 0;
    for (const struct gpu_link *link = links + 1; link < links + count; link += 2) {
        cost.messages += (int)link->slot;
        cost.in_series = MAX(cost.in_series, (int)link->slot);
        if (host_of[link->peer] != host_of[rank->index]) on_rails[rank->index] += (int)link->slot;
    }
    rank_barrier();
    cost.least_on_a_rail = on_rails[0];
    for (int other = 1; other < rank->count && host_of[other] == 0; other++)
        cost.least_on_a_rail = MIN(cost.least_on_a_rail, on_rails[other]);
    free(links);
    communicator_drop(comm);
    return cost;
}

enum workload { SMALL_SUMS, SMALL_GATHERS, UNEVEN_GATHER, UNEVEN_SCATTER, WEIGHTS, MIXED };

static void add_workload(struct batch *batch, comm_t comm, enum workload workload, int seed) {
    bool is_uneven = workload == UNEVEN_GATHER || workload == UNEVEN_SCATTER;
    int calls = is_uneven             ? batch->rank->count
                : workload == WEIGHTS ? 12
                                      : 24 * (int)option_scaled(1);
    for (int i = 0; i < calls; i++) {
        size_t small = 257 * (size_t)(1 + i % 40), rows = 7168 * (size_t)(16 + 3 * i);
        const struct {
            size_t count;
            enum call call;
            int root;
        } call[] = {{small, CALL_ALL_REDUCE, 0},
                    {small, CALL_ALL_GATHER, 0},
                    {rows, CALL_BROADCAST, i},
                    {rows, CALL_REDUCE, i},
                    {i % 2 ? 96 : 200000 * option_scaled(1), CALL_BROADCAST, 0},
                    {10 + i, i % CALL_COLLECTIVES, i % batch->rank->count}};
        bool has_root = call[workload].call == CALL_BROADCAST || call[workload].call == CALL_REDUCE;
        batch_add(batch, comm,
                  (struct trial){call[workload].call, COMM_BFLOAT16, COMM_SUM, call[workload].count,
                                 has_root ? call[workload].root : 0, .seed = seed + i});
    }
}

static struct cost cost_of(struct batch *batch, enum workload workload, bool merges) {
    struct rank *rank = batch->rank;
    rank_set_environment(rank, merges ? MERGED : "COMM_MERGE_GROUPS=0");
    comm_t comm = rank_connect(rank, rank->count, NULL);
    start_counting(comm);
    add_workload(batch, comm, workload, 1000 * merges); /* The same sums might round differently. */
    int calls = batch->count;
    batch_run_grouped(batch);
    struct cost cost = read_links(rank, comm);
    if (rank->index == 0)
        fprintf(stderr, "workload %d, %d calls, %s: %d launches, %d messages, %d in series\n",
                workload, calls, merges ? "merged" : "not merged", cost.launches, cost.messages,
                cost.in_series);
    CHECK(!merges || rank->index > 0 || workload == MIXED || workload == SMALL_SUMS ||
          workload == SMALL_GATHERS || cost.launches == 1);
    rank_leave(rank, comm);
    return cost;
}

static void merged_groups_cost_less(struct rank *rank) {
    bool has_rails = rank->argument != NULL;
    struct batch *batch = batch_create(rank, BATCH_BYTES * option_scaled(1));
    for (enum workload workload = 0; workload <= MIXED; workload++) {
        struct cost apart = cost_of(batch, workload, false),
                    merged = cost_of(batch, workload, true);
        if (rank->index > 0) continue;
        CHECK(merged.launches <= apart.launches && merged.in_series < apart.in_series);
        bool shares_messages = 4 * merged.messages <= apart.messages;
        CHECK(merged.pack_copies <= 2 * shares_messages);
        CHECK(workload > SMALL_GATHERS || !has_rails || shares_messages);
        CHECK(workload > SMALL_GATHERS || merged.messages <= apart.messages);
        CHECK(!has_rails || merged.least_on_a_rail > 0);
    }
    batch_destroy(batch);
}

/* ---- Failures ---- */

enum mishap { OTHER_COUNT, OTHER_ROOT, SHORTER_GROUP, DEATH, MISHAPS };

/* One call comes before the group, and rank 1 is at fault in the group's 17th. */
static void fail_in_a_group(struct rank *rank) {
    static const char *const messages[] = {"all-reduce #18 does not match: rank ",
                                           "broadcast #18 does not match: rank ",
                                           "in a group of another size", "rank 1"};
    enum mishap mishap = *(const enum mishap *)rank->argument;
    bool is_odd = rank->index == 1;
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 10, 0));
    for (int i = 0; i < (is_odd && mishap == SHORTER_GROUP ? 17 : 20); i++) {
        if (i == 16 && mishap == OTHER_ROOT)
            outcome_add(batch, comm, CALL_BROADCAST, 30, !is_odd);
        else
            outcome_add(batch, comm, CALL_ALL_REDUCE,
                        100 + i + (i == 16 && is_odd && mishap == OTHER_COUNT), 0);
    }
    if (is_odd && mishap == DEATH) batch->count = MERGED_CALLS;
    batch_load(batch);
    struct outcome outcome = outcome_run(batch, /*replayed=*/rank->index % 2);
    if (mishap == DEATH && is_odd) raise(SIGKILL);
    outcome_await(rank, comm, mishap == DEATH ? COMM_ERROR_REMOTE : COMM_ERROR_USAGE,
                  messages[mishap]);
    const char *number = strstr(comm_get_last_error(comm), "all-reduce #");
    long call = number ? strtol(strchr(number, '#') + 1, NULL, 10) : 0;
    CHECK(mishap != SHORTER_GROUP || (call >= 14 && call <= 21));
    size_t finished;
    CHECK_OK(comm_finished_count(comm, &finished));
    CHECK_THAT(finished + outcome.poisoned == (is_odd && mishap == SHORTER_GROUP ? 18 : 21) &&
                   outcome.poisoned > 0,
               "%zu calls finished, and %d were poisoned", finished, outcome.poisoned);
    if (mishap != DEATH) rank_barrier();
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void a_failure_in_a_merged_group_names_the_call(void **state) {
    for (enum mishap mishap = 0; mishap < MISHAPS; mishap++)
        job_test_on_gpu(
            &(void *){&(struct job){fail_in_a_group, &mishap, .nranks = 4, .mode = JOB_PROCESSES,
                                    .hosts = mishap == OTHER_COUNT ? 2 : 1, .environment = MERGED,
                                    .doomed = mishap == DEATH ? 1 << 1 : 0}});
}

#define RESULTS(suffix, settings, ...)                                                             \
    GPU_JOB_TEST_AS(merged_groups_give_the_right_results, suffix, .environment = MERGED settings,  \
                    __VA_ARGS__)

int main(void) {
    const struct CMUnitTest tests[] = {
        RESULTS("_on_one_host", "SIM_STRESS=all", .nranks = 3),
        RESULTS("_by_ring", "COMM_ALGO=ring COMM_PROTO=bandwidth", .nranks = 3),
        RESULTS("_by_tree", "COMM_ALGO=tree", .nranks = 3),
        RESULTS("_in_rank_order", "COMM_REPRODUCIBLE=1", .nranks = 4, .argument = ""),
        RESULTS("_in_rank_order_on_two_hosts", "COMM_REPRODUCIBLE=1", .nranks = 4, .hosts = 2,
                .argument = ""),
        RESULTS("_on_two_hosts", "", .nranks = 4, .hosts = 2),
        RESULTS("_on_unequal_hosts", "", .nranks = 3, .hosts = 2),
        GPU_JOB_TEST(merged_averages_do_not_overflow, .nranks = 3, .hosts = 3,
                     .environment = MERGED),
        JOB_TEST(ranks_may_group_differently_unless_all_merge, .nranks = 4, .mode = JOB_PROCESSES,
                 .prepare = ask_for_merging_on_rank_zero),
        GPU_JOB_TEST(merged_groups_cost_less, .nranks = 4, .mode = JOB_PROCESSES, .limit_s = 300,
                     .environment = "SIM_MULTIPROCESSORS=16"),
        GPU_JOB_TEST_AS(merged_groups_cost_less, "_on_two_hosts", .nranks = 4, .hosts = 2,
                        .mode = JOB_PROCESSES, .limit_s = 300, .argument = "",
                        .environment = "SIM_MULTIPROCESSORS=16"),
        /* On a shared GPU, small all-gathers take an algorithm that has links on one channel. */
        GPU_JOB_TEST_AS(merged_groups_cost_less, "_on_two_hosts_of_one_gpu", .nranks = 4,
                        .hosts = 2, .mode = JOB_PROCESSES, .limit_s = 300, .argument = "",
                        .environment = "SIM_DEVICES=1 SIM_MULTIPROCESSORS=64"),
        cmocka_unit_test(a_failure_in_a_merged_group_names_the_call),
    };
    return RUN_TESTS(tests);
}
