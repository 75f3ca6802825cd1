// The operations on one end of a link, as one lane of the control warp performs them.
//
// In the bandwidth protocol, a slot's data is valid once its header has arrived, so the sender
// fences before it writes the header. In the latency protocol (like NCCL's LL), every 8 bytes carry
// their own flag, and the header only serves to check that both ranks run the same operation. The
// protocols share one slot counter but have separate memory, so old payload is never mistaken for a
// flag. A network link has no such memory, so its reader waits for the header, except as
// network_lines.cuh describes.
#pragma once

#include "move.cuh"
#include "wait.cuh"

// Flags repeat after 2^31 slots and are never zero, so lines are wiped twice in that time.
constexpr uint32_t FLAG_BIT = 1U << 31, WIPE_PERIOD = 1U << 30;

DEVICE uint32_t place_in_ring(const gpu_link &link) {
    return uint32_t(link.slot) & (link.depth - 1);
}

DEVICE char *lines_of(const gpu_link &link) {
    return reinterpret_cast<char *>(link.end.control + 1) +
           (place_in_ring(link) << link.lines_shift);
}

// Code that never uses a labelled link (see fifo_stride) saves instructions by passing false.
template <bool knows_labels = true>
DEVICE char *payload_of(const gpu_link &link) {
    uint32_t place = place_in_ring(link);
    uint32_t labels_bytes = knows_labels && link.labelled ? (place + 1) * FIFO_LINE_BYTES : 0;
    return link.end.payload + ((place << link.slot_shift) + labels_bytes);
}

template <bool latency>
DEVICE Slot slot_of(const gpu_link &link) {
    return {latency ? lines_of(link) : payload_of(link), uint32_t(link.slot) | FLAG_BIT};
}

// The latency protocol needs no ordering here, as give_credit explains.
template <bool latency>
DEVICE uint64_t load_credit(const gpu_link &link) {
    return latency ? load_relaxed(link.end.credit) : load_acquire(link.end.credit);
}

DEVICE bool knows_of_room(const gpu_link &link) {
    return fifo_has_room(link.credit, link.slot, link.depth);
}

DEVICE bool has_room(gpu_link &link) {
    if (!knows_of_room(link)) link.credit = load_credit<false>(link);
    return knows_of_room(link);
}

// The link as it will be `slots` from now.
DEVICE gpu_link link_after(gpu_link link, int slots) {
    link.slot += slots;
    return link;
}

// A whole warp calls this, each lane with a link of its own. It returns false after an abort.
DEVICE bool await_room(const gpu_rank &me, gpu_link &link, bool sends) {
    return warp_wait(me, WAIT_COLLECTIVE,
                     [&] { return sends && !has_room(link) ? link.peer : -1; });
}

DEVICE void store_counters(gpu_link &stored, const gpu_link &link) {
    stored.slot = link.slot;
    stored.credit = link.credit;
}

// A label's lap changes with every slot, so that it differs from that of the label before it.
DEVICE uint64_t label_lap_slot(const gpu_link &link) { return link.slot * FIFO_HEADERS; }

// A slot that belongs to another operation is recorded as a mismatch, and never counts as arrived.
DEVICE bool check_match(const gpu_rank &me, const gpu_link &link, fifo_header header,
                        fifo_header stamp) {
    if (fifo_matches(header, stamp)) return true;
    record_fault(me.status, me.journal, FAULT_MISMATCH, link.peer, stamp, fifo_unseal(header));
    return false;
}

DEVICE bool has_label_arrived(const gpu_rank &me, const gpu_link &link, fifo_header stamp) {
    Words words = load_words_relaxed(payload_of(link) - FIFO_LINE_BYTES);
    fifo_header label = {words.low, words.high};
    return fifo_has_arrived(label, label_lap_slot(link)) && check_match(me, link, label, stamp);
}

// The header of a labelled link may carry only the lap.
template <bool latency, bool knows_labels = !latency>
DEVICE bool has_arrived(const gpu_rank &me, const gpu_link &link, fifo_header stamp,
                        uint32_t *bytes = nullptr) {
    const fifo_header *at = fifo_header_at(link.end.control, link.slot);
    Words words = latency ? load_words_relaxed(at) : load_words_acquire(at);
    fifo_header header = {words.low, words.high};
    if (!fifo_has_arrived(header, link.slot)) return false;
    if (knows_labels && link.labelled && !fifo_unseal(header).signature)
        return has_label_arrived(me, link, stamp);
    if (bytes) *bytes = fifo_payload_bytes(header);
    return check_match(me, link, header, stamp);
}

// The sender calls this, then fences, and then calls `publish`.
DEVICE void write_label(const gpu_link &link, fifo_header stamp) {
    if (!link.labelled) return;
    fifo_header label = fifo_seal(stamp, label_lap_slot(link), 0);
    store_words_relaxed(payload_of(link) - FIFO_LINE_BYTES, {label.signature, label.envelope});
}

// The bandwidth protocol calls fence_release first.
DEVICE void publish(gpu_link &link, fifo_header stamp, uint32_t bytes) {
    fifo_header header = fifo_seal(stamp, link.slot, bytes);
    store_words_relaxed(fifo_header_at(link.end.control, link.slot),
                        {header.signature, header.envelope});
    link.slot++;
}

// The bandwidth protocol calls fence_release first, so that the sender cannot overwrite a slot that
// is still being read. The latency protocol need not: a line that was overwritten before it was
// read would have shown the wrong flag, and every line has been accepted.
DEVICE void give_credit(const gpu_link &link) { store_relaxed(link.end.credit, link.slot); }

DEVICE_CALLED void wipe_lines(char *lines, uint32_t bytes) {
    FOR_ROLLED (uint32_t at = 0; at < bytes; at += sizeof(Words))
        store_words_relaxed(lines + at, {0, 0});
    fence_release();
}

// Whether the receiver wipes this slot's lines before it returns the credit.
DEVICE bool is_wiped(uint64_t slot) {
    return uint32_t(slot + FIFO_HEADERS) % WIPE_PERIOD < FIFO_HEADERS;
}

// Moves on to the next slot. The receiver then owes the sender a credit.
DEVICE void finish_slot(gpu_link &link) {
    if (is_wiped(link.slot) && link.lines_shift) wipe_lines(lines_of(link), 1U << link.lines_shift);
    link.slot++;
}

DEVICE void release(gpu_link &link) {
    finish_slot(link);
    give_credit(link);
}
