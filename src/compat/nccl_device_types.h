/* The structs of NCCL's device API, as far as the drop-in reads or fills them. Callers' kernels
 * have NCCL's code inlined, which reads the window, the table and the device communicator.
 *
 * tests/compat/nccl_abi_test.sh compares all of it with the headers of NCCL's releases. */
#ifndef COMM_COMPAT_NCCL_DEVICE_TYPES_H
#define COMM_COMPAT_NCCL_DEVICE_TYPES_H

#include "compat/nccl_types.h"

enum {
    COMPAT_RESOURCE_UNIT_BYTES = 128, /* A resource's handle is its offset in these. */
    COMPAT_TABLE_ENTRIES = 32,
    COMPAT_NO_DISTANCE = INT_MIN
};

/* ncclTeam_t. */
struct compat_team {
    int nranks, rank, stride;
};

/* ncclWindow_vidmem, to which a ncclWindow_t points. What differs between releases is in `unused`.
 */
struct compat_window {
    void *for_host;
    char *base; /* the part of the LSA team's first rank */
    int lsa_rank, rank;
    uint32_t stride_4g;
    char unused[68];
    /* Late patches of 2.32 take each rank's distance from `base` from here, in units of 4 GiB. */
    const int *distances;
};

/* ncclDevCommWindowTable, in which ncclFindWindow looks for an address. */
struct compat_table_entry {
    void *pointer;
    size_t bytes;
    struct compat_window *window;
};

struct compat_table {
    struct compat_table_entry entries[COMPAT_TABLE_ENTRIES];
    struct compat_table *next;
};

/* ncclWaitSignalDesc_t. */
struct compat_wait {
    int count, peer, signal, context;
};

/* ncclMultimemHandle_t. */
struct compat_multimem {
    void *base;
};

/* ncclLsaBarrierHandle_t and ncclLLA2AHandle_t: a resource, and its barriers or slots. */
struct compat_resource_handle {
    uint32_t resource;
    int count;
};

/* ncclDevResourceRequirements_t. */
struct compat_resource {
    struct compat_resource *next;
    size_t bytes, alignment;
    uint32_t *handle;
    int gin_signals, gin_counters;
    uint32_t *first_gin_signal, *first_gin_counter;
};

/* ncclTeamRequirements_t. */
struct compat_team_requirement {
    struct compat_team_requirement *next;
    struct compat_team team;
    bool multimem;
    struct compat_multimem *multimem_handle;
};

/* ncclDevCommRequirements_t as of NCCL 2.32. That of 2.28 has only the fields from `resources` to
 * `gin_counters`. */
struct compat_requirements {
    struct compat_header header;
    struct compat_resource *resources;
    struct compat_team_requirement *teams;
    bool multimem;
    int barriers, lsa_barriers, rail_barriers, unused_counts[2];
    bool forces_gin;
    int gin_contexts, gin_signals, gin_counters;
    int gin_connection, gin_tuning[3], world_barriers, more_gin_tuning[3];
    bool uses_runtime_version;
    int cft_capabilities, cft_barriers;
};

/* ncclCommProperties_t as of NCCL 2.32. Zero says that a feature is absent. */
struct compat_properties {
    struct compat_header header;
    int rank, nranks, device, nvml_device;
    bool has_device_api, has_multimem;
    int gin_type, lsa_teams;
    bool has_one_sided;
    int railed_gin_type;
    uint64_t hash;
    char gin_support[72];
    size_t device_comm_bytes;
};

/* The fields that every release's ncclDevComm has in a row. */
struct compat_device_comm {
    int rank, nranks;
    uint32_t nranks_reciprocal;
    int lsa_rank, lsa_size;
    uint32_t lsa_size_reciprocal;
    struct compat_table *table;
    struct compat_window *resources;
};

/* Where ncclDevComm has its fields in a range of releases. An offset of zero means nowhere, but for
 * `common`: if that is not zero, the magic and the version come before it. */
struct compat_layout {
    unsigned first_version, last_version;
    size_t bytes, common, resource_base, resource_stride, lsa_barrier, abort_flag;
    size_t rail_resource; /* Only these releases give barriers along a rail of one without GIN. */
};

/* The first is for requirements that carry no version. */
static const struct compat_layout compat_layouts[] = {
    {22807, 22903, 200, 0, 48, 64, 120, 0, 132},
    {22907, 22907, 224, 0, 48, 64, 120, 216, 0},
    {23000, 23007, 240, 8, 56, 72, 128, 208, 0},
    {23100, 23207, 248, 8, 48, 56, 80, 168, 0},
};

#define COMPAT_KNOWN_RELEASES "2.28.7 to 2.32.7"

/* Gives NULL for an unknown release. */
static inline const struct compat_layout *compat_layout_of(unsigned version) {
    for (size_t i = 0; i < sizeof compat_layouts / sizeof *compat_layouts; i++)
        if (version >= compat_layouts[i].first_version && version <= compat_layouts[i].last_version)
            return &compat_layouts[i];
    return NULL;
}

#endif
