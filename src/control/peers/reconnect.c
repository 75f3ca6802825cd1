#include "control/peers/reconnect.h"

enum {
    RECONNECT_PAUSE_MS = 20,
    PING_PAUSE_MS = 50,
    NEXT_PING_PAUSE_MS = 500,
    /* When a socket gives up on a silent host, at least this much of the outage has passed. */
    KNOWN_SILENCE_MS = (SOCKET_SILENCE_S - SOCKET_PROBE_S) * 1000,
};

static int64_t patience_ms(const struct context *context, const struct connection *connection) {
    int64_t whole_ms = context_patience_ms(context);
    return whole_ms && connection->was_silent ? whole_ms - KNOWN_SILENCE_MS : whole_ms;
}

static bool knows_endpoint(const struct address_book *book, const struct peer_connection *link) {
    return link->is_outgoing || book->is_complete;
}

void reconnect_step(const struct context *context, struct address_book *book,
                    struct peer_connection *link, int64_t now_ms) {
    struct connection *connection = &link->connection;
    if (connection->state != CONNECTION_BROKEN || now_ms < reconnect_due_ms(context, book, link))
        return;
    if (!knows_endpoint(book, link)) {
        connection_end(connection, error_set(COMM_ERROR_TIMEOUT, "it did not connect again"));
        return;
    }
    struct greeting greeting = {link->is_outgoing ? link->purpose : PURPOSE_PING, context->rank,
                                link->level};
    struct connector_options options = {.patience_ms = patience_ms(context, connection),
                                        .paths = address_book_paths(book, link->peer),
                                        .last_address = &connection->last_peer,
                                        .suspects_firewall =
                                            address_book_is_remote(book, link->peer)};
    connection_connect(connection, &book->endpoints[link->peer], context->secret, greeting,
                       &options);
}

int64_t reconnect_due_ms(const struct context *context, const struct address_book *book,
                         const struct peer_connection *link) {
    const struct connection *connection = &link->connection;
    if (!knows_endpoint(book, link))
        return deadline_after(connection->broken_ms, patience_ms(context, connection));
    if (link->is_outgoing) return connection->broken_ms + RECONNECT_PAUSE_MS;
    return connection->broken_ms + (connection->is_ping ? NEXT_PING_PAUSE_MS : PING_PAUSE_MS);
}
