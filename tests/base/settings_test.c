/* Settings take what people type, and say what is wrong with the rest.
 *
 * With --manual, the program prints docs/settings.md instead. */
#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "support/fault.h"
#include "support/job.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct settings loaded;

static comm_result_t load_with(const char *name, const char *value) {
    setenv(name, value, 1);
    comm_result_t result = settings_load(&loaded);
    unsetenv(name);
    return result;
}

#define ACCEPTS(name, value, field, expected)                                                      \
    do {                                                                                           \
        assert_int_equal(load_with(name, value), COMM_SUCCESS);                                    \
        assert_int_equal(loaded.field, expected);                                                  \
    } while (0)

static void loose_values_just_work(void **state) {
    ACCEPTS("COMM_ALGO", "Ring", algorithm, ALGORITHM_RING);
    ACCEPTS("COMM_ALGO", "", algorithm, ALGORITHM_AUTO);
    ACCEPTS("COMM_PROTO", " LATENCY\n", protocol, PROTOCOL_LATENCY);
    ACCEPTS("COMM_DEBUG", "  ", debug, LOG_WARN);
    ACCEPTS("COMM_MAX_BLOCKS", " 4M ", max_blocks, 4 << 20);
    ACCEPTS("COMM_MAX_BLOCKS", "4MiB", max_blocks, 4 << 20);
    ACCEPTS("COMM_MAX_BLOCKS", "010", max_blocks, 10);
    ACCEPTS("COMM_IB_GID_INDEX", "-1", ib_gid_index, -1);
    ACCEPTS("COMM_IB_GID_INDEX", "0", ib_gid_index, 0);
    ACCEPTS("COMM_IB_TRAFFIC_CLASS", " 0x6A", ib_traffic_class, 106);
    ACCEPTS("COMM_IB_SERVICE_LEVEL", "-1", ib_service_level, -1);
    ACCEPTS("COMM_IB_PARTITION_KEY", "0x8001", ib_partition_key, 0x8001);
    ACCEPTS("COMM_IB_PARTITION_KEY", "Index:2", ib_partition_key, PARTITION_BY_INDEX + 2);
    ACCEPTS("COMM_REPRODUCIBLE", "true", reproducible, true);
    ACCEPTS("COMM_REPRODUCIBLE", "OFF", reproducible, false);
    ACCEPTS("COMM_TIMEOUT", "90", timeout_ms, 90000);
    ACCEPTS("COMM_TIMEOUT", "1.5 Min", timeout_ms, 90000);
    ACCEPTS("COMM_TIMEOUT", "0.1ms", timeout_ms, 1);
    ACCEPTS("COMM_TIMEOUT", "off", timeout_ms, 0);
    ACCEPTS("COMM_TIMEOUT", "", timeout_ms, 30 * 60000);
    ACCEPTS("COMM_TRANSPORT", "SHM, tcp,", transports, TRANSPORT_SHM | TRANSPORT_TCP);
    ACCEPTS("COMM_TRANSPORT", "^p2p,shm", transports, TRANSPORT_NETWORK);
    ACCEPTS("COMM_PORT_RANGE", "4000 - 4010", port_range[1], 4010);
    ACCEPTS("COMM_PORT_RANGE", "4000", port_range[1], 4000);
    ACCEPTS("COMM_ID", " [::1]:29500 ", id[0], '[');
}

static void wrong_values_name_the_variable_and_what_it_accepts(void **state) {
    static const char *const cases[][3] = {
        {"COMM_ALGO", "rings", "auto, ring, tree, direct"},
        {"COMM_TRANSPORT", "shm,udp", "p2p, shm, tcp, verbs, plugin"},
        {"COMM_TRANSPORT", "^p2p,shm,tcp,verbs,plugin", "a list"},
        {"COMM_MAX_BLOCKS", "-1", "a whole number"},
        {"COMM_MAX_BLOCKS", "1.5", "a whole number"},
        {"COMM_MAX_BLOCKS", "4G", "a whole number"},
        {"COMM_IB_TRAFFIC_CLASS", "256", "from 0 to 255"},
        {"COMM_IB_SERVICE_LEVEL", "16", "from 0 to 15"},
        {"COMM_IB_PARTITION_KEY", "0x8000", "a key"},
        {"COMM_REPRODUCIBLE", "2", "1 or 0"},
        {"COMM_TIMEOUT", "soon", "a time"},
        {"COMM_TIMEOUT", "99999999999999999999h", "a time"},
        {"COMM_PORT_RANGE", "9-8", "a range of ports"},
        {"COMM_PORT_RANGE", "1-65536", "a range of ports"},
        {"COMM_ID", "node0", "host:port"},
        {"COMM_ID", ":80", "host:port"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(load_with(cases[i][0], cases[i][1]), COMM_ERROR_ARGUMENT);
        for (int part = 0; part < 3; part++)
            assert_non_null(strstr(error_message(), cases[i][part]));
        assert_int_equal(loaded.timeout_ms, 30 * 60000);
    }
    char secret[SETTING_TEXT_BYTES + 1] = "";
    memset(secret, 'x', SETTING_TEXT_BYTES);
    assert_int_equal(load_with("COMM_SECRET", secret), COMM_ERROR_ARGUMENT);
    assert_null(strstr(error_message(), "xxx"));
}

static void load_twice(struct rank *rank) {
    CHECK(settings_load(&loaded) == COMM_SUCCESS && settings_load(&loaded) == COMM_SUCCESS);
}

static void an_unknown_name_gets_one_warning_with_the_nearest(void **state) {
    job_run(&(struct job){load_twice, .nranks = 1, .environment = "COMM_TIMOUT=1 COMM_algo=ring"});
    assert_int_equal(count_occurrences(job_stderr(0), "COMM_TIMOUT"), 1);
    assert_non_null(strstr(job_stderr(0), "Did you mean COMM_TIMEOUT?"));
    assert_non_null(strstr(job_stderr(0), "Did you mean COMM_ALGO?"));
}

static void the_environment_wins_over_a_programs_default(void **state) {
    assert_int_equal(comm_set_default("COMM_TIMEOUT", "off"), COMM_SUCCESS);
    assert_int_equal(comm_set_default("COMM_TIMEOUT", "soon"), COMM_ERROR_ARGUMENT);
    assert_int_equal(comm_set_default("COMM_TIMOUT", "1"), COMM_ERROR_ARGUMENT);
    assert_int_equal(comm_set_default(NULL, "1"), COMM_ERROR_ARGUMENT);
    ACCEPTS("COMM_TIMEOUT", "", timeout_ms, 0);
    ACCEPTS("COMM_TIMEOUT", "5s", timeout_ms, 5000);
    assert_int_equal(comm_set_default("COMM_TIMEOUT", NULL), COMM_SUCCESS);
    ACCEPTS("COMM_TIMEOUT", "", timeout_ms, 30 * 60000);
}

static void device_lists_match_prefixes_whole_names_and_ports(void **state) {
    assert_true(setting_list_matches("", "eth0", 0));
    assert_true(setting_list_matches("ib, eth", "eth10", 0));
    assert_false(setting_list_matches("=ib0,eth1", "eth10", 0));
    assert_false(setting_list_matches("^docker,lo", "lo", 0));
    assert_true(setting_list_matches("^=eth1", "eth10", 0));
    assert_true(setting_list_matches("mlx5_1:2", "mlx5_1", 2));
    assert_true(setting_list_matches("=mlx5_1::0:1", "mlx5_1", 2));
    assert_false(setting_list_matches("mlx5_1:2", "mlx5_1", 1));
    assert_false(setting_list_matches("mlx5_1:2", "mlx5_10", 2));
}

static void write_manual(FILE *file) {
    fputs(
        "# Settings\n\n"
        "<!-- Made from src/base/settings.c by `make settings-manual`. -->\n\n"
        "Settings are environment variables, read when a communicator or a unique id is created.\n"
        "None is needed in the ordinary case. A program can change a default with\n"
        "`comm_set_default`; the environment still wins.\n\n"
        "Case and surrounding spaces do not matter in keywords and numbers, and an empty value is\n"
        "the default. A time without a unit is in seconds. A wrong value fails the call, and an\n"
        "unknown `COMM_*` name gets one warning.\n\n"
        "| Name | Default | Accepts | Meaning |\n|---|---|---|---|\n",
        file);
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        char accepted[128];
        setting_describe_values(setting, accepted, sizeof accepted);
        fprintf(file, "| `%s` | %s | %s | %s |\n", setting->name,
                *setting->built_in ? setting->built_in : "unset", accepted, setting->help);
    }
}

static void the_manual_is_current(void **state) {
    static char expected[1 << 14], found[sizeof expected];
    FILE *file = fmemopen(expected, sizeof expected, "w");
    write_manual(file);
    fclose(file);
    file = fopen("docs/settings.md", "r");
    assert_non_null(file);
    assert_true(fread(found, 1, sizeof found - 1, file) > 0);
    fclose(file);
    if (strcmp(expected, found) != 0) fail_msg("docs/settings.md is stale: make settings-manual");
}

static void clear_settings(void) {
    for (const struct setting *setting = settings_table; setting->name; setting++)
        unsetenv(setting->name);
}

static void nccls_topo_file_stands_in_for_ours_if_it_is_there(void **state) {
    struct settings settings;
    setenv("NCCL_TOPO_FILE", " tests/topology/cloud.xml\r", 1);
    assert_int_equal(settings_load(&settings), COMM_SUCCESS);
    assert_string_equal(settings.topo_file, "tests/topology/cloud.xml");
    assert_string_equal(settings.topo_variable, "NCCL_TOPO_FILE");
    setenv("COMM_TOPO_FILE", "ours.xml", 1);
    assert_int_equal(settings_load(&settings), COMM_SUCCESS);
    assert_string_equal(settings.topo_file, "ours.xml");
    unsetenv("COMM_TOPO_FILE");
    setenv("NCCL_TOPO_FILE", "tests/topology/absent.xml", 1);
    assert_int_equal(settings_load(&settings), COMM_SUCCESS);
    assert_string_equal(settings.topo_file, "");
    unsetenv("NCCL_TOPO_FILE");
}

int main(int count, char **arguments) {
    if (count == 2 && strcmp(arguments[1], "--manual") == 0) {
        write_manual(stdout);
        return 0;
    }
    clear_settings();
    const struct CMUnitTest tests[] = {
        /* First, since a process looks for unknown names once, and its children inherit that. */
        cmocka_unit_test(an_unknown_name_gets_one_warning_with_the_nearest),
        cmocka_unit_test(loose_values_just_work),
        cmocka_unit_test(wrong_values_name_the_variable_and_what_it_accepts),
        cmocka_unit_test(the_environment_wins_over_a_programs_default),
        cmocka_unit_test(device_lists_match_prefixes_whole_names_and_ports),
        cmocka_unit_test(nccls_topo_file_stands_in_for_ours_if_it_is_there),
        cmocka_unit_test(the_manual_is_current),
    };
    return RUN_TESTS(tests);
}
