/* Registered buffers give the same results, and nothing is left behind. Runs on both engines.
 * Runs beside other tests. */
#include "base/system.h"
#include "base/types.h"
#include "communicator/communicator.h"
#include "support/batch.h"
#include "support/device.h"
#include "support/fault.h"
#include "support/job.h"
#include "support/reference.h"
#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

enum { BATCH_BYTES = 20 * MIB };

/* ---- Registration ---- */

static size_t large_bytes(void) {
    if (!option_on_gpu()) return MIB;
    return option_share(100) == 100 ? 8 * MIB : 3 * MIB;
}

/* Each collective, large enough to go without copies, and then small. */
static void run_large(struct batch *batch, comm_t comm, uint64_t seed) {
    for (enum call call = 0; (int)call < CALL_COLLECTIVES; call++) {
        uint64_t draw = random_at(seed * CALL_COLLECTIVES + call + 1);
        comm_type_t type = draw % TYPE_COUNT;
        size_t bytes = large_bytes() + draw % 9999;
        if (call == CALL_ALL_GATHER || call == CALL_REDUCE_SCATTER) bytes /= batch->rank->count;
        comm_op_t op = (draw >> 8) % (COMM_AVG + 1);
        batch_draw(batch, comm, call, type, op, bytes / type_bytes(type), draw);
        batch_draw(batch, comm, call, type, op, draw % 100, draw + 1);
        batch_run(batch);
    }
}

static comm_registration_t register_all(struct batch *batch, comm_t comm) {
    comm_registration_t registration;
    CHECK_OK(comm_register(comm, batch->buffer, BATCH_BYTES, &registration));
    return registration;
}

static void all_some_or_no_ranks_are_registered(struct batch *batch, comm_t comm) {
    comm_registration_t registration = register_all(batch, comm);
    rank_barrier();
    run_large(batch, comm, 1);
    if (batch->rank->index == 1) CHECK_OK(comm_deregister(comm, registration));
    run_large(batch, comm, 2);
    if (batch->rank->index != 1) CHECK_OK(comm_deregister(comm, registration));
    batch_exercise(batch, comm, 1000, 3);
}

static void a_buffer_reaches_past_its_registration(struct batch *batch, comm_t comm) {
    comm_registration_t registration;
    CHECK_OK(comm_register(comm, batch->buffer + 4096, MIB, &registration));
    rank_barrier();
    run_large(batch, comm, 4);
    CHECK_OK(comm_deregister(comm, registration));
}

static void replace_buffer(struct batch *batch) {
    rank_barrier();
    CHECK_OK(comm_mem_free(batch->buffer));
    CHECK_OK(comm_mem_alloc((void **)&batch->buffer, BATCH_BYTES));
    rank_barrier();
}

/* The allocator hands the same address out again, with other pages behind it. The last round frees
 * memory that is still registered. */
static void new_memory_is_not_read_through_an_old_mapping(struct batch *batch, comm_t comm) {
    for (int round = 0; round < 3; round++) {
        comm_registration_t registration = round < 2 ? register_all(batch, comm) : NULL;
        rank_barrier();
        run_large(batch, comm, 5 + round);
        if (round == 0) CHECK_OK(comm_deregister(comm, registration));
        replace_buffer(batch);
    }
}

static void registered_buffers_give_the_same_results(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    batch->delays = true;
    batch->in_rank_order = rank->argument;
    comm_config_t config = {.size = sizeof config, .reproducible = batch->in_rank_order};
    comm_t comm = rank_connect(rank, rank->count, &config);
    /* First on ordinary memory, which cannot always be shared. */
    SCENARIO(all_some_or_no_ranks_are_registered, batch, comm);
    rank_barrier();
    CHECK_OK(comm_mem_alloc((void **)&batch->buffer, BATCH_BYTES));
    SCENARIO(all_some_or_no_ranks_are_registered, batch, comm);
    SCENARIO(a_buffer_reaches_past_its_registration, batch, comm);
    SCENARIO(new_memory_is_not_read_through_an_old_mapping, batch, comm);
    register_all(batch, comm); /* for comm_destroy to end */
    rank_leave(rank, comm);
    CHECK_OK(comm_mem_free(batch->buffer));
    batch_destroy(batch);
}

/* How many slots of the first channel the other rank has taken from this one during an all-reduce.
 */
static uint64_t slots_of_all_reduce(struct batch *batch, comm_t comm) {
    struct fifo_end end;
    comm_t found;
    CHECK_OK(handle_table_find(comm, &found));
    CHECK_OK(links_get(&found->resources.links, 1 - batch->rank->index, 0, true, &end));
    uint64_t before, after;
    device_read(batch->rank, &before, end.credit, sizeof before);
    rank_barrier();
    batch_draw(batch, comm, CALL_ALL_REDUCE, COMM_FLOAT32, COMM_SUM, 2 * (size_t)MIB, 9);
    batch_run(batch);
    rank_barrier();
    device_read(batch->rank, &after, end.credit, sizeof after);
    return after - before;
}

static void registered_buffers_bypass_the_fifos(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, 2, &(comm_config_t){sizeof(comm_config_t), .max_blocks = 1});
    CHECK_OK(comm_mem_alloc((void **)&batch->buffer, BATCH_BYTES));
    CHECK(slots_of_all_reduce(batch, comm) > 2);
    comm_registration_t registration = register_all(batch, comm);
    slots_of_all_reduce(batch, comm); /* settles any credit still owed */
    CHECK(slots_of_all_reduce(batch, comm) == 0);
    if (rank->index == 1) CHECK_OK(comm_deregister(comm, registration));
    CHECK(slots_of_all_reduce(batch, comm) > 2);
    rank_leave(rank, comm);
    CHECK_OK(comm_mem_free(batch->buffer));
    batch_destroy(batch);
}

/* ---- Leaks ---- */

struct usage {
    long descriptors, threads, mapped_shared, heap_bytes, gpu_bytes;
};

static long count_shared_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    long count = 0;
    for (char rights[5]; fscanf(maps, "%*s %4s%*[^\n]", rights) == 1;) count += rights[3] == 's';
    fclose(maps);
    return count;
}

static struct usage measure(void) {
    size_t available = 0, total = 0;
    if (option_on_gpu()) CHECK_CUDA(memory_info, &available, &total);
    struct mallinfo2 heap = mallinfo2();
    struct usage usage = {count_entries("/proc/self/fd"), count_entries("/proc/self/task"),
                          count_shared_mappings(), (long)(heap.uordblks + heap.hblkhd),
                          (long)(total - available)};
    /* The simulator keeps a thread and a megabyte for each block that ever ran beside others. */
    if (device_simulator_function("sim_live_resources")) usage.threads = usage.heap_bytes = 0;
    return usage;
}

/* The allocator's and the driver's caches move by less than the slack. */
static bool exceeds(struct usage now, struct usage limit, long heap_slack) {
    return now.descriptors > limit.descriptors || now.threads > limit.threads ||
           now.mapped_shared > limit.mapped_shared ||
           now.heap_bytes > limit.heap_bytes + heap_slack ||
           now.gpu_bytes > limit.gpu_bytes + 2 * MIB;
}

/* The rendezvous winds up in the background, so this gives it a moment. */
static void check_usage(struct usage limit, long heap_slack) {
    struct usage now = measure();
    for (int i = 0; i < 500 && exceeds(now, limit, heap_slack); i++, now = measure())
        system_sleep_us(10000);
    CHECK_THAT(
        !exceeds(now, limit, heap_slack),
        "%ld descriptors, %ld threads, %ld shared mappings, %ld bytes of heap and %ld of GPU "
        "memory more than before",
        now.descriptors - limit.descriptors, now.threads - limit.threads,
        now.mapped_shared - limit.mapped_shared, now.heap_bytes - limit.heap_bytes,
        now.gpu_bytes - limit.gpu_bytes);
}

static void run_cycle(struct batch *batch, int cycle) {
    static const char *const transports[] = {"COMM_TRANSPORT=", "COMM_TRANSPORT=shm",
                                             "COMM_TRANSPORT=", "COMM_TRANSPORT=tcp"};
    struct rank *rank = batch->rank;
    rank_set_environment(rank, transports[cycle % 4]);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    void *memory;
    comm_registration_t registration;
    CHECK_OK(comm_mem_alloc(&memory, MIB));
    CHECK_OK(comm_register(comm, memory, MIB, &registration));
    rank_barrier();
    batch_draw(batch, comm, CALL_ALL_REDUCE, COMM_INT32, COMM_SUM, 100, cycle);
    batch_draw(batch, comm, CALL_ALL_TO_ALL, COMM_INT32, COMM_SUM, 100, cycle);
    batch_run(batch);
    rank_barrier();
    CHECK_OK(cycle % 5 == 4 ? comm_abort(comm) : comm_destroy(comm));
    CHECK_OK(comm_mem_free(memory));
    rank_barrier();
}

static void two_hundred_cycles_leak_nothing(struct rank *rank) {
    /* The library keeps its latest 32 handles. On a GPU, the slack covers them. */
    int warm_up = option_on_gpu() ? 8 : 40;
    struct batch *batch = batch_create(rank, MIB);
    for (int cycle = 0; cycle < warm_up; cycle++) run_cycle(batch, cycle);
    system_sleep_us(100000);
    struct usage before = measure();
    for (int cycle = 0; (size_t)cycle < option_scaled(200); cycle++) run_cycle(batch, cycle);
    check_usage(before, option_on_gpu() ? MIB : 32 * 1024);
    rank_barrier();
    batch_destroy(batch);
}

static void one_rank_allocates_next_to_nothing(struct rank *rank) {
    struct batch *batch = batch_create(rank, MIB);
    comm_t first = rank_connect(rank, 1, NULL); /* holds the kernels, which all of them share */
    batch_exercise(batch, first, 1000, 2);
    struct usage before = measure();
    comm_t comm = rank_connect(rank, 1, NULL);
    batch_exercise(batch, comm, 1000, 1);
    before.descriptors += 4;
    before.threads += 1;
    before.mapped_shared += 2;
    check_usage(before, MIB / 4);
    rank_leave(rank, comm);
    rank_leave(rank, first);
    batch_destroy(batch);
}

/* ---- /dev/shm ---- */

/* Gives the process a /dev/shm of its own with one page, which is taken. */
static void fill_dev_shm(int rank, const void *argument) {
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=4k") != 0)
        rank_skip("this user cannot make a mount namespace");
    int file = open("/dev/shm/full", O_CREAT | O_WRONLY, 0600);
    CHECK(posix_fallocate(file, 0, 4096) == 0 && close(file) == 0);
}

/* Memory that has no name in any file system goes with the last process that maps it. */
static void check_shared_memory_is_nameless(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        const char *path = strchr(line, '/');
        if (path && strstr(line, " rw-s ") && !strstr(path, "/dev/nvidia"))
            CHECK_THAT(strstr(path, "(deleted)") && !strstr(path, "/SYSV"), "mapped: %s", line);
    }
    fclose(maps);
}

static void exercise_and_kill_one(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    batch_exercise(batch, comm, option_share(100000), 1);
    check_shared_memory_is_nameless();
    rank_barrier();
    if (rank->index == 1) raise(SIGKILL);
    while (rank_state_of(comm) == COMM_SUCCESS) system_sleep_us(1000);
    CHECK(count_entries("/dev/shm") == 1);
    CHECK_OK(comm_abort(comm));
    batch_destroy(batch);
}

static void shm_survives_a_full_dev_shm_and_a_kill(void **state) {
    if (option_on_gpu()) skip_because("the CUDA driver may need /dev/shm itself");
    job_run(&(struct job){.run = exercise_and_kill_one,
                          .nranks = 3,
                          .mode = JOB_PROCESSES,
                          .environment = "COMM_TRANSPORT=shm",
                          .prepare = fill_dev_shm,
                          .doomed = 1 << 1});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        JOB_TEST_AS(registered_buffers_give_the_same_results, "_in_processes", .nranks = 3,
                    .mode = JOB_PROCESSES),
        JOB_TEST_AS(registered_buffers_give_the_same_results, "_in_reproducible_threads",
                    .nranks = 4, .argument = "reproducible"),
        JOB_TEST(registered_buffers_bypass_the_fifos, .nranks = 2, .mode = JOB_PROCESSES),
        JOB_TEST(two_hundred_cycles_leak_nothing, .nranks = 2, .mode = JOB_PROCESSES,
                 .environment = "COMM_DEBUG=none", .limit_s = 200),
        JOB_TEST(one_rank_allocates_next_to_nothing, .nranks = 1),
        cmocka_unit_test(shm_survives_a_full_dev_shm_and_a_kill),
    };
    return RUN_TESTS(tests);
}
