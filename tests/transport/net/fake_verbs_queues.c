/* The stand-in libibverbs's queue pairs. Each has a file to which its peer appends packets.
 *
 * It takes all the freedom that the manual gives: data lands only as its completion is polled, and
 * the later queue pairs of a completion queue overtake the earlier. A request that cannot arrive
 * fails at once. A queue and its pairs are used by one thread at a time. */
#include "fake_verbs.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FULL_MEMBER = 0x8000 };

/* At the start of a queue pair's file. */
struct home {
    char folder[IBV_SYSFS_PATH_MAX];
    long key;
};

struct packet {
    uint64_t address;
    uint32_t key, bytes, immediate, number, source;
    enum ibv_wr_opcode opcode;
};

struct pair {
    struct ibv_qp public;
    struct pair *older;
    struct ibv_qp_cap limits;
    struct ibv_qp_attr route; /* as of the step to RTR */
    struct home home, peer;
    int inbox, outbox;
    off_t taken;
    uint32_t first_packet, sends, receives;
    uint64_t receive_id; /* libcomm gives one to all of a pair's */
    long timeouts;
    bool has_written, has_read;
};

struct queue {
    struct ibv_cq public;
    struct pair *newest;
    int count;
    struct ibv_wc completions[]; /* a `src_qp` counts the sends that one retires */
};

static char *path_of(char path[PATH_MAX], uint32_t number) {
    snprintf(path, PATH_MAX, "%s/../pair%u", getenv("SYSFS_PATH"), number);
    return path;
}

static void log_pair(const struct pair *pair, const char *what, const char *details) {
    char text[PATH_MAX];
    const char *host = strstr(pair->peer.folder, "/host");
    host = host ? host + 1 : "";
    snprintf(text, sizeof text, " to %.*s %s%s", (int)strcspn(host, "/"), host,
             basename(pair->peer.folder), details);
    fake_log(pair->public.context, what, text);
}

/* ---- Making them ---- */

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int length, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    REQUIRE(!user && !channel && vector == 0);
    struct queue *queue = calloc(1, sizeof *queue + length * sizeof *queue->completions);
    queue->public = (struct ibv_cq){.context = context, .cqe = length};
    return &queue->public;
}

int ibv_destroy_cq(struct ibv_cq *queue) {
    REQUIRE(!((struct queue *)queue)->newest);
    free(queue);
    return 0;
}

/* Numbers are the lengths of a file that grows by a byte for each. */
static uint32_t take_number(void) {
    char path[PATH_MAX];
    int counter = open(path_of(path, 0), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    REQUIRE(write(counter, "", 1) == 1);
    uint32_t number = lseek(counter, 0, SEEK_CUR);
    close(counter);
    return number;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *shape) {
    REQUIRE(shape->qp_type == IBV_QPT_RC && shape->send_cq == shape->recv_cq);
    struct queue *queue = (struct queue *)shape->send_cq;
    struct pair *pair = malloc(sizeof *pair);
    *pair = (struct pair){.public = {.context = domain->context,
                                     .pd = domain,
                                     .send_cq = shape->send_cq,
                                     .qp_num = take_number()},
                          .older = queue->newest,
                          .limits = shape->cap,
                          .outbox = -1,
                          .taken = sizeof(struct home)};
    char path[PATH_MAX];
    pair->inbox = open(path_of(path, pair->public.qp_num), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    queue->newest = pair;
    return &pair->public;
}

int ibv_destroy_qp(struct ibv_qp *queues) {
    struct pair *pair = (struct pair *)queues, **at = &((struct queue *)queues->send_cq)->newest;
    while (*at != pair) at = &(*at)->older;
    *at = pair->older;
    char path[PATH_MAX];
    unlink(path_of(path, queues->qp_num));
    close(pair->inbox);
    if (pair->outbox >= 0) close(pair->outbox);
    free(pair);
    return 0;
}

static int initialise(struct pair *pair, const struct ibv_qp_attr *wanted) {
    __be16 key;
    REQUIRE(ibv_query_pkey(pair->public.context, wanted->port_num, wanted->pkey_index, &key) == 0);
    pair->home.key = ntohs(key);
    memcpy(pair->home.folder, pair->public.context->device->ibdev_path, IBV_SYSFS_PATH_MAX);
    struct home home = pair->home;
    REQUIRE(write(pair->inbox, &home, sizeof home) == sizeof home);
    return 0;
}

static int find_route(struct pair *pair, const struct ibv_qp_attr *wanted) {
    if (pair->timeouts++ < fake_read_number(pair->home.folder, "slow_routes")) return ETIMEDOUT;
    const struct ibv_ah_attr *to = &wanted->ah_attr;
    char path[PATH_MAX], details[128];
    pair->route = *wanted;
    pair->outbox = open(path_of(path, wanted->dest_qp_num), O_RDWR | O_APPEND | O_CLOEXEC);
    if (pread(pair->outbox, &pair->peer, sizeof pair->peer, 0) < 0) return 0;
    snprintf(details, sizeof details, " gid=%d global=%d class=%d level=%d key=%#lx",
             to->grh.sgid_index, to->is_global, to->grh.traffic_class, to->sl, pair->home.key);
    log_pair(pair, "connect", details);
    return 0;
}

static bool take_packets(struct pair *pair);

/* What has been acknowledged lands, and nothing more can come. */
static void stop(struct pair *pair) {
    char path[PATH_MAX];
    unlink(path_of(path, pair->public.qp_num));
    flock(pair->inbox, LOCK_EX);
    while (take_packets(pair)) continue;
    flock(pair->inbox, LOCK_UN);
}

int ibv_modify_qp(struct ibv_qp *queues, struct ibv_qp_attr *wanted, int fields) {
    struct pair *pair = (struct pair *)queues;
    REQUIRE(fields & IBV_QP_STATE &&
            (wanted->qp_state == queues->state + 1 || wanted->qp_state == IBV_QPS_ERR));
    if (wanted->qp_state == IBV_QPS_ERR) stop(pair);
    int error = 0;
    if (wanted->qp_state == IBV_QPS_INIT) error = initialise(pair, wanted);
    if (wanted->qp_state == IBV_QPS_RTR) error = find_route(pair, wanted);
    if (wanted->qp_state == IBV_QPS_RTS) pair->first_packet = wanted->sq_psn;
    if (!error) queues->state = wanted->qp_state;
    return error;
}

/* ---- Sending ---- */

static void complete(struct pair *pair, struct ibv_wc completion) {
    struct queue *queue = (struct queue *)pair->public.send_cq;
    REQUIRE(queue->count < queue->public.cqe);
    completion.qp_num = pair->public.qp_num;
    queue->completions[queue->count++] = completion;
}

static bool is_addressed(const struct pair *pair) {
    const struct ibv_ah_attr *to = &pair->route.ah_attr;
    long lid = fake_read_number(pair->peer.folder, "ports/1/lid");
    if (lid) return to->dlid == lid;
    struct ibv_device device = {0};
    memcpy(device.ibdev_path, pair->peer.folder, IBV_SYSFS_PATH_MAX);
    struct ibv_context peer = {.device = &device};
    union ibv_gid gid;
    for (int index = 0; to->is_global && ibv_query_gid(&peer, 1, index, &gid) == 0; index++)
        if (memcmp(gid.raw, to->grh.dgid.raw, sizeof gid.raw) == 0) return true;
    return false;
}

static bool can_arrive(const struct pair *pair) {
    const char *own = pair->home.folder, *other = pair->peer.folder;
    struct stat peer;
    return fstat(pair->outbox, &peer) == 0 && peer.st_nlink > 0 && fake_is_up(own) &&
           fake_is_up(other) && is_addressed(pair) &&
           fake_read_number(own, "ports/1/plane") == fake_read_number(other, "ports/1/plane") &&
           ((pair->home.key ^ pair->peer.key) & ~FULL_MEMBER) == 0 &&
           (pair->home.key | pair->peer.key) & FULL_MEMBER;
}

static void transmit(struct pair *pair, const struct ibv_send_wr *request) {
    const struct ibv_sge *local = request->num_sge ? request->sg_list : &(struct ibv_sge){0};
    struct packet packet = {
        request->wr.rdma.remote_addr, request->wr.rdma.rkey, local->length,  request->imm_data,
        pair->first_packet,           pair->public.qp_num,   request->opcode};
    char *data = NULL;
    if (packet.bytes) data = fake_reach(pair->public.pd, local->lkey, local->addr, packet.bytes, 0);
    if (packet.opcode == IBV_WR_RDMA_READ) {
        REQUIRE(pair->route.dest_qp_num == pair->public.qp_num);
        fake_reach(pair->public.pd, packet.key, packet.address, packet.bytes,
                   IBV_ACCESS_REMOTE_READ);
        if (!pair->has_read) fake_log(pair->public.context, "flush", "");
        pair->has_read = true;
        return;
    }
    struct iovec parts[] = {{&packet, sizeof packet}, {data, packet.bytes}};
    REQUIRE(writev(pair->outbox, parts, 2) == (ssize_t)(sizeof packet + packet.bytes));
    bool is_payload = packet.opcode == IBV_WR_RDMA_WRITE && packet.bytes;
    if (is_payload && !pair->has_written) log_pair(pair, "carried", "");
    pair->has_written |= is_payload;
}

int fake_post_send(struct ibv_qp *queues, struct ibv_send_wr *request,
                   struct ibv_send_wr **refused) {
    struct pair *pair = (struct pair *)queues;
    REQUIRE(refused && queues->state >= IBV_QPS_RTS);
    if (fake_read_number(pair->home.folder, "silent")) return 0;
    enum ibv_wc_status status = IBV_WC_WR_FLUSH_ERR;
    flock(pair->outbox, LOCK_EX);
    if (queues->state != IBV_QPS_ERR)
        status = can_arrive(pair) ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR;
    for (uint32_t count = 1; request; request = request->next, count++) {
        REQUIRE(pair->sends++ < pair->limits.max_send_wr);
        if (status == IBV_WC_SUCCESS) transmit(pair, request);
        if (request->send_flags & IBV_SEND_SIGNALED)
            complete(pair,
                     (struct ibv_wc){.wr_id = request->wr_id, .status = status, .src_qp = count});
    }
    flock(pair->outbox, LOCK_UN);
    if (status == IBV_WC_RETRY_EXC_ERR) stop(pair);
    if (status != IBV_WC_SUCCESS) queues->state = IBV_QPS_ERR;
    return 0;
}

/* ---- Receiving ---- */

int fake_post_recv(struct ibv_qp *queues, struct ibv_recv_wr *request,
                   struct ibv_recv_wr **refused) {
    struct pair *pair = (struct pair *)queues;
    REQUIRE(refused && queues->state >= IBV_QPS_INIT && !request->next);
    REQUIRE(pair->receives++ < pair->limits.max_recv_wr);
    pair->receive_id = request->wr_id;
    return 0;
}

/* Up to the next packet with an immediate; true if there was one. */
static bool take_packets(struct pair *pair) {
    if (pair->public.state != IBV_QPS_RTR && pair->public.state != IBV_QPS_RTS) return false;
    for (struct packet packet; pair->receives > 0;) {
        off_t data = pair->taken + (off_t)sizeof packet;
        if (pread(pair->inbox, &packet, sizeof packet, pair->taken) != sizeof packet ||
            lseek(pair->inbox, 0, SEEK_END) < data + packet.bytes)
            return false;
        REQUIRE(packet.number == pair->route.rq_psn && packet.source == pair->route.dest_qp_num);
        char *target = packet.bytes ? fake_reach(pair->public.pd, packet.key, packet.address,
                                                 packet.bytes, IBV_ACCESS_REMOTE_WRITE)
                                    : NULL;
        REQUIRE(!target || pread(pair->inbox, target, packet.bytes, data) == packet.bytes);
        fallocate(pair->inbox, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, data, packet.bytes);
        pair->taken = data + packet.bytes;
        if (packet.opcode == IBV_WR_RDMA_WRITE) continue;
        pair->receives--;
        complete(pair, (struct ibv_wc){.wr_id = pair->receive_id, .imm_data = packet.immediate});
        return true;
    }
    return false;
}

int fake_poll_cq(struct ibv_cq *public, int count, struct ibv_wc *completions) {
    struct queue *queue = (struct queue *)public;
    for (struct pair *pair = queue->newest; pair && !take_packets(pair);) pair = pair->older;
    if (count > queue->count) count = queue->count;
    memcpy(completions, queue->completions, count * sizeof *completions);
    queue->count -= count;
    memmove(queue->completions, queue->completions + count, queue->count * sizeof *completions);
    for (int i = 0; i < count; i++)
        for (struct pair *pair = queue->newest; pair; pair = pair->older)
            if (pair->public.qp_num == completions[i].qp_num) pair->sends -= completions[i].src_qp;
    return count;
}
