/* Each rail of each host sends one empty packet to the next host along the same rail, and one
 * across to the next rail. If all arrive, a chain of them joins any two NICs. */
#include "transport/net/verbs/rails.h"

#include "base/log.h"
#include "base/system.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum way { ALONG, ACROSS };

/* A rail of a host has both ends of a probe for each way. */
enum { ENDS = 4, POLL_US = 50, CONNECT_PAUSE_US = 20 * 1000 };

/* What a rank tells the others first. The endpoints of the rails that it serves follow. */
struct offer {
    uint32_t rails; /* on which it has a port */
    uint32_t knows_apart;
    struct verbs_endpoint ends[][ENDS]; /* with a queue pair of zero where there is none */
};

struct outcome {
    uint32_t passed[2], lost[2]; /* by way, a bit for each rail */
    char cause[192];             /* of a loss along a rail */
};

struct end {
    int rail, peer_rail, peer_rank;
    enum way way;
    bool sending;
    const struct verbs_port *port;
    const struct verbs_endpoint *peer; /* NULL unless it is still in the trial */
    struct ibv_cq *completions;
    struct verbs_pair pair;
    bool is_connected;
};

struct trial {
    struct verbs_rails *rails;
    const struct network_owner *owner;
    struct server {
        int rank, place; /* the second among the rails that this rank serves */
    } * servers;         /* by host and rail */
    size_t offer_bytes;
    char *offers;
    struct outcome *outcomes;
    bool is_known_apart;
    int end_count;
    struct end ends[VERBS_MAX_RAILS * ENDS];
};

/* Only a timeout shows it, which later communicators are spared. */
static atomic_bool process_knows_apart;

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

/* By choice a rank that is planned to use the rail, as it is sure to have a port there. */
static int find_server(const struct trial *trial, int host, int rail) {
    const struct plan *plan = trial->owner->plan;
    const int *ranks = plan->members + plan->host_start[host];
    for (int i = 0; i < plan_host_size(plan, host); i++) {
        const struct nearest_nics *nics = &plan->facts[ranks[i]].nics;
        for (int nic = 0; nic < nics->count; nic++)
            if (strcmp(nics->names[nic], trial->rails->names[rail]) == 0) return ranks[i];
    }
    return ranks[rail % plan_host_size(plan, host)];
}

static struct server *server_at(const struct trial *trial, int host, int rail) {
    return &trial->servers[host * trial->rails->count + rail];
}

static struct offer *offer_of(const struct trial *trial, int rank) {
    return (struct offer *)(trial->offers + rank * trial->offer_bytes);
}

static comm_result_t deal_rails(struct trial *trial) {
    const struct plan *plan = trial->owner->plan;
    int most = 0;
    COMM_TRY(SYSTEM_ALLOCATE(trial->servers, (size_t)plan->host_count * trial->rails->count));
    for (int host = 0; host < plan->host_count; host++)
        for (int rail = 0; rail < trial->rails->count; rail++) {
            struct server *server = server_at(trial, host, rail);
            server->rank = find_server(trial, host, rail);
            for (int before = 0; before < rail; before++)
                server->place += server_at(trial, host, before)->rank == server->rank;
            most = MAX(most, server->place + 1);
        }
    trial->offer_bytes = sizeof(struct offer) + most * sizeof(struct verbs_endpoint[ENDS]);
    COMM_TRY(SYSTEM_ALLOCATE(trial->offers, plan->nranks * trial->offer_bytes));
    return SYSTEM_ALLOCATE(trial->outcomes, plan->nranks);
}

/* ---- Probes ---- */

static comm_result_t create_end(struct end *end) {
    COMM_TRY(verbs_create_completions(&end->completions, end->port, 2));
    COMM_TRY(verbs_pair_create(&end->pair, end->port, end->completions, 1, 1));
    struct ibv_recv_wr request = {0}, *refused;
    return ibv_post_recv(end->pair.queues, &request, &refused) ? COMM_ERROR_SYSTEM : COMM_SUCCESS;
}

/* An end that cannot be made says nothing of the fabric, and is left out. */
static void create_ends(struct trial *trial, const struct verbs_choice *choice) {
    int rank = trial->owner->rank, host = trial->owner->plan->host_of[rank];
    struct offer *offer = offer_of(trial, rank);
    offer->knows_apart = process_knows_apart;
    for (int rail = 0; rail < trial->rails->count; rail++) {
        const struct verbs_candidate *found = verbs_choice_find(choice, trial->rails->names[rail]);
        if (!found || found->state != VERBS_USABLE) continue;
        offer->rails |= 1U << rail;
        const struct server *server = server_at(trial, host, rail);
        for (int i = 0; server->rank == rank && i < (trial->rails->count > 1 ? ENDS : 2); i++) {
            struct end *end = &trial->ends[trial->end_count++];
            *end = (struct end){.rail = rail, .way = i / 2, .sending = i % 2, .port = &found->port};
            if (create_end(end) == COMM_SUCCESS)
                offer->ends[server->place][i] = end->pair.endpoint;
            else
                end->port = NULL;
        }
    }
}

static void find_peer(const struct trial *trial, struct end *end) {
    const struct plan *plan = trial->owner->plan;
    int step = end->sending ? 1 : -1, count = trial->rails->count;
    int host = (plan->host_of[trial->owner->rank] + plan->host_count + step) % plan->host_count;
    end->peer_rail = (end->rail + count + (end->way == ACROSS ? step : 0)) % count;
    const struct server *server = server_at(trial, host, end->peer_rail);
    const struct verbs_endpoint *peer =
        &offer_of(trial, server->rank)->ends[server->place][2 * end->way + !end->sending];
    end->peer_rank = server->rank;
    if (end->port && peer->queue_pair && !(end->way == ACROSS && trial->is_known_apart))
        end->peer = peer;
}

/* Takes an end out of the trial. The pending message is the cause of a loss. */
static void settle(const struct trial *trial, struct end *end, bool passed) {
    struct outcome *outcome = &trial->outcomes[trial->owner->rank];
    end->peer = NULL;
    if (!end->sending) return;
    (passed ? outcome->passed : outcome->lost)[end->way] |= 1U << end->rail;
    const char *name = trial->rails->names[end->rail];
    if (!passed && end->way == ALONG)
        snprintf(outcome->cause, sizeof outcome->cause,
                 "%.31s does not reach %.31s of rank %d: %.90s", name, name, end->peer_rank,
                 error_message());
}

/* A rail is worth as long a wait as any outage. Between rails, no answer is a usual answer. */
static void connect_ends(struct trial *trial) {
    int64_t began_ms = system_now_ms();
    int64_t patience_ms[] = {MAX(trial->owner->settings->outage_limit_ms, VERBS_SILENCE_MS),
                             VERBS_SILENCE_MS};
    for (bool is_waiting = true; is_waiting;) {
        is_waiting = false;
        for (struct end *end = trial->ends; end < trial->ends + trial->end_count; end++) {
            if (!end->peer || end->is_connected) continue;
            comm_result_t result = verbs_pair_connect(&end->pair, end->port, end->peer);
            end->is_connected = result == COMM_SUCCESS;
            if (result == COMM_IN_PROGRESS && system_now_ms() - began_ms < patience_ms[end->way] &&
                failure_result(trial->owner->failure) == COMM_SUCCESS)
                is_waiting = true;
            else if (!end->is_connected)
                settle(trial, end, false);
        }
        if (is_waiting) system_sleep_us(CONNECT_PAUSE_US);
    }
}

static void await_answer(const struct trial *trial, struct end *end, int64_t sent_ms) {
    struct ibv_wc completion;
    for (bool overdue = false; ibv_poll_cq(end->completions, 1, &completion) != 1;
         system_sleep_us(POLL_US)) {
        completion.status = IBV_WC_RESP_TIMEOUT_ERR;
        if (overdue) break;
        overdue = system_now_ms() - sent_ms > VERBS_SILENCE_MS;
    }
    error_format("%s", verbs.wc_status_str(completion.status));
    settle(trial, end, completion.status == IBV_WC_SUCCESS);
}

/* The acknowledgement shows the way back. */
static void send_probes(struct trial *trial) {
    struct end *last = trial->ends + trial->end_count;
    struct ibv_send_wr request = {.opcode = IBV_WR_SEND_WITH_IMM, .send_flags = IBV_SEND_SIGNALED},
                       *refused;
    for (struct end *end = trial->ends; end < last; end++)
        if (end->peer && (!end->sending || ibv_post_send(end->pair.queues, &request, &refused)))
            end->peer = NULL;
    int64_t sent_ms = system_now_ms();
    for (struct end *end = trial->ends; end < last; end++)
        if (end->peer) await_answer(trial, end, sent_ms);
}

/* ---- The verdict ---- */

static comm_result_t judge(const struct trial *trial, int *objector) {
    int nranks = trial->owner->plan->nranks, rank = trial->owner->rank, loser = NO_RANK;
    struct outcome all = {0};
    for (int other = nranks - 1; other >= 0; other--) {
        const struct outcome *outcome = &trial->outcomes[other];
        for (int way = 0; way < 2; way++) {
            all.passed[way] |= outcome->passed[way];
            all.lost[way] |= outcome->lost[way];
        }
        if (outcome->lost[ALONG]) loser = other;
    }
    if (loser != NO_RANK) error_format("%.191s", trial->outcomes[loser].cause);
    if (loser != NO_RANK && !all.passed[ALONG] && !all.passed[ACROSS]) {
        *objector = loser;
        return COMM_SUCCESS;
    }
    if (loser == rank)
        log_warn(rank, "verbs: %s. Check the fabric, or leave that device out with COMM_IB_HCA.",
                 error_message());
    if (!all.lost[ACROSS] && !trial->is_known_apart) return COMM_SUCCESS;
    if (loser == NO_RANK) process_knows_apart = true;
    if (rank == 0 && trial->rails->count > 1)
        log_info(rank, "verbs: the rails do not reach each other, so each link keeps to one");
    COMM_TRY(SYSTEM_ALLOCATE(trial->rails->usable, nranks));
    for (int other = 0; other < nranks; other++)
        trial->rails->usable[other] =
            offer_of(trial, other)->rails & all.passed[ALONG] & ~all.lost[ALONG];
    return COMM_SUCCESS;
}

static comm_result_t run(struct trial *trial, const struct verbs_choice *choice, int *objector) {
    struct bootstrap *peers = trial->owner->peers;
    COMM_TRY(deal_rails(trial));
    create_ends(trial, choice);
    COMM_TRY(bootstrap_all_gather(peers, trial->offers, trial->offer_bytes));
    for (int rank = 0; rank < trial->owner->plan->nranks; rank++)
        trial->is_known_apart |= offer_of(trial, rank)->knows_apart;
    for (int i = 0; i < trial->end_count; i++) find_peer(trial, &trial->ends[i]);
    connect_ends(trial);
    COMM_TRY(bootstrap_all_gather(peers, NULL, 0));
    send_probes(trial);
    COMM_TRY(bootstrap_all_gather(peers, trial->outcomes, sizeof *trial->outcomes));
    return judge(trial, objector);
}

comm_result_t verbs_rails_probe(struct verbs_rails *rails, const struct verbs_choice *choice,
                                const struct network_owner *owner, int *objector) {
    *objector = NO_RANK;
    if (owner->plan->host_count > 1) list_rails(rails, owner->plan);
    if (rails->count == 0) return COMM_SUCCESS;
    struct trial trial = {.rails = rails, .owner = owner};
    comm_result_t result = run(&trial, choice, objector);
    for (struct end *end = trial.ends; end < trial.ends + trial.end_count; end++) {
        verbs_pair_destroy(&end->pair);
        if (end->completions) verbs.destroy_cq(end->completions);
    }
    free(trial.servers);
    free(trial.offers);
    free(trial.outcomes);
    return result;
}

void verbs_rails_free(struct verbs_rails *rails) {
    free(rails->usable);
    *rails = (struct verbs_rails){0};
}

/* The sender's rail by choice, so that the NICs of a host share what it sends as planned. */
const char *verbs_rails_choose(const struct verbs_rails *rails, const struct network_owner *owner,
                               const struct network_link *link) {
    const char *own = plan_nic(owner->plan, owner->rank, link->channel);
    if (!rails->usable) return own;
    const char *theirs = plan_nic(owner->plan, link->peer, link->channel);
    const char *wishes[] = {link->sending ? own : theirs, link->sending ? theirs : own};
    uint32_t shared = rails->usable[owner->rank] & rails->usable[link->peer];
    for (int i = 0; i < 2; i++) {
        int rail = find_rail(rails, wishes[i]);
        if (rail >= 0 && shared >> rail & 1) return wishes[i];
    }
    return shared ? rails->names[__builtin_ctz(shared)] : own;
}
