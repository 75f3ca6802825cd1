/* The caller's side of a council: it opens one, and blocks for each of its two turns. */
#include "base/system.h"
#include "control/consensus/paxos.h"
#include <string.h>

static comm_result_t find_series(struct bootstrap *peers, const struct assembly *assembly,
                                 struct paxos_series **found) {
    uint64_t name = assembly->finds_lost ? 0
                    : assembly->needs_health
                        ? 1
                        : auth_hash(peers->secret, assembly->stays, peers->nranks);
    for (*found = peers->all_series; *found; *found = (*found)->next)
        if ((*found)->name == name) return COMM_SUCCESS;
    struct proposal *decided = calloc(1, proposal_bytes(peers));
    if (!decided || SYSTEM_ALLOCATE(*found, 1) != COMM_SUCCESS) {
        free(decided);
        return error_set(COMM_ERROR_SYSTEM, "out of memory for a shrink");
    }
    **found = (struct paxos_series){peers->all_series, name, .decided = decided};
    peers->all_series = *found;
    return COMM_SUCCESS;
}

static comm_result_t result_of(const struct proposal *proposal) {
    return proposal->result ? error_set(proposal->result, "%s", proposal->text) : COMM_SUCCESS;
}

static void free_paxos(struct paxos *paxos) {
    free(paxos->voters);
    free(paxos->proposal);
    free(paxos);
}

static comm_result_t open_paxos(struct bootstrap *peers, struct assembly *assembly) {
    if (peers->paxos) return error_set(COMM_ERROR_USAGE, "another shrink is under way");
    struct paxos_series *series;
    COMM_TRY(find_series(peers, assembly, &series));
    if (series->has_given_up)
        return error_set(COMM_ERROR_USAGE, "this shrink has been given up before: %s",
                         series->decided->text);
    struct paxos *paxos;
    COMM_TRY(SYSTEM_ALLOCATE(paxos, 1));
    *paxos = (struct paxos){assembly, series, .proposal = calloc(1, proposal_bytes(peers))};
    if (!paxos->proposal || SYSTEM_ALLOCATE(paxos->voters, peers->nranks) != COMM_SUCCESS) {
        free_paxos(paxos);
        return error_set(COMM_ERROR_SYSTEM, "out of memory for a shrink");
    }
    peers->paxos = paxos;
    peers->had_other_list = false;
    paxos_begin_instance(peers, assembly->stays);
    control_wake(peers);
    return COMM_SUCCESS;
}

/* One that is only stopped would else wake up to find all others gone, and go on alone. With NULL,
 * nobody stays. */
static void tell_those_left_out(struct bootstrap *peers, const uint8_t *stays) {
    for (struct tie *tie = peers->ties; tie; tie = tie->next)
        if (!stays || !stays[tie->peer]) connection_send(&tie->connection, MESSAGE_LEFT_OUT, NULL);
    control_wake(peers);
}

void bootstrap_leave_out(struct bootstrap *peers) {
    pthread_mutex_lock(&peers->lock);
    tell_those_left_out(peers, NULL);
    pthread_mutex_unlock(&peers->lock);
}

static comm_result_t close_paxos(struct bootstrap *peers) {
    struct paxos *paxos = peers->paxos;
    const struct proposal *decided = paxos->series->decided;
    if (decided->result == COMM_SUCCESS && control_has_failed(peers))
        tell_those_left_out(peers, decided->stays);
    if (decided->result == COMM_SUCCESS && paxos->assembly->finds_lost) {
        peers->has_agreed = true;
        for (int rank = 0; rank < peers->nranks; rank++)
            peers->sightings[rank].is_agreed_lost = !decided->stays[rank];
    }
    bootstrap_abandon_id(&paxos->own_id); /* another leader's may have been chosen */
    free_paxos(paxos);
    peers->paxos = NULL;
    return result_of(decided);
}

comm_result_t bootstrap_assemble(struct bootstrap *peers, struct assembly *assembly) {
    pthread_mutex_lock(&peers->lock);
    comm_result_t result = open_paxos(peers, assembly);
    while (result == COMM_SUCCESS && peers->paxos->stage == STAGE_CHOOSING)
        pthread_cond_wait(&peers->changed, &peers->lock);
    if (result == COMM_SUCCESS && peers->paxos->stage == STAGE_OVER) result = close_paxos(peers);
    pthread_mutex_unlock(&peers->lock);
    return result;
}

comm_result_t bootstrap_confirm(struct bootstrap *peers, bool has_joined) {
    pthread_mutex_lock(&peers->lock);
    struct paxos *paxos = peers->paxos;
    paxos->voted_ms = system_now_ms();
    if (!has_joined && paxos->failed_rank == NO_RANK) paxos->failed_rank = peers->rank;
    control_wake(peers);
    while (paxos->stage != STAGE_OVER) pthread_cond_wait(&peers->changed, &peers->lock);
    comm_result_t result = close_paxos(peers);
    pthread_mutex_unlock(&peers->lock);
    return result;
}

void assembly_free(struct bootstrap *peers) {
    for (struct paxos_series *series; (series = peers->all_series); free(series)) {
        peers->all_series = series->next;
        free(series->decided);
    }
}
