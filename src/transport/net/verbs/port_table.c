#include "transport/net/verbs/port_table.h"

#include "base/system.h"
#include <netinet/in.h>
#include <string.h>

enum { MOST_PLANNED_NAMES = 64, IPV4_NETWORK_END = 15, IPV6_NETWORK_END = 8 };

/* What a rank tells the others. Unused entries are zero. */
struct offer {
    uint32_t name_hashes[VERBS_HOST_PORTS], subnets[VERBS_HOST_PORTS];
    uint32_t knows_divided;
};

/* ---- Gathering ---- */

/* This is FNV-1a, but never zero. */
static uint32_t hash_bytes(const void *bytes, size_t count) {
    uint32_t hash = 2166136261;
    for (size_t i = 0; i < count; i++) hash = (hash ^ ((const uint8_t *)bytes)[i]) * 16777619;
    return hash ? hash : 1;
}

static uint32_t hash_name(const char *name) { return name ? hash_bytes(name, strlen(name)) : 0; }

/* A GID has no prefix length, so this takes the usual ones: 24 bits for IPv4 and 64 for IPv6. */
static uint32_t hash_subnet(const struct verbs_endpoint *endpoint) {
    struct in6_addr address;
    memcpy(&address, endpoint->gid, sizeof address);
    if (!endpoint->is_roce || IN6_IS_ADDR_LINKLOCAL(&address)) return 0;
    return hash_bytes(&address,
                      IN6_IS_ADDR_V4MAPPED(&address) ? IPV4_NETWORK_END : IPV6_NETWORK_END);
}

static bool is_planned_for(const struct plan *plan, int rank, uint32_t name_hash) {
    const struct nearest_nics *nics = &plan->facts[rank].nics;
    for (int i = 0; i < nics->count; i++)
        if (hash_name(nics->names[i]) == name_hash) return true;
    return false;
}

/* The rank's planned ports come first, so that they are sure to fit. */
static void make_offer(struct offer *offer, const struct verbs_port_list *port_list,
                       const struct network_owner *owner) {
    int count = 0;
    for (int takes_planned = 1; takes_planned >= 0; takes_planned--)
        for (int i = 0; i < port_list->count && count < VERBS_HOST_PORTS; i++) {
            const struct verbs_candidate *candidate = &port_list->candidates[i];
            uint32_t name_hash = hash_name(candidate->name);
            if (!verbs_port_list_is_fast_enough(port_list, i) ||
                is_planned_for(owner->plan, owner->rank, name_hash) != takes_planned)
                continue;
            offer->name_hashes[count] = name_hash;
            offer->subnets[count++] = hash_subnet(&candidate->port.endpoint);
        }
}

struct verbs_table_port *verbs_port_table_find(struct verbs_table_host *host, uint32_t name_hash) {
    for (int i = 0; i < host->count; i++)
        if (host->ports[i].name_hash == name_hash) return &host->ports[i];
    return NULL;
}

/* Adds the offered ports that are planned for the rank, or with `takes_all` the others too. */
static void add_ports(struct verbs_port_table *table, int rank, const struct offer *offer,
                      bool takes_all) {
    const struct plan *plan = table->owner->plan;
    struct verbs_table_host *host = &table->hosts[plan->hosts.of[rank]];
    for (int i = 0; i < VERBS_HOST_PORTS && offer->name_hashes[i]; i++) {
        if (!takes_all && !is_planned_for(plan, rank, offer->name_hashes[i])) break;
        struct verbs_table_port *port = verbs_port_table_find(host, offer->name_hashes[i]);
        if (!port && host->count == VERBS_HOST_PORTS) continue;
        if (!port) {
            port = &host->ports[host->count++];
            *port = (struct verbs_table_port){offer->name_hashes[i], offer->subnets[i],
                                              .host = plan->hosts.of[rank], rank, port};
        }
        table->usable[rank] |= 1U << (port - host->ports);
    }
}

/* Ranks on different hosts may be planned for different rails, and a link between them then needs
 * one of the two on both hosts. Where every host has names of its own, the list soon fills. */
static void mark_planned(struct verbs_port_table *table) {
    const struct plan *plan = table->owner->plan;
    uint32_t marked_everywhere[MOST_PLANNED_NAMES];
    int count = 0;
    for (int rank = 0; rank < plan->nranks; rank++)
        for (int nic = 0; nic < plan->facts[rank].nics.count; nic++) {
            const char *name = plan->facts[rank].nics.names[nic];
            uint32_t name_hash = hash_name(name);
            int known = 0;
            while (known < count && marked_everywhere[known] != name_hash) known++;
            if (known < count) continue;
            bool has_room = count < MOST_PLANNED_NAMES;
            if (has_room) marked_everywhere[count++] = name_hash;
            int first = has_room ? 0 : plan->hosts.of[rank];
            for (int host = first; host < (has_room ? plan->hosts.count : first + 1); host++) {
                struct verbs_table_port *port =
                    verbs_port_table_find(&table->hosts[host], name_hash);
                if (port) port->planned_name = name;
            }
        }
}

static void fill(struct verbs_port_table *table, const struct offer *offers,
                 const struct verbs_port_list *port_list) {
    const struct plan *plan = table->owner->plan;
    for (int takes_all = 0; takes_all < 2; takes_all++)
        for (int rank = 0; rank < plan->nranks; rank++) {
            add_ports(table, rank, &offers[rank], takes_all);
            table->is_known_divided |= offers[rank].knows_divided;
        }
    mark_planned(table);
    struct verbs_table_host *host = &table->hosts[plan->hosts.of[table->owner->rank]];
    for (int i = 0; i < port_list->count; i++) {
        const struct verbs_candidate *candidate = &port_list->candidates[i];
        struct verbs_table_port *port = verbs_port_table_find(host, hash_name(candidate->name));
        if (port) table->own[port - host->ports] = candidate;
    }
}

comm_result_t verbs_port_table_gather(struct verbs_port_table *table,
                                      const struct verbs_port_list *port_list,
                                      const struct network_owner *owner, bool knows_divided) {
    struct offer *offers;
    table->owner = owner;
    COMM_TRY(SYSTEM_ALLOCATE(table->hosts, owner->plan->hosts.count));
    COMM_TRY(SYSTEM_ALLOCATE(table->usable, owner->plan->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(offers, owner->plan->nranks));
    make_offer(&offers[owner->rank], port_list, owner);
    offers[owner->rank].knows_divided = knows_divided;
    comm_result_t result = bootstrap_all_gather(owner->peers, offers, sizeof *offers);
    if (result == COMM_SUCCESS) fill(table, offers, port_list);
    free(offers);
    return result;
}

void verbs_port_table_free(struct verbs_port_table *table) {
    free(table->hosts);
    free(table->usable);
    *table = (struct verbs_port_table){0};
}

/* ---- Planes ---- */

static struct verbs_table_port *plane_of(const struct verbs_table_port *port) {
    while (port->plane != port) port = port->plane;
    return port->plane;
}

/* The earlier port stands for both planes, which keeps the chains short as probes go host by host.
 */
void verbs_port_table_join(struct verbs_table_port *a, struct verbs_table_port *b) {
    struct verbs_table_port *first = plane_of(a), *second = plane_of(b);
    a->plane = b->plane = first->plane = second->plane = first < second ? first : second;
    a->has_passed = b->has_passed = true;
}

bool verbs_port_table_ports_reach(const struct verbs_table_port *a,
                                  const struct verbs_table_port *b) {
    return plane_of(a) == plane_of(b);
}

bool verbs_port_table_hosts_reach(const struct verbs_port_table *table, int a, int b) {
    const struct verbs_table_host *first = &table->hosts[a], *second = &table->hosts[b];
    for (int i = 0; i < first->count; i++)
        for (int j = 0; j < second->count; j++)
            if (verbs_port_table_ports_reach(&first->ports[i], &second->ports[j])) return true;
    return false;
}

static const struct verbs_table_port *find_planned(const struct verbs_port_table *table, int rank,
                                                   int channel) {
    const struct plan *plan = table->owner->plan;
    return verbs_port_table_find(&table->hosts[plan->hosts.of[rank]],
                                 hash_name(plan_nic(plan, rank, channel)));
}

bool verbs_port_table_ranks_reach(const struct verbs_port_table *table, int a, int b, int channel) {
    const struct verbs_table_port *first = find_planned(table, a, channel),
                                  *second = find_planned(table, b, channel);
    return first && second && verbs_port_table_ports_reach(first, second);
}

/* ---- The ports of a link ---- */

/* Each array has the sender's entry first. */
struct pair {
    int ports[2];
    bool is_proven;
};

struct pairs {
    int ranks[2];
    const struct verbs_table_host *hosts[2];
    int count;
    struct pair at[VERBS_HOST_PORTS * VERBS_HOST_PORTS];
};

static bool is_unprobed(const struct verbs_table_port *port) {
    return !port->has_passed && !port->has_lost;
}

/* Ports that no plan uses get no probes. Those of one name are taken to be a rail, as a last
 * resort.
 */
static void list_pairs(struct pairs *pairs, const struct verbs_port_table *table) {
    for (uint32_t from = table->usable[pairs->ranks[0]]; from; from &= from - 1)
        for (uint32_t to = table->usable[pairs->ranks[1]]; to; to &= to - 1) {
            struct pair pair = {.ports = {__builtin_ctz(from), __builtin_ctz(to)}};
            const struct verbs_table_port *a = &pairs->hosts[0]->ports[pair.ports[0]],
                                          *b = &pairs->hosts[1]->ports[pair.ports[1]];
            pair.is_proven = verbs_port_table_ports_reach(a, b);
            if (pair.is_proven ||
                (a->name_hash == b->name_hash && is_unprobed(a) && is_unprobed(b)))
                pairs->at[pairs->count++] = pair;
        }
}

/* A pair that is near both GPUs is best. Then the sender's planned port counts most, so that the
 * NICs of a host share what it sends as planned. */
static int merit_of(const struct pairs *pairs, struct pair pair, const struct plan *plan,
                    int channel) {
    uint32_t name_hashes[2];
    bool is_near[2], is_planned[2];
    for (int end = 0; end < 2; end++) {
        name_hashes[end] = pairs->hosts[end]->ports[pair.ports[end]].name_hash;
        is_near[end] = is_planned_for(plan, pairs->ranks[end], name_hashes[end]);
        is_planned[end] = hash_name(plan_nic(plan, pairs->ranks[end], channel)) == name_hashes[end];
    }
    return pair.is_proven << 5 | (is_near[0] + is_near[1]) << 3 | is_planned[0] << 2 |
           is_planned[1] << 1 | (name_hashes[0] == name_hashes[1]);
}

/* The links of a host take equally good pairs in turn. */
static struct pair choose_usual(const struct pairs *pairs, const struct plan *plan, int channel) {
    int best[VERBS_HOST_PORTS * VERBS_HOST_PORTS] = {0}, count = 1;
    int highest = merit_of(pairs, pairs->at[0], plan, channel);
    for (int i = 1; i < pairs->count; i++) {
        int merit = merit_of(pairs, pairs->at[i], plan, channel);
        if (merit > highest) highest = merit, count = 0;
        if (merit == highest) best[count++] = i;
    }
    return pairs->at[best[(channel + plan->hosts.index[pairs->ranks[0]]) % count]];
}

/* Either end may be the one that has failed, so each next pair has as many fresh ports as it can,
 * until all have had a turn. The exclusive or gives each port a first spare of its own. */
static int list_spares(const struct pairs *pairs, struct pair order[2 * VERBS_HOST_PORTS]) {
    uint32_t used[2] = {0};
    for (int count = 1;; count++) {
        int highest = 0;
        for (int end = 0; end < 2; end++) used[end] |= 1U << order[count - 1].ports[end];
        for (const struct pair *pair = pairs->at; pair < pairs->at + pairs->count; pair++) {
            int fresh = 0, distance = 0;
            for (int end = 0; end < 2; end++) {
                fresh += !(used[end] >> pair->ports[end] & 1);
                distance += pair->ports[end] ^ order[0].ports[end];
            }
            int merit = (pair->is_proven << 2 | fresh) * 2 * VERBS_HOST_PORTS - distance;
            if (fresh && merit > highest) highest = merit, order[count] = *pair;
        }
        if (!highest) return count;
    }
}

const char *verbs_port_table_choose(const struct verbs_port_table *table,
                                    const struct network_link *link, unsigned attempt) {
    const struct plan *plan = table->owner->plan;
    int own_end = !link->sending;
    struct pairs pairs = {0};
    pairs.ranks[own_end] = table->owner->rank;
    pairs.ranks[!own_end] = link->peer;
    for (int end = 0; end < 2; end++)
        pairs.hosts[end] = &table->hosts[plan->hosts.of[pairs.ranks[end]]];
    list_pairs(&pairs, table);
    if (link->is_forwarded) pairs.ranks[0] = link->forwarder; /* Its ports count as near. */
    if (pairs.count == 0) return NULL;
    struct pair order[2 * VERBS_HOST_PORTS] = {choose_usual(&pairs, plan, link->channel)};
    int turn = attempt ? (int)(attempt % list_spares(&pairs, order)) : 0;
    return table->own[order[turn].ports[own_end]]->name;
}
