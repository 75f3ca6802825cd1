/* A communicator's config names its network and its traffic class. Each is obeyed, or reported. */
#include "net/fabric.h"
#include "net/strict_plugin.h"
#include "net/wire.h"
#include "support/batch.h"
#include "support/fault.h"
#include <dlfcn.h>
#include <string.h>

enum { MOST_COMMUNICATORS = 4, EXAMPLE_PLUGIN = -1 };

/* Two ranks on two hosts make the communicators, which all live at once. */
struct scenario {
    const char *environment;
    int plugin; /* the strict plug-in's interface version, EXAMPLE_PLUGIN, or zero for none */
    int count;
    struct {
        const char *network;
        int traffic_class;
    } configs[MOST_COMMUNICATORS];
    bool only_rank_1;    /* Rank 0 keeps the default config. */
    bool checks_classes; /* The strict plug-in must have been given each traffic class. */
    const char *error;   /* Init fails with these words. */
};

static void prepare(int rank, const void *argument) {
    const struct scenario *scenario = argument;
    fabric_enter(rank);
    if (scenario->plugin == EXAMPLE_PLUGIN)
        setenv("COMM_TRANSPORT_PLUGIN", rig_built_file("examples/checksum_transport.so"), 1);
    if (scenario->plugin > 0) wire_use_strict(scenario->plugin);
}

static comm_result_t init(comm_t *comm, struct rank *rank, int index) {
    const struct scenario *scenario = rank->argument;
    comm_config_t config = COMM_CONFIG_INIT;
    config.memory = COMM_MEMORY_HOST;
    if (rank->index == 1 || !scenario->only_rank_1) {
        config.network = scenario->configs[index].network;
        config.traffic_class = scenario->configs[index].traffic_class;
    }
    comm_unique_id_t *id = (comm_unique_id_t *)rank->shared + index;
    if (rank->index == 0) RIG_OK(comm_get_unique_id(id));
    rank_barrier();
    return comm_init_rank_config(comm, 2, *id, rank->index, &config);
}

static const struct strict_counters *find_counters(void) {
    return dlsym(dlopen(getenv("NCCL_NET_PLUGIN"), RTLD_NOW), "strict_counters");
}

static void check_classes(const struct scenario *scenario, int index) {
    int asked = scenario->configs[index].traffic_class, expected = asked ? asked : -1;
    CHECK(find_counters()->connect_class == expected);
    CHECK(find_counters()->listen_class == (scenario->plugin > 10 ? expected : -1));
}

static void make_communicators(struct rank *rank) {
    const struct scenario *scenario = rank->argument;
    comm_t comms[MOST_COMMUNICATORS] = {0};
    if (scenario->error) {
        comm_result_t result = init(comms, rank, 0);
        RIG_CHECK(result, result == COMM_ERROR_REMOTE ? result : COMM_ERROR_SYSTEM,
                  scenario->error);
        return;
    }
    for (int i = 0; i < scenario->count; i++) {
        RIG_OK(init(&comms[i], rank, i));
        if (scenario->checks_classes) check_classes(scenario, i);
    }
    struct batch *batch = batch_create(rank, 4 * MIB);
    for (int i = 0; i < scenario->count; i++) batch_exercise(batch, comms[i], 2000, 1);
    for (int i = 0; i < scenario->count; i++) rank_leave(rank, comms[i]);
    batch_destroy(batch);
}

static void run(struct scenario scenario) {
    if (!scenario.count) scenario.count = 1;
    fabric_forget();
    job_run(&(struct job){make_communicators, &scenario, 2, JOB_PROCESSES, 2, scenario.environment,
                          .prepare = prepare});
}

static void expect_silence(void) {
    for (int rank = 0; rank < 2; rank++) assert_string_equal(job_stderr(rank), "");
}

static void expect_one_warning(int rank, const char *words) {
    assert_string_equal(job_stderr(!rank), "");
    if (count_occurrences(job_stderr(rank), "\n") != 1 || !strstr(job_stderr(rank), words))
        fail_msg("expected one line with \"%s\", got:\n%s", words, job_stderr(rank));
}

static void expect_all_queue_pairs(const char *pattern) {
    assert_int_not_equal(fabric_count("* connect *"), 0);
    assert_int_equal(fabric_count(pattern), fabric_count("* connect *"));
}

static void add_device(bool is_roce) {
    fabric_add((struct fabric_device){0, 400, .is_roce = is_roce});
}

/* ---- The network's name ---- */

static void each_communicator_takes_the_network_that_its_config_names(void **state) {
    wire_skip_unless_allowed();
    add_device(false);
    run((struct scenario){"COMM_DEBUG=info", 12, 4,
                          .configs = {{"socket", 0}, {"IB", 0}, {"strict", 0}, {NULL, 0}}});
    static const char *const expected[] = {"tcp\n", "verbs\n", "Strict\n", "Strict\n"};
    const char *log = job_stderr(0), *lead = "between hosts: ";
    for (int i = 0; i < COUNT_OF(expected); i++) {
        assert_non_null(log = strstr(log, lead));
        log += strlen(lead);
        assert_memory_equal(log, expected[i], strlen(expected[i]));
    }
}

static void nccl_net_wins_over_the_config(void **state) {
    add_device(false);
    run((struct scenario){"NCCL_NET=Socket", .configs = {{"IB", 0}}});
    assert_int_equal(fabric_count("* connect *"), 0);
    expect_silence();
}

static void a_missing_network_is_an_error_that_says_who_named_it(void **state) {
    run((struct scenario){
        .configs = {{"IB", 0}},
        .error = "the communicator's config allows no other network, and the verbs transport"});
    run((struct scenario){.configs = {{"other", 0}},
                          .only_rank_1 = true,
                          .error = "the communicator's config allows no other network"});
    run((struct scenario){"NCCL_NET=IB", .configs = {{"Socket", 0}},
                          .error = "NCCL_NET allows no other network"});
}

static void a_name_that_libcomms_settings_overrule_gets_one_warning(void **state) {
    run((struct scenario){"COMM_TRANSPORT=tcp", .count = 2, .configs = {{"IB", 0}, {"IB", 0}}});
    expect_one_warning(0, "the communicator's config names the network IB, but COMM_TRANSPORT "
                          "rules it out, so tcp is used");
    run((struct scenario){"NCCL_NET=Socket", .plugin = EXAMPLE_PLUGIN});
    expect_one_warning(0, "NCCL_NET names the network Socket, but COMM_TRANSPORT_PLUGIN is set, so "
                          "checksum is used");
}

/* ---- The traffic class ---- */

static void on_infiniband_the_class_is_the_service_level(void **state) {
    add_device(false);
    run((struct scenario){.configs = {{NULL, 15}}});
    expect_all_queue_pairs("* class=0 level=15 *");
    expect_silence();
    run((struct scenario){"COMM_IB_TRAFFIC_CLASS=41", .configs = {{NULL, 3}}});
    expect_all_queue_pairs("* class=41 level=3 *");
    run((struct scenario){"COMM_IB_SERVICE_LEVEL=0", .configs = {{NULL, 106}}});
    expect_all_queue_pairs("* class=0 level=0 *");
    expect_silence();
}

static void on_roce_the_class_is_the_traffic_class(void **state) {
    add_device(true);
    run((struct scenario){.configs = {{NULL, 255}}});
    expect_all_queue_pairs("* class=255 level=0 *");
    expect_silence();
    run((struct scenario){"COMM_IB_SERVICE_LEVEL=5", .configs = {{NULL, 106}}});
    expect_all_queue_pairs("* class=106 level=5 *");
    run((struct scenario){"COMM_IB_TRAFFIC_CLASS=41", .configs = {{NULL, 106}}});
    expect_all_queue_pairs("* class=41 level=0 *");
}

static void two_communicators_on_one_device_keep_their_own_classes(void **state) {
    add_device(true);
    run((struct scenario){.count = 2, .configs = {{NULL, 40}, {NULL, 96}}});
    assert_int_equal(fabric_count("* class=40 *"), fabric_count("* class=96 *"));
    expect_all_queue_pairs("* class=[49][06] *");
}

static void a_class_beyond_a_service_level_gets_one_warning(void **state) {
    add_device(false);
    run((struct scenario){.configs = {{NULL, 16}}});
    expect_all_queue_pairs("* class=0 level=0 *");
    expect_one_warning(0, "class 16 is not used: a service level on InfiniBand is at most 15");
}

static void a_class_beyond_those_of_roce_gets_one_warning(void **state) {
    add_device(true);
    run((struct scenario){.configs = {{NULL, 257}}});
    expect_all_queue_pairs("* class=0 level=0 *");
    expect_one_warning(0, "class 257 is not used: a traffic class on RoCE is at most 255");
}

static void a_transport_without_classes_gets_one_warning(void **state) {
    run((struct scenario){.count = 2, .configs = {{NULL, 3}, {NULL, 3}}});
    expect_one_warning(0, "class 3 is not used: the tcp transport has no traffic classes");
    run((struct scenario){NULL, EXAMPLE_PLUGIN, .configs = {{NULL, 3}}, .only_rank_1 = true});
    expect_one_warning(1, "the checksum transport has no traffic classes");
}

static void an_nccl_plugin_is_given_each_communicators_class(void **state) {
    wire_skip_unless_allowed();
    for (int version = 10; version <= 12; version++) {
        run((struct scenario){NULL,
                              version,
                              4,
                              {{NULL, 300}, {NULL, 0}, {NULL, 7}, {NULL, 300}},
                              .checks_classes = true});
        expect_silence();
    }
}

static void an_nccl_plugin_that_is_too_old_for_a_class_gets_one_warning(void **state) {
    wire_skip_unless_allowed();
    run((struct scenario){NULL, 9, 3, .configs = {{NULL, 0}, {NULL, 7}, {NULL, 8}}});
    expect_one_warning(0, "class 7 is not used: the plug-in Strict has interface version 9");
}

static void a_plugin_that_refuses_a_second_class_still_serves_the_first(void **state) {
    wire_skip_unless_allowed();
    add_device(true);
    run((struct scenario){"TEST_QUIRKS=one-context", 11, 3,
                          .configs = {{NULL, 0}, {NULL, 7}, {NULL, 0}}});
    expect_one_warning(0, "the second context is on fire. Falling back");
    expect_all_queue_pairs("* class=7 *");
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, fabric_create, fabric_destroy)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(each_communicator_takes_the_network_that_its_config_names),
        TEST(nccl_net_wins_over_the_config),
        TEST(a_missing_network_is_an_error_that_says_who_named_it),
        TEST(a_name_that_libcomms_settings_overrule_gets_one_warning),
        TEST(on_infiniband_the_class_is_the_service_level),
        TEST(on_roce_the_class_is_the_traffic_class),
        TEST(two_communicators_on_one_device_keep_their_own_classes),
        TEST(a_class_beyond_a_service_level_gets_one_warning),
        TEST(a_class_beyond_those_of_roce_gets_one_warning),
        TEST(a_transport_without_classes_gets_one_warning),
        TEST(an_nccl_plugin_is_given_each_communicators_class),
        TEST(an_nccl_plugin_that_is_too_old_for_a_class_gets_one_warning),
        TEST(a_plugin_that_refuses_a_second_class_still_serves_the_first),
    };
    return RUN_TESTS(tests);
}
