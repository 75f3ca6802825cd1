#include "topology/plan_paths.h"
#include <string.h>
#include <sys/param.h>

static int nvlink_towards(const struct rank_facts *from, const struct rank_facts *to) {
    for (int i = 0; i < FACTS_MAX_NVLINK_PEERS; i++)
        if (from->nvlinks.peers[i].address == to->place.address)
            return from->nvlinks.peers[i].gigabytes_s;
    return 0;
}

/* One end is enough to tell, since the other may lack NVML. */
int plan_nvlink_gigabytes_s(const struct plan *plan, int a, int b) {
    int there = nvlink_towards(&plan->facts[a], &plan->facts[b]);
    int back = nvlink_towards(&plan->facts[b], &plan->facts[a]);
    return MAX(there, back);
}

enum path plan_path(const struct plan *plan, int a, int b) {
    const struct rank_facts *first = &plan->facts[a], *second = &plan->facts[b];
    if (plan->domains.of[a] != plan->domains.of[b]) return PATH_NETWORK;
    if (!plan->on_gpu) return PATH_HOST_MEMORY;
    if (!first->emulated_gpus && memcmp(first->uuid, second->uuid, sizeof first->uuid) == 0)
        return PATH_SAME_GPU;
    if (plan_uses_mnnvl(plan, a)) return PATH_NVSWITCH;
    if (first->place.address == second->place.address) return PATH_HOST_BRIDGE; /* MIG instances */
    if (first->nvlinks.switch_gigabytes_s && second->nvlinks.switch_gigabytes_s)
        return PATH_NVSWITCH;
    if (plan_nvlink_gigabytes_s(plan, a, b)) return PATH_NVLINK;
    return path_over_pcie(first->place, second->place);
}

static bool can_write(const struct plan *plan, int writer, int owner) {
    int bit = plan->hosts.index[owner];
    return bit < FACTS_MAX_PEERS && (plan->facts[writer].peer_access >> bit & 1);
}

bool plan_has_peer_access(const struct plan *plan, int a, int b) {
    return can_write(plan, a, b) && can_write(plan, b, a);
}

/* Processors pass writes between PCIe devices on more slowly than they take them into memory. GPUs
 * that have no place on PCIe are given the benefit of the doubt. */
static bool is_too_far_for_p2p(const struct plan *plan, int a, int b) {
    static const enum path farthest[] = {[P2P_LEVEL_NVLINK] = PATH_NVLINK,
                                         [P2P_LEVEL_SWITCH] = PATH_PCIE_SWITCH,
                                         [P2P_LEVEL_SOCKET] = PATH_HOST_BRIDGE,
                                         [P2P_LEVEL_HOST] = PATH_ACROSS_SOCKETS};
    const struct rank_facts *first = &plan->facts[a], *second = &plan->facts[b];
    if (memcmp(first->uuid, second->uuid, sizeof first->uuid) == 0) return false;
    enum path path = plan_path(plan, a, b);
    if (!first->is_placed || !second->is_placed) path = MIN(path, PATH_PCIE_SWITCH);
    return path > farthest[plan->p2p_level];
}

enum transport plan_transport(const struct plan *plan, int a, int b) {
    if (plan->domains.of[a] != plan->domains.of[b]) return TRANSPORT_NETWORK;
    if (plan_uses_mnnvl(plan, a)) return TRANSPORT_P2P;
    int allowed = plan_allowed_transports(plan, a, b);
    bool allows_shm = allowed & TRANSPORT_SHM;
    if (plan->on_gpu && (allowed & TRANSPORT_P2P) && plan_has_peer_access(plan, a, b) &&
        !(allows_shm && is_too_far_for_p2p(plan, a, b)))
        return TRANSPORT_P2P;
    return allows_shm ? TRANSPORT_SHM : TRANSPORT_NETWORK;
}

enum path plan_taken_path(const struct plan *plan, int a, int b) {
    enum transport transport = plan_transport(plan, a, b);
    if (transport == TRANSPORT_NETWORK) return PATH_NETWORK;
    if (transport == TRANSPORT_P2P || !plan->on_gpu) return plan_path(plan, a, b);
    enum path through_host = path_over_pcie(plan->facts[a].place, plan->facts[b].place);
    return MAX(through_host, PATH_HOST_BRIDGE);
}

static int common_multiple(int a, int b) {
    int multiple = a;
    while (multiple % b) multiple += a;
    return multiple;
}

/* Channels take the NICs in turn, and skip one whenever rings and NICs have both come round. */
const char *plan_nic(const struct plan *plan, int rank, int channel) {
    const struct nearest_nics *nics = &plan->facts[rank].nics;
    if (!nics->count) return NULL;
    return nics
        ->names[(channel + channel / common_multiple(plan->ring_count, nics->count)) % nics->count];
}

bool plan_have_same_nic(const struct plan *plan, int a, int b, int channel) {
    const char *first = plan_nic(plan, a, channel), *second = plan_nic(plan, b, channel);
    return !first || !second || strcmp(first, second) == 0;
}
