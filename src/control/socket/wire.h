/* The messages of the control plane, and the checks that are made when one arrives.
 *
 * The frame header, the start of a join request and the failure notice are the same in every wire
 * version, so that ranks of different releases can be told that they differ. */
#ifndef COMM_CONTROL_SOCKET_WIRE_H
#define COMM_CONTROL_SOCKET_WIRE_H

#include "base/error.h"
#include "base/journal.h"
#include "base/rank_table.h"
#include "control/rendezvous/batch_job.h"
#include "control/rendezvous/id_stamp.h"
#include "control/socket/endpoint.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs travel as they lie in memory");

/* Any change to what ranks exchange raises this, even a change on the data path. */
enum { WIRE_VERSION = 3 };

enum message_type {
    MESSAGE_JOIN,     /* A rank sends its join request to the rendezvous. */
    MESSAGE_FAILURE,  /* A notice says that the communicator, or its init, has failed. */
    MESSAGE_HOLD,     /* The result of the rendezvous will come on this connection. */
    MESSAGE_CALLBACK, /* The result of the rendezvous will come on a new connection. */
    MESSAGE_START,    /* All ranks have joined, and the neighbours' endpoints follow. */
    MESSAGE_DATA,     /* Bytes of any length follow, for an all-gather, for Paxos or for status. */
    MESSAGE_LOSS,     /* A notice says that a rank is lost. Running operations may yet finish. */
    MESSAGE_QUERY,    /* A rank sends its progress report, and asks for the peer's. */
    MESSAGE_ANSWER,   /* A rank answers a query with its progress report. */
    MESSAGE_GOODBYE,  /* A rank leaves, and sends its last progress report. */
    MESSAGE_CLAIM,    /* A rank claims the report of a stall. */
    MESSAGE_RETRY,    /* The rendezvous has no session for this rank at present. */
    MESSAGE_LEFT_OUT, /* The sender has shrunk the communicator without the receiver. */
    MESSAGE_CAUSE,    /* A rank passes on the job's first cause of failure. */
    MESSAGE_NAN,      /* A rank passes on the earliest NaN that it has heard of. */
    MESSAGE_TYPES
};

enum {
    WIRE_TEXT_BYTES = 1024,
    WIRE_MAX_BYTES = 1 << 16,
    WIRE_MAX_DATA_BYTES = 1 << 30,
    PROGRESS_HISTORY = 72 /* more than the calls of a pack, which start together */
};

struct frame_header {
    uint32_t type, bytes;
};

struct join_request {
    uint32_t version;
    int32_t rank, nranks;
    int32_t result; /* If this is a failure, `text` says why, and the numbers may be wrong. */
    uint64_t process;
    int64_t patience_ms; /* This much is left of the rank's timeout. Zero means for ever. */
    struct endpoint endpoint;

    /* These are set only under COMM_ID. The first four come from the rank's struct pending_init. */
    struct id_stamp stamp, caller;
    uint32_t origin, has_turn;
    char batch_job[BATCH_JOB_NAME_BYTES]; /* This is empty if unknown, or with a COMM_SECRET. */

    char text[WIRE_TEXT_BYTES];
};

/* A failure or a loss. The result of a loss is COMM_ERROR_REMOTE if the rank has ended,
 * COMM_ERROR_TIMEOUT if it is silent, or one of these two. */
enum { LOSS_BY_ABORT = COMM_ERROR_USAGE, LOSS_BY_REVOKE = COMM_ERROR_ABORTED };

struct notice {
    int32_t result, rank;
    char text[WIRE_TEXT_BYTES];
};

/* The latest collective of `rank` that the sender has heard of. */
struct relayed_progress {
    struct journal_entry latest;
    int64_t rank;
    uint64_t padding;
};

struct progress_report {
    struct journal_entry recent[PROGRESS_HISTORY]; /* The latest collective is first. */
    struct relayed_progress previous;              /* This is of the rank before the sender. */
    uint64_t waits[WAIT_KINDS];
    uint64_t moe_position; /* It is read after the collectives. */
};

/* A rank's announcement that it will report a stall. Within a round, the lowest rank's holds. */
struct stall_claim {
    uint64_t round;
    uint64_t sequence; /* This is the stalled collective's number, or zero for another wait. */
    int32_t rank;
    uint32_t is_timeout;
};

/* The input of `rank` to this collective has a NaN or an infinity. */
struct nan_claim {
    uint64_t sequence, rank;
};

/* The first thing that went wrong in the job, in any communicator. */
struct first_cause {
    uint64_t comm_hash;         /* This names that communicator. */
    struct rank_identity lost;  /* This is all zeros unless the cause is the loss of a rank. */
    char text[WIRE_TEXT_BYTES]; /* It ends with the legend that says who its ranks are. */
};

struct message {
    enum message_type type;
    const char *body; /* This points into the buffer that was decoded. */
    size_t bytes;
    union {
        struct join_request join;
        struct notice notice;
        struct endpoint neighbours[RANK_BITS];
        struct progress_report progress;
        struct stall_claim claim;
        struct first_cause cause;
        struct nan_claim nan;
    };
};

size_t wire_body_bytes(enum message_type type);

/* Makes a notice with the pending message as its text. */
struct notice wire_notice(comm_result_t result, int rank);

/* Reads the message at the start of `input`. Returns COMM_IN_PROGRESS if it is not whole yet, and
 * an error if it is not valid. Texts come out terminated and printable. */
comm_result_t wire_decode(struct message *message, const char *input, size_t bytes);

#endif
