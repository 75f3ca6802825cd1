/* NCCL's device communicators, their requirements, and the properties that tell of them. */
#include "compat/config.h"
#include "compat/deferred.h"
#include "compat/errors.h"
#include "compat/nccl_api.h"
#include "compat/windows.h"
#include <string.h>
#include <sys/param.h>

/* ---- Resources ---- */

static comm_result_t require(const char *call, bool counts_are_valid, size_t bytes,
                             struct compat_resource_handle *handle, int count,
                             struct compat_resource *resource) {
    if (!handle || !resource) return compat_null(call, "handle or requirement");
    if (!counts_are_valid) return compat_fail(COMM_ERROR_ARGUMENT, "%s: a count is negative", call);
    handle->count = count;
    *resource = (struct compat_resource){.bytes = bytes, .alignment = 16};
    resource->handle = &handle->resource;
    return COMM_SUCCESS;
}

/* A barrier has two epochs, a counter for multimem, and a counter for each rank. */
comm_result_t ncclLsaBarrierCreateRequirement(struct compat_team team, int barriers,
                                              struct compat_resource_handle *handle,
                                              struct compat_resource *resource) {
    size_t bytes = (size_t)barriers * (3 + (size_t)team.nranks) * sizeof(uint32_t);
    return require(__func__, barriers >= 0 && team.nranks >= 0, bytes, handle, barriers, resource);
}

/* A slot carries 8 bytes of an element. */
int ncclLLA2ACalcSlots(int elements, int element_bytes) {
    return elements * ((element_bytes + 7) / 8);
}

/* A block has a line of 16 bytes for its epoch, and two for each slot. */
comm_result_t ncclLLA2ACreateRequirement(int blocks, int slots,
                                         struct compat_resource_handle *handle,
                                         struct compat_resource *resource) {
    size_t bytes = (size_t)blocks * (1 + 2 * (size_t)slots) * 16;
    return require(__func__, blocks >= 0 && slots >= 0, bytes, handle, slots, resource);
}

/* ---- Creating a device communicator ---- */

/* NCCL zeroes whole pages of resources, and NCCL EP counts on that: with more than 17 blocks, it
 * uses more barriers than it has asked for. */
enum { RESOURCE_PAGE_BYTES = 2 << 20 };

struct creation {
    struct registered start;
    const struct compat_layout *layout;
    unsigned version;
    size_t resource_bytes;
    struct compat_resource_handle lsa_barrier;
    uint32_t rail_resource;
    char *device_comm;
};

/* Where later releases have their magic, which is odd, 2.28 has a pointer. */
static comm_result_t read_requirements(const void *theirs, struct compat_requirements *ours,
                                       const struct compat_layout **layout) {
    memcpy(&ours->header, theirs, sizeof ours->header);
    if (ours->header.magic != COMPAT_MAGIC && (!ours->header.size || ours->header.size >= 4096)) {
        size_t start = offsetof(struct compat_requirements, resources);
        memcpy((char *)ours + start, theirs,
               offsetof(struct compat_requirements, gin_connection) - start);
        *layout = &compat_layouts[0];
        return COMM_SUCCESS;
    }
    COMM_TRY(compat_read_struct(ours, sizeof *ours, theirs));
    unsigned version = ours->header.version;
    *layout = compat_layout_of(version);
    if (*layout) return COMM_SUCCESS;
    return compat_fail(COMM_ERROR_USAGE,
                       "ncclDevCommCreate: the caller was built with NCCL %u.%u.%u, and libcomm "
                       "knows the device API of the releases from " COMPAT_KNOWN_RELEASES
                       ". Build it with one of those.",
                       version / 10000, version / 100 % 100, version % 100);
}

/* Names the feature that is asked for and absent, or gives NULL. */
static const char *absent_feature(const struct compat_requirements *asked,
                                  const struct creation *call) {
    bool has_rails = call->layout->rail_resource && call->start.lsa_size == call->start.nranks;
    bool needs_gin = asked->forces_gin || asked->gin_connection || asked->gin_signals ||
                     asked->gin_counters || asked->world_barriers ||
                     (!has_rails && (asked->barriers || asked->rail_barriers));
    for (const struct compat_resource *at = asked->resources; at; at = at->next)
        needs_gin |= at->gin_signals || at->gin_counters;
    bool needs_multimem = asked->multimem;
    for (const struct compat_team_requirement *at = asked->teams; at; at = at->next)
        needs_multimem |= at->multimem;
    if (needs_gin) return "GIN, NCCL's networking inside kernels";
    if (needs_multimem) return "multimem";
    return asked->cft_capabilities || asked->cft_barriers ? "CFT" : NULL;
}

/* Gives each resource its handle, and adds up their sizes. */
static comm_result_t place_resources(const struct compat_resource *resource, size_t *bytes) {
    const size_t limit_bytes = (size_t)UINT32_MAX * COMPAT_RESOURCE_UNIT_BYTES;
    for (; resource; resource = resource->next) {
        size_t alignment = MAX(resource->alignment, (size_t)COMPAT_RESOURCE_UNIT_BYTES);
        size_t offset = roundup(*bytes, alignment);
        if (!powerof2(alignment) || offset > limit_bytes || resource->bytes > limit_bytes - offset)
            return compat_fail(
                COMM_ERROR_ARGUMENT,
                "ncclDevCommCreate: a resource cannot have %zu bytes at an alignment "
                "of %zu",
                resource->bytes, resource->alignment);
        if (resource->handle) *resource->handle = offset / COMPAT_RESOURCE_UNIT_BYTES;
        *bytes = offset + resource->bytes;
    }
    return COMM_SUCCESS;
}

/* A barrier along a rail has an epoch for each of four GIN contexts, even where it sends nothing.
 */
static comm_result_t place_all(const struct compat_requirements *asked, struct creation *call) {
    if (asked->barriers < 0 || asked->lsa_barriers < 0 || asked->rail_barriers < 0)
        return compat_fail(COMM_ERROR_ARGUMENT, "ncclDevCommCreate: a count is negative");
    struct compat_resource barriers = {0};
    struct compat_resource rails = {.next = asked->resources,
                                    .bytes = (size_t)MAX(asked->barriers, asked->rail_barriers) *
                                             4 * sizeof(uint32_t),
                                    .handle = &call->rail_resource};
    COMM_TRY(ncclLsaBarrierCreateRequirement((struct compat_team){.nranks = call->start.lsa_size},
                                             MAX(asked->barriers, asked->lsa_barriers),
                                             &call->lsa_barrier, &barriers));
    barriers.next = &rails;
    return place_resources(&barriers, &call->resource_bytes);
}

/* The inlined code divides by multiplying with 2^32 / divisor, which wraps to 0 for 1. */
static uint32_t reciprocal(int divisor) { return (uint32_t)((UINT64_C(1) << 32) / divisor); }

static void fill(const struct creation *call, size_t offset, const void *value, size_t bytes) {
    if (offset) memcpy(call->device_comm + offset, value, bytes);
}

static comm_result_t create(comm_t comm, const void *arguments) {
    const struct creation *call = arguments;
    const struct compat_layout *layout = call->layout;
    const unsigned *abort_flag;
    COMM_TRY(compat_result(comm_get_abort_flag(comm, &abort_flag)));
    struct registered made = call->start;
    struct compat_window window;
    size_t bytes = roundup(MAX(call->resource_bytes, 1), RESOURCE_PAGE_BYTES);
    COMM_TRY(compat_window_create(&made, bytes, &window));
    struct compat_device_comm common = {.rank = made.rank,
                                        .nranks = made.nranks,
                                        .nranks_reciprocal = reciprocal(made.nranks),
                                        .lsa_rank = window.lsa_rank,
                                        .lsa_size = made.lsa_size,
                                        .lsa_size_reciprocal = reciprocal(made.lsa_size),
                                        .table = made.directory.address->tables,
                                        .resources = made.handle};
    memset(call->device_comm, 0, layout->bytes);
    memcpy(call->device_comm, (unsigned[]){COMPAT_MAGIC, call->version}, layout->common);
    memcpy(call->device_comm + layout->common, &common, sizeof common);
    fill(call, layout->resource_base, &window.base, sizeof window.base);
    fill(call, layout->resource_stride, &window.stride_4g, sizeof window.stride_4g);
    fill(call, layout->lsa_barrier, &call->lsa_barrier, sizeof call->lsa_barrier);
    fill(call, layout->rail_resource, &call->rail_resource, sizeof call->rail_resource);
    fill(call, layout->abort_flag, &abort_flag, sizeof abort_flag);
    return COMM_SUCCESS;
}

comm_result_t ncclDevCommCreate(comm_t comm, const void *requirements, void *device_comm) {
    if (!requirements || !device_comm)
        return compat_null(__func__, "list of requirements or device communicator");
    struct compat_requirements asked = {0};
    struct creation call = {.device_comm = device_comm};
    COMM_TRY(read_requirements(requirements, &asked, &call.layout));
    COMM_TRY(compat_window_start(comm, NULL, &call.start));
    call.version = asked.header.version;
    const char *absent = absent_feature(&asked, &call);
    if (absent)
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclDevCommCreate: the requirements need %s, which libcomm lacks. Turn "
                           "off the feature that asks for it, or run this program with NCCL.",
                           absent);
    COMM_TRY(place_all(&asked, &call));
    return deferred_submit(create, comm, &call, sizeof call);
}

/* PyTorch calls this at exit, when the communicator has long gone and has taken the window along.
 */
comm_result_t ncclDevCommDestroy(comm_t comm, const void *device_comm) {
    if (!comm || !device_comm) return compat_null(__func__, "communicator or device communicator");
    if (!registry_directory(comm).window) return COMM_SUCCESS;
    unsigned start[2];
    memcpy(start, device_comm, sizeof start);
    struct compat_device_comm common;
    memcpy(&common, (const char *)device_comm + (start[0] == COMPAT_MAGIC ? sizeof start : 0),
           sizeof common);
    struct registered found;
    if (registry_find(comm, common.resources, &found)) return compat_window_destroy(&found);
    return compat_fail(COMM_ERROR_ARGUMENT, "ncclDevCommDestroy: the device communicator is of "
                                            "another communicator, or has been destroyed already");
}

/* ---- Properties ---- */

/* Callers take the device API to reach every rank, by GIN if not by loads and stores. */
comm_result_t ncclCommQueryProperties(comm_t comm, struct compat_properties *properties) {
    struct compat_properties ours = {0};
    COMM_TRY(compat_read_struct(&ours.header, sizeof ours.header, properties));
    if (ours.header.size < offsetof(struct compat_properties, has_device_api))
        return compat_fail(COMM_ERROR_ARGUMENT,
                           "ncclCommQueryProperties: the properties are NULL or too short");
    struct registered place;
    COMM_TRY(compat_window_start(comm, NULL, &place));
    COMM_TRY(ncclCommCuDevice(comm, &ours.device));
    const struct compat_layout *layout = compat_layout_of(ours.header.version);
    ours.rank = place.rank;
    ours.nranks = place.nranks;
    ours.nvml_device = ours.device;
    ours.has_device_api = layout && place.lsa_size == place.nranks;
    ours.lsa_teams = place.nranks / MAX(place.lsa_size, 1);
    ours.has_one_sided = place.lsa_size > 0;
    ours.device_comm_bytes = layout ? layout->bytes : 0;
    memset(properties, 0, ours.header.size);
    memcpy(properties, &ours, MIN(ours.header.size, sizeof ours));
    return COMM_SUCCESS;
}
