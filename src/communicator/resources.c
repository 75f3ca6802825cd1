#include "communicator/resources.h"
#include "base/log.h"
#include "base/system.h"
#include "topology/slow_links.h"
#include "transport/mnnvl.h"
#include "transport/net/nccl_plugin/search.h"
#include "transport/net/verbs/port_list.h"

#include <sched.h>
#include <sys/param.h>

static void describe_cores(struct rank_facts *facts) {
    cpu_set_t cores;
    facts->cores = 1;
    facts->first_core = 0;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) return;
    facts->cores = CPU_COUNT(&cores);
    while (!CPU_ISSET(facts->first_core, &cores)) facts->first_core++;
}

static comm_result_t describe_rank(const struct resources_inputs *owner, struct rank_facts *facts) {
    facts->host = bootstrap_host_token(owner->settings);
    facts->process = system_process_token();
    describe_cores(facts);
    facts->device = owner->gpu->device;
    facts->denied_transports = owner->settings->denied_transports;
    facts->gpu_sharers = owner->gpu_sharers;
    facts->demands_mnnvl = owner->settings->mnnvl == TRISTATE_ON;
    if (!owner->gpu->context) return COMM_SUCCESS;
    facts->multiprocessors = gpu_multiprocessors(owner->gpu);
    facts->has_multicast =
        nvls_prepare(owner->settings, owner->gpu, owner->gpu_sharers, owner->view.rank);
    CUDA_TRY(device_uuid, facts->uuid, facts->device);
    return CUDA_CALL(device_bus_id, facts->bus_id, sizeof facts->bus_id, facts->device);
}

static comm_result_t share_facts(struct resources *resources,
                                 const struct resources_inputs *owner) {
    return bootstrap_all_gather(owner->peers, resources->facts, sizeof *resources->facts);
}

/* How many of the ranks before `end` are on the host of `rank`. */
static int count_on_host(const struct rank_facts *facts, int rank, int end) {
    int count = 0;
    for (int other = 0; other < end; other++) count += facts[other].host == facts[rank].host;
    return count;
}

static int list_plugin_nics(struct offered_nic *nics, const struct nccl_plugin *plugin) {
    int count = MIN(plugin->device_count, FACTS_MAX_OFFERED_NICS);
    for (int i = 0; i < count; i++) {
        const struct nccl_device *device = &plugin->devices[i];
        nics[i] =
            (struct offered_nic){device->name, device->pci_path, (float)device->megabits_s / 8000,
                                 device->takes_gpu_pointer || device->takes_dma_buf, false};
    }
    return count;
}

static int list_verbs_nics(struct offered_nic *nics, struct verbs_port_list *ports,
                           const struct resources_inputs *owner) {
    enum transport demand = nccl_search_demand(owner->settings);
    if (!(owner->settings->transports & TRANSPORT_VERBS) || (demand && demand != TRANSPORT_VERBS) ||
        verbs_port_list_open(ports, owner->settings) != COMM_SUCCESS)
        return 0;
    return verbs_port_list_offer(ports, owner->gpu->context, nics);
}

/* The plan gets the devices of the transport that this rank will try first. If one cannot start,
 * the selection of the transport reports that later. */
static void offer_nics(struct rank_facts *facts, struct verbs_port_list *ports,
                       const struct resources_inputs *owner) {
    const struct settings *settings = owner->settings;
    int rank = owner->view.rank, local_ranks = count_on_host(facts, rank, owner->view.nranks);
    bool has_own_plugin = *settings->transport_plugin && settings->transports & TRANSPORT_PLUGIN;
    if (local_ranks == owner->view.nranks || has_own_plugin) return;
    const struct nccl_plugin *plugin;
    struct offered_nic nics[FACTS_MAX_OFFERED_NICS];
    int count = nccl_search(&plugin, settings, owner->gpu, rank) == COMM_SUCCESS && plugin
                    ? list_plugin_nics(nics, plugin)
                    : list_verbs_nics(nics, ports, owner);
    slow_links_check_offered(facts, rank, nics, count);
    if (count > 0)
        facts_choose_nics(&facts[rank], nics, count, count_on_host(facts, rank, rank), local_ranks);
    else if (!*settings->topo_file && !*settings->plan_for)
        facts[rank].nics = (struct nearest_nics){0};
}

/* A plug-in may describe the machine by setting NCCL_TOPO_FILE as it starts, as aws-ofi-nccl does.
 * If it cannot start, the selection of the transport reports that later. */
static void take_plugins_topo_file(const struct rank_facts *facts,
                                   const struct resources_inputs *owner) {
    int rank = owner->view.rank, nranks = owner->view.nranks;
    const struct nccl_plugin *plugin;
    if (count_on_host(facts, rank, nranks) == nranks) return;
    nccl_search(&plugin, owner->settings, owner->gpu, rank);
    settings_take_nccl_topo_file(owner->settings);
}

/* This takes two all-gathers, since what is worth detecting depends on where the other ranks are.
 */
static comm_result_t gather_facts(struct resources *resources, struct verbs_port_list *ports,
                                  const struct resources_inputs *owner) {
    COMM_TRY(SYSTEM_ALLOCATE(resources->facts, owner->view.nranks));
    struct rank_facts *own = &resources->facts[owner->view.rank];
    COMM_TRY(describe_rank(owner, own));
    COMM_TRY(share_facts(resources, owner));
    take_plugins_topo_file(resources->facts, owner);
    if (owner->settings->plan_for[0] && owner->gpu->context)
        COMM_TRY(facts_emulate(own,
                               count_on_host(resources->facts, owner->view.rank, owner->view.rank),
                               owner->settings));
    else if (facts_worth_detecting(resources->facts, owner->view.nranks, owner->settings))
        COMM_TRY(facts_detect(own, owner->settings));
    offer_nics(resources->facts, ports, owner);
    owner->gpu->facts = own;
    owner->gpu->bind_memory = facts_bind_memory;
    if (owner->gpu->context)
        own->peer_access = p2p_query_access(resources->facts, owner->view.nranks, owner->view.rank);
    return share_facts(resources, owner);
}

static uint64_t count_peer_access(const struct plan *plan) {
    uint64_t count = 0;
    for (int rank = 0; rank < plan->nranks; rank++)
        count += __builtin_popcountll(plan->facts[rank].peer_access);
    return count;
}

static void forget_plan(struct resources *resources) {
    link_plan_destroy(resources->link_plan);
    plan_destroy(resources->plan);
    resources->link_plan = NULL;
    resources->plan = NULL;
}

/* Plans again for as long as test transfers disprove peer access that the plan relied on. */
static comm_result_t plan_and_prove(struct resources *resources,
                                    const struct resources_inputs *owner) {
    for (;;) {
        forget_plan(resources);
        COMM_TRY(
            plan_create(&resources->plan, resources->facts, owner->view.nranks, owner->settings));
        const struct plan *plan = resources->plan;
        COMM_TRY(link_plan_create(&resources->link_plan, plan, owner->settings, owner->view.rank));
        resources->links.me = (struct member){owner->peers,         plan,
                                              resources->link_plan, owner->gpu,
                                              owner->view.kernels,  owner->view.rank};
        if (!resources->plan->on_gpu || resources->plan->domains.largest == 1) return COMM_SUCCESS;
        uint64_t promised = count_peer_access(plan);
        uint64_t proven = resources->facts[owner->view.rank].peer_access;
        COMM_TRY(
            p2p_open(&resources->links.p2p, &resources->links.me, owner->view.stream, &proven));
        resources->facts[owner->view.rank].peer_access = proven;
        COMM_TRY(share_facts(resources, owner));
        bool has_passed;
        COMM_TRY(mnnvl_check_transfers(resources->facts, &resources->links.me,
                                       &resources->links.p2p, &has_passed));
        if (has_passed && count_peer_access(plan) == promised) return COMM_SUCCESS;
        p2p_close(&resources->links.p2p);
    }
}

comm_result_t resources_open_nvls(struct resources *resources, const struct voter *voter,
                                  bool is_needed) {
    comm_result_t result = nvls_open(&resources->links.nvls, &resources->links.me, voter);
    if (result == COMM_SUCCESS || is_needed) return result;
    COMM_TRY(failure_check(voter->failure));
    if (voter->rank == 0) log_warn(voter->rank, "going on without NVLS, as %s", error_message());
    nvls_close(&resources->links.nvls);
    link_plan_drop_multicast(resources->link_plan);
    return COMM_SUCCESS;
}

static comm_result_t start_engine(struct resources *resources, struct rank_view view,
                                  bool zero_copy) {
    COMM_TRY(buffer_mappings_create(&resources->mappings, &resources->links,
                                    zero_copy ? &resources->windows : NULL, view.stream,
                                    view.failure));
    windows_init(&resources->windows, &resources->links, view.stream);
    view.windows = &resources->windows;
    view.plan = resources->plan;
    view.link_plan = resources->link_plan;
    view.links = &resources->links;
    view.mappings = resources->mappings;
    return engine_create(&resources->engine, &view);
}

static comm_result_t build(struct resources *resources, struct verbs_port_list *ports,
                           const struct resources_inputs *owner) {
    struct links *links = &resources->links;
    COMM_TRY(gather_facts(resources, ports, owner));
    COMM_TRY(mnnvl_check_facts(resources->facts, owner->view.nranks, owner->view.rank));
    COMM_TRY(plan_and_prove(resources, owner));
    struct voter voter = {owner->peers, owner->view.failure, owner->view.rank, owner->view.nranks,
                          "set up multicast"};
    COMM_TRY(resources_open_nvls(resources, &voter, false));
    COMM_TRY(links_open(links, owner->settings, owner->view.failure, owner->view.journal,
                        owner->view.stream));
    COMM_TRY(start_engine(resources, owner->view, owner->settings->zero_copy));
    return links->network ? network_await_links(links->network) : COMM_SUCCESS;
}

comm_result_t resources_build(struct resources *resources, const struct resources_inputs *owner) {
    struct verbs_port_list ports = {0}; /* keeps the devices open from the plan to the links */
    comm_result_t result = build(resources, &ports, owner);
    verbs_port_list_close(&ports);
    return result;
}

void resources_disconnect(struct resources *resources) {
    async_progress_stop(&resources->progress);
    links_disconnect(&resources->links);
    buffer_mappings_withdraw(resources->mappings);
}

void resources_destroy(struct resources *resources) {
    engine_destroy(resources->engine);
    windows_free(&resources->windows);
    buffer_mappings_destroy(resources->mappings);
    links_close(&resources->links);
    forget_plan(resources);
    free(resources->facts);
}
