/* A build without kernels never takes a GPU's buffers for host memory. Runs on both engines.
 *
 * The linker replaces the one function that tells such a build from another.
 * Runs beside other tests. */
#include "support/job.h"
#include <stdlib.h>

// NOLINTBEGIN(bugprone-reserved-identifier)
bool __wrap_kernels_are_built(void);
bool __wrap_kernels_are_built(void) { return false; }
// NOLINTEND(bugprone-reserved-identifier)

static void init_without_kernels(struct rank *rank) {
    comm_result_t expected = option_on_gpu() ? COMM_ERROR_USAGE : COMM_SUCCESS;
    const char *cure = option_on_gpu() ? "built without nvcc" : "";
    comm_t comm = NULL, pair[2] = {0};
    CHECK_RESULT(comm_init_rank(&comm, rank->count, rank_share_id(rank), rank->index), expected,
                 cure);
    CHECK_RESULT(comm_init_all(pair, 2, NULL), expected, cure);
    rank_barrier();
    for (int i = 0; i < 3; i++) CHECK_OK(comm_destroy(i < 2 ? pair[i] : comm));

    comm_config_t config = {sizeof config, .memory = COMM_MEMORY_HOST};
    CHECK_OK(comm_init_rank_config(&comm, rank->count, rank_share_id(rank), rank->index, &config));
    int *value;
    CHECK_OK(comm_mem_alloc((void **)&value, sizeof *value));
    *value = 1;
    CHECK_OK(comm_all_reduce(value, value, 1, COMM_INT32, COMM_SUM, comm, NULL));
    CHECK(*value == rank->count);
    rank_leave(rank, comm);
    CHECK_OK(comm_mem_free(value));
}

int main(void) {
    if (!option_on_gpu()) setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const struct CMUnitTest tests[] = {
        JOB_TEST_AS(init_without_kernels, "_refuses_automatic_memory_beside_a_gpu", .nranks = 2,
                    .mode = JOB_PROCESSES),
    };
    return RUN_TESTS(tests);
}
