/* Sends and receives need no more than one resident block, and a communicator is sized for its
 * context's share of the GPU. Runs on both engines.
 *
 * Only the simulator can take room away. A real GPU runs the same transfers with all of its own.
 * Runs beside background tests. */
#include "base/system.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "support/blocked.h"
#include "support/device.h"
#include "support/outcome.h"
#include "support/reference.h"

enum { BATCH_BYTES = 24 * MIB, WIDE_COUNT = 150000 /* floats that take every block */ };

#define ROOM_FOR(blocks) "SIM_MULTIPROCESSORS=8 SIM_SHARE=left:" #blocks

static const struct plan *plan_of(comm_t comm) {
    CHECK_OK(handle_table_find(comm, &comm));
    return comm->resources.plan;
}

/* Ranks disagree on which block takes a link, since each pair's count is another. */
static void add_uneven_exchange(struct batch *batch, comm_t comm, uint64_t seed) {
    int rank = batch->rank->index, nranks = batch->rank->count;
    for (int pair = 0; pair < nranks * nranks; pair++) {
        int from = pair / nranks, to = pair % nranks;
        uint64_t draw = random_at(seed * 100 + pair);
        struct trial trial = {CALL_SEND,  COMM_INT32,  COMM_SUM, draw % WIDE_COUNT >> draw / 7 % 4,
                              .root = to, .seed = draw};
        if (from == rank) batch_add(batch, comm, trial);
        trial.call = CALL_RECV;
        trial.root = from;
        if (to == rank) batch_add(batch, comm, trial);
    }
}

/* Launches of one, some and all blocks follow each other. */
static void transfers_finish(struct rank *rank) {
    static const size_t counts[] = {WIDE_COUNT, 1, WIDE_COUNT / 8, WIDE_COUNT, 0, WIDE_COUNT / 3};
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    batch->delays = true;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK(plan_of(comm)->waiting_blocks >= 4);
    for (int i = 0; i < COUNT_OF(counts); i++) {
        outcome_add(batch, comm, CALL_ALL_TO_ALL, counts[i], 0)->in_place = i == 3;
        batch_load(batch);
        CHECK_OK(outcome_run(batch, i % 2).result);
        add_uneven_exchange(batch, comm, i + option_number("TEST_SEED", 1));
        batch_run_grouped(batch);
    }
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* The block that poisons the output must not wait for those that need its room. */
static void a_failure_ends_the_launch(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, WIDE_COUNT, 0));
    rank_barrier();
    if (rank->index == 0) {
        for (int i = 0; i < 3; i++) outcome_add(batch, comm, CALL_RECV, WIDE_COUNT >> i % 2, 1);
        batch_load(batch);
        batch_issue(batch);
        pthread_join(blocked_revoke(comm), NULL);
        device_read(rank, batch->fetched, batch->buffer, batch->used);
        for (const struct trial *trial = batch->trials; trial < batch->trials + 3; trial++)
            for (size_t i = 0; i < trial_recv_bytes(trial); i++)
                CHECK(batch->fetched[trial->recv - batch->buffer + i] == (char)0xFF);
        CHECK(rank_state_of(comm) == COMM_ERROR_REVOKED);
    }
    rank_barrier();
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void sizes_follow_the_share(struct rank *rank) {
    if (!device_simulator_function("sim_running_blocks")) rank_skip("it needs the simulator");
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK(plan_of(comm)->facts[rank->index].multiprocessors == 3 && plan_of(comm)->blocks == 2);
    batch_exercise(batch, comm, WIDE_COUNT, 1);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        GPU_JOB_TEST_AS(transfers_finish, "_in_one_block", .nranks = 3, .environment = ROOM_FOR(1)),
        GPU_JOB_TEST_AS(transfers_finish, "_in_half_of_the_blocks", .nranks = 4,
                        .environment = ROOM_FOR(4) " SIM_STRESS=all"),
        GPU_JOB_TEST_AS(transfers_finish, "_between_hosts", .nranks = 4, .hosts = 2,
                        .environment = ROOM_FOR(2)),
        GPU_JOB_TEST(a_failure_ends_the_launch, .nranks = 2,
                     .environment = ROOM_FOR(1) " COMM_RELEASE_DELAY=0"),
        GPU_JOB_TEST_AS(sizes_follow_the_share, "_of_a_green_context", .nranks = 2,
                        .environment = "SIM_MULTIPROCESSORS=32 SIM_SHARE=green:3"),
        GPU_JOB_TEST_AS(sizes_follow_the_share, "_under_mps", .nranks = 2,
                        .environment = "SIM_MULTIPROCESSORS=32 SIM_SHARE=mps:3"),
    };
    return RUN_TESTS(tests);
}
