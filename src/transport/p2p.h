/* Links in GPU memory, over NVLink or PCIe: each rank keeps its inboxes in one arena, which its
 * peers map. */
#ifndef COMM_TRANSPORT_P2P_H
#define COMM_TRANSPORT_P2P_H

#include "transport/local.h"

/* The arrays are by index on the host, and include this rank. */
struct p2p {
    struct region *arenas[FACTS_MAX_PEERS];
    uint64_t keys[FACTS_MAX_PEERS];       /* The owners offer their arenas under these keys. */
    size_t own_inboxes[FACTS_MAX_PEERS];  /* A peer writes at this offset of this rank's arena. */
    size_t peer_inboxes[FACTS_MAX_PEERS]; /* This rank writes at this offset of a peer's arena. */
};

/* Gives the rank_facts.peer_access that CUDA promises `rank`, or at least does not rule out. */
uint64_t p2p_query_access(const struct rank_facts *facts, int nranks, int rank);

/* Called by every rank. Access control and IOMMUs can spoil peer access silently, so it proves each
 * pair with a write and a read, and clears the bits of `peer_access` that fail. */
comm_result_t p2p_open(struct p2p *p2p, const struct member *me, comm_stream_t stream,
                       uint64_t *peer_access);
void p2p_close(struct p2p *p2p);

size_t p2p_bytes(const struct p2p *p2p, const struct member *me);

/* Frees and unmaps the arenas for a suspend. An arena's memory is free once all ranks of its host
 * have done this. */
void p2p_release_memory(struct p2p *p2p, const struct member *me);

/* In a resume, every rank restores its arena, with empty links, and then all remap the others'. */
comm_result_t p2p_restore_memory(struct p2p *p2p, const struct member *me, comm_stream_t stream);
comm_result_t p2p_remap(struct p2p *p2p, const struct member *me);
void p2p_withdraw(const struct p2p *p2p, const struct member *me);

struct fifo_end p2p_end(const struct p2p *p2p, const struct member *me, int peer, int channel,
                        bool sending);

/* Gives the ordinal under which this process sees a GPU, or -1. */
int p2p_visible_device(const uint8_t *uuid);

#endif
