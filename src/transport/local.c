#include "transport/local.h"
#include <sys/param.h>
#include <unistd.h>

_Static_assert((int)PLAN_MAX_DEPTH == (int)FIFO_DEPTH, "a link has a header for each slot");

static bool same_process(const struct member *me, int peer) {
    return me->plan->facts[peer].process == me->plan->facts[me->rank].process;
}

static bool has_other_processes(const struct member *me) {
    for (int i = 0; i < local_count(me); i++)
        if (!same_process(me, local_rank(me, i))) return true;
    return false;
}

comm_result_t local_offer(const struct member *me, struct region *region,
                          struct region_name *name) {
    *name = (struct region_name){region->key, region->bytes};
    if (!has_other_processes(me)) return COMM_SUCCESS;
    int descriptor;
    COMM_TRY(region_export(region, &descriptor));
    return bootstrap_offer_descriptor(me->peers, region->key, descriptor);
}

void local_withdraw(const struct member *me, const struct region *region) {
    if (region && has_other_processes(me)) bootstrap_withdraw_descriptor(me->peers, region->key);
}

comm_result_t local_open(const struct member *me, int peer, struct region_name name, int device,
                         struct region **region) {
    if (same_process(me, peer)) return region_share(region, name.key, device);
    *region = NULL;
    int descriptor;
    COMM_TRY(bootstrap_fetch_descriptor(me->peers, peer, name.key, &descriptor));
    return descriptor < 0 ? COMM_SUCCESS : region_import(region, descriptor, name.bytes, device);
}

/* An inbox has the controls of all channels, the collectives' with their lines, then payloads. */
static size_t control_offset(const struct plan *plan, int channel) {
    size_t lines_bytes = (size_t)plan->depth * 2 * plan->line_bytes;
    return channel * sizeof(struct fifo_control) + MIN(channel, plan->channels) * lines_bytes;
}

static size_t payload_offset(const struct plan *plan, int channel) {
    size_t controls_bytes = control_offset(plan, plan->channels + plan->transfer_channels);
    return roundup(controls_bytes, (size_t)getpagesize()) +
           (size_t)channel * plan->depth * plan->slot_bytes;
}

size_t local_inbox_bytes(const struct plan *plan) {
    size_t bytes = payload_offset(plan, plan->channels + plan->transfer_channels);
    return roundup(bytes, (size_t)getpagesize());
}

struct fifo_end local_end(const struct plan *plan, char *own_inbox, char *peer_inbox, int channel,
                          bool sending) {
    char *receiver = sending ? peer_inbox : own_inbox, *sender = sending ? own_inbox : peer_inbox;
    size_t control = control_offset(plan, channel);
    return (struct fifo_end){(struct fifo_control *)(receiver + control),
                             receiver + payload_offset(plan, channel),
                             &((struct fifo_control *)(sender + control))->credit};
}
