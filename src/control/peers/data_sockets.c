/* Sockets that the control plane dials and accepts for transports. */
#include "base/system.h"
#include "control/control.h"
#include <stdio.h>
#include <string.h>

/* A greeting's tag holds the caller's in its low half, and the number of the try above it. */
enum { TRY_SHIFT = 32 };

struct handover {
    struct handover *next, *next_dialing;
    int peer, socket;
    uint32_t tag;
    uint32_t try_number; /* zero for bootstrap_dial */
    bool is_outgoing;
    bool is_taken; /* an accepted try stays on record, so that no older one follows it */
    struct connector *connector;
    comm_result_t result;
    int64_t due_ms; /* when a failed dial is owned up to */
    char reason[ERROR_MESSAGE_BYTES / 2];
};

/* ---- Paths ---- */

const struct paths *handover_paths(struct bootstrap *peers, int peer) {
    struct paths **paths = &peers->approaches[peer].paths;
    if (!*paths) (void)paths_find(paths, &peers->interfaces, &peers->endpoints[peer]);
    return *paths;
}

/* NULL stands for any path. Paths never change once found, so no lock is needed to read one. */
static const struct interface_pair *find_path(struct bootstrap *peers, int peer, int path,
                                              int *count) {
    pthread_mutex_lock(&peers->lock);
    const struct paths *paths = handover_paths(peers, peer);
    pthread_mutex_unlock(&peers->lock);
    int equal = paths ? paths->equal : 0;
    if (count) *count = equal ? equal : 1;
    return path >= 0 && path < equal ? &paths->list[path] : NULL;
}

int bootstrap_count_paths(struct bootstrap *peers, int peer) {
    int count;
    find_path(peers, peer, BOOTSTRAP_ANY_PATH, &count);
    return count;
}

bool bootstrap_takes_path(struct bootstrap *peers, int peer, int path, int socket) {
    const struct interface_pair *found = find_path(peers, peer, path, NULL);
    union address other = socket_peer_address(socket);
    return !found || address_same_host(&found->to, &other);
}

void bootstrap_name_socket(const struct bootstrap *peers, int socket,
                           char name[BOOTSTRAP_PATH_NAME_BYTES]) {
    union address own = socket_own_address(socket), other = socket_peer_address(socket);
    const struct interface *from = interfaces_find(&peers->interfaces, &own);
    char host[INET6_ADDRSTRLEN];
    address_format_host(&other, host);
    snprintf(name, BOOTSTRAP_PATH_NAME_BYTES, "%s to %s",
             from                        ? from->name
             : address_is_loopback(&own) ? "lo"
                                         : "elsewhere",
             host);
}

/* ---- Handovers ---- */

static void remove_handover(struct bootstrap *peers, struct handover **place) {
    struct handover *handover = *place, **dialing = &peers->dialing;
    *place = handover->next;
    while (handover->connector && *dialing != handover) dialing = &(*dialing)->next_dialing;
    if (handover->connector) *dialing = handover->next_dialing;
    connector_free(handover->connector);
    socket_close(&handover->socket);
    free(handover);
}

static bool is_under(const struct handover *handover, uint32_t tag, bool is_outgoing) {
    return handover->tag == tag && handover->is_outgoing == is_outgoing;
}

/* False if a newer try has come already. */
static bool enlist(struct bootstrap *peers, struct handover *added) {
    struct handover **place = &peers->approaches[added->peer].handovers;
    for (struct handover *older; (older = *place);) {
        bool is_rival = added->try_number && is_under(older, added->tag, added->is_outgoing);
        if (is_rival && older->try_number > added->try_number) return false;
        if (is_rival)
            remove_handover(peers, place);
        else
            place = &older->next;
    }
    *place = added;
    return true;
}

static void announce(struct bootstrap *peers, int peer) {
    peers->approaches[peer].news++;
    if (peers->ring_bell) peers->ring_bell(peers->bell_context, peer);
}

void handover_admit(struct bootstrap *peers, int socket, const struct greeting *greeting) {
    struct handover *handover;
    if (SYSTEM_ALLOCATE(handover, 1) != COMM_SUCCESS) {
        failure_raise(peers->owner.failure, COMM_ERROR_SYSTEM);
        socket_close(&socket);
        return;
    }
    /* A link that heals has a bell. Its sender listens for beats even before the socket is taken.
     */
    if (peers->ring_bell) socket_keep_beating(socket);
    *handover = (struct handover){.peer = greeting->rank,
                                  .socket = socket,
                                  .tag = (uint32_t)greeting->tag,
                                  .try_number = greeting->tag >> TRY_SHIFT};
    if (enlist(peers, handover))
        announce(peers, greeting->rank);
    else
        remove_handover(peers, &handover);
}

comm_result_t handover_explain(comm_result_t result, int peer) {
    if (result == COMM_ERROR_SYSTEM) return result;
    return error_set(COMM_ERROR_REMOTE, "cannot reach rank %d (%s). %s", peer, error_message(),
                     result == COMM_ERROR_TIMEOUT ? INTERFACE_ADVICE
                                                  : "It has destroyed the communicator, or died.");
}

static void finish_dial(struct handover *handover, comm_result_t result) {
    connector_free(handover->connector);
    handover->connector = NULL;
    if (result == COMM_SUCCESS) {
        socket_unwatch_host(handover->socket);
        return;
    }
    if (!handover->try_number) {
        if (result == COMM_ERROR_REMOTE) handover->due_ms = system_now_ms() + EXPLANATION_MS;
        result = handover_explain(result, handover->peer);
    }
    handover->result = result == COMM_ERROR_USAGE ? COMM_ERROR_REMOTE : result;
    snprintf(handover->reason, sizeof handover->reason, "%s", error_message());
}

void handover_step(struct bootstrap *peers) {
    for (struct handover **place = &peers->dialing, *handover; (handover = *place);) {
        comm_result_t result =
            connector_step(handover->connector, &peers->member.poller, &handover->socket);
        if (result == COMM_IN_PROGRESS) {
            place = &handover->next_dialing;
            continue;
        }
        *place = handover->next_dialing;
        finish_dial(handover, result);
        announce(peers, handover->peer);
    }
}

void handover_watch(const struct bootstrap *peers, struct poller *poller) {
    for (const struct handover *handover = peers->dialing; handover;
         handover = handover->next_dialing)
        connector_watch(handover->connector, poller);
}

void handover_free(struct bootstrap *peers) {
    for (int peer = 0; peers->approaches && peer < peers->nranks; peer++) {
        struct approach *approach = &peers->approaches[peer];
        while (approach->handovers) remove_handover(peers, &approach->handovers);
        free(approach->paths);
    }
}

static comm_result_t start_dial(struct bootstrap *peers, int peer, uint32_t tag,
                                struct connector_options options) {
    struct handover *handover;
    COMM_TRY(SYSTEM_ALLOCATE(handover, 1));
    pthread_mutex_lock(&peers->lock);
    uint64_t try_number = options.is_one_try ? ++peers->tries : 0;
    *handover = (struct handover){
        .peer = peer, .socket = -1, .tag = tag, .try_number = try_number, .is_outgoing = true};
    options.paths = handover_paths(peers, peer);
    options.suspects_firewall =
        options.is_one_try && peers->endpoints[peer].machine != endpoint_machine();
    struct greeting greeting = {PURPOSE_SOCKET, peers->rank, try_number << TRY_SHIFT | tag};
    comm_result_t result = connector_start(&handover->connector, &peers->endpoints[peer],
                                           peers->secret, greeting, &options);
    if (result == COMM_SUCCESS && enlist(peers, handover)) {
        handover->next_dialing = peers->dialing;
        peers->dialing = handover;
    } else {
        connector_free(handover->connector);
        free(handover);
    }
    pthread_mutex_unlock(&peers->lock);
    control_wake(peers);
    return result;
}

comm_result_t bootstrap_dial(struct bootstrap *peers, int peer, uint32_t tag, int path) {
    return start_dial(peers, peer, tag,
                      (struct connector_options){control_patience_ms(peers),
                                                 .first = find_path(peers, peer, path, NULL)});
}

comm_result_t bootstrap_dial_path(struct bootstrap *peers, int peer, uint32_t tag, int path) {
    return start_dial(peers, peer, tag,
                      (struct connector_options){BOOTSTRAP_TRY_MS, .is_one_try = true,
                                                 .only = find_path(peers, peer, path, NULL)});
}

comm_result_t bootstrap_take_socket(struct bootstrap *peers, int peer, uint32_t tag,
                                    bool is_outgoing, int *socket) {
    *socket = -1;
    COMM_TRY(failure_check(peers->owner.failure));
    comm_result_t result = COMM_SUCCESS;
    pthread_mutex_lock(&peers->lock);
    struct handover **place = &peers->approaches[peer].handovers, *found;
    while ((found = *place) && (!is_under(found, tag, is_outgoing) || found->is_taken))
        place = &found->next;
    if (found && !found->connector && system_now_ms() >= found->due_ms) {
        if (found->result) result = error_set(found->result, "%s", found->reason);
        *socket = found->socket;
        found->socket = -1;
        found->is_taken = true;
        if (is_outgoing || !found->try_number) remove_handover(peers, place);
    }
    pthread_mutex_unlock(&peers->lock);
    return result;
}

uint32_t bootstrap_socket_news(const struct bootstrap *peers, int peer) {
    return peers->approaches[peer].news;
}

void bootstrap_set_socket_bell(struct bootstrap *peers, void (*ring)(void *context, int peer),
                               void *context) {
    pthread_mutex_lock(&peers->lock);
    peers->ring_bell = ring;
    peers->bell_context = context;
    pthread_mutex_unlock(&peers->lock);
}

void bootstrap_close_socket(int socket) { socket_close(&socket); }
