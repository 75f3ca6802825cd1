/* A control connection to another rank, with what has been sent and received on it. */
#ifndef COMM_CONTROL_PEERS_PEER_CONNECTION_H
#define COMM_CONTROL_PEERS_PEER_CONNECTION_H

#include "control/socket/connection.h"

struct peer_connection {
    struct peer_connection *next;
    struct connection connection;
    int peer;
    enum purpose purpose; /* This is PURPOSE_NEIGHBOUR, PURPOSE_RING or PURPOSE_PROBE. */
    int level;            /* For an outgoing neighbour: it is 2^level ranks ahead. */
    bool is_outgoing;     /* This rank connected, and so is the one that reconnects. */
    bool has_received;    /* At least one message has arrived. */
    bool is_finished;     /* The connection has ended, and the mesh has acted on that. */
    int64_t expires_ms;   /* An outgoing probe is closed at this time. */

    bool has_sent_loss;         /* The notice of the first lost rank has been sent. */
    bool has_sent_last_message; /* The goodbye or the failure has been sent. */

    /* Only progress.c uses the rest. */
    bool awaits_answer;            /* A query has been sent and not yet answered. */
    uint64_t sent_sequence;        /* The last report that was sent named this collective. */
    struct progress_report report; /* This is the last report that the peer sent. */
};

#endif
