/* One end of a network link: it connects, and then moves slots between its FIFO and the transport.
 *
 * A connection has no thread of its own. Whichever thread holds its lock makes it progress. */
#ifndef COMM_TRANSPORT_NET_PROXY_CONNECTION_H
#define COMM_TRANSPORT_NET_PROXY_CONNECTION_H

#include "control/socket/event_loop.h"
#include "transport/net/backend.h"

enum proxy_connection_state {
    PROXY_AWAITING_SOCKET,
    PROXY_EXCHANGING_ADDRESSES,
    PROXY_RUNNING,
    PROXY_HALTED, /* It has lost its socket, and waits for failover to give it another. */
    PROXY_FAILED, /* Its error is held back for a while, as the control plane may know the cause. */
};

/* What all connections of a communicator share. */
struct proxy_context {
    struct network_owner owner;
    struct backend backend;
    const struct failover_ops *failover_ops; /* It is NULL if these connections do not fail over. */
    struct event_loop_member *failover_member; /* A connection wakes this when a fault halts it. */
    int socket_events;    /* Receiving ends add their sockets to this epoll set, unless it is -1. */
    atomic_bool saw_bulk; /* A connection sets this when it moves a large slot. */
};

struct proxy_connection {
    struct proxy_context *context;
    struct proxy_connection *next;         /* This links all connections of a scheduler. */
    struct proxy_connection *next_of_peer; /* This links those of a network to the same peer. */
    struct network_link link;

    /* These belong to the scheduler. */
    uint64_t moved_in_pass; /* A slot last moved in this pass over all receivers. */
    struct proxy_connection *_Atomic next_active;
    _Atomic uint64_t busy_at_age; /* This was the scheduler's age when there last was work. */
    atomic_bool is_active;

    /* Any thread may read these, to see without the lock whether there is work. */
    atomic_bool locked;
    atomic_bool wants_data; /* A receiving end should ask the transport for slots. */
    _Atomic enum proxy_connection_state state;
    _Atomic uint64_t done; /* The transport has finished this many slots. */
    _Atomic int64_t
        not_before_ns; /* While it connects or has failed, it is next due at this time. */

    /* The rest belongs to the thread that holds the lock. */
    uint64_t offered; /* The transport has been offered this many slots. */
    void *transport_link;
    comm_transport_ring_t ring;
    comm_transport_slot_t slots[FIFO_HEADERS];
    char address[COMM_TRANSPORT_MAX_ADDRESS_BYTES] __attribute__((aligned(16)));
    char peer_address[COMM_TRANSPORT_MAX_ADDRESS_BYTES] __attribute__((aligned(16)));
    size_t address_bytes_sent, address_bytes_received;
    comm_result_t error;
    char error_text[ERROR_MESSAGE_BYTES / 2];  /* This says why it failed, or last halted. */
    uint32_t fault_count;                      /* This many faults have halted it. */
    char path_name[BOOTSTRAP_PATH_NAME_BYTES]; /* It last moved data over this path. */
    struct meter *meter; /* It is NULL at the end that does not time the link. */
    int64_t timed_ns;    /* The slots that finish next began at this time, unless it is zero. */
};

/* `connection` starts zeroed. */
void proxy_connection_open(struct proxy_connection *connection, struct proxy_context *context,
                           const struct network_link *link);
void proxy_connection_close(struct proxy_connection *connection);

/* Whether progress would move slots, as opposed to connecting or reporting an error. */
static inline bool proxy_connection_is_set_up(const struct proxy_connection *connection) {
    enum proxy_connection_state state = connection->state;
    return state == PROXY_RUNNING || state == PROXY_HALTED;
}

/* Whether this is a sending end with a published slot that the transport has not finished. */
bool proxy_connection_has_unsent(const struct proxy_connection *connection);

/* Whether this is a receiving end whose kernel has returned a slot that the transport has not
 * finished. If it closed now, the sender might take that slot for lost. */
bool proxy_connection_is_overtaken(const struct proxy_connection *connection);

/* Gives the error of a failed connection, and makes its message the pending one. */
comm_result_t proxy_connection_error(const struct proxy_connection *connection);

/* Keeps a failed connection from failing the communicator, and lets its other end know. Only one
 * thread may be using the connection. */
bool proxy_connection_retire_if_failed(struct proxy_connection *connection);

/* If the link uses the caller's memory, this waits for the lock and stops it for good. */
void proxy_connection_release_user_buffers(struct proxy_connection *connection);

static inline bool proxy_connection_try_lock(struct proxy_connection *connection) {
    return !connection->locked && !atomic_exchange(&connection->locked, true);
}

void proxy_connection_lock(struct proxy_connection *connection);

static inline void proxy_connection_unlock(struct proxy_connection *connection) {
    atomic_store_explicit(&connection->locked, false, memory_order_release);
}

/* ---- The rest needs the lock ---- */

/* Connects or moves slots without blocking, and returns whether anything moved. */
bool proxy_connection_progress(struct proxy_connection *connection);

/* The same, but it does nothing once the connection is set up. */
void proxy_connection_progress_setup(struct proxy_connection *connection);

/* Fails it with the pending message. */
void proxy_connection_fail(struct proxy_connection *connection, comm_result_t error);

/* These call the operations of failover_ops.h, and an error shows in the connection's state.
 * Halting gives the resume offset, and reopening takes over `socket`. */
uint64_t proxy_connection_halt(struct proxy_connection *connection);
void proxy_connection_reopen(struct proxy_connection *connection, int socket, unsigned attempt,
                             uint64_t resume_offset);
bool proxy_connection_has_unacknowledged(struct proxy_connection *connection);

/* Starts again with `socket`, in place of a first socket that has carried nothing. */
void proxy_connection_replace_socket(struct proxy_connection *connection, int socket);

#endif
