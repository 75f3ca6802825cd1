/* The messages of Paxos, and the state that the files of this folder share. */
#ifndef COMM_CONTROL_CONSENSUS_STATE_H
#define COMM_CONTROL_CONSENSUS_STATE_H

#include "control/consensus/membership_change.h"
#include "control/peers/losses.h"

enum paxos_request { REQUEST_PING, REQUEST_PREPARE, REQUEST_ACCEPT, REQUEST_LEARN };

enum paxos_reply {
    REPLY_NOT_YET,      /* The rank has not reached this instance, or has not voted in it. */
    REPLY_OTHER_SERIES, /* The rank waits for the requester, but with another list of ranks. */
    REPLY_GAVE_UP,      /* The rank has left this attempt behind, and nothing came of it. */
    REPLY_FINISHED,     /* The rank will never go on in this series. */
    REPLY_VOTED,
    REPLY_DECIDED,  /* The instance is over, and its decision follows. */
    REPLY_MOVED_ON, /* The rank has gone on without the requester. */
};

enum { CAUSE_BYTES = 768 };

/* A request or a reply. A proposal may follow it. */
struct paxos_message {
    uint64_t series, instance;
    uint64_t ballot;   /* A request has the leader's ballot, and a reply the highest promised. */
    uint64_t accepted; /* The proposal that follows was accepted under this ballot. */
    uint32_t type;     /* This is an enum paxos_request or an enum paxos_reply. */
    uint16_t knows_of_outage, is_left_out;
    int32_t awaited_rank;    /* This rank has not come yet. It may be NO_RANK. */
    char cause[CAUSE_BYTES]; /* This says why the new communicator's init fails, or is empty. */
};

/* An attempt is the two instances of one shrink or grow. The first has an even number. */
static inline uint64_t attempt_start(uint64_t instance) { return instance - instance % 2; }

/* Only the first of these needs agreement. */
enum proposal_scope {
    ENDS_INSTANCE,
    ENDS_ATTEMPT, /* A rank has given up, so the attempt cannot succeed. Another may follow. */
    ENDS_SERIES,  /* The others may have gone on, so whoever learns this never tries again. */
};

/* A value that an instance may decide: the ranks and their id, or an error. */
struct proposal {
    int32_t result;
    enum proposal_scope scope;
    int32_t absent_rank; /* A failed shrink has waited in vain for this rank, or for NO_RANK. */
    comm_unique_id_t id;
    char text[ERROR_MESSAGE_BYTES / 2];
    uint8_t stays[]; /* There is an entry for each rank. */
};

/* The numbered instances of one grow, of all shrinks with one list of ranks, or of all those with
 * no list. */
struct paxos_series {
    struct paxos_series *next;
    uint64_t name;
    uint64_t instance;      /* This instance is under way, or is the next. */
    uint64_t decided_end;   /* The latest decision was of the instance before this one. */
    uint64_t given_up_from; /* All attempts from this instance on have been given up. */
    uint64_t failed_end;    /* The latest attempt that this rank gave up in a call ended here. */
    struct proposal *decided, *given_up; /* These are that decision, and why it gave up. */
};

/* The states after VOTER_EXCLUDED are those of a rank that should take part but is gone. */
enum voter_state { VOTER_LIVE, VOTER_EXCLUDED, VOTER_ENDED, VOTER_REFUSED, VOTER_SILENT };

/* What this rank knows of another in the current instance. */
struct voter {
    enum voter_state state;
    bool is_being_asked;
    bool has_come;           /* It has been seen to take part in this instance. */
    int awaited_rank;        /* It waits for this rank, by its latest message. */
    bool has_replied;        /* It has granted the leader's current request. */
    int64_t asked_ms;        /* The latest request was sent at this time. */
    int64_t due_ms;          /* The next request may be sent at this time. */
    int64_t silent_ms;       /* It has been silent since this time. Zero while it answers. */
    int64_t other_series_ms; /* It has been in another series since this time, if it is in one. */
};

/* This rank's part in the shrink or grow that is under way. */
struct paxos {
    struct membership_change *change;
    struct paxos_series *series;
    enum { STAGE_CHOOSING, STAGE_CONFIRMING, STAGE_OVER } stage;
    struct voter *voters;
    int64_t began_ms; /* The current instance began at this time. */
    int64_t voted_ms; /* This is zero until this rank is ready to vote. */
    int awaited_rank; /* These two mean the same as in a message. */
    char cause[CAUSE_BYTES];

    /* This is the acceptor's state: two ballots, and the proposal that it has accepted. */
    uint64_t promised, accepted;
    struct proposal *proposal;

    enum paxos_request request; /* The rank sends this. It is REQUEST_PING unless the rank leads. */
    uint64_t ballot;
    int64_t asking_ms; /* The rank began to send that request at this time. */
    int next_to_ask;
    comm_unique_id_t own_id; /* This is all zeros unless the rank has made an id to propose. */
};

struct consensus {
    struct context *context;
    struct address_book *book;
    struct losses *losses;
    int rank, nranks;
    struct paxos_series *all_series;
    struct paxos *paxos; /* This is NULL except during a shrink or a grow. */
    int64_t changed_ms;  /* A shrink or a grow last succeeded at this time, or zero. */
    bool is_left_out;    /* Other ranks have shrunk without this one. */
    bool had_other_list; /* The latest shrink ended because another rank's list differed. */
};

static inline const char *call_name(const struct consensus *consensus) {
    return consensus->paxos->change->grow_id ? "grow" : "shrink";
}

static inline size_t proposal_bytes(const struct consensus *consensus) {
    return sizeof(struct proposal) + consensus->nranks;
}

#endif
