/* The simulator behaves as CUDA does, and each of its checks fires on a planted bug. */
#include "device/cuda_driver.h"
#include "sim/sim.h"
#include "sim/toys.h"
#include "support/options.h"
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GRANULE = 2 << 20, DEVICES = 3, LIMIT_S = 30 };

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : (dprintf(2, "line %d: %s is false\n", __LINE__, #condition), _exit(1)))
#define DO(name, ...) EXPECT(cuda.name(__VA_ARGS__) == CUDA_OK)

static char library_path[PATH_MAX];
static void *library;
static cuda_context_t contexts[DEVICES];
static cuda_module_t modules[DEVICES];
static comm_stream_t streams[DEVICES], second_stream; /* the latter on device 0 */
static cuda_event_t event;
static uint64_t *host; /* registered */
static int current;

static void use(int device) { DO(context_set, contexts[current = device]); }

static cuda_function_t toy(const char *name) {
    cuda_function_t function;
    DO(module_function, &function, modules[current], name);
    return function;
}

static void open_machine(void) {
    int count;
    EXPECT((library = dlopen(library_path, RTLD_NOW)) && cuda_load(&count) == COMM_SUCCESS);
    for (int device = DEVICES - 1; device >= 0; device--) {
        DO(primary_retain, &contexts[device], device);
        use(device);
        DO(module_load, &modules[device], "");
        DO(stream_create, &streams[device], CUDA_STREAM_NON_BLOCKING);
    }
    DO(stream_create, &second_stream, 0);
    DO(event_create, &event, CUDA_EVENT_NO_TIMING);
    toy("toy_append"); /* loading it later would wait for the device */
    host = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    DO(host_register, host, 4096, CUDA_HOST_PORTABLE | CUDA_HOST_MAPPED);
}

static void launch(cuda_function_t function, comm_stream_t stream, struct toy_arguments arguments) {
    DO(launch, function, 1, 1, 1, TOY_THREADS, 1, 1, 0, stream, (void *[]){&arguments}, NULL);
}

static void start(const char *name, void *data, void *flag, uint64_t value) {
    launch(toy(name), streams[current], (struct toy_arguments){data, flag, value});
}

static void finish(void) { DO(stream_synchronize, streams[current]); }

static void run(const char *name, void *data, uint64_t value) {
    start(name, data, NULL, value);
    finish();
}

static void append(comm_stream_t stream, int digit) {
    launch(toy("toy_append"), stream, (struct toy_arguments){host, NULL, digit});
}

static uint64_t peek(const uint64_t *at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
static void poke(uint64_t *at, uint64_t value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }

static void await(const uint64_t *at) {
    while (!peek(at)) usleep(100);
}

static uint64_t download(const void *at) {
    uint64_t value;
    DO(copy_async, &value, at, sizeof value, streams[current]);
    return value;
}

static char *allocate(size_t bytes) {
    void *pointer;
    DO(allocate, &pointer, bytes);
    return pointer;
}

static int admit(void *at, int device) {
    struct cuda_access access = {CUDA_LOCATION_DEVICE, device, CUDA_ACCESS_READ_WRITE};
    return cuda.set_access(at, GRANULE, &access, 1);
}

static cuda_allocation_t create(int device) {
    struct cuda_allocation_properties properties = {.type = CUDA_ALLOCATION_PINNED,
                                                    .handle_types = CUDA_HANDLE_DESCRIPTOR,
                                                    .location_type = CUDA_LOCATION_DEVICE,
                                                    .device = device};
    cuda_allocation_t allocation;
    DO(create, &allocation, GRANULE, &properties, 0);
    return allocation;
}

/* For the current device. */
static void *map(cuda_allocation_t allocation) {
    void *at;
    DO(reserve, &at, GRANULE, 0, NULL, 0);
    DO(map, at, GRANULE, 0, allocation, 0);
    EXPECT(admit(at, current) == CUDA_OK);
    return at;
}

static int export(cuda_allocation_t allocation) {
    int file;
    DO(export_handle, &file, allocation, CUDA_HANDLE_DESCRIPTOR, 0);
    return file;
}

static cuda_allocation_t import(int file) {
    cuda_allocation_t allocation;
    DO(import_handle, &allocation, (void *)(intptr_t)file, CUDA_HANDLE_DESCRIPTOR);
    return allocation;
}

static void capture(void) { DO(capture_begin, streams[0], CUDA_CAPTURE_THREAD_LOCAL); }

static cuda_graph_t end_capture(void) {
    cuda_graph_t graph;
    DO(capture_end, streams[0], &graph);
    return graph;
}

static void order(comm_stream_t first, comm_stream_t then) {
    DO(event_record, event, first);
    DO(stream_wait_event, then, event, 0);
}

/* ---- Correct programs ---- */

static void threads_cooperate(void) {
    char *count = allocate(8);
    DO(fill_async, count, 0, 8, streams[0]);
    struct toy_arguments arguments = {(uint64_t *)count, NULL, 0};
    DO(launch, toy("toy_cooperate"), 9, 1, 1, TOY_THREADS, 1, 1, 0, streams[0],
       (void *[]){&arguments}, NULL);
    EXPECT(download(count) == 9 * TOY_THREADS);
}

static void streams_are_asynchronous_and_ordered(void) {
    DO(stream_wait_value, streams[0], host + 1, 1, CUDA_WAIT_AT_LEAST);
    append(streams[0], 1);
    order(streams[0], second_stream);
    append(second_stream, 2);
    append(NULL, 3);
    append(second_stream, 4);
    usleep(10000);
    EXPECT(cuda.stream_query(second_stream) == CUDA_NOT_READY && peek(host) == 0);
    poke(host + 1, 1);
    DO(stream_synchronize, NULL);
    EXPECT(peek(host) == 1234);
}

static void mark_destroyed(void *flag) { poke(flag, 1); }

static void graphs_replay_and_keep_their_user_objects(void) {
    capture();
    append(streams[0], 1);
    order(streams[0], second_stream);
    append(second_stream, 2);
    order(second_stream, streams[0]);
    cuda_graph_t graph = end_capture();
    cuda_user_object_t object;
    cuda_graph_exec_t executable;
    DO(user_object_create, &object, host + 1, mark_destroyed, 1, CUDA_USER_OBJECT_NO_SYNC);
    DO(graph_retain_user_object, graph, object, 1, CUDA_USER_OBJECT_MOVE);
    DO(graph_instantiate, &executable, graph, 0);
    DO(graph_destroy, graph);
    for (int i = 0; i < 2; i++) DO(graph_launch, executable, streams[0]);
    finish();
    EXPECT(peek(host) == 1212 && !peek(host + 1));
    DO(graph_exec_destroy, executable);
    await(host + 1);
}

static void peer_access_can_be_one_way(void) {
    void *low = map(create(0)), *high = map(create(1));
    int can;
    DO(device_can_access_peer, &can, 1, 0);
    EXPECT(!can && admit(low, 1) != CUDA_OK);
    run("toy_store", high, 7);
    EXPECT(download(high) == 7);
}

static void writes_over_a_broken_link_vanish(void) {
    void *remote = map(create(1));
    run("toy_store", remote, 7);
    EXPECT(admit(remote, 1) == CUDA_OK);
    use(1);
    EXPECT(download(remote) == 0);
}

static void visible_devices_are_reordered(void) {
    unsigned char first[16], second[16];
    int count;
    DO(device_count, &count);
    DO(device_uuid, first, 0);
    DO(device_uuid, second, 1);
    EXPECT(count == 3 && first[0] == second[0] + 3);
}

static void wide_stores_tear(void) {
    char *data = allocate(32);
    start("toy_count_tears", data, data + 16, 0);
    EXPECT(download(data + 16) > 0);
}

static void only_a_fence_delivers_bulk_stores(void) {
    for (uint64_t fence = 0; fence < 2; fence++) {
        memset(host, 0, 32);
        start("toy_publish", host, host + 2, fence);
        await(host + 2);
        EXPECT(peek(host) == fence);
        poke(host + 2, 2);
        finish();
    }
}

static void fresh_memory_is_poisoned(void) {
    EXPECT(download(allocate(8)) != 0 && download(map(create(0))) != 0);
}

static void the_nth_allocation_fails(void) {
    __typeof__(sim_fail_allocation) *fail_allocation = dlsym(library, "sim_fail_allocation");
    __typeof__(sim_live_resources) *live_resources = dlsym(library, "sim_live_resources");
    long before = live_resources();
    void *pointer;
    fail_allocation(2);
    for (int i = 1; i <= 3; i++)
        EXPECT(cuda.allocate(&pointer, 8) == (i == 2 ? CUDA_OUT_OF_MEMORY : CUDA_OK));
    EXPECT(live_resources() == before + 2);
}

/* ---- Planted bugs ---- */

static void no_context(void) {
    DO(context_set, NULL);
    allocate(8);
}

static void released_context(void) {
    DO(primary_release, 0);
    allocate(8);
}

static void stream_of_another_device(void) { append(streams[1], 1); }

static void function_of_another_device(void) {
    cuda_function_t function = toy("toy_store");
    use(1);
    launch(function, streams[1], (struct toy_arguments){host, NULL, 0});
}

static void event_of_another_device(void) {
    use(1);
    DO(event_record, event, streams[1]);
}

static void destroyed_stream(void) {
    DO(stream_destroy, second_stream);
    append(second_stream, 1);
}

static void peer_not_enabled(void) {
    char *data = allocate(8);
    use(1);
    run("toy_store", data, 1);
}

static void plain_store_to_a_peer(void) {
    void *data = map(create(0));
    use(1);
    run("toy_store_plainly", data, 1);
}

static void unregistered_host_memory(void) {
    uint64_t word;
    run("toy_store", &word, 1);
}

static void freed_memory(void) {
    char *data = allocate(8);
    DO(free, data);
    run("toy_store_plainly", data, 1);
}

static void past_the_end(void) { run("toy_store_plainly", allocate(8) + 8, 1); }

static void across_the_end(void) { run("toy_store_bulk", allocate(8), 1); }

static void misaligned_bulk_store(void) { run("toy_store_bulk", allocate(32) + 8, 1); }

static void misaligned_plain_store(void) { run("toy_store_plainly", allocate(32) + 4, 1); }

static void import_in_the_exporting_process(void) { import(export(create(0))); }

static void unmap_while_in_use(void) {
    void *flag = map(create(0));
    start("toy_announce_and_await", host, flag, 1);
    await(host);
    DO(unmap, flag, GRANULE);
    finish();
}

static void free_while_mapped(void) { DO(unreserve, map(create(0)), GRANULE); }

static void atomic_on_a_peer(void) { run("toy_add", map(create(1)), 1); }

static void atomic_on_the_host(void) { run("toy_add", host, 1); }

static void polling_a_peer(void) {
    start("toy_announce_and_await", host, map(create(1)), 1);
    finish();
}

static void allocation_in_a_capture(void) {
    capture();
    allocate(8);
}

static void wait_in_a_capture(void) {
    capture();
    finish();
}

static void event_from_outside_a_capture(void) {
    capture();
    order(second_stream, streams[0]);
}

static void event_of_an_ended_capture(void) {
    capture();
    DO(event_record, event, streams[0]);
    end_capture();
    DO(stream_wait_event, streams[0], event, 0);
}

static void unjoined_capture(void) {
    capture();
    order(streams[0], second_stream);
    append(second_stream, 1);
    end_capture();
}

static void default_stream_in_a_capture(void) {
    DO(capture_begin, second_stream, CUDA_CAPTURE_RELAXED);
    append(NULL, 1);
}

static void barrier_for_half_a_warp(void) { run("toy_misuse_barrier", NULL, 0); }

static void barrier_never_reached(void) { run("toy_misuse_barrier", NULL, 1); }

static void barrier_counts_differ(void) { run("toy_misuse_barrier", NULL, 2); }

static void barrier_splits_warps(void) { run("toy_misuse_barrier", NULL, 3); }

static void warp_operation_without_a_lane(void) { run("toy_misuse_barrier", NULL, 4); }

/* ---- Multicast objects, of devices 0 and 1 ---- */

enum { INVALID_VALUE = 1, ILLEGAL_STATE = 401, NOT_SUPPORTED = 801 };

static int try_team(cuda_allocation_t *team, size_t bytes) {
    struct cuda_multicast_properties properties = {2, bytes, CUDA_HANDLE_DESCRIPTOR, 0};
    return cuda.multicast_create(team, &properties);
}

static cuda_allocation_t team_of(int added_devices) {
    cuda_allocation_t team;
    EXPECT(try_team(&team, GRANULE) == CUDA_OK);
    for (int device = 0; device < added_devices; device++) DO(multicast_add_device, team, device);
    return team;
}

static int bind_to(cuda_allocation_t team, cuda_allocation_t memory) {
    return cuda.multicast_bind(team, 0, memory, 0, GRANULE, 0);
}

static void *multicast_address(int bound_devices) {
    cuda_allocation_t team = team_of(2);
    for (int device = 0; device < bound_devices; device++)
        EXPECT(bind_to(team, create(device)) == CUDA_OK);
    return map(team);
}

static void multicast_needs_a_switch(void) {
    int is_supported = 1;
    DO(device_attribute, &is_supported, CUDA_MULTICAST, 0);
    EXPECT(!is_supported && try_team(&(cuda_allocation_t){0}, GRANULE) == NOT_SUPPORTED);
}

static void multimem_reaches_every_device_of_the_team(void) {
    cuda_allocation_t team = team_of(2);
    void *copies[2];
    for (int device = 0; device < 2; device++) {
        cuda_allocation_t memory = create(device);
        run("toy_store", copies[device] = map(memory), 20 + device);
        EXPECT(bind_to(team, memory) == CUDA_OK);
    }
    run("toy_sum_and_multicast", map(team), true);
    EXPECT(download(copies[0]) == 41 && download(copies[1]) == 41);
}

static void *bind_and_tell(void *team) {
    EXPECT(bind_to(*(cuda_allocation_t *)team, create(0)) == CUDA_OK);
    poke(host, 1);
    return NULL;
}

static void a_bind_waits_for_the_last_device(void) {
    cuda_allocation_t team = team_of(1);
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, bind_and_tell, &team) == 0);
    usleep(20000);
    EXPECT(!peek(host));
    DO(multicast_add_device, team, 1);
    EXPECT(pthread_join(thread, NULL) == 0 && peek(host));
}

static void multicast_calls_check_their_arguments(void) {
    cuda_allocation_t team = team_of(1);
    EXPECT(try_team(&(cuda_allocation_t){0}, GRANULE / 2) == INVALID_VALUE);
    EXPECT(cuda.multicast_add_device(team, 0) == INVALID_VALUE);
    DO(multicast_add_device, team, 1);
    EXPECT(cuda.multicast_add_device(team, 2) == INVALID_VALUE);
    EXPECT(bind_to(team, create(2)) == INVALID_VALUE);
    EXPECT(cuda.multicast_bind(team, 0, create(0), 0, GRANULE / 2, 0) == INVALID_VALUE);
    EXPECT(cuda.multicast_bind(team, GRANULE, create(0), 0, GRANULE, 0) == INVALID_VALUE);
    EXPECT(admit(map(team), 2) != CUDA_OK);
}

static void binds_fail_as_on_real_machines(void) {
    cuda_allocation_t first = team_of(2), second = team_of(2), memory = create(0);
    EXPECT(bind_to(first, memory) == CUDA_SYSTEM_NOT_READY);
    EXPECT(bind_to(first, memory) == CUDA_OK);
    EXPECT(bind_to(second, memory) == CUDA_OUT_OF_MEMORY);
    DO(release, first);
    EXPECT(bind_to(second, memory) == CUDA_OK);
    setenv("SIM_MULTICAST", "illegal-bind", 1);
    EXPECT(bind_to(second, create(1)) == ILLEGAL_STATE);
}

static void plain_store_to_a_multicast_address(void) {
    run("toy_store_plainly", multicast_address(2), 1);
}

static void copy_from_a_multicast_address(void) { download(multicast_address(2)); }
static void multimem_on_plain_memory(void) { run("toy_sum_and_multicast", allocate(8), true); }
static void multimem_without_a_fence(void) {
    run("toy_sum_and_multicast", multicast_address(2), false);
}
static void multimem_on_unbound_memory(void) {
    run("toy_sum_and_multicast", multicast_address(1), true);
}

struct scenario {
    void (*run)(void);
    const char *complaint; /* NULL if the scenario is correct */
    const char *setting;
};

static void run_scenario(void **state) {
    const struct scenario *scenario = *state;
    if (access(library_path, R_OK) != 0) skip_because("the simulator is built on x86-64 only");
    int output[2], status;
    assert_int_equal(pipe(output), 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(output[1], STDERR_FILENO);
        prctl(PR_SET_DUMPABLE, 0);
        alarm(LIMIT_S);
        clearenv();
        if (scenario->setting) putenv((char *)scenario->setting);
        open_machine();
        scenario->run();
        _exit(0);
    }
    close(output[1]);
    char text[1024] = "";
    assert_true(read(output[0], text, sizeof text - 1) >= 0);
    waitpid(child, &status, 0);
    close(output[0]);
    bool aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
    if (scenario->complaint ? !aborted || !strstr(text, scenario->complaint) : status != 0)
        fail_msg("wait status %#x and output: %s", status, text);
}

#define SCENARIO(name, ...)                                                                        \
    {                                                                                              \
        name, run_scenario, NULL, NULL, &(struct scenario) { __VA_ARGS__ }                         \
    }
#define WORKS(name, setting) SCENARIO(#name, name, NULL, setting)
#define CAUGHT(name, complaint) SCENARIO("catches_" #name, name, complaint, "SIM_MULTICAST=on")

int main(int count, char **arguments) {
    snprintf(library_path, sizeof library_path, "%s/sim/libcuda.so.1", dirname(arguments[0]));
    const struct CMUnitTest tests[] = {
        WORKS(threads_cooperate, "SIM_STRESS=all"),
        WORKS(streams_are_asynchronous_and_ordered, NULL),
        WORKS(graphs_replay_and_keep_their_user_objects, NULL),
        WORKS(peer_access_can_be_one_way, "SIM_PEER_ACCESS=one-way"),
        WORKS(writes_over_a_broken_link_vanish, "SIM_PEER_ACCESS=broken"),
        WORKS(visible_devices_are_reordered, "CUDA_VISIBLE_DEVICES=3,0,1"),
        WORKS(wide_stores_tear, "SIM_STRESS=tear"),
        WORKS(only_a_fence_delivers_bulk_stores, "SIM_STRESS=late"),
        WORKS(fresh_memory_is_poisoned, "SIM_STRESS=poison"),
        WORKS(the_nth_allocation_fails, NULL),
        WORKS(multicast_needs_a_switch, NULL),
        WORKS(multimem_reaches_every_device_of_the_team, "SIM_MULTICAST=on"),
        WORKS(a_bind_waits_for_the_last_device, "SIM_MULTICAST=on"),
        WORKS(multicast_calls_check_their_arguments, "SIM_MULTICAST=on"),
        WORKS(binds_fail_as_on_real_machines, "SIM_MULTICAST=not-ready:1,taken:127"),
        CAUGHT(plain_store_to_a_multicast_address, "without a multimem instruction"),
        CAUGHT(copy_from_a_multicast_address, "only multimem instructions"),
        CAUGHT(multimem_on_plain_memory, "no multicast address"),
        CAUGHT(multimem_without_a_fence, "before any proxy fence"),
        CAUGHT(multimem_on_unbound_memory, "has bound no memory"),
        CAUGHT(no_context, "no context is current"),
        CAUGHT(released_context, "context was released"),
        CAUGHT(stream_of_another_device, "stream belongs to device 1"),
        CAUGHT(function_of_another_device, "function belongs to device 0"),
        CAUGHT(event_of_another_device, "event belongs to device 0"),
        CAUGHT(destroyed_stream, "handle was destroyed"),
        CAUGHT(peer_not_enabled, "access was not enabled"),
        CAUGHT(plain_store_to_a_peer, "access was not enabled"),
        CAUGHT(unregistered_host_memory, "unregistered"),
        CAUGHT(freed_memory, "freed"),
        CAUGHT(past_the_end, "out of bounds"),
        CAUGHT(across_the_end, "end out of bounds"),
        CAUGHT(misaligned_bulk_store, "misaligned"),
        CAUGHT(misaligned_plain_store, "misaligned"),
        CAUGHT(import_in_the_exporting_process, "process that exported it"),
        CAUGHT(unmap_while_in_use, "unmapped"),
        CAUGHT(free_while_mapped, "freed while mapped"),
        CAUGHT(atomic_on_a_peer, "atomic operation"),
        CAUGHT(atomic_on_the_host, "atomic operation"),
        CAUGHT(polling_a_peer, "polls another device"),
        CAUGHT(allocation_in_a_capture, "illegal during a capture"),
        CAUGHT(wait_in_a_capture, "being captured"),
        CAUGHT(event_from_outside_a_capture, "outside its capture"),
        CAUGHT(event_of_an_ended_capture, "capture that has ended"),
        CAUGHT(unjoined_capture, "not joined back"),
        CAUGHT(default_stream_in_a_capture, "legacy default stream is used"),
        CAUGHT(barrier_for_half_a_warp, "no barrier 0 for 48"),
        CAUGHT(barrier_never_reached, "never reach"),
        CAUGHT(barrier_counts_differ, "disagree"),
        CAUGHT(barrier_splits_warps, "parts of warps"),
        CAUGHT(warp_operation_without_a_lane, "never reach"),
    };
    return RUN_TESTS(tests);
}
