/* Finds the network plug-in that NCCL would use, by NCCL_NET_PLUGIN and the network's name. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_SEARCH_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_SEARCH_H

#include "device/gpu.h"
#include "transport/net/nccl_plugin/plugin.h"

/* The transport that `settings->network` demands. It is zero if there is no such name, or if
 * COMM_TRANSPORT or COMM_TRANSPORT_PLUGIN overrules it. */
enum transport nccl_search_demand(const struct settings *settings);

/* Gives the plug-in, with its devices, or NULL if there is none to use. One that was named or found
 * but is unusable is an error. A plug-in is started once in a process, with the context of `gpu`
 * current, and stays; so this may be called at any time, and again. Communicators with the same
 * traffic class are given the same `plugin`. */
comm_result_t nccl_search(const struct nccl_plugin **plugin, const struct settings *settings,
                          const struct gpu *gpu, int rank);

#endif
