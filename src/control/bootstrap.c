#include "base/system.h"
#include "control/control.h"
#include "control/rendezvous/server.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* How long a rank that has failed waits for its last words to get out. Others outlast an outage. */
enum { LEAVE_FAILED_MS = 200 };

comm_result_t bootstrap_open_id(comm_unique_id_t *id, const struct settings *settings) {
    struct unique_id unique_id = {0};
    COMM_TRY(rendezvous_server_open_session(&unique_id, settings));
    unique_id_encode(&unique_id, id);
    return COMM_SUCCESS;
}

comm_result_t bootstrap_create_id(comm_unique_id_t *id, const struct settings *settings) {
    if (!settings->id[0]) return bootstrap_open_id(id, settings);
    struct unique_id unique_id = {0};
    unique_id_from_settings(&unique_id, settings);
    unique_id.stamp = id_stamp_create();
    unique_id_encode(&unique_id, id);
    return COMM_SUCCESS;
}

void bootstrap_abandon_id(const comm_unique_id_t *id) { bootstrap_cancel_id(id, NULL); }

void bootstrap_cancel_id(const comm_unique_id_t *id, const char *reason) {
    struct unique_id unique_id;
    if (unique_id_decode(&unique_id, id)) rendezvous_server_abandon(&unique_id, reason);
}

uint64_t bootstrap_host_token(const struct settings *settings) {
    struct auth_key machine = {{endpoint_machine()}};
    return auth_hash(machine, settings->host_id, strlen(settings->host_id));
}

static comm_result_t read_unique_id(struct unique_id *unique_id, const comm_unique_id_t *id,
                                    const struct settings *settings) {
    if (!unique_id_decode(unique_id, id))
        return error_set(COMM_ERROR_ARGUMENT, "the unique id is not valid: pass all 128 bytes that "
                                              "comm_get_unique_id gave, unchanged, to every rank");
    /* An id holds only the start of a long host name. */
    struct unique_id own;
    unique_id_from_settings(&own, settings);
    if (unique_id->host[0] && strncmp(own.host, unique_id->host, strlen(unique_id->host)) == 0)
        memcpy(unique_id->host, own.host, sizeof own.host);
    return COMM_SUCCESS;
}

static comm_result_t prepare(struct bootstrap *peers, const struct unique_id *unique_id) {
    const struct settings *settings = peers->owner.settings;
    while (1 << peers->levels < peers->nranks) peers->levels++;
    COMM_TRY(SYSTEM_ALLOCATE(peers->endpoints, peers->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(peers->sightings, peers->nranks));
    COMM_TRY(SYSTEM_ALLOCATE(peers->approaches, peers->nranks));
    COMM_TRY(control_create_ties(peers));
    struct endpoint *endpoint = &peers->endpoints[peers->rank];
    COMM_TRY(interfaces_list(&peers->interfaces, settings->socket_ifname));
    COMM_TRY(endpoint_create(endpoint, &peers->interfaces));
    struct listener_options options = {.secret = peers->secret,
                                       .port_range = settings->port_range,
                                       .reserved_port = unique_id->endpoint.port,
                                       .also_local = true,
                                       .only_listed = *settings->socket_ifname,
                                       .admit = control_admit,
                                       .context = peers};
    COMM_TRY(listener_open(&peers->listener, endpoint, &options));
    /* A spare descriptor is asked for now and given back, so that a rank that has run out can
     * still dial the rendezvous to say so. */
    int spare = socket_open(AF_UNIX);
    if (spare >= 0) {
        socket_close(&spare);
        return COMM_SUCCESS;
    }
    error_format_errno("cannot open the control plane's descriptors");
    listener_close(peers->listener);
    peers->listener = NULL;
    return COMM_ERROR_SYSTEM;
}

/* Keeps the first failure, with the pending message, for the other ranks. */
static void note_failure(struct join_request *join, comm_result_t result) {
    if (result == COMM_SUCCESS || join->result != COMM_SUCCESS) return;
    join->result = result;
    snprintf(join->text, sizeof join->text, "%s", error_message());
}

static comm_result_t meet(struct bootstrap *peers, struct unique_id *unique_id,
                          struct join_request *join) {
    if (join->result == COMM_SUCCESS && !control_has_failed(peers))
        note_failure(join, prepare(peers, unique_id));
    if (peers->listener) join->endpoint = peers->endpoints[peers->rank];
    struct endpoint neighbours[RANK_BITS];
    COMM_TRY(rendezvous_client_join(peers, unique_id, join, neighbours));
    COMM_TRY((comm_result_t)join->result);
    COMM_TRY(control_start(peers, neighbours));
    COMM_TRY(bootstrap_all_gather(peers, peers->endpoints, sizeof *peers->endpoints));
    pthread_mutex_lock(&peers->lock);
    peers->knows_endpoints = true;
    pthread_mutex_unlock(&peers->lock);
    return COMM_SUCCESS;
}

static comm_result_t join_by_id(struct bootstrap *peers, const comm_unique_id_t *id,
                                struct join_request *join) {
    struct unique_id unique_id;
    COMM_TRY(read_unique_id(&unique_id, id, peers->owner.settings));
    peers->secret = unique_id.key;
    if (!unique_id_has_secret(&unique_id)) batch_job_name(join->batch_job);
    comm_result_t result = meet(peers, &unique_id, join);
    if (peers->is_host || !unique_id.host[0]) rendezvous_server_release(&unique_id);
    return result;
}

void bootstrap_say_goodbye(struct bootstrap *peers, int64_t end_ms) {
    pthread_mutex_lock(&peers->lock);
    peers->leave_by_ms = MIN(end_ms, NEVER - 1);
    control_wake(peers);
    while (!peers->has_ended) pthread_cond_wait(&peers->changed, &peers->lock);
    pthread_mutex_unlock(&peers->lock);
}

static void leave(struct bootstrap *peers) {
    if (loop_has(&peers->member)) {
        int64_t limit_ms = control_has_failed(peers) ? LEAVE_FAILED_MS : control_patience_ms(peers);
        bootstrap_say_goodbye(peers, deadline_after(system_now_ms(), limit_ms));
        loop_leave(&peers->member);
    }
    if (peers->has_desk) desk_release();
    root_cause_thread_free(peers->stall.search);
    ledger_free(peers);
    listener_close(peers->listener);
    control_free_ties(peers);
    handover_free(peers);
    offers_free(peers);
    errands_free(peers);
    assembly_free(peers);
    poller_free(&peers->member.poller);
    pthread_cond_destroy(&peers->changed);
    pthread_mutex_destroy(&peers->lock);
    free(peers->endpoints);
    free(peers->sightings);
    free(peers->approaches);
    free(peers);
}

comm_result_t bootstrap_join(struct bootstrap **joined, const comm_unique_id_t *id, int rank,
                             int nranks, comm_result_t local_result,
                             const struct bootstrap_owner *owner) {
    struct join_request join = {WIRE_VERSION, rank, nranks, .process = system_process_token(),
                                .patience_ms = owner->settings->init_timeout_ms};
    note_failure(&join, local_result);
    struct bootstrap *peers;
    *joined = NULL;
    COMM_TRY(SYSTEM_ALLOCATE(peers, 1));
    *peers = (struct bootstrap){.owner = *owner,
                                .rank = rank,
                                .nranks = nranks,
                                .process = join.process,
                                .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER,
                                .leave_by_ms = NEVER,
                                .watchdog.earliest_leaver = NO_RANK};
    comm_result_t result = join_by_id(peers, id, &join);
    if (join.result != COMM_SUCCESS) result = error_set(join.result, "%s", join.text);
    if (result == COMM_SUCCESS) {
        *joined = peers;
        return result;
    }
    failure_raise(owner->failure, result);
    leave(peers);
    return failure_check(owner->failure);
}

void bootstrap_leave(struct bootstrap *peers) {
    /* A forked child has neither the thread nor the sockets, and must not speak for the rank. */
    if (peers && peers->process == system_process_token()) leave(peers);
}
