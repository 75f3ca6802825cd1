/* A council's connections, each of which carries one question and its answer. */
#include "base/system.h"
#include "control/consensus/paxos.h"
#include <string.h>

enum { MAX_ERRANDS = 64, TRY_MS = 3000, ASKING_INTERVAL_MS = 2 };

struct call {
    struct call *next;
    struct connection connection;
    int peer;
    bool is_outgoing, is_answered;
    struct paxos_message request;
};

static struct call *add_call(struct bootstrap *peers, int peer) {
    struct call *call;
    if (SYSTEM_ALLOCATE(call, 1) != COMM_SUCCESS) return NULL;
    *call = (struct call){.next = peers->errands, .peer = peer};
    return peers->errands = call;
}

static void remove_call(struct call **place) {
    struct call *call = *place;
    *place = call->next;
    connection_close(&call->connection);
    free(call);
}

/* Without memory this hangs up, and the asker tries again. */
void errands_admit(struct bootstrap *peers, int socket, const struct greeting *greeting) {
    struct call *call = add_call(peers, greeting->rank);
    if (call)
        connection_adopt(&call->connection, socket);
    else
        socket_close(&socket);
}

static void send_message(const struct bootstrap *peers, struct call *call,
                         const struct paxos_message *header, const struct proposal *proposal) {
    connection_send_parts(&call->connection, header, sizeof *header, proposal,
                          proposal ? proposal_bytes(peers) : 0);
}

static void read_message(struct bootstrap *peers, struct call *call,
                         const struct message *message) {
    struct paxos_message header, reply;
    struct proposal *proposal = NULL;
    bool has_proposal = message->bytes == sizeof header + proposal_bytes(peers);
    if (call->is_answered || message->type != MESSAGE_DATA ||
        (!has_proposal && message->bytes != sizeof header) ||
        (has_proposal && !(proposal = malloc(proposal_bytes(peers)))))
        return;
    memcpy(&header, message->body, sizeof header);
    if (proposal) {
        memcpy(proposal, message->body + sizeof header, proposal_bytes(peers));
        proposal->text[sizeof proposal->text - 1] = '\0';
    }
    call->is_answered = true;
    if (call->is_outgoing)
        paxos_handle_reply(peers, call->peer, &call->request, &header, proposal);
    else
        send_message(peers, call, &reply,
                     paxos_handle_request(peers, call->peer, &header, proposal, &reply));
    free(proposal);
}

/* False once it is over. */
static bool step_call(struct bootstrap *peers, struct call *call) {
    struct connection *connection = &call->connection;
    struct message message;
    while (connection_receive(connection, &peers->member.poller, &message))
        read_message(peers, call, &message);
    bool has_ended = connection->state == CONNECTION_ENDED;
    if (!call->is_outgoing) return !has_ended;
    if (has_ended && !call->is_answered)
        paxos_handle_no_reply(peers, call->peer, &call->request, connection);
    return !has_ended && !call->is_answered && peers->paxos;
}

/* False if nobody is to be asked. */
static bool start_call(struct bootstrap *peers) {
    int peer;
    struct paxos_message request;
    const struct proposal *proposal = paxos_next_request(peers, &peer, &request);
    if (peer == NO_RANK) return false;
    struct call *call = add_call(peers, peer);
    if (!call) {
        paxos_handle_no_reply(
            peers, peer, &request,
            &(struct connection){.end_result = COMM_ERROR_SYSTEM, .reason = "out of memory"});
        return false;
    }
    call->is_outgoing = true;
    call->request = request;
    const struct endpoint *endpoint = &peers->endpoints[peer];
    connection_connect(
        &call->connection, endpoint, peers->secret,
        (struct greeting){PURPOSE_CONSENSUS, peers->rank, 0},
        &(struct connector_options){.patience_ms = TRY_MS,
                                    .is_one_try = true,
                                    .paths = handover_paths(peers, peer),
                                    .suspects_firewall = endpoint->machine != endpoint_machine()});
    send_message(peers, call, &request, proposal);
    return true;
}

void errands_step(struct bootstrap *peers, int64_t now_ms) {
    int own = 0;
    for (struct call **place = &peers->errands, *call; (call = *place);) {
        if (step_call(peers, call)) {
            own += call->is_outgoing;
            place = &call->next;
        } else {
            remove_call(place);
        }
    }
    if (!peers->paxos) return;
    paxos_step(peers, now_ms);
    for (int most = socket_budget(8, MAX_ERRANDS); own < most && start_call(peers);) own++;
}

void errands_watch(const struct bootstrap *peers, struct poller *poller) {
    for (const struct call *call = peers->errands; call; call = call->next)
        connection_watch(&call->connection, poller);
    if (!peers->paxos) return;
    bool leads = peers->paxos->request != REQUEST_PING;
    poller_wake_at(poller, system_now_ms() + (leads ? ASKING_INTERVAL_MS : TICK_MS));
}

void errands_free(struct bootstrap *peers) {
    while (peers->errands) remove_call(&peers->errands);
}
