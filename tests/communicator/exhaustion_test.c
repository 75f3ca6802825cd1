/* One rank runs out of something at each point in turn. Every rank gets a clear error or right
 * results, and nothing leaks. Runs on both engines.
 * Runs beside other tests. */
#include "device/cuda_driver.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

enum { POOR_RANK = 1, PLENTY_OF_DESCRIPTORS = 1024 };

/* The request that brings this to zero is refused. */
static atomic_long countdown;

static bool is_refused(void) {
    if (countdown <= 0 || --countdown != 0) return false;
    errno = ENOMEM;
    return true;
}

static atomic_bool starves_host;

/* The linker sends this program's and the library's calls here. */
// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses)
#define REFUSABLE(name, refusal, parameters, arguments)                                            \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters;                                                                \
    void *__wrap_##name parameters {                                                               \
        return starves_host && is_refused() ? (refusal) : __real_##name arguments;                 \
    }
REFUSABLE(malloc, NULL, (size_t bytes), (bytes))
REFUSABLE(calloc, NULL, (size_t count, size_t bytes), (count, bytes))
REFUSABLE(realloc, NULL, (void *old, size_t bytes), (old, bytes))
REFUSABLE(mmap, MAP_FAILED, (void *at, size_t bytes, int access, int flags, int file, off_t offset),
          (at, bytes, access, flags, file, offset))
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)

static struct cuda_driver driver;

static int refusable_allocate(void **pointer, size_t bytes) {
    return is_refused() ? CUDA_OUT_OF_MEMORY : driver.allocate(pointer, bytes);
}

static int refusable_create(cuda_allocation_t *allocation, size_t bytes,
                            const struct cuda_allocation_properties *properties,
                            unsigned long long flags) {
    return is_refused() ? CUDA_OUT_OF_MEMORY : driver.create(allocation, bytes, properties, flags);
}

static int refusable_pin(void *pointer, size_t bytes, unsigned flags) {
    return is_refused() ? CUDA_OUT_OF_MEMORY : driver.host_register(pointer, bytes, flags);
}

enum resource { HOST_MEMORY, GPU_MEMORY, DESCRIPTORS };

static int hoard[PLENTY_OF_DESCRIPTORS], hoarded;

static void release_descriptors(int count) {
    for (; count > 0 && hoarded > 0; count--) close(hoard[--hoarded]);
}

static void leave_descriptors(int count) {
    for (int descriptor; (descriptor = dup(STDERR_FILENO)) >= 0;) hoard[hoarded++] = descriptor;
    release_descriptors(count);
}

static void starve(enum resource resource, int point) {
    if (resource == DESCRIPTORS) leave_descriptors(point);
    starves_host = resource == HOST_MEMORY;
    countdown = resource == DESCRIPTORS ? 0 : point;
}

struct board {
    atomic_int last_reached, failures;
};

static comm_result_t live_once(struct batch *batch, comm_unique_id_t id, const char *cause) {
    const struct rank *rank = batch->rank;
    comm_t comm = NULL;
    comm_result_t result = comm_init_rank(&comm, rank->count, id, rank->index);
    if (result == COMM_SUCCESS) result = outcome_of(batch, comm, CALL_ALL_REDUCE, 1000, 0);
    const char *message = comm_get_last_error(comm);
    if (result != COMM_SUCCESS)
        CHECK_THAT(rank->index == POOR_RANK ? strcasestr(message, cause) != NULL
                                            : strstr(message, "rank 1") != NULL,
                   "error %d says \"%s\"", result, message);
    /* The poor rank may fail after this one's all-reduce has succeeded, and destroy then says so.
     */
    comm_result_t closed = (result == COMM_SUCCESS ? comm_destroy : comm_abort)(comm);
    message = comm_get_last_error(NULL);
    CHECK_THAT(closed == COMM_SUCCESS || (result == COMM_SUCCESS &&
                                          (rank->index == POOR_RANK ? strcasestr(message, cause)
                                                                    : strstr(message, "rank 1"))),
               "error %d says \"%s\"", closed, message);
    return result;
}

static void run_short(struct rank *rank) {
    enum resource resource = *(const enum resource *)rank->argument;
    struct board *board = rank->shared;
    struct batch *batch = batch_create(rank, 1 << 16);
    bool is_poor = rank->index == POOR_RANK;
    limit_descriptors(PLENTY_OF_DESCRIPTORS);
    CHECK_OK(live_once(batch, rank_share_id(rank), "")); /* what is kept for the process's life */
    if (resource == GPU_MEMORY) {
        driver = cuda;
        cuda.allocate = refusable_allocate;
        cuda.create = refusable_create;
        cuda.host_register = refusable_pin;
    }
    struct holdings before = holdings_now();
    char context[32];
    int stride = (int)howmany(100, option_scaled(100));
    for (int point = 1; board->last_reached >= point - stride; point += stride) {
        snprintf(context, sizeof context, "point %d", point);
        rank_note("%s", batch->context = context);
        comm_unique_id_t id = rank_share_id(rank);
        if (is_poor) starve(resource, point);
        bool failed = live_once(batch, id, resource == DESCRIPTORS ? "open files" : "memory");
        if (is_poor && (resource == DESCRIPTORS ? failed : countdown <= 0))
            board->last_reached = point;
        board->failures += is_poor && failed;
        countdown = 0;
        release_descriptors(hoarded);
        rank_barrier();
        holdings_check(before);
    }
    CHECK(board->failures > 0);
    CHECK_OK(live_once(batch, rank_share_id(rank), ""));
    batch_destroy(batch);
}

static void run(enum resource resource) {
    for (int hosts = 1; hosts <= 2; hosts++) {
        job_run(&(struct job){run_short, &resource, 2, JOB_PROCESSES, hosts, "COMM_INIT_TIMEOUT=1s",
                              .limit_s = 120});
        print_message("%d host(s): %d errors\n", hosts, ((struct board *)job_shared())->failures);
    }
}

static void running_out_of_host_memory_is_a_clear_error(void **state) { run(HOST_MEMORY); }
static void running_out_of_descriptors_is_a_clear_error(void **state) { run(DESCRIPTORS); }

static void running_out_of_gpu_or_pinned_memory_is_a_clear_error(void **state) {
    if (!option_on_gpu()) skip_because("the host engine uses neither");
    run(GPU_MEMORY);
}

/* The rank has then queued probes of some peers, and cannot map the next. The simulator ends a
 * process that unmaps what queued work will touch. */
static void running_out_between_peers_frees_nothing_in_use(void **state) {
    if (!option_on_gpu()) skip_because("the host engine queues no work");
    job_run(&(struct job){run_short, &(enum resource){DESCRIPTORS}, 6, JOB_PROCESSES, 1,
                          "COMM_INIT_TIMEOUT=2s SIM_STRESS=all TEST_EFFORT=100", .limit_s = 200});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(running_out_of_host_memory_is_a_clear_error),
        cmocka_unit_test(running_out_of_descriptors_is_a_clear_error),
        cmocka_unit_test(running_out_between_peers_frees_nothing_in_use),
        cmocka_unit_test(running_out_of_gpu_or_pinned_memory_is_a_clear_error),
    };
    return RUN_TESTS(tests);
}
