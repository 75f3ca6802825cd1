#include "control/consensus/rpc.h"
#include "base/system.h"
#include "control/consensus/paxos.h"
#include <string.h>

enum { MAX_CALLS = 64, TRY_MS = 3000, ASKING_INTERVAL_MS = 2 };

struct call {
    struct call *next;
    struct connection connection;
    int peer;
    bool is_outgoing, is_answered;
    struct paxos_message request;
};

static struct call *add_call(struct rpc *rpc, int peer) {
    struct call *call;
    if (SYSTEM_ALLOCATE(call, 1) != COMM_SUCCESS) return NULL;
    *call = (struct call){.next = rpc->calls, .peer = peer};
    return rpc->calls = call;
}

static void remove_call(struct call **place) {
    struct call *call = *place;
    *place = call->next;
    connection_close(&call->connection);
    free(call);
}

/* Without memory this closes the socket, and the requester tries again. */
void rpc_accept(struct rpc *rpc, int socket, const struct greeting *greeting) {
    struct call *call = add_call(rpc, greeting->rank);
    if (call)
        connection_adopt(&call->connection, socket);
    else
        socket_close(&socket);
}

static void send_message(const struct consensus *consensus, struct call *call,
                         const struct paxos_message *header, const struct proposal *proposal) {
    connection_send_data(&call->connection, header, sizeof *header, proposal,
                         proposal ? proposal_bytes(consensus) : 0);
}

static void read_message(struct consensus *consensus, struct call *call,
                         const struct message *message) {
    struct paxos_message header, reply;
    struct proposal *proposal = NULL;
    bool has_proposal = message->bytes == sizeof header + proposal_bytes(consensus);
    if (call->is_answered || message->type != MESSAGE_DATA ||
        (!has_proposal && message->bytes != sizeof header) ||
        (has_proposal && !(proposal = malloc(proposal_bytes(consensus)))))
        return;
    memcpy(&header, message->body, sizeof header);
    header.cause[sizeof header.cause - 1] = '\0';
    if (proposal) {
        memcpy(proposal, message->body + sizeof header, proposal_bytes(consensus));
        proposal->text[sizeof proposal->text - 1] = '\0';
    }
    call->is_answered = true;
    if (call->is_outgoing)
        paxos_handle_reply(consensus, call->peer, &call->request, &header, proposal);
    else
        send_message(consensus, call, &reply,
                     paxos_handle_request(consensus, call->peer, &header, proposal, &reply));
    free(proposal);
}

/* Returns false once the call is over. */
static bool step_call(struct consensus *consensus, struct call *call) {
    struct connection *connection = &call->connection;
    struct message message;
    while (connection_receive(connection, &consensus->context->member.poller, &message))
        read_message(consensus, call, &message);
    bool has_ended = connection->state == CONNECTION_ENDED;
    if (!call->is_outgoing) return !has_ended;
    if (has_ended && !call->is_answered)
        paxos_handle_no_reply(consensus, call->peer, &call->request, connection);
    return !has_ended && !call->is_answered && consensus->paxos;
}

/* Returns false if no request is due. */
static bool start_call(struct rpc *rpc) {
    struct consensus *consensus = rpc->consensus;
    int peer;
    struct paxos_message request;
    const struct proposal *proposal = paxos_next_request(consensus, &peer, &request);
    if (peer == NO_RANK) return false;
    struct call *call = add_call(rpc, peer);
    if (!call) {
        paxos_handle_no_reply(
            consensus, peer, &request,
            &(struct connection){.end_result = COMM_ERROR_SYSTEM, .reason = "out of memory"});
        return false;
    }
    call->is_outgoing = true;
    call->request = request;
    const struct endpoint *endpoint = &consensus->book->endpoints[peer];
    connection_connect(&call->connection, endpoint, consensus->context->secret,
                       (struct greeting){PURPOSE_CONSENSUS, consensus->rank, 0},
                       &(struct connector_options){
                           .patience_ms = TRY_MS,
                           .is_one_try = true,
                           .paths = address_book_paths(consensus->book, peer),
                           .suspects_firewall = address_book_is_remote(consensus->book, peer)});
    send_message(consensus, call, &request, proposal);
    return true;
}

void rpc_step(struct rpc *rpc, int64_t now_ms) {
    struct consensus *consensus = rpc->consensus;
    int outgoing = 0;
    for (struct call **place = &rpc->calls, *call; (call = *place);) {
        if (step_call(consensus, call)) {
            outgoing += call->is_outgoing;
            place = &call->next;
        } else {
            remove_call(place);
        }
    }
    if (!consensus->paxos) return;
    paxos_step(consensus, now_ms);
    for (int limit = socket_budget(8, MAX_CALLS); outgoing < limit && start_call(rpc);) outgoing++;
}

void rpc_watch(const struct rpc *rpc, struct poller *poller) {
    for (const struct call *call = rpc->calls; call; call = call->next)
        connection_watch(&call->connection, poller);
    if (!rpc->consensus->paxos) return;
    bool leads = rpc->consensus->paxos->request != REQUEST_PING;
    poller_wake_at(poller, system_now_ms() + (leads ? ASKING_INTERVAL_MS : TICK_MS));
}

void rpc_free(struct rpc *rpc) {
    while (rpc->calls) remove_call(&rpc->calls);
}
