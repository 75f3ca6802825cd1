/* Reports on what a communicator asks of its network: a name, and a traffic class. */
#ifndef COMM_TRANSPORT_NET_REQUESTS_H
#define COMM_TRANSPORT_NET_REQUESTS_H

#include "transport/net/backend.h"

enum request_source { REQUEST_NONE, REQUEST_FROM_VARIABLE, REQUEST_FROM_CONFIG };

/* Where `settings->network` came from, if it is not empty. */
enum request_source requests_network_source(void);

/* Gives the subject of a sentence about the network's name. */
const char *requests_describe_source(enum request_source source);

/* Called by every rank, with its open backend. If that does not meet a request, the lowest rank
 * that made it warns. Programs make many communicators alike, so a process warns once for each kind
 * of request, and logs the later ones at the info level. */
comm_result_t requests_report_ignored(const struct backend *backend);

#endif
