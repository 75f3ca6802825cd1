/* The conformance suite of network transports, driven by the caller and by the proxy.
 *
 * It tests tcp, the emulated NIC and the example plug-in, or else what COMM_TRANSPORT_PLUGIN,
 * NCCL_NET_PLUGIN or COMM_TRANSPORT selects. A transport never falls back here.
 * Runs beside other tests. */
#include "base/system.h"
#include "net/fabric.h"
#include "net/wire.h"
#include "support/fault.h"
#include "transport/net/nccl_plugin/search.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

/* Longer than a proxy connection holds back the error of a broken connection. */
enum { PAST_GRACE_MS = 1700 };

struct scenario {
    void (*play)(struct rig *rig);
    int nranks;
    uint64_t doomed;
    bool threaded;
    bool slow; /* It mostly waits, so it runs only as `threaded` says, and not in both modes. */
};

static bool on_model_wire;

/* An NCCL plug-in keeps what it opens as it starts. */
static int count_lasting_descriptors(void) {
    struct settings settings;
    const struct nccl_plugin *plugin;
    RIG_OK(settings_load(&settings));
    RIG_OK(nccl_search(&plugin, &settings, &(struct gpu){.device = COMM_DEVICE_HOST}, NO_RANK));
    return holdings_now().descriptors;
}

static void play_scenario(struct rank *rank) {
    const struct scenario *scenario = rank->argument;
    int descriptors = count_lasting_descriptors();
    struct rig rig = {.threaded = scenario->threaded};
    rank_note("driven by %s", rig.threaded ? "the proxy" : "the caller");
    RIG_OK(rig_open(&rig, rank));
    scenario->play(&rig);
    rig_close(&rig);
    /* Rank 0 also holds the rendezvous, which closes in its own time. */
    CHECK(rank->index == 0 || holdings_now().descriptors == descriptors);
}

static void play(void **state) {
    if (on_model_wire) wire_skip_unless_allowed();
    struct scenario scenario = *(struct scenario *)*state;
    for (int round = 0; round < (scenario.slow ? 1 : 2); round++) {
        scenario.threaded ^= round;
        job_run(&(struct job){.run = play_scenario,
                              .argument = &scenario,
                              .nranks = scenario.nranks,
                              .mode = JOB_PROCESSES,
                              .doomed = scenario.doomed});
    }
}

static void slots_of_every_length_arrive_whole_and_in_order(struct rig *rig) {
    rig_add_both_ways(rig, 0);
    RIG_OK(network_await_links(rig->network));
    RIG_OK(rig_stream(rig, 30 + option_scaled(600)));
}

static void short_slots_wrap_every_queue(struct rig *rig) {
    rig->length_of = rig_short_length;
    rig_add_one_way(rig, 0);
    RIG_OK(rig_stream(rig, 500 + option_scaled(5000)));
}

static void links_to_several_peers_and_channels_stay_apart(struct rig *rig) {
    static const int channels[] = {0, 1, 2, 1023};
    for (int peer = 0; peer < rig->rank->count; peer++)
        for (int i = 0; i < 8 && peer != rig->rank->index; i++)
            rig_add(rig, peer, channels[i / 2], i % 2);
    RIG_OK(rig_stream(rig, 10 + option_scaled(100)));
}

static void either_end_may_be_added_long_before_the_other(struct rig *rig) {
    rig_add_both_ways(rig, 0);
    if (rig->rank->index == 0) rig_add_both_ways(rig, 9);
    for (int i = 0; i < 2; i++) rig->links[i].goal = 20;
    RIG_OK(rig_run(rig));
    rig_idle(rig, 50);
    if (rig->rank->index == 1) rig_add_both_ways(rig, 9);
    RIG_OK(rig_stream(rig, 20));
}

static void a_slow_receiver_holds_the_sender_back(struct rig *rig) {
    rig->length_of = rig_full_length;
    struct rig_link *end = rig_add_one_way(rig, 0);
    if (!end->link.sending) rig_idle(rig, 200);
    RIG_OK(rig_stream(rig, 8 + option_scaled(100)));
}

static void slots_outlive_their_sender(struct rig *rig) {
    struct rig_link *end = rig_add_one_way(rig, 0);
    RIG_OK(rig_stream(rig, 5));
    if (!end->link.sending) system_sleep_us(100 * 1000);
    RIG_OK(rig_stream(rig, 3));
    if (end->link.sending) return;
    rig_idle(rig, PAST_GRACE_MS);
    RIG_OK(failure_check(&rig->failure));
}

static void sending_to_an_end_that_is_gone_fails(struct rig *rig) {
    struct rig_link *end = rig_add_one_way(rig, 0);
    RIG_OK(rig_stream(rig, 5));
    if (end->link.sending) RIG_CHECK(rig_stream(rig, 1 << 30), COMM_ERROR_REMOTE, "rank 1");
}

static void a_killed_peer_is_named_by_the_control_plane(struct rig *rig) {
    rig_add_both_ways(rig, 0);
    RIG_OK(rig_stream(rig, 5));
    rank_barrier();
    if (rig->rank->index == 1) raise(SIGKILL);
    RIG_CHECK(rig_stream(rig, 1 << 30), COMM_ERROR_REMOTE, "rank 1");
    CHECK_THAT(!strstr(error_message(), " link "), "%s", error_message());
}

static void ends_may_be_destroyed_at_any_point(struct rig *rig) {
    for (int channel = 0; channel < 8; channel++) {
        rig_add_both_ways(rig, channel);
        rig_idle(rig, 1);
    }
    rank_barrier();
}

static void ignore_signal(int number) { (void)number; }

static void signals_disturb_nothing(struct rig *rig) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    slots_of_every_length_arrive_whole_and_in_order(rig);
}

#define SCENARIO(function, ...)                                                                    \
    {                                                                                              \
#function, play, NULL, NULL, &(struct scenario) { .play = (function), __VA_ARGS__ }        \
    }

static bool names_a_plugin(void) {
    return getenv("COMM_TRANSPORT_PLUGIN") || getenv("NCCL_NET_PLUGIN");
}

static int run_suite(void) {
    const struct CMUnitTest tests[] = {
        SCENARIO(slots_of_every_length_arrive_whole_and_in_order, .nranks = 2),
        SCENARIO(short_slots_wrap_every_queue, .nranks = 2),
        SCENARIO(links_to_several_peers_and_channels_stay_apart, .nranks = 3),
        SCENARIO(either_end_may_be_added_long_before_the_other, .nranks = 2),
        SCENARIO(a_slow_receiver_holds_the_sender_back, .nranks = 2),
        SCENARIO(slots_outlive_their_sender, .nranks = 2, .slow = true, .threaded = true),
        SCENARIO(sending_to_an_end_that_is_gone_fails, .nranks = 2, .slow = true),
        SCENARIO(a_killed_peer_is_named_by_the_control_plane, .nranks = 2, .doomed = 2,
                 .slow = true, .threaded = true),
        SCENARIO(ends_may_be_destroyed_at_any_point, .nranks = 2),
        SCENARIO(signals_disturb_nothing, .nranks = 2),
    };
    if (names_a_plugin()) setenv("COMM_TRANSPORT", "plugin", 1);
    printf("COMM_TRANSPORT=%s\n", getenv("COMM_TRANSPORT"));
    return RUN_TESTS(tests);
}

static int run_suite_on_fake_verbs(void) {
    if (fabric_create(NULL) != 0) return 1;
    fabric_add((struct fabric_device){.gigabits_s = 400, .is_roce = true});
    fabric_enter(0);
    setenv("COMM_TRANSPORT", "verbs", 1);
    int failures = run_suite();
    return failures + (fabric_destroy(NULL) != 0);
}

int main(void) {
    if (names_a_plugin() || getenv("COMM_TRANSPORT")) return run_suite();
    setenv("COMM_TRANSPORT", "tcp", 1);
    int failures = run_suite();
    failures += run_suite_on_fake_verbs();
    wire_use("bench/libnccl-net-model-host.so");
    on_model_wire = true;
    failures += run_suite();
    on_model_wire = false;
    setenv("COMM_TRANSPORT_PLUGIN", rig_built_file("examples/checksum_transport.so"), 1);
    return failures + run_suite();
}
