/* One port of a verbs device: its address, and the memory and queue pairs that use it. */
#ifndef COMM_TRANSPORT_NET_VERBS_PORT_H
#define COMM_TRANSPORT_NET_VERBS_PORT_H

#include "base/settings.h"
#include "transport/net/verbs/device.h"

/* A device may take four times as long over its retries as it was asked to, so a request that has
 * had no answer for this long counts as lost. */
enum { VERBS_SILENCE_MS = 4000 };

/* How a queue pair is reached. It crosses the network as it is. */
struct verbs_endpoint {
    uint8_t gid[16];
    uint32_t queue_pair, first_packet;
    uint16_t lid;
    uint8_t mtu; /* an enum ibv_mtu */
    uint8_t is_roce;
};

struct verbs_port {
    const struct settings *settings;
    struct verbs_device *device;
    uint8_t number;

    /* As of the latest verbs_port_read. */
    unsigned seen_changes; /* of the device */
    uint8_t gid_index;
    uint16_t partition_index;
    bool always_global;             /* packets need a global routing header even within a subnet */
    int gigabits_s;                 /* zero if it is down */
    struct verbs_endpoint endpoint; /* but for what belongs to a queue pair */
};

/* COMM_ERROR_REMOTE if the port is down, or lacks the address or partition that the settings ask.
 */
comm_result_t verbs_port_read(struct verbs_port *port);

/* Reads `known` afresh into `port`, with a hold on the device. Release that even after an error. */
comm_result_t verbs_port_take(struct verbs_port *port, const struct verbs_port *known);

/* Whether that would succeed. */
bool verbs_port_is_up(const struct verbs_port *known);

/* COMM_ERROR_REMOTE if the queue pairs that were made since that read can work no longer. */
comm_result_t verbs_port_check(const struct verbs_port *port);

/* Whether the port's link layer has room for the config's traffic class. If not, it leaves the
 * reason as the pending message, and the port's packets do without. */
bool verbs_port_takes_traffic_class(const struct verbs_port *port);

/* Registers `memory`, or with a `dma_buf` of 0 or more, that, under the address zero. */
comm_result_t verbs_register(struct ibv_mr **region, const struct verbs_port *port, void *memory,
                             int dma_buf, size_t bytes, unsigned access, bool on_gpu);

comm_result_t verbs_create_completions(struct ibv_cq **completions, const struct verbs_port *port,
                                       uint32_t count);

/* A reliable-connected queue pair. */
struct verbs_pair {
    struct ibv_qp *queues;
    struct verbs_endpoint endpoint;
};

/* Makes one, ready for receives to be posted. Destroy it even after an error. */
comm_result_t verbs_pair_create(struct verbs_pair *pair, const struct verbs_port *port,
                                struct ibv_cq *completions, uint32_t sends, uint32_t receives);
void verbs_pair_destroy(struct verbs_pair *pair);

/* Afterwards it neither sends nor acknowledges anything. */
void verbs_pair_stop(const struct verbs_pair *pair);

/* COMM_IN_PROGRESS, with a message for when patience ends, if the kernel did not learn the next
 * hop's address in time. It may have on another try. */
comm_result_t verbs_pair_connect(const struct verbs_pair *pair, const struct verbs_port *port,
                                 const struct verbs_endpoint *peer);

#endif
