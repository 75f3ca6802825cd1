#include "transport/net/verbs/port.h"

#include "base/error.h"
#include "base/system.h"
#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

enum {
    /* Seven tries of 4.096 us << 16 take 2 s. A retry count of 7 is "for ever" to some. */
    ACK_TIMEOUT = 16,
    RETRY_COUNT = 6,
    RETRY_FOR_EVER = 7,
    RECEIVER_NOT_READY_640_US = 12,
    HOP_LIMIT = 255,
    MAX_GIDS = 256,
    MAX_SERVICE_LEVEL = 15,
    MAX_TRAFFIC_CLASS = 255,
    FULL_MEMBER = 0x8000, /* the bit of a partition key that is no part of its number */
    PACKET_NUMBER_MASK = (1 << 24) - 1,
    LINE_BYTES = 32,
};

/* ---- Its address ---- */

/* Empty if there is no such file. */
static void read_line(const struct verbs_port *port, const char *name, char line[LINE_BYTES]) {
    char path[IBV_SYSFS_PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/ports/%d/%s", port->device->folder, port->number, name);
    *line = '\0';
    system_read_text(path, line, LINE_BYTES);
}

static bool is_roce_v2(const struct verbs_port *port, int index) {
    char name[32], type[LINE_BYTES];
    snprintf(name, sizeof name, "gid_attrs/types/%d", index);
    read_line(port, name, type);
    return strncmp(type, "RoCE v2", 7) == 0;
}

enum reach { REACH_NONE, REACH_LINK_IPV6, REACH_LINK_IPV4, REACH_IPV6, REACH_IPV4 };

static enum reach query_reach(const struct verbs_port *port, int index, uint8_t *gid) {
    union {
        union ibv_gid gid;
        struct in6_addr ip;
    } address;
    if (verbs.query_gid(port->device->context, port->number, index, &address.gid) != 0 ||
        address.gid.global.interface_id == 0)
        return REACH_NONE;
    memcpy(gid, address.gid.raw, sizeof address.gid.raw);
    if (IN6_IS_ADDR_V4MAPPED(&address.ip))
        return gid[12] == 169 && gid[13] == 254 ? REACH_LINK_IPV4 : REACH_IPV4;
    return IN6_IS_ADDR_LINKLOCAL(&address.ip) ? REACH_LINK_IPV6 : REACH_IPV6;
}

static comm_result_t choose_gid(struct verbs_port *port, int gid_count) {
    uint8_t *gid = port->endpoint.gid;
    int index = port->endpoint.is_roce ? port->settings->ib_gid_index : 0;
    if (port->endpoint.is_roce && index >= 0 &&
        (index >= MAX_GIDS || query_reach(port, index, gid) == REACH_NONE))
        return error_set(COMM_ERROR_REMOTE, "%s port %d has no GID at COMM_IB_GID_INDEX=%d",
                         port->device->name, port->number, index);
    enum reach best = index < 0 ? REACH_NONE : REACH_IPV4;
    for (int candidate = 0; candidate < MIN(gid_count, MAX_GIDS) && best < REACH_IPV4;
         candidate++) {
        enum reach reach = query_reach(port, candidate, gid);
        if (reach <= best || !is_roce_v2(port, candidate)) continue;
        best = reach;
        index = candidate;
    }
    if (index < 0 || query_reach(port, index, gid) == REACH_NONE)
        return error_set(COMM_ERROR_REMOTE, "%s port %d has no %sGID", port->device->name,
                         port->number, port->endpoint.is_roce ? "RoCE v2 " : "");
    port->gid_index = index;
    return COMM_SUCCESS;
}

/* Zero for an entry that is not in use. */
static int query_partition(const struct verbs_port *port, int index) {
    __be16 key;
    return verbs.query_pkey(port->device->context, port->number, index, &key) == 0 ? ntohs(key) : 0;
}

static comm_result_t choose_partition(struct verbs_port *port, int count) {
    int wanted = port->endpoint.is_roce ? -1 : port->settings->ib_partition_key, found = -1;
    port->partition_index = 0;
    if (wanted < 0) return COMM_SUCCESS;
    if (wanted >= PARTITION_BY_INDEX) {
        port->partition_index = wanted - PARTITION_BY_INDEX;
        if (query_partition(port, port->partition_index) & ~FULL_MEMBER) return COMM_SUCCESS;
        return error_set(COMM_ERROR_REMOTE,
                         "%s port %d has no partition at COMM_IB_PARTITION_KEY=index:%d",
                         port->device->name, port->number, port->partition_index);
    }
    /* Two limited members cannot talk, so a port that is both takes the full membership. */
    for (int index = 0; index < count; index++) {
        int key = query_partition(port, index);
        if ((key | FULL_MEMBER) != (wanted | FULL_MEMBER)) continue;
        found = index;
        if (key & FULL_MEMBER) break;
    }
    if (found < 0)
        return error_set(COMM_ERROR_REMOTE,
                         "%s port %d is not in the partition COMM_IB_PARTITION_KEY=%#x",
                         port->device->name, port->number, wanted);
    port->partition_index = found;
    return COMM_SUCCESS;
}

static comm_result_t query_state(const struct verbs_port *port, struct ibv_port_attr *state) {
    const struct verbs_device *device = port->device;
    if (device->is_dead) return error_set(COMM_ERROR_REMOTE, "%s has failed", device->name);
    /* The exported function is declared with an older, shorter structure, and fills this one. */
    int error = verbs.query_port(device->context, port->number, (void *)state);
    if (error != 0)
        return error_set(COMM_ERROR_REMOTE, "%s cannot describe port %d: %s", device->name,
                         port->number, strerror(error));
    if (state->state == IBV_PORT_ACTIVE) return COMM_SUCCESS;
    return error_set(COMM_ERROR_REMOTE, "%s port %d is down", device->name, port->number);
}

comm_result_t verbs_port_read(struct verbs_port *port) {
    struct ibv_port_attr state = {0};
    port->seen_changes = port->device->changes;
    comm_result_t result = query_state(port, &state);
    port->gigabits_s = 0;
    port->endpoint.is_roce = state.link_layer == IBV_LINK_LAYER_ETHERNET;
    COMM_TRY(result);
    port->endpoint.lid = state.lid;
    port->endpoint.mtu = state.active_mtu;
    port->always_global = port->endpoint.is_roce || state.flags & IBV_QPF_GRH_REQUIRED;
    /* The code in `state` has no room for the latest speeds. */
    char rate[LINE_BYTES];
    read_line(port, "rate", rate);
    port->gigabits_s = MAX((int)strtol(rate, NULL, 10), 1);
    COMM_TRY(choose_gid(port, state.gid_tbl_len));
    return choose_partition(port, state.pkey_tbl_len);
}

/* By name, since a device that has been reset is a new one. */
comm_result_t verbs_port_take(struct verbs_port *port, const struct verbs_port *known) {
    *port = *known;
    if (verbs_device_acquire(&port->device, known->device->name) != COMM_SUCCESS)
        return COMM_ERROR_REMOTE;
    return verbs_port_read(port);
}

bool verbs_port_is_up(const struct verbs_port *known) {
    struct verbs_port port;
    bool is_up = verbs_port_take(&port, known) == COMM_SUCCESS;
    verbs_device_release(port.device);
    return is_up;
}

comm_result_t verbs_port_check(const struct verbs_port *port) {
    struct ibv_port_attr state = {0};
    COMM_TRY(query_state(port, &state));
    struct verbs_port now = *port;
    COMM_TRY(choose_partition(&now, state.pkey_tbl_len));
    if (state.lid == port->endpoint.lid && now.partition_index == port->partition_index &&
        query_reach(port, port->gid_index, now.endpoint.gid) != REACH_NONE &&
        memcmp(now.endpoint.gid, port->endpoint.gid, sizeof now.endpoint.gid) == 0)
        return COMM_SUCCESS;
    return error_set(COMM_ERROR_REMOTE, "%s port %d has changed its address", port->device->name,
                     port->number);
}

/* ---- Its quality of service ---- */

/* The config's traffic class is the service level on InfiniBand and the traffic class on RoCE,
 * unless the variable for that field is set. */
static int requested_class(const struct verbs_port *port) {
    const struct settings *settings = port->settings;
    int variable = port->endpoint.is_roce ? settings->ib_traffic_class : settings->ib_service_level;
    return variable >= 0 ? variable : MAX(settings->traffic_class, 0);
}

static int highest_class(const struct verbs_port *port) {
    return port->endpoint.is_roce ? MAX_TRAFFIC_CLASS : MAX_SERVICE_LEVEL;
}

bool verbs_port_takes_traffic_class(const struct verbs_port *port) {
    if (requested_class(port) <= highest_class(port)) return true;
    error_format("%s is at most %d",
                 port->endpoint.is_roce ? "a traffic class on RoCE"
                                        : "a service level on InfiniBand",
                 highest_class(port));
    return false;
}

static void set_class(const struct verbs_port *port, struct ibv_ah_attr *route) {
    int value = requested_class(port) <= highest_class(port) ? requested_class(port) : 0;
    bool is_roce = port->endpoint.is_roce;
    route->sl = is_roce ? MAX(port->settings->ib_service_level, 0) : value;
    route->grh.traffic_class = is_roce ? value : MAX(port->settings->ib_traffic_class, 0);
}

/* ---- Memory ---- */

comm_result_t verbs_register(struct ibv_mr **region, const struct verbs_port *port, void *memory,
                             int dma_buf, size_t bytes, unsigned access, bool on_gpu) {
    const struct verbs_device *device = port->device;
    /* Nobody looks at the bytes before their completion, so PCIe may reorder them. */
    access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    *region = dma_buf >= 0
                  ? verbs.reg_dmabuf_mr(device->domain, 0, bytes, 0, dma_buf, (int)access)
                  : verbs.reg_mr_iova2(device->domain, memory, bytes, (uintptr_t)memory, access);
    if (*region) return COMM_SUCCESS;
    int error = errno;
    struct rlimit limit;
    if (on_gpu)
        return error_set(COMM_ERROR_SYSTEM,
                         "%s cannot register GPU memory through %s: %s. Set COMM_GPU_DIRECT=0",
                         device->name, dma_buf >= 0 ? "a dma-buf" : "nvidia-peermem",
                         strerror(error));
    if ((error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY)
        return error_set(COMM_ERROR_SYSTEM,
                         "%s cannot register %zu KiB under a memlock limit of %zu KiB; raise it "
                         "with `ulimit -l unlimited`",
                         device->name, bytes / 1024, (size_t)limit.rlim_cur / 1024);
    return error_set(COMM_ERROR_SYSTEM, "%s cannot register memory: %s", device->name,
                     strerror(error));
}

/* ---- Queues ---- */

static comm_result_t check(int error, const struct verbs_port *port, const char *action) {
    if (error == 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM, "%s cannot %s: %s", port->device->name, action,
                     strerror(error));
}

comm_result_t verbs_create_completions(struct ibv_cq **completions, const struct verbs_port *port,
                                       uint32_t count) {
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
    set_class(port, &route);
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
