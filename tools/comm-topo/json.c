/* The report for programs. What is unknown or does not apply is null. */
#include "../json_writer.h"
#include "base/types.h"
#include "report.h"
#include <stdio.h>

static void put_ranks(const int *ranks, int count) {
    json_begin(NULL, '[');
    for (int i = 0; i < count; i++) json_number_if(ranks[i] >= 0, NULL, ranks[i]);
    json_end(']');
}

static void put_place(struct place place, float pcie_gigabytes_s) {
    json_number_if(place.socket >= 0, "socket", place.socket);
    json_number_if(place.numa_node >= 0, "numa_node", place.numa_node);
    json_number_if(pcie_gigabytes_s > 0, "pcie_gigabytes_s", pcie_gigabytes_s);
}

static void put_gpu(const struct gpu_details *gpu, const struct rank_facts *facts) {
    json_begin(NULL, '{');
    json_text("bus_id", facts->bus_id);
    json_text("name", gpu->name);
    json_text("uuid", gpu->uuid);
    json_text("compute_capability", gpu->capability);
    json_number_if(gpu->multiprocessors > 0, "multiprocessors", gpu->multiprocessors);
    put_place(facts->place, gpu->pcie_gigabytes_s);
    json_number("nvswitch_gigabytes_s", facts->nvlinks.switch_gigabytes_s);
    bool has_path = facts->nics.count && facts->nics.path != PATH_UNKNOWN;
    json_text("nic_path", has_path ? explain_path(facts->nics.path) : NULL);
    json_begin("nics", '[');
    for (int i = 0; i < facts->nics.count; i++) json_text(NULL, facts->nics.names[i]);
    json_end(']');
    json_end('}');
}

static void put_pair(const struct plan *plan, int a, int b) {
    json_begin(NULL, '{');
    json_number("a", a);
    json_number("b", b);
    json_text("path", explain_path(plan_path(plan, a, b)));
    json_number("nvlink_gigabytes_s", plan_nvlink_gigabytes_s(plan, a, b));
    json_text("transport", explain_transport(plan, a, b));
    json_text("reason", explain_transport_reason(plan, a, b));
    json_end('}');
}

static void put_machine(const struct overview *overview) {
    json_text("nvlink_source", overview_nvlink_source(overview));
    json_text("peer_access", overview->from_cuda ? "reported" : "assumed");
    json_begin("gpus", '[');
    for (int i = 0; i < overview->gpu_count; i++) put_gpu(&overview->gpus[i], &overview->facts[i]);
    json_end(']');
    json_begin("pairs", '[');
    for (int a = 0; a < overview->gpu_count; a++)
        for (int b = a + 1; b < overview->gpu_count; b++) put_pair(overview->plan, a, b);
    json_end(']');
    json_begin("nics", '[');
    for (int i = 0; i < overview->machine->nic_count; i++) {
        const struct machine_nic *nic = &overview->machine->nics[i];
        json_begin(NULL, '{');
        json_text("name", nic->name);
        put_place(nic->place, nic->function->link_gigabytes_s);
        json_text("link_layer", nic->is_infiniband ? "InfiniBand" : "Ethernet");
        json_number_if(nic->gigabytes_s > 0, "gigabytes_s", nic->gigabytes_s);
        json_text("unused_because", nic->obstacle);
        json_end('}');
    }
    json_end(']');
}

static void put_predictions(const struct overview *overview, enum kind kind) {
    json_begin(kind_name(kind), '[');
    for (int size = 0; size < OVERVIEW_SIZES; size++) {
        struct prediction row = overview_predict(overview, kind, size);
        json_begin(NULL, '{');
        json_number("bytes", row.bytes);
        json_text("algorithm", row.algorithm);
        json_text("protocol", row.protocol);
        json_number("time_us", row.time_us);
        json_text("reason", row.reason);
        json_number("channels", row.channels);
        json_number("rounds", row.rounds);
        json_number("piece_bytes", row.piece_bytes);
        json_begin("stages", '[');
        for (const struct overview_stage *stage = row.stages; stage < row.stages + row.stage_count;
             stage++) {
            json_begin(NULL, '{');
            json_text("collective", stage->does);
            json_text("group", stage->group);
            json_text("pattern", stage->pattern);
            json_end('}');
        }
        json_end(']');
        json_end('}');
    }
    json_end(']');
}

void report_json(const struct overview *overview) {
    const struct plan *plan = overview->plan;
    json_begin(NULL, '{');
    json_text("source", overview->source);
    json_number("hosts", plan->hosts.count);
    json_number("ranks", plan->nranks);
    put_machine(overview);
    json_begin("domains", '[');
    for (int i = 0; i < plan->domains.count; i++)
        put_ranks(grouping_ranks(&plan->domains, i), grouping_size(&plan->domains, i));
    json_end(']');
    json_begin("rings", '[');
    for (int i = 0; i < plan->ring_count; i++) put_ranks(plan_ring(plan, i), plan->nranks);
    json_end(']');
    json_text("ring_reason", plan->ring_reason);
    json_begin("tree_parents", '[');
    for (int tree = 0; tree < 2; tree++) put_ranks(plan->parents[tree], plan->nranks);
    json_end(']');
    json_text("tree_reason", plan->tree_reason);
    json_begin("hosts_by_rail", '[');
    for (int host = 0; host < plan->nodes.count && plan->rail_count; host++)
        put_ranks(plan->rails + (size_t)host * plan->rail_count, plan->rail_count);
    json_end(']');
    json_number("link_gigabytes_s", plan->link_gigabytes_s);
    json_number("blocks", plan->blocks);
    json_text("block_reason", plan->size_reason);
    json_number("channels", plan->channels);
    json_number("slot_bytes", plan->local.slot_bytes);
    json_begin("predictions", '{');
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++) put_predictions(overview, kind);
    json_end('}');
    json_end('}');
    putchar('\n');
}
