/* Carries a rank's links to other hosts through tcp, verbs or a plug-in.
 *
 * This is the only header that the engines use. At a sending end the network sends each published
 * slot, and raises the credit when the slot may be reused. At a receiving end it fills the slots
 * that the credit has freed, and publishes their headers. Errors go to the communicator's failure.
 */
#ifndef COMM_TRANSPORT_NET_NETWORK_H
#define COMM_TRANSPORT_NET_NETWORK_H

#include "transport/net/types.h"

struct network;

/* Called by every rank: agrees on the transport. */
comm_result_t network_open(struct network **network, const struct network_owner *owner);

/* Stops the threads and closes the links. Only network_announce and network_count_graphs may be
 * called afterwards. */
void network_disconnect(struct network *network);

/* Disconnects if need be, and frees `network`. Both functions accept NULL. */
void network_close(struct network *network);

/* These close all links for a suspend. No rank drops its links before all ranks have halted.
 * After network_restart, links can be added again, and count from zero. */
void network_halt(struct network *network);
void network_drop_links(struct network *network);
comm_result_t network_restart(struct network *network);

enum transport network_transport(const struct network *network);

/* Whether the transport can take payloads in GPU memory, as a dma-buf or by address alone. */
bool network_takes_dma_buf(const struct network *network);
bool network_takes_gpu_pointer(const struct network *network);

/* Whether a broken link may move to another NIC by this rank's choice, as with verbs. */
bool network_has_spare_nics(const struct network *network);

/* Restricts that choice. Call it before any link is added. */
void network_limit_nics(struct network *network, enum nic_range range);

/* Gives the NIC that this end of a link takes at an attempt of failover, or NULL for any. Attempt 0
 * gives its usual one. */
const char *network_pick_nic(const struct network *network, const struct network_link *link,
                             unsigned attempt);

/* Whether this rank can use the NIC of that name. */
bool network_has_nic(const struct network *network, const char *name);

/* Whether the NICs that two ranks are planned to use on `channel` are on one rail. All ranks get
 * the same answer. */
bool network_share_rail(const struct network *network, int a, int b, int channel);

const char *network_name(const struct network *network);

/* Whether links between GPUs are quicker if they are `labelled`. */
bool network_prefers_labels(const struct network *network);

/* Whether kernels may poll the slots of such links in GPU memory; see backend.h. A kernel may then
 * return a slot before the network has published its header. */
bool network_writes_whole_words(const struct network *network);

/* Whether links can send from, and receive into, the caller's own memory. */
bool network_takes_user_buffers(const struct network *network);

/* After a failure, this returns once no thread is using the caller's memory, and none will. */
void network_release_user_buffers(struct network *network);

/* Connects links, passes the one slot that each sending end holds, and closes them again. An error
 * is not the communicator's. */
comm_result_t network_try_links(struct network *network, const struct network_link *links,
                                int count);

/* Starts connecting, without waiting for the peer. The FIFO may be used at once. */
comm_result_t network_add_link(struct network *network, const struct network_link *link);

/* Blocks until every link added so far is connected. */
comm_result_t network_await_links(struct network *network);

/* Blocks until every published slot is safely with its receiver's host, and every returned slot has
 * been acknowledged, or the communicator has failed. */
comm_result_t network_flush(struct network *network);

/* The same, but it gives up at `end_ms` without an error. True if all has been delivered. */
bool network_flush_until(struct network *network, int64_t end_ms);

/* Tells the proxy thread, if there is one, that kernels have been launched outside graphs. It stays
 * awake until the journal shows that they have ended. */
void network_announce(struct network *network, int kernels);

/* Tells it that there are `change` more graphs with the communicator's kernels. While there are
 * any, it watches the journal for those kernels. Any thread may call this. */
void network_count_graphs(struct network *network, int change);

/* The rest is for a network that is not threaded. */

/* Leaves the slots that have been published to a background thread, so that the caller need not
 * stay until their receivers come. */
void network_hand_over(struct network *network);

/* Makes one pass without blocking, and returns whether anything moved. A receiver is polled only if
 * network_expect has named it since the last pass. A sender that has been quiet is found sooner if
 * network_offer says that it has a slot. */
bool network_progress(struct network *network);
void network_expect(struct network *network, int peer, int channel);
void network_offer(struct network *network, int peer, int channel);

#endif
