#include "checks.h"
#include "collectives/link_plan.h"
#include "topology/speeds.h"
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { MOST_RANKS = 4096, MOST_MESH_RANKS = 32, MOST_RACK_MIB = 450 };

static int after(const struct plan *plan, int ring, int position) {
    return plan_ring(plan, ring)[(position + 1) % plan->nranks];
}

int steps_on(const struct plan *plan, int ring, enum path path) {
    int steps = 0;
    for (int i = 0; i < plan->nranks; i++)
        steps += plan_path(plan, plan_ring(plan, ring)[i], after(plan, ring, i)) == path;
    return steps;
}

static const char *check_rings(const struct plan *plan) {
    if (plan->ring_count < 1 || plan->ring_count > plan->channels) return "a ring has no channel";
    for (int ring = 0; ring < plan->ring_count; ring++) {
        bool seen[MOST_RANKS] = {0};
        for (int i = 0; i < plan->nranks; i++) {
            int rank = after(plan, ring, i);
            if (rank < 0 || rank >= plan->nranks || seen[rank]) return "a ring misses a rank";
            seen[rank] = true;
        }
        if (steps_on(plan, ring, PATH_NETWORK) !=
            (plan->domains.count > 1 ? plan->domains.count : 0))
            return "a ring enters a host twice";
    }
    return NULL;
}

static const char *check_nvlink_load(const struct plan *plan) {
    if (plan->domains.count > 1 || plan->ring_count == 1) return NULL;
    int rings_on[MOST_MESH_RANKS][MOST_MESH_RANKS] = {0};
    for (int ring = 0; ring < plan->ring_count; ring++)
        for (int i = 0; i < plan->nranks; i++) {
            int a = plan_ring(plan, ring)[i], b = after(plan, ring, i);
            if (++rings_on[a][b] * plan->nvlink_gigabytes_s >
                plan_nvlink_gigabytes_s(plan, a, b) * plan->ring_count)
                return "an NVLink is overloaded";
        }
    return NULL;
}

static const char *check_tree(const struct plan *plan, const int *parents) {
    int children[MOST_RANKS] = {0}, roots = 0, crossings = 0;
    for (int rank = 0; rank < plan->nranks; rank++) {
        int parent = parents[rank], depth = 0;
        for (int above = parent; above != -1; above = parents[above])
            if (above < 0 || above >= plan->nranks || ++depth > plan->nranks)
                return "a rank does not reach the root";
        roots += parent < 0;
        if (parent < 0) continue;
        if (++children[parent] > PLAN_MAX_CHILDREN) return "a rank has too many children";
        enum path route = plan_taken_path(plan, rank, parent);
        crossings += plan_path(plan, rank, parent) == PATH_NETWORK;
        if (plan->local_path == PATH_NVLINK && route > PATH_NVLINK && route != PATH_NETWORK)
            return "a tree leaves the NVLinks";
    }
    if (crossings != plan->domains.count - 1) return "a tree enters a host twice";
    return roots == 1 ? NULL : "a tree has several roots";
}

static const char *check_blocks(const struct plan *plan, const struct settings *settings) {
    if (plan->channels != 2 * plan->blocks || plan->transfer_channels < 1 ||
        plan->transfer_channels > plan->blocks || (!plan->on_gpu && plan->blocks > 1))
        return "blocks and channels do not agree";
    bool is_limited = !plan->on_gpu || settings->max_blocks;
    for (int rank = 1; rank < plan->nranks && rank < MOST_MESH_RANKS * 4; rank++)
        for (int other = 0; other < rank; other++)
            is_limited |=
                !memcmp(plan->facts[rank].uuid, plan->facts[other].uuid, sizeof plan->facts->uuid);
    bool has_nvlinks = plan->local_path == PATH_NVSWITCH || plan->local_path == PATH_NVLINK;
    double links = (has_nvlinks ? plan->nvlink_gigabytes_s : 0) +
                   (double)plan->rdma_gigabytes_s / plan->nodes.largest;
    /* From 32 blocks, it is enough to match the payload of the NVLinks, or of the host's NICs. */
    double payload = links - 0.2 * (has_nvlinks ? plan->nvlink_gigabytes_s : 0);
    double by_nics = 0.92 * plan->ring_spread * plan->rdma_gigabytes_s * plan->domains.count /
                     MAX(plan->domains.count - 1, 1);
    if (plan->domains.count > 1) payload = MIN(payload, by_nics);
    return is_limited ||
                   plan->blocks * BLOCK_GIGABYTES_S >= (plan->blocks < 32 ? 1.2 * links : payload)
               ? NULL
               : "the blocks are too slow for the links";
}

static bool is_power_of_two(uint32_t number) { return !(number & (number - 1)); }

/* Those of the first rank, against the other end of each. */
static const char *check_links_with(const struct link_plan *own, const struct link_plan *theirs) {
    const struct plan *plan = own->plan;
    for (int end = 0; end < 2 * (plan->channels + plan->transfer_channels); end++) {
        struct fifo_size size = link_plan_size(own, theirs->rank, end / 2, end % 2);
        struct fifo_size other = link_plan_size(theirs, own->rank, end / 2, !(end % 2));
        if (memcmp(&size, &other, sizeof size) != 0) return "the ends of a link differ";
        if (size.slot_bytes > FIFO_MAX_SLOT_BYTES || size.depth > FIFO_HEADERS ||
            !is_power_of_two(size.slot_bytes) || !is_power_of_two(size.line_bytes) ||
            !is_power_of_two(size.depth))
            return "a slot has a bad size";
        if (size.line_bytes && !plan->on_gpu) return "the latency protocol is out of place";
    }
    return NULL;
}

/* Of the links from the other ranks of the first domain. */
static uint64_t count_held_bytes(const struct link_plan *link_plan) {
    const struct plan *plan = link_plan->plan;
    uint64_t held = 0;
    for (int i = 0; i < grouping_size(&plan->domains, 0); i++) {
        int peer = plan->domains.members[i];
        if (peer == link_plan->rank ||
            plan_transport(plan, link_plan->rank, peer) == TRANSPORT_NETWORK)
            continue;
        for (int channel = 0; channel < plan->channels + plan->transfer_channels; channel++) {
            struct fifo_size size = link_plan_size(link_plan, peer, channel, false);
            held += size.depth * (size.slot_bytes + 2 * (uint64_t)size.line_bytes);
        }
    }
    return held;
}

static const char *check_choices(const struct choices *choices) {
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        for (uint64_t bytes = 0; bytes < UINT64_C(1) << 50; bytes = 16 * bytes + 1) {
            struct variant variant = choices_variant(choices, kind, bytes);
            if (!isfinite(choices_time_us(choices, kind, variant, bytes)) ||
                !algorithms[variant.algorithm].can_run(choices->plan))
                return "a choice cannot run";
        }
    return NULL;
}

/* With one other rank of the first rank's host, which stands for all of them, and one far away. */
static const char *check_wiring(const struct plan *plan, const struct settings *settings) {
    int peers[] = {0, plan->domains.members[grouping_size(&plan->domains, 0) - 1],
                   plan->domains.members[plan->nranks - 1]};
    struct link_plan *link_plans[3];
    for (int i = 0; i < 3; i++)
        if (link_plan_create(&link_plans[i], plan, settings, peers[i]) != COMM_SUCCESS) abort();
    uint64_t held = count_held_bytes(link_plans[0]);
    const char *rule = check_choices(&link_plans[0]->choices);
    for (int i = 1; i < 3 && !rule; i++)
        if (peers[i]) rule = check_links_with(link_plans[0], link_plans[i]);
    for (int i = 0; i < 3; i++) link_plan_destroy(link_plans[i]);
    int most_mib = plan->blocks > 40 ? 5 * plan->blocks : 200;
    if (plan_has_mnnvl(plan)) most_mib = MOST_RACK_MIB;
    uint64_t most_bytes = (uint64_t)(plan->worst_path == PATH_SAME_GPU ? 60 : most_mib) << 20;
    bool is_lavish = plan->on_gpu && held > most_bytes;
    return rule ? rule : is_lavish ? "links take too much memory" : NULL;
}

const char *broken_rule(const struct plan *plan, const struct settings *settings) {
    const char *rule = check_rings(plan);
    if (!rule) rule = check_nvlink_load(plan);
    if (!rule) rule = check_tree(plan, plan->parents[0]);
    if (!rule) rule = check_tree(plan, plan->parents[1]);
    if (!rule) rule = check_blocks(plan, settings);
    if (!rule) rule = check_wiring(plan, settings);
    return rule ? rule : "";
}

struct variant variant_at(const struct plan *plan, const struct settings *settings, enum kind kind,
                          uint64_t bytes) {
    struct choices choices;
    choices_make(&choices, plan, settings);
    return choices_variant(&choices, kind, bytes);
}

const char *fixture(const char *name) {
    static char path[PATH_MAX];
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) abort();
    snprintf(path, sizeof path, "%s/machines/%s", dirname(program), name);
    return path;
}
