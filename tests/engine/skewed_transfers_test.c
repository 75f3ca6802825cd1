/* An all-to-all in which one rank sends or receives far more than the rest, and so takes more
 * blocks of a shared GPU. Runs on both engines. Runs beside other tests. */
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "engine/gpu/state.h"
#include "support/job.h"
#include "support/window.h"

enum { LONG_BYTES = (1 << 20) + 4099, SHORT_BYTES = 100 };

static size_t bytes_between(int sender, int receiver, bool hot_rank_sends) {
    return (hot_rank_sends ? sender : receiver) == 0 ? LONG_BYTES : SHORT_BYTES;
}

/* Where each rank has a GPU of its own, there are no more blocks to take. */
static void check_blocks(comm_t handle, bool is_hot) {
    comm_t comm;
    CHECK_OK(handle_table_find(handle, &comm));
    const struct gpu_engine *engine = (const struct gpu_engine *)comm->resources.engine;
    const struct plan *plan = engine->base.view.plan;
    uint64_t usual = sharing_permille(&engine->sharing, plan->waiting_blocks, BLOCK_THREADS);
    uint64_t taken = journal_load(&engine->rank.journal->gpu_permille[QUEUE_TRANSFERS]);
    CHECK((taken > usual) == (is_hot && plan->waiting_blocks < plan->blocks));
}

static void a_hot_rank_receives_and_then_sends(struct rank *rank) {
    comm_t comm = rank_connect(rank, rank->count, NULL);
    size_t stride = 2 << 20;
    char *send = device_allocate(rank->count * stride),
         *recv = device_allocate(rank->count * stride);
    rank_barrier();
    for (int round = 0; round < 2; round++) {
        for (int peer = 0; peer < rank->count; peer++)
            pattern_write(rank, send + peer * stride, bytes_between(rank->index, peer, round),
                          1 + round * 100 + rank->index * 10 + peer);
        CHECK_OK(comm_group_start());
        for (int peer = 0; peer < rank->count; peer++) {
            if (peer == rank->index) continue;
            CHECK_OK(comm_send(send + peer * stride, bytes_between(rank->index, peer, round),
                               COMM_INT8, peer, comm, rank->stream));
            CHECK_OK(comm_recv(recv + peer * stride, bytes_between(peer, rank->index, round),
                               COMM_INT8, peer, comm, rank->stream));
        }
        CHECK_OK(comm_group_end());
        check_blocks(comm, rank->index == 0);
        for (int peer = 0; peer < rank->count; peer++)
            if (peer != rank->index)
                pattern_check(rank, recv + peer * stride, bytes_between(peer, rank->index, round),
                              1 + round * 100 + peer * 10 + rank->index);
    }
    rank_leave(rank, comm);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        GPU_JOB_TEST(a_hot_rank_receives_and_then_sends, .nranks = 4,
                     .environment = "SIM_DEVICES=1 SIM_MULTIPROCESSORS=32 SIM_STRESS=all"),
        GPU_JOB_TEST_AS(a_hot_rank_receives_and_then_sends, " with one resident block", .nranks = 4,
                        .mode = JOB_PROCESSES,
                        .environment = "SIM_DEVICES=1 SIM_MULTIPROCESSORS=32 SIM_SHARE=left:1"),
    };
    return RUN_TESTS(tests);
}
