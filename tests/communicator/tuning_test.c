/* How communicators come by their tuning, and what it may change.
 * Runs on both engines. Runs beside other tests. */
#include "base/text.h"
#include "collectives/tuning_file.h"
#include "communicator/handle_table.h"
#include "communicator/tuning_exchange.h"
#include "support/device.h"
#include "support/job.h"
#include "support/norm_trial.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct comm *inside(comm_t handle) {
    comm_t comm;
    CHECK_OK(handle_table_find(handle, &comm));
    return comm;
}

static const char *chosen(const struct choices *choices, uint64_t bytes) {
    return algorithms[choices_variant(choices, KIND_ALL_REDUCE, bytes).algorithm].name;
}

static bool chooses(comm_t comm, const char *algorithm) {
    return strcmp(chosen(&inside(comm)->resources.link_plan->choices, 64), algorithm) == 0;
}

static struct tuning *tuning_for(const struct plan *plan, const char *algorithm) {
    struct tuning *tuning = calloc(1, sizeof *tuning);
    if (!tuning) abort();
    tuning->table_count = tuning->rule_count = 1;
    tuning->tables[0] = tuning_describe(plan);
    tuning->rules[0] = (struct tuning_rule){
        0, UINT64_MAX, 0, KIND_ALL_REDUCE, {tuning_find_row(algorithm, KIND_ALL_REDUCE), false}, 1};
    return tuning;
}

/* Only rank 0 has a file, and it is gone once the communicator is there. */
static comm_t connect_tuned(struct rank *rank, const char *algorithm) {
    char path[] = "/tmp/tuning-XXXXXX", assignment[64] = "";
    comm_t comm = rank_connect(rank, rank->count, NULL);
    if (rank->index == 0) {
        struct tuning *tuning = tuning_for(inside(comm)->resources.plan, algorithm);
        CHECK(close(mkstemp(path)) == 0);
        CHECK_OK(tuning_exchange_name_device(&inside(comm)->gpu, tuning->device));
        CHECK_OK(tuning_file_write(tuning, path));
        free(tuning);
    }
    rank_leave(rank, comm);
    text_append(assignment, sizeof assignment, "COMM_TUNING_FILE=%s", path);
    rank_set_environment(rank, assignment);
    comm = rank_connect(rank, rank->count, NULL);
    if (rank->index == 0) unlink(path);
    rank_barrier();
    return comm;
}

static void all_ranks_and_children_take_rank_0s_copy(struct rank *rank) {
    comm_t comm = connect_tuned(rank, "ring"), reversed, shrunk = NULL;
    CHECK(chooses(comm, "ring"));
    CHECK_OK(comm_split(comm, 0, -rank->index, &reversed, NULL));
    CHECK(chooses(reversed, "ring"));
    if (rank->index > 0) CHECK_OK(comm_shrink(comm, &(int){0}, 1, &shrunk, NULL));
    CHECK(!shrunk || chooses(shrunk, "ring"));
    rank_leave(rank, shrunk);
    rank_leave(rank, reversed);
    rank_leave(rank, comm);
}

static void the_norm_keeps_its_bits(struct rank *rank) {
    comm_t comm = connect_tuned(rank, rank->argument);
    char *memory = device_allocate(MIB);
    struct norm_trial trial = {.tokens = 5, .hidden = 256, .type = COMM_BFLOAT16, .seed = 1};
    norm_trial_load(&trial, rank, memory);
    CHECK(chooses(comm, rank->argument));
    CHECK_OK(norm_trial_call(&trial, 0, trial.tokens, comm));
    norm_trial_check(&trial);
    norm_trial_free(&trial);
    rank_leave(rank, comm);
}

static struct plan *plan_hosts(struct rank_facts *facts, int hosts) {
    struct plan *plan;
    for (int rank = 0; rank < hosts; rank++)
        facts[rank] = (struct rank_facts){.host = rank, .device = COMM_DEVICE_HOST, .cores = 1};
    assert_int_equal(
        plan_create(&plan, facts, hosts, &(struct settings){.transports = TRANSPORT_NETWORK}),
        COMM_SUCCESS);
    return plan;
}

static void a_ring_that_won_on_few_hosts_keeps_only_large_sizes_on_many(void **state) {
    static struct rank_facts few_facts[4], many_facts[64];
    static struct choices choices;
    struct plan *few = plan_hosts(few_facts, 4), *many = plan_hosts(many_facts, 64);
    struct tuning *tuning = tuning_for(few, "ring");
    choices_make(&choices, few, &(struct settings){.tuning = tuning});
    assert_string_equal(chosen(&choices, 64), "ring");
    choices_make(&choices, many, &(struct settings){.tuning = tuning});
    assert_string_not_equal(chosen(&choices, 64), "ring");
    assert_string_equal(chosen(&choices, 1 << 30), "ring");
    free(tuning);
    plan_destroy(few);
    plan_destroy(many);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        JOB_TEST(all_ranks_and_children_take_rank_0s_copy, .nranks = 5, .mode = JOB_PROCESSES),
        JOB_TEST_AS(the_norm_keeps_its_bits, " with a ring", .argument = "ring", .nranks = 4),
        JOB_TEST_AS(the_norm_keeps_its_bits, " with a chain", .argument = "chain", .nranks = 4),
        JOB_TEST_AS(the_norm_keeps_its_bits, " on two hosts", .argument = "one-shot", .nranks = 4,
                    .hosts = 2),
        cmocka_unit_test(a_ring_that_won_on_few_hosts_keeps_only_large_sizes_on_many)};
    return RUN_TESTS(tests);
}
