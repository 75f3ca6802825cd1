#include "topology/nics.h"
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { ASSUMED_GIGABYTES_S = 12 }; /* where neither the port nor the link tells its speed */

static float lesser_known(float a, float b) { return a > 0 && (a < b || !(b > 0)) ? a : b; }

static float speed_or_assumed(float gigabytes_s) {
    return gigabytes_s > 0 && gigabytes_s < 1000 ? MAX(gigabytes_s, 1) : ASSUMED_GIGABYTES_S;
}

/* Adds up the speeds of the ports that may be used, and says why if there is none. */
static const char *judge_ports(struct machine_nic *nic, const struct settings *settings) {
    const char *obstacle = "no port is active";
    float gigabytes_s = 0;
    for (int port = 0; port < MACHINE_MAX_PORTS; port++) {
        if (!nic->ports[port].is_active) continue;
        if (setting_list_matches(settings->ib_hca, nic->name, port + 1)) {
            obstacle = NULL;
            gigabytes_s += nic->ports[port].gigabytes_s;
        } else if (obstacle) {
            obstacle = "COMM_IB_HCA leaves it out";
        }
    }
    nic->gigabytes_s = lesser_known(gigabytes_s, nic->function->link_gigabytes_s);
    return obstacle;
}

static const char *judge(struct machine_nic *nic, const struct settings *settings) {
    const char *of_ports = judge_ports(nic, settings);
    if (nic->function->vendor == VENDOR_AMAZON) return "EFA has no reliable-connected queue pairs";
    if (nic->manages_nvswitches) return "it only manages the NVSwitches";
    if (!(settings->transports & TRANSPORT_VERBS)) return "COMM_TRANSPORT rules out verbs";
    return strlen(nic->name) >= NIC_NAME_BYTES ? "its name is too long" : of_ports;
}

/* InfiniBand and Ethernet are different fabrics, of which the slower serves storage or logins. */
void nics_judge(struct machine *machine, const struct settings *settings) {
    struct machine_nic *nics = machine->nics, *end = nics + machine->nic_count;
    float totals[2] = {0};
    for (struct machine_nic *nic = nics; nic < end; nic++) {
        nic->obstacle = judge(nic, settings);
        if (!nic->obstacle) totals[nic->is_infiniband] += speed_or_assumed(nic->gigabytes_s);
    }
    bool takes_infiniband = totals[true] >= totals[false];
    for (struct machine_nic *nic = nics; nic < end; nic++)
        if (!nic->obstacle && nic->is_infiniband != takes_infiniband)
            nic->obstacle = takes_infiniband ? "the InfiniBand ports carry at least as much"
                                             : "the RoCE ports carry more";
}

/* Orders NICs by path, then by how far up the tree the path turns, then fastest first. */
static int distance(const struct machine_gpu *gpu, const struct machine_nic *nic) {
    if (nic->obstacle) return INT_MAX;
    return ((int)path_over_pcie(gpu->place, nic->place) << 24) +
           (pci_tree_levels(gpu->function, nic->function) << 10) -
           (int)speed_or_assumed(nic->gigabytes_s);
}

/* Gives how many are nearest, and the index of the first. */
static int count_nearest(const struct machine *machine, const struct machine_gpu *gpu, int *first) {
    int count = 0, shortest = INT_MAX;
    *first = -1;
    for (int i = 0; i < machine->nic_count; i++) {
        int length = distance(gpu, &machine->nics[i]);
        if (length < shortest) shortest = length, count = 0, *first = i;
        count += length == shortest && length < INT_MAX;
    }
    return count;
}

/* A virtual machine that shows no root ports may well hide a switch. */
static enum path path_to_nic(struct place gpu, struct place nic) {
    enum path path = path_over_pcie(gpu, nic);
    return path == PATH_HOST_BRIDGE && !(gpu.root_port && nic.root_port) ? PATH_UNKNOWN : path;
}

/* aws-ofi-nccl offers a group of EFA NICs as one device, at the place of the first. Each of them
 * has a link of its own. */
static float link_limit(const struct pci_node *function) {
    return function->vendor == VENDOR_AMAZON ? 0 : function->link_gigabytes_s;
}

/* The devices of one card share its link. */
static float speed_beside_others(const struct machine *machine, const struct machine_nic *nic) {
    int sharing = 0;
    for (const struct machine_nic *other = machine->nics;
         other < machine->nics + machine->nic_count; other++)
        sharing += !other->obstacle && pci_same_card(other->function, nic->function);
    return lesser_known(nic->gigabytes_s, link_limit(nic->function) / (float)MAX(sharing, 1));
}

static void set_name(struct nearest_nics *nics, int position, const struct machine_nic *nic) {
    snprintf(nics->names[position], NIC_NAME_BYTES, "%.*s", NIC_NAME_BYTES - 1, nic->name);
}

/* Divides the NICs in order among `users`, and gives one user's share. */
static struct share { int first, count; } share_of(int nics, int index, int users) {
    int first = index * nics / users, count = (index + 1) * nics / users - first;
    return (struct share){first, MIN(MAX(count, 1), FACTS_MAX_NICS)};
}

/* GPUs that have the same nearest NICs share them, each starting at a different one. If there are
 * more than a GPU can use, as where a virtual machine hides its tree, the GPUs divide them. */
struct nearest_nics nics_nearest(const struct machine *machine, const struct machine_gpu *gpu) {
    int first, others_first, count = count_nearest(machine, gpu, &first), turn = 0, users = 1;
    if (count == 0) return (struct nearest_nics){0};
    for (const struct machine_gpu *other = machine->gpus;
         other < machine->gpus + machine->gpu_count; other++) {
        if (other == gpu || !count_nearest(machine, other, &others_first) || others_first != first)
            continue;
        turn += other < gpu;
        users++;
    }
    struct share share =
        count > FACTS_MAX_NICS ? share_of(count, turn, users) : (struct share){turn % count, count};

    const struct machine_nic *nic = &machine->nics[first];
    struct nearest_nics nearest = {.count = share.count,
                                   .path = path_to_nic(gpu->place, nic->place),
                                   .gigabytes_s =
                                       speed_or_assumed(speed_beside_others(machine, nic))};
    int shortest = distance(gpu, nic);
    for (int found = 0; found < count; nic++) {
        if (distance(gpu, nic) != shortest) continue;
        int position = (found++ + count - share.first) % count;
        if (position < nearest.count) set_name(&nearest, position, nic);
    }
    return nearest;
}

static struct nearest_nics take_share(const struct machine_nic *nics, struct share share) {
    struct nearest_nics own = {.count = share.count, .path = PATH_UNKNOWN};
    float slowest = 0;
    for (int i = 0; i < own.count; i++) {
        set_name(&own, i, &nics[share.first + i]);
        slowest = lesser_known(slowest, nics[share.first + i].gigabytes_s);
    }
    own.gigabytes_s = speed_or_assumed(slowest);
    return own;
}

static bool manages_nvswitches(const struct machine *machine, const struct pci_node *function) {
    for (int i = 0; i < machine->nic_count; i++)
        if (machine->nics[i].function == function) return machine->nics[i].manages_nvswitches;
    return false;
}

struct nearest_nics nics_nearest_offered(const struct machine *machine,
                                         const struct machine_gpu *gpu,
                                         const struct offered_nic *offered, int count, int index,
                                         int ranks) {
    struct machine_nic nics[FACTS_MAX_OFFERED_NICS];
    int kept = 0, placed = 0;
    for (const struct offered_nic *end = offered + MIN(count, FACTS_MAX_OFFERED_NICS);
         offered < end; offered++) {
        const struct pci_node *function =
            machine && offered->pci_path ? pci_tree_find_folder(&machine->tree, offered->pci_path)
                                         : NULL;
        if (offered->is_too_slow || (function && manages_nvswitches(machine, function))) continue;
        struct machine_nic *nic = &nics[kept++];
        *nic = (struct machine_nic){.function = function, .gigabytes_s = offered->gigabytes_s};
        snprintf(nic->name, sizeof nic->name, "%s", offered->name);
        if (!function) continue;
        nic->place = pci_tree_place(function);
        nic->gigabytes_s = lesser_known(nic->gigabytes_s, link_limit(function));
        placed++;
    }
    if (kept == 0) return (struct nearest_nics){0};
    if (!gpu || placed < kept) return take_share(nics, share_of(kept, index, ranks));
    struct machine with_these = *machine;
    with_these.nics = nics;
    with_these.nic_count = kept;
    return nics_nearest(&with_these, gpu);
}
