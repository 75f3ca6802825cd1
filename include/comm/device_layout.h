/* The memory that comm_device.h's inlined code shares with the library. Programs use none of these
 * names directly. */
#ifndef COMM_DEVICE_LAYOUT_H
#define COMM_DEVICE_LAYOUT_H

#include <stdint.h>

/* It rises with every change to this folder that a compiled kernel would notice. */
#define COMM_DEVICE_LAYOUT 1

enum {
    COMM_ALL_SIGNALS = 512, /* Those from COMM_SIGNALS on are the library's own. */
    COMM_SIGNAL_BITS = 16,
    COMM_MAX_WINDOWS = 1 << 16,
    COMM_FIFO_SLOTS = 16,
    COMM_FIFO_HEADER_WORDS = 4, /* the distance between two headers */
    COMM_MESSAGE_BYTES = 128,   /* A slot's data follows a comm_message at this distance. */
    COMM_RANK_BITS = 18,
    COMM_WAIT_THRESHOLD_MS = 20
};

/* What a slot asks its receiver to do. */
struct comm_message {
    uint64_t window, offset, bytes;
    /* One more than the signal to raise afterwards, or zero. The bits from COMM_SIGNAL_BITS on say
     * how many further times it is raised. */
    uint64_t signal;
};

/* One end of the FIFO between two ranks that cannot map each other's memory. Any number of thread
 * blocks may use it at once, since each takes a slot of its own from `next`. */
struct comm_fifo {
    uint64_t headers; /* This address is zero until the other fields are set. */
    uint64_t *credit;
    char *slots;
    uint32_t slot_stride, capacity;
    uint32_t label_bytes; /* The transport sends this much more than a header says. */
    uint64_t next;
    uint64_t delivered; /* The receiver has finished this many slots. */
};

struct comm_peer {
    int64_t place; /* of its memory among the mapped ranks, or -1 if it is not mapped */
    struct comm_fifo outgoing, incoming;
};

/* Window w is entry w % COMM_MAX_WINDOWS of a rank's table. */
struct comm_window_entry {
    char *base;
    uint64_t extent; /* its bytes in the low 48 bits, below w / COMM_MAX_WINDOWS; zero if unused */
};

/* How a wait learns of an abort, and shows in comm-status. The first four are in the memory of the
 * GPU, and the rest in the host's, which is slow to read. */
struct comm_wait_state {
    uint64_t *aborted, *checked_at, *counted_until_ns;
    uint32_t *waited_us;
    const uint64_t *abort;
    uint64_t *awaited_peer, *reported_us;
};

/* A rank's state for one-sided calls. The counters have COMM_ALL_SIGNALS words for each rank. */
struct comm_one_sided {
    struct comm_peer *peers;
    uint64_t *arrived, *sent, *awaited;
    char *mapped_arrived; /* `arrived` of the rank at place 0 */
    uint64_t mapped_stride;
    const struct comm_window_entry *windows; /* It is NULL if every peer is mapped. */
    uint64_t *stray_put; /* One more than a rank whose put lay outside its window goes here. */
    struct comm_wait_state wait;
};

/* A window, as a kernel takes it: by value. */
typedef struct {
    int rank, nranks;

    /* The rest is private. */
    uint64_t id;
    char *base; /* of the rank at place 0 */
    uint64_t stride;
    struct comm_one_sided state;
} comm_device_window_t;

#endif
