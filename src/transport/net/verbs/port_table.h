/* The RDMA ports of all hosts of a communicator, and which of them reach each other.
 *
 * Ports that reach each other, directly or by a chain of probes, are one plane. A plane may be a
 * whole fabric, an isolated rail, or one cable between two hosts. Every rank has the same table. */
#ifndef COMM_TRANSPORT_NET_VERBS_PORT_TABLE_H
#define COMM_TRANSPORT_NET_VERBS_PORT_TABLE_H

#include "transport/net/types.h"
#include "transport/net/verbs/port_list.h"

enum { VERBS_HOST_PORTS = 32 };

struct verbs_table_port {
    uint32_t name_hash;
    uint32_t subnet; /* It is a hash of a RoCE address's network part, or zero. */
    /* It is NULL unless the plan has a NIC of this name, on this host or on another. */
    const char *planned_name;
    int host;
    int server;                     /* This rank sends and receives the port's probes. */
    struct verbs_table_port *plane; /* These links end at one port for each plane. */
    bool has_passed, has_lost;      /* Some probe from it or to it has. */
};

/* Starts zeroed. */
struct verbs_port_table {
    const struct network_owner *owner;
    struct verbs_table_host {
        int count;
        struct verbs_table_port ports[VERBS_HOST_PORTS];
    } * hosts;
    uint32_t *usable; /* Each rank has a bit for each port of its host that it may use. */
    const struct verbs_candidate *own[VERBS_HOST_PORTS]; /* These are this rank's, or NULL. */
    bool is_known_divided;                               /* Some rank has said so. */
};

/* Called by every rank. `knows_divided` says that an earlier communicator of its process found
 * several planes. Free the table even after an error. */
comm_result_t verbs_port_table_gather(struct verbs_port_table *table,
                                      const struct verbs_port_list *port_list,
                                      const struct network_owner *owner, bool knows_divided);
void verbs_port_table_free(struct verbs_port_table *table);

/* Gives NULL if the host has no such port. */
struct verbs_table_port *verbs_port_table_find(struct verbs_table_host *host, uint32_t name_hash);

void verbs_port_table_join(struct verbs_table_port *a, struct verbs_table_port *b);

/* Whether probes have shown that two ports, or some ports of two hosts, reach each other. */
bool verbs_port_table_ports_reach(const struct verbs_table_port *a,
                                  const struct verbs_table_port *b);
bool verbs_port_table_hosts_reach(const struct verbs_port_table *table, int a, int b);

/* The same for the ports that two ranks are planned to use on `channel`. */
bool verbs_port_table_ranks_reach(const struct verbs_port_table *table, int a, int b, int channel);

/* Gives the port for this rank's end of a link, or NULL if none reaches the peer. The two ends
 * choose ports of one plane. Attempt 0 gives the usual pair, and later ones take the rest in turn.
 */
const char *verbs_port_table_choose(const struct verbs_port_table *table,
                                    const struct network_link *link, unsigned attempt);

#endif
