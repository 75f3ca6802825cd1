#include "engine/moe/layout.h"
#include "base/system.h"
#include "base/types.h"
#include "topology/plan_paths.h"
#include <string.h>
#include <sys/param.h>

enum { MAX_ALIGNMENT = 1024, MAX_HIDDEN = 1 << 18, MAX_EXPERTS = 1 << 20, ARRAY_ALIGNMENT = 256 };

/* ---- The config ---- */

static comm_result_t check_range(const char *name, int value, int least, int most) {
    if (value >= least && value <= most) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "the config's %s, %d, is not between %d and %d", name,
                     value, least, most);
}

static comm_result_t check_config(const comm_moe_config_t *config) {
    COMM_TRY(check_range("experts", config->experts, 1, MAX_EXPERTS));
    COMM_TRY(check_range("top_k", config->top_k, 1, MOE_MAX_TOP_K));
    COMM_TRY(check_range("hidden", config->hidden, 1, MAX_HIDDEN));
    COMM_TRY(check_range("max_tokens", config->max_tokens, 1, INT32_MAX));
    COMM_TRY(check_range("layout", (int)config->layout, COMM_MOE_BY_RANK, COMM_MOE_BY_EXPERT));
    COMM_TRY(check_range("alignment", config->alignment, 0, MAX_ALIGNMENT));
    COMM_TRY(check_range("max_rows", config->max_rows, 0, INT32_MAX));
    COMM_TRY(check_range("max_blocks", config->max_blocks, 0, INT32_MAX));
    if (config->type != COMM_BFLOAT16 && config->type != COMM_FLOAT16 &&
        config->type != COMM_FLOAT32)
        return error_set(COMM_ERROR_ARGUMENT,
                         "the config's type is %s, but must be bfloat16, float16 or float32",
                         type_name(config->type));
    if (config->hidden * type_bytes(config->type) % 16)
        return error_set(COMM_ERROR_ARGUMENT, "a row of %d %s is no multiple of 16 bytes",
                         config->hidden, type_name(config->type));
    if (config->layout == COMM_MOE_BY_RANK && (config->alignment > 1 || config->max_rows))
        return error_set(COMM_ERROR_ARGUMENT, "alignment and max_rows need COMM_MOE_BY_EXPERT");
    return COMM_SUCCESS;
}

static comm_result_t take_config(struct moe_layout *layout, const comm_moe_config_t *config,
                                 int nranks) {
    COMM_TRY(check_config(config));
    *layout = (struct moe_layout){.experts = config->experts,
                                  .local_experts = howmany(config->experts, nranks),
                                  .top_k = config->top_k,
                                  .hidden = config->hidden,
                                  .max_tokens = config->max_tokens,
                                  .type = config->type,
                                  .alignment = MAX(config->alignment, 1),
                                  .by_expert = config->layout == COMM_MOE_BY_EXPERT,
                                  .max_blocks = config->max_blocks,
                                  .row_bytes = config->hidden * type_bytes(config->type)};
    layout->expert_reciprocal = howmany(1ULL << MOE_RECIPROCAL_BITS, layout->local_experts);
    uint64_t tokens = (uint64_t)nranks * config->max_tokens, alignment = layout->alignment;
    uint64_t most_rows = roundup(
        tokens * config->top_k + (uint64_t)layout->local_experts * (alignment - 1), alignment);
    if (most_rows > INT32_MAX)
        return error_set(COMM_ERROR_ARGUMENT,
                         "%d ranks with %d tokens and a top_k of %d have over 2^31 rows", nranks,
                         config->max_tokens, config->top_k);
    layout->max_rows = !layout->by_expert ? tokens
                       : config->max_rows ? (uint64_t)config->max_rows
                                          : most_rows;
    return COMM_SUCCESS;
}

/* ---- Domains and links ---- */

struct domain {
    const int *ranks;
    int size;
};

struct domains {
    const struct plan *plan;
    struct domain *all;
    struct moe_peer *peers; /* by rank */
    int count;
};

static bool maps_all(const struct plan *plan, struct domain domain) {
    enum transport mapping = plan->on_gpu ? TRANSPORT_P2P : TRANSPORT_SHM;
    for (int i = 0; i < domain.size; i++)
        for (int j = 0; j < domain.size; j++)
            if (i != j && plan_transport(plan, domain.ranks[i], domain.ranks[j]) != mapping)
                return false;
    return true;
}

static void add_domain(struct domains *domains, struct domain domain) {
    for (int i = 0; i < domain.size; i++)
        domains->peers[domain.ranks[i]] =
            (struct moe_peer){domains->count, domains->plan->domains.index[domain.ranks[i]]};
    domains->all[domains->count++] = domain;
}

static comm_result_t find_domains(struct domains *domains) {
    const struct plan *plan = domains->plan;
    COMM_TRY(SYSTEM_ALLOCATE(domains->all, plan->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(domains->peers, plan->nranks));
    for (int index = 0; index < plan->domains.count; index++) {
        struct domain whole = {grouping_ranks(&plan->domains, index),
                               grouping_size(&plan->domains, index)};
        bool is_whole = maps_all(plan, whole);
        if (is_whole) add_domain(domains, whole);
        for (int i = 0; !is_whole && i < whole.size; i++)
            add_domain(domains, (struct domain){whole.ranks + i, 1});
    }
    return COMM_SUCCESS;
}

/* It is the rank on the source's rail, or else the one at its place. Where a domain has several
 * nodes, the rails would leave the NICs of all but one idle. */
static int forwarder_of(const struct domains *domains, int source, int index) {
    const struct plan *plan = domains->plan;
    struct domain domain = domains->all[index];
    if (domains->peers[source].domain == index) return source;
    bool has_rails = plan->rail_count && plan->nodes.count == plan->domains.count;
    int rail = has_rails ? plan->rail_of[source] : PLAN_NO_RAIL;
    for (int i = 0; rail != PLAN_NO_RAIL && i < domain.size; i++)
        if (plan->rail_of[domain.ranks[i]] == rail) return domain.ranks[i];
    return domain.ranks[plan->domains.index[source] % domain.size];
}

static bool is_source(const struct domains *domains, int source, int forwarder) {
    return source != forwarder &&
           forwarder_of(domains, source, domains->peers[forwarder].domain) == forwarder;
}

/* Counts the forwarder's sources below the rank `end`. */
static int count_sources(const struct domains *domains, int forwarder, int end) {
    int count = 0;
    for (int source = 0; source < end; source++) count += is_source(domains, source, forwarder);
    return count;
}

static void fill_tables(const struct moe_layout *layout, const struct domains *domains, int rank,
                        char *start) {
    int nranks = domains->plan->nranks;
    memcpy(start + layout->window.peers, domains->peers, nranks * sizeof *domains->peers);
    int32_t *member = (int32_t *)(start + layout->window.members);
    for (int peer = 0; peer < nranks; peer++)
        if (domains->peers[peer].domain == layout->own_domain) *member++ = peer;
    struct moe_link *link = (struct moe_link *)(start + layout->window.links);
    for (int index = 0; index < domains->count; index++) {
        int forwarder = forwarder_of(domains, rank, index);
        *link++ = (struct moe_link){forwarder,
                                    domains->count + count_sources(domains, forwarder, rank), 0};
    }
    for (int source = 0; source < nranks; source++)
        if (is_source(domains, source, rank))
            *link++ = (struct moe_link){source, layout->own_domain, 0};
}

/* ---- Memory ---- */

static uint64_t take(uint64_t *end, uint64_t bytes) {
    uint64_t start = *end;
    *end += roundup(bytes, ARRAY_ALIGNMENT);
    return start;
}

static void lay_out_window(struct moe_layout *layout, uint64_t nranks) {
    uint64_t end = ARRAY_ALIGNMENT, rows = nranks * layout->max_tokens;
    layout->header_bytes = roundup(
        sizeof(struct moe_header) + layout->largest_domain * sizeof(int32_t), COMM_MESSAGE_BYTES);
    layout->box_bytes = layout->header_bytes +
                        roundup((uint64_t)layout->max_tokens *
                                    (layout->row_bytes + layout->top_k * sizeof(struct moe_route)),
                                ARRAY_ALIGNMENT);
    layout->window.flags =
        take(&end, 2 * sizeof(uint64_t) * layout->largest_domain * layout->flag_words);
    layout->window.counts = take(&end, nranks * sizeof(int32_t));
    layout->window.peers = take(&end, nranks * sizeof(struct moe_peer));
    layout->window.members = take(&end, layout->largest_domain * sizeof(int32_t));
    layout->window.links = take(&end, 2 * nranks * sizeof(struct moe_link));
    layout->window.experts = take(&end, rows * layout->top_k * sizeof(int32_t));
    layout->window.weights = take(&end, rows * layout->top_k * sizeof(float));
    layout->window.origins = take(&end, layout->may_pull ? rows * sizeof(int32_t) : 0);
    if (layout->may_pull) rows += layout->max_tokens;
    layout->window.scales = take(&end, rows * (layout->hidden / MOE_SCALE_GROUP) * sizeof(float));
    layout->window.rows = take(&end, rows * layout->row_bytes);
    layout->window.parts =
        layout->by_expert ? layout->window.rows : take(&end, rows * layout->row_bytes);
    layout->window.boxes = take(&end, layout->domains > 1 ? layout->links * layout->box_bytes : 0);
    layout->window.end = end;
}

static void lay_out_handle(struct moe_layout *layout, uint64_t nranks) {
    uint64_t end = ARRAY_ALIGNMENT, tokens = layout->max_tokens, choices = tokens * layout->top_k;
    layout->handle.link_counts = take(&end, layout->links * sizeof(int32_t));
    layout->handle.sent_counts = take(&end, nranks * sizeof(int32_t));
    layout->handle.received_counts = take(&end, nranks * sizeof(int32_t));
    layout->handle.expert_counts = take(&end, layout->local_experts * sizeof(int32_t));
    layout->handle.expert_starts = take(&end, (layout->local_experts + 1) * sizeof(int32_t));
    layout->handle.routes = take(&end, choices * sizeof(struct moe_route));
    layout->handle.link_tokens = take(&end, layout->domains * tokens * sizeof(int32_t));
    layout->handle.targets = take(&end, layout->by_expert ? nranks * choices * sizeof(int32_t) : 0);
    layout->handle.forwarded =
        take(&end, (layout->links - layout->domains) * choices * sizeof(struct moe_route));
    layout->handle.end = end;
}

static comm_result_t lay_out(struct moe_layout *layout, char **start, struct domains *domains,
                             int rank) {
    const struct plan *plan = domains->plan;
    COMM_TRY(find_domains(domains));
    layout->domains = domains->count;
    layout->own_domain = domains->peers[rank].domain;
    layout->members = domains->all[layout->own_domain].size;
    layout->links = domains->count + count_sources(domains, rank, plan->nranks);
    layout->own_place = plan->domains.index[rank];
    layout->largest_domain = plan->domains.largest;
    layout->flag_words =
        plan->on_gpu && domains->count == 1 && plan->nranks <= MOE_LANES ? MOE_FLAG_WORDS : 1;
    layout->has_permute_kernels = plan->on_gpu && layout->by_expert &&
                                  MAX(plan->nranks, layout->local_experts) <= MOE_PERMUTED_KEYS;
    layout->may_pull = layout->has_permute_kernels && layout->flag_words == MOE_FLAG_WORDS;
    lay_out_window(layout, plan->nranks);
    lay_out_handle(layout, plan->nranks);
    if (!start) return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(*start, layout->window.experts));
    fill_tables(layout, domains, rank, *start);
    return COMM_SUCCESS;
}

comm_result_t moe_layout_plan(struct moe_layout *layout, char **start,
                              const comm_moe_config_t *config, const struct plan *plan, int rank) {
    COMM_TRY(take_config(layout, config, plan->nranks));
    struct domains domains = {.plan = plan};
    comm_result_t result = lay_out(layout, start, &domains, rank);
    free(domains.all);
    free(domains.peers);
    return result;
}
