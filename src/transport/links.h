/* All of a rank's links, whatever carries them. Its link plan says which there are. Those within a
 * domain exist from the start, and those over the network once asked for. */
#ifndef COMM_TRANSPORT_LINKS_H
#define COMM_TRANSPORT_LINKS_H

#include "transport/nvls.h"
#include "transport/p2p.h"
#include "transport/shm.h"
#include "transport/staging.h"

/* Starts zeroed, but for `me`. The caller opens `p2p` itself, as its outcome may change the plan.
 */
struct links {
    struct member me;
    struct p2p p2p;
    struct nvls nvls; /* The caller opens this too. */
    struct shm shm;
    struct network *network;      /* It is NULL if the plan needs none. */
    struct network *disconnected; /* A graph's launch may still announce itself to this. */
    struct placement placement;
    struct staging staging;
    struct staged_link **proxied; /* Each peer has a list of its links over the network. */
};

/* A GPU's p2p and shm links for collectives start counting at this slot. It is a multiple of
 * FIFO_HEADERS whose lap is not zero. Tests move it to just before the flags wrap. */
extern uint64_t links_first_slot;

/* Called by every rank. */
comm_result_t links_open(struct links *links, const struct settings *settings,
                         struct failure *failure, const struct journal *journal,
                         comm_stream_t stream);

/* Teardown has two steps. The first needs the bootstrap, and the second must come after the last
 * kernel has ended. */
void links_disconnect(struct links *links);
void links_close(struct links *links);

size_t links_gpu_bytes(const struct links *links);

/* The steps of a suspend and of a resume, none of which a rank may begin before all have ended the
 * one before. The links must be empty. A resume that fails is undone by links_release_memory. */
void links_halt(struct links *links);
void links_release_memory(struct links *links);
comm_result_t links_restore_memory(struct links *links, comm_stream_t stream);
comm_result_t links_remap(struct links *links);
comm_result_t links_restart(struct links *links);

/* Whether the links with `peer` start anew after a resume. Others go on where they were. */
static inline bool links_are_renewed(const struct links *links, int peer) {
    return !local_uses(&links->me, peer, TRANSPORT_SHM);
}

/* Gives this rank's end of a link, and makes it if need be. It never waits for the peer. */
comm_result_t links_get(struct links *links, int peer, int channel, bool sending,
                        struct fifo_end *end);

/* Gives the user buffers of a link that links_get has given, or NULL if it cannot use any. */
struct user_buffers *links_user_buffers(const struct links *links, int peer, int channel,
                                        bool sending);

/* Whether the links to `peer` have labelled slots. */
bool links_are_labelled(const struct links *links, int peer);

static inline bool links_are_proxied(const struct links *links, int peer) {
    return links->network && local_uses(&links->me, peer, TRANSPORT_NETWORK);
}

#endif
