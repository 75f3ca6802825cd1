/* libcomm's one-sided calls from inside a kernel, for any peer on any host. Compile with nvcc for
 * sm_75 or later; host code may include this from C too.
 *
 * All threads of a block make a call together, with the same arguments. With COMM_WARP as the
 * template argument, the 32 threads of a warp do. Arguments are not checked. A call returns false
 * once the communicator has failed or has been aborted, and the kernel should then return.
 *
 * Signals belong to the communicator, and are the ones of comm_signal and comm_wait_signal. Only
 * one block or warp at a time may raise a given signal of a given peer, and only one may wait for
 * it, so give each block a signal of its own. */
#ifndef COMM_DEVICE_H
#define COMM_DEVICE_H

#include "comm.h"
#include "comm/device_layout.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Fills the argument through which kernels use `window`. The call is local, and connects to every
 * peer whose memory is not mapped. The argument is good until the window is destroyed, also after
 * comm_abort; kernels that use it must end before comm_suspend and comm_destroy. */
#define comm_window_get_device(comm, window, argument)                                             \
    comm_window_get_device_layout(comm, window, argument, COMM_DEVICE_LAYOUT)

COMM_API comm_result_t comm_window_get_device_layout(comm_t comm, comm_window_t window,
                                                     comm_device_window_t *argument, int layout);

#ifdef __cplusplus
}
#endif

#ifdef __CUDACC__
#include "comm/device_hardware.h"
#endif

#if defined(COMM_DEVICE_HARDWARE_H) && defined(__cplusplus)
#include "comm/device_copy.h"
#include "comm/device_wait.h"

enum comm_scope { COMM_BLOCK, COMM_WARP };

/* Gives the start of the peer's part of the window, or NULL if this GPU cannot load and store
 * there. Any single thread may call this. */
COMM_INLINE void *comm_device_peer_pointer(const comm_device_window_t &window, int peer) {
    int64_t place = window.state.peers[peer].place;
    return place < 0 ? nullptr : window.base + place * window.stride;
}

/* Copies `bytes` to `offset` in the peer's part of the window. `data` may be in shared memory. All
 * threads see it as the others wrote it before the call, and may overwrite it after the call. */
template <comm_scope scope = COMM_BLOCK>
COMM_INLINE bool comm_device_put(const comm_device_window_t &window, int peer, size_t offset,
                                 const void *data, size_t bytes) {
    comm_threads threads = comm_threads_of(scope == COMM_BLOCK);
    char *mapped = (char *)comm_device_peer_pointer(window, peer);
    if (!mapped)
        return comm_send_message(threads, window, peer, {window.id, offset, bytes, 0},
                                 (const char *)data);
    comm_sync(threads, false);
    comm_copy(threads, mapped + offset, (const char *)data, bytes);
    return !comm_has_failed(threads, window.state.wait);
}

/* Raises one of the peer's signals. When the peer has waited for it, it sees what these threads
 * have put to it, or stored through its pointer. */
template <comm_scope scope = COMM_BLOCK>
COMM_INLINE bool comm_device_signal(const comm_device_window_t &window, int peer, int signal) {
    comm_threads threads = comm_threads_of(scope == COMM_BLOCK);
    int64_t place = window.state.peers[peer].place;
    if (comm_has_failed(threads, window.state.wait)) return false;
    if (place < 0)
        return comm_send_message(threads, window, peer, {0, 0, 0, (uint64_t)signal + 1}, nullptr);
    if (threads.index != 0) return true;
    comm_fence();
    comm_signal_mapped(&window.state, window.rank, peer, place, signal);
    return true;
}

/* Waits until the peer has raised the signal `count` more times than earlier waits have taken. */
template <comm_scope scope = COMM_BLOCK>
COMM_INLINE bool comm_device_wait(const comm_device_window_t &window, int peer, int signal,
                                  int count = 1) {
    comm_threads threads = comm_threads_of(scope == COMM_BLOCK);
    uint64_t index = comm_counter_index(peer, signal);
    uint64_t target = threads.index == 0 ? window.state.awaited[index] += count : 0;
    return comm_await(threads, window, peer, &window.state.arrived[index], target);
}

/* Raises the signal of every other rank, and waits for it from each. */
template <comm_scope scope = COMM_BLOCK>
COMM_INLINE bool comm_device_barrier(const comm_device_window_t &window, int signal) {
    comm_threads threads = comm_threads_of(scope == COMM_BLOCK);
    const comm_one_sided &state = window.state;
    if (comm_has_failed(threads, state.wait)) return false;
    /* Each mapped peer has a thread of its own. The FIFOs to the others need all threads. */
    for (int peer = threads.index; peer < window.nranks; peer += threads.count) {
        int64_t place = state.peers[peer].place;
        if (place < 0 || peer == window.rank) continue;
        comm_fence();
        comm_signal_mapped(&state, window.rank, peer, place, signal);
    }
    for (int i = 0; state.windows && i < 2 * window.nranks; i++) {
        int peer = (window.rank + i) % window.nranks;
        if (state.peers[peer].place >= 0) continue;
        if (!(i < window.nranks ? comm_device_signal<scope>(window, peer, signal)
                                : comm_device_wait<scope>(window, peer, signal)))
            return false;
    }
    bool failed = false;
    for (int peer = threads.index; peer < window.nranks && !failed; peer += threads.count) {
        uint64_t index = comm_counter_index(peer, signal);
        if (state.peers[peer].place >= 0 && peer != window.rank)
            failed =
                !comm_await_alone(state.wait, peer, &state.arrived[index], ++state.awaited[index]);
    }
    return !comm_sync(threads, failed);
}

#endif
#endif
