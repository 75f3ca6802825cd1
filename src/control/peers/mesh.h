/* A rank's control connections to the other ranks, and which of those ranks are still there.
 *
 * Each rank is connected to its neighbours: the ranks 1, 2, 4... before and after it. These
 * connections carry all-gathers in O(log n) rounds and flood notices. If one ends without a
 * goodbye, its peer has died. If one is reset or falls silent, it is reconnected.
 *
 * As ranks leave, each connects to the next one that remains, so that the rest still form a ring. A
 * probe is a short-lived connection to any other rank, to ask about its progress. */
#ifndef COMM_CONTROL_PEERS_MESH_H
#define COMM_CONTROL_PEERS_MESH_H

#include "control/peers/address_book.h"
#include "control/peers/context.h"
#include "control/peers/peer_connection.h"

enum presence {
    PEER_PRESENT,
    PEER_LEFT, /* It has said goodbye. */
    PEER_GONE, /* It no longer listens, and may have left or died. */
};

/* The mesh calls these on the control thread, with `argument` first. */
struct mesh_handlers {
    void (*on_message)(void *argument, struct peer_connection *link, const struct message *message);
    void (*on_loss)(void *argument, const struct notice *loss);
    /* This rank has begun a new probe or ring connection. */
    void (*on_connect)(void *argument, struct peer_connection *link);
    void *argument;
};

struct mesh;

comm_result_t mesh_create(struct mesh **created, struct context *context, struct address_book *book,
                          struct mesh_handlers handlers);
void mesh_free(struct mesh *mesh);

/* Connects to the neighbours ahead, whose endpoints the rendezvous has given. */
void mesh_start(struct mesh *mesh, const struct endpoint neighbours[RANK_BITS]);

/* Takes over a socket that another rank has connected, or closes it if it has no use here. */
void mesh_accept(struct mesh *mesh, int socket, const struct greeting *greeting);

/* Receives messages, reconnects, and acts on connections that have ended. Returns true if the next
 * rank of the ring has turned out to be gone. */
bool mesh_step(struct mesh *mesh, int64_t now_ms);
void mesh_watch(const struct mesh *mesh, struct poller *poller);

/* Connects to the next rank that is present, unless there is such a connection. */
void mesh_close_ring(struct mesh *mesh);

/* The first of all connections. The others follow by `next`. */
struct peer_connection *mesh_connections(const struct mesh *mesh);

/* The connections to the ranks 2^level ahead and behind. They stay in the mesh when they end. */
struct peer_connection *mesh_ahead(const struct mesh *mesh, int level);
struct peer_connection *mesh_behind(const struct mesh *mesh, int level);

/* A connection to `peer` that lasts at least until `until_ms`, or NULL if there can be none. */
struct peer_connection *mesh_reach(struct mesh *mesh, int peer, int64_t until_ms);

/* Sends a message on every connection except the probes. */
void mesh_flood(struct mesh *mesh, enum message_type type, const void *body);

/* Whether everything that was sent has got out, so that this rank may close its connections. */
bool mesh_is_flushed(const struct mesh *mesh);

enum presence mesh_presence(const struct mesh *mesh, int rank);

/* The nearest rank that is present in `direction`, which is 1 or -1. It may be this rank. */
int mesh_next_present(const struct mesh *mesh, int direction);

#endif
