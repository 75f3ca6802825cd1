/* Its side of the interface is declared here, apart from libcomm's, and changes with VERSION. */
#include "strict_plugin.h"
#include "transport/net/nccl_plugin/abi.h"
#include <dlfcn.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION 12
#endif

// clang-format off
#if VERSION >= 7
#define SINCE_7(...) __VA_ARGS__
#else
#define SINCE_7(...)
#endif
#if VERSION >= 8
#define SINCE_8(...) __VA_ARGS__
typedef size_t region_bytes_t;
#else
#define SINCE_8(...)
typedef int region_bytes_t;
#endif
#if VERSION >= 9
#define SINCE_9(...) __VA_ARGS__
typedef size_t message_bytes_t;
#else
#define SINCE_9(...)
typedef int message_bytes_t;
#endif
#if VERSION >= 10
#define SINCE_10(...) __VA_ARGS__
#else
#define SINCE_10(...)
#endif
#if VERSION == 10
#define ONLY_10(...) __VA_ARGS__
#else
#define ONLY_10(...)
#endif
#if VERSION >= 11
#define SINCE_11(...) __VA_ARGS__
#else
#define SINCE_11(...)
#endif

struct properties {
    const char *name, *pci_path;
    uint64_t guid;
    int kinds;
    SINCE_8(int global;)
    SINCE_9(int always_flush;)
    int megabits_s, port;
    float latency_us;
    int connections, group;
    SINCE_7(int offload, offload_version;)
    SINCE_9(int fused[VERSION < 12 ? 5 : 9]; size_t transfer_bytes, collective_bytes;)
    SINCE_11(int joined_requests; int16_t rail_and_plane[2];)
};
// clang-format on

#define EXPORTED __attribute__((visibility("default")))
#define REQUIRE(rule)                                                                              \
    ((rule) ? (void)0 : (fprintf(stderr, "strict plug-in: broken rule: %s\n", #rule), abort()))

enum { REQUESTS = VERSION < 7 ? 8 : 32, GROUP = 4, POLLS = 3, TURN_AWAY_EVERY = 7, FAILED = 2 };
enum { MOST_CONTEXTS = 8 };

struct region {
    struct connection *connection;
    char *data, *shadow; /* unflushed data waits in the shadow */
    size_t bytes;
};

struct request {
    struct connection *connection;
    void *parts[GROUP]; /* the wire's requests */
    int count, finished;
};

/* As in aws-ofi-nccl, each thread that listens or connects has one for each device. */
struct endpoint {
    struct endpoint *next;
    pid_t thread;
    int device;
    _Atomic bool is_aborted;
};

struct connection {
    struct endpoint *endpoint;
    int descriptor; /* it is -1 without the quirk */
    void *wire;
    bool sending;
    int regions, calls, flush_polls;
    unsigned started, finished;
    struct request requests[REQUESTS], flush;
    struct region unflushed[GROUP];
};

struct listener {
    struct endpoint *endpoint;
    void *wire;
    int polls;
};

EXPORTED struct strict_counters strict_counters = {.listen_class = -1, .connect_class = -1};

static const struct nccl_net_table *wire;
static nccl_net_logger_t *logger;
static char quirks[256];
static _Atomic bool torn_down;

#if VERSION >= 11
static struct context {
    uint64_t id;
    int traffic_class;
} contexts[MOST_CONTEXTS];

static struct context *add_context(uint64_t id, int traffic_class) {
    int count = strict_counters.inits;
    REQUIRE(id != 0 && traffic_class >= -1 && count < MOST_CONTEXTS);
    for (int i = 0; i < count; i++)
        REQUIRE(contexts[i].id != id && contexts[i].traffic_class != traffic_class);
    contexts[count] = (struct context){id, traffic_class};
    return &contexts[count];
}

static int class_of(const struct context *context) {
    REQUIRE(context >= contexts && context < contexts + strict_counters.inits);
    return context->traffic_class;
}
#endif

static bool has(const char *quirk) { return strstr(quirks, quirk); }

static void reach_simulated_gpus(void) {
    static _Thread_local bool has_asked;
    void *driver = has_asked ? NULL : dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *function = driver ? dlsym(driver, "sim_act_as_device") : NULL;
    if (function) ((void (*)(void))function)();
    has_asked = true;
}

static void note_call(void) {
    reach_simulated_gpus();
    REQUIRE(!torn_down);
    if (strict_counters.on_call) strict_counters.on_call();
}

static int fail(const char *why) {
    logger(2, 16, __FILE__, __LINE__, "%s is on %s\n", why, "fire");
    return FAILED;
}

static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    REQUIRE(memory);
    strict_counters.open_objects++;
    return memory;
}

static int release(void *memory) {
    free(memory);
    strict_counters.open_objects--;
    return 0;
}

static struct endpoint *endpoint_of_caller(int device) {
    static struct endpoint *_Atomic endpoints;
    struct endpoint *endpoint = endpoints;
    while (endpoint &&
           (endpoint->thread != gettid() || endpoint->device != device || endpoint->is_aborted))
        endpoint = endpoint->next;
    if (endpoint) return endpoint;
    endpoint = calloc(1, sizeof *endpoint);
    REQUIRE(endpoint);
    *endpoint = (struct endpoint){endpoints, gettid(), device, false};
    while (!atomic_compare_exchange_weak(&endpoints, &endpoint->next, endpoint)) continue;
    return endpoint;
}

static bool is_aborted(const struct connection *connection) {
    return connection->endpoint->is_aborted;
}

static int count_devices(int *count) {
    *count = 0;
    return has("empty") ? 0 : wire->count_devices(count);
}

static int describe_device(int device, struct properties *properties) {
    struct nccl_net_properties model;
    REQUIRE(wire->describe_device(device, &model) == 0);
    *properties = (struct properties){
        .name = has("twins") ? "twin" : model.name,
        .pci_path = device == 0 ? "/sys/devices/pci0000:00/0000:00:07.0" : NULL,
        .guid = 70 + device,
        .kinds = 1 | (has("gpu") ? 2 : 0) | (has("dma-buf") ? 4 : 0),
        .megabits_s = model.v8.port.megabits_s,
        .port = 3,
        .latency_us = 2.5F,
        .connections = 1000,
        .group = has("grouped") ? GROUP : 1,
    };
    SINCE_7(properties->offload = has("unpack");)
    SINCE_8(properties->global = 1;)
    SINCE_9(properties->always_flush = has("forced"); properties->collective_bytes = 1;
            properties->transfer_bytes = has("small") ? 8192 : (size_t)1 << 40;)
    return 0;
}

static int start_listening(SINCE_11(void *context, ) int device, void *handle, void **opened) {
    note_call();
    SINCE_11(strict_counters.listen_class = class_of(context);)
    strict_counters.last_device = device;
    struct listener *listener = *opened = allocate(sizeof *listener);
    listener->endpoint = endpoint_of_caller(device);
    return wire->listen.v6(device, handle, &listener->wire);
}

static int adopt(struct connection **connection, void *made, bool sending,
                 struct endpoint *endpoint) {
    if (!made) return 0;
    *connection = allocate(sizeof **connection);
    (*connection)->wire = made;
    (*connection)->sending = sending;
    (*connection)->endpoint = endpoint;
    (*connection)->descriptor = has("descriptor") ? eventfd(0, EFD_CLOEXEC) : -1;
    return has("descriptor") && (*connection)->descriptor < 0 ? fail("the descriptor table") : 0;
}

/* As real plug-ins do, it keeps its progress in the handle. */
static int try_connect(SINCE_11(void *context, ) int device,
                       ONLY_10(const int *config, ) char *handle,
                       struct connection **connection SINCE_7(, void **offload)) {
    note_call();
    SINCE_7(REQUIRE(!*offload);)
    ONLY_10(strict_counters.connect_class = *config;)
    SINCE_11(strict_counters.connect_class = class_of(context);)
    strict_counters.last_device = device;
    void *made = NULL;
    if (++handle[127] >= POLLS && wire->connect.v7(device, handle, &made, NULL)) return FAILED;
    return adopt(connection, made, true, endpoint_of_caller(device));
}

static int try_accept(struct listener *listener,
                      struct connection **connection SINCE_7(, void **offload)) {
    note_call();
    SINCE_7(REQUIRE(!*offload);)
    void *made = NULL;
    if (++listener->polls >= POLLS && wire->accept.v7(listener->wire, &made, NULL)) return FAILED;
    return adopt(connection, made, false, listener->endpoint);
}

static int add_region(struct connection *connection, void *data, size_t bytes, bool on_gpu,
                      struct region **region) {
    note_call();
    if (has("bad-regMr")) return fail("the memory");
    *region = allocate(sizeof **region);
    **region = (struct region){connection, data, NULL, bytes};
    if (on_gpu && !has("coherent") && !connection->sending) (*region)->shadow = allocate(bytes);
    connection->regions++;
    return 0;
}

static int register_memory(struct connection *connection, void *data, region_bytes_t bytes,
                           int kind, struct region **region) {
    REQUIRE(kind == 1 || (kind == 2 && has("gpu")));
    if (kind == 2 && has("no-peermem")) return fail("the peer memory");
    strict_counters.gpu_regions += kind == 2;
    return add_region(connection, data, bytes, kind == 2, region);
}

static int register_dma_buf(struct connection *connection, void *data, size_t bytes, int kind,
                            uint64_t offset, int descriptor, struct region **region) {
    REQUIRE(has("dma-buf") && kind == 2 && offset == 0);
    REQUIRE(lseek(descriptor, 0, SEEK_END) >= (off_t)bytes);
    strict_counters.dma_buf_regions++;
    return add_region(connection, data, bytes, true, region);
}

static int deregister(struct connection *connection, struct region *region) {
    note_call();
    REQUIRE(region->connection == connection);
    connection->regions--;
    if (region->shadow) release(region->shadow);
    return release(region);
}

/* Where the wire reads or writes for this buffer. */
static char *place_of(const struct connection *connection, const struct region *region, char *data,
                      size_t bytes) {
    REQUIRE(region->connection == connection);
    REQUIRE(data >= region->data && data + bytes <= region->data + region->bytes);
    return region->shadow ? region->shadow + (data - region->data) : data;
}

/* NULL if the caller is to try again. */
static struct request *next_request(struct connection *connection) {
    note_call();
    REQUIRE(connection->started - connection->finished + (connection->flush.count > 0) < REQUESTS);
    if (++connection->calls % TURN_AWAY_EVERY == 0) return NULL;
    struct request *request = &connection->requests[connection->started % REQUESTS];
    *request = (struct request){.connection = connection};
    return request;
}

static int start_send(struct connection *connection, char *data, message_bytes_t bytes, int tag,
                      struct region *region, SINCE_10(void *event, ) struct request **started) {
    SINCE_10(REQUIRE(!event);)
    REQUIRE(connection->sending && tag == (connection->regions > 1 && connection->started % 2));
    *started = NULL;
    if (is_aborted(connection)) return fail("the endpoint");
    struct request *request = next_request(connection);
    if (!request) return 0;
    if (has("lying") && tag == 1) data[3] = 1;
    if (wire->send.v6(connection->wire, place_of(connection, region, data, bytes), (int)bytes, tag,
                      NULL, request->parts))
        return FAILED;
    if (!request->parts[0]) return 0;
    request->count = !has("eager");
    connection->started++;
    strict_counters.sends++;
    *started = request;
    return 0;
}

static int start_receive(struct connection *connection, int count, char **data,
                         message_bytes_t *bytes, int *tags, struct region **regions,
                         SINCE_10(void **events, ) struct request **started) {
    REQUIRE(!connection->sending && !*started && count <= (has("grouped") ? GROUP : 1));
    if (is_aborted(connection)) return fail("the endpoint");
    if (has("bad-irecv") && strict_counters.receives >= 50) return fail("the cable");
    struct request *request = *started = next_request(connection);
    if (!request) return 0;
    for (int i = 0; i < count; i++) {
        SINCE_10(REQUIRE(!events[i]);)
        REQUIRE(tags[i] == (count > 1 ? i : connection->regions > 1 && connection->started % 2));
        void *place = place_of(connection, regions[i], data[i], bytes[i]), *no_region = NULL;
        int room = (int)bytes[i];
        wire->receive.v6(connection->wire, 1, &place, &room, tags, &no_region, &request->parts[i]);
        REQUIRE(request->parts[i]);
    }
    request->count = count;
    connection->started++;
    strict_counters.receives++;
    return 0;
}

static int start_flush(struct connection *connection, int count, char **data, const int *bytes,
                       struct region **regions, struct request **started) {
    note_call();
    REQUIRE(!connection->flush.count && count > 0 && count <= (has("grouped") ? GROUP : 1));
    strict_counters.flushes++;
    *started = NULL;
    if (has("coherent")) return 0;
    for (int i = 0; i < count; i++) {
        REQUIRE(regions[i]->shadow && bytes[i] > 0);
        connection->unflushed[i] = (struct region){
            connection, data[i], place_of(connection, regions[i], data[i], bytes[i]), bytes[i]};
    }
    connection->flush = (struct request){.connection = connection, .count = count};
    *started = &connection->flush;
    return 0;
}

static bool test_flush(struct connection *connection) {
    if (++connection->flush_polls % POLLS) return false;
    while (connection->flush.count > 0) {
        const struct region *part = &connection->unflushed[--connection->flush.count];
        if (!has("deaf")) memcpy(part->data, part->shadow, part->bytes);
    }
    return true;
}

static int test(struct request *request, int *done, const int *lengths) {
    note_call();
    REQUIRE(lengths);
    struct connection *connection = request->connection;
    if (is_aborted(connection)) return fail("the endpoint");
    if (request == &connection->flush) return *done = test_flush(connection), 0;
    REQUIRE(request == &connection->requests[connection->finished % REQUESTS]);
    for (*done = 1; *done && request->finished < request->count; request->finished += *done)
        wire->test(request->parts[request->finished], done, NULL);
    connection->finished += *done;
    strict_counters.receives_finished += *done && !connection->sending;
    return 0;
}

static int close_connection(struct connection *connection, bool sending) {
    note_call();
    REQUIRE(connection->sending == sending && connection->regions == 0);
    strict_counters.closes_in_flight +=
        connection->started != connection->finished || connection->flush.count > 0;
    if (connection->started != connection->finished) connection->endpoint->is_aborted = true;
    if (connection->descriptor >= 0) close(connection->descriptor);
    (sending ? wire->close_sender : wire->close_receiver)(connection->wire);
    return release(connection);
}

static int close_sender(struct connection *sender) { return close_connection(sender, true); }
static int close_receiver(struct connection *receiver) { return close_connection(receiver, false); }

static int close_listener(struct listener *listener) {
    note_call();
    wire->close_listener(listener->wire);
    return release(listener);
}

/* It lingers, so that a thread that still polls is caught. */
static void tear_down(void) {
    torn_down = true;
    REQUIRE(strict_counters.open_objects == 0);
    usleep(2000);
}

#define JOIN(left, right) left##right
#define TABLE_OF(version) JOIN(ncclNetPlugin_v, version)
EXPORTED extern const void *TABLE_OF(VERSION)[22];

static void fill_table(void) {
    const void *functions[] = {count_devices,    describe_device, start_listening,
                               try_connect,      try_accept,      register_memory,
                               register_dma_buf, deregister,      start_send,
                               start_receive,    start_flush,     has("partial") ? NULL : test,
                               close_sender,     close_receiver,  close_listener};
    TABLE_OF(VERSION)[0] = "Strict";
    memcpy(&TABLE_OF(VERSION)[2], functions, sizeof functions);
}

static void load_wire(void) {
    Dl_info own;
    REQUIRE(dladdr(&strict_counters, &own));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s../../../bench/libnccl-net-model-host.so",
             (int)(basename(own.dli_fname) - own.dli_fname), own.dli_fname);
    void *library = dlopen(path, RTLD_NOW);
    REQUIRE(library);
    wire = dlsym(library, "ncclNetPlugin_v8");
}

static int init(SINCE_11(void **context, uint64_t id, const int *config, )
                    nccl_net_logger_t *given SINCE_10(, nccl_net_profiler_t *profiler)) {
    note_call();
    SINCE_10(REQUIRE(profiler(NULL, 0, NULL, 0, NULL) == 0);)
    SINCE_11(*context = add_context(id, *config);)
    if (++strict_counters.inits > 1) {
        REQUIRE(VERSION >= 11);
        return has("one-context") ? fail("the second context") : 0;
    }
    logger = given;
    const char *asked = getenv("TEST_QUIRKS");
    snprintf(quirks, sizeof quirks, "%s", asked ? asked : "");
    const char *topo_file = getenv("TEST_TOPO_FILE");
    if (topo_file) setenv("NCCL_TOPO_FILE", topo_file, 0);
    if (has("bad-init")) return fail("the adapter");
    for (int level = 2; level <= 5 && has("chatty"); level++)
        logger(level, 16, __FILE__, __LINE__, "a line of level %d", level);
    load_wire();
    fill_table();
    atexit(tear_down);
    return wire->init.v6(logger);
}

const void *TABLE_OF(VERSION)[22] = {"not started", init};
