#include "transport/net/verbs/queue_pair.h"

#include "base/error.h"
#include "base/system.h"
#include <errno.h>
#include <string.h>
#include <sys/param.h>

enum {
    /* Seven tries of 4.096 us << 16 take 2 s. Some devices take a retry count of 7 for "for ever".
     */
    ACK_TIMEOUT = 16,
    RETRY_COUNT = 6,
    RETRY_FOR_EVER = 7,
    RECEIVER_NOT_READY_640_US = 12,
    HOP_LIMIT = 255,
    PACKET_NUMBER_MASK = (1 << 24) - 1,
};

static comm_result_t check(int error, const struct verbs_port *port, const char *action) {
    if (error == 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM, "%s cannot %s: %s", port->device->name, action,
                     strerror(error));
}

comm_result_t verbs_pair_create_completions(struct ibv_cq **completions,
                                            const struct verbs_port *port, uint32_t count) {
    *completions = verbs.create_cq(port->device->context, (int)count, NULL, NULL, 0);
    if (*completions) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM,
                     "%s cannot create a completion queue: %s. Is the memlock limit too low?",
                     port->device->name, strerror(errno));
}

comm_result_t verbs_pair_create(struct verbs_pair *pair, const struct verbs_port *port,
                                struct ibv_cq *completions, uint32_t sends, uint32_t receives) {
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = completions,
        .recv_cq = completions,
        .cap = {.max_send_wr = sends,
                .max_recv_wr = receives,
                .max_send_sge = 1,
                .max_recv_sge = 1},
    };
    pair->queues = verbs.create_qp(port->device->domain, &shape);
    if (!pair->queues)
        return error_set(COMM_ERROR_SYSTEM, "%s cannot create a reliable-connected queue pair: %s",
                         port->device->name, strerror(errno));
    pair->endpoint = port->endpoint;
    pair->endpoint.queue_pair = pair->queues->qp_num;
    /* Numbers of queue pairs come round again, and a stray packet must not pass for the first. */
    COMM_TRY(system_random(&pair->endpoint.first_packet, sizeof pair->endpoint.first_packet));
    pair->endpoint.first_packet &= PACKET_NUMBER_MASK;
    struct ibv_qp_attr initial = {
        .qp_state = IBV_QPS_INIT,
        .port_num = port->number,
        .pkey_index = port->partition_index,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
    };
    int fields = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    return check(verbs.modify_qp(pair->queues, &initial, fields), port, "initialise a queue pair");
}

void verbs_pair_destroy(struct verbs_pair *pair) {
    if (pair->queues) verbs.destroy_qp(pair->queues);
    pair->queues = NULL;
}

void verbs_pair_stop(const struct verbs_pair *pair) {
    verbs.modify_qp(pair->queues, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

static struct ibv_ah_attr route_to(const struct verbs_port *port,
                                   const struct verbs_endpoint *peer) {
    bool other_subnet = memcmp(port->endpoint.gid, peer->gid, 8) != 0;
    struct ibv_ah_attr route = {
        .dlid = peer->lid,
        .port_num = port->number,
        .is_global = port->always_global || other_subnet,
        .grh = {.sgid_index = port->gid_index, .hop_limit = HOP_LIMIT},
    };
    verbs_port_set_class(port, &route);
    memcpy(route.grh.dgid.raw, peer->gid, sizeof peer->gid);
    return route;
}

comm_result_t verbs_pair_connect(const struct verbs_pair *pair, const struct verbs_port *port,
                                 const struct verbs_endpoint *peer) {
    if (peer->is_roce != port->endpoint.is_roce)
        return error_set(COMM_ERROR_USAGE,
                         "of %s and the peer's device, one is InfiniBand and one RoCE. Set "
                         "COMM_IB_HCA to devices of one fabric",
                         port->device->name);
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = route_to(port, peer),
        .path_mtu = MIN(peer->mtu, port->endpoint.mtu),
        .dest_qp_num = peer->queue_pair,
        .rq_psn = pair->endpoint.first_packet,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = RECEIVER_NOT_READY_640_US,
    };
    int error =
        verbs.modify_qp(pair->queues, &receiving,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                            IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (error != 0)
        return error_set(error == ETIMEDOUT ? COMM_IN_PROGRESS : COMM_ERROR_REMOTE,
                         "%s finds no route to the peer's device from GID %d: %s. Check "
                         "COMM_IB_HCA and COMM_IB_GID_INDEX",
                         port->device->name, port->gid_index, strerror(error));
    struct ibv_qp_attr sending = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = peer->first_packet,
        .timeout = ACK_TIMEOUT,
        .retry_cnt = RETRY_COUNT,
        .rnr_retry = RETRY_FOR_EVER,
        .max_rd_atomic = 1,
    };
    int fields = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                 IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
    return check(verbs.modify_qp(pair->queues, &sending, fields), port, "start a queue pair");
}
