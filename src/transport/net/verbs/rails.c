/* Each rail of each host sends one empty packet to the next host along the same rail, and one
 * across to the next rail. If all arrive, a chain of them joins any two NICs. */
#include "transport/net/verbs/rails.h"

#include "base/log.h"
#include "base/system.h"
#include "transport/net/verbs/queue_pair.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum direction { ALONG, ACROSS };

/* A rail of a host has a sending and a receiving end for each direction. */
enum { ENDS = 4, POLL_US = 50, CONNECT_PAUSE_US = 20 * 1000 };

/* What a rank tells the others first. The endpoints of the rails that it serves follow. */
struct offer {
    uint32_t rails;          /* A bit is set for each rail on which the rank has a port. */
    uint32_t knows_isolated; /* Its process has already found that the rails are isolated. */
    struct verbs_endpoint ends[][ENDS]; /* A missing end has a queue pair of zero. */
};

struct outcome {
    uint32_t passed[2], lost[2]; /* Each direction has a bit for each rail. */
    char cause[192];             /* This says why a packet along a rail was lost. */
};

struct end {
    int rail, peer_rail, peer_rank;
    enum direction direction;
    bool sending;
    const struct verbs_port *port;
    const struct verbs_endpoint *peer; /* It is NULL once this end has nothing left to do. */
    struct ibv_cq *completions;
    struct verbs_pair pair;
    bool is_connected;
};

/* The rank that probes one rail of a host. */
struct server {
    int rank;
    int index; /* This is the rail's index among those that the rank serves. */
};

struct probe {
    struct verbs_rails *rails;
    const struct network_owner *owner;
    struct server *servers; /* They are indexed by host, and then by rail. */
    size_t offer_bytes;
    char *offers;
    struct outcome *outcomes;
    bool is_known_isolated;
    int end_count;
    struct end ends[VERBS_MAX_RAILS * ENDS];
};

/* Only a timeout shows that rails are isolated, so later communicators reuse the answer. */
static atomic_bool process_knows_isolated;

/* ---- Who tries what ---- */

static int find_rail(const struct verbs_rails *rails, const char *name) {
    for (int rail = 0; name && rail < rails->count; rail++)
        if (strcmp(rails->names[rail], name) == 0) return rail;
    return -1;
}

static void list_rails(struct verbs_rails *rails, const struct plan *plan) {
    for (int rank = 0; rank < plan->nranks; rank++) {
        const struct nearest_nics *nics = &plan->facts[rank].nics;
        for (int i = 0; i < nics->count && rails->count < VERBS_MAX_RAILS; i++)
            if (find_rail(rails, nics->names[i]) < 0) rails->names[rails->count++] = nics->names[i];
    }
}

/* Prefers a rank that is planned to use the rail, as it is sure to have a port there. */
static int find_server(const struct probe *probe, int host, int rail) {
    const struct plan *plan = probe->owner->plan;
    const int *ranks = plan->members + plan->host_start[host];
    for (int i = 0; i < plan_host_size(plan, host); i++) {
        const struct nearest_nics *nics = &plan->facts[ranks[i]].nics;
        for (int nic = 0; nic < nics->count; nic++)
            if (strcmp(nics->names[nic], probe->rails->names[rail]) == 0) return ranks[i];
    }
    return ranks[rail % plan_host_size(plan, host)];
}

static struct server *server_at(const struct probe *probe, int host, int rail) {
    return &probe->servers[host * probe->rails->count + rail];
}

static struct offer *offer_of(const struct probe *probe, int rank) {
    return (struct offer *)(probe->offers + rank * probe->offer_bytes);
}

static comm_result_t assign_rails(struct probe *probe) {
    const struct plan *plan = probe->owner->plan;
    int most = 0;
    COMM_TRY(SYSTEM_ALLOCATE(probe->servers, (size_t)plan->host_count * probe->rails->count));
    for (int host = 0; host < plan->host_count; host++)
        for (int rail = 0; rail < probe->rails->count; rail++) {
            struct server *server = server_at(probe, host, rail);
            server->rank = find_server(probe, host, rail);
            for (int before = 0; before < rail; before++)
                server->index += server_at(probe, host, before)->rank == server->rank;
            most = MAX(most, server->index + 1);
        }
    probe->offer_bytes = sizeof(struct offer) + most * sizeof(struct verbs_endpoint[ENDS]);
    COMM_TRY(SYSTEM_ALLOCATE(probe->offers, plan->nranks * probe->offer_bytes));
    return SYSTEM_ALLOCATE(probe->outcomes, plan->nranks);
}

/* ---- Probes ---- */

static comm_result_t create_end(struct end *end) {
    COMM_TRY(verbs_pair_create_completions(&end->completions, end->port, 2));
    COMM_TRY(verbs_pair_create(&end->pair, end->port, end->completions, 1, 1));
    struct ibv_recv_wr request = {0}, *refused;
    return ibv_post_recv(end->pair.queues, &request, &refused) ? COMM_ERROR_SYSTEM : COMM_SUCCESS;
}

/* An end that cannot be made says nothing of the fabric, and is left out. */
static void create_ends(struct probe *probe, const struct verbs_port_list *port_list) {
    int rank = probe->owner->rank, host = probe->owner->plan->host_of[rank];
    struct offer *offer = offer_of(probe, rank);
    offer->knows_isolated = process_knows_isolated;
    for (int rail = 0; rail < probe->rails->count; rail++) {
        const struct verbs_candidate *found =
            verbs_port_list_find(port_list, probe->rails->names[rail]);
        if (!found || found->state != VERBS_USABLE) continue;
        offer->rails |= 1U << rail;
        const struct server *server = server_at(probe, host, rail);
        for (int i = 0; server->rank == rank && i < (probe->rails->count > 1 ? ENDS : 2); i++) {
            struct end *end = &probe->ends[probe->end_count++];
            *end = (struct end){
                .rail = rail, .direction = i / 2, .sending = i % 2, .port = &found->port};
            if (create_end(end) == COMM_SUCCESS)
                offer->ends[server->index][i] = end->pair.endpoint;
            else
                end->port = NULL;
        }
    }
}

static void find_peer(const struct probe *probe, struct end *end) {
    const struct plan *plan = probe->owner->plan;
    int step = end->sending ? 1 : -1, count = probe->rails->count;
    int host = (plan->host_of[probe->owner->rank] + plan->host_count + step) % plan->host_count;
    end->peer_rail = (end->rail + count + (end->direction == ACROSS ? step : 0)) % count;
    const struct server *server = server_at(probe, host, end->peer_rail);
    const struct verbs_endpoint *peer =
        &offer_of(probe, server->rank)->ends[server->index][2 * end->direction + !end->sending];
    end->peer_rank = server->rank;
    if (end->port && peer->queue_pair && !(end->direction == ACROSS && probe->is_known_isolated))
        end->peer = peer;
}

/* Records an end's outcome. The pending message is the cause of a loss. */
static void finish_end(const struct probe *probe, struct end *end, bool passed) {
    struct outcome *outcome = &probe->outcomes[probe->owner->rank];
    end->peer = NULL;
    if (!end->sending) return;
    (passed ? outcome->passed : outcome->lost)[end->direction] |= 1U << end->rail;
    const char *name = probe->rails->names[end->rail];
    if (!passed && end->direction == ALONG)
        snprintf(outcome->cause, sizeof outcome->cause,
                 "%.31s does not reach %.31s of rank %d: %.90s", name, name, end->peer_rank,
                 error_message());
}

/* Along a rail it waits as long as for any outage. Between rails silence is common, so it waits
 * less. */
static void connect_ends(struct probe *probe) {
    int64_t began_ms = system_now_ms();
    int64_t limit_ms[] = {MAX(probe->owner->settings->outage_limit_ms, VERBS_SILENCE_MS),
                          VERBS_SILENCE_MS};
    for (bool is_waiting = true; is_waiting;) {
        is_waiting = false;
        for (struct end *end = probe->ends; end < probe->ends + probe->end_count; end++) {
            if (!end->peer || end->is_connected) continue;
            comm_result_t result = verbs_pair_connect(&end->pair, end->port, end->peer);
            end->is_connected = result == COMM_SUCCESS;
            if (result == COMM_IN_PROGRESS &&
                system_now_ms() - began_ms < limit_ms[end->direction] &&
                failure_result(probe->owner->failure) == COMM_SUCCESS)
                is_waiting = true;
            else if (!end->is_connected)
                finish_end(probe, end, false);
        }
        if (is_waiting) system_sleep_us(CONNECT_PAUSE_US);
    }
}

static void await_answer(const struct probe *probe, struct end *end, int64_t sent_ms) {
    struct ibv_wc completion;
    for (bool overdue = false; ibv_poll_cq(end->completions, 1, &completion) != 1;
         system_sleep_us(POLL_US)) {
        completion.status = IBV_WC_RESP_TIMEOUT_ERR;
        if (overdue) break;
        overdue = system_now_ms() - sent_ms > VERBS_SILENCE_MS;
    }
    error_format("%s", verbs.wc_status_str(completion.status));
    finish_end(probe, end, completion.status == IBV_WC_SUCCESS);
}

/* A packet's acknowledgement proves the opposite direction. */
static void send_probes(struct probe *probe) {
    struct end *last = probe->ends + probe->end_count;
    struct ibv_send_wr request = {.opcode = IBV_WR_SEND_WITH_IMM, .send_flags = IBV_SEND_SIGNALED},
                       *refused;
    for (struct end *end = probe->ends; end < last; end++)
        if (end->peer && (!end->sending || ibv_post_send(end->pair.queues, &request, &refused)))
            end->peer = NULL;
    int64_t sent_ms = system_now_ms();
    for (struct end *end = probe->ends; end < last; end++)
        if (end->peer) await_answer(probe, end, sent_ms);
}

/* ---- The verdict ---- */

static comm_result_t decide(const struct probe *probe, int *objector) {
    int nranks = probe->owner->plan->nranks, rank = probe->owner->rank, loser = NO_RANK;
    struct outcome all = {0};
    for (int other = nranks - 1; other >= 0; other--) {
        const struct outcome *outcome = &probe->outcomes[other];
        for (int direction = 0; direction < 2; direction++) {
            all.passed[direction] |= outcome->passed[direction];
            all.lost[direction] |= outcome->lost[direction];
        }
        if (outcome->lost[ALONG]) loser = other;
    }
    if (loser != NO_RANK) error_format("%.191s", probe->outcomes[loser].cause);
    if (loser != NO_RANK && !all.passed[ALONG] && !all.passed[ACROSS]) {
        *objector = loser;
        return COMM_SUCCESS;
    }
    if (loser == rank)
        log_warn(rank, "verbs: %s. Check the fabric, or leave that device out with COMM_IB_HCA.",
                 error_message());
    if (!all.lost[ACROSS] && !probe->is_known_isolated) return COMM_SUCCESS;
    if (loser == NO_RANK) process_knows_isolated = true;
    if (rank == 0 && probe->rails->count > 1)
        log_info(rank, "verbs: the rails do not reach each other, so each link keeps to one");
    COMM_TRY(SYSTEM_ALLOCATE(probe->rails->usable, nranks));
    for (int other = 0; other < nranks; other++)
        probe->rails->usable[other] =
            offer_of(probe, other)->rails & all.passed[ALONG] & ~all.lost[ALONG];
    return COMM_SUCCESS;
}

static comm_result_t run(struct probe *probe, const struct verbs_port_list *port_list,
                         int *objector) {
    struct bootstrap *peers = probe->owner->peers;
    COMM_TRY(assign_rails(probe));
    create_ends(probe, port_list);
    COMM_TRY(bootstrap_all_gather(peers, probe->offers, probe->offer_bytes));
    for (int rank = 0; rank < probe->owner->plan->nranks; rank++)
        probe->is_known_isolated |= offer_of(probe, rank)->knows_isolated;
    for (int i = 0; i < probe->end_count; i++) find_peer(probe, &probe->ends[i]);
    connect_ends(probe);
    COMM_TRY(bootstrap_all_gather(peers, NULL, 0));
    send_probes(probe);
    COMM_TRY(bootstrap_all_gather(peers, probe->outcomes, sizeof *probe->outcomes));
    return decide(probe, objector);
}

comm_result_t verbs_rails_probe(struct verbs_rails *rails, const struct verbs_port_list *port_list,
                                const struct network_owner *owner, int *objector) {
    *objector = NO_RANK;
    if (owner->plan->host_count > 1) list_rails(rails, owner->plan);
    if (rails->count == 0) return COMM_SUCCESS;
    struct probe probe = {.rails = rails, .owner = owner};
    comm_result_t result = run(&probe, port_list, objector);
    for (struct end *end = probe.ends; end < probe.ends + probe.end_count; end++) {
        verbs_pair_destroy(&end->pair);
        if (end->completions) verbs.destroy_cq(end->completions);
    }
    free(probe.servers);
    free(probe.offers);
    free(probe.outcomes);
    return result;
}

void verbs_rails_free(struct verbs_rails *rails) {
    free(rails->usable);
    *rails = (struct verbs_rails){0};
}

/* The sender's rail is preferred, so that the NICs of a host share what it sends as planned. */
const char *verbs_rails_choose(const struct verbs_rails *rails, const struct network_owner *owner,
                               const struct network_link *link) {
    const char *own = plan_nic(owner->plan, owner->rank, link->channel);
    if (!rails->usable) return own;
    const char *theirs = plan_nic(owner->plan, link->peer, link->channel);
    const char *preferred[] = {link->sending ? own : theirs, link->sending ? theirs : own};
    uint32_t shared = rails->usable[owner->rank] & rails->usable[link->peer];
    for (int i = 0; i < 2; i++) {
        int rail = find_rail(rails, preferred[i]);
        if (rail >= 0 && shared >> rail & 1) return preferred[i];
    }
    return shared ? rails->names[__builtin_ctz(shared)] : own;
}
