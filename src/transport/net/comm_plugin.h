/* The backend for a plug-in of comm_transport.h, which COMM_TRANSPORT_PLUGIN names. */
#ifndef COMM_TRANSPORT_NET_COMM_PLUGIN_H
#define COMM_TRANSPORT_NET_COMM_PLUGIN_H

#include "transport/net/backend.h"

extern const struct backend_ops comm_plugin_backend;

/* Fails if `path` is no plug-in that this libcomm can load. That is a mistake of the user's, so
 * unlike a failure to open it is no reason to fall back. */
comm_result_t comm_plugin_check(const char *path);

#endif
