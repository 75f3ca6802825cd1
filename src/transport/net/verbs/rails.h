/* Probes whether the fabric joins its rails, and keeps each link on one rail if it does not.
 *
 * As in the plan, NICs of one name are one rail. */
#ifndef COMM_TRANSPORT_NET_VERBS_RAILS_H
#define COMM_TRANSPORT_NET_VERBS_RAILS_H

#include "transport/net/types.h"
#include "transport/net/verbs/port_list.h"

enum { VERBS_MAX_RAILS = 32 };

/* Starts zeroed. */
struct verbs_rails {
    int count;
    const char *names[VERBS_MAX_RAILS];
    /* It is NULL unless the rails are isolated. Each rank then has a bit for each rail on which it
     * has a port, and along which packets were shown to pass. */
    uint32_t *usable;
};

/* Called by every rank. If no packet passed at all, `*objector` is a rank whose own were lost, and
 * the pending message says how; else it is NO_RANK. */
comm_result_t verbs_rails_probe(struct verbs_rails *rails, const struct verbs_port_list *port_list,
                                const struct network_owner *owner, int *objector);
void verbs_rails_free(struct verbs_rails *rails);

/* Gives the NIC for this rank's end of a link, or NULL for any. The two ends choose alike. */
const char *verbs_rails_choose(const struct verbs_rails *rails, const struct network_owner *owner,
                               const struct network_link *link);

#endif
