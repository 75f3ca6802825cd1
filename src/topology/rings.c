/* Rings: each host's best cycles, cut open next to its NICs and joined host to host. */
#include "base/error.h"
#include "base/system.h"
#include "topology/cycles.h"
#include "topology/plan_steps.h"
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { MOST_RINGS_ACROSS_HOSTS = 8 };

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

static bool is_searched(const struct plan *plan, int size) {
    return plan->on_gpu && size <= CYCLES_MAX_NODES;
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
        if (own->nics.count ? has_nic(&other->nics, own->nics.names[0])
                            : plan_path(plan, ranks[i], ranks[node]) == PATH_SAME_GPU)
            return i;
    }
    return node;
}

/* Across hosts the network is the narrowest link, so there is a ring for each gateway. */
static void count_rings_across_hosts(struct plan *plan) {
    plan->rdma_gigabytes_s = plan->transports & (TRANSPORT_VERBS | TRANSPORT_PLUGIN) ? INT_MAX : 0;
    for (int host = 0; host < plan->host_count; host++) {
        const int *ranks = plan->members + plan->host_start[host];
        int size = plan_host_size(plan, host), gateways = 0, gigabytes_s = 0;
        for (int i = 0; i < size; i++) {
            const struct nearest_nics *nics = &plan->facts[ranks[i]].nics;
            if (!nics->count || !nics->gigabytes_s) plan->rdma_gigabytes_s = 0;
            if (i > 0 && (!is_searched(plan, size) || gateway_of(plan, ranks, i) != i)) continue;
            gateways++;
            gigabytes_s += nics->count * nics->gigabytes_s;
        }
        plan->ring_count = MAX(plan->ring_count, MIN(gateways, MOST_RINGS_ACROSS_HOSTS));
        plan->rdma_gigabytes_s = MIN(plan->rdma_gigabytes_s, gigabytes_s);
    }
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
    bool searched = is_searched(plan, host->size);
    struct load load = {0};
    for (int ring = 0; ring < plan->ring_count; ring++) {
        struct opening opening = {.cycle = ring};
        if (searched && plan->host_count > 1) opening = choose_opening(plan, host, &load);
        for (int step = 0; step < host->size; step++) {
            int node = searched
                           ? host->cycles.orders[opening.cycle][(opening.start + step) % host->size]
                           : step;
            *rings_chain_at(plan, ring, host->index, step) = host->ranks[node];
        }
    }
}

static void limit_nvlink_speed(struct plan *plan, int gigabytes_s) {
    if (gigabytes_s && (!plan->nvlink_gigabytes_s || gigabytes_s < plan->nvlink_gigabytes_s))
        plan->nvlink_gigabytes_s = gigabytes_s;
}

static void plan_hosts(struct plan *plan, struct host *host) {
    for (host->index = 0; host->index < plan->host_count; host->index++) {
        host->size = plan_host_size(plan, host->index);
        memcpy(host->ranks, plan->members + plan->host_start[host->index],
               host->size * sizeof(int));
        qsort_r(host->ranks, host->size, sizeof(int), rails_compare_places, (void *)plan->facts);
        if (is_searched(plan, host->size)) {
            search_host(plan, host);
            if (plan->host_count == 1) plan->ring_count = host->cycles.count;
            limit_nvlink_speed(plan, host->cycles.gigabytes_s);
        }
        limit_nvlink_speed(plan, plan->facts[host->ranks[0]].nvlinks.switch_gigabytes_s);
        lay_out_host(plan, host);
    }
}

static enum path slowest_local_step(const struct plan *plan) {
    enum path slowest = plan->on_gpu ? PATH_SAME_GPU : PATH_HOST_MEMORY;
    for (int ring = 0; ring < plan->ring_count; ring++)
        for (int i = 0; i < plan->nranks; i++) {
            const int *order = plan_ring(plan, ring);
            int a = order[i], b = order[(i + 1) % plan->nranks];
            if (a == b || plan->host_of[a] != plan->host_of[b]) continue;
            enum path path = plan_taken_path(plan, a, b);
            slowest = MAX(slowest, path);
        }
    return slowest;
}

static const char *reason_for_rings(const struct plan *plan) {
    if (plan->host_count > 1 && plan->ring_count > 1)
        return "a ring for each way to the network; each visits a host once, from NIC to NIC";
    if (plan->host_count > 1) return "the ring enters and leaves each host once";
    if (plan->local_path == PATH_NVSWITCH) return "through the switch, one ring uses every NVLink";
    if (plan->local_path == PATH_NVLINK) return "as many as the NVLinks carry, none overloaded";
    if (!plan->on_gpu || plan->local_path == PATH_SAME_GPU) return "every order is as good";
    return "the order that takes the slow paths least often";
}

comm_result_t rings_build(struct plan *plan) {
    struct host host = {0};
    plan->ring_count = 1;
    if (plan->host_count > 1) count_rings_across_hosts(plan);
    int most_rings = plan->host_count > 1 ? plan->ring_count : CYCLES_MAX;
    COMM_TRY(SYSTEM_ALLOCATE(plan->rings, most_rings * plan->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(host.ranks, plan->largest_host));
    plan_hosts(plan, &host);
    free(host.ranks);
    plan->local_path = slowest_local_step(plan);
    plan->ring_reason = reason_for_rings(plan);
    return COMM_SUCCESS;
}
