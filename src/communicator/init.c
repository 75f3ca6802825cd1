#include "communicator/init.h"
#include "base/log.h"
#include "base/system.h"
#include "communicator/identity.h"
#include "communicator/settings_exchange.h"
#include "communicator/teardown.h"
#include "communicator/tuning_exchange.h"
#include "device/resident.h"
#include "topology/explain.h"
#include "topology/slow_links.h"
#include <stdio.h>

static void apply_config(struct settings *settings, const comm_config_t *config) {
    settings->reproducible |= config->reproducible != 0;
    if (config->wire_type != COMM_WIRE_EXACT) settings->wire_type = config->wire_type;
    int cap = config->max_blocks;
    if (cap > 0 && (settings->max_blocks <= 0 || cap < settings->max_blocks))
        settings->max_blocks = cap;
    if (!*settings->network && config->network)
        snprintf(settings->network, sizeof settings->network, "%s", config->network);
    if (config->traffic_class > 0) settings->traffic_class = config->traffic_class;
}

static comm_result_t prepare(comm_t comm) {
    struct settings *settings = &comm->settings;
    COMM_TRY(settings_load(settings));
    if (settings->like_nccl) teardown_watch_exit();
    if (comm->rank == 0) settings_log(settings, comm->rank);
    apply_config(settings, &comm->config);
    if (!comm->gpu.context) settings->release_delay_ms = 0; /* the host has no stream to hold */
    if (comm->gpu.context) {
        COMM_TRY(resident_acquire(&comm->gpu, &comm->kernels));
        CUDA_TRY(stream_create, &comm->stream, CUDA_STREAM_NON_BLOCKING);
    }
    return resident_allocate(&comm->gpu, sizeof *comm->journal, (void **)&comm->journal);
}

static comm_result_t meet(comm_t comm, struct init_arguments *init, const struct failure *parent) {
    static struct journal unused; /* a rank that has failed runs nothing */
    comm_result_t local_result = error_set(init->result, "%s", init->message);
    if (local_result == COMM_SUCCESS)
        local_result = prepare(comm);
    else
        settings_load(&comm->settings);
    struct bootstrap_owner owner = {&comm->settings, &comm->failure,
                                    comm->journal ? comm->journal : &unused, parent,
                                    &init->pending_init};
    return bootstrap_join(&comm->peers, &init->id, comm->rank, comm->nranks, local_result, &owner);
}

static comm_result_t build_resources(comm_t comm) {
    struct resources_inputs owner = {{.rank = comm->rank,
                                      .nranks = comm->nranks,
                                      .comm_hash = comm->rank_table.comm_hash,
                                      .journal = comm->journal,
                                      .failure = &comm->failure,
                                      .trace = tracer_ring(comm->tracer),
                                      .gpu = &comm->gpu,
                                      .kernels = comm->kernels,
                                      .stream = comm->stream,
                                      .mixes_graphs = !comm->config.no_graph_mixing,
                                      .merges_groups = comm->settings.merges_groups},
                                     comm->peers,
                                     &comm->settings,
                                     &comm->gpu,
                                     comm->gpu_sharers};
    return resources_build(&comm->resources, &owner);
}

static void log_outcome(const struct comm *comm) {
    if (!log_enabled(LOG_INFO)) return;
    log_info(comm->rank, "libcomm %d.%d.%d, %d ranks, on %s%s", COMM_VERSION_MAJOR,
             COMM_VERSION_MINOR, COMM_VERSION_PATCH, comm->nranks,
             comm->resources.plan->on_gpu ? "the GPU at " : "host memory",
             comm->resources.facts[comm->rank].bus_id);
    if (comm->config.no_graph_mixing)
        log_info(comm->rank, "graph mixing is off, so graphs get no event nodes");
    plan_log(comm->resources.plan, comm->rank);
    if (comm->rank == 0 && comm->nranks > 1)
        choices_log(&comm->resources.link_plan->choices, comm->rank);
}

static comm_result_t connect_ranks(comm_t comm, struct init_arguments *init,
                                   const struct failure *parent) {
    COMM_TRY(meet(comm, init, parent));
    COMM_TRY(identity_exchange(comm));
    COMM_TRY(settings_exchange_run(comm));
    COMM_TRY(tuning_exchange_run(comm));
    if (*comm->settings.trace)
        COMM_TRY(tracer_open(&comm->tracer, comm->settings.trace, &comm->gpu, &comm->failure));
    COMM_TRY(build_resources(comm));
    log_outcome(comm);
    tuning_exchange_log(comm);
    slow_links_check_plan(comm->resources.plan, comm->rank);
    bootstrap_forget_cause();
    return bootstrap_all_gather(comm->peers, NULL, 0);
}

comm_result_t init_communicator(comm_t comm, struct init_arguments *init,
                                const struct failure *parent) {
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    const struct rank_table *previous = log_use_rank_table(&comm->rank_table);
    comm_result_t result = connect_ranks(comm, init, parent);
    log_use_rank_table(previous);
    gpu_leave(&comm->gpu, scope);
    return result;
}
