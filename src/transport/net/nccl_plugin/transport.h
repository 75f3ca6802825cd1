/* The transport that carries links over an NCCL network plug-in. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_TRANSPORT_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_TRANSPORT_H

#include "base/failure.h"
#include "device/gpu.h"
#include "transport/net/backend.h"
#include "transport/net/nccl_plugin/plugin.h"

/* It opens the plug-in that nccl_search finds. */
extern const struct backend_ops nccl_transport_backend;

/* The rank that uses the plug-in. All pointers outlive the transport. */
struct nccl_owner {
    const struct nccl_plugin *plugin;
    const struct settings *settings;
    const struct failure *failure;
    struct gpu gpu; /* Its context is current during every call to the plug-in. */
    int rank;
    int local_index, local_ranks; /* These are the rank's index on its host, and their count. */
};

/* Takes the place of the table's `open`, and gives the table as well as its context.
 *
 * Unlike other transports' `destroy`, this one waits for the other end to answer: briefly, unless
 * slots that were called finished have yet to arrive. */
comm_result_t nccl_transport_open(const comm_transport_t **table, void **opened, unsigned *traits,
                                  const struct nccl_owner *owner);

/* Plug-ins tear themselves down when the process exits, so all links close before that.
 * `flush` is called first, to send what is still waiting. */
void nccl_transport_flush_at_exit(void (*flush)(void));

#endif
