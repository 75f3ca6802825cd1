/* The thread from which one rank of one communicator opens its connections in an NCCL plug-in.
 *
 * NCCL has a proxy thread for each communicator, and plug-ins rely on that. aws-ofi-nccl gives each
 * thread that listens or connects an endpoint of its own, and aborts that endpoint when one of its
 * connections is closed with requests in flight, as one to a dead rank must be. So no two
 * communicators may listen or connect from one thread. Any thread may make the other calls.
 *
 * The thread sleeps between calls. It lasts as long as the transport, so that no other thread gets
 * its id. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_SETUP_THREAD_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_SETUP_THREAD_H

#include "device/gpu.h"

struct setup_thread;

/* `gpu` outlives the thread, and its context is current during every call. */
comm_result_t setup_thread_start(struct setup_thread **started, const struct gpu *gpu, int rank);
void setup_thread_stop(struct setup_thread *thread);

/* Runs `function` on the thread, and waits for it. The message of its error becomes the caller's
 * pending one. Several threads may call this at once. */
comm_result_t setup_thread_call(struct setup_thread *thread, comm_result_t (*function)(void *),
                                void *argument);

#endif
