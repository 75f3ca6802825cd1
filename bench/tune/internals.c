#include "internals.h"
#include "../driver/device.h"
#include "../driver/fatal.h"
#include "base/text.h"
#include "collectives/tuning_file.h"
#include "communicator/handle_table.h"
#include "communicator/tuning_exchange.h"
#include "device/multicast.h"
#include "topology/explain.h"
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

_Static_assert((int)DEVICE_TEXT_BYTES == TUNING_NAME_BYTES &&
                   (int)LINKS_TEXT_BYTES == TUNING_NAME_BYTES &&
                   (int)PATH_TEXT_BYTES == SETTING_TEXT_BYTES &&
                   MAX_CANDIDATES >= 2 * MAX_ALGORITHMS,
               "these follow the library's limits");

static struct comm *find(comm_t handle) {
    comm_t comm;
    device_require(handle_table_find(handle, &comm));
    return comm;
}

void internals_describe_rank(comm_t comm, int rank, struct health_rank *described) {
    const struct plan *plan = find(comm)->resources.plan;
    const struct nearest_nics *nics = &plan->facts[rank].nics;
    described->host = plan->hosts.of[rank];
    described->local_index = plan->hosts.index[rank];
    described->device = plan->facts[rank].device;
    if (!plan->networked) return;
    described->nic_gigabytes_s = nics->gigabytes_s;
    for (int i = 0; i < nics->count; i++)
        text_append(described->nic, sizeof described->nic, "%s%s", i ? "+" : "", nics->names[i]);
}

static bool shares_its_gpu(const struct plan *plan, int rank) {
    return plan->facts[rank].gpu_sharers > 1;
}

/* Twins are alike in their hardware, so a pair that has fallen back to shm shows as slow. */
struct twin_group internals_describe_link(comm_t comm, struct health_link *link) {
    const struct plan *plan = find(comm)->resources.plan;
    int a = link->a, b = link->b;
    bool has_own_gpus = plan->on_gpu && !shares_its_gpu(plan, a) && !shares_its_gpu(plan, b);
    link->transport = a == b ? "copy" : explain_transport(plan, a, b);
    if (a == b) return (struct twin_group){"within a GPU", LEVEL_WITHIN_GPU, has_own_gpus, 0};
    enum path path = plan_path(plan, a, b);
    struct twin_group group = {"", LEVEL_WITHIN_HOST, has_own_gpus, 0};
    text_append(group.name, sizeof group.name, "%s", explain_path(path));
    if (path == PATH_NVLINK)
        text_append(group.name, sizeof group.name, " of %d GB/s",
                    plan_nvlink_gigabytes_s(plan, a, b));
    if (path != PATH_NETWORK) return group;
    int nics = MIN(plan->facts[a].nics.count, plan->facts[b].nics.count);
    if (nics > 1) text_append(group.name, sizeof group.name, " by %d NICs", nics);
    group.level = LEVEL_NETWORK;
    group.is_judged = true;
    return group;
}

void internals_name_device(comm_t comm, char name[DEVICE_TEXT_BYTES]) {
    device_require(tuning_exchange_name_device(&find(comm)->gpu, name));
}

/* Only COMM_WIRE_TYPE chooses a row with a wire type. */
int internals_list_candidates(struct candidate candidates[MAX_CANDIDATES]) {
    int count = 0;
    for (const struct algorithm *row = algorithms; row < algorithms + algorithm_count; row++) {
        bool is_new = !row->has_wire_type;
        for (int i = 0; i < count; i++) is_new &= strcmp(candidates[i].algorithm, row->name) != 0;
        for (int latency = 1; is_new && latency >= 0; latency--)
            candidates[count++] = (struct candidate){row->name, latency, row->uses_multicast};
    }
    return count;
}

/* Only a communicator that is to use multicast asks for it, so this takes the GPU's word. */
bool internals_can_run(comm_t handle, const struct candidate *candidate) {
    const struct comm *comm = find(handle);
    struct plan wide = tuning_widen(comm->resources.plan);
    struct rank_facts *facts = allocate_or_die(comm->nranks, sizeof *facts);
    bool has_multicast = wide.on_gpu && comm->settings.nvls != TRISTATE_OFF &&
                         !shares_its_gpu(&wide, comm->rank) &&
                         multicast_is_supported(comm->gpu.device);
    for (int rank = 0; rank < comm->nranks; rank++) {
        facts[rank] = wide.facts[rank];
        facts[rank].has_multicast = has_multicast;
    }
    wide.facts = facts;
    bool can_run = false;
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        int row = tuning_find_row(candidate->algorithm, kind);
        can_run |= row >= 0 && algorithms[row].can_run(&wide) &&
                   partition_piece_limit(&wide, (struct variant){row, candidate->latency});
    }
    free(facts);
    return can_run;
}

void internals_describe_layout(comm_t comm, struct layout *layout) {
    struct tuning_table table = tuning_describe(find(comm)->resources.plan);
    layout->hosts = table.hosts;
    layout->ranks_per_host = table.ranks_per_host;
    layout->blocks = table.blocks;
    memcpy(layout->links, table.links, sizeof layout->links);
}

comm_result_t internals_split(comm_t parent, int color, const struct tuning *tuning,
                              comm_t *child) {
    struct comm *comm = find(parent);
    struct tuning *own = comm->tuning;
    comm->tuning = (struct tuning *)tuning; /* A child only copies it. */
    comm_result_t result = comm_split(parent, color, comm->rank, child, NULL);
    comm->tuning = own;
    return result;
}

void internals_limit_blocks(comm_t comm, int blocks) {
    struct choices *choices = &find(comm)->resources.link_plan->choices;
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        for (int i = 0; i < SIZE_CLASSES; i++)
            choices->blocks[kind][i] = choices->multicast[kind][i].blocks = blocks;
}

bool internals_find_file(char path[PATH_TEXT_BYTES]) {
    struct settings settings;
    if (settings_load(&settings) != COMM_SUCCESS) fatal(STATUS_USAGE, "%s", error_message());
    return tuning_file_find(settings.tuning_file, path);
}

void internals_clear_choices(void) {
    static const char *const names[] = {"COMM_ALGO", "COMM_PROTO", "COMM_REPRODUCIBLE",
                                        "COMM_WIRE_TYPE", "COMM_LIKE_NCCL"};
    struct settings settings;
    settings_load(&settings);
    if (settings.nvls == TRISTATE_ON) unsetenv("COMM_NVLS");
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) unsetenv(names[i]);
    setenv("COMM_TUNING_FILE", "none", 1);
}

void internals_write_file(const struct tuning *tuning, const char *path) {
    if (tuning_file_write(tuning, path) != COMM_SUCCESS)
        fatal(STATUS_FAILED, "%s: %s", path, error_message());
}
