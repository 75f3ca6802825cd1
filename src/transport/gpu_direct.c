#include "transport/gpu_direct.h"
#include "base/log.h"
#include "base/system.h"
#include "transport/staging.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { TRIAL_BYTES = 16 * 1024, TRIAL_WORDS = TRIAL_BYTES / sizeof(uint64_t) };

struct verdict {
    bool is_good;
    char reason[255];
};

struct trial {
    const struct member *me;
    comm_stream_t stream;
    struct staging staging;
    struct staged_link *links;
    bool on_spares;
};

/* Gives the next rank of another host that has the same first NIC, or -1. */
static int next_with_same_nic(const struct plan *plan, int rank) {
    const char *nic = plan->facts[rank].nics.names[0];
    int host = plan->host_of[rank];
    for (int i = 0; i < plan->nranks - plan_host_size(plan, host); i++) {
        int other = plan->members[(plan->host_start[host + 1] + i) % plan->nranks];
        if (strcmp(plan->facts[other].nics.names[0], nic) == 0) return other;
    }
    return -1;
}

/* Gives the rank in the same place on the next host, or the next rank if there is only one host. */
static int partner_of(const struct plan *plan, int rank) {
    if (plan->host_count == 1) return (rank + 1) % plan->nranks;
    int host = (plan->host_of[rank] + 1) % plan->host_count;
    if (plan->rail_count && plan->rail_of[rank] != PLAN_NO_RAIL)
        return plan->rails[host * plan->rail_count + plan->rail_of[rank]];
    int on_same_rail = plan->rail_count ? next_with_same_nic(plan, rank) : -1;
    if (on_same_rail >= 0) return on_same_rail;
    return plan
        ->members[plan->host_start[host] + plan->local_index[rank] % plan_host_size(plan, host)];
}

static void write_pattern(uint64_t *words, int sender, int channel) {
    for (uint64_t i = 0; i < TRIAL_WORDS; i++)
        words[i] =
            ((uint64_t)sender << 40 | (uint64_t)channel << 20 | (i + 1)) * 0x9e3779b97f4a7c15;
}

static comm_result_t copy(const struct trial *trial, void *to, const void *from) {
    CUDA_TRY(copy_async, to, from, TRIAL_BYTES, trial->stream);
    return CUDA_CALL(stream_synchronize, trial->stream);
}

static comm_result_t add_link(struct trial *trial, int peer, int channel, bool sending) {
    COMM_TRY(staging_add(&trial->staging, &trial->links,
                         (struct network_link){.peer = peer,
                                               .channel = channel,
                                               .sending = sending,
                                               .size = {2, TRIAL_BYTES, 0},
                                               .on_spare = trial->on_spares}));
    const struct fifo_end *end = &trial->links->link.end;
    uint64_t words[TRIAL_WORDS] = {0};
    if (sending) {
        write_pattern(words, trial->me->rank, channel);
        fifo_store_header(end->control, 0, fifo_seal(fifo_stamp(0, 0, 0), 0, TRIAL_BYTES));
    }
    return copy(trial, end->payload, words);
}

/* Adds links in both directions with each partner, through each NIC, on channels that nothing else
 * uses. */
static comm_result_t add_links(struct trial *trial) {
    const struct plan *plan = trial->me->plan;
    int rank = trial->me->rank,
        first = roundup(plan->channels + plan->transfer_channels, plan->most_nics) +
                trial->on_spares * plan->most_nics;
    COMM_TRY(staging_reserve(&trial->staging, 1));
    for (int peer = 0; peer < plan->nranks; peer++) {
        if (partner_of(plan, rank) != peer && partner_of(plan, peer) != rank) continue;
        for (int end = 0;
             end < 2 * plan->most_nics && local_uses(trial->me, peer, TRANSPORT_NETWORK); end++)
            COMM_TRY(add_link(trial, peer, first + end / 2, end % 2));
    }
    return COMM_SUCCESS;
}

static comm_result_t check_arrival(const struct trial *trial, const struct network_link *link) {
    uint64_t expected[TRIAL_WORDS], found[TRIAL_WORDS];
    write_pattern(expected, link->peer, link->channel);
    COMM_TRY(copy(trial, found, link->end.payload));
    if (memcmp(expected, found, sizeof found) == 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM, "a test transfer from rank %d arrived with wrong data",
                     link->peer);
}

static comm_result_t transfer(const struct trial *trial, struct network *network) {
    int count = 0;
    for (const struct staged_link *staged = trial->links; staged; staged = staged->next) count++;
    struct network_link *links;
    COMM_TRY(SYSTEM_ALLOCATE(links, count));
    count = 0;
    for (const struct staged_link *staged = trial->links; staged; staged = staged->next)
        links[count++] = staged->link;
    comm_result_t result = network_try_links(network, links, count);
    for (int i = 0; i < count && result == COMM_SUCCESS; i++)
        if (!links[i].sending) result = check_arrival(trial, &links[i]);
    free(links);
    return result;
}

/* Gives the first rank whose result was an error, or NO_RANK, and leaves its message pending. */
static comm_result_t find_objector(int *objector, const struct member *me, comm_result_t own) {
    struct verdict *verdicts;
    COMM_TRY(SYSTEM_ALLOCATE(verdicts, me->plan->nranks));
    verdicts[me->rank].is_good = own == COMM_SUCCESS;
    snprintf(verdicts[me->rank].reason, sizeof verdicts->reason, "%.254s",
             own == COMM_SUCCESS ? "" : error_message());
    comm_result_t result = bootstrap_all_gather(me->peers, verdicts, sizeof *verdicts);
    *objector = NO_RANK;
    for (int rank = me->plan->nranks - 1; rank >= 0 && result == COMM_SUCCESS; rank--)
        if (!verdicts[rank].is_good) *objector = rank;
    if (*objector != NO_RANK) error_format("%.254s", verdicts[*objector].reason);
    free(verdicts);
    return result;
}

/* No rank connects before all have their memory. */
static comm_result_t run_trial(struct trial *trial, struct network *network, int *objector) {
    comm_result_t result = find_objector(objector, trial->me, add_links(trial));
    if (result == COMM_SUCCESS && *objector == NO_RANK)
        result = find_objector(objector, trial->me, transfer(trial, network));
    staging_free_links(&trial->staging, &trial->links);
    staging_close(&trial->staging);
    return result;
}

/* A broken link may move only to a NIC that has passed the test transfers too. */
static comm_result_t try_spares(struct trial *trial, struct network *network) {
    int objector;
    trial->on_spares = true;
    COMM_TRY(run_trial(trial, network, &objector));
    if (objector == trial->me->rank)
        log_info(objector, "links will not turn to other NICs, as GPUDirect fails there: %s",
                 error_message());
    network_limit_nics(network, objector == NO_RANK ? NICS_PLANNED_AND_SPARE : NICS_PLANNED);
    return COMM_SUCCESS;
}

/* Processors pass reads between PCIe devices on slowly, and some not at all. Over C2C, a NIC
 * reaches the GPU's memory as it does the processor's. */
static enum path farthest_nic(const struct rank_facts *facts, enum nic_level level) {
    if (level == NIC_LEVEL_HOST) return PATH_ACROSS_SOCKETS;
    bool takes_socket = level == NIC_LEVEL_SOCKET || (level == NIC_LEVEL_C2C && facts->has_c2c);
    return takes_socket ? PATH_HOST_BRIDGE : PATH_PCIE_SWITCH;
}

comm_result_t gpu_direct_may_try(const struct rank_facts *facts, bool is_offered,
                                 const struct settings *settings) {
    if (settings->gpu_direct != TRISTATE_AUTO)
        return error_set(COMM_ERROR_USAGE, "COMM_GPU_DIRECT is set there");
    if (!is_offered)
        return error_set(COMM_ERROR_SYSTEM, "the transport cannot reach its GPU's memory");
    if (facts->nics.path > farthest_nic(facts, settings->gpu_direct_level) &&
        facts->nics.path <= PATH_ACROSS_SOCKETS)
        return error_set(COMM_ERROR_SYSTEM,
                         "%s is further from the GPU than COMM_GPU_DIRECT_LEVEL allows",
                         facts->nics.names[0]);
    return COMM_SUCCESS;
}

comm_result_t gpu_direct_decide(bool *uses, const struct member *me, struct network *network,
                                const struct settings *settings, comm_stream_t stream) {
    enum tristate wish = settings->gpu_direct;
    static const char staged[] = "data between hosts passes through host memory";
    bool is_offered = staging_offers_gpu_direct(me->gpu, network);
    *uses = wish == TRISTATE_ON && is_offered;
    if (wish == TRISTATE_ON && !is_offered && me->plan->local_index[me->rank] == 0)
        log_warn(me->rank, "COMM_GPU_DIRECT=1, but the transport cannot reach GPU memory, so %s",
                 staged);
    int objector;
    COMM_TRY(find_objector(&objector, me,
                           gpu_direct_may_try(&me->plan->facts[me->rank], is_offered, settings)));
    if (objector != NO_RANK) {
        if (!*uses) log_info(me->rank, "%s. On rank %d, %s", staged, objector, error_message());
        return COMM_SUCCESS;
    }
    struct trial trial = {
        me, stream, {.gpu = me->gpu, .network = network, .gpu_direct = true}, NULL, false};
    comm_result_t result = run_trial(&trial, network, &objector);
    *uses = result == COMM_SUCCESS && objector == NO_RANK;
    if (result == COMM_SUCCESS && objector == me->rank)
        log_warn(me->rank, "GPUDirect does not work here, so %s: %s", staged, error_message());
    if (*uses) log_info(me->rank, "GPUDirect has passed its test transfers");
    return *uses && network_has_spare_nics(network) ? try_spares(&trial, network) : result;
}
