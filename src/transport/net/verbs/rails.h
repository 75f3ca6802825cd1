/* Finds out which ports of a communicator's hosts reach each other. */
#ifndef COMM_TRANSPORT_NET_VERBS_RAILS_H
#define COMM_TRANSPORT_NET_VERBS_RAILS_H

#include "transport/net/verbs/port_table.h"

/* Called by every rank. It leaves the table empty if every port reaches every other. If two hosts
 * have no ports that do, `*objector` is a rank of one, and the pending message says more; else it
 * is NO_RANK. */
comm_result_t verbs_rails_probe(struct verbs_port_table *table,
                                const struct verbs_port_list *port_list,
                                const struct network_owner *owner, int *objector);

#endif
