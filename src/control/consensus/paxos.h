/* How the survivors of a communicator agree, whether or not it has failed. docs/architecture.md has
 * the reasoning.
 *
 * Each of two turns is one run of Paxos: the first chooses the ranks and an id, and the second says
 * whether their init counts. The lowest rank that is not gone leads, and each other watches the one
 * below it. Questions travel as errands, a connection each, so a refusal shows that a rank has
 * ended. All of this runs on the control thread, with the bootstrap's lock. */
#ifndef COMM_CONTROL_CONSENSUS_PAXOS_H
#define COMM_CONTROL_CONSENSUS_PAXOS_H

#include "control/control.h"

enum paxos_request { REQUEST_PING, REQUEST_PREPARE, REQUEST_ACCEPT, REQUEST_LEARN };

enum paxos_reply {
    REPLY_NOT_YET,
    REPLY_OTHER_SERIES, /* it waits for the asker with another list */
    REPLY_GAVE_UP,      /* it will never go on under this topic */
    REPLY_VOTED,
    REPLY_DECIDED,
    REPLY_MOVED_ON, /* it has gone on without the asker */
};

/* A question or an answer. A motion may follow it. */
struct paxos_message {
    uint64_t series, instance;
    uint64_t ballot;   /* the leader's, or the highest promised */
    uint64_t accepted; /* the ballot of the motion */
    uint32_t type;     /* an enum question or an enum answer */
    uint16_t saw_silence, is_left_out;
    int32_t failed_rank;  /* a rank whose init has failed or will not end, or NO_RANK */
    int32_t awaited_rank; /* a rank that has not come, or NO_RANK */
};

/* What a turn may decide. */
struct proposal {
    int32_t result;
    uint32_t is_final; /* whoever learns it resigns; such a motion needs no agreement */
    comm_unique_id_t id;
    char text[ERROR_MESSAGE_BYTES / 2];
    uint8_t stays[]; /* for each rank */
};

static inline size_t proposal_bytes(const struct bootstrap *peers) {
    return sizeof(struct proposal) + peers->nranks;
}

/* What a rank remembers of the shrinks with one list, or with none. */
struct paxos_series {
    struct paxos_series *next;
    uint64_t name, instance;
    struct proposal *decided; /* in the turn before; or the reason for resigning */
    bool has_given_up;
};

enum voter_state { VOTER_LIVE, VOTER_EXCLUDED, VOTER_ENDED, VOTER_REFUSED, VOTER_SILENT };

/* Another rank, in the present turn. */
struct voter {
    enum voter_state state;
    bool is_being_asked, has_replied; /* the second: it has answered the leader's question */
    int64_t asked_ms, due_ms;
    int64_t silent_ms,
        other_series_ms; /* since when it has been silent, or on another topic; or zero */
};

/* This rank's part in one shrink. */
struct paxos {
    struct assembly *assembly;
    struct paxos_series *series;
    enum { STAGE_CHOOSING, STAGE_CONFIRMING, STAGE_OVER } stage;
    struct voter *voters;
    int64_t began_ms, voted_ms; /* the second is zero until this rank votes */
    int failed_rank, awaited_rank;
    uint64_t promised, accepted;
    struct proposal *proposal; /* as accepted */

    enum paxos_request request; /* REQUEST_PING unless this rank leads */
    uint64_t ballot;
    int64_t asking_ms;
    int next_to_ask;
    comm_unique_id_t own_id; /* if it has made one */
};

/* ---- council.c ---- */

void paxos_begin_instance(struct bootstrap *peers, const uint8_t *members);
void paxos_step(struct bootstrap *peers, int64_t now_ms);

/* These two give the motion that follows the paper, or NULL. `*peer` is NO_RANK if nobody is to be
 * asked now. */
const struct proposal *paxos_next_request(struct bootstrap *peers, int *peer,
                                          struct paxos_message *request);
const struct proposal *paxos_handle_request(struct bootstrap *peers, int peer,
                                            const struct paxos_message *request,
                                            const struct proposal *proposal,
                                            struct paxos_message *reply);

/* Each question ends in one of these; the second has an error as of connector_step. */
void paxos_handle_reply(struct bootstrap *peers, int peer, const struct paxos_message *request,
                        const struct paxos_message *reply, const struct proposal *proposal);
void paxos_handle_no_reply(struct bootstrap *peers, int peer, const struct paxos_message *request,
                           const struct connection *connection);

/* ---- motions.c ---- */

/* Fills in council->motion, once every rank has voted or is gone. */
void proposal_draft(struct bootstrap *peers);

/* Each of these makes it a final failure; the first only if this side is too small to go on. */
bool proposal_require_majority(struct bootstrap *peers);
void proposal_give_up(struct bootstrap *peers, comm_result_t result);
void proposal_stay_out(struct bootstrap *peers);

#endif
