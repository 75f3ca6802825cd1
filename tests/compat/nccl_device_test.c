/* The drop-in's device communicators, used as NCCL's inlined code uses them. The kernel that does
 * so runs on simulated GPUs; nccl_kernels_test.sh has the real code for a real one. Runs on both
 * engines. Runs beside other tests. */
#include "base/system.h"
#include "drop_in.h"
#include "sim/nccl_inlined.h"
#include "support/fault.h"
#include "support/outcome.h"
#include "support/window.h"
#include <signal.h>

enum { BLOCKS = 2, BYTES = 4096, UNVERSIONED = 0 };

struct user {
    struct rank *rank;
    comm_t comm;
    char *memory;
    cuda_function_t kernel;
    struct inlined_arguments arguments;
};

static comm_result_t create(comm_t comm, unsigned version, struct compat_requirements asked,
                            void *device_comm) {
    asked.header = (struct compat_header){sizeof asked, COMPAT_MAGIC, version};
    return ncclDevCommCreate(comm, version ? (void *)&asked : &asked.resources, device_comm);
}

static struct user prepare(struct rank *rank) {
    struct user user = {.rank = rank};
    user.arguments.results = device_allocate(BLOCKS * sizeof *user.arguments.results);
    cuda_module_t module;
    CHECK_CUDA(module_load, &module, "simulated");
    CHECK_CUDA(module_function, &user.kernel, module, "nccl_inlined_sum");
    OK(ncclMemAlloc((void **)&user.memory, BYTES));
    pattern_write(rank, user.memory, BYTES, 0);
    user.arguments.words = (uint32_t *)(user.memory + BYTES) - BLOCKS;
    user.arguments.rounds = 1;
    return user;
}

static void create_for(struct user *user, unsigned version, struct compat_requirements asked) {
    struct inlined_arguments *arguments = &user->arguments;
    arguments->layout = *compat_layout_of(version ? version : 22809);
    memset(arguments->device_comm, 0x55, sizeof arguments->device_comm);
    OK(create(user->comm, version, asked, arguments->device_comm));
    CHECK(((char *)arguments->device_comm)[arguments->layout.bytes] == 0x55);
}

static void join_with_barriers(struct user *user) {
    user->comm = join(user->rank);
    register_window(user->comm, user->memory, BYTES);
    create_for(user, COMPAT_VERSION, (struct compat_requirements){.lsa_barriers = BLOCKS});
}

static void launch(struct user *user) {
    CHECK_CUDA(launch, user->kernel, BLOCKS, 1, 1, 32, 1, 1, 0, user->rank->stream,
               (void *[]){&user->arguments}, NULL);
}

static struct inlined_result result_of(const struct user *user) {
    struct inlined_result results[BLOCKS];
    device_read(user->rank, results, user->arguments.results, sizeof results);
    CHECK(results[0].sum == results[1].sum && results[0].aborted_waits == results[1].aborted_waits);
    return results[0];
}

static void check_sum(const struct user *user, int lsa_size) {
    int first = user->rank->index - user->rank->index % lsa_size, rounds = user->arguments.rounds;
    uint32_t sum = rounds * (rounds + 1) / 2 * (lsa_size * (2 * first + lsa_size + 1) / 2);
    struct inlined_result result = result_of(user);
    CHECK_THAT(result.sum == sum && !result.aborted_waits, "the sum is %u, not %u; %u waits ended",
               result.sum, sum, result.aborted_waits);
}

/* The entry that a device communicator's own window takes in the next test. */
static struct compat_window *first_of_second_table(const struct user *user) {
    struct compat_device_comm common;
    struct compat_table table;
    memcpy(&common, (const char *)user->arguments.device_comm + user->arguments.layout.common,
           sizeof common);
    device_read(user->rank, &table, common.table, sizeof table);
    device_read(user->rank, &table, table.next, sizeof table);
    return table.entries[0].window;
}

/* The window that the kernel looks for is in the second table, and others were at its address. */
static void kernels_of_every_release_meet_and_read_their_peers(struct rank *rank) {
    struct user user = prepare(rank);
    user.comm = join(rank);
    struct compat_team lsa = ncclTeamLsa(user.comm);
    CHECK(lsa.nranks == 2);
    for (int i = 0; i < COMPAT_TABLE_ENTRIES; i++) register_window(user.comm, user.memory + i, 1);
    struct compat_window *stale = register_window(user.comm, user.memory, BYTES);
    register_window(user.comm, user.memory + BYTES / 2, BYTES / 2);
    OK(ncclCommWindowDeregister(user.comm, stale));
    user.arguments.rounds = 3;
    const unsigned versions[] = {UNVERSIONED, 22902, 22907, 23007, 23203};
    for (int i = 0; i < COUNT_OF(versions); i++) {
        rank_note("version %u", versions[i]);
        struct compat_resource_handle barrier;
        uint32_t scratch_handle;
        struct compat_resource own, scratch = {&own, 100, 1024, .handle = &scratch_handle};
        OK(ncclLsaBarrierCreateRequirement(lsa, BLOCKS, &barrier, &own));
        /* PyTorch 2.11 asks for barriers along the rail, also on one host. */
        int rail_barriers = versions[i] == UNVERSIONED && rank->count == 2 ? 32 : 0;
        create_for(&user, versions[i],
                   (struct compat_requirements){
                       .resources = &scratch, .lsa_barriers = 5, .rail_barriers = rail_barriers});
        CHECK(scratch_handle > 0 && scratch_handle % 8 == 0 && barrier.resource > scratch_handle);
        for (int is_own = 0; is_own < 2; is_own++) {
            user.arguments.barrier = is_own ? barrier : (struct compat_resource_handle){0};
            launch(&user);
            check_sum(&user, lsa.nranks);
        }
        rank_barrier();
        CHECK(first_of_second_table(&user));
        OK(ncclDevCommDestroy(user.comm, user.arguments.device_comm));
        CHECK(!first_of_second_table(&user));
        EXPECT(ncclDevCommDestroy(user.comm, user.arguments.device_comm), COMM_ERROR_ARGUMENT,
               "destroyed already");
    }
    leave(user.comm);
    OK(ncclDevCommDestroy(user.comm, user.arguments.device_comm));
}

/* NCCL EP asks for 17 barriers and uses one for each of its blocks, of which there may be more. */
static void the_memory_after_the_last_resource_is_zero_as_in_nccl(struct rank *rank) {
    struct user user = prepare(rank);
    join_with_barriers(&user);
    static char page[2 << 20], zeros[sizeof page];
    char *resources;
    memcpy(&resources, (char *)user.arguments.device_comm + user.arguments.layout.resource_base,
           sizeof resources);
    device_read(rank, page, resources, sizeof page);
    CHECK(memcmp(page, zeros, sizeof page) == 0);
    leave(user.comm);
}

static void a_destroy_waits_for_the_programs_kernels(struct rank *rank) {
    struct user user = prepare(rank);
    join_with_barriers(&user);
    if (rank->index == 1) {
        rank_barrier();
        system_sleep_us(100000); /* in which a destroy that did not wait would end */
    }
    launch(&user);
    if (rank->index == 0) rank_barrier();
    OK(ncclCommDestroy(user.comm));
    check_sum(&user, 2);
}

static long count_resources(void) {
    return ((long (*)(void))device_simulator_function("sim_live_resources"))();
}

/* The last kernels start only after the abort has returned. Nothing is deregistered. */
static void an_abort_ends_the_wait_for_a_dead_peer_and_then_frees_all(struct rank *rank) {
    struct user user = prepare(rank);
    uint32_t *gate;
    CHECK_CUDA(host_allocate, (void **)&gate, sizeof *gate, CUDA_HOST_ALLOCATE_MAPPED);
    *gate = 0;
    long before = count_resources();
    join_with_barriers(&user);
    long (*running_blocks)(void) = device_simulator_function("sim_running_blocks");
    if (rank->index == 0) launch(&user);
    while (rank->index == 0 && running_blocks() < BLOCKS) system_sleep_us(1000);
    rank_barrier();
    if (rank->index == 1) raise(SIGKILL);
    CHECK_CUDA(stream_wait_value, rank->stream, gate, 1, CUDA_WAIT_AT_LEAST);
    launch(&user);
    comm_result_t state = COMM_SUCCESS;
    for (; state == COMM_SUCCESS; system_sleep_us(1000))
        OK(ncclCommGetAsyncError(user.comm, &state));
    CHECK(state == COMM_ERROR_REMOTE);
    CHECK(running_blocks() > 0);
    OK(ncclCommAbort(user.comm));
    __atomic_store_n(gate, 1, __ATOMIC_RELEASE);
    CHECK(result_of(&user).aborted_waits == 2);
    rank_note("waiting until all is freed");
    while (count_resources() > before) system_sleep_us(1000);
    OK(ncclDevCommDestroy(user.comm, user.arguments.device_comm));
}

static void unknown_releases_and_absent_features_are_refused_by_name(struct rank *rank) {
    comm_t comm = join(rank);
    char out[256] = {0};
    typedef struct compat_requirements asked;
    EXPECT(create(comm, 23301, (asked){0}, out), COMM_ERROR_USAGE, "built with NCCL 2.33.1");
    EXPECT(ncclDevCommCreate(comm, &(asked){.header.size = 96}, out), COMM_ERROR_ARGUMENT,
           "not initialised");
    const struct {
        unsigned version;
        asked asked;
        const char *text;
    } cases[] = {
        {UNVERSIONED, {.rail_barriers = 1}, "need GIN"},
        {UNVERSIONED, {.forces_gin = true}, "need GIN"},
        {23007, {.gin_connection = 2}, "need GIN"},
        {23007, {.barriers = 1}, "need GIN"},
        {23007, {.resources = &(struct compat_resource){.gin_signals = 1}}, "need GIN"},
        {23007, {.multimem = true}, "need multimem"},
        {23007, {.teams = &(struct compat_team_requirement){.multimem = true}}, "need multimem"},
        {23203, {.cft_barriers = 1}, "need CFT"},
        {23007, {.lsa_barriers = -1}, "negative"},
        {23007, {.resources = &(struct compat_resource){.bytes = SIZE_MAX}}, "cannot have"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        EXPECT(create(comm, cases[i].version, cases[i].asked, out), COMM_ERROR_ARGUMENT,
               cases[i].text);
    CHECK(memcmp(out, (char[sizeof out]){0}, sizeof out) == 0);
    OK(ncclGroupStart());
    OK(create(comm, 23203, (asked){0}, out));
    OK(ncclGroupEnd());
    EQUAL(out, (int)COMPAT_MAGIC, 23203, rank->index, 2, INT_MIN, 0, 1, 0);
    leave(comm);
}

static void the_properties_follow_the_callers_release(struct rank *rank) {
    comm_t comm = join(rank);
    struct compat_properties has = {.header = {sizeof has, COMPAT_MAGIC, 23203}};
    OK(ncclCommQueryProperties(comm, &has));
    CHECK(has.has_device_api && has.device_comm_bytes == 248);
    has.header.version = 23301;
    OK(ncclCommQueryProperties(comm, &has));
    CHECK(!has.has_device_api && has.has_one_sided && has.nranks == 1);
    has = (struct compat_properties){.header = {40, COMPAT_MAGIC, 22902}, .lsa_teams = -1};
    OK(ncclCommQueryProperties(comm, &has));
    CHECK(has.has_device_api && has.lsa_teams == -1);
    leave(comm);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SIM_JOB_TEST(kernels_of_every_release_meet_and_read_their_peers, .nranks = 2,
                     .mode = JOB_PROCESSES),
        SIM_JOB_TEST_AS(kernels_of_every_release_meet_and_read_their_peers, " on two hosts",
                        .nranks = 4, .hosts = 2),
        SIM_JOB_TEST(the_memory_after_the_last_resource_is_zero_as_in_nccl, .nranks = 1,
                     .environment = "SIM_STRESS=poison"),
        SIM_JOB_TEST(a_destroy_waits_for_the_programs_kernels, .nranks = 2, .mode = JOB_PROCESSES),
        SIM_JOB_TEST(an_abort_ends_the_wait_for_a_dead_peer_and_then_frees_all, .nranks = 2,
                     .mode = JOB_PROCESSES, .doomed = 2),
        JOB_TEST(unknown_releases_and_absent_features_are_refused_by_name, .nranks = 2, .hosts = 2),
        JOB_TEST(the_properties_follow_the_callers_release, .nranks = 1),
    };
    return RUN_TESTS(tests);
}
