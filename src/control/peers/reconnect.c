/* Ties that have been cut. The rank that dialed one dials it again, and the other pings: either way
 * a refusal shows that the peer has died, and silence to the outage limit that it is lost. */
#include "base/system.h"
#include "control/control.h"

enum {
    REDIAL_PAUSE_MS = 20,
    PING_PAUSE_MS = 50,
    NEXT_PING_PAUSE_MS = 500,
    /* Of the outage, this much has surely passed when a socket gives up on a silent host. */
    KNOWN_SILENCE_MS = (SOCKET_SILENCE_S - SOCKET_PROBE_S) * 1000,
};

static int64_t patience_ms(const struct bootstrap *peers, const struct connection *connection) {
    int64_t whole_ms = control_patience_ms(peers);
    return whole_ms && connection->was_silent ? whole_ms - KNOWN_SILENCE_MS : whole_ms;
}

/* Until init has gathered them, a rank knows only the contacts of those that it dials. */
static bool knows_endpoint(const struct bootstrap *peers, const struct tie *tie) {
    return tie->is_outgoing || peers->knows_endpoints;
}

void redial_tie(struct bootstrap *peers, struct tie *tie, int64_t now_ms) {
    struct connection *connection = &tie->connection;
    const struct endpoint *endpoint = &peers->endpoints[tie->peer];
    if (!connection->was_broken || connection->state == CONNECTION_OPEN ||
        connection->state == CONNECTION_ENDED)
        return;
    if (peers->sightings[tie->peer].presence == LEFT) {
        connection_end(connection, error_set(COMM_ERROR_REMOTE, "it has left"));
        return;
    }
    if (connection->state != CONNECTION_BROKEN || now_ms < redial_due_ms(peers, tie)) return;
    if (!knows_endpoint(peers, tie)) {
        connection_end(connection, error_set(COMM_ERROR_TIMEOUT, "it did not dial again"));
        return;
    }
    struct greeting greeting = {tie->is_outgoing ? tie->purpose : PURPOSE_PING, peers->rank,
                                tie->level};
    connection_connect(
        connection, endpoint, peers->secret, greeting,
        &(struct connector_options){.patience_ms = patience_ms(peers, connection),
                                    .paths = handover_paths(peers, tie->peer),
                                    .last_address = &connection->last_peer,
                                    .suspects_firewall = endpoint->machine != endpoint_machine()});
}

int64_t redial_due_ms(const struct bootstrap *peers, const struct tie *tie) {
    const struct connection *connection = &tie->connection;
    if (!knows_endpoint(peers, tie))
        return deadline_after(connection->broken_ms, patience_ms(peers, connection));
    if (tie->is_outgoing) return connection->broken_ms + REDIAL_PAUSE_MS;
    return connection->broken_ms + (connection->is_ping ? NEXT_PING_PAUSE_MS : PING_PAUSE_MS);
}
