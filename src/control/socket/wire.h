/* What travels on the control plane's connections, and the checks made on arrival.
 *
 * The handshake, the frame header, the start of a join and the failure notice are the same in every
 * wire version, so that ranks of different releases can be told so. */
#ifndef COMM_CONTROL_SOCKET_WIRE_H
#define COMM_CONTROL_SOCKET_WIRE_H

#include "base/error.h"
#include "base/journal.h"
#include "base/roster.h"
#include "control/rendezvous/batch_job.h"
#include "control/socket/endpoint.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs travel as they lie in memory");

/* Raised by any change to what ranks exchange, on the data path too. */
enum { WIRE_VERSION = 3 };

/* ---- The handshake: challenge from the listener, hello from the dialer, the listener's proof.
 * A stranger learns nothing from it, since the listener proves itself last. ---- */

#define AUTH_MAGIC 0x0a6d6d6f6362696cULL /* "libcomm\n" */

struct challenge {
    uint64_t magic, name, nonce;
};

enum purpose {
    PURPOSE_JOIN,       /* a rank to the rendezvous */
    PURPOSE_CALLBACK,   /* the rendezvous calls back */
    PURPOSE_NEIGHBOUR,  /* to the rank 2^tag further on */
    PURPOSE_RING,       /* to the next rank that has not left */
    PURPOSE_PROBE,      /* to ask what a rank is doing; may end without a word */
    PURPOSE_SOCKET,     /* for a transport */
    PURPOSE_DESCRIPTOR, /* to fetch the descriptor offered under the tag */
    PURPOSE_PING,       /* to see that a rank is there; it hangs up */
    PURPOSE_CONSENSUS,  /* for one question of a shrink */
    PURPOSE_STATUS,     /* from an observer, who proves a secret that is good for nothing else */
};

struct greeting {
    uint32_t purpose;
    int32_t rank;
    uint64_t tag;
};

struct hello {
    struct greeting greeting;
    uint64_t nonce, mac;
};

enum auth_side { AUTH_CONNECTOR, AUTH_LISTENER };

uint64_t auth_mac(struct auth_key key, enum auth_side side, const struct challenge *challenge,
                  const struct hello *hello);

static inline struct auth_key auth_observer_secret(struct auth_key secret) {
    return auth_derive_key(secret, "status", sizeof "status");
}

/* ---- Messages ---- */

enum message_type {
    MESSAGE_JOIN,
    MESSAGE_FAILURE,  /* notice: the communicator has failed */
    MESSAGE_HOLD,     /* the verdict will come on this connection */
    MESSAGE_CALLBACK, /* the verdict will come on a new one */
    MESSAGE_START,    /* neighbours: all ranks have come */
    MESSAGE_DATA,    /* of any length: one round's parts, a council's paper, or a status question or
                          answer */
    MESSAGE_LOSS,    /* notice: a rank is gone, but running operations may yet finish */
    MESSAGE_QUERY,   /* status */
    MESSAGE_ANSWER,  /* status */
    MESSAGE_GOODBYE, /* status */
    MESSAGE_CLAIM,
    MESSAGE_RETRY,    /* the rendezvous has no meeting for this rank at present */
    MESSAGE_LEFT_OUT, /* the sender has shrunk without this rank */
    MESSAGE_CAUSE,
    MESSAGE_TYPES
};

enum {
    WIRE_TEXT_BYTES = 1024,
    WIRE_MAX_BYTES = 1 << 16,
    WIRE_MAX_DATA_BYTES = 1 << 30,
    PROGRESS_HISTORY = 32
};

struct frame_header {
    uint32_t type, bytes;
};

struct join_request {
    uint32_t version;
    int32_t rank, nranks;
    int32_t result; /* if this is a failure, `text` says why, and the numbers may be wrong */
    uint64_t process;
    int64_t patience_ms; /* what is left of the rank's timeout; zero for ever */
    struct endpoint endpoint;
    struct id_stamp stamp, caller;        /* these and the next two only under COMM_ID */
    uint32_t origin, has_turn;            /* as its booking says */
    char batch_job[BATCH_JOB_NAME_BYTES]; /* empty if unknown, or if COMM_SECRET is set */
    char text[WIRE_TEXT_BYTES];
};

/* The result of a loss is COMM_ERROR_REMOTE if the rank has ended, COMM_ERROR_TIMEOUT if it is
 * silent, and COMM_ERROR_ABORTED if it has only revoked the communicator. */
struct notice {
    int32_t result, rank;
    char text[WIRE_TEXT_BYTES];
};

struct progress_report {
    struct journal_entry recent[PROGRESS_HISTORY]; /* the latest collective first */
    struct journal_entry previous_latest; /* the latest that it heard of from `previous_rank` */
    uint64_t waits[WAIT_KINDS];
    uint32_t gathers; /* calls of bootstrap_all_gather begun */
    int32_t previous_rank;
};

/* "I will report this stall." Of the claims of one round, the lowest rank's holds. */
struct stall_claim {
    uint64_t round;
    uint64_t sequence; /* of the stalled collective, or zero */
    int32_t rank;
    uint32_t is_timeout;
};

/* The first thing that went wrong in the job, in any communicator. */
struct first_cause {
    uint64_t identity;          /* of that communicator */
    struct actor lost;          /* zeros, or the rank whose loss it is */
    char text[WIRE_TEXT_BYTES]; /* with its legend */
};

struct message {
    enum message_type type;
    const char *body; /* in the buffer that was decoded */
    size_t bytes;
    union {
        struct join_request join;
        struct notice notice;
        struct endpoint neighbours[RANK_BITS];
        struct progress_report status;
        struct stall_claim claim;
        struct first_cause cause;
    };
};

size_t wire_body_bytes(enum message_type type);

/* Reads the message at the start of `input`: COMM_IN_PROGRESS if it is not whole yet, an error if
 * it is not valid. Texts come out terminated and printable. */
comm_result_t wire_decode(struct message *message, const char *input, size_t bytes);

#endif
