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

static void check_that_the_kernel_runs(comm_t comm) {
    comm_t found;
    CHECK_OK(handle_table_find(comm, &found));
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        struct work work = {.kind = kind, .type = COMM_FLOAT32, .total_bytes = 1440};
        choices_partition(&found->resources.link_plan->choices, &work);
        CHECK(gpu_fits_small_stages(&work, found->resources.plan));
    }
}

/* The counts leave parts empty, short and ragged, and give a thread several lines. The general
 * kernels come in between, for a sum that scales and for a large array. */
static void run_every_collective(struct rank *rank) {
    static const size_t counts[] = {1, 37, 256, 3, 1030, 2500, 9, 64};
    static const comm_type_t types[] = {COMM_FLOAT32, COMM_BFLOAT16, COMM_UINT8};
    static const comm_op_t ops[] = {COMM_SUM, COMM_AVG, COMM_MAX, COMM_SUM};
    comm_t comm = rank_connect(rank, rank->count, NULL);
    check_that_the_kernel_runs(comm);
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

/* The plug-in reaches only simulated GPUs, where kernels then poll its messages. */
static void run(int hosts, int each, const char *environment) {
    if (!option_on_gpu()) skip_because("it needs a GPU");
    if (option_on_simulator()) {
        wire_skip_unless_allowed();
        wire_use_strict(10);
        setenv("TEST_QUIRKS", "gpu,coherent", 1);
    }
    job_run(&(struct job){run_every_collective, NULL, hosts * each, JOB_PROCESSES, hosts,
                          .environment = environment});
}

static void two_hosts_of_two(void **state) { run(2, 2, "WIRE_NICS=2"); }
static void three_hosts_of_three(void **state) { run(3, 3, "WIRE_NICS=3"); }
static void three_hosts_of_one(void **state) { run(3, 1, NULL); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_hosts_of_two),
        cmocka_unit_test(three_hosts_of_three),
        cmocka_unit_test(three_hosts_of_one),
    };
    return RUN_TESTS(tests);
}
