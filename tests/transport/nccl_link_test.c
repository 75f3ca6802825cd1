/* The transport over NCCL's plug-ins, called directly, with both ends of a link in one thread. */
#include "base/system.h"
#include "net/plugin_pair.h"
#include "net/wire.h"
#include "support/fault.h"
#include "transport/net/nccl_plugin/transport.h"
#include <dlfcn.h>
#include <sched.h>
#include <string.h>
#include <time.h>

struct trial {
    void (*run)(struct host *host);
    const char *environment;
    int version;
};

/* Streams over a new link, and gives what that took, without the padding of its close. */
struct calls {
    int sends, receives, flushes;
};

static struct calls count_calls(struct pair *pair, int slots) {
    const struct strict_counters *counters = pair->host->counters;
    struct calls before = {counters->sends, counters->receives_finished, counters->flushes};
    RIG_OK(establish(pair));
    RIG_OK(stream_until(pair, slots));
    struct calls calls = {counters->sends - before.sends,
                          counters->receives_finished - before.receives,
                          counters->flushes - before.flushes};
    close_pair(pair, slots % 2);
    return calls;
}

static struct calls stream_once(struct host *host, comm_transport_ring_t shape, int slots) {
    struct pair pair;
    lay_out(&pair, host, shape);
    return count_calls(&pair, slots);
}

static const comm_transport_ring_t small_ring = {.depth = 4, .slot_bytes = 4 * KIB};
static const comm_transport_ring_t gpu_ring = {
    .depth = 8, .slot_bytes = 4 * KIB, .payload_on_gpu = true};

/* ---- Slots ---- */

static void rings_of_every_shape_carry_their_slots(struct host *host) {
    static const uint32_t shapes[][2] = {{2, 4}, {3, 12}, {16, 4}, {16, 64}, {2, 2048}};
    for (int i = 0; i < 2 * COUNT_OF(shapes); i++) {
        comm_transport_ring_t shape = {.depth = shapes[i / 2][0],
                                       .slot_bytes = shapes[i / 2][1] * KIB,
                                       .payload_on_gpu = i % 2};
        int slots = 3 * (int)shape.depth + i;
        CHECK(stream_once(host, shape, slots).sends == 2 * slots);
    }
}

static void a_device_that_groups_takes_a_slot_in_one_receive(struct host *host) {
    struct calls calls = stream_once(host, gpu_ring, 70);
    CHECK(calls.sends == 140 && calls.receives == 70);
    CHECK(calls.flushes > 0 && calls.flushes < 60);
}

static void a_slot_is_one_message_if_both_ends_need_only_its_payload(struct host *host) {
    comm_transport_ring_t shape = gpu_ring;
    shape.payload_only = true;
    struct calls calls = stream_once(host, shape, 70);
    CHECK(calls.sends == 70 && calls.receives == 70);
    for (int dissenter = 0; dissenter < 2; dissenter++) {
        struct pair pair;
        lay_out(&pair, host, shape);
        pair.ends[dissenter].ring.payload_only = false;
        CHECK(count_calls(&pair, 70).sends == 140);
    }
}

static int calls_seen;
static void count_call(void) { __atomic_add_fetch(&calls_seen, 1, __ATOMIC_RELAXED); }

static void an_idle_link_costs_one_call_and_has_its_receives_posted(struct host *host) {
    struct pair pair;
    open_pair(&pair, host, small_ring);
    while (host->counters->receives < 8) RIG_OK(receive_some(&pair));
    host->counters->on_call = count_call;
    for (int i = 0; i < 100; i++) RIG_OK(receive_some(&pair));
    CHECK(calls_seen <= 100 && host->counters->receives == 8);
    close_pair(&pair, RECEIVER);
}

static void a_send_longer_than_its_receive_fails(struct host *host) {
    struct pair pair;
    lay_out(&pair, host, small_ring);
    pair.ends[RECEIVER].ring.slot_bytes /= 2;
    RIG_OK(establish(&pair));
    RIG_CHECK(stream_until(&pair, 1), COMM_ERROR_REMOTE, "4096 bytes meets a receive of 2048");
    close_pair(&pair, SENDER);
    host->counters->closes_in_flight = 0;
}

static void a_descriptor_longer_than_a_slot_is_refused(struct host *host) {
    struct pair pair;
    open_pair(&pair, host, gpu_ring);
    RIG_CHECK(stream_until(&pair, 1), COMM_ERROR_REMOTE, "longer than the 4096 bytes agreed");
    CHECK(host->counters->flushes == 0);
    close_pair(&pair, RECEIVER);
    host->counters->closes_in_flight = 0;
}

/* ---- GPU memory ---- */

static void gpu_memory_is_registered_as_the_device_takes_it(struct host *host) {
    bool takes_dma_buf = host->owner.plugin->devices->takes_dma_buf;
    CHECK(host->traits == (COMM_TRANSPORT_PAYLOAD_ONLY | COMM_TRANSPORT_GPU_POINTER |
                           (takes_dma_buf ? COMM_TRANSPORT_DMA_BUF : 0)));
    CHECK(stream_once(host, small_ring, 14).flushes == 0 && host->counters->gpu_regions == 0);
    CHECK(stream_once(host, gpu_ring, 14).flushes == 12 && host->counters->gpu_regions == 2);
    comm_transport_ring_t shape = gpu_ring;
    shape.payload_dma_buf = true;
    stream_once(host, shape, 14);
    CHECK(host->counters->dma_buf_regions == (takes_dma_buf ? 2 : 0));
}

static void check_refused(struct host *host, comm_transport_ring_t shape, const char *cause) {
    struct pair pair;
    lay_out(&pair, host, shape);
    RIG_CHECK(establish(&pair), COMM_ERROR_SYSTEM, cause);
    close_pair(&pair, RECEIVER);
}

static void rings_that_the_device_cannot_take_are_refused(struct host *host) {
    CHECK(host->traits == COMM_TRANSPORT_PAYLOAD_ONLY);
    check_refused(host, gpu_ring, "wire0 cannot reach GPU memory");
    check_refused(host, (comm_transport_ring_t){.depth = 2, .slot_bytes = 16 * KIB},
                  "wire0 takes messages of 8192 bytes");
}

/* A driver with nothing but contexts, whose GPU orders a NIC's writes. */
static _Thread_local cuda_context_t current;
static char contexts[2];
static int get_context(cuda_context_t *context) { return *context = current, CUDA_OK; }
static int set_context(cuda_context_t context) { return current = context, CUDA_OK; }
static int exchange_mode(int *mode) { return CUDA_OK; }
static int get_attribute(int *value, int attribute, int device) {
    *value = attribute == CUDA_RDMA_ORDERING      ? CUDA_ORDERED_FOR_OWNER
             : attribute == CUDA_CAPABILITY_MAJOR ? 9
                                                  : 0;
    return CUDA_OK;
}

static void check_context(void) {
    CHECK(current == (cuda_context_t)&contexts[0]);
    count_call();
}

static void give_gpu(struct host *host) {
    cuda = (struct cuda_driver){.context_get = get_context,
                                .context_set = set_context,
                                .capture_exchange_mode = exchange_mode,
                                .device_attribute = get_attribute};
    host->owner.gpu = (struct gpu){.context = (cuda_context_t)&contexts[0]};
    host->counters->on_call = check_context;
}

static void every_call_has_the_ranks_context_and_the_callers_comes_back(struct host *host) {
    CHECK(host->counters->inits == 1 && calls_seen == 1 && !current);
    current = (cuda_context_t)&contexts[1];
    stream_once(host, gpu_ring, 20);
    CHECK(current == (cuda_context_t)&contexts[1]);
    current = NULL;
    stream_once(host, gpu_ring, 21);
    CHECK(calls_seen > 100);
}

static void a_gpu_that_orders_writes_is_flushed_only_on_request(struct host *host) {
#if defined(__x86_64__)
    bool needed = host->owner.plugin->devices->always_flush || getenv("NCCL_NET_FORCE_FLUSH");
#else
    bool needed = true;
#endif
    CHECK(stream_once(host, gpu_ring, 14).flushes == (needed ? 12 : 0));
}

/* ---- Devices ---- */

static void devices_are_listed_before_any_link(struct host *host) {
    const struct nccl_plugin *plugin = host->owner.plugin;
    const struct nccl_device *devices = plugin->devices;
    CHECK(plugin->device_count == 2 && strcmp(host->table->name, "Strict") == 0);
    CHECK(strcmp(devices[0].name, "twin") == 0 && strcmp(devices[1].name, "twin#1") == 0);
    CHECK(strstr(devices[0].pci_path, "0000:00:07.0") && !devices[1].pci_path);
    CHECK(devices[1].guid == 71 && devices[1].port == 3 && devices[1].latency_us == 2.5F);
    CHECK(devices[1].megabits_s == 200000 && devices[1].group == 4);
    CHECK(devices[1].takes_gpu_pointer && devices[1].takes_dma_buf);
    CHECK(devices[1].always_flush == (plugin->version >= 9));
    CHECK((devices[1].most_message_bytes == 8192) == (plugin->version >= 9));
    reopen_host(host);
    CHECK(host->owner.plugin == plugin && host->counters->inits == 1);
}

static int device_for(struct host *host, int index, int ranks, int channel, const char *name) {
    host->owner.local_index = index;
    host->owner.local_ranks = ranks;
    reopen_host(host);
    comm_transport_ring_t shape = small_ring;
    shape.channel = channel;
    shape.device = name;
    stream_once(host, shape, 1);
    return host->counters->last_device;
}

static void a_name_picks_the_device_else_the_rank_and_then_the_channel(struct host *host) {
    CHECK(device_for(host, 0, 4, 0, "wire2") == 2);
    CHECK(device_for(host, 3, 4, 0, NULL) == 3 && device_for(host, 3, 4, 1, NULL) == 3);
    CHECK(device_for(host, 1, 2, 0, NULL) == 2 && device_for(host, 1, 2, 3, NULL) == 3);
    CHECK(device_for(host, 0, 1, 6, NULL) == 2);
    CHECK(device_for(host, 5, 8, 1, NULL) == 2);
}

/* ---- Closing ---- */

static void slots_that_were_finished_early_outlive_their_sender(struct host *host) {
    struct pair pair;
    open_pair(&pair, host, small_ring);
    while (host->counters->receives < 8) RIG_OK(receive_some(&pair));
    while (pair.ends[SENDER].done < 3) RIG_OK(send_some(&pair, 3));
    CHECK(host->counters->receives_finished == 0);
    destroy_end(&pair, SENDER);
    CHECK(host->counters->receives_finished == host->counters->sends);
    for (int i = 0; i < 100 || pair.ends[RECEIVER].done < 3; i++) RIG_OK(receive_some(&pair));
    CHECK(pair.ends[RECEIVER].done == 3);
    destroy_end(&pair, RECEIVER);
}

static void sending_to_an_end_that_has_left_fails(struct host *host) {
    struct pair pair;
    open_pair(&pair, host, small_ring);
    RIG_OK(stream_until(&pair, 5));
    destroy_end(&pair, RECEIVER);
    comm_result_t result = COMM_SUCCESS;
    while (result == COMM_SUCCESS) result = send_some(&pair, 6);
    RIG_CHECK(result, COMM_ERROR_REMOTE, "it closed before receiving everything");
    destroy_end(&pair, SENDER);
}

static void an_end_whose_peer_has_left_takes_no_processor_time(struct host *host) {
    struct pair pair;
    open_pair(&pair, host, small_ring);
    RIG_OK(stream_until(&pair, 5));
    destroy_end(&pair, RECEIVER);
    clock_t before = clock();
    system_sleep_us(500 * 1000);
    CHECK(clock() - before < CLOCKS_PER_SEC / 40);
    destroy_end(&pair, SENDER);
}

static void either_end_may_leave_at_any_step_with_nothing_in_flight(struct host *host) {
    for (int steps = 0; steps < 60; steps++) {
        struct pair pair;
        lay_out(&pair, host, gpu_ring);
        RIG_OK(create_ends(&pair));
        bool running[2] = {false, false};
        for (int step = 0; step < steps / 2; step++) {
            int i = step % 2;
            if (!running[i])
                running[i] = host->table->establish(pair.ends[i].link) == COMM_SUCCESS;
            else
                RIG_OK(i == SENDER ? send_some(&pair, 1000) : receive_some(&pair));
        }
        close_pair(&pair, steps % 2);
    }
    CHECK(host->counters->sends > 0 && host->counters->closes_in_flight == 0);
}

static void a_failed_rank_does_not_wait_for_an_end_that_never_answers(struct host *host) {
    struct pair pair;
    open_pair(&pair, host, small_ring);
    RIG_OK(stream_until(&pair, 5));
    struct pair deaf = pair;
    connect_sockets(&deaf);
    int heard = dup(pair.ends[SENDER].ring.socket);
    dup2(deaf.ends[SENDER].ring.socket, pair.ends[SENDER].ring.socket);
    failure_raise(&host->failure, error_set(COMM_ERROR_ABORTED, "aborted"));
    int64_t began_ms = system_now_ms();
    destroy_end(&pair, SENDER);
    CHECK(system_now_ms() - began_ms < 1500);
    close(heard);
    destroy_end(&pair, RECEIVER);
    for (int i = 0; i < 2; i++) close(deaf.ends[i].ring.socket);
    host->counters->closes_in_flight = 0;
}

static void *poll_for_ever(void *pair) {
    while (receive_some(pair) == COMM_SUCCESS) sched_yield();
    FAIL("%s", error_message());
}

static void links_close_before_the_plugin_ends_at_exit(struct host *host) {
    static struct pair pair;
    open_pair(&pair, host, small_ring);
    RIG_OK(stream_until(&pair, 5));
    pthread_t poller;
    CHECK(pthread_create(&poller, NULL, poll_for_ever, &pair) == 0);
    exit(0);
}

/* ---- Errors ---- */

static void a_failed_registration_gives_the_plugins_cause(struct host *host) {
    check_refused(host, small_ring, "regMr reports a system error: the memory is on fire");
}

static void a_failed_receive_gives_the_plugins_cause(struct host *host) {
    struct pair pair;
    open_pair(&pair, host, small_ring);
    RIG_CHECK(stream_until(&pair, 100), COMM_ERROR_REMOTE,
              "irecv reports a system error: the cable is on fire");
    close_pair(&pair, SENDER);
    host->counters->closes_in_flight = 0;
}

/* ---- Running ---- */

static void run_trial(struct rank *rank) {
    const struct trial *trial = rank->argument;
    static struct host host = {.owner = {.gpu.device = COMM_DEVICE_HOST, .local_ranks = 1}};
    wire_use_strict(trial->version);
    host.counters = dlsym(dlopen(getenv("NCCL_NET_PLUGIN"), RTLD_NOW), "strict_counters");
    CHECK(host.counters);
    if (getenv("TEST_CONTEXT")) give_gpu(&host);
    int descriptors = holdings_now().descriptors;
    open_host(&host);
    CHECK(host.owner.plugin->version == trial->version);
    trial->run(&host);
    host.table->close(host.context);
    CHECK(host.counters->listen_class == -1 && host.counters->connect_class == -1);
    CHECK(host.counters->open_objects == 0 && host.counters->closes_in_flight == 0);
    CHECK(holdings_now().descriptors == descriptors);
}

/* A trial with no version runs with each. */
static void run_trials(void **state) {
    wire_skip_unless_allowed();
    struct trial trial = *(struct trial *)*state;
    int newest = trial.version ? trial.version : NCCL_NET_NEWEST;
    for (trial.version = trial.version ? trial.version : NCCL_NET_OLDEST; trial.version <= newest;
         trial.version++) {
        job_run(&(struct job){
            .run = run_trial, .argument = &trial, .nranks = 1, .environment = trial.environment});
        assert_string_equal(job_stderr(0), "");
    }
}

#define TRIAL(function, version, environment)                                                      \
    {                                                                                              \
        .name = #function " " environment, .test_func = run_trials,                                \
        .initial_state = &(struct trial) {                                                         \
            function, environment, version                                                         \
        }                                                                                          \
    }

int main(void) {
    enum { EACH = 0 };
    const struct CMUnitTest tests[] = {
        TRIAL(rings_of_every_shape_carry_their_slots, EACH, "TEST_QUIRKS=gpu"),
        TRIAL(a_device_that_groups_takes_a_slot_in_one_receive, EACH, "TEST_QUIRKS=gpu,grouped"),
        TRIAL(a_slot_is_one_message_if_both_ends_need_only_its_payload, 8, "TEST_QUIRKS=gpu"),
        TRIAL(an_idle_link_costs_one_call_and_has_its_receives_posted, 8, ""),
        TRIAL(a_send_longer_than_its_receive_fails, 8, ""),
        TRIAL(a_descriptor_longer_than_a_slot_is_refused, 8, "TEST_QUIRKS=gpu,lying"),
        TRIAL(gpu_memory_is_registered_as_the_device_takes_it, 7, "TEST_QUIRKS=gpu"),
        TRIAL(gpu_memory_is_registered_as_the_device_takes_it, EACH, "TEST_QUIRKS=gpu,dma-buf"),
        TRIAL(rings_that_the_device_cannot_take_are_refused, 9, "TEST_QUIRKS=small"),
        TRIAL(every_call_has_the_ranks_context_and_the_callers_comes_back, 11,
              "TEST_QUIRKS=gpu,coherent TEST_CONTEXT=1"),
        TRIAL(a_gpu_that_orders_writes_is_flushed_only_on_request, 9,
              "TEST_QUIRKS=gpu,coherent TEST_CONTEXT=1"),
        TRIAL(a_gpu_that_orders_writes_is_flushed_only_on_request, 9,
              "TEST_QUIRKS=gpu,forced TEST_CONTEXT=1"),
        TRIAL(a_gpu_that_orders_writes_is_flushed_only_on_request, 9,
              "TEST_QUIRKS=gpu NCCL_NET_FORCE_FLUSH=1 TEST_CONTEXT=1"),
        TRIAL(devices_are_listed_before_any_link, EACH,
              "TEST_QUIRKS=twins,gpu,dma-buf,grouped,forced,small WIRE_NICS=2 WIRE_GBITS=200"),
        TRIAL(a_name_picks_the_device_else_the_rank_and_then_the_channel, 10, "WIRE_NICS=4"),
        TRIAL(slots_that_were_finished_early_outlive_their_sender, 12,
              "TEST_QUIRKS=eager WIRE_US=50000"),
        TRIAL(sending_to_an_end_that_has_left_fails, 12, ""),
        TRIAL(an_end_whose_peer_has_left_takes_no_processor_time, 12, ""),
        TRIAL(either_end_may_leave_at_any_step_with_nothing_in_flight, 6, "TEST_QUIRKS=gpu"),
        TRIAL(either_end_may_leave_at_any_step_with_nothing_in_flight, 12,
              "TEST_QUIRKS=gpu,grouped"),
        TRIAL(a_failed_rank_does_not_wait_for_an_end_that_never_answers, 12, ""),
        TRIAL(links_close_before_the_plugin_ends_at_exit, 10, ""),
        TRIAL(a_failed_registration_gives_the_plugins_cause, 12, "TEST_QUIRKS=bad-regMr"),
        TRIAL(a_failed_receive_gives_the_plugins_cause, 12, "TEST_QUIRKS=bad-irecv"),
    };
    return RUN_TESTS(tests);
}
