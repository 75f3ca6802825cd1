#include "collectives/cost.h"

#include "topology/speeds.h"
#include <math.h>
#include <sys/param.h>

/* On a shared GPU, more slots than a ring has outgrow the cache. This was measured on an H200. */
static const float SHARED_GPU_CROWDING = 1.35F;

/* Through host memory, other patterns are this much slower than a ring, whose fused hops keep PCIe
 * busy in both directions. This was measured with one GPU on PCIe 5. */
static const float HOST_MEMORY_UNEVENNESS = 1.07F;

/* When a NIC serves several hosts at once, its messages are shorter, and theirs collide at its
 * port. Each further host adds this much. */
static const float CROWDING_A_HOST = 0.1F;

/* A hop over RDMA takes this share of its time if the receiver polls the message's flags. */
static const float POLLED_HOP_SHARE = 0.8F;

/* Any other hop between GPUs takes this much longer, to pass the receiver's proxy and PCIe. */
static const float HEADER_US = 5;

/* A GPU's proxy and its NIC spend this long on each further message. */
static const float MESSAGE_US = 1;

/* Between hosts, the general kernels take this much longer than small_stages.cu. A channel passes
 * lines on at this speed, however many slots it reads and writes for each. Both were measured on an
 * H200. */
static const float GENERAL_KERNEL_US = 6, LINES_GIGABYTES_S = 6;

/* ---- The groups ---- */

static bool runs_along_rails(const struct plan *plan, const struct work *work) {
    return work->stages == STAGES_BY_RAIL || algorithm_member_ranks(algorithm_of(work), plan) > 1;
}

/* Where every rank of a host sends to all others, many share the link out of a socket. */
static float host_crowding(const struct plan *plan) {
    float n = (float)plan->nodes.largest;
    bool shared = plan->host_path == PATH_HOST_BRIDGE || plan->host_path == PATH_ACROSS_SOCKETS;
    return shared ? fmaxf(n * n / 4 / (n - 1), HOST_MEMORY_UNEVENNESS) : 1;
}

static struct cost_group group_of(const struct plan *plan, bool along_rails) {
    const struct grouping *members = along_rails ? &plan->nodes : &plan->domains;
    float hosts = (float)members->count, largest = (float)members->largest;
    if (along_rails && plan->domains.count == 1)
        return (struct cost_group){hosts, hosts, 1, plan->host_path, plan->host_path, 1, 1};
    float crowding = 1 + CROWDING_A_HOST * fmaxf(hosts - 2, 0);
    if (along_rails)
        return (struct cost_group){hosts, hosts, 1, PATH_NETWORK, PATH_NETWORK, crowding, 1};
    return (struct cost_group){(float)plan->nranks,
                               hosts,
                               largest,
                               hosts > 1 ? PATH_NETWORK : plan->local_path,
                               plan->worst_path,
                               hosts == 1    ? host_crowding(plan)
                               : largest > 1 ? largest
                                             : crowding,
                               fminf(2.0F / (float)plan->ring_count, 1)};
}

/* ---- The price ---- */

/* The time to start, the time that a round of pieces waits for its hops, and the time to move all
 * bytes. */
struct price {
    float start_us, round_us, bytes_us;
};

static float rounds_of(const struct work *work) {
    return (float)howmany(work->pieces, work->channels);
}

static float bytes_us(const struct work *work, float volume, float gigabytes_s) {
    return volume * (float)work->total_bytes / (1000 * gigabytes_s);
}

/* Where hosts differ in size, the rails may leave NICs of even the smallest idle. Each host also
 * counts for as many chunks as the largest has. */
static float uneven_rail_load(const struct plan *plan, const struct work *work) {
    float padding = (float)(plan->nodes.largest * plan->nodes.count) / (float)plan->nranks;
    return (float)plan->nodes.smallest / (float)plan->rail_count *
           (kind_has_chunks(work->kind) ? padding : 1);
}

/* Limits a link's speed to what the work's blocks can send. The figures for a shared GPU already
 * allow for that. */
static float within_reach(const struct plan *plan, const struct work *work, float gigabytes_s) {
    if (!plan->on_gpu || plan->worst_path == PATH_SAME_GPU) return gigabytes_s;
    int blocks = MIN(work->channels, plan->blocks), teams = work->channels * work_directions(work);
    /* A team that has its multiprocessor to itself gets about half as much again. */
    return fminf(gigabytes_s, BLOCK_GIGABYTES_S * (float)(2 * blocks + teams) / 4);
}

static struct price price_pattern(const struct plan *plan, const struct work *work,
                                  struct demand demand) {
    int protocol = work->latency;
    struct link_speed local = speeds_of(plan, plan->local_path, demand.spread);
    struct link_speed far = speeds_of(plan, demand.path, demand.spread);
    if (work->line_class && demand.path == PATH_NETWORK && plan->rdma_gigabytes_s)
        far.hop_us[protocol] *= POLLED_HOP_SHARE;
    float gigabytes_s = far.gigabytes_s[protocol];
    bool along_rails = runs_along_rails(plan, work);
    if (along_rails && demand.path != PATH_NETWORK) gigabytes_s *= (float)plan->rail_count;
    if (!along_rails && plan->domains.largest > 1)
        gigabytes_s = fminf(gigabytes_s, local.gigabytes_s[protocol]);
    float reach = within_reach(plan, work, INFINITY) * (along_rails ? (float)plan->rail_count : 1);
    if (algorithm_is_uneven(algorithm_of(work), plan)) gigabytes_s /= uneven_rail_load(plan, work);
    if (plan->worst_path == PATH_SAME_GPU && !demand.has_few_slots && !work->latency)
        demand.volume *= SHARED_GPU_CROWDING;
    return (struct price){local.start_us - demand.saved_start_us,
                          demand.local_hops * local.hop_us[protocol] +
                              demand.far_hops * far.hop_us[protocol] +
                              demand.further_peers * far.peer_us,
                          bytes_us(work, demand.volume, fminf(gigabytes_s, reach))};
}

/* The scatter and the gather of a hierarchical work, on the largest host. Where hosts differ in
 * size, an all-gather also scatters its own chunks, and a reduce-scatter gathers them. */
static struct price price_host_stages(const struct plan *plan, const struct work *work,
                                      const struct demand *demand) {
    struct link_speed link = speeds_of(plan, plan->host_path, 1);
    float stages = kind_has_chunks(work->kind) ? 1 : 2, n = (float)plan->nodes.largest;
    int chunks = work->has_chunks ? plan->nodes.count : 1;
    float steps = (float)(demand->steps_by_chunk ? chunks : howmany(chunks, work->batch));
    float step_us = link.hop_us[work->latency] + (n - 2) * link.peer_us;
    float volume = algorithm_of(work)->uses_multicast
                       ? algorithm_multicast_volume(work->kind, n)
                       : stages * (n - 1) / (float)plan->rail_count * host_crowding(plan);
    if (work->has_stash) volume += 1 / (float)plan->rail_count;
    bool adds_hop = plan->host_rows && kind_has_chunks(work->kind);
    return (struct price){
        0, stages * steps * step_us + (adds_hop ? link.hop_us[work->latency] : 0),
        bytes_us(work, volume, within_reach(plan, work, link.gigabytes_s[work->latency]))};
}

/* The host's links and the NIC work at once, except on the first piece. Within one NVLink domain,
 * all stages share the same links. */
static void add_host_stages(const struct plan *plan, const struct work *work,
                            const struct demand *demand, struct price *price) {
    struct price host = price_host_stages(plan, work, demand);
    float pieces = rounds_of(work) *
                   (demand->steps_by_chunk && work->has_chunks ? (float)plan->nodes.count : 1);
    if (plan->domains.count == 1) pieces = 1;
    price->round_us += host.round_us;
    price->bytes_us =
        fmaxf(price->bytes_us, host.bytes_us) + fminf(price->bytes_us, host.bytes_us) / pieces;
}

/* The time for which teams stand still between hosts, beyond that of the hops. A flat ring with a
 * root passes its first piece through one rank after another, each at a team's speed. And in
 * stages, a team waits for each round's network hops, of which its block's other team hides half,
 * unless it has a second piece to work on. */
static float idle_us(const struct plan *plan, const struct work *work,
                     const struct demand *demand) {
    if (!plan->on_gpu || !plan->rdma_gigabytes_s || demand->path != PATH_NETWORK ||
        plan->domains.largest == 1 || work->latency)
        return 0;
    if (demand->is_pipelined && !work->stages)
        return (demand->local_hops + demand->far_hops) * (float)work->piece_bytes /
               (1000 * BLOCK_GIGABYTES_S / 2.0F);
    if (demand->is_pipelined || work->pairs_pieces || work->stages != STAGES_BY_RAIL) return 0;
    return (rounds_of(work) - 1) * demand->far_hops * plan->rdma_hop_us / 2;
}

/* Between hosts, a piece in the latency protocol goes on only when all of its lines have been
 * moved. That happens for each hop and each stage, and once more. Unless the steps go by chunk, all
 * but one of those moves take a piece for every member. */
static float lines_us(const struct plan *plan, const struct work *work,
                      const struct cost_group *group, const struct demand *demand) {
    float moves = demand->local_hops + demand->far_hops;
    if (work->stages && plan->nodes.largest > 1) moves += kind_has_chunks(work->kind) ? 1 : 2;
    float pieces = work->has_chunks && !demand->steps_by_chunk ? group->size : 1;
    return (moves * pieces + 1) * (float)work->piece_bytes / (1000 * LINES_GIGABYTES_S);
}

/* What a GPU pays between hosts besides hops and bytes. */
static void add_network_overheads(const struct plan *plan, const struct work *work,
                                  const struct cost_group *group, const struct demand *demand,
                                  struct price *price) {
    if (!algorithm_is_short_one_shot(work, plan)) price->start_us += GENERAL_KERNEL_US;
    if (work->latency) price->round_us += lines_us(plan, work, group, demand);
    float messages =
        demand->is_pipelined ? demand->volume : demand->far_hops + demand->further_peers;
    if (plan->rdma_gigabytes_s && (work->stages || plan->domains.largest == 1))
        price->bytes_us = fmaxf(price->bytes_us, (float)(work->pieces - 1) * messages * MESSAGE_US);
}

float cost_time_us(const struct plan *plan, const struct work *work) {
    struct cost_group group = group_of(plan, runs_along_rails(plan, work));
    /* A switch has room for short messages, however many collide. */
    if (work->line_class && runs_along_rails(plan, work)) group.crowding = 1;
    struct demand demand = algorithm_of(work)->demand(plan, &group, work);
    struct price price = price_pattern(plan, work, demand);
    price.bytes_us *= 1 + demand.fill_share;
    if (runs_along_rails(plan, work) && plan->nodes.largest > 1)
        add_host_stages(plan, work, &demand, &price);
    if (plan->on_gpu && demand.path == PATH_NETWORK)
        add_network_overheads(plan, work, &group, &demand, &price);
    float first_us = (price.start_us + price.round_us) * (demand.starts_twice ? 2.0F : 1.0F);

    /* A channel takes its pieces one after another. In the bandwidth protocol, other channels move
     * data while it waits. */
    float hops = fmaxf(demand.local_hops + demand.far_hops, 1);
    float again_us = demand.restarts ? first_us : price.round_us / (demand.is_pipelined ? hops : 1);
    float later_us = (rounds_of(work) - 1) * again_us;
    if (plan->on_gpu && plan->rdma_gigabytes_s && demand.path == PATH_NETWORK && !work->line_class)
        later_us += HEADER_US * demand.far_hops * (demand.is_pipelined ? 1 : rounds_of(work));
    bool waits_add_up = work->latency && !demand.is_pipelined;
    return first_us + idle_us(plan, work, &demand) +
           (waits_add_up ? later_us + price.bytes_us : fmaxf(later_us, price.bytes_us));
}

void cost_add_transfer(const struct plan *plan, int rank, const struct transfer *transfer,
                       float *time_us) {
    enum path path = plan_taken_path(plan, rank, transfer->peer);
    struct link_speed link = speeds_of(plan, path, 1);
    float sharers = path == PATH_NETWORK ? (float)plan->nodes.largest : 1;
    *time_us += (*time_us > 0 ? link.peer_us : link.start_us + link.hop_us[0]) +
                sharers * (float)transfer->bytes / (1000 * link.gigabytes_s[0]);
}
