/* Drives libcomm and NCCL. Their functions take the same arguments, so one kind of table holds
 * either. */
#include "base/error.h"
#include "environment.h"
#include "fatal.h"
#include "library.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* With ranks on one GPU, each library gets this many blocks in all: every one must be resident. */
enum { SHARED_GPU_BLOCKS = 128, NCCL_WINDOW_SYMMETRIC = 1 };

/* X(libcomm's name without its prefix, NCCL's name, whether the peer may lack it) */
#define API_FUNCTIONS(X)                                                                           \
    X(get_version, ncclGetVersion, false)                                                          \
    X(get_error_string, ncclGetErrorString, false)                                                 \
    X(get_last_error, ncclGetLastError, false)                                                     \
    X(get_unique_id, ncclGetUniqueId, false)                                                       \
    X(init_rank, ncclCommInitRank, false)                                                          \
    X(destroy, ncclCommDestroy, false)                                                             \
    X(get_async_error, ncclCommGetAsyncError, false)                                               \
    X(group_start, ncclGroupStart, false)                                                          \
    X(group_end, ncclGroupEnd, false)                                                              \
    X(all_reduce, ncclAllReduce, false)                                                            \
    X(all_gather, ncclAllGather, false)                                                            \
    X(reduce_scatter, ncclReduceScatter, false)                                                    \
    X(broadcast, ncclBroadcast, false)                                                             \
    X(reduce, ncclReduce, false)                                                                   \
    X(send, ncclSend, false)                                                                       \
    X(recv, ncclRecv, false)                                                                       \
    X(all_to_all, ncclAlltoAll, true)                                                              \
    X(mem_alloc, ncclMemAlloc, true)                                                               \
    X(window_destroy, ncclCommWindowDeregister, true)                                              \
    X(mem_free, ncclMemFree, true)

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator
#define DECLARE(name, symbol, optional) __typeof__(comm_##name) *name;
#define OURS(name, symbol, optional) .name = comm_##name,

struct api {
    API_FUNCTIONS(DECLARE)
};

static const struct api ours = {API_FUNCTIONS(OURS)};
static struct api nccl;
static comm_result_t (*nccl_window_register)(comm_t, void *, size_t, comm_window_t *, int);
static comm_result_t (*nccl_put_signal)(const void *, size_t, comm_type_t, int, comm_window_t,
                                        size_t, int, int, unsigned, comm_t, comm_stream_t);
/* A descriptor is a count, a peer, a signal and a context. */
static comm_result_t (*nccl_wait_signal)(int, int (*)[4], comm_t, comm_stream_t);

static bool is_ours(const struct contender *contender) {
    return contender->variant->library == &library_comm;
}

static const struct api *api_of(const struct contender *contender) {
    return is_ours(contender) ? &ours : &nccl;
}

static void require(const struct contender *contender, comm_result_t result) {
    const struct api *api = api_of(contender);
    if (result != COMM_SUCCESS)
        fatal(STATUS_FAILED, "%s: %s: %s", contender->variant->name, api->get_error_string(result),
              api->get_last_error(contender->handles[0]));
}

#define API(contender, name, ...) require(contender, api_of(contender)->name(__VA_ARGS__))

static void start_group(const struct contender *contender) {
    if (contender->worker->local_ranks > 1) require(contender, api_of(contender)->group_start());
}

static void end_group(const struct contender *contender) {
    if (contender->worker->local_ranks > 1) require(contender, api_of(contender)->group_end());
}

static void load_comm(struct contender *contender) {
    int seconds = contender->worker->options->timeout_seconds;
    if (seconds > 0) environment_set_default("COMM_TIMEOUT", seconds);
}

/* NCCL refuses ranks on one GPU unless asked, and would leave most of that GPU idle. Over TCP,
 * more blocks mean more sockets, so there it keeps its own choice. The user's settings win. */
static void let_nccl_share_a_gpu(const struct contender *contender) {
    const struct worker *worker = contender->worker;
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    setenv("NCCL_RAS_ENABLE", "0", 0);
    if (worker->hosts > 1) return;
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
    if (contender->variant->hosts > 1 && !worker->options->emulated_nic_hosts) return;
    environment_set_default("NCCL_MAX_CTAS", SHARED_GPU_BLOCKS / worker->ranks_per_gpu);
    const char *most = getenv("NCCL_MAX_CTAS");
    if (most) setenv("NCCL_MIN_CTAS", most, 0);
}

static void look_up(void *library, const char *symbol, bool optional, void *function) {
    void *address = dlsym(library, symbol);
    if (!address && !optional) fatal(STATUS_FAILED, "cannot use this NCCL: %s", dlerror());
    memcpy(function, &address, sizeof address);
}

static void load_nccl(struct contender *contender) {
    if (contender->worker->ranks_per_gpu > 1) let_nccl_share_a_gpu(contender);
    void *library = dlopen(contender->worker->options->nccl_path, RTLD_NOW | RTLD_LOCAL);
    if (!library) fatal(STATUS_FAILED, "cannot load NCCL: %s. Name it with --nccl.", dlerror());
#define LOOK_UP(name, symbol, optional) look_up(library, #symbol, optional, &nccl.name);
    API_FUNCTIONS(LOOK_UP)
    look_up(library, "ncclCommWindowRegister", !contender->variant->registered,
            &nccl_window_register);
    look_up(library, "ncclPutSignal", true, &nccl_put_signal);
    look_up(library, "ncclWaitSignal", true, &nccl_wait_signal);
}

static void open_communicator(struct contender *contender) {
    struct worker *worker = contender->worker;
    int version;
    API(contender, get_version, &version);
    snprintf(contender->version, sizeof contender->version, "%d.%d.%d", version / 10000,
             version / 100 % 100, version % 100);

    comm_unique_id_t id = {{0}};
    if (worker->member->index == 0) API(contender, get_unique_id, &id);
    team_broadcast(worker->member, &id, sizeof id);
    comm_config_t config = COMM_CONFIG_INIT;
    config.memory = worker_on_gpu(worker) ? COMM_MEMORY_GPU : COMM_MEMORY_HOST;
    comm_t comms[MAX_LOCAL_RANKS];
    start_group(contender);
    for (int local = 0; local < worker->local_ranks; local++) {
        int nranks = worker->nranks, rank = worker->first_rank + local;
        worker_select(worker, local);
        require(contender, is_ours(contender)
                               ? comm_init_rank_config(&comms[local], nranks, id, rank, &config)
                               : nccl.init_rank(&comms[local], nranks, id, rank));
    }
    end_group(contender);
    for (int local = 0; local < worker->local_ranks; local++)
        contender->handles[local] = comms[local];
    if (is_ours(contender) && worker->ranks_per_gpu > 1) /* separate GPUs would pay for this */
        require(contender, introspect_detect_topology(contender->handles[0]));
}

static void close_communicator(struct contender *contender) {
    for (int local = 0; local < contender->worker->local_ranks; local++) {
        comm_t comm = contender->handles[local];
        contender->handles[local] = NULL;
        worker_select(contender->worker, local);
        API(contender, destroy, comm);
    }
}

static void register_one(struct contender *contender, int local, void *buffer, void **handle) {
    comm_t comm = contender->handles[local];
    size_t bytes = contender->worker->buffer_bytes;
    comm_window_t *window = (comm_window_t *)handle;
    if (!is_ours(contender))
        require(contender,
                nccl_window_register(comm, buffer, bytes, window, NCCL_WINDOW_SYMMETRIC));
    else if (contender->variant->has_windows)
        require(contender, comm_window_create(comm, buffer, bytes, window));
    else
        require(contender, comm_register(comm, buffer, bytes, (comm_registration_t *)handle));
}

static void release_one(struct contender *contender, int local, void *handle) {
    if (is_ours(contender) && !contender->variant->has_windows)
        require(contender, comm_deregister(contender->handles[local], handle));
    else
        API(contender, window_destroy, contender->handles[local], handle);
}

static void register_buffers(struct contender *contender) {
    struct worker *worker = contender->worker;
    if (!worker_on_gpu(worker) && device_gpu_count() > 0)
        worker_usage_error(worker, "on a machine with a GPU, only GPU buffers can be registered");
    for (int local = 0; local < worker->local_ranks; local++) {
        worker_select(worker, local);
        API(contender, mem_alloc, &contender->buffers[local].send, worker->buffer_bytes);
        API(contender, mem_alloc, &contender->buffers[local].recv, worker->buffer_bytes);
    }
    start_group(contender);
    for (int local = 0; local < worker->local_ranks; local++) {
        struct buffers *buffers = &contender->buffers[local];
        worker_select(worker, local);
        register_one(contender, local, buffers->send, &contender->registrations[local].send);
        register_one(contender, local, buffers->recv, &contender->registrations[local].recv);
    }
    end_group(contender);
}

static void release_buffers(struct contender *contender) {
    struct worker *worker = contender->worker;
    for (int local = 0; local < worker->local_ranks; local++) {
        worker_select(worker, local);
        release_one(contender, local, contender->registrations[local].send);
        release_one(contender, local, contender->registrations[local].recv);
    }
    team_barrier(worker->member);
    for (int local = 0; local < worker->local_ranks; local++) {
        worker_select(worker, local);
        API(contender, mem_free, contender->buffers[local].send);
        API(contender, mem_free, contender->buffers[local].recv);
    }
}

static bool nccl_supports(const struct call *call) {
    if (call->collective == PUT) return nccl_put_signal;
    return call->collective != ALL_TO_ALL || nccl.all_to_all;
}

static comm_result_t issue_one(const struct api *api, const struct call *call, comm_t comm,
                               comm_stream_t stream) {
    void *send = call->send, *recv = call->recv;
    size_t count = call->count;
    comm_type_t type = call->type;
    switch (call->collective) {
    case ALL_REDUCE: return api->all_reduce(send, recv, count, type, call->op, comm, stream);
    case ALL_GATHER: return api->all_gather(send, recv, count, type, comm, stream);
    case REDUCE_SCATTER:
        return api->reduce_scatter(send, recv, count, type, call->op, comm, stream);
    case BROADCAST: return api->broadcast(send, recv, count, type, call->root, comm, stream);
    case REDUCE: return api->reduce(send, recv, count, type, call->op, call->root, comm, stream);
    case ALL_TO_ALL: return api->all_to_all(send, recv, count, type, comm, stream);
    default:
        COMM_TRY(api->group_start());
        COMM_TRY(api->send(send, count, type, call_next(call), comm, stream));
        COMM_TRY(api->recv(recv, count, type, call_previous(call), comm, stream));
        return api->group_end();
    }
}

/* The lower rank of a pair puts first, and the higher answers. */
static comm_result_t issue_round_trip(const struct contender *contender, int local,
                                      const struct call *call) {
    comm_t comm = contender->handles[local];
    comm_stream_t stream = contender->worker->devices[local].stream;
    comm_window_t window = contender->registrations[local].recv;
    size_t offset = call->recv - (char *)contender->buffers[local].recv;
    int peer = call_partner(call);
    for (int step = 0; step < 2; step++) {
        if (step != (call->rank > peer))
            COMM_TRY(is_ours(contender)
                         ? comm_wait_signal(peer, 0, 1, comm, stream)
                         : nccl_wait_signal(1, &(int[]){1, peer, 0, 0}, comm, stream));
        else if (is_ours(contender))
            COMM_TRY(comm_put(call->send, call->count, call->type, peer, window, offset, 0, comm,
                              stream));
        else
            COMM_TRY(nccl_put_signal(call->send, call->count, call->type, peer, window, offset, 0,
                                     0, 0, comm, stream));
    }
    return COMM_SUCCESS;
}

static void issue(struct contender *contender, const struct call *calls) {
    start_group(contender);
    for (int local = 0; local < contender->worker->local_ranks; local++)
        require(contender,
                calls[local].collective == PUT
                    ? issue_round_trip(contender, local, &calls[local])
                    : issue_one(api_of(contender), &calls[local], contender->handles[local],
                                contender->worker->devices[local].stream));
    end_group(contender);
}

static struct prediction predict(const struct contender *contender, const struct call *call) {
    return introspect_predict(contender->handles[0], call, contender->variant->registered,
                              contender->worker->options->hop_us);
}

static void check_health(struct contender *contender) {
    for (int local = 0; local < contender->worker->local_ranks; local++) {
        comm_result_t state;
        API(contender, get_async_error, contender->handles[local], &state);
        require(contender, state);
    }
}

#define SHARED_OPERATIONS                                                                          \
    .open = open_communicator, .close = close_communicator, .register_buffers = register_buffers,  \
    .release_buffers = release_buffers, .issue = issue, .check_health = check_health

const struct library library_comm = {.name = "libcomm",
                                     .host_variable = "COMM_HOST_ID",
                                     .load = load_comm,
                                     .predict = predict,
                                     SHARED_OPERATIONS};

const struct library library_nccl = {.name = "nccl",
                                     .keeps_environment = true,
                                     .host_variable = "NCCL_HOSTID",
                                     .load = load_nccl,
                                     .supports = nccl_supports,
                                     SHARED_OPERATIONS};
