#include "transport/local.h"
#include <sys/param.h>
#include <unistd.h>

_Static_assert(sizeof(struct cuda_fabric_handle) == BOOTSTRAP_OFFERED_BYTES, "it can be offered");

static bool has_other_processes(const struct member *me) {
    for (int i = 0; i < domain_size(me); i++)
        if (!local_is_in_process(me, domain_rank(me, i))) return true;
    return false;
}

comm_result_t local_create(const struct member *me, size_t bytes, struct region **region) {
    int device = me->gpu->device;
    return (local_uses_fabric(me, device) ? region_create_for_fabric : region_create)(region, bytes,
                                                                                      device);
}

comm_result_t local_offer_to_fabric(const struct member *me, const struct region *region,
                                    uint64_t key) {
    struct cuda_fabric_handle handle;
    COMM_TRY(region_export_to_fabric(region, &handle));
    return bootstrap_offer_bytes(me->peers, key, &handle);
}

comm_result_t local_offer(const struct member *me, struct region *region,
                          struct region_name *name) {
    *name = (struct region_name){region->key, region->bytes};
    if (!has_other_processes(me)) return COMM_SUCCESS;
    if (local_uses_fabric(me, region->device))
        return local_offer_to_fabric(me, region, region->key);
    int descriptor;
    COMM_TRY(region_export(region, &descriptor));
    return bootstrap_offer_descriptor(me->peers, region->key, descriptor);
}

void local_withdraw(const struct member *me, const struct region *region) {
    if (region && has_other_processes(me)) bootstrap_withdraw_descriptor(me->peers, region->key);
}

comm_result_t local_fetch(const struct member *me, int peer, uint64_t key, int device,
                          struct region_handle *handle, bool *is_offered) {
    *handle = (struct region_handle){.descriptor = -1};
    if (local_uses_fabric(me, device))
        return bootstrap_fetch_bytes(me->peers, peer, key, &handle->fabric, is_offered);
    COMM_TRY(bootstrap_fetch_descriptor(me->peers, peer, key, &handle->descriptor));
    *is_offered = handle->descriptor >= 0;
    return COMM_SUCCESS;
}

comm_result_t local_open(const struct member *me, int peer, struct region_name name, int device,
                         struct region **region) {
    if (local_is_in_process(me, peer)) return region_share(region, name.key, device);
    *region = NULL;
    struct region_handle handle;
    bool is_offered;
    COMM_TRY(local_fetch(me, peer, name.key, device, &handle, &is_offered));
    return is_offered ? region_import(region, handle, name.bytes, device) : COMM_SUCCESS;
}

/* An inbox has the controls of all channels, each followed by its lines, and then their payloads. A
 * channel without a link keeps its control, for the credit of the link in the other direction. */
struct inbox_place {
    size_t control, payload;
};

static int channel_count(const struct plan *plan) {
    return plan->channels + plan->transfer_channels;
}

static struct inbox_place find_place(const struct member *me, int peer, bool sending, int channel) {
    struct inbox_place place = {0, 0};
    size_t controls_bytes = 0;
    for (int i = 0; i < channel_count(me->plan); i++) {
        struct fifo_size size = link_plan_size(me->link_plan, peer, i, sending);
        controls_bytes += sizeof(struct fifo_control) + (size_t)size.depth * 2 * size.line_bytes;
        if (i >= channel) continue;
        place.control = controls_bytes;
        place.payload += (size_t)size.depth * size.slot_bytes;
    }
    place.payload += roundup(controls_bytes, (size_t)getpagesize());
    return place;
}

size_t local_inbox_bytes(const struct member *me, int peer, bool sending) {
    return roundup(find_place(me, peer, sending, channel_count(me->plan)).payload,
                   (size_t)getpagesize());
}

size_t local_largest_inbox_bytes(const struct plan *plan) {
    size_t longest = MAX(plan->ring_slot_bytes, plan->transfer_slot_bytes);
    size_t slot_bytes = MAX(plan->local.slot_bytes, longest) + 2 * (size_t)plan->local.line_bytes;
    size_t slots = (size_t)channel_count(plan) * plan->local.depth + FIFO_HEADERS,
           page_bytes = getpagesize();
    return roundup(channel_count(plan) * sizeof(struct fifo_control) + slots * slot_bytes,
                   page_bytes) +
           page_bytes;
}

struct fifo_end local_end(const struct member *me, int peer, char *own_inbox, char *peer_inbox,
                          int channel, bool sending) {
    char *receiver = sending ? peer_inbox : own_inbox, *sender = sending ? own_inbox : peer_inbox;
    struct inbox_place forth = find_place(me, peer, sending, channel),
                       back = find_place(me, peer, !sending, channel);
    return (struct fifo_end){(struct fifo_control *)(receiver + forth.control),
                             receiver + forth.payload,
                             &((struct fifo_control *)(sender + back.control))->credit};
}
