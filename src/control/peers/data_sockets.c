#include "control/peers/data_sockets.h"
#include "base/log.h"
#include "base/system.h"
#include "control/socket/connector.h"
#include <stdio.h>

/* A greeting's tag holds the caller's tag in its low half, and the number of the try above it. */
enum { TRY_SHIFT = 32 };

/* A socket that is being connected, or that waits to be taken. */
struct entry {
    struct entry *next, *next_connecting;
    int peer, socket;
    uint32_t tag;
    uint32_t try_number; /* This is zero unless data_sockets_try_path began the connection. */
    bool is_outgoing;
    bool is_taken; /* An accepted try stays listed once taken, so that no older try follows it. */
    struct connector *connector; /* This is NULL once connecting has ended. */
    comm_result_t result;
    int64_t due_ms; /* A failure is kept from the caller until this time. */
    char reason[ERROR_MESSAGE_BYTES / 2];
};

struct peer_sockets {
    struct entry *entries; /* The oldest is first. */
    _Atomic uint32_t event_count;
};

struct data_sockets {
    struct context *context;
    struct address_book *book;
    struct peer_sockets *peers; /* There is one for each rank. */
    struct entry *connecting;   /* This lists the entries of all peers that have a connector. */
    uint32_t try_count;
    void (*callback)(void *argument, int peer);
    void *callback_argument;
};

/* ---- Paths ---- */

/* NULL stands for any path. Paths never change once they are found, so reading one needs no lock.
 */
static const struct interface_pair *find_path(struct data_sockets *sockets, int peer, int path,
                                              int *count) {
    pthread_mutex_lock(&sockets->context->lock);
    const struct paths *paths = address_book_paths(sockets->book, peer);
    pthread_mutex_unlock(&sockets->context->lock);
    int fastest = paths ? paths->fastest_count : 0;
    if (count) *count = fastest ? fastest : 1;
    return path >= 0 && path < fastest ? &paths->list[path] : NULL;
}

int data_sockets_count_paths(struct data_sockets *sockets, int peer) {
    int count;
    find_path(sockets, peer, 0, &count);
    return count;
}

bool data_sockets_takes_path(struct data_sockets *sockets, int peer, int path, int socket) {
    const struct interface_pair *found = find_path(sockets, peer, path, NULL);
    union address own = socket_own_address(socket), other = socket_peer_address(socket);
    return !found || (address_same_host(&found->to, &other) &&
                      (!found->is_pinned || address_same_host(&found->from->address, &own)));
}

void data_sockets_name(const struct data_sockets *sockets, int socket, char *name, size_t bytes) {
    union address own = socket_own_address(socket), other = socket_peer_address(socket);
    const struct interface *from = interfaces_find(&sockets->book->interfaces, &own);
    char host[INET6_ADDRSTRLEN];
    address_format_host(&other, host);
    snprintf(name, bytes, "%s to %s",
             from                        ? from->name
             : address_is_loopback(&own) ? "lo"
                                         : "elsewhere",
             host);
}

/* ---- Entries ---- */

static void remove_entry(struct data_sockets *sockets, struct entry **place) {
    struct entry *entry = *place, **connecting = &sockets->connecting;
    *place = entry->next;
    while (entry->connector && *connecting != entry) connecting = &(*connecting)->next_connecting;
    if (entry->connector) *connecting = entry->next_connecting;
    connector_free(entry->connector);
    socket_close(&entry->socket);
    free(entry);
}

comm_result_t data_sockets_create(struct data_sockets **created, struct context *context,
                                  struct address_book *book) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct data_sockets){context, .book = book};
    return SYSTEM_ALLOCATE((*created)->peers, context->nranks);
}

void data_sockets_free(struct data_sockets *sockets) {
    if (!sockets) return;
    for (int peer = 0; sockets->peers && peer < sockets->context->nranks; peer++)
        while (sockets->peers[peer].entries) remove_entry(sockets, &sockets->peers[peer].entries);
    free(sockets->peers);
    free(sockets);
}

static bool matches(const struct entry *entry, uint32_t tag, bool is_outgoing) {
    return entry->tag == tag && entry->is_outgoing == is_outgoing;
}

/* A try replaces the older entries under its tag. Returns false if a newer try is listed already.
 */
static bool add_entry(struct data_sockets *sockets, struct entry *added) {
    struct entry **place = &sockets->peers[added->peer].entries;
    for (struct entry *other; (other = *place);) {
        bool conflicts = added->try_number && matches(other, added->tag, added->is_outgoing);
        if (conflicts && other->try_number > added->try_number) return false;
        if (conflicts)
            remove_entry(sockets, place);
        else
            place = &other->next;
    }
    *place = added;
    return true;
}

static void notify(struct data_sockets *sockets, int peer) {
    sockets->peers[peer].event_count++;
    if (sockets->callback) sockets->callback(sockets->callback_argument, peer);
}

/* ---- On the control thread ---- */

void data_sockets_accept(struct data_sockets *sockets, int socket,
                         const struct greeting *greeting) {
    struct entry *entry;
    if (SYSTEM_ALLOCATE(entry, 1) != COMM_SUCCESS) {
        failure_raise(sockets->context->failure, COMM_ERROR_SYSTEM);
        socket_close(&socket);
        return;
    }
    /* There is a callback where links fail over. The sender of such a link expects keep-alive
     * probes even before this end has taken the socket. */
    if (sockets->callback) socket_keep_alive(socket);
    *entry = (struct entry){.peer = greeting->rank,
                            .socket = socket,
                            .tag = (uint32_t)greeting->tag,
                            .try_number = greeting->tag >> TRY_SHIFT};
    if (add_entry(sockets, entry))
        notify(sockets, greeting->rank);
    else
        remove_entry(sockets, &entry);
}

/* A connection by the wrong interface is better than none, but it may be much slower. */
static void warn_if_ruled_out(const struct data_sockets *sockets, const struct entry *entry) {
    static atomic_bool has_warned;
    union address own = socket_own_address(entry->socket);
    if (!*sockets->context->settings->socket_ifname || !own.any.sa_family ||
        !address_book_is_remote(sockets->book, entry->peer) ||
        interfaces_find(&sockets->book->interfaces, &own) || atomic_exchange(&has_warned, true))
        return;
    char host[INET6_ADDRSTRLEN];
    address_format_host(&own, host);
    log_warn(
        sockets->context->rank,
        "a link to rank %d leaves from %s, which COMM_SOCKET_IFNAME rules out, because the "
        "allowed interfaces got no answer. Check the routes. For ports that share a subnet, set "
        "the sysctls arp_ignore=1 and arp_announce=2.",
        entry->peer, host);
}

static void finish_connecting(struct entry *entry, comm_result_t result) {
    connector_free(entry->connector);
    entry->connector = NULL;
    if (result == COMM_SUCCESS) {
        socket_unwatch_host(entry->socket);
        return;
    }
    if (!entry->try_number) {
        if (result == COMM_ERROR_REMOTE) entry->due_ms = system_now_ms() + EXPLANATION_MS;
        result = address_book_explain_failure(result, entry->peer);
    }
    entry->result = result == COMM_ERROR_USAGE ? COMM_ERROR_REMOTE : result;
    snprintf(entry->reason, sizeof entry->reason, "%s", error_message());
}

void data_sockets_step(struct data_sockets *sockets) {
    for (struct entry **place = &sockets->connecting, *entry; (entry = *place);) {
        comm_result_t result =
            connector_step(entry->connector, &sockets->context->member.poller, &entry->socket);
        if (result == COMM_IN_PROGRESS) {
            place = &entry->next_connecting;
            continue;
        }
        *place = entry->next_connecting;
        finish_connecting(entry, result);
        if (result == COMM_SUCCESS) warn_if_ruled_out(sockets, entry);
        notify(sockets, entry->peer);
    }
}

void data_sockets_watch(const struct data_sockets *sockets, struct poller *poller) {
    for (const struct entry *entry = sockets->connecting; entry; entry = entry->next_connecting)
        connector_watch(entry->connector, poller);
}

/* ---- For transports ---- */

static comm_result_t start_connecting(struct data_sockets *sockets, int peer, uint32_t tag,
                                      struct connector_options options) {
    struct context *context = sockets->context;
    struct entry *entry;
    COMM_TRY(SYSTEM_ALLOCATE(entry, 1));
    pthread_mutex_lock(&context->lock);
    uint64_t try_number = options.is_one_try ? ++sockets->try_count : 0;
    *entry = (struct entry){
        .peer = peer, .socket = -1, .tag = tag, .try_number = try_number, .is_outgoing = true};
    options.paths = address_book_paths(sockets->book, peer);
    options.suspects_firewall = options.is_one_try && address_book_is_remote(sockets->book, peer);
    struct greeting greeting = {PURPOSE_SOCKET, context->rank, try_number << TRY_SHIFT | tag};
    comm_result_t result = connector_start(&entry->connector, &sockets->book->endpoints[peer],
                                           context->secret, greeting, &options);
    if (result == COMM_SUCCESS && add_entry(sockets, entry)) {
        entry->next_connecting = sockets->connecting;
        sockets->connecting = entry;
    } else {
        connector_free(entry->connector);
        free(entry);
    }
    pthread_mutex_unlock(&context->lock);
    context_wake(context);
    return result;
}

comm_result_t data_sockets_connect(struct data_sockets *sockets, int peer, uint32_t tag, int path) {
    return start_connecting(
        sockets, peer, tag,
        (struct connector_options){context_patience_ms(sockets->context),
                                   .first = find_path(sockets, peer, path, NULL)});
}

comm_result_t data_sockets_try_path(struct data_sockets *sockets, int peer, uint32_t tag, int path,
                                    int64_t patience_ms) {
    return start_connecting(
        sockets, peer, tag,
        (struct connector_options){patience_ms, .is_one_try = true,
                                   .only = find_path(sockets, peer, path, NULL)});
}

comm_result_t data_sockets_take(struct data_sockets *sockets, int peer, uint32_t tag,
                                bool is_outgoing, int *socket) {
    *socket = -1;
    COMM_TRY(failure_check(sockets->context->failure));
    comm_result_t result = COMM_SUCCESS;
    pthread_mutex_lock(&sockets->context->lock);
    struct entry **place = &sockets->peers[peer].entries, *found;
    while ((found = *place) && (!matches(found, tag, is_outgoing) || found->is_taken))
        place = &found->next;
    if (found && !found->connector && system_now_ms() >= found->due_ms) {
        if (found->result) result = error_set(found->result, "%s", found->reason);
        *socket = found->socket;
        found->socket = -1;
        found->is_taken = true;
        if (is_outgoing || !found->try_number) remove_entry(sockets, place);
    }
    pthread_mutex_unlock(&sockets->context->lock);
    return result;
}

bool data_sockets_has(struct data_sockets *sockets, int peer, uint32_t tag) {
    pthread_mutex_lock(&sockets->context->lock);
    const struct entry *found = sockets->peers[peer].entries;
    while (found && (!matches(found, tag, false) || found->is_taken)) found = found->next;
    pthread_mutex_unlock(&sockets->context->lock);
    return found != NULL;
}

uint32_t data_sockets_event_count(const struct data_sockets *sockets, int peer) {
    return sockets->peers[peer].event_count;
}

void data_sockets_set_callback(struct data_sockets *sockets,
                               void (*callback)(void *argument, int peer), void *argument) {
    pthread_mutex_lock(&sockets->context->lock);
    sockets->callback = callback;
    sockets->callback_argument = argument;
    pthread_mutex_unlock(&sockets->context->lock);
}
