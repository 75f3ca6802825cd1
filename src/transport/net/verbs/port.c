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
    MAX_GIDS = 256,
    MAX_SERVICE_LEVEL = 15,
    MAX_TRAFFIC_CLASS = 255,
    FULL_MEMBER = 0x8000, /* This bit of a partition key is no part of its number. */
    LINE_BYTES = 32,
};

/* ---- Its address ---- */

/* Reads one of the port's files in sysfs. The line is empty if there is no such file. */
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

/* How far a GID can be routed. The later ones are preferred. */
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

/* Gives zero for an entry that is not in use. */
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

/* The device is found by name, since one that has been reset is a new device. */
comm_result_t verbs_port_acquire(struct verbs_port *port, const struct verbs_port *known) {
    *port = *known;
    if (verbs_device_acquire(&port->device, known->device->name) != COMM_SUCCESS)
        return COMM_ERROR_REMOTE;
    return verbs_port_read(port);
}

bool verbs_port_is_up(const struct verbs_port *known) {
    struct verbs_port port;
    bool is_up = verbs_port_acquire(&port, known) == COMM_SUCCESS;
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

void verbs_port_set_class(const struct verbs_port *port, struct ibv_ah_attr *route) {
    int value = requested_class(port) <= highest_class(port) ? requested_class(port) : 0;
    bool is_roce = port->endpoint.is_roce;
    route->sl = is_roce ? MAX(port->settings->ib_service_level, 0) : value;
    route->grh.traffic_class = is_roce ? value : MAX(port->settings->ib_traffic_class, 0);
}

/* ---- Memory ---- */

comm_result_t verbs_port_register(struct ibv_mr **region, const struct verbs_port *port,
                                  void *memory, int dma_buf, size_t bytes, unsigned access,
                                  bool on_gpu) {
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
