/* Drivers and GPUs unlike the usual ones, and programs that hide or end contexts.
 *
 * Runs on both engines. That is, on the simulator, which alone can pose as them.
 * Runs beside background tests. */
#include "base/system.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "sim/sim.h"
#include "support/device.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <stdio.h>
#include <string.h>

enum { BATCH_BYTES = 12 * MIB, LARGE = 600000 /* floats that go without copies */ };

static long live_resources(void) {
    __typeof__(sim_live_resources) *count = device_simulator_function("sim_live_resources");
    return count();
}

static enum transport transport_to_next(const struct rank *rank, comm_t comm) {
    CHECK_OK(handle_table_find(comm, &comm));
    return plan_transport(comm->resources.plan, rank->index, (rank->index + 1) % rank->count);
}

/* The job's argument is the transport that neighbours must use, if it matters. */
static void everything_works(struct rank *rank) {
    long before = live_resources();
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    if (rank->argument)
        CHECK(transport_to_next(rank, comm) == *(const enum transport *)rank->argument);
    batch_exercise(batch, comm, 1000, 1);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, 20000, 0));
    void *plain = batch->buffer;
    comm_registration_t registration;
    CHECK_OK(comm_mem_alloc((void **)&batch->buffer, BATCH_BYTES));
    CHECK_OK(comm_register(comm, batch->buffer, BATCH_BYTES, &registration));
    rank_barrier();
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, LARGE, 0));
    rank_leave(rank, comm);
    rank_leave(rank, rank_connect(rank, rank->count, NULL));
    CHECK_OK(comm_mem_free(batch->buffer));
    CHECK_CUDA(free, plain);
    batch_destroy(batch);
    CHECK_THAT(live_resources() == before, "%ld resources are left", live_resources() - before);
}

static const enum transport p2p = TRANSPORT_P2P, shm = TRANSPORT_SHM;

#define WORKS(suffix, traits, ...)                                                                 \
    SIM_JOB_TEST_AS(everything_works, suffix, .mode = JOB_PROCESSES,                               \
                    .environment = "SIM_TRAITS=" traits, __VA_ARGS__)

static void init_is_refused(struct rank *rank) {
    comm_t comm;
    CHECK_RESULT(comm_init_rank(&comm, 1, rank_share_id(rank), 0), COMM_ERROR_CUDA, rank->argument);
}

/* ---- One visible GPU for each process ---- */

static void show_own_gpu(int rank, const void *argument) {
    char number[16];
    snprintf(number, sizeof number, "%d", rank);
    const char *libraries = getenv("LD_LIBRARY_PATH");
    if (option_on_gpu() && libraries && strstr(libraries, "tests/sim"))
        setenv("CUDA_VISIBLE_DEVICES", number, 1);
}

static int count_with_hidden_gpus(const char *environment, const enum transport *transport,
                                  const char *text) {
    struct job job = {everything_works,
                      transport,
                      .nranks = 4,
                      .mode = JOB_PROCESSES,
                      .environment = environment,
                      .prepare = show_own_gpu};
    job_test_on_simulator(&(void *){&job});
    int count = 0;
    for (int rank = 0; rank < job.nranks; rank++) {
        count += count_occurrences(job_stderr(rank), text);
        if (rank > 0) assert_string_equal(job_stderr(rank), "");
    }
    assert_int_equal(count_occurrences(job_stderr(0), "\n"), count);
    return count;
}

static void refused_imports_give_one_warning_with_a_remedy(void **state) {
    assert_int_equal(count_with_hidden_gpus("", &shm, "in CUDA_VISIBLE_DEVICES"), 1);
    assert_int_equal(count_with_hidden_gpus("SIM_TRAITS=hidden-imports SIM_PEER_ACCESS=none", &shm,
                                            "4 of 4 ranks"),
                     1);
}

static void imports_from_hidden_gpus_give_peer_access_in_silence(void **state) {
    assert_int_equal(count_with_hidden_gpus("SIM_TRAITS=hidden-imports", &p2p, "libcomm"), 0);
}

/* ---- One thread with a context on each GPU ---- */

enum { CONTEXTS = 3 };

struct contexts {
    cuda_context_t handles[CONTEXTS];
    comm_t comms[CONTEXTS];
};

/* The harness holds device 0. */
static struct contexts open_contexts(const struct rank *rank) {
    struct contexts contexts;
    comm_unique_id_t id = rank_share_id(rank);
    CHECK_OK(comm_group_start());
    for (int i = 0; i < CONTEXTS; i++) {
        CHECK_CUDA(primary_retain, &contexts.handles[i], i + 1);
        CHECK_CUDA(context_set, contexts.handles[i]);
        CHECK_OK(comm_init_rank(&contexts.comms[i], CONTEXTS, id, i));
    }
    CHECK_OK(comm_group_end());
    device_select(rank);
    return contexts;
}

/* The simulator ends the process at any call into a context that is gone. */
static void contexts_end_in_turn(struct rank *rank) {
    long before = live_resources();
    struct contexts contexts = open_contexts(rank);
    for (int i = 0; i < CONTEXTS; i++) {
        CHECK_OK(i == 1 ? comm_abort(contexts.comms[i]) : comm_destroy(contexts.comms[i]));
        CHECK_CUDA(primary_release, i + 1);
    }
    CHECK(live_resources() == before);
}

static void contexts_end_before_their_communicators(struct rank *rank) {
    struct contexts contexts = open_contexts(rank);
    for (int i = 0; i < CONTEXTS; i++) {
        CHECK_CUDA(primary_release, i + 1);
        CHECK_OK(i == 1 ? comm_abort(contexts.comms[i]) : comm_destroy(contexts.comms[i]));
    }
    contexts = open_contexts(rank);
    for (int i = 0; i < CONTEXTS; i++) CHECK_OK(comm_destroy(contexts.comms[i]));
}

/* ---- Mappings ---- */

/* Rank 0 registers first, so it learns of the others' buffers only in the group. Mapping them there
 * waits for every device, and so for ever if a rank of the group has been launched. */
static void peers_buffers_are_mapped_before_any_launch(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(comm_mem_alloc((void **)&batch->buffer, BATCH_BYTES));
    for (int turn = 0; turn < rank->count; turn++) {
        comm_registration_t registration;
        if (turn == rank->index)
            CHECK_OK(comm_register(comm, batch->buffer, BATCH_BYTES, &registration));
        rank_barrier();
    }
    outcome_add(batch, comm, CALL_ALL_REDUCE, LARGE, 0);
    batch_run(batch);
    rank_leave(rank, comm);
    CHECK_OK(comm_mem_free(batch->buffer));
    batch_destroy(batch);
}

/* GPUs 0 and 1 are peers, as are 2 and 3. A kernel copies the neighbour's memory. */
static void capable_peers_reach_allocated_memory(struct rank *rank) {
    int **allocations = rank->shared, *copy = device_allocate(sizeof *copy), value;
    CHECK_OK(comm_mem_alloc((void **)&allocations[rank->index], sizeof value));
    device_write(rank, allocations[rank->index], &rank->index, sizeof value);
    rank_barrier();
    comm_unique_id_t id;
    comm_t alone;
    CHECK_OK(comm_get_unique_id(&id));
    CHECK_OK(comm_init_rank(&alone, 1, id, 0));
    CHECK_OK(comm_group_start());
    CHECK_OK(comm_send(allocations[rank->index ^ 1], 1, COMM_INT32, 0, alone, rank->stream));
    CHECK_OK(comm_recv(copy, 1, COMM_INT32, 0, alone, rank->stream));
    CHECK_OK(comm_group_end());
    device_read(rank, &value, copy, sizeof value);
    CHECK(value == (rank->index ^ 1));
    rank_leave(rank, alone);
    CHECK_OK(comm_mem_free(allocations[rank->index]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SIM_JOB_TEST_AS(init_is_refused, "_by_an_older_driver", .nranks = 1,
                        .environment = "SIM_DRIVER=11080",
                        .argument = "driver is for CUDA 11.8. Update the driver"),
        SIM_JOB_TEST_AS(init_is_refused, "_on_another_architecture", .nranks = 1,
                        .environment = "SIM_TRAITS=other-architecture", .argument = "ARCHS=90"),
        WORKS("_alone_with_neither", "two-addresses,no-virtual-memory", .nranks = 1),
        WORKS("_with_two_addresses", "two-addresses", .nranks = 2, .argument = &p2p),
        WORKS("_without_virtual_memory", "no-virtual-memory", .nranks = 3, .argument = &shm),
        WORKS("_with_neither", "two-addresses,no-virtual-memory", .nranks = 4, .hosts = 2),
        cmocka_unit_test(refused_imports_give_one_warning_with_a_remedy),
        cmocka_unit_test(imports_from_hidden_gpus_give_peer_access_in_silence),
        SIM_JOB_TEST(contexts_end_in_turn, .nranks = 1),
        SIM_JOB_TEST_AS(contexts_end_in_turn, "_with_pinned_links", .nranks = 1,
                        .environment = "COMM_TRANSPORT=shm"),
        SIM_JOB_TEST(contexts_end_before_their_communicators, .nranks = 1),
        SIM_JOB_TEST(peers_buffers_are_mapped_before_any_launch, .nranks = 4, .hosts = 1,
                     .mode = JOB_ONE_THREAD, .environment = "SIM_TRAITS=synchronous-mapping"),
        SIM_JOB_TEST(capable_peers_reach_allocated_memory, .nranks = 4,
                     .environment = "SIM_PEER_ACCESS=partial"),
    };
    return RUN_TESTS(tests);
}
