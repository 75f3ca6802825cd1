/* A rank's windows. Frameworks create and destroy them from their allocator's thread, so any thread
 * may make these calls, in the GPU's context. */
#ifndef COMM_TRANSPORT_WINDOW_WINDOWS_H
#define COMM_TRANSPORT_WINDOW_WINDOWS_H

#include "collectives/zero_copy.h"
#include "transport/window/one_sided.h"

struct window {
    comm_window_t handle; /* No two windows get the same, so a stale one finds nothing. */
    uint64_t id;          /* the same on all ranks */
    char *base;           /* the part of the rank at place 0 */
    struct segment *segment;
    uint64_t *bytes;        /* of each rank's part */
    struct moe_layout *moe; /* It is NULL unless the window is a comm_moe_t, and goes with it. */
    uint64_t signals;       /* These bits of taken_signals go with it too. */

    /* The rest is private. */
    atomic_int references; /* one for the handle, and one for each call that is being issued */
    atomic_bool is_exposed;
    size_t allocated_bytes; /* zero if the memory is the caller's */
    struct window *next_retired;
};

/* Starts zeroed. */
struct windows {
    struct one_sided one_sided;
    struct segments segments;
    _Atomic uint64_t taken_signals; /* a bit for the pair of each comm_moe_t */
    atomic_size_t allocated_bytes;  /* of the windows whose memory the library has allocated */

    /* The rest is private. */
    pthread_mutex_t lock;
    void *by_handle;        /* a tree of tsearch */
    struct window *retired; /* These are destroyed, but operations may still use them. */
    uint8_t *is_taken;      /* for each entry of the table of windows */
    int count;
    uint64_t next_id;
    atomic_int exposed;
    uint64_t offers, ended_offers; /* These count the buffers that collectives have offered. */
};

void windows_init(struct windows *windows, struct links *links, comm_stream_t stream);

/* No kernel may be running. */
void windows_free(struct windows *windows);

/* Called by every rank, one call at a time, and succeeds on all or on none. `result` says how the
 * rank's preparations went. */
comm_result_t windows_create(struct windows *windows, const struct voter *voter,
                             comm_result_t result, void *pointer, size_t bytes,
                             comm_window_t *handle);

/* Ends the handle. The window itself stays until windows_free_retired. */
comm_result_t windows_retire(struct windows *windows, comm_window_t handle);

/* `is_idle(context)` tells whether all operations so far have ended. */
void windows_free_retired(struct windows *windows, bool has_graphs, bool (*is_idle)(void *),
                          void *context);

/* Keeps the window from being freed until windows_drop, by when its use must have been enqueued. */
comm_result_t windows_hold(struct windows *windows, comm_window_t handle, struct window **window);
static inline void windows_drop(struct window *window) { window->references--; }

/* Says that a graph uses the window, whose allocation then stays while there are graphs. */
static inline void windows_note_capture(struct window *window) {
    window->segment->is_captured = true;
}

/* Says that the user's kernels, which the library does not see, may use the window. */
static inline void windows_expose(struct windows *windows, struct window *window) {
    if (!atomic_exchange(&window->is_exposed, true)) windows->exposed++;
}

/* Whether there is such a window that the user has not destroyed. */
static inline bool windows_are_exposed(const struct windows *windows) {
    return windows->exposed > 0;
}

/* If these bytes lie in the allocation of a window, this describes them for a collective, and no
 * window is freed until that has been enqueued, as the second function says. */
bool windows_offer(struct windows *windows, const char *pointer, size_t bytes, bool captured,
                   struct buffer_place *place);
void windows_end_offers(struct windows *windows);

/* Turns the offered place of `pointer` into one at the window's multicast address. The result is
 * false if it has none that the NVSwitch can use. A place that no peer uses stays as it is. */
bool windows_use_multicast(struct windows *windows, const char *pointer,
                           struct buffer_place *place);

/* Gives the start of the peer's part, or NULL if that is not mapped. */
char *windows_peer_pointer(const struct windows *windows, const struct window *window, int peer);

#endif
