/* Sends empty packets between ports of different hosts, and tells every rank which arrived. */
#ifndef COMM_TRANSPORT_NET_VERBS_PROBE_H
#define COMM_TRANSPORT_NET_VERBS_PROBE_H

#include "transport/net/verbs/port_table.h"

enum { VERBS_PROBE_CAUSE_BYTES = 128 };

struct verbs_probe {
    struct verbs_table_port *from, *to;
    /* Its ports should reach each other, so it waits for a route as long as for any outage. */
    bool is_expected;
    bool is_lost; /* verbs_probes_run sets this. */
};

/* Called by every rank with the same probes, whose outcomes go into the table. If `cause` is empty,
 * it is given the reason why this rank's first lost packet was lost. */
comm_result_t verbs_probes_run(struct verbs_probe *probes, int count,
                               const struct verbs_port_table *table,
                               char cause[VERBS_PROBE_CAUSE_BYTES]);

#endif
