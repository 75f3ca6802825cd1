/* Carries puts and signals to a rank whose memory is not mapped. Kernels and the host engine share
 * this code, and nothing in it waits for another rank. Programs use none of these names directly.
 *
 * The sender copies a message and its data into a slot of a FIFO, which the proxy moves like any
 * other. Whichever threads of the receiver are waiting then copy the data into the window. Slots
 * are finished in order, so a signal follows all earlier puts. */
#ifndef COMM_DEVICE_FIFO_H
#define COMM_DEVICE_FIFO_H

#include "device_layout.h"

COMM_INLINE uint64_t comm_counter_index(int peer, int signal) {
    return (uint64_t)peer * COMM_ALL_SIGNALS + signal;
}

COMM_INLINE uint64_t comm_fifo_lap(uint64_t slot) { return (slot / COMM_FIFO_SLOTS + 1) << 60; }

COMM_INLINE uint64_t *comm_fifo_header(uint64_t headers, uint64_t slot) {
    return (uint64_t *)headers + slot % COMM_FIFO_SLOTS * COMM_FIFO_HEADER_WORDS;
}

COMM_INLINE char *comm_fifo_slot(const struct comm_fifo *fifo, uint64_t slot) {
    return fifo->slots + slot % COMM_FIFO_SLOTS * fifo->slot_stride;
}

/* The sender may fill `slot` once the credit has reached this. */
COMM_INLINE uint64_t comm_fifo_needed_credit(uint64_t slot) {
    return slot < COMM_FIFO_SLOTS ? 0 : slot + 1 - COMM_FIFO_SLOTS;
}

/* The data has its alignment in the window, so that both copies can use the widest loads. */
COMM_INLINE uint64_t comm_message_data_offset(struct comm_message message) {
    return COMM_MESSAGE_BYTES + message.offset % 16;
}

/* The part of a put that goes into its next slot. Only the last part carries the signal. */
COMM_INLINE struct comm_message comm_message_part(const struct comm_fifo *fifo,
                                                  struct comm_message whole, uint64_t done) {
    struct comm_message part = {whole.window, whole.offset + done, whole.bytes - done, 0};
    uint64_t room = fifo->capacity - comm_message_data_offset(part);
    if (part.bytes <= room) part.signal = whole.signal;
    if (part.bytes > room) part.bytes = room;
    return part;
}

/* Publishes a slot that these threads have filled with the message's data. */
COMM_INLINE void comm_fifo_publish(struct comm_threads threads, const struct comm_fifo *fifo,
                                   uint64_t slot, struct comm_message message) {
    comm_sync(threads, false);
    if (threads.index != 0) return;
    *(struct comm_message *)comm_fifo_slot(fifo, slot) = message;
    comm_fence();
    uint64_t *header = comm_fifo_header(fifo->headers, slot);
    uint64_t sent_bytes = comm_message_data_offset(message) + message.bytes - fifo->label_bytes;
    comm_store_relaxed(&header[0], comm_fifo_lap(slot));
    comm_store_relaxed(&header[1], comm_fifo_lap(slot) | sent_bytes << 38);
}

/* Fills and publishes a slot that these threads have taken, and for which there is credit. */
COMM_INLINE void comm_fifo_send(struct comm_threads threads, const struct comm_fifo *fifo,
                                uint64_t slot, struct comm_message message, const char *data) {
    char *start = comm_fifo_slot(fifo, slot) + comm_message_data_offset(message);
    if (message.bytes) comm_copy(threads, start, data, message.bytes);
    comm_fifo_publish(threads, fifo, slot, message);
}

/* Whether a slot has arrived that nobody has taken yet. */
COMM_INLINE bool comm_fifo_peek(const struct comm_fifo *fifo, uint64_t *slot) {
    uint64_t headers = comm_load_acquire(&fifo->headers);
    if (!headers) return false;
    *slot = comm_load_relaxed(&fifo->next);
    return (comm_load_acquire(comm_fifo_header(headers, *slot) + 1) ^ comm_fifo_lap(*slot)) >> 60 ==
           0;
}

/* One thread calls this to take such a slot, if there is one. */
COMM_INLINE bool comm_fifo_take(struct comm_fifo *fifo, uint64_t *slot) {
    return comm_fifo_peek(fifo, slot) && comm_atomic_replace(&fifo->next, *slot, *slot + 1);
}

/* Whether an earlier put, which other threads may still be delivering, overlaps `message`. */
COMM_INLINE bool comm_fifo_overtakes(struct comm_threads threads, const struct comm_fifo *fifo,
                                     uint64_t slot, struct comm_message message) {
    uint64_t earlier = comm_load_acquire(&fifo->delivered) + threads.index;
    bool overlaps = false;
    for (; earlier < slot; earlier += threads.count) {
        const struct comm_message *other =
            (const struct comm_message *)comm_fifo_slot(fifo, earlier);
        overlaps |= other->window == message.window &&
                    other->offset < message.offset + message.bytes &&
                    message.offset < other->offset + other->bytes;
    }
    return comm_sync(threads, overlaps);
}

COMM_INLINE void comm_fifo_await_turn(const struct comm_fifo *fifo, uint64_t slot) {
    while (comm_load_acquire(&fifo->delivered) != slot) comm_spin();
}

/* Carries out the message in a slot that comm_fifo_take has given. Data for a window that this rank
 * has destroyed is dropped, since nobody can wait for it any more. */
COMM_INLINE void comm_fifo_deliver(struct comm_threads threads, const struct comm_one_sided *state,
                                   int peer, uint64_t slot) {
    struct comm_fifo *fifo = &state->peers[peer].incoming;
    const char *start = comm_fifo_slot(fifo, slot);
    struct comm_message message = *(const struct comm_message *)start;
    const struct comm_window_entry *window = &state->windows[message.window % COMM_MAX_WINDOWS];
    uint64_t extent = message.bytes ? comm_load_acquire(&window->extent) : 0;
    uint64_t window_bytes = extent << 16 >> 16;
    bool exists = extent && extent >> 48 == (message.window / COMM_MAX_WINDOWS & 0xffff);
    int signal = (int)(message.signal % (1 << COMM_SIGNAL_BITS));
    bool is_stray = signal > COMM_ALL_SIGNALS ||
                    (exists && (message.offset > window_bytes || message.bytes > fifo->capacity ||
                                message.bytes > window_bytes - message.offset));
    if (comm_fifo_overtakes(threads, fifo, slot, message)) comm_fifo_await_turn(fifo, slot);
    if (exists && !is_stray)
        comm_copy(threads, window->base + message.offset, start + comm_message_data_offset(message),
                  message.bytes);
    comm_sync(threads, false);
    if (threads.index != 0) return;
    comm_fifo_await_turn(fifo, slot);
    if (is_stray) comm_store_relaxed(state->stray_put, (uint64_t)peer + 1);
    comm_fence();
    if (signal && !comm_load_relaxed(state->stray_put)) {
        uint64_t *arrived = &state->arrived[comm_counter_index(peer, signal - 1)];
        comm_store_relaxed(arrived,
                           comm_load_relaxed(arrived) + 1 + (message.signal >> COMM_SIGNAL_BITS));
    }
    comm_store_relaxed(fifo->credit, slot + 1);
    comm_fence();
    comm_store_relaxed(&fifo->delivered, slot + 1);
}

/* Where the rank at `place` among the mapped ones counts a signal from `rank`. */
COMM_INLINE uint64_t *comm_mapped_counter(const struct comm_one_sided *state, int rank,
                                          int64_t place, int signal) {
    return (uint64_t *)(state->mapped_arrived + place * state->mapped_stride) +
           comm_counter_index(rank, signal);
}

/* One thread calls this after a fence. */
COMM_INLINE void comm_signal_mapped(const struct comm_one_sided *state, int rank, int peer,
                                    int64_t place, int signal) {
    comm_store_relaxed(comm_mapped_counter(state, rank, place, signal),
                       ++state->sent[comm_counter_index(peer, signal)]);
}

#endif
