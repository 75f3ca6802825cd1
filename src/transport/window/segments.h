/* Maps one allocation of each rank of a domain at a fixed stride, so that a peer's address is a
 * multiplication away. The stride is a multiple of 4 GiB, as NCCL's device API needs.
 *
 * A mapping keeps its memory alive, so a rank that frees its own cannot make a peer fault. */
#ifndef COMM_TRANSPORT_WINDOW_SEGMENTS_H
#define COMM_TRANSPORT_WINDOW_SEGMENTS_H

#include "transport/nvls.h"
#include <pthread.h>

/* Windows in the same allocations share one segment. */
struct segment {
    uint64_t id; /* Segments that one call has made on all ranks have the same, and no others. */
    struct region *own;
    char *start;   /* The user knows `own` at this address. */
    char *pointer; /* This address in there is `base` plus this rank's place times `stride`. */
    char *base;
    size_t stride;
    atomic_bool is_captured;   /* A graph may use it. */
    atomic_bool has_multicast; /* All ranks have bound their allocations to `multicast`. */
    struct multicast multicast;

    /* The rest is private. */
    int references;
    struct address_range *range;
    struct segment *next_with_own; /* It has the same allocation here, and others at the peers. */
    struct segment_part *parts;
};

/* Starts zeroed. */
struct segments {
    pthread_mutex_t lock;
    void *by_address;            /* a tree of tsearch, by `start` */
    struct address_range *range; /* New segments go here while it has room. */
    uint64_t calls;
};

/* Whether the two ranks map each other's windows. */
static inline bool segments_are_mapped(const struct member *me, int peer) {
    return peer == me->rank ||
           local_uses(me, peer, me->plan->on_gpu ? TRANSPORT_P2P : TRANSPORT_SHM);
}

/* The number of strides to the peer's memory, or -1 if that is not mapped. */
static inline int segments_place_of(const struct member *me, int peer) {
    return segments_are_mapped(me, peer) ? me->plan->domains.index[peer] : -1;
}

/* Called by every rank, and succeeds on all or on none. `own` is NULL if `result` is an error.
 * It holds `pointer`; if that is NULL, the user gets to know `own` only as this maps it. */
comm_result_t segments_map(struct segments *segments, const struct member *me,
                           const struct voter *voter, comm_result_t result, struct region *own,
                           char *pointer, struct segment **segment);

/* Called by every rank. It gives the segment a multicast address if collectives can use one, and
 * fails only with the communicator. */
comm_result_t segments_bind_multicast(struct segment *segment, const struct member *me,
                                      const struct voter *voter);

/* Gives a segment whose own allocation holds these bytes, or NULL. It takes no reference. */
struct segment *segments_find(struct segments *segments, const void *pointer, size_t bytes);

/* All ranks call these for a segment whose GPU memory the library has allocated. The first frees
 * that memory but keeps its addresses. The second maps new memory there, and succeeds on all or on
 * none. */
void segments_release_memory(const struct member *me, struct segment *segment);
comm_result_t segments_restore_memory(const struct member *me, const struct voter *voter,
                                      struct segment *segment);

/* `segment` may be NULL. No kernel may be using the last reference. */
void segments_release(struct segments *segments, const struct member *me, struct segment *segment);

#endif
