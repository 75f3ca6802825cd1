/* The report for people. */
#include "base/types.h"
#include "report.h"
#include <stdio.h>
#include <sys/param.h>

/* Longer rings and trees are abridged; the JSON has them whole. */
enum { MOST_RANKS_SHOWN = 32 };

static void print_place(struct place place, float pcie_gigabytes_s) {
    if (place.socket >= 0)
        printf("socket %d", place.socket);
    else
        printf("socket unknown");
    if (place.numa_node >= 0) printf(", NUMA node %d", place.numa_node);
    if (pcie_gigabytes_s > 0) printf(", PCIe %.0f GB/s", pcie_gigabytes_s);
}

static void print_gpu(const struct overview *overview, int index) {
    const struct gpu_details *gpu = &overview->gpus[index];
    const struct rank_facts *facts = &overview->facts[index];
    printf("  %2d  %s  %s", index, facts->bus_id, gpu->name);
    if (*gpu->capability) printf(", compute capability %s", gpu->capability);
    if (gpu->multiprocessors > 0) printf(", %d multiprocessors", gpu->multiprocessors);
    printf("%s%s\n      ", *gpu->uuid ? ", " : "", gpu->uuid);
    print_place(facts->place, gpu->pcie_gigabytes_s);
    if (facts->nvlinks.switch_gigabytes_s)
        printf(", NVSwitch %u GB/s", facts->nvlinks.switch_gigabytes_s);
    if (facts->has_c2c) printf(", C2C to its processor");
    for (int peer = 0, listed = 0; peer < overview->gpu_count; peer++) {
        int gigabytes_s = plan_nvlink_gigabytes_s(overview->plan, index, peer);
        if (gigabytes_s)
            printf(", %sto %d at %d GB/s", listed++ ? "" : "NVLink ", peer, gigabytes_s);
    }
    printf("\n");
}

static void print_gpus(const struct overview *overview) {
    printf("\nGPUs (NVLinks: %s)\n", overview_nvlink_source(overview));
    for (int i = 0; i < overview->gpu_count; i++) print_gpu(overview, i);
    if (overview->lacks_nvlinks)
        printf(
            "  Warning: the NVLinks of these GPUs are unknown, so they are planned as if they had "
            "none.\n  %s\n",
            overview->from_cuda ? "NVML (libnvidia-ml.so.1) would tell."
                                : "On the machine itself NVML tells: run comm-topo there, with any "
                                  "file in COMM_TOPO_FILE.");
}

/* A cell is a path and the first letter of a transport. Each kind of cell is explained once. */
static void print_paths(const struct overview *overview) {
    static const char *const codes[PATH_NETWORK] = {"-", "NVS", "NVL", "PCI", "HB", "SOC"};
    struct {
        int a, b;
    } examples[PATH_NETWORK][TRANSPORT_NETWORK + 1] = {0};
    const struct plan *plan = overview->plan;
    printf("\nPaths and transports (peer access %s)\n    ",
           overview->from_cuda ? "as CUDA reports it; a communicator also tests it" : "is assumed");
    for (int b = 0; b < overview->gpu_count; b++) printf("%6d", b);
    for (int a = 0; a < overview->gpu_count; a++) {
        printf("\n  %2d", a);
        for (int b = 0; b < overview->gpu_count; b++) {
            enum path path = plan_path(plan, a, b);
            if (a == b) {
                printf("%6s", "-");
                continue;
            }
            printf("%4s/%c", codes[path], explain_transport(plan, a, b)[0]);
            examples[path][plan_transport(plan, a, b)].a = a;
            examples[path][plan_transport(plan, a, b)].b = b;
        }
    }
    printf("\n");
    for (int path = 0; path < PATH_NETWORK; path++)
        for (int transport = 0; transport <= TRANSPORT_NETWORK; transport++) {
            int a = examples[path][transport].a, b = examples[path][transport].b;
            if (a == b) continue;
            const char *name = explain_transport(plan, a, b);
            printf("  %3s/%c  %s, by %s: %s\n", codes[path], name[0], explain_path(path), name,
                   explain_transport_reason(plan, a, b));
        }
}

static void print_nics(const struct overview *overview) {
    printf("\nRDMA devices\n");
    int usable = 0;
    for (int i = 0; i < overview->machine->nic_count; i++) {
        const struct machine_nic *nic = &overview->machine->nics[i];
        const char *obstacle = nic->obstacle;
        printf("  %-12s %s, ", nic->name, nic->is_infiniband ? "InfiniBand" : "Ethernet");
        print_place(nic->place, nic->function->link_gigabytes_s);
        if (!obstacle && nic->gigabytes_s > 0) printf("; carries %.1f GB/s", nic->gigabytes_s);
        printf("%s%s\n", obstacle ? "; not used: " : "", obstacle ? obstacle : "");
        usable += !obstacle;
    }
    if (!usable)
        printf("  No usable one is on PCI. Hosts talk by TCP, a plug-in or a software device.\n");
    for (int gpu = 0; gpu < overview->gpu_count; gpu++) {
        const struct nearest_nics *nics = &overview->facts[gpu].nics;
        if (nics->count == 0) continue;
        printf("  GPU %d uses", gpu);
        for (int i = 0; i < nics->count; i++) printf("%s %s", i ? "," : "", nics->names[i]);
        printf(": the nearest (%s)\n", explain_path(nics->path));
    }
}

static void print_rings(const struct plan *plan) {
    printf("\nRings: %s\n", plan->ring_reason);
    for (int ring = 0; ring < plan->ring_count; ring++) {
        const int *order = plan_ring(plan, ring);
        printf("  %2d:", ring);
        for (int i = 0; i < MIN(plan->nranks, MOST_RANKS_SHOWN); i++) {
            int rank = order[i], next = order[(i + 1) % plan->nranks];
            const char *nic = plan_nic(plan, rank, ring);
            printf(" %d", rank);
            if (plan->domains.of[rank] != plan->domains.of[next])
                printf(" [%s]", nic ? nic : "network");
        }
        printf("%s\n", plan->nranks > MOST_RANKS_SHOWN ? " ..." : "");
    }
    printf("  Blocks: %d (%s). Channels: %d. Slots: %u KiB.\n", plan->blocks, plan->size_reason,
           plan->channels, plan->local.slot_bytes >> 10);
}

// NOLINTNEXTLINE(misc-no-recursion): at most MOST_RANKS_SHOWN deep
static void print_children(const int *parents, int nranks, int parent) {
    int count = 0;
    for (int rank = 0; rank < nranks; rank++) {
        if (parents[rank] != parent) continue;
        printf("%s%d", count++ || parent < 0 ? " " : "(", rank);
        print_children(parents, nranks, rank);
    }
    if (count && parent >= 0) printf(")");
}

static void print_trees(const struct plan *plan) {
    printf("\nTrees: %s\n", plan->tree_reason);
    for (int tree = 0; tree < 2; tree++) {
        const int *parents = plan->parents[tree];
        int root = 0, depth = 0;
        for (int rank = 0; rank < plan->nranks; rank++) {
            int steps = 0;
            for (root = rank; parents[root] >= 0; root = parents[root]) steps++;
            depth = MAX(depth, steps);
        }
        printf("  %2d: depth %d, from", tree, depth);
        if (plan->nranks <= MOST_RANKS_SHOWN)
            print_children(parents, plan->nranks, -1);
        else
            printf(" %d", root);
        printf("\n");
    }
}

static void print_fabric(const struct fabric_info *fabric) {
    if (fabric->state == FABRIC_NONE) return;
    printf("\nNVLink between hosts: ");
    if (fabric->state != FABRIC_READY) {
        printf("%s\n", fabric->state == FABRIC_PENDING ? "GPU 0 has not joined its fabric"
                                                       : "unknown without NVML");
        return;
    }
    printf("cluster ");
    for (size_t i = 0; i < sizeof fabric->cluster; i++) printf("%02x", fabric->cluster[i]);
    printf(", clique %u. Hosts that have the same are in one domain.\n", fabric->clique);
}

static void print_domains(const struct plan *plan) {
    if (!plan_has_mnnvl(plan)) return;
    const struct grouping *domains = &plan->domains;
    printf("\nNVLink domains: %d. Their ranks use p2p across hosts, once init's test transfers "
           "have passed.\n",
           domains->count);
    for (int domain = 0; domain < MIN(domains->count, MOST_RANKS_SHOWN); domain++) {
        const int *ranks = grouping_ranks(domains, domain);
        int size = grouping_size(domains, domain);
        printf("  %2d: %d ranks, on hosts", domain, size);
        for (int i = 0; i < size; i++)
            if (plan->hosts.index[ranks[i]] == 0) printf(" %d", plan->hosts.of[ranks[i]]);
        printf("\n");
    }
    if (domains->count > MOST_RANKS_SHOWN) printf("  ...\n");
    if (plan->nodes.count > 1)
        printf("  Stages run within %d nodes of up to %d ranks.\n", plan->nodes.count,
               plan->nodes.largest);
}

static void print_rails(const struct plan *plan) {
    if (plan->nodes.count == 1) return;
    if (plan->rail_count)
        printf("\nRails: one rank of each %s; hierarchical collectives keep to them\n",
               plan_has_mnnvl(plan) ? "node" : "host");
    else
        printf("\nRails: none, so collectives run over all ranks at once\n");
    for (int rail = 0; rail < plan->rail_count; rail++) {
        const char *nic = plan_nic(plan, plan->rails[rail], 0);
        printf("  %2d [%s]:", rail, plan->domains.count == 1 ? "NVLink" : nic ? nic : "network");
        for (int host = 0; host < MIN(plan->nodes.count, MOST_RANKS_SHOWN / 2); host++)
            printf(" %d", plan->rails[host * plan->rail_count + rail]);
        printf("%s\n", plan->nodes.count > MOST_RANKS_SHOWN / 2 ? " ..." : "");
    }
}

static void print_stages(const struct prediction *row) {
    printf("%15s", "");
    for (const struct overview_stage *stage = row->stages; stage < row->stages + row->stage_count;
         stage++)
        printf("%s%s %s (%s)", stage == row->stages ? "" : ", then ", stage->group, stage->does,
               stage->pattern);
    printf("\n");
}

static void print_predictions(const struct overview *overview) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
    printf("\nAlgorithms, with times that a model predicts\n");
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        printf("  %s\n", kind_name(kind));
        for (int size = 0; size < OVERVIEW_SIZES; size++) {
            struct prediction row = overview_predict(overview, kind, size);
            int unit = __builtin_ctzll(row.bytes) / 10;
            printf("  %5d %-3s  %-21s  %-9s %10.1f us  %s\n", (int)(row.bytes >> 10 * unit),
                   units[unit], row.algorithm, row.protocol, row.time_us, row.reason);
            if (row.stage_count > 1) print_stages(&row);
        }
    }
}

void report_text(const struct overview *overview) {
    const struct plan *plan = overview->plan;
    printf("Machine: %s\nGPUs on a host: %d. Hosts: %d. Ranks: %d.\n", overview->source,
           overview->gpu_count, plan->hosts.count, plan->nranks);
    if (overview->gpu_count > 0)
        print_gpus(overview);
    else
        printf("No NVIDIA GPU is listed, so a host gets one rank in host memory. %s\n",
               overview->machine->is_partial
                   ? "The file names none by its class; on the machine itself, COMM_TOPO_FILE "
                     "applies it to those that are found."
                   : "An export lists GPUs if made with lstopo --whole-io.");
    if (overview->gpu_count > 1) print_paths(overview);
    print_nics(overview);
    print_fabric(&overview->fabric);
    if (plan->nranks == 1) {
        printf("\nOne rank only copies. Use --hosts N to see the plan for several.\n");
        return;
    }
    print_domains(plan);
    print_rails(plan);
    print_rings(plan);
    print_trees(plan);
    print_predictions(overview);
}
