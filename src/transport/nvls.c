#include "transport/nvls.h"
#include "base/log.h"
#include "base/system.h"
#include "collectives/tuning.h"
#include "device/resident.h"
#include <sys/param.h>
#include <unistd.h>

/* A fabric that is starting refuses to bind for some seconds. */
enum { NOT_READY_MS = 5000, RETRY_US = 100000 };

static bool is_wanted(const struct settings *settings) {
    if (settings->nvls != TRISTATE_AUTO) return settings->nvls == TRISTATE_ON;
    for (int i = 0; settings->tuning && i < settings->tuning->rule_count; i++)
        if (algorithms[settings->tuning->rules[i].variant.algorithm].uses_multicast) return true;
    return settings->algorithm == ALGORITHM_NVLS;
}

bool nvls_prepare(const struct settings *settings, const struct gpu *gpu, int gpu_sharers,
                  int rank) {
    if (!is_wanted(settings)) return false;
    if (gpu_sharers > 1)
        log_info(rank, "no NVLS, as ranks share this GPU");
    else if (!multicast_is_supported(gpu->device))
        log_info(rank, "no NVLS, as CUDA reports no multicast for this GPU");
    else if (resident_load_nvls(gpu) != COMM_SUCCESS)
        log_info(rank, "no NVLS, whose kernel needs sm_90 and CUDA 12.2: %s", error_message());
    else
        return true;
    return false;
}

/* The rank that is number `index` in this node. */
static int node_rank(const struct member *me, int index) {
    const struct grouping *nodes = &me->plan->nodes;
    return grouping_ranks(nodes, nodes->of[me->rank])[index];
}

static struct multicast_team team_of(const struct member *me) {
    struct multicast_team team = {.devices = me->plan->nodes.largest};
    int handle_type =
        local_uses_fabric(me, me->gpu->device) ? CUDA_HANDLE_FABRIC : CUDA_HANDLE_DESCRIPTOR;
    for (int index = 0; index < team.devices; index++)
        if (!local_is_in_process(me, node_rank(me, index))) team.handle_type = handle_type;
    return team;
}

static comm_result_t create_and_offer(struct multicast *multicast, const struct member *me,
                                      size_t bytes, uint64_t *key, struct region_handle *handle) {
    struct multicast_team team = team_of(me);
    COMM_TRY(multicast_create(multicast, team, bytes, key));
    if (!team.handle_type) return COMM_SUCCESS;
    COMM_TRY(multicast_export(multicast, team, handle));
    return handle->descriptor < 0
               ? bootstrap_offer_bytes(me->peers, OFFER_OF_MULTICAST | *key, &handle->fabric)
               : bootstrap_offer_descriptor(me->peers, OFFER_OF_MULTICAST | *key,
                                            handle->descriptor);
}

static comm_result_t fetch(struct multicast *multicast, const struct member *me, uint64_t key) {
    int creator = node_rank(me, 0);
    if (creator == me->rank) return COMM_SUCCESS;
    if (local_is_in_process(me, creator)) return multicast_share(multicast, key);
    struct region_handle handle;
    bool is_offered;
    COMM_TRY(
        local_fetch(me, creator, OFFER_OF_MULTICAST | key, me->gpu->device, &handle, &is_offered));
    if (is_offered) return multicast_import(multicast, handle);
    return bootstrap_explain_withdrawal(me->peers, creator);
}

/* A success means that all devices have been added, which cannot be undone. */
static comm_result_t form_team(struct multicast *multicast, const struct member *me,
                               const struct voter *voter, comm_result_t result, size_t bytes) {
    uint64_t key = 0, *keys;
    struct region_handle handle = {.descriptor = -1};
    int creator = node_rank(me, 0);
    if (result == COMM_SUCCESS && creator == me->rank)
        result = create_and_offer(multicast, me, bytes, &key, &handle);
    result = vote_and_gather(voter, result, &key, sizeof key, &keys);
    if (result == COMM_SUCCESS) {
        result = fetch(multicast, me, keys[creator]);
        if (result == COMM_SUCCESS) result = multicast_add_device(multicast, me->gpu->device);
        result = vote(voter, result);
    }
    free(keys);
    if (key) bootstrap_withdraw_descriptor(me->peers, OFFER_OF_MULTICAST | key);
    if (handle.descriptor >= 0) close(handle.descriptor);
    return result;
}

static comm_result_t bind_when_ready(const struct multicast *multicast, const struct region *region,
                                     const struct failure *failure) {
    for (int64_t end_ms = system_now_ms() + NOT_READY_MS;; system_sleep_us(RETRY_US)) {
        bool may_pass;
        comm_result_t result = multicast_bind(multicast, region, &may_pass);
        if (!may_pass || system_now_ms() > end_ms || failure_result(failure) != COMM_SUCCESS)
            return result;
    }
}

comm_result_t nvls_bind(struct multicast *multicast, const struct member *me,
                        const struct voter *voter, comm_result_t result,
                        const struct region *region) {
    size_t bytes = region_bytes(region);
    result = form_team(multicast, me, voter, result, bytes);
    if (result == COMM_SUCCESS)
        result = vote(voter, bind_when_ready(multicast, region, voter->failure));
    if (result == COMM_SUCCESS)
        result = vote(voter, multicast_map(multicast, team_of(me), bytes, me->gpu->device));
    if (result != COMM_SUCCESS) multicast_release(multicast);
    return result;
}

static comm_result_t allocate(struct nvls *nvls, const struct member *me) {
    if (nvls->memory) return region_restore_memory(nvls->memory);
    size_t bytes = me->link_plan->multicast_channels * nvls_fifo_bytes(me->plan), unit;
    COMM_TRY(multicast_granularity(team_of(me), &unit));
    return local_create(me, roundup(bytes, unit), &nvls->memory);
}

comm_result_t nvls_open(struct nvls *nvls, const struct member *me, const struct voter *voter) {
    if (me->link_plan->multicast_channels == 0) return COMM_SUCCESS;
    comm_result_t result = allocate(nvls, me);
    return nvls_bind(&nvls->multicast, me, voter, result, nvls->memory);
}

void nvls_release_memory(struct nvls *nvls) {
    multicast_release(&nvls->multicast);
    region_release_memory(nvls->memory);
}

void nvls_close(struct nvls *nvls) {
    multicast_free(&nvls->multicast);
    region_release(nvls->memory);
    nvls->memory = NULL;
}
