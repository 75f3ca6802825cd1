/* Pumps links between hosts through tcp, verbs or a plug-in.
 *
 * At a sending end it ships each published slot and raises the credit when the slot may be reused.
 * At a receiving end it fills slots that the credit has freed and publishes their headers. Errors
 * go to the communicator's failure. */
#ifndef COMM_TRANSPORT_NET_NETWORK_H
#define COMM_TRANSPORT_NET_NETWORK_H

#include "base/fifo.h"
#include "control/bootstrap.h"
#include "topology/plan.h"
#include "transport/net/loans.h"

struct gpu;
struct network;

/* All pointers outlive the network. */
struct network_owner {
    struct bootstrap *peers;
    const struct settings *settings;
    const struct plan *plan;
    struct failure *failure;
    int rank;
    bool threaded; /* proxy threads pump, as a GPU needs; else the caller of network_progress */
    const struct gpu *gpu;         /* NULL, or whose context a plug-in may need */
    const struct journal *journal; /* NULL, or where kernels say that they have ended */
};

/* The NICs that links may use. With GPUDirect, those that were shown to reach the GPU's memory. */
enum nic_range { NICS_ANY, NICS_PLANNED, NICS_PLANNED_AND_SPARE };

/* A link is named by its two ranks and its channel. */
struct network_link {
    int peer, channel;
    bool sending;
    struct fifo_end end; /* host addresses, valid until the network is closed */
    int payload_dma_buf; /* -1, or the payload is GPU memory, at offset 0 of this descriptor */
    struct fifo_size size;
    bool payload_on_gpu; /* with or without a dma-buf */
    struct loans *loans; /* NULL, or the engine's; only if network_takes_loans */
    bool labelled;       /* at both ends; see fifo_stride */
    bool on_spare;       /* for a trial: it takes the first NIC that a broken link would turn to */
};

/* Called by every rank: agrees on the transport. */
comm_result_t network_open(struct network **network, const struct network_owner *owner);

/* Stops the pumps and closes the links. Only network_announce may be called afterwards. */
void network_disconnect(struct network *network);

/* The same if need be, and frees `network`. Both take NULL. */
void network_close(struct network *network);

/* Lets go of all links, in two steps: no rank takes the second before all have taken the first.
 * After network_restart, links can be added again, and count from zero. */
void network_halt(struct network *network);
void network_drop_links(struct network *network);
comm_result_t network_restart(struct network *network);

enum transport network_transport(const struct network *network);

/* Whether the transport can take payloads in GPU memory, as a dma-buf or by address alone. */
bool network_takes_dma_buf(const struct network *network);
bool network_takes_gpu_pointer(const struct network *network);

/* Before any link is added. */
void network_limit_nics(struct network *network, enum nic_range range);

bool network_prefers_labels(const struct network *network);
bool network_takes_loans(const struct network *network);

/* After a failure: returns once no thread is using a loan, and none will. */
void network_end_loans(struct network *network);

/* Connects links, passes the one slot that each sending end holds, and closes them again. An error
 * is not the communicator's. */
comm_result_t network_try_links(struct network *network, const struct network_link *links,
                                int count);

/* Starts connecting, without waiting for the peer. The FIFO may be used at once. */
comm_result_t network_add_link(struct network *network, const struct network_link *link);

/* Blocks until every link added so far is connected. */
comm_result_t network_await_links(struct network *network);

/* Blocks until every published slot is safely with its receiver's host, or the communicator has
 * failed. */
comm_result_t network_flush(struct network *network);

/* The same, but it gives up at `end_ms` without an error. True if all has been delivered. */
bool network_flush_until(struct network *network, int64_t end_ms);

/* Threaded: says that kernels have been launched. The proxy stays awake until the journal shows
 * that they have ended. */
void network_announce(struct network *network, int kernels);

/* Not threaded: leaves the slots that have been published to a thread, so that the caller need not
 * stay until their receivers come. */
void network_hand_over(struct network *network);

/* Not threaded: one pass that never blocks; true if anything moved. A receiver is pumped only if
 * network_expect has named it since the last pass. A sender that has been quiet is found sooner if
 * network_offer says that it has a slot. */
bool network_progress(struct network *network);
void network_expect(struct network *network, int peer, int channel);
void network_offer(struct network *network, int peer, int channel);

#endif
