#include "core/init.h"
#include "collectives/gpu_engine.h"
#include "collectives/host_engine.h"
#include "collectives/layout.h"
#include "collectives/windows.h"
#include "core/log.h"
#include "core/resident.h"
#include "core/system.h"
#include <sched.h>
#include <string.h>

/* The settings that shape what is on the wire. */
struct agreement {
    int32_t algorithm, protocol, transports, reproducible;
    int64_t max_blocks;
    uint64_t identity; /* rank 0's holds */
};

static comm_result_t prepare(comm_t comm) {
    struct settings *settings = &comm->settings;
    COMM_TRY(settings_load(settings));
    settings->reproducible |= comm->config.reproducible != 0;
    int cap = comm->config.max_blocks;
    if (cap > 0 && (settings->max_blocks <= 0 || cap < settings->max_blocks))
        settings->max_blocks = cap;
    if (comm->gpu.context) {
        COMM_TRY(resident_acquire(&comm->gpu, &comm->kernels));
        CUDA_TRY(stream_create, &comm->stream, CUDA_STREAM_NON_BLOCKING);
    }
    return resident_allocate(&comm->gpu, sizeof *comm->journal, (void **)&comm->journal);
}

static comm_result_t join(comm_t comm, const comm_unique_id_t *id, comm_result_t local_result,
                          const struct failure *parent) {
    static struct journal unused; /* a rank that has failed runs nothing */
    if (local_result == COMM_SUCCESS)
        local_result = prepare(comm);
    else
        settings_load(&comm->settings);
    struct bootstrap_owner owner = {&comm->settings, &comm->failure,
                                    comm->journal ? comm->journal : &unused, parent};
    return bootstrap_join(&comm->peers, id, comm->rank, comm->nranks, local_result, &owner);
}

static const char *first_difference(const struct agreement *a, const struct agreement *b) {
    if (a->algorithm != b->algorithm) return "COMM_ALGO";
    if (a->protocol != b->protocol) return "COMM_PROTO";
    if (a->transports != b->transports) return "COMM_TRANSPORT";
    return a->reproducible != b->reproducible ? "COMM_REPRODUCIBLE" : NULL;
}

static comm_result_t compare_settings(comm_t comm, struct agreement *all) {
    struct settings *own = &comm->settings;
    all[comm->rank] = (struct agreement){own->algorithm,    own->protocol,   own->transports,
                                         own->reproducible, own->max_blocks, 0};
    COMM_TRY(system_random(&all[comm->rank].identity, sizeof all->identity));
    COMM_TRY(bootstrap_all_gather(comm->peers, all, sizeof *all));
    comm->identity = all[0].identity;
    for (int rank = 0; rank < comm->nranks; rank++) {
        const char *setting = first_difference(&all[0], &all[rank]);
        if (setting)
            return error_set(COMM_ERROR_USAGE,
                             "rank 0 and rank %d differ in %s, which must be the same on all ranks",
                             rank, setting);
        int cap = (int)all[rank].max_blocks;
        if (cap > 0 && (own->max_blocks <= 0 || cap < own->max_blocks)) own->max_blocks = cap;
    }
    return COMM_SUCCESS;
}

static comm_result_t agree_on_settings(comm_t comm) {
    struct agreement *all;
    COMM_TRY(SYSTEM_ALLOCATE(all, comm->nranks));
    comm_result_t result = compare_settings(comm, all);
    free(all);
    return result;
}

static comm_result_t describe_rank(comm_t comm, struct rank_facts *facts) {
    facts->host = bootstrap_host_token(&comm->settings);
    facts->process = system_process_token();
    cpu_set_t cores;
    facts->cores = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    facts->device = comm->gpu.device;
    if (!comm->gpu.context) return COMM_SUCCESS;
    facts->multiprocessors = gpu_attribute(facts->device, CUDA_MULTIPROCESSORS);
    CUDA_TRY(device_uuid, facts->uuid, facts->device);
    return CUDA_CALL(device_bus_id, facts->bus_id, sizeof facts->bus_id, facts->device);
}

static comm_result_t share_facts(comm_t comm) {
    return bootstrap_all_gather(comm->peers, comm->facts, sizeof *comm->facts);
}

/* In two rounds, since what is worth finding out depends on who the others are. */
static comm_result_t gather_facts(comm_t comm) {
    COMM_TRY(SYSTEM_ALLOCATE(comm->facts, comm->nranks));
    struct rank_facts *own = &comm->facts[comm->rank];
    COMM_TRY(describe_rank(comm, own));
    COMM_TRY(share_facts(comm));
    if (facts_worth_detecting(comm->facts, comm->nranks, &comm->settings))
        COMM_TRY(facts_detect(own, &comm->settings));
    comm->gpu.facts = own;
    comm->gpu.bind_memory = facts_bind_memory;
    if (comm->gpu.context)
        own->peer_access = p2p_query_access(comm->facts, comm->nranks, comm->rank);
    return share_facts(comm);
}

static uint64_t count_peer_access(const struct comm *comm) {
    uint64_t count = 0;
    for (int rank = 0; rank < comm->nranks; rank++)
        count += __builtin_popcountll(comm->facts[rank].peer_access);
    return count;
}

/* Plans again for as long as test transfers disprove peer access that the plan relied on. */
static comm_result_t plan_and_prove(comm_t comm) {
    for (;;) {
        struct plan *plan;
        COMM_TRY(plan_create(&plan, comm->facts, comm->nranks, &comm->settings));
        plan_destroy(comm->plan);
        comm->plan = plan;
        comm->links.me = (struct member){comm->peers, comm->plan, &comm->gpu, comm->rank};
        if (!comm->plan->on_gpu || comm->plan->largest_host == 1) return COMM_SUCCESS;
        uint64_t promised = count_peer_access(comm);
        uint64_t proven = comm->facts[comm->rank].peer_access;
        COMM_TRY(p2p_open(&comm->links.p2p, &comm->links.me, comm->stream, &proven));
        comm->facts[comm->rank].peer_access = proven;
        COMM_TRY(share_facts(comm));
        if (count_peer_access(comm) == promised) return COMM_SUCCESS;
        p2p_close(&comm->links.p2p);
    }
}

static comm_result_t start_engine(comm_t comm) {
    COMM_TRY(SYSTEM_ALLOCATE(comm->routes, layout_route_count(comm->plan)));
    layout_routes(comm->routes, comm->plan, comm->rank);
    COMM_TRY(windows_create(&comm->windows, &comm->links, comm->stream));
    COMM_TRY(comm->plan->on_gpu ? gpu_engine_create(comm) : host_engine_create(comm));
    return comm->links.network ? network_await_links(comm->links.network) : COMM_SUCCESS;
}

static void log_outcome(const struct comm *comm) {
    if (!log_enabled(LOG_INFO)) return;
    log_info(comm->rank, "libcomm %d.%d.%d, %d ranks, on %s%s", COMM_VERSION_MAJOR,
             COMM_VERSION_MINOR, COMM_VERSION_PATCH, comm->nranks,
             comm->plan->on_gpu ? "the GPU at " : "host memory", comm->facts[comm->rank].bus_id);
    plan_log(comm->plan, comm->rank);
}

static comm_result_t connect_ranks(comm_t comm, const comm_unique_id_t *id,
                                   comm_result_t local_result, const struct failure *parent) {
    COMM_TRY(join(comm, id, local_result, parent));
    COMM_TRY(agree_on_settings(comm));
    COMM_TRY(gather_facts(comm));
    COMM_TRY(plan_and_prove(comm));
    COMM_TRY(links_open(&comm->links, &comm->settings, &comm->failure));
    COMM_TRY(start_engine(comm));
    log_outcome(comm);
    return bootstrap_all_gather(comm->peers, NULL, 0);
}

comm_result_t init_communicator(comm_t comm, const comm_unique_id_t *id, comm_result_t local_result,
                                const struct failure *parent) {
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    comm_result_t result = connect_ranks(comm, id, local_result, parent);
    gpu_leave(&comm->gpu, scope);
    return result;
}
