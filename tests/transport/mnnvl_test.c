/* NVLink between hosts, on simulated racks: what is shared, what happens when that fails, and when
 * a host is lost. Runs on both engines. Runs beside other tests. */
#include "api/for_drop_in.h"
#include "base/system.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "support/fault.h"
#include "support/moe_trial.h"
#include "support/outcome.h"
#include "support/window.h"
#include <signal.h>
#include <stdio.h>
#include <string.h>

enum { BATCH_BYTES = 8 << 20, SMALL = 1000, WINDOW_BYTES = 4096, GRANULE_BYTES = 2 << 20 };
enum { ZERO_COPY_COUNT = 200000 }; /* With over two ranks, this many floats are enough. */

#define RACKS_OF_TWO "SIM_RACK_HOSTS=2"
#define RACKS_OF_FOUR "SIM_RACK_HOSTS=4"

static void *simulator_function(const char *name) {
    void *function = device_simulator_function(name);
    if (!function) rank_skip("it needs the simulated GPUs");
    return function;
}

static long live_resources(void) {
    long (*count)(void) = simulator_function("sim_live_resources");
    return count();
}

static const struct resources *resources_of(comm_t comm) {
    CHECK_OK(handle_table_find(comm, &comm));
    return &comm->resources;
}

/* One domain has no network, so nothing can have gone by it. */
static void check_domains(comm_t comm, int domains) {
    const struct resources *resources = resources_of(comm);
    CHECK_THAT(resources->plan->domains.count == domains, "%d domains, not %d",
               resources->plan->domains.count, domains);
    CHECK((resources->links.network != NULL) == (domains > 1));
}

static void run_quietly(struct job job) {
    job_test_on_gpu(&(void *){&job});
    for (int rank = 0; rank < job.nranks; rank++) assert_string_equal(job_stderr(rank), "");
}

/* ---- What works ---- */

static void use_a_window(struct rank *rank, comm_t comm, int mapped_ranks) {
    struct test_window window = {0};
    CHECK_OK(comm_mem_alloc((void **)&window.source, WINDOW_BYTES));
    CHECK_OK(test_window_add(&window, rank, comm, WINDOW_BYTES));
    int count;
    CHECK_OK(comm_mapped_count(comm, &count));
    CHECK(count == mapped_ranks);
    for (int peer = 0; peer < rank->count; peer++) {
        void *pointer;
        CHECK_OK(comm_window_peer_pointer(comm, window.window, peer, 0, &pointer));
        CHECK((pointer != NULL) == (peer / count == rank->index / count));
    }
    for (uint64_t seed = 1; seed <= 2; seed++)
        CHECK_OK(test_window_rotate(&window, seed, seed % 2));
    CHECK_OK(comm_mem_free(window.source));
}

/* The argument is the number of domains, which are of one size. */
static void everything_works(struct rank *rank) {
    int domains = *(const int *)rank->argument;
    rank_barrier(); /* The other threads of the process have their streams. */
    long before = live_resources();
    rank_barrier();
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL), child;
    check_domains(comm, domains);
    batch_exercise(batch, comm, SMALL, 1);
    use_a_window(rank, comm, rank->count / domains);
    CHECK_OK(comm_suspend(comm));
    CHECK_OK(comm_resume(comm));
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, SMALL, 0));
    CHECK_OK(comm_split(comm, rank->index % 2, 0, &child, NULL));
    check_domains(child, domains);
    rank_leave(rank, comm);
    CHECK_OK(outcome_of(batch, child, CALL_ALL_GATHER, SMALL, 0));
    rank_leave(rank, child);
    CHECK_CUDA(free, batch->buffer);
    batch_destroy(batch);
    rank_barrier();
    CHECK_THAT(live_resources() == before, "%ld resources are left", live_resources() - before);
}

static void a_rack_needs_no_network(void **state) {
    run_quietly(
        (struct job){everything_works, &(int){1}, 4, JOB_THREADS, 2, .environment = RACKS_OF_TWO});
}

static void two_racks_have_stages_between_them(void **state) {
    run_quietly((struct job){everything_works, &(int){2}, 4, JOB_PROCESSES, 4,
                             .environment = RACKS_OF_TWO " COMM_ALGO=hierarchical"});
}

static void use_large_domains(struct rank *rank) {
    int domains = *(const int *)rank->argument;
    live_resources();
    struct batch *batch = batch_create(rank, BATCH_BYTES / 2);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    check_domains(comm, domains);
    CHECK(resources_of(comm)->plan->nodes.count > domains);
    batch_exercise(batch, comm, SMALL / 10, 1);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, ZERO_COPY_COUNT, 0));
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, SMALL / 10, 0));
    use_a_window(rank, comm, rank->count / domains);
    struct moe_trial trial = moe_trial_open(rank, comm,
                                            (comm_moe_config_t){.experts = 2 * rank->count,
                                                                .top_k = 4,
                                                                .hidden = 128,
                                                                .max_tokens = 3,
                                                                .type = COMM_BFLOAT16,
                                                                .layout = COMM_MOE_BY_EXPERT});
    moe_trial_exercise(&trial, 1);
    moe_trial_close(&trial);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void large_domains_are_divided_into_nodes(void **state) {
    if (option_number("TEST_EFFORT", 0) < 100)
        skip_because("it takes minutes and 8 GiB, so it needs TEST_EFFORT=100");
    run_quietly((struct job){use_large_domains, &(int){2}, 40, JOB_THREADS, 10,
                             "SIM_RACK_HOSTS=5 SIM_MULTIPROCESSORS=1 COMM_STALL_WARNING=off",
                             .limit_s = 1800});
    run_quietly((struct job){use_large_domains, &(int){1}, 72, JOB_THREADS, 18,
                             "SIM_RACK_HOSTS=18 SIM_MULTIPROCESSORS=1 COMM_STALL_WARNING=off",
                             .limit_s = 1800});
}

static uint64_t count_mapped_buffers(const struct rank *rank, comm_t comm) {
    const struct mapped_buffer *table = buffer_mappings_table(resources_of(comm)->mappings);
    struct mapped_buffer entries[4 * MAX_MAPPED_BUFFERS] = {0};
    if (table) device_read(rank, entries, table, rank->count * sizeof entries / 4);
    uint64_t count = 0;
    for (int i = 0; i < COUNT_OF(entries); i++) count += entries[i].id != 0;
    return count;
}

/* The last rank registers only after the others have asked for its buffer in vain. */
static void registered_buffers_are_mapped_and_let_go(struct rank *rank) {
    live_resources();
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    CHECK_OK(comm_mem_alloc((void **)&batch->buffer, BATCH_BYTES));
    comm_t comm = rank_connect(rank, rank->count, NULL);
    check_domains(comm, 1);
    comm_registration_t registration = NULL;
    for (int is_late = 0; is_late < 2; is_late++) {
        if ((rank->index == rank->count - 1) == is_late)
            CHECK_OK(comm_register(comm, batch->buffer, BATCH_BYTES, &registration));
        rank_barrier();
        CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, ZERO_COPY_COUNT, 0));
    }
    CHECK(count_mapped_buffers(rank, comm) == (uint64_t)rank->count - 1);
    long with_mappings = live_resources();
    CHECK_OK(comm_deregister(comm, registration));
    CHECK(live_resources() < with_mappings);
    rank_leave(rank, comm);
    CHECK_OK(comm_mem_free(batch->buffer));
    batch_destroy(batch);
}

static void *allocate_with(const struct rank *rank, int handle_types) {
    struct cuda_allocation_properties properties = {CUDA_ALLOCATION_PINNED, handle_types,
                                                    CUDA_LOCATION_DEVICE, .device = rank->device};
    struct cuda_access access = {CUDA_LOCATION_DEVICE, rank->device, CUDA_ACCESS_READ_WRITE};
    cuda_allocation_t allocation;
    void *memory;
    CHECK_CUDA(create, &allocation, GRANULE_BYTES, &properties, 0);
    CHECK_CUDA(reserve, &memory, GRANULE_BYTES, 0, NULL, 0);
    CHECK_CUDA(map, memory, GRANULE_BYTES, 0, allocation, 0);
    CHECK_CUDA(set_access, memory, GRANULE_BYTES, &access, 1);
    return memory;
}

static void a_window_in_the_programs_memory_needs_a_fabric_handle(struct rank *rank) {
    live_resources();
    comm_t comm = rank_connect(rank, 2, NULL);
    char *own = allocate_with(rank, CUDA_HANDLE_FABRIC);
    comm_window_t window;
    CHECK_RESULT(comm_window_create(comm,
                                    rank->index ? allocate_with(rank, CUDA_HANDLE_DESCRIPTOR) : own,
                                    WINDOW_BYTES, &window),
                 COMM_ERROR_ARGUMENT, "CU_MEM_HANDLE_TYPE_FABRIC");
    CHECK_OK(comm_window_create(comm, own, WINDOW_BYTES, &window));
    void *other;
    CHECK_OK(comm_window_peer_pointer(comm, window, 1 - rank->index, 0, &other));
    pattern_write(rank, other, WINDOW_BYTES, 1 + rank->index);
    rank_barrier();
    pattern_check(rank, own, WINDOW_BYTES, 2 - rank->index);
    rank_leave(rank, comm);
}

/* ---- Falling back ---- */

struct setup {
    const char *name, *value; /* This variable is set on the last host. */
    const char *warning;      /* or NULL */
    int domains;
};

enum { SETUP_RANKS = 3 };

static void set_up_last_host(int rank, const void *argument) {
    const struct setup *setup = argument;
    if (rank == SETUP_RANKS - 1) setenv(setup->name, setup->value, 1);
}

static void connect_twice(struct rank *rank) {
    long before = live_resources();
    struct batch *batch = batch_create(rank, BATCH_BYTES / 8);
    for (int i = 0; i < 2; i++) {
        comm_t comm = rank_connect(rank, rank->count, NULL);
        check_domains(comm, ((const struct setup *)rank->argument)->domains);
        if (i == 0) CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
        rank_leave(rank, comm);
    }
    CHECK_CUDA(free, batch->buffer);
    batch_destroy(batch);
    CHECK_THAT(live_resources() == before, "%ld resources are left", live_resources() - before);
}

static void run_setups(const struct setup *setups, int count, const char *environment) {
    for (const struct setup *setup = setups; setup < setups + count; setup++) {
        job_test_on_gpu(
            &(void *){&(struct job){connect_twice, setup, SETUP_RANKS, JOB_PROCESSES, SETUP_RANKS,
                                    environment, .prepare = set_up_last_host}});
        char log[4096];
        snprintf(log, sizeof log, "%s%s%s", job_stderr(0), job_stderr(1), job_stderr(2));
        if (count_occurrences(log, "\n") != (setup->warning != NULL) ||
            (setup->warning && !strstr(log, setup->warning)))
            fail_msg("with %s=%s, the log is: %s", setup->name, setup->value, log);
    }
}

static void one_warning_says_what_is_missing_and_all_use_the_network(void **state) {
    static const struct setup setups[] = {
        {"SIM_FABRIC_FAULTS", "no-channel", "/dev/nvidia-caps-imex-channels", 3},
        {"SIM_FABRIC_FAULTS", "no-daemon", "the IMEX daemon", 3},
        {"SIM_IMEX_CHANNEL", "1", "the same IMEX channel", 3},
        {"SIM_FABRIC_FAULTS", "no-attribute", "Update its driver", 3},
        {"SIM_FABRIC_FAULTS", "pending", "has not joined the fabric", 3},
        {"SIM_FABRIC_FAULTS", "broken", "from the GPU of rank 2 did not arrive", 3},
    };
    run_setups(setups, COUNT_OF(setups), RACKS_OF_FOUR);
}

static void a_host_that_is_left_out_costs_the_others_nothing(void **state) {
    static const struct setup setups[] = {
        {"SIM_CLIQUE", "1", NULL, 2},
        {"NCCL_P2P_DISABLE", "1", NULL, 2},
        {"NCCL_MNNVL_ENABLE", "0", NULL, 2},
        {"NCCL_MNNVL_ENABLE", "1", NULL, 1},
    };
    run_setups(setups, COUNT_OF(setups), RACKS_OF_FOUR " COMM_LIKE_NCCL=1");
}

static void init_fails(struct rank *rank) {
    live_resources();
    comm_t comm;
    CHECK(comm_init_rank(&comm, rank->count, rank_share_id(rank), rank->index) != COMM_SUCCESS);
    CHECK(strstr(comm_get_last_error(NULL), "IMEX channel"));
    rank_barrier();
}

static void one_rank_that_demands_it_makes_init_fail_on_all(void **state) {
    job_test_on_gpu(&(void *){&(struct job){
        init_fails, &(struct setup){"NCCL_MNNVL_ENABLE", .value = "1"}, SETUP_RANKS, JOB_PROCESSES,
        SETUP_RANKS, RACKS_OF_FOUR " COMM_LIKE_NCCL=1 SIM_FABRIC_FAULTS=no-channel",
        .prepare = set_up_last_host}});
}

/* This is the one test that a real GPU can run. */
static void pose_as_hosts(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    CHECK_OK(comm_mem_alloc((void **)&batch->buffer, BATCH_BYTES));
    struct region *region = region_find(batch->buffer, 1);
    if (region_export_to_fabric(region, &(struct cuda_fabric_handle){0}) == COMM_SUCCESS)
        rank_skip("this machine has fabric handles");
    CHECK(!device_simulator_function("sim_live_resources") ||
          strstr(error_message(), "CUDA error 800"));
    region_release(region);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    check_domains(comm, rank->count);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0));
    use_a_window(rank, comm, 1);
    rank_leave(rank, comm);
    CHECK_OK(comm_mem_free(batch->buffer));
    batch_destroy(batch);
}

static void an_ordinary_server_falls_back_quietly(void **state) {
    run_quietly(
        (struct job){pose_as_hosts, NULL, 2, JOB_PROCESSES, 2, .environment = "COMM_MNNVL=1"});
}

/* ---- Losing a host ---- */

/* The last rank is the spare. */
static void survivors_shrink_and_grow_within_the_domain(struct rank *rank) {
    live_resources();
    int last = rank->count - 1;
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    struct {
        comm_unique_id_t id;
        atomic_bool has_id;
    } *board = rank->shared;
    comm_t comm = rank_connect(rank, last, NULL), shrunk, grown;
    comm_window_t window;
    if (comm) CHECK_OK(comm_window_create(comm, NULL, WINDOW_BYTES, &window));
    rank_barrier();
    if (rank->index == 1) raise(SIGKILL);
    if (comm) {
        CHECK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0) == COMM_ERROR_REMOTE);
        CHECK_OK(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &shrunk, NULL));
        CHECK_OK(comm_abort(comm));
        check_domains(shrunk, 1);
        if (rank->index == 0) {
            CHECK_OK(comm_get_grow_id(shrunk, &board->id));
            board->has_id = true;
        }
        CHECK_OK(comm_grow(shrunk, last, NULL, &grown, NULL));
        CHECK_OK(comm_destroy(shrunk));
    } else {
        while (!board->has_id) system_sleep_us(1000);
        CHECK_OK(comm_init_rank(&grown, last, board->id, last - 1));
    }
    check_domains(grown, 1);
    CHECK_OK(outcome_of(batch, grown, CALL_ALL_GATHER, SMALL, 0));
    CHECK_OK(comm_destroy(grown));
    batch_destroy(batch);
}

/* The hosts still hear each other over the network, so only the timeout tells. */
static void cut_nvlinks_fail_an_operation_and_then_the_network_takes_over(struct rank *rank) {
    void (*cut)(void) = simulator_function("sim_cut_nvlinks_to_other_hosts");
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL), child;
    cut();
    rank_barrier();
    CHECK(outcome_of(batch, comm, CALL_ALL_REDUCE, SMALL, 0) != COMM_SUCCESS);
    rank_set_environment(rank, "COMM_TIMEOUT=");
    child = rank_connect(rank, rank->count, NULL);
    CHECK_OK(comm_abort(comm));
    check_domains(child, rank->count);
    CHECK_OK(outcome_of(batch, child, CALL_ALL_REDUCE, SMALL, 0));
    rank_leave(rank, child);
    batch_destroy(batch);
}

/* ---- The simulator itself ---- */

enum { INVALID_VALUE = 1, NOT_SUPPORTED = 801 };

static void a_handle_serves_its_own_rack_while_its_memory_lives(struct rank *rank) {
    live_resources();
    struct cuda_fabric_handle *handle = rank->shared;
    struct region *region = NULL;
    cuda_allocation_t allocation;
    if (rank->index == 0) {
        CHECK_OK(region_create_for_fabric(&region, 1, rank->device));
        CHECK_OK(region_export_to_fabric(region, handle));
    }
    rank_barrier();
    int status = cuda.import_handle(&allocation, handle, CUDA_HANDLE_FABRIC);
    CHECK(status == (rank->index < 2 ? CUDA_OK : NOT_SUPPORTED));
    if (status == CUDA_OK) CHECK_CUDA(release, allocation);
    rank_barrier();
    region_release(region);
    rank_barrier();
    CHECK(rank->index == 2 ||
          cuda.import_handle(&allocation, handle, CUDA_HANDLE_FABRIC) == INVALID_VALUE);
    rank_barrier();
}

#define ON_HOSTS(function, count, ...)                                                             \
    GPU_JOB_TEST(function, .nranks = (count), .mode = JOB_PROCESSES, .hosts = (count), __VA_ARGS__)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rack_needs_no_network),
        cmocka_unit_test(two_racks_have_stages_between_them),
        cmocka_unit_test(large_domains_are_divided_into_nodes),
        ON_HOSTS(registered_buffers_are_mapped_and_let_go, 3,
                 .environment = RACKS_OF_FOUR " COMM_ALGO=direct"),
        ON_HOSTS(a_window_in_the_programs_memory_needs_a_fabric_handle, 2,
                 .environment = RACKS_OF_TWO),
        cmocka_unit_test(one_warning_says_what_is_missing_and_all_use_the_network),
        cmocka_unit_test(a_host_that_is_left_out_costs_the_others_nothing),
        cmocka_unit_test(one_rank_that_demands_it_makes_init_fail_on_all),
        cmocka_unit_test(an_ordinary_server_falls_back_quietly),
        ON_HOSTS(survivors_shrink_and_grow_within_the_domain, 4, .environment = RACKS_OF_FOUR,
                 .doomed = 1 << 1),
        ON_HOSTS(cut_nvlinks_fail_an_operation_and_then_the_network_takes_over, 2,
                 .environment = RACKS_OF_TWO " COMM_TIMEOUT=3s"),
        ON_HOSTS(a_handle_serves_its_own_rack_while_its_memory_lives, 3,
                 .environment = RACKS_OF_TWO),
    };
    return RUN_TESTS(tests);
}
