/* Selects the RDMA ports of this machine that carry links, for the plan and for verbs alike. */
#ifndef COMM_TRANSPORT_NET_VERBS_PORT_LIST_H
#define COMM_TRANSPORT_NET_VERBS_PORT_LIST_H

#include "topology/facts.h"
#include "transport/net/verbs/port.h"

enum { VERBS_MAX_PORTS = 64 };

struct verbs_candidate {
    struct verbs_port port;
    char name[NIC_NAME_BYTES]; /* This is the device's name, with ":2" for its second port. */
    enum {
        VERBS_USABLE,
        VERBS_WAITING, /* It is down or has no address, which may change. */
        VERBS_UNFIT,
    } state;
};

/* It holds the devices of all candidates open, so that the next communicator need not open any. */
struct verbs_port_list {
    int count, fastest_gigabits_s;
    struct verbs_candidate candidates[VERBS_MAX_PORTS]; /* They are sorted by name. */

    /* These are the speed of the fastest unusable port, and the reason why it is unusable. */
    int refused_gigabits_s;
    char refusal[256];
};

static inline bool verbs_is_absent(void) { return !verbs_device_sysfs_has("class/infiniband/*"); }

/* With no usable port it fails, and names the cause. `port_list` starts zeroed, and is closed even
 * then. */
comm_result_t verbs_port_list_open(struct verbs_port_list *port_list,
                                   const struct settings *settings);
void verbs_port_list_close(struct verbs_port_list *port_list);

/* Whether a port is usable, and at least half as fast as the fastest. */
bool verbs_port_list_is_fast_enough(const struct verbs_port_list *port_list, int index);

/* Lists ports for the planner, valid while `port_list` is open. A GPU may prefer a near port to one
 * that is up to twice as fast. */
int verbs_port_list_offer(const struct verbs_port_list *port_list, bool for_gpu,
                          struct offered_nic nics[FACTS_MAX_OFFERED_NICS]);

/* Gives NULL if no port of that name is or may become usable. */
const struct verbs_candidate *verbs_port_list_find(const struct verbs_port_list *port_list,
                                                   const char *name);

/* Gives the port of that name. For NULL, or a name that is not found, the channels take the fastest
 * ports in turn.
 */
const struct verbs_candidate *verbs_port_list_pick(const struct verbs_port_list *port_list,
                                                   const char *name, int channel);

/* Lists that port and then its spares, in an order that is the same on hosts that are alike. */
int verbs_port_list_with_spares(const struct verbs_port_list *port_list, const char *name,
                                int channel, const struct verbs_candidate *ports[VERBS_MAX_PORTS]);

#endif
