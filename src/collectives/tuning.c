#include "collectives/tuning.h"
#include "base/text.h"
#include <ctype.h>
#include <math.h>
#include <string.h>
#include <sys/param.h>

bool tuning_same_name(const char *left, const char *right) {
    static const char separators[] = " \t-_";
    for (;; left++, right++) {
        left += strspn(left, separators);
        right += strspn(right, separators);
        if (tolower((unsigned char)*left) != tolower((unsigned char)*right)) return false;
        if (!*left) return true;
    }
}

int tuning_find_row(const char *name, enum kind kind) {
    for (int row = 0; row < algorithm_count; row++)
        if (algorithms[row].kinds >> kind & 1 && tuning_same_name(algorithms[row].name, name))
            return row;
    return -1;
}

/* Files hold these words, so they must never change. */
static void describe_links(const struct plan *plan, char *text, size_t bytes) {
    static const char *const paths[] = {[PATH_SAME_GPU] = "same GPU",
                                        [PATH_NVSWITCH] = "NVSwitch",
                                        [PATH_NVLINK] = "NVLink",
                                        [PATH_PCIE_SWITCH] = "PCIe switch",
                                        [PATH_HOST_BRIDGE] = "PCIe host bridge",
                                        [PATH_ACROSS_SOCKETS] = "PCIe across sockets",
                                        [PATH_HOST_MEMORY] = "shared memory",
                                        [PATH_NETWORK] = "network"};
    if (plan->domains.largest > 1)
        text_append(text, bytes, "%s%s", paths[plan->host_path],
                    plan->domains.count > 1 ? ", " : "");
    if (plan->domains.count == 1) return;
    int fastest = 0; /* One degraded NIC does not make it another machine. */
    for (int rank = 0; rank < plan->nranks; rank++)
        fastest = MAX(fastest, plan->facts[rank].nics.gigabytes_s);
    if (plan->rdma_gigabytes_s)
        text_append(text, bytes, "RDMA at %d GB/s", fastest);
    else
        text_append(text, bytes, "TCP");
}

struct tuning_table tuning_describe(const struct plan *plan) {
    struct tuning_table table = {plan->domains.count, plan->domains.largest, plan->blocks, ""};
    describe_links(plan, table.links, sizeof table.links);
    return table;
}

static bool has_same_levels(const struct tuning_table *table, const struct plan *plan) {
    return (table->hosts > 1) == (plan->domains.count > 1) &&
           (table->ranks_per_host > 1) == (plan->domains.largest > 1);
}

static float ratio(int a, int b) { return (float)MAX(a, b) / (float)MIN(a, b); }

const struct tuning_table *tuning_find_table(const struct tuning *tuning, const struct plan *plan) {
    struct tuning_table own = tuning_describe(plan);
    const struct tuning_table *nearest = NULL;
    float least = INFINITY;
    for (int i = 0; i < tuning->table_count; i++) {
        const struct tuning_table *table = &tuning->tables[i];
        float distance =
            ratio(table->hosts, own.hosts) * ratio(table->ranks_per_host, own.ranks_per_host);
        if (distance >= least || !has_same_levels(table, plan) ||
            !tuning_same_name(table->links, own.links))
            continue;
        least = distance;
        nearest = table;
    }
    return nearest;
}

const struct tuning_table *tuning_find_other_links(const struct tuning *tuning,
                                                   const struct plan *plan) {
    for (int i = 0; i < tuning->table_count; i++)
        if (has_same_levels(&tuning->tables[i], plan)) return &tuning->tables[i];
    return NULL;
}

bool tuning_is_exact(const struct tuning_table *table, const struct plan *plan) {
    return table->hosts == plan->domains.count && table->ranks_per_host == plan->domains.largest &&
           table->blocks == plan->blocks;
}

/* Between hosts the rails follow from the ranks of a host, so those stay as they are. */
struct plan tuning_measured_plan(const struct tuning_table *table, const struct plan *plan) {
    struct plan measured = *plan;
    struct grouping *domains = &measured.domains;
    domains->count = table->hosts;
    if (table->hosts == 1) domains->largest = domains->smallest = table->ranks_per_host;
    measured.nranks = domains->count * domains->largest;
    if (plan->nodes.count == plan->domains.count) measured.nodes = *domains;
    measured.nodes.count = howmany(measured.nranks, measured.nodes.largest);
    measured.blocks = table->blocks;
    measured.waiting_blocks = howmany(plan->waiting_blocks * table->blocks, plan->blocks);
    if (plan->rdma_gigabytes_s) measured.network_channels = 2 * table->blocks;
    return measured;
}
