/* The first round of probes expects the usual cabling. Each planned port sends one packet along its
 * rail, to the port of the same name on the next host, and one across to the next rail. If all
 * arrive, a chain of them joins any two ports.
 *
 * A port whose rail is broken is a suspect. The second round tries each suspect against those of
 * the hosts nearby, which finds crossed cables, other numberings, and hosts without a switch. */
#include "transport/net/verbs/rails.h"

#include "base/log.h"
#include "base/system.h"
#include "transport/net/verbs/probe.h"

/* Up to FEW_HOSTS may be cabled to each other, so any two are nearby. More have switches, and the
 * second round needs only to get past a host whose port is dead. */
enum { FEW_HOSTS = 9, NEARBY_HOSTS = 2 };

struct probe_list {
    int count, room;
    struct verbs_probe *at;
    bool is_short_of_memory;
};

struct survey {
    struct verbs_port_table *table;
    int host_count;
    struct probe_list first, second;
    int along_count;    /* The first round begins with those that go along a rail. */
    uint32_t *suspects; /* Each host has a bit for each port. */
    char (*causes)[VERBS_PROBE_CAUSE_BYTES]; /* by rank */
};

#define FOR_EACH_PORT(port, survey, host)                                                          \
    for (struct verbs_table_port * (port) = (survey)->table->hosts[host].ports;                    \
         (port) < (survey)->table->hosts[host].ports + (survey)->table->hosts[host].count;         \
         (port)++)

/* Only a timeout shows that the fabric has several planes, so later communicators reuse the answer.
 */
static atomic_bool process_knows_divided;

static void add_probe(struct probe_list *list, struct verbs_table_port *from,
                      struct verbs_table_port *to, bool is_expected) {
    if (list->count == list->room) {
        struct verbs_probe *grown = reallocarray(list->at, 2 * list->room + 16, sizeof *grown);
        list->is_short_of_memory |= !grown;
        if (!grown) return;
        list->at = grown;
        list->room = 2 * list->room + 16;
    }
    list->at[list->count++] = (struct verbs_probe){from, to, .is_expected = is_expected};
}

static comm_result_t run_round(const struct survey *survey, const struct probe_list *list) {
    if (list->is_short_of_memory) return system_out_of_memory(list->room, 2 * sizeof *list->at);
    return verbs_probes_run(list->at, list->count, survey->table,
                            survey->causes[survey->table->owner->rank]);
}

static uint32_t bit_of(const struct survey *survey, const struct verbs_table_port *port) {
    return 1U << (port - survey->table->hosts[port->host].ports);
}

static void suspect(const struct survey *survey, const struct verbs_table_port *port) {
    survey->suspects[port->host] |= bit_of(survey, port);
}

/* ---- The first round ---- */

/* Gives the port at the other end of what seems to be a cable: a subnet with only these two. */
static struct verbs_table_port *find_cable(const struct survey *survey,
                                           const struct verbs_table_port *port) {
    struct verbs_table_port *found = NULL;
    for (int host = 0; port->subnet && survey->host_count <= FEW_HOSTS && host < survey->host_count;
         host++)
        FOR_EACH_PORT (other, survey, host) {
            if (other == port || other->subnet != port->subnet) continue;
            if (found || host == port->host || !other->planned_name) return NULL;
            found = other;
        }
    return found;
}

static bool lacks_namesake(const struct survey *survey, const struct verbs_table_port *port,
                           int host) {
    return port->planned_name &&
           !verbs_port_table_find(&survey->table->hosts[host], port->name_hash);
}

/* Gives the port of `host` that should be on the same rail: the one of the same name. Ports whose
 * names the other host lacks are paired in their order. */
static struct verbs_table_port *find_on_rail(const struct survey *survey,
                                             const struct verbs_table_port *port, int host) {
    if (!lacks_namesake(survey, port, host)) {
        struct verbs_table_port *namesake =
            verbs_port_table_find(&survey->table->hosts[host], port->name_hash);
        return port->planned_name && namesake->planned_name ? namesake : NULL;
    }
    int earlier = 0;
    FOR_EACH_PORT (other, survey, port->host)
        earlier += other < port && lacks_namesake(survey, other, host);
    FOR_EACH_PORT (other, survey, host)
        if (lacks_namesake(survey, other, port->host) && earlier-- == 0) return other;
    return NULL;
}

static void plan_along(struct survey *survey, struct verbs_table_port *port) {
    int hosts = survey->host_count;
    struct verbs_table_port *next = find_on_rail(survey, port, (port->host + 1) % hosts);
    if (!next || !find_on_rail(survey, port, (port->host + hosts - 1) % hosts))
        suspect(survey, port);
    if (!next) return;
    const struct verbs_table_port *cable = find_cable(survey, port);
    bool is_expected = !cable || cable == next;
    if (is_expected || !survey->table->is_known_divided) {
        add_probe(&survey->first, port, next, is_expected);
    } else {
        suspect(survey, port);
        suspect(survey, next);
    }
}

static void plan_cable(struct survey *survey, struct verbs_table_port *port) {
    struct verbs_table_port *cable = find_cable(survey, port);
    if (cable && port < cable) add_probe(&survey->first, port, cable, true);
}

static void plan_across(struct survey *survey, struct verbs_table_port *port) {
    struct verbs_table_host *host = &survey->table->hosts[port->host];
    for (int step = 1; step < host->count; step++) {
        struct verbs_table_port *next =
            find_on_rail(survey, &host->ports[(port - host->ports + step) % host->count],
                         (port->host + 1) % survey->host_count);
        if (!next) continue;
        add_probe(&survey->first, port, next, false);
        return;
    }
}

static void plan_for_each_port(struct survey *survey,
                               void (*plan)(struct survey *, struct verbs_table_port *)) {
    for (int host = 0; host < survey->host_count; host++)
        FOR_EACH_PORT (port, survey, host)
            if (port->planned_name) plan(survey, port);
}

static comm_result_t run_first_round(struct survey *survey) {
    plan_for_each_port(survey, plan_along);
    survey->along_count = survey->first.count;
    plan_for_each_port(survey, plan_cable);
    if (!survey->table->is_known_divided) plan_for_each_port(survey, plan_across);
    COMM_TRY(run_round(survey, &survey->first));
    for (int i = 0; i < survey->along_count; i++) {
        if (!survey->first.at[i].is_lost) continue;
        suspect(survey, survey->first.at[i].from);
        suspect(survey, survey->first.at[i].to);
    }
    return COMM_SUCCESS;
}

/* ---- The second round ---- */

static bool reaches_host(const struct survey *survey, const struct verbs_table_port *port,
                         int host) {
    FOR_EACH_PORT (other, survey, host)
        if (verbs_port_table_ports_reach(port, other)) return true;
    return false;
}

/* Finds two hosts that have no plane in common. Nearly always some plane has all hosts. */
static bool find_hosts_apart(const struct survey *survey, int apart[2]) {
    FOR_EACH_PORT (port, survey, 0) {
        int host = 1;
        while (host < survey->host_count && reaches_host(survey, port, host)) host++;
        if (host == survey->host_count) return false;
    }
    for (apart[0] = 0; apart[0] < survey->host_count; apart[0]++)
        for (apart[1] = apart[0] + 1; apart[1] < survey->host_count; apart[1]++)
            if (!verbs_port_table_hosts_reach(survey->table, apart[0], apart[1])) return true;
    return false;
}

/* A port whose cable works needs no search. But while two hosts are apart, any port may help. */
static void revise_suspects(const struct survey *survey) {
    bool has_hosts_apart = find_hosts_apart(survey, (int[2]){0});
    for (int host = 0; host < survey->host_count; host++) {
        if (has_hosts_apart && survey->suspects[host]) survey->suspects[host] = UINT32_MAX;
        FOR_EACH_PORT (port, survey, host) {
            const struct verbs_table_port *cable = find_cable(survey, port);
            if (!has_hosts_apart && cable && verbs_port_table_ports_reach(port, cable))
                survey->suspects[host] &= ~bit_of(survey, port);
        }
    }
}

static void plan_search(struct survey *survey, int a, int b) {
    FOR_EACH_PORT (from, survey, a)
        FOR_EACH_PORT (to, survey, b)
            if (survey->suspects[a] & bit_of(survey, from) &&
                survey->suspects[b] & bit_of(survey, to) && !verbs_port_table_ports_reach(from, to))
                add_probe(&survey->second, from, to, false);
}

static comm_result_t run_second_round(struct survey *survey) {
    int hosts = survey->host_count;
    revise_suspects(survey);
    for (int host = 0; host < hosts; host++) {
        int last = hosts <= FEW_HOSTS ? hosts - 1 : host + NEARBY_HOSTS;
        for (int other = host + 1; survey->suspects[host] && other <= last; other++)
            plan_search(survey, host, other % hosts);
    }
    return run_round(survey, &survey->second);
}

/* ---- The verdict ---- */

static bool is_one_plane(const struct survey *survey) {
    const struct verbs_table_port *first = NULL;
    for (int host = 0; host < survey->host_count; host++)
        FOR_EACH_PORT (port, survey, host) {
            if (!port->planned_name) continue;
            if (!first) first = port;
            if (!verbs_port_table_ports_reach(first, port)) return false;
        }
    return true;
}

/* Gives the first probe of the first round that was lost at a port which reaches nothing, or with
 * `between_hosts_apart`, between two hosts without a plane in common. */
static const struct verbs_probe *find_loss(const struct survey *survey, bool between_hosts_apart) {
    for (int i = 0; i < survey->first.count; i++) {
        const struct verbs_probe *probe = &survey->first.at[i];
        if (between_hosts_apart
                ? !verbs_port_table_hosts_reach(survey->table, probe->from->host, probe->to->host)
                : !probe->from->has_passed || !probe->to->has_passed)
            return probe;
    }
    return NULL;
}

/* Leaves the message pending, and gives the rank that it speaks for. */
static int describe_loss(const struct survey *survey, const struct verbs_probe *probe) {
    const char *cause = survey->causes[probe->from->server];
    error_format("%s does not reach %s of rank %d: %.127s", probe->from->planned_name,
                 probe->to->planned_name, probe->to->server,
                 *cause ? cause : survey->causes[probe->to->server]);
    return probe->from->server;
}

static int describe_hosts_apart(const struct survey *survey, const int apart[2]) {
    const struct plan *plan = survey->table->owner->plan;
    const struct verbs_probe *loss = find_loss(survey, true);
    if (loss) return describe_loss(survey, loss);
    error_format("none of its host's ports reaches the host of rank %d",
                 plan->hosts.members[plan->hosts.start[apart[1]]]);
    return plan->hosts.members[plan->hosts.start[apart[0]]];
}

static comm_result_t judge_planes(const struct survey *survey, int *objector) {
    const struct network_owner *owner = survey->table->owner;
    COMM_TRY(bootstrap_all_gather(owner->peers, survey->causes, sizeof *survey->causes));
    int apart[2];
    if (find_hosts_apart(survey, apart)) {
        *objector = describe_hosts_apart(survey, apart);
        return COMM_SUCCESS;
    }
    const struct verbs_probe *loss = find_loss(survey, false);
    if (!loss) process_knows_divided = true;
    if (loss && describe_loss(survey, loss) == owner->rank)
        log_warn(owner->rank,
                 "verbs: %s. Check the fabric, or leave that device out with COMM_IB_HCA.",
                 error_message());
    if (owner->rank == 0)
        log_info(0, "verbs: not all ports reach each other, so each link takes two that do");
    return COMM_SUCCESS;
}

static comm_result_t run(struct survey *survey, int *objector) {
    COMM_TRY(SYSTEM_ALLOCATE(survey->suspects, survey->host_count));
    COMM_TRY(SYSTEM_ALLOCATE(survey->causes, survey->table->owner->plan->nranks));
    COMM_TRY(run_first_round(survey));
    COMM_TRY(run_second_round(survey));
    if (!is_one_plane(survey)) return judge_planes(survey, objector);
    /* Where there are several planes, a spare port must not be chosen by one end alone. */
    if (!survey->table->is_known_divided) verbs_port_table_free(survey->table);
    return COMM_SUCCESS;
}

static bool has_planned_nics(const struct plan *plan) {
    for (int rank = 0; rank < plan->nranks; rank++)
        if (plan->facts[rank].nics.count) return true;
    return false;
}

comm_result_t verbs_rails_probe(struct verbs_port_table *table,
                                const struct verbs_port_list *port_list,
                                const struct network_owner *owner, int *objector) {
    *objector = NO_RANK;
    if (owner->plan->hosts.count == 1 || !has_planned_nics(owner->plan)) return COMM_SUCCESS;
    COMM_TRY(verbs_port_table_gather(table, port_list, owner, process_knows_divided));
    struct survey survey = {.table = table, .host_count = owner->plan->hosts.count};
    comm_result_t result = run(&survey, objector);
    free(survey.first.at);
    free(survey.second.at);
    free(survey.suspects);
    free(survey.causes);
    return result;
}
