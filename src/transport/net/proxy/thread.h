/* The threads that run the pumps of GPU communicators: one for each GPU of the process.
 *
 * It spins on a communicator while slots move or kernels are queued, and then visits it less and
 * less often. Where the processor does the copying, helpers join it for as long as large slots
 * move; or, if the rank has no cores for them, it dozes through lulls. Any thread takes any pump,
 * so the load evens out whichever channels are in use. */
#ifndef COMM_TRANSPORT_NET_PROXY_THREAD_H
#define COMM_TRANSPORT_NET_PROXY_THREAD_H

#include "transport/net/proxy/connection.h"

/* One communicator's claim on those threads. */
struct proxy;

/* Before any pump is added. `*started` is NULL or has been stopped, and is freed after an error
 * too. */
comm_result_t proxy_start(struct proxy **started, struct pumps *pumps);

/* Both take NULL. Between the two, no thread runs the pumps, but proxy_wake may still be called. */
void proxy_stop(struct proxy *proxy);
void proxy_free(struct proxy *proxy);

/* Makes it spin again, at least until `kernels` more have ended. It costs a system call only if the
 * thread is napping. */
void proxy_wake(struct proxy *proxy, int kernels);

#endif
