#include "transport/window/message_fifos.h"
#include "base/system.h"
#include "device/resident.h"
#include "transport/window/segments.h"
#include <sys/param.h>
#include <unistd.h>

_Static_assert((int)COMM_FIFO_SLOTS == FIFO_HEADERS && (int)COMM_RANK_BITS == RANK_BITS &&
                   (int)COMM_MESSAGE_BYTES == FIFO_LINE_BYTES &&
                   (int)COMM_WAIT_THRESHOLD_MS == JOURNAL_WAIT_THRESHOLD_MS &&
                   COMM_FIFO_HEADER_WORDS * sizeof(uint64_t) ==
                       sizeof((struct fifo_control *)NULL)->slots[0],
               "comm/device_layout.h agrees with fifo.h and journal.h");

enum {
    /* The FIFOs in one direction take about this much: those along the rail, and all others. */
    BUDGET_BYTES = 32 << 20,
    MIN_SLOT_BYTES = 8 << 10,
    MAX_SLOT_BYTES = 256 << 10,
    LOCAL_SLOT_BYTES = 64 << 10,
};

/* Ranks at the same place in their domains are few and carry the most, so they get longer slots. */
static uint32_t network_slot_bytes(const struct member *me, int peer) {
    const struct plan *plan = me->plan;
    bool shares_rail = plan->domains.index[peer] == plan->domains.index[me->rank];
    size_t peers = shares_rail ? plan->domains.count - 1 : plan->nranks - 1;
    uint32_t bytes = MAX_SLOT_BYTES;
    while (bytes > MIN_SLOT_BYTES && peers * COMM_FIFO_SLOTS * bytes > BUDGET_BYTES) bytes /= 2;
    return bytes;
}

static struct comm_fifo describe(struct fifo_end end, uint32_t slot_bytes, bool labelled) {
    return (struct comm_fifo){.headers = (uintptr_t)fifo_header_at(end.control, 0),
                              .credit = end.credit,
                              .slots = end.payload,
                              .slot_stride = fifo_stride(slot_bytes, labelled),
                              .capacity = slot_bytes,
                              .label_bytes = fifo_stride(0, labelled)};
}

/* ---- Within a host ---- */

/* A FIFO has a page for its control, and then its slots. */
static size_t local_fifo_bytes(void) { return getpagesize() + COMM_FIFO_SLOTS * LOCAL_SLOT_BYTES; }

/* Each rank has a region with the FIFOs from all ranks of its host. */
static comm_result_t open_local(struct message_fifos *fifos, const struct region_name *names,
                                int peer, bool sending) {
    const struct member *me = &fifos->links->me;
    struct message_fifo *fifo = &fifos->ends[peer][sending];
    int receiver = sending ? peer : me->rank, descriptor;
    size_t offset = me->plan->hosts.index[sending ? me->rank : peer] * local_fifo_bytes();
    COMM_TRY(local_open(me, receiver, names[receiver], COMM_DEVICE_HOST, &fifo->shared));
    if (!fifo->shared) return bootstrap_explain_withdrawal(me->peers, peer);
    COMM_TRY(region_export(fifo->shared, &descriptor));
    COMM_TRY(resident_map(me->gpu, descriptor, offset, local_fifo_bytes(), &fifo->pinned));
    struct fifo_control *control = fifo->pinned;
    fifo->empty =
        describe((struct fifo_end){control, (char *)control + getpagesize(), &control->credit},
                 LOCAL_SLOT_BYTES, false);
    fifo->control = (struct fifo_control *)(fifo->shared->base + offset);
    return COMM_SUCCESS;
}

static bool is_local_and_unmapped(const struct member *me, int peer) {
    return local_uses(me, peer, TRANSPORT_SHM) && !segments_are_mapped(me, peer);
}

static comm_result_t offer_local(const struct member *me, struct region **region,
                                 struct region_name *name) {
    for (int place = 0; place < local_count(me); place++) {
        if (!is_local_and_unmapped(me, local_rank(me, place))) continue;
        COMM_TRY(region_create(region, local_count(me) * local_fifo_bytes(), COMM_DEVICE_HOST));
        return local_offer(me, *region, name);
    }
    return COMM_SUCCESS;
}

static comm_result_t open_all_local(struct message_fifos *fifos, const struct region_name *names) {
    const struct member *me = &fifos->links->me;
    for (int end = 0; end < 2 * local_count(me); end++)
        if (is_local_and_unmapped(me, local_rank(me, end / 2)))
            COMM_TRY(open_local(fifos, names, local_rank(me, end / 2), end % 2));
    return COMM_SUCCESS;
}

comm_result_t message_fifos_create(struct message_fifos *fifos, const struct voter *voter) {
    const struct links *links = fifos->links;
    fifos->staging = (struct staging){.gpu = links->me.gpu,
                                      .network = links->network,
                                      .gpu_direct = links->staging.gpu_direct,
                                      .placement = links->staging.placement};
    struct region *region = NULL;
    struct region_name mine = {0}, *names;
    comm_result_t result = SYSTEM_ALLOCATE(fifos->ends, voter->nranks);
    if (result == COMM_SUCCESS) result = offer_local(&links->me, &region, &mine);
    result = vote_and_gather(voter, result, &mine, sizeof mine, &names);
    if (result == COMM_SUCCESS) result = vote(voter, open_all_local(fifos, names));
    free(names);
    local_withdraw(&links->me, region);
    region_release(region);
    return result;
}

/* Calls what follows with each end as `fifo`. */
#define FOR_EACH_END(fifos, fifo)                                                                  \
    for (struct message_fifo * (fifo) = (fifos)->ends ? (fifos)->ends[0] : NULL;                   \
         (fifo) && (fifo) < (fifos)->ends[(fifos)->links->me.plan->nranks]; (fifo)++)

void message_fifos_destroy(struct message_fifos *fifos) {
    FOR_EACH_END (fifos, fifo) {
        staging_free_links(&fifos->staging, &fifo->staged);
        resident_free(fifos->links->me.gpu, fifo->pinned, local_fifo_bytes());
        region_release(fifo->shared);
    }
    staging_close(&fifos->staging);
    free(fifos->ends);
    *fifos = (struct message_fifos){.links = fifos->links};
}

/* ---- Between hosts ---- */

comm_result_t message_fifos_connect(struct message_fifos *fifos, int peer, bool sending) {
    struct message_fifo *fifo = &fifos->ends[peer][sending];
    if (fifo->staged) return COMM_SUCCESS;
    uint32_t slot_bytes = network_slot_bytes(&fifos->links->me, peer);
    comm_result_t result =
        staging_add(&fifos->staging, &fifo->staged,
                    (struct network_link){.peer = peer,
                                          .channel = MESSAGE_CHANNEL,
                                          .sending = sending,
                                          .size = {COMM_FIFO_SLOTS, slot_bytes}});
    if (result == COMM_SUCCESS)
        result = network_add_link(fifos->links->network, &fifo->staged->link);
    if (result != COMM_SUCCESS) {
        staging_free_links(&fifos->staging, &fifo->staged);
        return result;
    }
    fifo->empty = describe(fifo->staged->link.end, slot_bytes, fifo->staged->link.labelled);
    return COMM_SUCCESS;
}

void message_fifos_release_memory(struct message_fifos *fifos) {
    FOR_EACH_END (fifos, fifo) staging_release_memory(&fifos->staging, fifo->staged);
}

comm_result_t message_fifos_restore_memory(struct message_fifos *fifos) {
    FOR_EACH_END (fifos, fifo) COMM_TRY(staging_restore_memory(&fifos->staging, fifo->staged));
    return COMM_SUCCESS;
}

comm_result_t message_fifos_restart(struct message_fifos *fifos) {
    FOR_EACH_END (fifos, fifo)
        if (fifo->staged) COMM_TRY(network_add_link(fifos->links->network, &fifo->staged->link));
    return COMM_SUCCESS;
}

/* ---- Counting slots ---- */

static uint64_t load_credit(const struct message_fifo *fifo) {
    return __atomic_load_n(&fifo->control->credit, __ATOMIC_ACQUIRE);
}

static int count_from(const struct message_fifo *fifo, uint64_t first) {
    int count = 0;
    while (count < COMM_FIFO_SLOTS &&
           fifo_has_arrived(fifo_load_header(fifo->control, first + count), first + count))
        count++;
    return count;
}

int message_fifo_pending(const struct message_fifo *fifo) {
    return count_from(fifo, load_credit(fifo));
}

int64_t message_fifos_surplus(const struct message_fifos *fifos) {
    uint64_t surplus = 0;
    FOR_EACH_END (fifos, fifo) {
        if (!fifo->control) continue;
        uint64_t credit = load_credit(fifo);
        bool sending = (fifo - fifos->ends[0]) % 2;
        surplus += sending ? credit + count_from(fifo, credit) : -credit;
    }
    return (int64_t)surplus;
}
