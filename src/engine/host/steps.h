/* Steps on the host: the ends of links as a CPU uses them, and the moves between their slots. */
#ifndef COMM_ENGINE_HOST_STEPS_H
#define COMM_ENGINE_HOST_STEPS_H

#include "collectives/cursor.h"
#include "transport/links.h"

struct host_link {
    struct fifo_end end;
    uint64_t slot, credit; /* the next slot, and at a sender the credit last seen */
    int peer, channel;
    struct fifo_size size;
    struct network *network; /* NULL for a mapped link */
    /* The next two count slots, at a sender over a network. A call may not return before the first
     * has been delivered, since only small sends may be left to the network's own thread. The
     * second is how far that thread has been given the link. */
    uint64_t must_deliver, handed_over;
    struct user_buffers *user_buffers; /* NULL unless its transport takes them */
    /* At a sender, 1 + the last slot whose data the network reads from the user's buffer. */
    uint64_t user_buffer_end;
};

/* The peers that an operation is waiting for. */
struct host_wait {
    struct journal *journal;
    int peers[WAIT_KINDS]; /* -1 where nothing waits */
};

/* The links that one direction of a channel uses, by port. */
struct host_ports {
    struct host_link *from[MAX_PORTS], *to[MAX_PORTS];
    int own;
};

static inline char *host_link_slot(const struct host_link *link) {
    return link->end.payload + (link->slot & (link->size.depth - 1)) * link->size.slot_bytes;
}

/* Lends `bytes` at `at` as the payload of the link's next slot, if that saves time. A sender must
 * have room, and a receiver calls it before it looks for the slot. */
bool host_link_use_user_buffer(struct host_link *link, const char *at, uint32_t bytes,
                               bool sending);

/* Where the payload of the slot that has arrived is. */
char *host_link_received(const struct host_link *link);

/* Whether the network has finished reading from the user's buffers, so that they may change. */
static inline bool host_link_has_released_user_buffers(const struct host_link *link) {
    return !link->user_buffer_end ||
           __atomic_load_n(link->end.credit, __ATOMIC_ACQUIRE) >= link->user_buffer_end;
}

/* The control thread reads the journal meanwhile. */
static inline void host_store_entry(struct journal_entry *at, struct journal_entry entry) {
    __atomic_store_n(&at->signature, entry.signature, __ATOMIC_RELAXED);
    __atomic_store_n(&at->position, entry.position, __ATOMIC_RELAXED);
}

/* These never block. When the answer is no, they say in `wait` why. */
bool host_link_has_room(struct host_link *link, struct host_wait *wait, enum wait_kind kind);
bool host_link_has_arrived(struct host_link *link, struct fifo_header stamp, struct host_wait *wait,
                           enum wait_kind kind);
bool host_step_is_ready(const struct host_ports *ports, struct step step, struct fifo_header stamp,
                        struct host_wait *wait);

void host_link_publish(struct host_link *link, struct fifo_header stamp, uint32_t bytes);
void host_link_release(struct host_link *link);
void host_step_finish(const struct host_ports *ports, struct step step, struct fifo_header stamp);

/* Makes a move of zero-copy, whose sources and target all hold elements of the work's type. The
 * target may be one of the sources. */
void host_fold_buffers(const struct work *work, struct move move, const void **sources,
                       int source_count, void *target);

/* Lets a step's only move receive straight into the output. It comes before host_step_is_ready. */
void host_receive_into_output(const struct host_ports *ports, const struct work *work,
                              const struct step *step, struct move move);

/* `scratch` has room for a slot. */
void host_move(const struct host_ports *ports, const struct work *work, const struct step *step,
               struct move move, char *scratch);

#endif
