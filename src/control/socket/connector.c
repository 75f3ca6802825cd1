#include "control/socket/connector.h"
#include "base/system.h"
#include <errno.h>
#include <linux/tcp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    HEAD_START_MS = 50,
    CONNECTED_HEAD_START_MS = 500,
    ATTEMPT_MS = 2500, /* This allows two SYNs. Starting afresh avoids TCP's back-off. */
    MAX_PAUSE_MS = 250,
    REFUSAL_GRACE_MS = 300, /* Other addresses get this long once the last one has refused. */
    /* A connection that is dropped sooner was turned away. One that is dropped later was waiting
       for a process that is stopped or busy. */
    TURNED_AWAY_MS = 100,
    /* Every IP path carries segments of this size, so messages pass even where large packets are
       lost. */
    SMALL_SEGMENT_BYTES = 536,
    NOT_OUR_LISTENER = EPROTO,
};

struct attempt {
    struct interface_pair path;
    int socket, error; /* The latest error stays during the next try. */
    bool connected;
    bool is_misleading; /* The remote listener's address also belongs to this machine. */
    bool is_credible;   /* A refusal from this address means that the listener has ended. */
    bool is_spare;      /* The socket is counted in `spare_sockets`. */
    int64_t started_ms, retry_ms, pause_ms;
    size_t received;
    struct challenge challenge;
};

struct connector {
    struct auth_key key;
    uint64_t name;
    bool is_remote, is_one_try, has_last_address, suspects_firewall;
    struct hello hello;
    struct attempt *chosen; /* The hello has been sent on this attempt. */
    uint64_t mac;
    int64_t patience_ms, next_start_ms, deadline_ms, refused_ms;
    int count, started;
    struct attempt attempts[];
};

/* This counts the sockets that the process's connectors hold beyond one each. Without a limit,
 * hundreds of connectors to hosts with many addresses would use up the descriptors. */
static atomic_int spare_sockets;

static void add_attempt(struct connector *connector, struct interface_pair path,
                        const struct connector_options *options) {
    bool is_credible = !options->last_address || address_same_host(options->last_address, &path.to);
    for (int i = 0; options->paths && i < options->paths->count; i++) {
        const struct interface_pair *known = &options->paths->list[i];
        is_credible |= known->is_on_link && address_same_host(&known->to, &path.to);
    }
    connector->attempts[connector->count++] =
        (struct attempt){path, -1, .is_credible = is_credible};
}

comm_result_t connector_start(struct connector **created, const struct endpoint *endpoint,
                              struct auth_key secret, struct greeting greeting,
                              const struct connector_options *options) {
    union address addresses[ENDPOINT_MAX_ADDRESSES] = {endpoint_local_address(endpoint)};
    int count = options->only || greeting.purpose == PURPOSE_DESCRIPTOR
                    ? 1
                    : endpoint_addresses(endpoint, addresses);
    int paths = options->paths && !options->only ? options->paths->count : 0;
    struct connector *connector =
        malloc(sizeof *connector + (1 + count + paths) * sizeof *connector->attempts);
    if (!connector)
        return system_out_of_memory(count, sizeof *connector->attempts), COMM_ERROR_SYSTEM;
    *connector = (struct connector){.key = endpoint_key(endpoint, secret),
                                    .name = endpoint->name,
                                    .is_remote = endpoint->machine &&
                                                 endpoint->machine != endpoint_machine(),
                                    .is_one_try = options->is_one_try,
                                    .has_last_address = options->last_address != NULL,
                                    .suspects_firewall = options->suspects_firewall,
                                    .hello.greeting = greeting,
                                    .patience_ms = options->patience_ms,
                                    .refused_ms = NEVER};
    const struct interface_pair *first = options->only ? options->only : options->first;
    if (first) add_attempt(connector, *first, options);
    for (int i = 0; i < count && !options->only; i++)
        if (!first || first->is_pinned || !address_same_host(&first->to, &addresses[i]))
            add_attempt(connector, (struct interface_pair){.to = addresses[i]}, options);
    for (int i = 0; i < paths; i++)
        if (options->paths->list[i].is_pinned && &options->paths->list[i] != first)
            add_attempt(connector, options->paths->list[i], options);
    *created = connector;
    return COMM_SUCCESS;
}

static void return_spare(struct attempt *attempt) {
    if (attempt->is_spare) spare_sockets--;
    attempt->is_spare = false;
}

/* Once the hello is out, the listener may have accepted the connection. It is then reset, because
 * an orderly close would say that this process has died. */
static void close_attempt(struct connector *connector, struct attempt *attempt) {
    (attempt == connector->chosen ? socket_reset : socket_close)(&attempt->socket);
    return_spare(attempt);
    attempt->connected = false;
    if (attempt == connector->chosen) connector->chosen = NULL;
}

void connector_free(struct connector *connector) {
    for (int i = 0; connector && i < connector->count; i++)
        close_attempt(connector, &connector->attempts[i]);
    free(connector);
}

/* A firewall usually refuses by ICMP, and a host refuses with a TCP segment. */
static bool has_had_segment(int socket) {
    struct tcp_info info = {0};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_segs_in > 0;
}

static void fail_attempt(struct connector *connector, struct attempt *attempt, int error,
                         int64_t now_ms) {
    if (error == ECONNREFUSED && connector->suspects_firewall && !has_had_segment(attempt->socket))
        error = EHOSTUNREACH;
    if (error == ECONNABORTED) error = ECONNRESET; /* This host has reset it. */
    /* The host was there until now, so any outage has only just begun. */
    int64_t lasted_ms = now_ms - attempt->started_ms;
    if (attempt->connected &&
        (error == ECONNRESET ? lasted_ms >= TURNED_AWAY_MS
                             : lasted_ms >= ATTEMPT_MS && !connector->is_one_try))
        connector->deadline_ms = deadline_after(now_ms, connector->patience_ms);
    close_attempt(connector, attempt);
    attempt->error = error;
    attempt->pause_ms = MIN(2 * attempt->pause_ms + 1, MAX_PAUSE_MS);
    attempt->retry_ms = now_ms + attempt->pause_ms;
    connector->next_start_ms = 0;
}

static int connect_attempt(const struct connector *connector, const struct attempt *attempt) {
    const union address *to = &attempt->path.to;
    socket_watch_host(attempt->socket);
    if (connector->hello.greeting.purpose != PURPOSE_SOCKET && !address_is_loopback(to))
        socket_set_option(attempt->socket, IPPROTO_TCP, TCP_MAXSEG, SMALL_SEGMENT_BYTES);
    int error = paths_pin_socket(&attempt->path, attempt->socket);
    if (error) return error;
    return connect(attempt->socket, &to->any, sizeof *to) && errno != EINPROGRESS ? errno : 0;
}

static comm_result_t start_attempt(struct connector *connector, struct attempt *attempt,
                                   int64_t now_ms) {
    const union address *to = &attempt->path.to;
    attempt->socket = socket_open(to->any.sa_family);
    if (attempt->socket < 0 && errno != EAFNOSUPPORT)
        return error_from_errno("cannot open a socket");
    attempt->started_ms = now_ms;
    attempt->received = 0;
    connector->next_start_ms = now_ms + HEAD_START_MS;
    int error = attempt->socket < 0 ? errno : connect_attempt(connector, attempt);
    union address source = {0};
    if (!error) getsockname(attempt->socket, &source.any, &(socklen_t){sizeof source});
    if (address_same_host(to, &source)) {
        attempt->is_misleading = connector->is_remote;
        /* TCP connects a socket to itself if its source port happens to be the destination port. */
        if (source.v4.sin_port == to->v4.sin_port) error = ECONNREFUSED;
    }
    if (error) fail_attempt(connector, attempt, error, now_ms);
    return COMM_SUCCESS;
}

/* Returns an attempt that has not been tried, or else the one that has waited longest. Returns NULL
 * if all are running. */
static struct attempt *next_attempt(const struct connector *connector) {
    const struct attempt *next = NULL;
    if (connector->chosen) return NULL;
    if (connector->started < connector->count) next = &connector->attempts[connector->started];
    for (int i = 0; connector->started == connector->count && i < connector->count; i++) {
        const struct attempt *attempt = &connector->attempts[i];
        if (attempt->socket < 0 && (!next || attempt->retry_ms < next->retry_ms)) next = attempt;
    }
    return (struct attempt *)next;
}

/* If there is no spare socket, an attempt that has had a fair time gives up its own. */
static bool find_room(struct connector *connector, struct attempt *next, int64_t now_ms) {
    struct attempt *running = NULL;
    for (int i = 0; i < connector->count; i++)
        if (connector->attempts[i].socket >= 0 && !connector->attempts[i].is_spare)
            running = &connector->attempts[i];
    if (!running) return true;
    next->is_spare = true;
    if (++spare_sockets <= socket_budget(16, 1024)) return true;
    return_spare(next);
    if (running->connected || now_ms < running->started_ms + MAX_PAUSE_MS) return false;
    fail_attempt(connector, running, ETIMEDOUT, now_ms);
    return true;
}

static comm_result_t start_those_due(struct connector *connector, int64_t now_ms) {
    for (struct attempt *next; (next = next_attempt(connector)) &&
                               now_ms >= MAX(next->retry_ms, connector->next_start_ms);) {
        if (!find_room(connector, next, now_ms)) {
            connector->next_start_ms = now_ms + MAX_PAUSE_MS;
            break;
        }
        if (connector->started < connector->count) connector->started++;
        COMM_TRY(start_attempt(connector, next, now_ms));
    }
    return COMM_SUCCESS;
}

static comm_result_t choose(struct connector *connector, struct attempt *attempt, int64_t now_ms) {
    for (int i = 0; i < connector->count; i++) {
        if (&connector->attempts[i] != attempt) close_attempt(connector, &connector->attempts[i]);
        connector->attempts[i].error = 0;
        connector->attempts[i].is_credible |= &connector->attempts[i] == attempt;
    }
    connector->chosen = attempt;
    attempt->connected = true;
    attempt->received = 0;
    if (!connector->is_one_try)
        connector->deadline_ms = deadline_after(now_ms, connector->patience_ms);
    COMM_TRY(system_random(&connector->hello.nonce, sizeof connector->hello.nonce));
    connector->hello.mac =
        auth_mac(connector->key, AUTH_CONNECTOR, &attempt->challenge, &connector->hello);
    if (!socket_send_whole(attempt->socket, &connector->hello, sizeof connector->hello))
        fail_attempt(connector, attempt, ECONNRESET, now_ms);
    return COMM_IN_PROGRESS;
}

static comm_result_t check_mac(struct connector *connector, struct attempt *attempt) {
    if (connector->mac ==
        auth_mac(connector->key, AUTH_LISTENER, &attempt->challenge, &connector->hello))
        return COMM_SUCCESS;
    attempt->error = EKEYREJECTED;
    connector_describe(connector);
    return COMM_ERROR_USAGE;
}

static comm_result_t advance(struct connector *connector, struct attempt *attempt, int64_t now_ms) {
    bool is_chosen = attempt == connector->chosen;
    struct challenge *challenge = &attempt->challenge;
    int error = socket_receive_whole(
        attempt->socket, is_chosen ? (void *)&connector->mac : challenge,
        is_chosen ? sizeof connector->mac : sizeof *challenge, &attempt->received);
    if (!error && is_chosen) return check_mac(connector, attempt);
    if (!error && challenge->magic == AUTH_MAGIC && challenge->name == connector->name)
        return choose(connector, attempt, now_ms);
    union address peer;
    if (error != EAGAIN) {
        fail_attempt(connector, attempt, error ? error : NOT_OUR_LISTENER, now_ms);
    } else if (attempt->connected) {
        return COMM_IN_PROGRESS;
    } else if (getpeername(attempt->socket, &peer.any, &(socklen_t){sizeof peer}) == 0) {
        attempt->connected = true;
        attempt->error = 0;
        connector->next_start_ms = now_ms + CONNECTED_HEAD_START_MS;
    } else if (now_ms >= attempt->started_ms + ATTEMPT_MS) {
        fail_attempt(connector, attempt, ETIMEDOUT, now_ms);
    }
    return COMM_IN_PROGRESS;
}

static const char *outcome_of(const struct attempt *attempt, char *text, size_t bytes) {
    switch (attempt->error) {
    case 0: return attempt->connected ? "connected, but no answer" : "no answer";
    case ECONNREFUSED: return "refused";
    case ETIMEDOUT: return "no answer";
    case EKEYREJECTED: return "it has another secret";
    case NOT_OUR_LISTENER: return "something else listens there";
    default: return strerror_r(attempt->error, text, bytes);
    }
}

void connector_describe(const struct connector *connector) {
    error_format("tried");
    const char *separator = " ";
    for (int i = 0; i < connector->count; i++) {
        const struct attempt *attempt = &connector->attempts[i];
        if (!attempt->error && attempt->socket < 0) continue;
        char address[ADDRESS_TEXT_BYTES], text[64];
        address_format(&attempt->path.to, address);
        bool is_pinned = attempt->path.is_pinned;
        error_format("%s%s%s%s%s: %s", error_message(), separator, address, is_pinned ? " by " : "",
                     is_pinned ? attempt->path.from->name : "",
                     outcome_of(attempt, text, sizeof text));
        separator = ", ";
    }
    if (*separator == ' ') error_format("no address was tried");
}

static bool is_connected(const struct connector *connector) {
    for (int i = 0; i < connector->count; i++)
        if (connector->attempts[i].connected && !connector->attempts[i].is_misleading) return true;
    return false;
}

/* A refusal is final, unless a listener is there that only dropped this connection. Any other error
 * may be an outage. */
static comm_result_t decide(struct connector *connector, int64_t now_ms) {
    bool is_refused = false, was_dropped = false, all_failed = true;
    for (int i = 0; i < connector->count; i++) {
        const struct attempt *attempt = &connector->attempts[i];
        is_refused |= (attempt->error == ECONNREFUSED || attempt->error == NOT_OUR_LISTENER) &&
                      attempt->is_credible && !attempt->is_misleading;
        was_dropped |= attempt->error == ECONNRESET;
        all_failed &= attempt->error != 0;
    }
    is_refused &= !was_dropped;
    connector->refused_ms =
        is_refused && connector->has_last_address ? MIN(connector->refused_ms, now_ms) : NEVER;
    if (is_connected(connector)) return COMM_IN_PROGRESS;
    bool is_final = all_failed ? is_refused || (connector->is_one_try && !was_dropped)
                               : now_ms - REFUSAL_GRACE_MS >= connector->refused_ms;
    if (!is_final && now_ms < connector->deadline_ms) return COMM_IN_PROGRESS;
    connector_describe(connector);
    return is_refused ? COMM_ERROR_REMOTE : COMM_ERROR_TIMEOUT;
}

comm_result_t connector_step(struct connector *connector, const struct poller *poller,
                             int *socket) {
    int64_t now_ms = system_now_ms();
    for (struct attempt *attempt = connector->attempts;
         attempt < connector->attempts + connector->count; attempt++) {
        bool is_due = !attempt->connected &&
                      now_ms >= MIN(attempt->started_ms + ATTEMPT_MS, connector->deadline_ms);
        if (attempt->socket < 0 || !(is_due || poller_is_ready(poller, attempt->socket))) continue;
        comm_result_t result = advance(connector, attempt, now_ms);
        if (result == COMM_SUCCESS) {
            *socket = attempt->socket;
            attempt->socket = -1;
        }
        if (result != COMM_IN_PROGRESS) return result;
    }
    if (!connector->deadline_ms)
        connector->deadline_ms = deadline_after(now_ms, connector->patience_ms);
    COMM_TRY(start_those_due(connector, now_ms));
    return decide(connector, now_ms);
}

void connector_watch(const struct connector *connector, struct poller *poller) {
    const struct attempt *next = next_attempt(connector);
    if (next) poller_wake_at(poller, MAX(next->retry_ms, connector->next_start_ms));
    if (!is_connected(connector)) {
        poller_wake_at(poller, connector->deadline_ms);
        if (connector->refused_ms != NEVER)
            poller_wake_at(poller, connector->refused_ms + REFUSAL_GRACE_MS);
    }
    for (int i = 0; i < connector->count; i++) {
        const struct attempt *attempt = &connector->attempts[i];
        if (attempt->socket < 0) continue;
        poller_watch(poller, attempt->socket, attempt->connected ? POLLIN : POLLIN | POLLOUT);
        if (!attempt->connected) poller_wake_at(poller, attempt->started_ms + ATTEMPT_MS);
    }
}
