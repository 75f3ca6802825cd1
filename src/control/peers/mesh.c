#include "control/peers/mesh.h"
#include "base/system.h"
#include "control/peers/reconnect.h"
#include <sys/param.h>

struct mesh {
    struct context *context;
    struct address_book *book;
    struct mesh_handlers handlers;
    struct peer_connection *connections;
    struct peer_connection *ahead[RANK_BITS], *behind[RANK_BITS]; /* Both are indexed by level. */
    enum presence *presence;                                      /* There is one for each rank. */
};

/* ---- Connections ---- */

static struct peer_connection *add_connection(struct mesh *mesh, int peer, enum purpose purpose,
                                              bool is_outgoing) {
    struct peer_connection *link;
    if (SYSTEM_ALLOCATE(link, 1) != COMM_SUCCESS) return NULL;
    *link = (struct peer_connection){
        .next = mesh->connections, .peer = peer, .purpose = purpose, .is_outgoing = is_outgoing};
    link->connection.is_resumable = purpose != PURPOSE_PROBE;
    return mesh->connections = link;
}

static void remove_connection(struct peer_connection **place) {
    struct peer_connection *link = *place;
    *place = link->next;
    connection_close(&link->connection);
    free(link);
}

comm_result_t mesh_create(struct mesh **created, struct context *context, struct address_book *book,
                          struct mesh_handlers handlers) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    struct mesh *mesh = *created;
    *mesh = (struct mesh){context, book, .handlers = handlers};
    int rank = context->rank, nranks = context->nranks;
    COMM_TRY(SYSTEM_ALLOCATE(mesh->presence, nranks));
    for (int level = 0; level < context->levels; level++) {
        int distance = 1 << level;
        mesh->ahead[level] =
            add_connection(mesh, (rank + distance) % nranks, PURPOSE_NEIGHBOUR, true);
        mesh->behind[level] =
            add_connection(mesh, (rank + nranks - distance) % nranks, PURPOSE_NEIGHBOUR, false);
        if (!mesh->ahead[level] || !mesh->behind[level]) return COMM_ERROR_SYSTEM;
        mesh->ahead[level]->level = level;
    }
    return COMM_SUCCESS;
}

void mesh_free(struct mesh *mesh) {
    if (!mesh) return;
    while (mesh->connections) remove_connection(&mesh->connections);
    free(mesh->presence);
    free(mesh);
}

struct peer_connection *mesh_connections(const struct mesh *mesh) {
    return mesh->connections;
}
struct peer_connection *mesh_ahead(const struct mesh *mesh, int level) {
    return mesh->ahead[level];
}
struct peer_connection *mesh_behind(const struct mesh *mesh, int level) {
    return mesh->behind[level];
}
enum presence mesh_presence(const struct mesh *mesh, int rank) { return mesh->presence[rank]; }

int mesh_next_present(const struct mesh *mesh, int direction) {
    int own = mesh->context->rank, nranks = mesh->context->nranks, rank = own;
    do rank = (rank + direction + nranks) % nranks;
    while (rank != own && mesh->presence[rank] != PEER_PRESENT);
    return rank;
}

/* ---- Accepting and connecting ---- */

static struct connection *connection_for(struct mesh *mesh, const struct greeting *greeting) {
    struct peer_connection *link = NULL;
    if (greeting->purpose == PURPOSE_NEIGHBOUR && greeting->tag < (uint64_t)mesh->context->levels)
        link = mesh->behind[greeting->tag];
    if (greeting->purpose == PURPOSE_RING)
        for (link = mesh->connections; link; link = link->next)
            if (link->purpose == PURPOSE_RING && !link->is_outgoing && link->peer == greeting->rank)
                break;
    if (!link && (greeting->purpose == PURPOSE_RING || greeting->purpose == PURPOSE_PROBE)) {
        link = add_connection(mesh, greeting->rank, greeting->purpose, false);
        if (!link) failure_raise(mesh->context->failure, COMM_ERROR_SYSTEM);
    }
    return link && link->peer == greeting->rank ? &link->connection : NULL;
}

void mesh_accept(struct mesh *mesh, int socket, const struct greeting *greeting) {
    struct connection *connection = connection_for(mesh, greeting);
    if (!connection)
        socket_close(&socket);
    else if (connection->state == CONNECTION_ENDED)
        socket_reset(&socket); /* An orderly close would say that this rank has died. */
    else
        connection_adopt(connection, socket);
}

static void start_connecting(struct mesh *mesh, struct peer_connection *link) {
    const struct context *context = mesh->context;
    connection_connect(
        &link->connection, &mesh->book->endpoints[link->peer], context->secret,
        (struct greeting){link->purpose, context->rank, link->level},
        &(struct connector_options){.patience_ms = context_patience_ms(context),
                                    .paths = address_book_paths(mesh->book, link->peer)});
}

void mesh_start(struct mesh *mesh, const struct endpoint neighbours[RANK_BITS]) {
    for (int level = 0; level < mesh->context->levels; level++) {
        mesh->book->endpoints[mesh->ahead[level]->peer] = neighbours[level];
        start_connecting(mesh, mesh->ahead[level]);
    }
}

/* An existing probe serves only as another probe, and only if this rank decides when it ends. */
static struct peer_connection *find_or_connect(struct mesh *mesh, int peer, enum purpose purpose) {
    struct peer_connection *link;
    for (link = mesh->connections; link; link = link->next)
        if (link->peer == peer && !link->is_finished &&
            (link->purpose != PURPOSE_PROBE || (purpose == PURPOSE_PROBE && link->is_outgoing)))
            return link;
    link = mesh->book->is_complete ? add_connection(mesh, peer, purpose, true) : NULL;
    if (!link) return NULL;
    start_connecting(mesh, link);
    mesh->handlers.on_connect(mesh->handlers.argument, link);
    return link;
}

struct peer_connection *mesh_reach(struct mesh *mesh, int peer, int64_t until_ms) {
    if (peer == mesh->context->rank || mesh->presence[peer] != PEER_PRESENT) return NULL;
    struct peer_connection *link = find_or_connect(mesh, peer, PURPOSE_PROBE);
    if (link) link->expires_ms = MAX(link->expires_ms, until_ms);
    return link;
}

void mesh_close_ring(struct mesh *mesh) {
    int next = mesh_next_present(mesh, 1);
    if (next != mesh->context->rank) find_or_connect(mesh, next, PURPOSE_RING);
}

/* ---- Messages ---- */

void mesh_flood(struct mesh *mesh, enum message_type type, const void *body) {
    for (struct peer_connection *link = mesh->connections; link; link = link->next)
        if (link->purpose != PURPOSE_PROBE) connection_send(&link->connection, type, body);
}

/* Neighbours that have yet to connect are waited for too. Otherwise a failure in init would reach
 * them only as a refused connection. */
bool mesh_is_flushed(const struct mesh *mesh) {
    for (const struct peer_connection *link = mesh->connections; link; link = link->next)
        if ((link->purpose == PURPOSE_NEIGHBOUR || link->connection.was_open) &&
            mesh->presence[link->peer] != PEER_LEFT && !connection_is_flushed(&link->connection))
            return false;
    return true;
}

static void receive(struct mesh *mesh, struct peer_connection *link) {
    struct message message;
    while (connection_receive(&link->connection, &mesh->context->member.poller, &message)) {
        link->has_received = true;
        if (message.type == MESSAGE_GOODBYE) mesh->presence[link->peer] = PEER_LEFT;
        mesh->handlers.on_message(mesh->handlers.argument, link, &message);
        if (message.type == MESSAGE_GOODBYE) connection_acknowledge(&link->connection);
    }
}

static void report_loss(struct mesh *mesh, const struct peer_connection *link) {
    const struct connection *connection = &link->connection;
    bool has_died = connection->end_result == COMM_ERROR_REMOTE;
    if (has_died)
        error_format("rank %d died, or exited without destroying the communicator (%s)", link->peer,
                     connection->reason);
    else if (connection->was_open)
        error_format("rank %d is lost: its host has not answered for over %.0f s "
                     "(COMM_OUTAGE_LIMIT; %s)",
                     link->peer, mesh->context->settings->outage_limit_ms / 1e3,
                     connection->reason);
    else
        error_format("rank %d cannot reach rank %d (%s). " INTERFACE_ADVICE, mesh->context->rank,
                     link->peer, connection->reason);
    struct notice loss = wire_notice(has_died ? COMM_ERROR_REMOTE : COMM_ERROR_TIMEOUT, link->peer);
    mesh->handlers.on_loss(mesh->handlers.argument, &loss);
}

static void handle_end(struct mesh *mesh, const struct peer_connection *link) {
    const struct connection *connection = &link->connection;
    bool is_neighbour = link->purpose == PURPOSE_NEIGHBOUR, is_ring = link->purpose == PURPOSE_RING;
    /* A peer that has this rank's goodbye does not wait for its own to arrive. */
    if (mesh->presence[link->peer] == PEER_LEFT || context_is_leaving(mesh->context)) return;
    if (connection->end_result == COMM_ERROR_SYSTEM) {
        if (is_neighbour || connection->was_open)
            failure_raise(mesh->context->failure,
                          error_set(COMM_ERROR_SYSTEM, "%s", connection->reason));
        return;
    }
    if (!is_neighbour && !connection->was_open) {
        /* If the peer has died, its neighbours report that. */
        if (is_ring || connection->end_result == COMM_ERROR_REMOTE)
            mesh->presence[link->peer] = PEER_GONE;
        return;
    }
    /* A rank that leaves while it is still connecting does not know that it owes a goodbye. */
    if (is_neighbour || (is_ring && (link->is_outgoing || link->has_received)))
        report_loss(mesh, link);
}

bool mesh_step(struct mesh *mesh, int64_t now_ms) {
    bool is_ring_open = false;
    for (struct peer_connection *link = mesh->connections; link; link = link->next)
        receive(mesh, link);
    for (struct peer_connection **place = &mesh->connections, *link; (link = *place);) {
        reconnect_step(mesh->context, mesh->book, link, now_ms);
        if (link->connection.state == CONNECTION_ENDED && !link->is_finished) {
            link->is_finished = true;
            handle_end(mesh, link);
            is_ring_open |=
                link->purpose == PURPOSE_RING && mesh->presence[link->peer] == PEER_GONE;
        }
        bool has_expired =
            link->purpose == PURPOSE_PROBE && link->is_outgoing && now_ms >= link->expires_ms;
        if (link->purpose != PURPOSE_NEIGHBOUR && (link->is_finished || has_expired))
            remove_connection(place);
        else
            place = &link->next;
    }
    return is_ring_open;
}

void mesh_watch(const struct mesh *mesh, struct poller *poller) {
    for (const struct peer_connection *link = mesh->connections; link; link = link->next) {
        connection_watch(&link->connection, poller);
        if (link->connection.state == CONNECTION_BROKEN)
            poller_wake_at(poller, reconnect_due_ms(mesh->context, mesh->book, link));
    }
}
