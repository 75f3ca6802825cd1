/* One port of a verbs device: its address, its quality of service, and the memory that it reaches.
 */
#ifndef COMM_TRANSPORT_NET_VERBS_PORT_H
#define COMM_TRANSPORT_NET_VERBS_PORT_H

#include "base/settings.h"
#include "transport/net/verbs/device.h"

/* How a queue pair is reached. It is sent as plain bytes. */
struct verbs_endpoint {
    uint8_t gid[16];
    uint32_t queue_pair, first_packet;
    uint16_t lid;
    uint8_t mtu; /* This is an enum ibv_mtu. */
    uint8_t is_roce;
};

struct verbs_port {
    const struct settings *settings;
    struct verbs_device *device;
    uint8_t number;

    /* The rest is as the latest verbs_port_read found it. */
    unsigned seen_changes; /* This was the device's `changes`. */
    uint8_t gid_index;
    uint16_t partition_index;
    bool always_global;             /* Packets need a global routing header even in a subnet. */
    int gigabits_s;                 /* It is zero if the port is down. */
    struct verbs_endpoint endpoint; /* The fields of a queue pair are left zero. */
};

/* Reads the port's state. Gives COMM_ERROR_REMOTE if the port is down, or lacks the address or
 * partition that the settings ask for.
 */
comm_result_t verbs_port_read(struct verbs_port *port);

/* Reads `known` afresh into `port`, and acquires the device. Release that even after an error. */
comm_result_t verbs_port_acquire(struct verbs_port *port, const struct verbs_port *known);

/* Whether verbs_port_acquire would succeed. */
bool verbs_port_is_up(const struct verbs_port *known);

/* Gives COMM_ERROR_REMOTE if queue pairs that were made since the latest read can no longer work.
 */
comm_result_t verbs_port_check(const struct verbs_port *port);

/* Whether the port's link layer has room for the config's traffic class. If not, it leaves the
 * reason as the pending message, and the port's packets do without. */
bool verbs_port_takes_traffic_class(const struct verbs_port *port);

/* Sets the service level and the traffic class of a route from this port. */
void verbs_port_set_class(const struct verbs_port *port, struct ibv_ah_attr *route);

/* Registers `memory`. If `dma_buf` is not -1, it registers that instead, at the address zero. */
comm_result_t verbs_port_register(struct ibv_mr **region, const struct verbs_port *port,
                                  void *memory, int dma_buf, size_t bytes, unsigned access,
                                  bool on_gpu);

#endif
