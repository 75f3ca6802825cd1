#include "transport/gpu_trial.h"
#include "base/system.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { TRIAL_BYTES = 16 * 1024, TRIAL_WORDS = TRIAL_BYTES / sizeof(uint64_t) };

struct verdict {
    bool is_good;
    char reason[255];
};

/* Gives the first rank of another domain, from entry `first` of the domains' members on, that has
 * the same first NIC, or -1. */
static int next_with_same_nic(const struct plan *plan, int rank, int first) {
    const char *nic = plan->facts[rank].nics.names[0];
    for (int i = 0; i < plan->nranks; i++) {
        int other = plan->domains.members[(first + i) % plan->nranks];
        if (plan->domains.of[other] != plan->domains.of[rank] &&
            strcmp(plan->facts[other].nics.names[0], nic) == 0)
            return other;
    }
    return -1;
}

int gpu_trial_partner(const struct plan *plan, int rank) {
    const struct grouping *domains = &plan->domains;
    if (domains->count == 1) return (rank + 1) % plan->nranks;
    int next = (domains->of[rank] + 1) % domains->count;
    bool is_divided = plan->nodes.count > domains->count;
    if (!is_divided && plan->rail_count && plan->rail_of[rank] != PLAN_NO_RAIL)
        return plan->rails[next * plan->rail_count + plan->rail_of[rank]];
    int twin = domains->start[next] + domains->index[rank] % grouping_size(domains, next);
    int first = is_divided ? twin : domains->start[next];
    int on_same_rail = plan->rail_count ? next_with_same_nic(plan, rank, first) : -1;
    return on_same_rail >= 0 ? on_same_rail : domains->members[twin];
}

/* Each count of NICs divides 12, so from a multiple of this period a rank skips none. */
int gpu_trial_first_channel(const struct plan *plan, enum gpu_trial_kind kind) {
    _Static_assert(FACTS_MAX_NICS <= 4, "the period must grow");
    int period = 12 * plan->ring_count;
    return roundup(plan->channels + plan->transfer_channels, period) + (int)kind * period;
}

static void write_pattern(uint64_t *words, int sender, int channel) {
    for (uint64_t i = 0; i < TRIAL_WORDS; i++)
        words[i] =
            ((uint64_t)sender << 40 | (uint64_t)channel << 20 | (i + 1)) * 0x9e3779b97f4a7c15;
}

static comm_result_t copy(const struct gpu_trial *trial, void *to, const void *from) {
    CUDA_TRY(copy_async, to, from, TRIAL_BYTES, trial->stream);
    return CUDA_CALL(stream_synchronize, trial->stream);
}

comm_result_t gpu_trial_add_link(struct gpu_trial *trial, int peer, int channel, bool sending) {
    COMM_TRY(staging_add(&trial->staging, &trial->links,
                         (struct network_link){.peer = peer,
                                               .channel = channel,
                                               .sending = sending,
                                               .size = {2, TRIAL_BYTES, 0},
                                               .on_spare = trial->kind == TRIAL_SPARE_NICS}));
    const struct fifo_end *end = &trial->links->link.end;
    uint64_t words[TRIAL_WORDS] = {0};
    if (sending) {
        write_pattern(words, trial->me->rank, channel);
        fifo_store_header(end->control, 0, fifo_seal(fifo_stamp(0, 0, 0), 0, TRIAL_BYTES));
    }
    return copy(trial, end->payload, words);
}

static comm_result_t check_arrival(const struct gpu_trial *trial, const struct network_link *link) {
    uint64_t expected[TRIAL_WORDS], found[TRIAL_WORDS];
    write_pattern(expected, link->peer, link->channel);
    COMM_TRY(copy(trial, found, link->end.payload));
    if (memcmp(expected, found, sizeof found) == 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM, "a test transfer from rank %d arrived with wrong data",
                     link->peer);
}

static comm_result_t transfer(const struct gpu_trial *trial) {
    int count = 0;
    for (const struct staged_link *staged = trial->links; staged; staged = staged->next) count++;
    struct network_link *links;
    COMM_TRY(SYSTEM_ALLOCATE(links, count));
    count = 0;
    for (const struct staged_link *staged = trial->links; staged; staged = staged->next)
        links[count++] = staged->link;
    comm_result_t result = network_try_links(trial->network, links, count);
    for (int i = 0; i < count && result == COMM_SUCCESS; i++)
        if (!links[i].sending) result = check_arrival(trial, &links[i]);
    free(links);
    return result;
}

comm_result_t gpu_trial_find_objector(int *objector, const struct member *me, comm_result_t own) {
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

static void note_passed(struct gpu_trial *trial) {
    for (const struct staged_link *staged = trial->links; staged; staged = staged->next)
        if (staged->link.payload_on_gpu)
            nic_set_add(&trial->passed[staged->link.sending],
                        network_pick_nic(trial->network, &staged->link, 0));
}

/* No rank connects before all have their memory. */
comm_result_t gpu_trial_run(struct gpu_trial *trial, comm_result_t (*add_links)(struct gpu_trial *),
                            int *objector) {
    trial->staging = (struct staging){.gpu = trial->me->gpu,
                                      .network = trial->network,
                                      .gpu_direct = true,
                                      .placement = trial->placement};
    comm_result_t result = gpu_trial_find_objector(objector, trial->me, add_links(trial));
    if (result == COMM_SUCCESS && *objector == NO_RANK)
        result = gpu_trial_find_objector(objector, trial->me, transfer(trial));
    if (result == COMM_SUCCESS && *objector == NO_RANK) note_passed(trial);
    staging_free_links(&trial->staging, &trial->links);
    staging_close(&trial->staging);
    return result;
}
