/* Reconnects a broken link, over another NIC if need be, and later returns it to its usual path.
 *
 * The sending end leads, and a link that still runs is left alone until step 3:
 *
 *   1. The sender opens a new socket.
 *   2. The receiver says that it is ready.
 *   3. The sender halts, and says which attempt this is, so that both take NICs of one rail.
 *   4. The receiver halts, and sends its resume offset.
 *   5. Both reopen their transport on the new socket, and go on from that offset.
 *
 * When one TCP link moves to another NIC, all links between the same two addresses move with it, at
 * both ends (failed_paths.h). */
#ifndef COMM_TRANSPORT_NET_FAILOVER_FAILOVER_H
#define COMM_TRANSPORT_NET_FAILOVER_FAILOVER_H

#include "transport/net/proxy/scheduler.h"

/* The failover state of one connection. It starts zeroed, but for the first three fields, and only
 * failover.c uses the others. */
struct failover {
    struct failover *next;
    struct proxy_scheduler *scheduler;
    struct proxy_connection *connection;

    enum failover_phase {
        FAILOVER_IDLE,
        FAILOVER_OPENING_SOCKET,
        FAILOVER_AWAITING_READY,
        FAILOVER_AWAITING_ATTEMPT,
        FAILOVER_AWAITING_OFFSET,
        FAILOVER_CONNECTING,
    } phase;
    int64_t phase_ms;      /* The phase began at this time. */
    int socket;            /* This is the new socket, in the three phases that await a message. */
    uint64_t message;      /* Each message of the handshake is one number. */
    size_t message_bytes;  /* This much of it has arrived. */
    bool was_reset;        /* The last new socket that broke was reset, and did not fall silent. */
    uint32_t sockets_seen; /* A receiver last handled this value of bootstrap_socket_event_count. */

    /* The rest is for the sending end. */
    uint32_t faults_seen;    /* It last handled this value of the connection's `fault_count`. */
    uint64_t checked_done;   /* All slots below this number are known to be acknowledged. */
    unsigned attempt;        /* This picks the path. Attempt 0 is the link's usual one. */
    int64_t due_ms;          /* The next connect may start at this time. */
    bool has_run;            /* The link has been connected at some time. */
    bool is_on_spare;        /* The link runs on another path than its usual one. */
    bool is_dormant;         /* The link is halted, and stays so until it has something to send. */
    bool was_last_try;       /* The latest connect began at the outage limit. */
    bool takes_any_path;     /* The latest connect may take whichever path works. */
    int64_t return_pause_ms; /* The link waits this long between tries of its usual path. */
    int64_t path_trusted_ms; /* Only a later failure of its path makes it follow other links. */

    /* These describe the outage under way, if `outage_ms` is not zero. */
    int64_t outage_ms; /* The outage began at this time. */
    bool is_returning; /* The link halted by choice, to return to its usual path. */
    int reconnections; /* It has connected this often since, without getting data through. */
    char cause[ERROR_MESSAGE_BYTES / 4];
};

/* Does what is due, and tells `poller` what to wait for until the next periodic step. All calls
 * come from one thread. */
void failover_step(struct failover *failover, struct poller *poller, int64_t now_ms);

/* Ends a handshake that is under way, if there is one. */
void failover_cancel(struct failover *failover);

#endif
