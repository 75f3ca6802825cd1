#include "control/bootstrap.h"
#include "base/system.h"
#include "control/control_plane.h"
#include "control/rendezvous/client.h"
#include "control/rendezvous/server.h"
#include <stdio.h>
#include <string.h>

/* ---- Ids ---- */

comm_result_t bootstrap_open_id(comm_unique_id_t *id, const struct settings *settings) {
    return rendezvous_server_open_session(id, settings);
}

comm_result_t bootstrap_create_id(comm_unique_id_t *id, const struct settings *settings) {
    if (!settings->id[0]) return bootstrap_open_id(id, settings);
    struct unique_id unique_id;
    unique_id_from_settings(&unique_id, settings);
    unique_id.stamp = id_stamp_create();
    unique_id_encode(&unique_id, id);
    return COMM_SUCCESS;
}

void bootstrap_abandon_id(const comm_unique_id_t *id) { rendezvous_server_abandon(id, NULL); }

void bootstrap_cancel_id(const comm_unique_id_t *id, const char *reason) {
    rendezvous_server_abandon(id, reason);
}

static comm_result_t read_id(struct unique_id *unique_id, const comm_unique_id_t *id,
                             const struct settings *settings) {
    if (!unique_id_decode(unique_id, id))
        return error_set(COMM_ERROR_ARGUMENT, "the unique id is not valid: pass all 128 bytes that "
                                              "comm_get_unique_id gave, unchanged, to every rank");
    /* An id holds only the start of a long host name, and COMM_ID may have the rest. */
    struct unique_id own;
    unique_id_from_settings(&own, settings);
    if (unique_id->host[0] && strncmp(own.host, unique_id->host, strlen(unique_id->host)) == 0)
        memcpy(unique_id->host, own.host, sizeof own.host);
    return COMM_SUCCESS;
}

/* ---- Joining and leaving ---- */

/* Puts the first failure, with the pending message, into the request, for the other ranks. */
static void note_failure(struct join_request *join, comm_result_t result) {
    if (result == COMM_SUCCESS || join->result != COMM_SUCCESS) return;
    join->result = result;
    snprintf(join->text, sizeof join->text, "%s", error_message());
}

static comm_result_t prepare(struct bootstrap *peers, struct rendezvous_client *client) {
    COMM_TRY(control_plane_create_parts(peers));
    COMM_TRY(control_plane_listen(peers, &client->unique_id));
    client->listener = peers->listener;
    client->join.endpoint = peers->book.endpoints[peers->context.rank];
    return COMM_SUCCESS;
}

static comm_result_t connect_ranks(struct bootstrap *peers, struct rendezvous_client *client) {
    struct context *context = &peers->context;
    context->secret = client->unique_id.key;
    if (client->join.result == COMM_SUCCESS && !context_has_failed(context))
        note_failure(&client->join, prepare(peers, client));
    COMM_TRY(rendezvous_client_join(client));
    COMM_TRY((comm_result_t)client->join.result);
    COMM_TRY(control_plane_start(peers, client->neighbours));
    COMM_TRY(bootstrap_all_gather(peers, peers->book.endpoints, sizeof *peers->book.endpoints));
    pthread_mutex_lock(&context->lock);
    peers->book.is_complete = true;
    pthread_mutex_unlock(&context->lock);
    return COMM_SUCCESS;
}

comm_result_t bootstrap_join(struct bootstrap **joined, const comm_unique_id_t *id, int rank,
                             int nranks, comm_result_t local_result,
                             const struct bootstrap_owner *owner) {
    struct rendezvous_client client = {.settings = owner->settings,
                                       .failure = owner->failure,
                                       .parent = owner->parent,
                                       .pending_init = owner->pending_init,
                                       .join = {WIRE_VERSION, rank, nranks,
                                                .process = system_process_token(),
                                                .patience_ms = owner->settings->init_timeout_ms}};
    note_failure(&client.join, local_result);
    struct bootstrap *peers;
    *joined = NULL;
    COMM_TRY(control_plane_create(&peers, owner->settings, owner->failure, owner->journal, rank,
                                  nranks));
    client.poller = &peers->context.member.poller;
    client.callback = &peers->callback;
    comm_result_t result = read_id(&client.unique_id, id, owner->settings);
    if (result == COMM_SUCCESS) {
        result = connect_ranks(peers, &client);
        rendezvous_client_finish(&client);
    }
    if (client.join.result != COMM_SUCCESS)
        result = error_set(client.join.result, "%s", client.join.text);
    if (result == COMM_SUCCESS) {
        *joined = peers;
        return result;
    }
    failure_raise(owner->failure, result);
    control_plane_free(peers);
    return failure_check(owner->failure);
}

void bootstrap_leave(struct bootstrap *peers) {
    /* A forked child has neither the thread nor the sockets, and must not speak for the rank. */
    if (peers && peers->process == system_process_token()) control_plane_free(peers);
}

void bootstrap_say_goodbye(struct bootstrap *peers, int64_t end_ms) {
    control_plane_stop(peers, end_ms);
}

/* ---- While the communicator works ---- */

void bootstrap_expect_trailing_data(struct bootstrap *peers) {
    watchdog_expect_trailing_data(peers->watchdog);
}

comm_result_t bootstrap_all_gather(struct bootstrap *peers, void *all, size_t bytes) {
    return gather_run(peers->gather, all, bytes, false);
}

comm_result_t bootstrap_broadcast(struct bootstrap *peers, void *data, size_t bytes) {
    return gather_run(peers->gather, data, bytes, true);
}

uint64_t bootstrap_host_token(const struct settings *settings) {
    struct auth_key machine = {{endpoint_machine()}};
    return auth_hash(machine, settings->host_id, strlen(settings->host_id));
}

void bootstrap_forget_cause(void) { first_cause_forget(); }

struct meter *bootstrap_find_meter(struct bootstrap *peers, int peer, bool is_sending,
                                   const char *transport) {
    return stats_find_meter(peers->stats, peer, is_sending, transport);
}

/* ---- Recovery ---- */

void bootstrap_revoke(struct bootstrap *peers) { failures_revoke(peers->failures); }

void bootstrap_skip_release_delay(struct bootstrap *peers) {
    failures_skip_release_delay(peers->failures);
}

int bootstrap_list_lost(struct bootstrap *peers, int *ranks, int capacity) {
    return losses_list(peers->losses, ranks, capacity);
}

void bootstrap_leave_out(struct bootstrap *peers) { membership_leave_out_all(peers->membership); }

comm_result_t bootstrap_agree_membership(struct bootstrap *peers,
                                         struct membership_change *change) {
    return membership_agree(peers->membership, change);
}

comm_result_t bootstrap_confirm_membership(struct bootstrap *peers, bool has_joined) {
    return membership_confirm(peers->membership, has_joined);
}

/* ---- Sockets for transports ---- */

int bootstrap_count_paths(struct bootstrap *peers, int peer) {
    return data_sockets_count_paths(peers->data_sockets, peer);
}

bool bootstrap_takes_path(struct bootstrap *peers, int peer, int path, int socket) {
    return data_sockets_takes_path(peers->data_sockets, peer, path, socket);
}

void bootstrap_name_socket(const struct bootstrap *peers, int socket,
                           char name[BOOTSTRAP_PATH_NAME_BYTES]) {
    data_sockets_name(peers->data_sockets, socket, name, BOOTSTRAP_PATH_NAME_BYTES);
}

comm_result_t bootstrap_connect(struct bootstrap *peers, int peer, uint32_t tag, int path) {
    return data_sockets_connect(peers->data_sockets, peer, tag, path);
}

comm_result_t bootstrap_try_path(struct bootstrap *peers, int peer, uint32_t tag, int path) {
    return data_sockets_try_path(peers->data_sockets, peer, tag, path, BOOTSTRAP_TRY_MS);
}

comm_result_t bootstrap_take_socket(struct bootstrap *peers, int peer, uint32_t tag,
                                    bool is_outgoing, int *socket) {
    return data_sockets_take(peers->data_sockets, peer, tag, is_outgoing, socket);
}

bool bootstrap_has_socket(struct bootstrap *peers, int peer, uint32_t tag) {
    return data_sockets_has(peers->data_sockets, peer, tag);
}

uint32_t bootstrap_socket_event_count(const struct bootstrap *peers, int peer) {
    return data_sockets_event_count(peers->data_sockets, peer);
}

void bootstrap_set_socket_callback(struct bootstrap *peers,
                                   void (*callback)(void *context, int peer), void *context) {
    data_sockets_set_callback(peers->data_sockets, callback, context);
}

void bootstrap_close_socket(int socket) { socket_close(&socket); }

/* ---- Descriptors between the ranks of one host ---- */

comm_result_t bootstrap_offer_descriptor(struct bootstrap *peers, uint64_t key, int descriptor) {
    return fd_passing_offer(peers->fd_passing, key, descriptor, NULL);
}

comm_result_t bootstrap_offer_bytes(struct bootstrap *peers, uint64_t key, const void *bytes) {
    _Static_assert((int)BOOTSTRAP_OFFERED_BYTES == OFFERED_BYTES, "they are the same bytes");
    return fd_passing_offer(peers->fd_passing, key, -1, bytes);
}

comm_result_t bootstrap_fetch_bytes(struct bootstrap *peers, int peer, uint64_t key, void *bytes,
                                    bool *is_offered) {
    return fd_passing_fetch_bytes(peers->fd_passing, peer, key, bytes, is_offered);
}

void bootstrap_withdraw_descriptor(struct bootstrap *peers, uint64_t key) {
    fd_passing_withdraw(peers->fd_passing, key);
}

comm_result_t bootstrap_explain_withdrawal(struct bootstrap *peers, int peer) {
    return fd_passing_explain_withdrawal(peers->fd_passing, peer);
}

comm_result_t bootstrap_fetch_descriptor(struct bootstrap *peers, int peer, uint64_t key,
                                         int *descriptor) {
    return fd_passing_fetch(peers->fd_passing, peer, key, descriptor);
}
