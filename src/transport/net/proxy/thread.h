/* The proxy threads, which move the slots of GPU communicators. A process has one for each GPU.
 *
 * The thread spins on a communicator while slots move or kernels are queued, and then polls it less
 * and less often. A kernel in a graph cannot wake it, so while there are graphs it also wakes to
 * read the journal, where such kernels count themselves. Where the processor copies the data, a
 * thread pool joins in for as long as large slots move; if the rank has no cores for a pool, the
 * thread sleeps briefly whenever traffic pauses. Any thread takes any connection, so the load evens
 * out whichever channels are in use. */
#ifndef COMM_TRANSPORT_NET_PROXY_THREAD_H
#define COMM_TRANSPORT_NET_PROXY_THREAD_H

#include "transport/net/proxy/scheduler.h"

/* One communicator, as its proxy thread sees it. */
struct proxy_client;

/* Call this before any connection is added. `*client` is NULL or has been detached, and must be
 * freed even after an error. */
comm_result_t proxy_thread_attach(struct proxy_client **client, struct proxy_scheduler *scheduler);

/* Both accept NULL. Between the two calls no proxy thread runs the scheduler, but the
 * functions below may still be called. */
void proxy_thread_detach(struct proxy_client *client);
void proxy_thread_free_client(struct proxy_client *client);

/* Makes the thread spin on this client, at least until `kernels` more have ended. It costs a system
 * call only if the thread is asleep. */
void proxy_thread_wake(struct proxy_client *client, int kernels);

/* Adds `change` to the number of the client's graphs. */
void proxy_thread_count_graphs(struct proxy_client *client, int change);

#endif
