/* The rules for what collectives put on the network, found by walking their steps on one host. */
#include "checks.h"
#include "collectives/cursor.h"
#include "collectives/link_plan.h"

#include <stdlib.h>
#include <string.h>

enum { KIB = 1024, MOST_NICS = 64, LEAST_SPREAD_BYTES = 512 * KIB };

/* Of the load that is a NIC's due. */
static const double MOST_LOAD = 1.25;

struct traffic {
    const struct plan *plan;
    struct nic_load {
        const char *name;
        double due, bytes; /* the first is a share: each rank's, divided among its NICs */
    } nics[MOST_NICS];
    double bytes;
    bool crosses_rails;
};

static struct nic_load *nic_named(struct traffic *traffic, const char *name) {
    struct nic_load *nic = traffic->nics;
    while (nic->name && strcmp(nic->name, name) != 0) nic++;
    nic->name = name;
    return nic;
}

static void add_step(struct traffic *traffic, int rank, const struct cursor *at) {
    const struct plan *plan = traffic->plan;
    struct step step = cursor_step(at);
    for (uint32_t ports = step.send; ports; ports &= ports - 1) {
        int peer = cursor_peer(at->work, at->route, __builtin_ctz(ports), true);
        if (plan->nodes.of[peer] == plan->nodes.of[rank]) continue;
        const char *nic = plan_nic(plan, rank, at->channel);
        traffic->crosses_rails |= strcmp(nic, plan_nic(plan, peer, at->channel)) != 0;
        nic_named(traffic, nic)->bytes += step.sent_bytes;
        traffic->bytes += step.sent_bytes;
    }
}

static void add_rank(struct traffic *traffic, int rank, const struct route *routes,
                     struct work work) {
    const struct plan *plan = traffic->plan;
    const struct nearest_nics *nics = &plan->facts[rank].nics;
    for (int i = 0; i < nics->count; i++)
        nic_named(traffic, nics->names[i])->due += 1.0 / nics->count / plan->nodes.largest;
    routes_point_to_root(routes, plan, &work);
    for (int channel = 0; channel < work.channels; channel++)
        for (int direction = 0; direction < work_directions(&work); direction++) {
            struct cursor at = cursor_start(&work, routes_of_work(routes, plan, &work, channel),
                                            channel, direction);
            for (; !cursor_done(&at); cursor_advance(&at)) add_step(traffic, rank, &at);
        }
}

/* `routes` are those of the first host's ranks, one rank after another. */
static const char *check_work(const struct plan *plan, const struct route *routes,
                              const struct work *work) {
    struct traffic traffic = {.plan = plan};
    for (int i = 0; i < plan->nodes.largest; i++)
        add_rank(&traffic, plan->nodes.members[i], routes + (size_t)i * routes_count(plan), *work);
    if (traffic.crosses_rails) return "a collective crosses between rails";
    for (const struct nic_load *nic = traffic.nics; nic->name; nic++)
        if (work->total_bytes >= LEAST_SPREAD_BYTES &&
            nic->bytes > MOST_LOAD * nic->due * traffic.bytes)
            return "a NIC carries more than its share";
    return NULL;
}

const char *broken_network_rule(const struct plan *plan, const struct settings *settings) {
    static const uint64_t sizes[] = {8,       3000,     64 * KIB, 512 * KIB, 1500 * KIB,
                                     5 << 20, 16 << 20, 40 << 20, 300 << 20};
    if (plan->nodes.count == 1 || !plan->rdma_gigabytes_s) return "";
    struct choices choices;
    choices_make(&choices, plan, settings);
    struct route *routes = calloc((size_t)plan->nodes.largest * routes_count(plan), sizeof *routes);
    for (int i = 0; i < plan->nodes.largest; i++)
        routes_find(routes + (size_t)i * routes_count(plan), plan, plan->nodes.members[i]);
    const char *rule = NULL;
    for (size_t i = 0; !rule && i < COLLECTIVE_KINDS * sizeof sizes / sizeof *sizes; i++) {
        struct work work = {.kind = i % COLLECTIVE_KINDS,
                            .total_bytes = sizes[i / COLLECTIVE_KINDS]};
        if (kind_has_chunks(work.kind))
            work.total_bytes += plan->nranks - work.total_bytes % plan->nranks;
        /* The first host is then one that sends. */
        if (work.kind == KIND_REDUCE) work.root = plan->nodes.members[plan->nranks - 1];
        choices_partition(&choices, &work);
        rule = check_work(plan, routes, &work);
    }
    free(routes);
    return rule ? rule : "";
}
