#include "control/consensus/membership.h"
#include "base/system.h"
#include "control/consensus/paxos.h"
#include "control/consensus/proposal.h"
#include "control/consensus/rpc.h"
#include "control/rendezvous/server.h"

struct membership {
    struct consensus consensus;
    struct rpc rpc;
    struct mesh *mesh;
};

comm_result_t membership_create(struct membership **created, struct context *context,
                                struct address_book *book, struct mesh *mesh,
                                struct losses *losses) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    struct membership *membership = *created;
    membership->consensus =
        (struct consensus){context, book, losses, context->rank, .nranks = context->nranks};
    membership->rpc.consensus = &membership->consensus;
    membership->mesh = mesh;
    return COMM_SUCCESS;
}

void membership_free(struct membership *membership) {
    if (!membership) return;
    rpc_free(&membership->rpc);
    for (struct paxos_series *series; (series = membership->consensus.all_series); free(series)) {
        membership->consensus.all_series = series->next;
        free(series->decided);
        free(series->given_up);
    }
    free(membership);
}

/* ---- On the control thread ---- */

void membership_accept(struct membership *membership, int socket, const struct greeting *greeting) {
    rpc_accept(&membership->rpc, socket, greeting);
}

void membership_step(struct membership *membership, int64_t now_ms) {
    rpc_step(&membership->rpc, now_ms);
}

void membership_watch(const struct membership *membership, struct poller *poller) {
    rpc_watch(&membership->rpc, poller);
}

struct membership_status membership_status(const struct membership *membership) {
    const struct paxos *paxos = membership->consensus.paxos;
    int64_t changed_ms = membership->consensus.changed_ms;
    if (!paxos) return (struct membership_status){.changed_ms = changed_ms};
    return (struct membership_status){changed_ms, paxos->voted_ms, paxos->awaited_rank,
                                      paxos->change->grow_id};
}

void membership_note_left_out(struct membership *membership) {
    membership->consensus.is_left_out = true;
}

/* ---- In the calling thread ---- */

static comm_result_t find_series(struct consensus *consensus,
                                 const struct membership_change *change,
                                 struct paxos_series **found) {
    struct auth_key secret = consensus->context->secret;
    uint64_t name = change->finds_lost ? 0
                    : change->grow_id  ? auth_hash(secret, change->grow_id, sizeof *change->grow_id)
                                       : auth_hash(secret, change->stays, consensus->nranks);
    for (*found = consensus->all_series; *found; *found = (*found)->next)
        if ((*found)->name == name) return COMM_SUCCESS;
    struct proposal *decided = calloc(1, proposal_bytes(consensus)),
                    *given_up = calloc(1, proposal_bytes(consensus));
    if (!decided || !given_up || SYSTEM_ALLOCATE(*found, 1) != COMM_SUCCESS) {
        free(decided);
        free(given_up);
        return error_set(COMM_ERROR_SYSTEM, "out of memory for a shrink");
    }
    **found = (struct paxos_series){consensus->all_series, name, .decided = decided,
                                    .given_up = given_up};
    consensus->all_series = *found;
    return COMM_SUCCESS;
}

static void free_paxos(struct paxos *paxos) {
    free(paxos->voters);
    free(paxos->proposal);
    free(paxos);
}

static comm_result_t begin(struct consensus *consensus, struct membership_change *change) {
    if (consensus->paxos) return error_set(COMM_ERROR_USAGE, "another shrink is under way");
    struct paxos_series *series;
    COMM_TRY(find_series(consensus, change, &series));
    if (series->given_up->scope == ENDS_SERIES)
        return error_set(
            COMM_ERROR_USAGE,
            "this shrink cannot be tried again, since other ranks may have gone on: %s",
            series->given_up->text);
    struct paxos *paxos;
    COMM_TRY(SYSTEM_ALLOCATE(paxos, 1));
    *paxos = (struct paxos){change, series, .proposal = calloc(1, proposal_bytes(consensus))};
    if (!paxos->proposal || SYSTEM_ALLOCATE(paxos->voters, consensus->nranks) != COMM_SUCCESS) {
        free_paxos(paxos);
        return error_set(COMM_ERROR_SYSTEM, "out of memory for a shrink");
    }
    consensus->paxos = paxos;
    consensus->had_other_list = false;
    paxos_begin_instance(consensus, change->stays);
    context_wake(consensus->context);
    return COMM_SUCCESS;
}

/* Without this message, a rank that was only stopped would wake up, find all others gone, and go on
 * alone. If `stays` is NULL, every rank is told. */
static void tell_those_left_out(struct membership *membership, const uint8_t *stays) {
    for (struct peer_connection *link = mesh_connections(membership->mesh); link; link = link->next)
        if (!stays || !stays[link->peer])
            connection_send(&link->connection, MESSAGE_LEFT_OUT, NULL);
    context_wake(membership->consensus.context);
}

void membership_leave_out_all(struct membership *membership) {
    pthread_mutex_lock(&membership->consensus.context->lock);
    tell_those_left_out(membership, NULL);
    pthread_mutex_unlock(&membership->consensus.context->lock);
}

static comm_result_t finish(struct membership *membership) {
    struct consensus *consensus = &membership->consensus;
    struct paxos *paxos = consensus->paxos;
    const struct proposal *decided = paxos->proposal;
    comm_result_t result =
        decided->result ? error_set(decided->result, "%s", decided->text) : COMM_SUCCESS;
    if (result == COMM_SUCCESS) consensus->changed_ms = system_now_ms();
    if (decided->result == COMM_SUCCESS && context_has_failed(consensus->context))
        tell_those_left_out(membership, decided->stays);
    if (decided->result == COMM_SUCCESS && paxos->change->finds_lost)
        losses_note_agreement(consensus->losses, decided->stays);
    rendezvous_server_abandon(&paxos->own_id, NULL); /* Another leader's id may have been chosen. */
    free_paxos(paxos);
    consensus->paxos = NULL;
    return result;
}

comm_result_t membership_agree(struct membership *membership, struct membership_change *change) {
    struct consensus *consensus = &membership->consensus;
    struct context *context = consensus->context;
    pthread_mutex_lock(&context->lock);
    comm_result_t result = begin(consensus, change);
    while (result == COMM_SUCCESS && consensus->paxos->stage == STAGE_CHOOSING)
        pthread_cond_wait(&context->changed, &context->lock);
    if (result == COMM_SUCCESS && consensus->paxos->stage == STAGE_OVER)
        result = finish(membership);
    pthread_mutex_unlock(&context->lock);
    return result;
}

/* These three results come from other ranks, or are spread to them, and name their own cause. */
static void note_failed_init(struct consensus *consensus) {
    comm_result_t result = failure_check(consensus->paxos->change->init_failure);
    if (result != COMM_ERROR_REMOTE && result != COMM_ERROR_TIMEOUT && result != COMM_ERROR_USAGE) {
        if (result == COMM_ERROR_ABORTED)
            error_format("rank %d aborted the %s", consensus->rank, call_name(consensus));
        else
            error_format("rank %d failed: %s", consensus->rank, error_message());
        proposal_explain(consensus);
    }
    paxos_note_cause(consensus, error_message());
}

comm_result_t membership_confirm(struct membership *membership, bool has_joined) {
    struct context *context = membership->consensus.context;
    pthread_mutex_lock(&context->lock);
    struct paxos *paxos = membership->consensus.paxos;
    paxos->voted_ms = system_now_ms();
    if (!has_joined) note_failed_init(&membership->consensus);
    context_wake(context);
    while (paxos->stage != STAGE_OVER) pthread_cond_wait(&context->changed, &context->lock);
    comm_result_t result = finish(membership);
    pthread_mutex_unlock(&context->lock);
    return result;
}
