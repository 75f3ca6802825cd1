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

// The control warp calls the rest, each lane with a link of its own. `line_class` is that of the
// work.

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
    link.sends_zeros = false;
    if (!line_class || uint32_t(link.slot) % WIPE_PERIOD == 0) {
        link.clean_class = 0;
    } else if (line_class > link.clean_class) {
        link.clean_class = line_class;
        link.clean_slots = 0;
    } else if (link.clean_slots + 1 < link.depth) {
        link.clean_slots++;
    }
}

// The whole warp wipes the slot that each of `lanes` names.
DEVICE_CALLED void wipe_slots(uint32_t lanes, char *slot, uint32_t bytes) {
    FOR_ROLLED (; lanes;) {
        int lane = take_port(lanes);
        char *start = reinterpret_cast<char *>(warp_read(reinterpret_cast<uintptr_t>(slot), lane));
        FOR_ROLLED (uint32_t at = lane_index() * sizeof(Words), end = warp_read(bytes, lane);
                    at < end; at += WARP_THREADS * sizeof(Words))
            store_words_relaxed(start + at, {0, 0});
    }
}

// A slot may be filled over several steps, and is wiped before the first. The link has room.
DEVICE void prepare_slot(gpu_link &link, bool fills, int line_class) {
    bool wipes = fills && link.labelled && !link.sends_zeros && !is_clean(link, line_class);
    uint32_t lanes = warp_ballot(wipes);
    if (!lanes) return;
    warp_barrier();
    wipe_slots(lanes, payload_of(link), wiped_bytes(link, line_class));
    if (wipes) link.sends_zeros = true;
}

// Whether the link's next slot may be polled.
DEVICE bool is_polled(const gpu_link &link, int line_class) {
    return link.polls_lines && is_clean(link, line_class);
}

// Waits for a polled slot's label, which shows that the ranks agree. It returns false after an
// abort.
DEVICE bool await_label(const gpu_rank &me, const gpu_link &link, bool needs_label,
                        const fifo_header &stamp) {
    return warp_wait(me, WAIT_COLLECTIVE, [&] {
        if (needs_label) needs_label = !has_label_arrived(me, link, stamp);
        return needs_label ? link.peer : -1;
    });
}
