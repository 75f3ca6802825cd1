// Lets the receiver of a short network message poll its lines, as on a mapped link. Neither the
// NIC's completion nor the receiver's proxy is then on the path.
//
// A network link's slots serve both protocols, and old payload could look like a flag. So both ends
// keep count of whether the slots are clean: whether their first bytes hold only lines and zeros.
// While they are not, the sender of a short message wipes those bytes of its slot and sends them
// all, and the receiver waits for the header. Once that has happened to every slot, the receiver
// polls, until a message of another kind has passed.
#pragma once

#include "fifo.cuh"

// Stores what a kernel has changed in a link.
DEVICE void store_link(gpu_link &stored, gpu_link link) {
    link.used = false;
    if (link.labelled)
        stored = link;
    else
        store_counters(stored, link);
}

// The control warp calls the rest. `line_class` is that of the work.

DEVICE bool is_clean(const gpu_link &link, int line_class) {
    return line_class && link.clean_class >= line_class && link.clean_slots + 1 == link.depth;
}

// The bytes that a sender wipes and sends while the link is not clean.
DEVICE uint32_t wiped_bytes(const gpu_link &link, int line_class) {
    uint32_t bytes =
        fifo_line_class_bytes(link.clean_class > line_class ? link.clean_class : line_class);
    return bytes >> link.slot_shift ? 1U << link.slot_shift : bytes;
}

// Each end calls this after it has moved on to the next slot. A line that stays in a slot must be
// wiped before its flag comes round again.
DEVICE void count_clean_slot(gpu_link &link, int line_class) {
    link.is_wiped = false;
    if (!line_class || uint32_t(link.slot) % WIPE_PERIOD == 0) {
        link.clean_class = 0;
    } else if (line_class > link.clean_class) {
        link.clean_class = line_class;
        link.clean_slots = 0;
    } else if (link.clean_slots + 1 < link.depth) {
        link.clean_slots++;
    }
}

// Wipes the slot of each link in `ports`, which has room.
DEVICE_CALLED void wipe_slots(gpu_link *links, uint32_t ports, int line_class) {
    FOR_ROLLED (uint32_t left = ports; left;) {
        const gpu_link &link = links[take_port(left)];
        char *slot = payload_of(link);
        FOR_ROLLED (uint32_t at = lane_index() * sizeof(Words), end = wiped_bytes(link, line_class);
                    at < end; at += WARP_THREADS * sizeof(Words))
            store_words_relaxed(slot + at, {0, 0});
    }
    warp_barrier();
    if (ports & port_bit(lane_index())) links[lane_index()].is_wiped = true;
}

// A slot may be filled over several steps, and is wiped before the first.
DEVICE void prepare_slots(gpu_link *links, uint32_t fill, int line_class) {
    const gpu_link &link = links[lane_index()];
    uint32_t ports =
        fill & warp_ballot(link.labelled && !link.is_wiped && !is_clean(link, line_class));
    if (!ports) return;
    warp_barrier();
    wipe_slots(links, ports, line_class);
}

// The subset of `ports` whose next slot may be polled.
DEVICE uint32_t polled_ports(const gpu_link *links, uint32_t ports, int line_class) {
    const gpu_link &link = links[lane_index()];
    return ports & warp_ballot(link.polls_lines && is_clean(link, line_class));
}

// Waits for the labels on those ports, which show that the ranks agree. It returns false after an
// abort.
DEVICE bool await_labels(const gpu_rank &me, const gpu_link *links, uint32_t ports,
                         const fifo_header &stamp) {
    const gpu_link &link = links[lane_index()];
    bool needs_label = ports & port_bit(lane_index());
    return warp_wait(me, WAIT_COLLECTIVE, [&] {
        if (needs_label) needs_label = !has_label_arrived(me, link, stamp);
        return needs_label ? link.peer : -1;
    });
}
