/* Ranks agree on a transport, and a bad plug-in ends in a message that names the cause. */
#include "net/wire.h"
#include <stdlib.h>
#include <string.h>

struct setup {
    const char *plugin;       /* NULL for the faulty one */
    const char *fault;        /* of rank 1's plug-in; "unset" if it gets none */
    const char *nccl[2];      /* NCCL_NET of each rank, which then gets an NCCL plug-in instead */
    const char *environment;  /* for both ranks */
    enum transport transport; /* the one agreed on, if any */
    comm_result_t result;     /* of rank 1 */
    const char *text;         /* in the error of both ranks, or else in the one warning */
};

static void prepare(int rank, const void *argument) {
    const struct setup *setup = argument;
    setenv("TEST_SOUND_PLUGIN", rig_built_file("examples/checksum_transport.so"), 1);
    setenv("COMM_TRANSPORT_PLUGIN",
           setup->plugin ? setup->plugin
                         : rig_built_file("tests/transport/net/faulty_transport.so"),
           1);
    if (setup->nccl[rank]) {
        unsetenv("COMM_TRANSPORT_PLUGIN");
        setenv("NCCL_NET", setup->nccl[rank], 1);
        wire_use_strict(rank == 0 ? 6 : 12);
    }
    if (rank == 0 || !setup->fault) return;
    setenv("TEST_FAULT", setup->fault, 1);
    if (strcmp(setup->fault, "unset") == 0) unsetenv("COMM_TRANSPORT_PLUGIN");
}

static void open_and_stream(struct rank *rank) {
    const struct setup *setup = rank->argument;
    struct rig rig = {0};
    comm_result_t result = rig_open(&rig, rank);
    if (result == COMM_SUCCESS) {
        CHECK(network_transport(rig.network) == setup->transport);
        rig_add_both_ways(&rig, 0);
        result = rig_stream(&rig, setup->result == COMM_SUCCESS ? 20 : 1 << 30);
    }
    if (setup->result == COMM_SUCCESS) RIG_OK(result);
    /* Either rank may hear of the fault from the other before it finds it. */
    if (setup->result != COMM_SUCCESS)
        RIG_CHECK(result, result == COMM_ERROR_REMOTE ? result : setup->result, setup->text);
    rig_close(&rig);
}

static void check(struct setup setup) {
    job_run(&(struct job){.run = open_and_stream,
                          .prepare = prepare,
                          .argument = &setup,
                          .environment =
                              setup.environment ? setup.environment : "COMM_TRANSPORT=plugin,tcp",
                          .nranks = 2,
                          .mode = JOB_PROCESSES});
    if (setup.result != COMM_SUCCESS) return;
    assert_string_equal(job_stderr(0), "");
    const char *told = strstr(job_stderr(1), "): ");
    assert_int_equal(!told, !*setup.text);
    if (told) assert_memory_equal(told, setup.text, strlen(setup.text) - 1);
}

static void a_plugin_is_preferred_unless_ruled_out(void **state) {
    check((struct setup){.transport = TRANSPORT_PLUGIN, .text = ""});
    check((struct setup){
        .environment = "COMM_TRANSPORT=tcp", .transport = TRANSPORT_TCP, .text = ""});
}

static void a_plugin_built_for_version_1_is_told_to_rebuild(void **state) {
    check((struct setup){.fault = "old",
                         .result = COMM_ERROR_ARGUMENT,
                         .text = "version 1, which libcomm no longer loads. Rebuild it"});
}

static void ranks_may_differ_in_nccl_net_and_in_interface_version(void **state) {
    wire_skip_unless_allowed();
    check((struct setup){.nccl = {"strict", ""}, .transport = TRANSPORT_PLUGIN, .text = ""});
    check((struct setup){.nccl = {"", "Socket"},
                         .transport = TRANSPORT_TCP,
                         .text = "): the plugin transport is unusable on rank 1: "
                                 "NCCL_NET names another network there. Falling back to the "
                                 "built-in transports.\n"});
    check((struct setup){.nccl = {"strict", "Socket"},
                         .result = COMM_ERROR_SYSTEM,
                         .text = "NCCL_NET allows no other network"});
}

static void all_fall_back_with_one_warning_if_one_rank_cannot_use_it(void **state) {
    check((struct setup){.fault = "open",
                         .transport = TRANSPORT_TCP,
                         .text =
                             "): the plugin transport is unusable on rank 1: "
                             "adapter 7 is on fire. Falling back to the built-in transports.\n"});
    check((struct setup){.fault = "unset",
                         .transport = TRANSPORT_TCP,
                         .text = "): the plugin transport is unusable on rank 1: "
                                 "neither COMM_TRANSPORT_PLUGIN nor NCCL_NET_PLUGIN names a "
                                 "plug-in there. Falling back to the "
                                 "built-in transports.\n"});
}

static void with_nothing_to_fall_back_to_the_cause_is_an_error(void **state) {
    check((struct setup){.fault = "open",
                         .environment = "COMM_TRANSPORT=plugin",
                         .result = COMM_ERROR_SYSTEM,
                         .text = "unusable on rank 1: adapter 7 is on fire"});
}

static void a_file_that_is_no_usable_plugin_is_an_error(void **state) {
    comm_result_t refused = COMM_ERROR_ARGUMENT;
    check((struct setup){.plugin = "/no/such.so", .result = refused, .text = "/no/such.so"});
    check((struct setup){.plugin = "libm.so.6", .result = refused, .text = "does not define"});
    check((struct setup){.fault = "version", .result = refused, .text = "interface version 3"});
    check((struct setup){.fault = "incomplete", .result = refused, .text = "required function"});
}

static void different_plugins_are_an_error(void **state) {
    check((struct setup){.fault = "name",
                         .result = COMM_ERROR_USAGE,
                         .text = "rank 0 loaded \"checksum\", rank 1 \"other\""});
}

static void a_transport_that_breaks_its_contract_is_caught(void **state) {
    check((struct setup){.fault = "length",
                         .transport = TRANSPORT_PLUGIN,
                         .result = COMM_ERROR_REMOTE,
                         .text = "link from rank 0 failed: a slot arrived damaged"});
    check((struct setup){.fault = "overrun",
                         .transport = TRANSPORT_PLUGIN,
                         .result = COMM_ERROR_INTERNAL,
                         .text = "slots it was not offered"});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plugin_is_preferred_unless_ruled_out),
        cmocka_unit_test(a_plugin_built_for_version_1_is_told_to_rebuild),
        cmocka_unit_test(ranks_may_differ_in_nccl_net_and_in_interface_version),
        cmocka_unit_test(all_fall_back_with_one_warning_if_one_rank_cannot_use_it),
        cmocka_unit_test(with_nothing_to_fall_back_to_the_cause_is_an_error),
        cmocka_unit_test(a_file_that_is_no_usable_plugin_is_an_error),
        cmocka_unit_test(different_plugins_are_an_error),
        cmocka_unit_test(a_transport_that_breaks_its_contract_is_caught),
    };
    return RUN_TESTS(tests);
}
