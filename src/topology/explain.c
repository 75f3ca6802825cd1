#include "topology/explain.h"
#include "base/log.h"

const char *explain_path(enum path path) {
    static const char *const names[] = {
        [PATH_SAME_GPU] = "same GPU",       [PATH_NVSWITCH] = "NVSwitch",
        [PATH_NVLINK] = "NVLink",           [PATH_PCIE_SWITCH] = "PCIe switch",
        [PATH_HOST_BRIDGE] = "host bridge", [PATH_ACROSS_SOCKETS] = "across sockets",
        [PATH_HOST_MEMORY] = "host memory", [PATH_NETWORK] = "network",
        [PATH_UNKNOWN] = "place unknown",
    };
    return names[path];
}

const char *explain_transport(const struct plan *plan, int a, int b) {
    enum transport transport = plan_transport(plan, a, b);
    return transport == TRANSPORT_NETWORK ? "network" : settings_transport_name(transport);
}

static bool is_one_sided(const struct plan *plan, int a, int b, enum transport transport) {
    return (plan->facts[a].denied_transports ^ plan->facts[b].denied_transports) & transport;
}

const char *explain_transport_reason(const struct plan *plan, int a, int b) {
    enum transport transport = plan_transport(plan, a, b);
    if (plan->hosts.of[a] != plan->hosts.of[b])
        return transport == TRANSPORT_P2P ? "their hosts are in one NVLink domain"
                                          : "they are on different hosts";
    if (transport == TRANSPORT_P2P) return "each can read and write the other's GPU memory";
    if (transport == TRANSPORT_NETWORK)
        return is_one_sided(plan, a, b, TRANSPORT_SHM) ? "one of them does not allow shm"
                                                       : "COMM_TRANSPORT rules out shm";
    if (!plan->on_gpu) return "they share a host's memory";
    if (is_one_sided(plan, a, b, TRANSPORT_P2P)) return "one of them does not allow p2p";
    if (!(plan_allowed_transports(plan, a, b) & TRANSPORT_P2P))
        return "COMM_TRANSPORT rules out p2p";
    if (!plan_has_peer_access(plan, a, b))
        return "their GPUs lack peer access in one direction or both";
    return "their GPUs are further apart than COMM_P2P_LEVEL allows";
}

static void log_ring(const struct plan *plan, int rank, int ring) {
    const int *order = plan_ring(plan, ring);
    int position = plan_ring_position(plan, ring, rank);
    int next = order[(position + 1) % plan->nranks];
    enum path path = plan_taken_path(plan, rank, next);
    const char *via = path == PATH_NETWORK ? plan_nic(plan, rank, ring) : explain_path(path);
    log_info(rank, "ring %d: %d -> %d -> %d, onwards by %s (%s), as %s", ring,
             order[(position + plan->nranks - 1) % plan->nranks], rank, next,
             explain_transport(plan, rank, next), via ? via : "any NIC",
             explain_transport_reason(plan, rank, next));
}

void plan_log(const struct plan *plan, int rank) {
    if (!log_enabled(LOG_INFO) || plan->nranks == 1) return;
    if (rank == 0) {
        log_info(rank, "ranks: %d, hosts: %d, rails: %d, rings: %d (%s)", plan->nranks,
                 plan->hosts.count, plan->rail_count, plan->ring_count, plan->ring_reason);
        if (plan_has_mnnvl(plan))
            log_info(rank, "NVLink joins the hosts into domains: %d, of up to %d ranks",
                     plan->domains.count, plan->domains.largest);
        log_info(rank, "%d channels with slots of %u KiB (%s)", plan->channels,
                 plan->local.slot_bytes >> 10, plan->size_reason);
        if (plan->waiting_blocks < plan->blocks)
            log_info(rank, "ranks share a GPU, so only %d of %d blocks may wait for a late rank",
                     plan->waiting_blocks, plan->blocks);
    }
    for (int ring = 0; ring < plan->ring_count; ring++) log_ring(plan, rank, ring);
    log_info(rank, "parents in the trees: %d and %d", plan->parents[0][rank],
             plan->parents[1][rank]);
}
