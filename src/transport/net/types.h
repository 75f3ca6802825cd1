/* What all parts of the network code are told: whose network it is, and what a link looks like. */
#ifndef COMM_TRANSPORT_NET_TYPES_H
#define COMM_TRANSPORT_NET_TYPES_H

#include "base/fifo.h"
#include "control/bootstrap.h"
#include "topology/plan.h"
#include "transport/net/user_buffers.h"

struct gpu;

/* The rank that a network belongs to. All pointers outlive the network. */
struct network_owner {
    struct bootstrap *peers;
    const struct settings *settings;
    const struct plan *plan;
    struct failure *failure;
    int rank;
    /* A proxy thread moves the slots, as a GPU needs. Otherwise network_progress does. */
    bool threaded;
    const struct gpu *gpu;         /* A plug-in may need this GPU's context. It may be NULL. */
    const struct journal *journal; /* Kernels count themselves here. It may be NULL. */
};

/* The NICs that links may use. With GPUDirect, those that were shown to reach the GPU's memory. */
enum nic_range { NICS_ANY, NICS_PLANNED, NICS_PLANNED_AND_SPARE };

/* One end of a link to another host. Its two ranks and its channel identify a link. */
struct network_link {
    int peer, channel;
    bool sending;
    struct fifo_end end; /* These are host addresses, valid until the network is closed. */
    int payload_dma_buf; /* Unless it is -1, the payload is at offset 0 of this GPU dma-buf. */
    struct fifo_size size;
    bool payload_on_gpu; /* The payload is GPU memory, with or without a dma-buf. */
    /* The engine may name its caller's memory here, in place of the slots. It may be NULL. */
    struct user_buffers *user_buffers;
    bool labelled; /* Both ends keep each slot's header in its payload; see fifo_stride. */
    bool on_spare; /* A test transfer takes the first NIC that a broken link would move to. */
    /* At both ends: the sender takes the NIC of `forwarder`, another rank of its host. */
    bool is_forwarded;
    int forwarder;
    /* Unless this is NULL, the network may close the dma-buf early, and then writes -1 here. */
    int *dma_buf_owner;
};

/* The rank whose NICs this end of a link takes. */
static inline int network_link_nic_rank(const struct network_link *link, int rank) {
    return link->is_forwarded && link->sending ? link->forwarder : rank;
}

#endif
