/* A rank's side of the rendezvous. It runs in the calling thread. */
#include "base/system.h"
#include "control/control.h"
#include "control/rendezvous.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    VERDICT_SLACK_MS = 3000, /* the rendezvous times out first, since it knows who is missing */
    MAX_PAUSE_MS = 250,
    RIVAL_MS = 2000, /* how long a rank 0 that cannot listen tries to be heard by whoever does */
    FAREWELL_MS = 200,
};

enum standing { UNHEARD, HELD, TO_BE_CALLED };

struct arrival {
    struct bootstrap *peers;
    struct invitation *invitation;
    struct join *join;
    struct contact *neighbours;
    struct connection connection;
    enum standing standing;
    int64_t started_ms, deadline_ms, retry_ms, pause_ms;
    char obstacle[ERROR_MESSAGE_BYTES / 2]; /* what ended the last try */
    int64_t
        shut_out_ms; /* since when a rank 0 has neither had COMM_ID's port nor been heard there */
    char port_trouble[ERROR_MESSAGE_BYTES / 2];
};

static bool is_fixed(const struct arrival *arrival) { return arrival->invitation->host[0]; }

static void retry_later(struct arrival *arrival, const char *obstacle) {
    snprintf(arrival->obstacle, sizeof arrival->obstacle, "%s", obstacle);
    connection_close(&arrival->connection);
    arrival->pause_ms = MIN(arrival->pause_ms * 3 / 2 + 1, MAX_PAUSE_MS);
    arrival->retry_ms = system_now_ms() + arrival->pause_ms;
}

/* If another process has the port, its rendezvous serves this rank's meeting too. */
static void host(struct arrival *arrival) {
    arrival->peers->is_host =
        rendezvous_host(arrival->invitation, arrival->peers->owner.settings->socket_ifname,
                        arrival->join->batch_job) == COMM_SUCCESS;
    if (arrival->peers->is_host)
        arrival->shut_out_ms = 0;
    else if (!arrival->shut_out_ms)
        arrival->shut_out_ms = system_now_ms();
    snprintf(arrival->port_trouble, sizeof arrival->port_trouble, "%s", error_message());
}

static comm_result_t explain_port(const struct arrival *arrival) {
    return error_set(COMM_ERROR_SYSTEM,
                     "%s. Is COMM_ID's port in use by another job, or by a second rank 0?",
                     arrival->port_trouble);
}

static void send_join(struct arrival *arrival, struct join *join) {
    connection_dial(&arrival->connection, &arrival->invitation->contact, arrival->invitation->key,
                    (struct greeting){.purpose = PURPOSE_JOIN, .rank = join->rank},
                    &(struct dial_options){.patience_ms = control_patience_ms(arrival->peers)});
    if (arrival->deadline_ms != NEVER)
        join->patience_ms = MAX(1, arrival->deadline_ms - system_now_ms());
    connection_send(&arrival->connection, MESSAGE_JOIN, join);
}

static void knock(struct arrival *arrival) {
    struct invitation *invitation = arrival->invitation;
    /* A host may get its name, or a new address, only once it has started. */
    if (invitation->host[0] && contact_resolve(&invitation->contact, invitation->host)) {
        retry_later(arrival, error_message());
        return;
    }
    if (is_fixed(arrival) && arrival->join->rank == 0 && !arrival->peers->is_host) host(arrival);
    send_join(arrival, arrival->join);
}

static void knock_when_due(struct arrival *arrival) {
    struct join *join = arrival->join;
    int64_t now_ms = system_now_ms();
    if (is_fixed(arrival)) {
        const struct booking *booking = arrival->peers->owner.booking;
        bool has_turn = booking_has_turn(booking);
        if (has_turn && !join->has_turn) arrival->retry_ms = now_ms;
        join->ticket = booking->ticket;
        join->caller = booking->caller;
        join->origin = booking->origin;
        join->has_turn = has_turn;
    }
    if (now_ms < arrival->retry_ms) return;
    if (is_fixed(arrival) && join->rank == 0 && !join->has_turn)
        retry_later(arrival, "an init with an earlier id of this thread has yet to start");
    else
        knock(arrival);
}

static void note_standing(struct arrival *arrival, enum standing standing) {
    arrival->standing = standing;
    arrival->shut_out_ms = 0;
    if (is_fixed(arrival)) booking_set_seated(arrival->peers->owner.booking, standing != UNHEARD);
}

static void come_again(struct arrival *arrival) {
    note_standing(arrival, UNHEARD);
    connection_close(&arrival->peers->call_back);
    retry_later(arrival, "it is creating other communicators, but none with this rank's id");
}

static comm_result_t hear(struct arrival *arrival, struct connection *connection) {
    struct message message;
    while (connection_receive(connection, &arrival->peers->member.poller, &message)) {
        if (message.type == MESSAGE_HOLD) note_standing(arrival, HELD);
        if (message.type == MESSAGE_CALL_BACK) note_standing(arrival, TO_BE_CALLED);
        if (message.type == MESSAGE_COME_AGAIN) come_again(arrival);
        if (message.type == MESSAGE_FAILURE)
            return error_set(message.notice.result, "%s", message.notice.text);
        if (message.type == MESSAGE_START) {
            note_standing(arrival, HELD);
            memcpy(arrival->neighbours, message.neighbours, sizeof message.neighbours);
            return COMM_SUCCESS;
        }
    }
    return COMM_IN_PROGRESS;
}

static comm_result_t explain_ending(struct arrival *arrival) {
    const struct connection *connection = &arrival->connection;
    if (connection->ending == COMM_ERROR_SYSTEM)
        return error_set(COMM_ERROR_SYSTEM, "%s", connection->reason);
    if (arrival->standing == TO_BE_CALLED) return COMM_IN_PROGRESS;
    if (arrival->standing == HELD)
        return error_set(COMM_ERROR_REMOTE, "%s died or exited during init: %s",
                         is_fixed(arrival) ? "rank 0" : "the process that made the unique id",
                         connection->reason);
    if (connection->ending == COMM_ERROR_USAGE && arrival->shut_out_ms)
        return explain_port(arrival);
    if (connection->ending == COMM_ERROR_USAGE && is_fixed(arrival))
        return error_set(
            COMM_ERROR_USAGE,
            "the rendezvous refused this rank (%s). Give all ranks the same COMM_SECRET.",
            connection->reason);
    if (is_fixed(arrival) || connection->was_open) {
        retry_later(arrival, connection->reason);
        return COMM_IN_PROGRESS;
    }
    if (connection->ending == COMM_ERROR_TIMEOUT)
        return error_set(COMM_ERROR_REMOTE, "cannot reach the rendezvous (%s). " INTERFACE_ADVICE,
                         connection->reason);
    return error_set(COMM_ERROR_REMOTE,
                     "the unique id has been used already, or the process that made it has exited "
                     "(%s). Make a new id for each communicator, and for each try.",
                     connection->ending == COMM_ERROR_USAGE ? "its init has ended or failed"
                                                            : connection->reason);
}

static comm_result_t check_deadline(struct arrival *arrival, int64_t now_ms) {
    if (arrival->shut_out_ms &&
        now_ms >= MIN(arrival->shut_out_ms + RIVAL_MS, arrival->deadline_ms))
        return explain_port(arrival);
    bool is_in_touch = arrival->connection.was_open;
    if (now_ms - (is_in_touch ? VERDICT_SLACK_MS : 0) < arrival->deadline_ms)
        return COMM_IN_PROGRESS;
    if (is_in_touch)
        error_format("it took this rank's call but gave no verdict");
    else if (arrival->connection.dial && !arrival->obstacle[0])
        dial_describe(arrival->connection.dial);
    else
        error_format("%s", arrival->obstacle);
    return error_set(COMM_ERROR_TIMEOUT, "no answer from %s within %.1f s (COMM_INIT_TIMEOUT): %s",
                     is_fixed(arrival) ? "rank 0 at COMM_ID"
                                       : "the process that made the unique id",
                     (now_ms - arrival->started_ms) / 1e3, error_message());
}

static comm_result_t check_own_health(const struct arrival *arrival) {
    struct bootstrap *peers = arrival->peers;
    comm_result_t result = failure_result(peers->owner.failure);
    if (result != COMM_SUCCESS && result != (comm_result_t)arrival->join->result)
        return failure_check(peers->owner.failure);
    result = peers->owner.parent ? failure_check(peers->owner.parent) : COMM_SUCCESS;
    if (result != COMM_SUCCESS)
        return error_set(result, "the parent communicator has failed: %s", error_message());
    return listener_step(peers->listener, &peers->member.poller);
}

/* The meeting of a sent id is open already, and would wait for this rank for ever. */
static void say_farewell(struct arrival *arrival, const char *reason) {
    struct join join = *arrival->join;
    join.result = COMM_ERROR_ABORTED;
    snprintf(join.text, sizeof join.text, "%s", reason);
    struct connection *connection = &arrival->connection;
    struct poller *poller = &arrival->peers->member.poller;
    connection_close(connection);
    send_join(arrival, &join);
    for (int64_t end_ms = system_now_ms() + FAREWELL_MS; system_now_ms() < end_ms;) {
        struct message message;
        while (connection_receive(connection, poller, &message)) continue;
        if (connection_is_flushed(connection)) return;
        connection_watch(connection, poller);
        poller_wake_at(poller, end_ms);
        poller_wait(poller);
    }
}

/* Says why this rank stops waiting, or the others would be told that it died. */
static comm_result_t withdraw(struct arrival *arrival, comm_result_t result) {
    struct notice notice = {result, arrival->join->rank, ""};
    snprintf(notice.text, sizeof notice.text, "%s", error_message());
    if (arrival->connection.was_open || is_fixed(arrival))
        connection_send(&arrival->connection, MESSAGE_FAILURE, &notice);
    else
        say_farewell(arrival, notice.text);
    return error_set(result, "%s", notice.text);
}

static comm_result_t step(struct arrival *arrival) {
    struct bootstrap *peers = arrival->peers;
    comm_result_t result = check_own_health(arrival);
    if (result != COMM_SUCCESS) return withdraw(arrival, result);
    if (arrival->connection.state == CONNECTION_UNUSED) knock_when_due(arrival);
    result = hear(arrival, &arrival->connection);
    if (result == COMM_IN_PROGRESS) result = hear(arrival, &peers->call_back);
    if (result == COMM_IN_PROGRESS && arrival->connection.state == CONNECTION_ENDED)
        result = explain_ending(arrival);
    return result == COMM_IN_PROGRESS ? check_deadline(arrival, system_now_ms()) : result;
}

comm_result_t arrival_run(struct bootstrap *peers, struct invitation *invitation, struct join *join,
                          struct contact neighbours[RANK_BITS]) {
    struct arrival arrival = {peers, invitation, join, neighbours, .started_ms = system_now_ms()};
    arrival.deadline_ms = deadline_after(arrival.started_ms, join->patience_ms);
    struct poller *poller = &peers->member.poller;
    comm_result_t result;
    while ((result = step(&arrival)) == COMM_IN_PROGRESS) {
        listener_watch(peers->listener, poller);
        connection_watch(&arrival.connection, poller);
        connection_watch(&peers->call_back, poller);
        if (arrival.connection.state == CONNECTION_UNUSED) poller_wake_at(poller, arrival.retry_ms);
        poller_wake_at(poller, system_now_ms() + TICK_MS);
        poller_wait(poller);
    }
    connection_close(&arrival.connection);
    connection_close(&peers->call_back);
    return result;
}
