/* Links in GPU memory, over NVLink or PCIe: each rank keeps its inboxes in one arena, which its
 * peers map. */
#ifndef COMM_TRANSPORT_P2P_H
#define COMM_TRANSPORT_P2P_H

#include "transport/local.h"

struct p2p_peer {
    struct region *arena;
    uint64_t key;      /* Its owner offers the arena under this key. */
    size_t own_inbox;  /* The peer writes at this offset of this rank's arena. */
    size_t peer_inbox; /* This rank writes at this offset of the peer's arena. */
};

struct p2p {
    struct p2p_peer *peers; /* by index in the domain, this rank included */
    int count;
    char fabric_fault[256]; /* why fabric handles have failed this rank, or empty */
};

/* Gives the rank_facts.peer_access that CUDA promises `rank`, or at least does not rule out. */
uint64_t p2p_query_access(const struct rank_facts *facts, int nranks, int rank);

/* Called by every rank. Access control and IOMMUs can spoil peer access silently, so it proves each
 * pair with a write and a read, and clears the bits of `peer_access` that fail. In a domain of
 * several hosts it sets `fabric_fault` instead, on at least one rank of such a pair. */
comm_result_t p2p_open(struct p2p *p2p, const struct member *me, comm_stream_t stream,
                       uint64_t *peer_access);
void p2p_close(struct p2p *p2p);

size_t p2p_bytes(const struct p2p *p2p, const struct member *me);

/* Frees and unmaps the arenas for a suspend. An arena's memory is free once all ranks of its domain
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
