#include "overview.h"
#include "base/error.h"
#include "base/nccl_variables.h"
#include "base/system.h"
#include "base/types.h"
#include "device/cuda_driver.h"
#include "topology/nics.h"
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* For an export that does not say: enough not to limit the plan. */
enum { ASSUMED_MULTIPROCESSORS = 64 };

/* NVML does not tell how large a domain is. */
enum { ASSUMED_DOMAIN_GPUS = 72 };

static void format_uuid(char *text, const uint8_t *uuid) {
    text = stpcpy(text, "GPU");
    for (int i = 0; i < 16; i++)
        text +=
            sprintf(text, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", uuid[i]);
}

static comm_result_t ask_cuda(struct overview *overview, int device) {
    struct rank_facts *facts = &overview->facts[device];
    struct gpu_details *gpu = &overview->gpus[device];
    int major, minor, can_access;
    CUDA_TRY(device_name, gpu->name, sizeof gpu->name, device);
    CUDA_TRY(device_uuid, facts->uuid, device);
    CUDA_TRY(device_bus_id, facts->bus_id, sizeof facts->bus_id, device);
    CUDA_TRY(device_attribute, &gpu->multiprocessors, CUDA_MULTIPROCESSORS, device);
    CUDA_TRY(device_attribute, &major, CUDA_CAPABILITY_MAJOR, device);
    CUDA_TRY(device_attribute, &minor, CUDA_CAPABILITY_MINOR, device);
    snprintf(gpu->capability, sizeof gpu->capability, "%d.%d", major, minor);
    format_uuid(gpu->uuid, facts->uuid);
    for (int peer = 0; peer < overview->gpu_count; peer++) {
        if (peer == device) continue;
        CUDA_TRY(device_can_access_peer, &can_access, device, peer);
        facts->peer_access |= (uint64_t)(can_access != 0) << peer;
    }
    return COMM_SUCCESS;
}

/* From the devices that drivers show for a PCI function, else from the function itself. */
static const char *recorded(hwloc_obj_t device, const char *key, const char *otherwise) {
    if (!device) return otherwise;
    const char *value = hwloc_obj_get_info_by_name(device, key);
    for (hwloc_obj_t child = device->io_first_child; child && !value; child = child->next_sibling)
        value = hwloc_obj_get_info_by_name(child, key);
    return value ? value : otherwise;
}

static void ask_description(struct rank_facts *facts, struct gpu_details *gpu,
                            const struct pci_node *function) {
    hwloc_obj_t device = function->object;
    snprintf(gpu->name, sizeof gpu->name, "%s",
             recorded(device, "GPUModel", recorded(device, "PCIDevice", "NVIDIA GPU")));
    snprintf(gpu->uuid, sizeof gpu->uuid, "%s", recorded(device, "NVIDIAUUID", ""));
    gpu->multiprocessors = strtol(recorded(device, "CUDAMultiProcessors", "0"), NULL, 10);
    pci_format_address(facts->bus_id, function->address);
    facts->peer_access = UINT64_MAX;
}

/* Appends the ranks of one host. Only those of the first keep their details. */
static comm_result_t describe_host(struct overview *overview, const struct machine *machine,
                                   int *nranks) {
    bool is_first = machine == overview->machine;
    int gpus = is_first ? overview->gpu_count : MIN(machine->gpu_count, FACTS_MAX_PEERS);
    struct rank_facts *facts = &overview->facts[*nranks];
    *nranks += MAX(gpus, 1);
    facts->device = COMM_DEVICE_HOST;
    for (int i = 0; i < gpus; i++, facts++) {
        struct gpu_details *details = is_first ? &overview->gpus[i] : &(struct gpu_details){0};
        if (overview->from_cuda)
            COMM_TRY(ask_cuda(overview, i));
        else
            ask_description(facts, details, machine->gpus[i].function);
        overview->lacks_nvlinks |= !machine_describe(machine, facts, overview->from_cuda);
        const struct machine_gpu *gpu = machine_find_gpu(machine, facts->bus_id);
        details->pcie_gigabytes_s = gpu ? gpu->function->link_gigabytes_s : 0;
        facts->device = i;
        facts->multiprocessors =
            details->multiprocessors > 0 ? details->multiprocessors : ASSUMED_MULTIPROCESSORS;
    }
    return COMM_SUCCESS;
}

static comm_result_t describe_recorded_host(struct overview *overview, const char *file, int host,
                                            int *nranks) {
    struct machine *machine;
    COMM_TRY(machine_load_recorded(&machine, file, host));
    nics_judge(machine, &overview->settings);
    comm_result_t result = describe_host(overview, machine, nranks);
    machine_destroy(machine);
    return result;
}

/* Hosts beyond those that `file` records repeat them in turn. */
static comm_result_t describe_hosts(struct overview *overview, const char *file, int hosts,
                                    int *nranks) {
    int recorded_hosts = file ? overview->machine->recorded_hosts : 1, copied = 0;
    if (!hosts) hosts = recorded_hosts;
    COMM_TRY(SYSTEM_ALLOCATE(overview->facts, MAX_RANKS + FACTS_MAX_PEERS));
    struct rank_facts *facts = overview->facts;
    for (int host = 0; host < hosts; host++) {
        int first = *nranks;
        if (host == 0) {
            COMM_TRY(describe_host(overview, overview->machine, nranks));
        } else if (host < recorded_hosts) {
            COMM_TRY(describe_recorded_host(overview, file, host, nranks));
        } else {
            while (copied < first && facts[copied].host == (uint64_t)(host - recorded_hosts))
                facts[(*nranks)++] = facts[copied++];
        }
        if (*nranks > MAX_RANKS)
            return error_set(COMM_ERROR_ARGUMENT, "%d hosts make %d ranks, and the most is %d",
                             hosts, *nranks + (hosts - host - 1) * (*nranks - first), MAX_RANKS);
        for (int rank = first; rank < *nranks; rank++) {
            facts[rank].host = host;
            memcpy(facts[rank].uuid, &rank, sizeof rank);
        }
    }
    return COMM_SUCCESS;
}

/* NCCL records several hosts in one file only if they are in one domain. */
static comm_result_t join_hosts(struct overview *overview, const char *file, int nranks) {
    struct rank_facts *facts = overview->facts;
    int hosts = overview->domain_hosts;
    overview->fabric = facts->fabric;
    bool has_fabric = facts->fabric.state == FABRIC_READY;
    if (hosts > 1 && !has_fabric && !facts->nvlinks.switch_gigabytes_s)
        return error_set(COMM_ERROR_ARGUMENT,
                         "--domain-hosts needs GPUs on NVSwitches, and %s has none",
                         overview->source);
    if (!hosts)
        hosts = has_fabric ? MAX(ASSUMED_DOMAIN_GPUS / overview->gpu_count, 1)
                : file     ? overview->machine->recorded_hosts
                           : 1;
    for (struct rank_facts *own = facts; own < facts + nranks; own++) {
        bool joins = (has_fabric || own->nvlinks.switch_gigabytes_s) &&
                     overview->settings.mnnvl != TRISTATE_OFF;
        own->fabric = (struct fabric_info){.clique = own->host / hosts,
                                           .state = joins ? FABRIC_READY : FABRIC_NONE};
    }
    return COMM_SUCCESS;
}

comm_result_t overview_take(struct overview *overview, const char *file, int hosts) {
    COMM_TRY(settings_load(&overview->settings));
    settings_log(&overview->settings, NO_RANK);
    if (overview->settings.like_nccl) nccl_variables_warn(NO_RANK, nccl_variables_warnings(), 0);
    const char *description = file ? file : overview->settings.topo_file;
    overview->source = *description ? description : "this machine";
    COMM_TRY(machine_load(&overview->machine, description, !file));
    nics_judge(overview->machine, &overview->settings);
    int devices = 0;
    if (!file) COMM_TRY(cuda_load(&devices));
    overview->from_cuda = devices > 0;
    overview->gpu_count = MIN(devices ? devices : overview->machine->gpu_count, FACTS_MAX_PEERS);

    int nranks = 0;
    COMM_TRY(describe_hosts(overview, file, hosts, &nranks));
    COMM_TRY(join_hosts(overview, file, nranks));
    COMM_TRY(plan_create(&overview->plan, overview->facts, nranks, &overview->settings));
    choices_make(&overview->choices, overview->plan, &overview->settings);
    return COMM_SUCCESS;
}

void overview_release(struct overview *overview) {
    plan_destroy(overview->plan);
    free(overview->facts);
    machine_destroy(overview->machine);
}

const char *overview_nvlink_source(const struct overview *overview) {
    const struct machine *machine = overview->machine;
    if (overview->lacks_nvlinks) return "unknown";
    if (machine->nvlinks_recorded && !machine->is_partial) return "as the export records them";
    if (overview->from_cuda)
        return "as NVML reports them, or without it as the GPUs' model implies";
    if (machine->nvlinks_recorded) return "as the file records them";
    if (overview->facts[0].nvlinks.switch_gigabytes_s) return "assumed from the GPUs' model";
    return "none recorded; on the machine itself, NVML is asked";
}

static void list_stages(struct prediction *prediction, const struct plan *plan,
                        const struct work *work) {

    static const char *const before[COLLECTIVE_KINDS] = {"reduce-scatter", NULL, "reduce-scatter",
                                                         "reduce-scatter", "scatter"};
    static const char *const after[COLLECTIVE_KINDS] = {"all-gather", "all-gather", NULL, "gather",
                                                        "all-gather"};
    bool has_host_stages = algorithm_member_ranks(algorithm_of(work), plan) > 1;
    bool along_rails = has_host_stages || work->stages == STAGES_BY_RAIL;
    const char *group = along_rails ? "rail" : plan->hosts.count > 1 ? "world" : "host";
    const char *node = plan_has_mnnvl(plan) ? "node" : "host";
    struct overview_stage *stage = prediction->stages;
    if (has_host_stages && before[work->kind])
        *stage++ = (struct overview_stage){before[work->kind], node, "direct"};
    *stage++ =
        (struct overview_stage){kind_name(work->kind), group, algorithm_of(work)->pattern.name};
    if (has_host_stages && after[work->kind])
        *stage++ = (struct overview_stage){after[work->kind], node, "direct"};
    prediction->stage_count = (int)(stage - prediction->stages);
}

static void give_reason(struct prediction *prediction, const struct choices *choices,
                        enum kind kind, struct variant best) {
    bool latency_rules = 2 * choices_time_us(choices, kind, best, 0) > prediction->time_us;
    float next_us = INFINITY;
    for (int i = 0; i < 2 * algorithm_count; i++) {
        struct variant variant = {i / 2, i % 2};
        float time_us = choices_time_us(choices, kind, variant, prediction->bytes);
        if (variant.algorithm == best.algorithm || time_us >= next_us) continue;
        next_us = time_us;
        snprintf(prediction->reason, sizeof prediction->reason, "mostly %s; %s takes %.1f us",
                 latency_rules ? "steps" : "bytes", algorithms[variant.algorithm].name, time_us);
    }
}

struct prediction overview_predict(const struct overview *overview, enum kind kind,
                                   int size_index) {
    static const int powers[OVERVIEW_SIZES] = {3, 10, 14, 18, 22, 26, 30};
    struct work work = {.kind = kind, .total_bytes = UINT64_C(1) << powers[size_index]};
    choices_partition(&overview->choices, &work);
    struct variant best = {work.algorithm, work.latency};
    struct prediction prediction = {
        .bytes = work.total_bytes,
        .algorithm = algorithms[best.algorithm].name,
        .protocol = settings_protocol_name(best.latency ? PROTOCOL_LATENCY : PROTOCOL_BANDWIDTH),
        .time_us = choices_time_us(&overview->choices, kind, best, work.total_bytes),
        .reason = "the settings allow no other algorithm",
        .channels = work.channels,
        .rounds = (int)howmany(work.pieces, work.channels),
        .piece_bytes = work.piece_bytes};
    list_stages(&prediction, overview->plan, &work);
    give_reason(&prediction, &overview->choices, kind, best);
    return prediction;
}
