/* Runs the example of docs/recovery.md while a rank dies at various moments. Runs on both engines.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/device.h"
#include "support/outcome.h"
#include <signal.h>
#include <string.h>

// The manual's example begins.
/* Sums each row of `inputs` into the same row of `sums`, whichever ranks are lost on the way. */
static comm_result_t sum_rows(const float *inputs, float *sums, size_t rows, size_t n, comm_t *comm,
                              comm_stream_t stream) {
    for (size_t done = 0;;) {
        comm_result_t result = COMM_SUCCESS;
        for (size_t row = done; row < rows && result == COMM_SUCCESS; row++)
            result = comm_all_reduce(inputs + row * n, sums + row * n, n, COMM_FLOAT32, COMM_SUM,
                                     *comm, stream); /* not in place, so it can be repeated */
        if (result == COMM_SUCCESS) result = comm_finalize(*comm); /* waits for the GPU */
        if (result != COMM_ERROR_REMOTE) return result;

        comm_t survivors;
        do result = comm_shrink(*comm, NULL, COMM_SHRINK_LOST, &survivors, NULL);
        while (result == COMM_ERROR_REMOTE); /* another rank was lost meanwhile */
        if (result != COMM_SUCCESS) return result;

        size_t finished; /* the same on all survivors */
        comm_finished_count(*comm, &finished);
        done += finished;
        comm_abort(*comm);
        *comm = survivors;
    }
}
// The manual's example ends.

enum { RANKS = 4, VICTIM = 2, ROWS = 12, N = 3000 };

/* Each rank adds a bit of its own, so a sum shows whose inputs it holds, and how often. */
static float input_of(int rank, int row) { return (float)((row + 1) << 2 * rank); }

struct board {
    float sums[RANKS][ROWS];
};

/* The job's argument is the row during which the victim dies. */
static void sum_while_a_rank_dies(struct rank *rank) {
    static float values[ROWS][N];
    int fatal_row = *(const int *)rank->argument;
    float *inputs = device_allocate(sizeof values), *sums = device_allocate(sizeof values);
    for (int i = 0; i < ROWS * N; i++) values[i / N][i % N] = input_of(rank->index, i / N);
    device_write(rank, inputs, values, sizeof values);
    comm_t comm = rank_connect(rank, RANKS, NULL);
    rank_barrier();
    for (size_t row = 0; rank->index == VICTIM; row++) {
        if (row == (size_t)fatal_row) raise(SIGKILL);
        device_wait(rank->stream);
        CHECK_OK(comm_all_reduce(inputs + row * N, sums + row * N, N, COMM_FLOAT32, COMM_SUM, comm,
                                 rank->stream));
    }
    CHECK_OK(sum_rows(inputs, sums, ROWS, N, &comm, rank->stream));
    CHECK_OK(comm_destroy(comm));
    device_read(rank, values, sums, sizeof values);
    for (int row = 0; row < ROWS; row++) {
        float of_survivors = 0, sum = values[row][0];
        for (int other = 0; other < RANKS; other++)
            of_survivors += other == VICTIM ? 0 : input_of(other, row);
        CHECK(sum == of_survivors ||
              (row < fatal_row && sum == of_survivors + input_of(VICTIM, row)));
        for (int i = 0; i < N; i++) CHECK(values[row][i] == sum);
        ((struct board *)rank->shared)->sums[rank->index][row] = sum;
    }
}

static void survivors_end_with_the_same_right_sums(void **state) {
    for (int fatal_row = 0; fatal_row < ROWS; fatal_row += 5) {
        outcome_run_job((struct job){sum_while_a_rank_dies, &fatal_row, .nranks = RANKS,
                                     .doomed = 1 << VICTIM});
        const struct board *board = job_shared();
        assert_memory_equal(board->sums[0], board->sums[1], sizeof *board->sums);
        assert_memory_equal(board->sums[0], board->sums[3], sizeof *board->sums);
    }
}

/* Gives the text between the first `begin` of a file and the next `end`. */
static char *read_between(const char *path, char *text, size_t bytes, const char *begin,
                          const char *end) {
    assert_true(system_read_text(path, text, bytes));
    char *start = strstr(text, begin);
    assert_non_null(start);
    start += strlen(begin);
    char *stop = strstr(start, end);
    assert_non_null(stop);
    *stop = '\0';
    return start;
}

static void the_manual_shows_this_example(void **state) {
    static char manual[1 << 16], source[1 << 16];
    assert_string_equal(
        read_between("docs/recovery.md", manual, sizeof manual, "```c\n", "```"),
        read_between(__FILE__, source, sizeof source, "example begins.\n", "// The manual"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(survivors_end_with_the_same_right_sums),
        cmocka_unit_test(the_manual_shows_this_example),
    };
    return RUN_TESTS(tests);
}
