#include "topology/facts.h"
#include "base/error.h"
#include "base/log.h"
#include "topology/discovery.h"
#include "topology/nccl_xml.h"
#include "topology/nics.h"
#include <pthread.h>
#include <string.h>

/* The machine is kept for the life of the process, unless COMM_TOPO_FILE changes. The lock covers
 * every use. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct machine *machine;
static char machine_file[SETTING_TEXT_BYTES];
static bool has_warned_of_nvlinks;

bool facts_worth_detecting(const struct rank_facts *facts, int nranks,
                           const struct settings *settings) {
    if (settings->topo_file[0]) return true;
    for (int rank = 1; rank < nranks && facts->device != COMM_DEVICE_HOST; rank++)
        if (facts[rank].host != facts->host ||
            memcmp(facts[rank].uuid, facts->uuid, sizeof facts->uuid) != 0)
            return true;
    return false;
}

static void warn_if_file_lacks(const struct machine_gpu *gpu, const struct settings *settings,
                               const char *bus_id) {
    if (machine->is_partial && !machine->file_has_gpus) return;
    if (machine->is_partial && !(gpu && nccl_xml_has_placed(gpu->function)))
        log_warn(NO_RANK,
                 "%s: %s has no GPU at %s, so it is not applied to that GPU. Is the "
                 "file for another kind of machine?",
                 settings->topo_variable, settings->topo_file, bus_id);
    else if (!gpu)
        log_warn(NO_RANK,
                 "%s: %s has no GPU at %s, so that GPU's socket and NICs are unknown. "
                 "Export the file on this kind of machine, with lstopo --whole-io.",
                 settings->topo_variable, settings->topo_file, bus_id);
}

static void warn_of_unknown_nvlinks(const struct machine_gpu *gpu, const char *bus_id) {
    if (has_warned_of_nvlinks) return;
    has_warned_of_nvlinks = true;
    log_warn(
        NO_RANK,
        "the NVLinks of the GPU at %s (model 10de:%04x) are unknown without NVML, so it is "
        "planned as if it had none. Provide libnvidia-ml.so.1 (in a container, by the driver "
        "capability \"utility\"), or set COMM_P2P_LEVEL=host so that p2p takes any that it has.",
        bus_id, gpu->function->device);
}

static comm_result_t detect(struct rank_facts *facts, const struct settings *settings) {
    const char *file = settings->topo_file;
    if (!machine || strcmp(machine_file, file) != 0) {
        struct machine *loaded;
        comm_result_t result = machine_load(&loaded, file, true);
        if (result != COMM_SUCCESS)
            return *file ? error_set(result, "%s: %s", settings->topo_variable, error_message())
                         : result;
        machine_destroy(machine);
        machine = loaded;
        memcpy(machine_file, file, sizeof machine_file);
    }
    if (facts->device == COMM_DEVICE_HOST) return COMM_SUCCESS;
    const struct machine_gpu *gpu = machine_find_gpu(machine, facts->bus_id);
    if (*file) warn_if_file_lacks(gpu, settings, facts->bus_id);
    nics_judge(machine, settings);
    if (!machine_describe(machine, facts, true)) warn_of_unknown_nvlinks(gpu, facts->bus_id);
    if (settings->mnnvl == TRISTATE_OFF) facts->fabric.state = FABRIC_NONE;
    return COMM_SUCCESS;
}

comm_result_t facts_detect(struct rank_facts *facts, const struct settings *settings) {
    if (facts->device == COMM_DEVICE_HOST && !settings->topo_file[0]) return COMM_SUCCESS;
    pthread_mutex_lock(&lock);
    comm_result_t result = detect(facts, settings);
    pthread_mutex_unlock(&lock);
    return result;
}

static comm_result_t take_place(struct rank_facts *facts, struct machine *other, int index,
                                const struct settings *settings) {
    if (index >= other->gpu_count)
        return error_set(COMM_ERROR_ARGUMENT, "%s has %d GPUs, and a host has more ranks",
                         settings->plan_for, other->gpu_count);
    const struct machine_gpu *gpu = &other->gpus[index];
    facts->place = gpu->place;
    facts->place.numa_node = -1; /* Threads must not be bound to another machine's node. */
    facts->nvlinks = gpu->nvlinks;
    nics_judge(other, settings);
    facts->nics = nics_nearest(other, gpu);
    facts->emulated_gpus = other->gpu_count;
    return COMM_SUCCESS;
}

comm_result_t facts_emulate(struct rank_facts *facts, int index, const struct settings *settings) {
    struct machine *other = NULL;
    comm_result_t result = machine_load(&other, settings->plan_for, false);
    if (result == COMM_SUCCESS) {
        result = take_place(facts, other, index, settings);
        machine_destroy(other);
    }
    return result == COMM_SUCCESS ? result
                                  : error_set(result, "COMM_PLAN_FOR: %s", error_message());
}

void facts_choose_nics(struct rank_facts *facts, const struct offered_nic *nics, int count,
                       int local_index, int local_ranks) {
    if (count == 0) return;
    pthread_mutex_lock(&lock);
    const struct machine_gpu *gpu =
        machine && facts->place.address ? machine_find_gpu(machine, facts->bus_id) : NULL;
    facts->nics = nics_nearest_offered(machine, gpu, nics, count, local_index, local_ranks);
    pthread_mutex_unlock(&lock);
    if (!nics->is_rdma) facts->nics.gigabytes_s = 0;
}

/* NULL if the facts were not detected, or there is no choice of node. */
static hwloc_obj_t nearest_node(const struct rank_facts *facts) {
    if (!machine || !facts->place.address || facts->place.numa_node < 0 ||
        hwloc_get_nbobjs_by_type(machine->topology, HWLOC_OBJ_NUMANODE) < 2)
        return NULL;
    return hwloc_get_numanode_obj_by_os_index(machine->topology, facts->place.numa_node);
}

int facts_core_share(const struct rank_facts *facts, int nranks, int rank) {
    int sharers = 1;
    for (int other = 0; other < nranks; other++)
        sharers += other != rank && facts[other].host == facts[rank].host &&
                   facts[other].first_core == facts[rank].first_core;
    return facts[rank].cores / sharers;
}

/* Only ever narrows the thread's cores, so a launcher's or a container's binding holds. */
void facts_bind_thread(const struct rank_facts *facts) {
    pthread_mutex_lock(&lock);
    hwloc_obj_t node = nearest_node(facts);
    hwloc_cpuset_t cores = node ? hwloc_bitmap_alloc() : NULL;
    if (cores && hwloc_get_cpubind(machine->topology, cores, HWLOC_CPUBIND_THREAD) == 0 &&
        hwloc_bitmap_and(cores, cores, node->cpuset) == 0 && !hwloc_bitmap_iszero(cores))
        hwloc_set_cpubind(machine->topology, cores, HWLOC_CPUBIND_THREAD);
    hwloc_bitmap_free(cores);
    pthread_mutex_unlock(&lock);
}

/* The binding is only a preference. When the node is full or forbidden, pages come from another. */
void facts_bind_memory(const struct rank_facts *facts, void *memory, size_t bytes) {
    pthread_mutex_lock(&lock);
    hwloc_obj_t node = nearest_node(facts);
    if (node)
        hwloc_set_area_membind(machine->topology, memory, bytes, node->nodeset, HWLOC_MEMBIND_BIND,
                               HWLOC_MEMBIND_BYNODESET);
    pthread_mutex_unlock(&lock);
}
