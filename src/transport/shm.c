#include "transport/shm.h"
#include "base/system.h"
#include "device/resident.h"
#include <sys/param.h>
#include <unistd.h>

static size_t rank_areas_bytes(const struct member *me) {
    return roundup((size_t)local_count(me) * SHM_RANK_AREA_BYTES, (size_t)getpagesize());
}

/* Pairs follow the ranks' areas, by their higher index on the host and then their lower. */
static size_t pair_offset(const struct shm *shm, const struct member *me, size_t one,
                          size_t other) {
    size_t higher = MAX(one, other), pair = higher * (higher - 1) / 2 + MIN(one, other);
    return rank_areas_bytes(me) + pair * 2 * shm->inbox_bytes;
}

/* The inbox of the lower rank comes first. */
static size_t offset_in_pair(const struct shm *shm, const struct member *me, int peer,
                             bool sending) {
    return (peer > me->rank) == sending ? shm->inbox_bytes : 0;
}

static size_t offset_for_peer(const struct shm *shm, const struct member *me, int peer) {
    return pair_offset(shm, me, me->plan->hosts.index[me->rank], me->plan->hosts.index[peer]);
}

static comm_result_t map_pair(const struct shm *shm, const struct member *me, int peer,
                              struct shm_pair *pair) {
    char *base;
    COMM_TRY(
        region_map_part(shm->segment, offset_for_peer(shm, me, peer), 2 * shm->inbox_bytes, &base));
    for (int sending = 0; sending < 2; sending++)
        pair->inboxes[sending] = base + offset_in_pair(shm, me, peer, sending);
    return COMM_SUCCESS;
}

/* The host's first rank makes the segment. */
static comm_result_t share_segment(struct shm *shm, const struct member *me,
                                   struct region_name *names) {
    int maker = local_rank(me, 0);
    if (me->rank == maker && local_count(me) > 1) {
        size_t bytes = pair_offset(shm, me, local_count(me), 0);
        COMM_TRY(region_create(&shm->segment, bytes, REGION_IN_PARTS));
        COMM_TRY(local_offer(me, shm->segment, &names[maker]));
    }
    COMM_TRY(bootstrap_all_gather(me->peers, names, sizeof *names));
    if (me->rank != maker) {
        COMM_TRY(local_open(me, maker, names[maker], REGION_IN_PARTS, &shm->segment));
        if (!shm->segment) return bootstrap_explain_withdrawal(me->peers, maker);
    }
    if (shm->segment)
        COMM_TRY(region_map_part(shm->segment, 0, rank_areas_bytes(me), &shm->rank_areas));
    return bootstrap_all_gather(me->peers, NULL, 0);
}

/* Each rank maps an inbox anew, since ranks of one process could not pin the same address twice. */
static comm_result_t pin_inbox(struct shm *shm, const struct member *me, int peer, bool sending) {
    struct shm_pair mapped, *pair = &shm->pinned[me->plan->hosts.index[peer]];
    COMM_TRY(map_pair(shm, me, peer, &mapped));
    pair->bytes[sending] = local_inbox_bytes(me, peer, sending);
    facts_bind_memory(&me->plan->facts[sending ? peer : me->rank], mapped.inboxes[sending],
                      pair->bytes[sending]);
    int descriptor;
    COMM_TRY(region_export(shm->segment, &descriptor));
    size_t offset = offset_for_peer(shm, me, peer) + offset_in_pair(shm, me, peer, sending);
    return resident_map(me->gpu, descriptor, offset, pair->bytes[sending], &pair->inboxes[sending]);
}

static comm_result_t pin_links(struct shm *shm, const struct member *me) {
    COMM_TRY(SYSTEM_ALLOCATE(shm->pinned, local_count(me)));
    shm->pinned_count = local_count(me);
    for (int i = 0; i < local_count(me); i++) {
        int peer = local_rank(me, i);
        if (!local_uses(me, peer, TRANSPORT_SHM)) continue;
        COMM_TRY(pin_inbox(shm, me, peer, false));
        COMM_TRY(pin_inbox(shm, me, peer, true));
    }
    return COMM_SUCCESS;
}

comm_result_t shm_attach(struct shm *shm, const struct member *me) {
    shm->inbox_bytes = local_largest_inbox_bytes(me->plan);
    struct region_name *names;
    COMM_TRY(SYSTEM_ALLOCATE(names, me->plan->nranks));
    comm_result_t result = share_segment(shm, me, names);
    free(names);
    if (me->rank == local_rank(me, 0)) local_withdraw(me, shm->segment);
    return result == COMM_SUCCESS && me->gpu->context ? pin_links(shm, me) : result;
}

void shm_detach(struct shm *shm, const struct gpu *gpu) {
    for (int i = 0; i < shm->pinned_count; i++)
        for (int sending = 0; sending < 2; sending++)
            resident_free(gpu, shm->pinned[i].inboxes[sending], shm->pinned[i].bytes[sending]);
    free(shm->pinned);
    region_release(shm->segment);
    *shm = (struct shm){0};
}

comm_result_t shm_end(const struct shm *shm, const struct member *me, int peer, int channel,
                      bool sending, struct fifo_end *end) {
    struct shm_pair pair;
    if (shm->pinned)
        pair = shm->pinned[me->plan->hosts.index[peer]];
    else
        COMM_TRY(map_pair(shm, me, peer, &pair));
    *end = local_end(me, peer, pair.inboxes[0], pair.inboxes[1], channel, sending);
    return COMM_SUCCESS;
}

void *shm_rank_area(const struct shm *shm, const struct member *me, int rank) {
    return shm->rank_areas + (size_t)me->plan->hosts.index[rank] * SHM_RANK_AREA_BYTES;
}
