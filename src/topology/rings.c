/* Rings: each host's best cycles, cut open next to its NICs and joined host to host. A domain of
 * several hosts counts as one, in which every order is as good. */
#include "base/error.h"
#include "base/system.h"
#include "topology/cycles.h"
#include "topology/plan_steps.h"
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* It takes more NICs than a host has to keep up with the NVLinks of a rack. */
enum { MOST_RINGS_ACROSS_HOSTS = 8, MOST_RINGS_ACROSS_RACKS = PLAN_MAX_RAILS };

/* The host being planned. One too large to search keeps the order of `ranks`. */
struct host {
    int index, size;
    int *ranks; /* by place in the machine */
    struct host_graph graph;
    struct cycles cycles;
    int gateways[CYCLES_MAX_NODES];
};

/* A ring's course through a host: it enters a cycle at `start` and leaves from the node before. */
struct opening {
    int cycle, start;
    int entry, exit; /* gateways */
    int64_t weight;
};

/* Counts of rings. */
struct load {
    int cycles[CYCLES_MAX], entries[CYCLES_MAX_NODES], exits[CYCLES_MAX_NODES];
};

static bool is_searched(const struct plan *plan, const int *ranks, int size) {
    return plan->on_gpu && size <= CYCLES_MAX_NODES && !plan_uses_mnnvl(plan, ranks[0]);
}

static bool has_nic(const struct nearest_nics *nics, const char *name) {
    for (int i = 0; i < nics->count; i++)
        if (strcmp(nics->names[i], name) == 0) return true;
    return false;
}

/* Ranks that reach the network by the same NICs, or without any from one GPU, share a gateway. It
 * is named by the first of them. */
static int gateway_of(const struct plan *plan, const int *ranks, int node) {
    const struct rank_facts *own = &plan->facts[ranks[node]];
    for (int i = 0; i < node; i++) {
        const struct rank_facts *other = &plan->facts[ranks[i]];
        if (own->nics.count ? own->host == other->host && has_nic(&other->nics, own->nics.names[0])
                            : plan_path(plan, ranks[i], ranks[node]) == PATH_SAME_GPU)
            return i;
    }
    return node;
}

/* Also gives the speed of them all, which is zero unless every rank has an RDMA device. */
static int count_gateways(const struct plan *plan, const struct grouping *grouping, int group,
                          int *gigabytes_s) {
    const int *ranks = grouping_ranks(grouping, group);
    int size = grouping_size(grouping, group), gateways = 0;
    bool has_several = is_searched(plan, ranks, size) || plan_uses_mnnvl(plan, ranks[0]);
    bool has_rdma = plan->transports & (TRANSPORT_VERBS | TRANSPORT_PLUGIN);
    *gigabytes_s = 0;
    for (int i = 0; i < size; i++) {
        const struct nearest_nics *nics = &plan->facts[ranks[i]].nics;
        has_rdma &= nics->count && nics->gigabytes_s;
        if (i > 0 && (!has_several || gateway_of(plan, ranks, i) != i)) continue;
        gateways++;
        *gigabytes_s += nics->count * nics->gigabytes_s;
    }
    if (!has_rdma) *gigabytes_s = 0;
    return gateways;
}

/* Across domains the network is the narrowest link, so there is a ring for each gateway. */
static void count_rings_across_domains(struct plan *plan) {
    int gigabytes_s, of_rings = INT_MAX;
    plan->rdma_gigabytes_s = INT_MAX;
    for (int node = 0; node < plan->nodes.count; node++) {
        count_gateways(plan, &plan->nodes, node, &gigabytes_s);
        plan->rdma_gigabytes_s = MIN(plan->rdma_gigabytes_s, gigabytes_s);
    }
    bool has_racks = plan_has_mnnvl(plan) && plan->rdma_gigabytes_s;
    for (int domain = 0; domain < plan->domains.count; domain++) {
        int gateways = count_gateways(plan, &plan->domains, domain, &gigabytes_s);
        int rings = MIN(gateways, has_racks ? MOST_RINGS_ACROSS_RACKS : MOST_RINGS_ACROSS_HOSTS);
        plan->ring_count = MAX(plan->ring_count, rings);
        of_rings = MIN(of_rings, gigabytes_s * rings / MAX(gateways, 1));
    }
    if (has_racks) plan->ring_spread = (float)of_rings / (float)plan->rdma_gigabytes_s;
}

static void search_host(const struct plan *plan, struct host *host) {
    struct host_graph graph = {.nodes = host->size};
    for (int i = 0; i < host->size; i++) host->gateways[i] = gateway_of(plan, host->ranks, i);
    for (int i = 0; i < host->size; i++)
        for (int j = 0; j < i; j++) {
            int a = host->ranks[i], b = host->ranks[j];
            graph.paths[i][j] = graph.paths[j][i] = plan_taken_path(plan, a, b);
            if (graph.paths[i][j] == PATH_NVLINK)
                graph.gigabytes_s[i][j] = graph.gigabytes_s[j][i] =
                    plan_nvlink_gigabytes_s(plan, a, b);
        }
    if (memcmp(&graph, &host->graph, sizeof graph) == 0) return; /* like the host before */
    host->graph = graph;
    cycles_find(&host->cycles, &graph);
}

static int64_t weight_to_nic(const struct plan *plan, int rank) {
    const struct nearest_nics *nics = &plan->facts[rank].nics;
    return nics->count ? path_weight(nics->path) : 0;
}

static struct opening weigh_opening(const struct plan *plan, const struct host *host, int cycle,
                                    int start) {
    const uint8_t *order = host->cycles.orders[cycle];
    int first = order[start], last = order[(start + host->size - 1) % host->size];
    int64_t weight = weight_to_nic(plan, host->ranks[first]) +
                     weight_to_nic(plan, host->ranks[last]) -
                     path_weight(host->graph.paths[last][first]);
    return (struct opening){cycle, start, host->gateways[first], host->gateways[last], weight};
}

/* How many rings an opening would share its cycle with, and then its gateways. */
static int crowding(const struct load *load, struct opening opening) {
    return load->cycles[opening.cycle] << 8 |
           (load->entries[opening.entry] + load->exits[opening.exit]);
}

/* The best opening drops the slowest step and has NICs near both ends, but RDMA devices get equal
 * shares before all else. One that enters and leaves by one gateway leaves the others free. */
static bool is_better(const struct plan *plan, const struct load *load, struct opening a,
                      struct opening b) {
    int more_crowded = crowding(load, a) - crowding(load, b);
    if (more_crowded && (plan->rdma_gigabytes_s || a.weight == b.weight)) return more_crowded < 0;
    return a.weight != b.weight ? a.weight < b.weight : a.entry == a.exit && b.entry != b.exit;
}

static struct opening choose_opening(const struct plan *plan, const struct host *host,
                                     struct load *load) {
    struct opening best = weigh_opening(plan, host, 0, 0);
    for (int cycle = 0; cycle < host->cycles.count; cycle++)
        for (int start = 0; start < host->size; start++) {
            struct opening opening = weigh_opening(plan, host, cycle, start);
            if (is_better(plan, load, opening, best)) best = opening;
        }
    load->cycles[best.cycle]++;
    load->entries[best.entry]++;
    load->exits[best.exit]++;
    return best;
}

static void lay_out_host(const struct plan *plan, const struct host *host) {
    bool searched = is_searched(plan, host->ranks, host->size);
    struct load load = {0};
    for (int ring = 0; ring < plan->ring_count; ring++) {
        struct opening opening = {.cycle = ring};
        if (searched && plan->domains.count > 1) opening = choose_opening(plan, host, &load);
        for (int step = 0; step < host->size; step++) {
            int node = searched
                           ? host->cycles.orders[opening.cycle][(opening.start + step) % host->size]
                           : step;
            *rings_chain_at(plan, ring, host->index, step) = host->ranks[node];
        }
    }
}

/* The ranks are in the order of their NICs' names, and each ring starts further on. So the rings
 * take different NICs, and most enter and leave by two of one name, which are on one rail. */
static void lay_out_domain(const struct plan *plan, const struct host *domain) {
    qsort_r(domain->ranks, domain->size, sizeof(int), rails_compare_nics, (void *)plan->facts);
    for (int ring = 0; ring < plan->ring_count; ring++) {
        int start = 1 + ring * domain->size / plan->ring_count;
        for (int step = 0; step < domain->size; step++)
            *rings_chain_at(plan, ring, domain->index, step) =
                domain->ranks[(start + step) % domain->size];
    }
}

static void limit_nvlink_speed(struct plan *plan, int gigabytes_s) {
    if (gigabytes_s && (!plan->nvlink_gigabytes_s || gigabytes_s < plan->nvlink_gigabytes_s))
        plan->nvlink_gigabytes_s = gigabytes_s;
}

static void plan_hosts(struct plan *plan, struct host *host) {
    for (host->index = 0; host->index < plan->domains.count; host->index++) {
        host->size = grouping_size(&plan->domains, host->index);
        memcpy(host->ranks, plan->domains.members + plan->domains.start[host->index],
               host->size * sizeof(int));
        qsort_r(host->ranks, host->size, sizeof(int), rails_compare_places, (void *)plan->facts);
        if (is_searched(plan, host->ranks, host->size)) {
            search_host(plan, host);
            if (plan->domains.count == 1) plan->ring_count = host->cycles.count;
            limit_nvlink_speed(plan, host->cycles.gigabytes_s);
        }
        limit_nvlink_speed(plan, plan->facts[host->ranks[0]].nvlinks.switch_gigabytes_s);
        (plan_uses_mnnvl(plan, host->ranks[0]) ? lay_out_domain : lay_out_host)(plan, host);
    }
}

static enum path slowest_local_step(const struct plan *plan) {
    enum path slowest = plan->on_gpu ? PATH_SAME_GPU : PATH_HOST_MEMORY;
    for (int ring = 0; ring < plan->ring_count; ring++)
        for (int i = 0; i < plan->nranks; i++) {
            const int *order = plan_ring(plan, ring);
            int a = order[i], b = order[(i + 1) % plan->nranks];
            if (a == b || plan->domains.of[a] != plan->domains.of[b]) continue;
            enum path path = plan_taken_path(plan, a, b);
            slowest = MAX(slowest, path);
        }
    return slowest;
}

static const char *reason_for_rings(const struct plan *plan) {
    if (plan->domains.count > 1 && plan_has_mnnvl(plan))
        return "each visits an NVLink domain once, and takes NICs of its own";
    if (plan->domains.count > 1 && plan->ring_count > 1)
        return "a ring for each way to the network; each visits a host once, from NIC to NIC";
    if (plan->domains.count > 1) return "the ring enters and leaves each host once";
    if (plan->local_path == PATH_NVSWITCH) return "through the switch, one ring uses every NVLink";
    if (plan->local_path == PATH_NVLINK) return "as many as the NVLinks carry, none overloaded";
    if (!plan->on_gpu || plan->local_path == PATH_SAME_GPU) return "every order is as good";
    return "the order that takes the slow paths least often";
}

comm_result_t rings_build(struct plan *plan) {
    struct host host = {0};
    plan->ring_count = 1;
    plan->ring_spread = 1;
    if (plan->domains.count > 1) count_rings_across_domains(plan);
    int most_rings = plan->domains.count > 1 ? plan->ring_count : CYCLES_MAX;
    COMM_TRY(SYSTEM_ALLOCATE(plan->rings, most_rings * plan->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(host.ranks, plan->domains.largest));
    plan_hosts(plan, &host);
    free(host.ranks);
    plan->local_path = slowest_local_step(plan);
    plan->ring_reason = reason_for_rings(plan);
    return COMM_SUCCESS;
}
