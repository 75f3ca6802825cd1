/* How the kernels of comm_device.h wait. Every wait checks the abort word and shows in comm-status,
 * and none times out by itself. Programs use none of these names directly. */
#ifndef COMM_DEVICE_WAIT_H
#define COMM_DEVICE_WAIT_H

#include "device_fifo.h"

/* One thread's record of a wait. It starts zeroed. */
struct comm_waiter {
    uint32_t passes;
    uint64_t since_ns;
};

/* One pass of a thread's spin loop, which returns false after an abort. In each millisecond one
 * thread of the GPU reads the abort word from host memory, and copies it for all others. */
COMM_INLINE bool comm_keep_waiting(const comm_wait_state &wait, comm_waiter &waiter, int peer) {
    comm_spin();
    if (++waiter.passes % COMM_PASSES_PER_CHECK) return true;
    uint64_t now_ns = comm_clock_ns(), period = now_ns >> 20;
    if (comm_load_relaxed(wait.checked_at) != period &&
        comm_atomic_exchange(wait.checked_at, period) != period && comm_load_relaxed(wait.abort))
        comm_store_relaxed(wait.aborted, 1);
    if (!waiter.since_ns) waiter.since_ns = now_ns;
    uint64_t waited_ms = (now_ns - waiter.since_ns) / 1000000;
    if (waited_ms >= COMM_WAIT_THRESHOLD_MS)
        comm_store_relaxed(wait.awaited_peer, waited_ms << COMM_RANK_BITS | (uint64_t)peer);
    return !comm_load_relaxed(wait.aborted);
}

/* Many threads wait at once, so each adds only the time since the last of them did. */
COMM_INLINE void comm_end_wait(const comm_wait_state &wait, const comm_waiter &waiter) {
    if (!waiter.since_ns) return;
    uint64_t now_ns = comm_clock_ns();
    uint64_t from_ns = comm_atomic_exchange(wait.counted_until_ns, now_ns);
    if (from_ns < waiter.since_ns) from_ns = waiter.since_ns;
    uint32_t added_us = from_ns < now_ns ? (uint32_t)((now_ns - from_ns) / 1000) : 0;
    if (added_us)
        comm_store_relaxed(wait.reported_us,
                           comm_atomic_add32(wait.waited_us, added_us) + added_us);
    if (now_ns - waiter.since_ns >= COMM_WAIT_THRESHOLD_MS * 1000000ULL)
        comm_store_relaxed(wait.awaited_peer, 0);
}

/* One thread waits until `*word` has reached `target`, which `peer` brings about. */
COMM_INLINE bool comm_await_alone(const comm_wait_state &wait, int peer, const uint64_t *word,
                                  uint64_t target) {
    comm_waiter waiter = {0, 0};
    while (comm_load_acquire(word) < target)
        if (!comm_keep_waiting(wait, waiter, peer)) return false;
    comm_end_wait(wait, waiter);
    return true;
}

/* The same for several threads, of which the first has `word` and `target`. Meanwhile they deliver
 * what arrives through the FIFOs: from `peer`, and from the other ranks in turn, since `peer` may
 * itself be waiting for one of those to finish a put. */
COMM_INLINE bool comm_await(comm_threads threads, const comm_device_window_t &window, int peer,
                            const uint64_t *word, uint64_t target) {
    const comm_one_sided &state = window.state;
    if (!state.windows)
        return !comm_sync(threads,
                          threads.index == 0 && !comm_await_alone(state.wait, peer, word, target));
    const uint64_t reached = ~0ULL, aborted = ~1ULL;
    comm_waiter waiter = {0, 0};
    for (;;) {
        uint64_t event = reached, slot;
        while (threads.index == 0 && comm_load_acquire(word) < target) {
            int source = waiter.passes % 4 != 3 ? peer : waiter.passes / 4 % window.nranks;
            if (comm_fifo_take(&state.peers[source].incoming, &slot))
                event = slot << COMM_RANK_BITS | (uint64_t)source;
            if (!comm_keep_waiting(state.wait, waiter, peer) && event == reached) event = aborted;
            if (event != reached) break;
        }
        event = comm_share(threads, event);
        if (event == aborted) return false;
        if (event == reached) break;
        comm_fifo_deliver(threads, &state, (int)(event % (1 << COMM_RANK_BITS)),
                          event >> COMM_RANK_BITS);
    }
    comm_end_wait(state.wait, waiter);
    return true;
}

/* Sends a whole put, or a signal, through the FIFO to `peer`. */
COMM_INLINE bool comm_send_message(comm_threads threads, const comm_device_window_t &window,
                                   int peer, comm_message whole, const char *data) {
    comm_fifo *fifo = &window.state.peers[peer].outgoing;
    uint64_t done = 0;
    do {
        uint64_t slot = comm_share(threads, threads.index ? 0 : comm_atomic_add(&fifo->next, 1));
        if (!comm_await(threads, window, peer, fifo->credit, comm_fifo_needed_credit(slot)))
            return false;
        comm_message part = comm_message_part(fifo, whole, done);
        comm_fifo_send(threads, fifo, slot, part, data + done);
        done += part.bytes;
    } while (done < whole.bytes);
    return true;
}

/* A barrier. A rank whose wait has failed may have computed with anything, and must not signal. */
COMM_INLINE bool comm_has_failed(comm_threads threads, const comm_wait_state &wait) {
    return comm_sync(threads, threads.index == 0 && comm_load_relaxed(wait.aborted));
}

#endif
