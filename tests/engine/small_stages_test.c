/* The kernel for small one-shots between hosts: its results, and that it shares its links with the
 * general kernels.
 * Runs on both engines.
 * Runs beside other tests. */
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "engine/gpu/small_stages.h"
#include "support/batch.h"
#include "support/device.h"
#include "support/job.h"
#include "transport/net/wire.h"

#include <stdlib.h>

/* Checks that the kernel takes such a call, and gives its partition. */
static struct work short_work(comm_t comm, enum kind kind, uint64_t bytes) {
    comm_t found;
    CHECK_OK(handle_table_find(comm, &found));
    struct work work = {.kind = kind, .type = COMM_FLOAT32, .total_bytes = bytes};
    choices_partition(&found->resources.link_plan->choices, &work);
    CHECK(gpu_fits_small_stages(&work, found->resources.plan));
    return work;
}

/* The counts leave parts empty, short and ragged, and give a thread several lines. Now and then a
 * large array passes the same links in the general kernels. */
static void run_every_collective(struct rank *rank) {
    static const size_t counts[] = {1, 37, 256, 3, 1030, 2500, 9, 64};
    static const comm_type_t types[] = {COMM_FLOAT32, COMM_BFLOAT16, COMM_UINT8};
    static const comm_op_t ops[] = {COMM_SUM, COMM_AVG, COMM_MAX, COMM_SUM};
    comm_t comm = rank_connect(rank, rank->count, NULL);
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++) short_work(comm, kind, 1440);
    struct batch *batch = batch_create(rank, 4 * MIB);
    uint64_t seed = 0;
    for (size_t round = 0; round < option_scaled(COUNT_OF(counts)); round++) {
        for (int call = 0; call < CALL_COLLECTIVES; call++, seed++) {
            comm_type_t type = types[seed % COUNT_OF(types)];
            if (round >= (size_t)COUNT_OF(counts) || round == 1) type = seed % TYPE_COUNT;
            batch_draw(batch, comm, call, type, ops[seed % COUNT_OF(ops)],
                       counts[round % COUNT_OF(counts)], seed);
        }
        batch_draw(batch, comm, CALL_ALL_REDUCE, COMM_FLOAT32, COMM_SUM, 100, seed++);
        if (round % 4 == 3)
            batch_draw(batch, comm, CALL_ALL_GATHER, COMM_UINT8, COMM_SUM, 70000, seed++);
        batch->delays = round % 2;
        batch_run(batch);
    }
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void send_a_piece_that_is_too_long_to_poll(struct rank *rank) {
    enum { COUNT = 40000 };
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK(short_work(comm, KIND_BROADCAST, COUNT * sizeof(float)).line_class == 0);
    struct batch *batch = batch_create(rank, MIB);
    for (int i = 0; i < 7; i++)
        batch_add(
            batch, comm,
            (struct trial){CALL_BROADCAST, COMM_FLOAT32, .count = i == 5 ? COUNT : 50, .seed = i});
    batch_run(batch);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void run(void (*scenario)(struct rank *), int hosts, int each, const char *environment) {
    if (!option_on_gpu()) skip_because("it needs a GPU");
    job_run(&(struct job){scenario, NULL, hosts * each, JOB_PROCESSES, hosts,
                          .environment = environment});
}

/* Kernels poll this plug-in's short messages. */
static void use_gpu_direct(void) {
    job_skip_without_simulator();
    wire_skip_unless_allowed();
    wire_use_strict(10);
    setenv("TEST_QUIRKS", "gpu,coherent", 1);
}

static void results_are_right_over_tcp(void **state) {
    run(run_every_collective, 3, 2, "NCCL_NET_PLUGIN=");
}

static void results_are_right_in_polled_messages(void **state) {
    use_gpu_direct();
    run(run_every_collective, 2, 3, "WIRE_NICS=3");
    run(run_every_collective, 3, 1, NULL);
}

/* Only ranks that share a GPU have such long slots for lines. */
static void long_pieces_wait_for_their_headers(void **state) {
    use_gpu_direct();
    run(send_a_piece_that_is_too_long_to_poll, 2, 2,
        "WIRE_NICS=2 SIM_DEVICES=1 SIM_MULTIPROCESSORS=32 COMM_PROTO=latency");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_are_right_over_tcp),
        cmocka_unit_test(results_are_right_in_polled_messages),
        cmocka_unit_test(long_pieces_wait_for_their_headers),
    };
    return RUN_TESTS(tests);
}
