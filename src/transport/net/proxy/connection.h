/* One end of a network link: connects it, then moves slots between its FIFO and the transport. */
#ifndef COMM_TRANSPORT_NET_PROXY_CONNECTION_H
#define COMM_TRANSPORT_NET_PROXY_CONNECTION_H

#include "transport/net/failover/background_progress.h"
#include "transport/net/failover/failover.h"
#include "transport/net/selection.h"
#include <pthread.h>

enum pump_state {
    PUMP_AWAITING_SOCKET,
    PUMP_SWAPPING_ADDRESSES,
    PUMP_RUNNING,
    PUMP_HALTED, /* it has no connection, until healing gives it one */
    PUMP_BROKEN, /* its error is held back in case the control plane knows a better one */
};

/* What all pumps of a communicator share. One thread adds pumps while others walk the list. */
struct pumps {
    struct network_owner owner;
    struct carrier carrier;
    const struct mender *mender; /* NULL if the links do not heal */
    struct tender tender;
    struct pump *_Atomic newest;
    int arrivals;         /* -1, or an epoll set that receiving ends join with their sockets */
    atomic_bool saw_bulk; /* set when a large slot moves */
    uint64_t passes;      /* over all receivers, which only one thread makes */

    /* Each pass looks at the listed pumps, and at a few of the others in turn. */
    struct pump *_Atomic listed;
    pthread_mutex_t list_lock; /* for those who change the list; it is walked without */
    atomic_int unlisted_count;
    struct pump *_Atomic next_visited;
    _Atomic uint64_t age;         /* grows with each pass; see rounds.c */
    _Atomic uint32_t idle_passes; /* since anything moved */
    _Atomic int64_t visited_ns;
};

struct pump {
    struct pumps *all;
    struct pump *older, *older_of_peer;
    struct network_link link;
    uint64_t moved_in_pass;
    struct pump *_Atomic next_listed;
    _Atomic uint64_t busy_at_age;

    /* Any thread may read these, to see without the lock whether there is work. */
    _Atomic uint64_t done;
    _Atomic int64_t not_before_ns; /* when a pump that is not running next needs a turn */
    _Atomic enum pump_state state;
    atomic_bool wanted; /* a receiving end should look for data */
    atomic_bool locked, is_listed;

    /* The rest belongs to the thread that holds the lock. */
    uint64_t offered;
    void *transport_link;
    comm_transport_ring_t ring;
    comm_transport_slot_t slots[FIFO_HEADERS];
    char address[COMM_TRANSPORT_MAX_ADDRESS_BYTES] __attribute__((aligned(16)));
    char peer_address[COMM_TRANSPORT_MAX_ADDRESS_BYTES] __attribute__((aligned(16)));
    size_t address_bytes_sent, address_bytes_received;
    comm_result_t error;
    char error_text[ERROR_MESSAGE_BYTES / 2]; /* or why it was last cut */
    uint32_t cuts;                            /* faults that have halted it */
    char way[BOOTSTRAP_PATH_NAME_BYTES];      /* by which it last moved data */
    struct healing healing;
    struct meter *meter; /* NULL at the end that does not time the link */
    int64_t timed_ns;    /* zero, or when the slots that are next to finish set out */
};

/* ---- rounds.c ---- */

/* Starts connecting a new pump, which `pumps` owns. */
comm_result_t pumps_add(struct pumps *pumps, const struct network_link *link, struct pump **added);

/* Gives a turn to each pump that has work and no other thread; true if anything moved. A receiving
 * end has work while it is `wanted`, or with `all_receivers` every few passes at least. A link of
 * sends that has been quiet may take many passes to be noticed, unless pump_want names it. */
bool pumps_run(struct pumps *pumps, bool all_receivers);

/* Has the next pass look at this end: for data, or for a slot that has been published. */
void pump_want(struct pump *pump);

/* No other thread may be running them. */
void pumps_destroy(struct pumps *pumps);

/* ---- pump.c ---- */

/* `pump` starts zeroed. Once this has run, pump_close follows. */
void pump_open(struct pump *pump, struct pumps *all, const struct network_link *link);
void pump_close(struct pump *pump);

static inline bool pump_try_lock(struct pump *pump) {
    return !pump->locked && !atomic_exchange(&pump->locked, true);
}

void pump_lock(struct pump *pump);

static inline void pump_unlock(struct pump *pump) {
    atomic_store_explicit(&pump->locked, false, memory_order_release);
}

/* Under the lock; true if anything moved. */
bool pump_take_turn(struct pump *pump);

/* Whether a turn would move slots, and not connect. */
static inline bool pump_has_connected(const struct pump *pump) {
    enum pump_state state = pump->state;
    return state == PUMP_RUNNING || state == PUMP_HALTED;
}

/* The bootstrap's path for a sending end's socket. Attempt 0 gives its usual one. */
int pump_path(const struct pump *pump, unsigned attempt);

/* For healing, all under the lock. */

/* Takes a turn, unless it has connected. */
void pump_advance(struct pump *pump);

/* These are the mender's, and a failure shows in the pump's state. The second takes `socket`. */
uint64_t pump_halt(struct pump *pump);
void pump_reopen(struct pump *pump, int socket, unsigned attempt, uint64_t mark);
bool pump_owes(struct pump *pump);

/* Takes `socket` in place of a first one that has carried nothing. */
void pump_start_over(struct pump *pump, int socket);

/* A pair of interfaces, or an RDMA port. */
void pump_name_way(const struct pump *pump, char way[BOOTSTRAP_PATH_NAME_BYTES]);

/* With the pending message. */
void pump_break(struct pump *pump, comm_result_t error);

/* For the only thread that runs them: keeps a broken pump from failing the communicator, and lets
 * its other end know. */
bool pump_retire_if_broken(struct pump *pump);

/* Waits for the turn in hand, and then keeps the pump from moving slots again. */
void pump_end_loans(struct pump *pump);

/* Of a broken pump, with its message. */
comm_result_t pump_error(const struct pump *pump);

/* Whether this is a sending end with a published slot that has not left. */
bool pump_has_unsent(const struct pump *pump);

#endif
