/* The answers that a process's status server gives to a client.
 *
 * A request is 8 bytes. Zero asks for the process's report, and a communicator's hash asks for
 * its member list. No request changes anything. */
#ifndef COMM_CONTROL_STATUS_REPORT_H
#define COMM_CONTROL_STATUS_REPORT_H

#include "control/socket/wire.h"
#include <string.h>
#include <sys/un.h>

/* The name of the server's abstract unix socket is this, the process's token, a dash and its pid.
 */
#define REPORT_SOCKET_PREFIX "libcomm-status-"

static inline socklen_t report_address_bytes(const struct sockaddr_un *address) {
    return sizeof address->sun_family + 1 + strlen(address->sun_path + 1);
}

/* Beside the journal's kinds of wait, there are those of the control plane. */
enum {
    WAIT_GATHER = WAIT_KINDS,
    WAIT_MEMBERSHIP, /* This is in a shrink or a grow. A rank names itself if it knows no other. */
    WAIT_INIT,       /* The communicator's ranks have not met yet. */
    REPORT_WAIT_KINDS
};

static inline bool wait_is_for_peer(int kind) {
    return kind > WAIT_COLLECTIVE && kind < WAIT_KINDS;
}

enum { REPORT_SAMPLES = 32, REPORT_NAN_BYTES = 192 };

/* The rank has waited for `waited_s` of the last `ago_s` seconds. */
struct wait_sample {
    float ago_s, waited_s;
};

/* The start of a report. The rank reports follow, and then their link reports in the same order. */
struct process_report {
    uint32_t version; /* This is WIRE_VERSION. */
    uint32_t rank_count, link_count, padding;
    char cause[WIRE_TEXT_BYTES]; /* This is the first thing that went wrong in the job, if any. */
};

/* The process's rank in one communicator. With a WAIT_INIT, the rest after `waits` is zeros. */
struct rank_report {
    uint64_t comm_hash;
    uint64_t transfer_peers; /* This is as in the journal. */
    struct rank_identity identity;
    char label[LABEL_BYTES];
    int32_t rank, nranks;
    int32_t failure;
    int32_t lost; /* This is the first rank that died or was cut off, or NO_RANK. */
    /* This is the failure. In init it lists the absent ranks, if the process has made the id. */
    char text[ERROR_MESSAGE_BYTES];

    struct journal_entry latest;
    struct relayed_progress previous;  /* This is of the rank before, which may be stopped. */
    uint64_t waits[REPORT_WAIT_KINDS]; /* These are packed as in the journal. */
    uint32_t gathers;      /* The rank has begun this many all-gathers of the control plane. */
    uint32_t is_held_up;   /* The rank has called a collective that has not started. */
    uint32_t gpu_permille; /* Its waiting kernels hold this share of the GPU. */
    uint32_t link_count;
    float latest_s;   /* Its latest collective started this long ago. */
    float transfer_s; /* It last called a send or a receive this long ago. */
    float idle_s;     /* It last showed any sign of work this long ago. */

    char nan[REPORT_NAN_BYTES]; /* This says where the rank had the job's first NaN, if it had. */

    float age_s;
    float trouble_s;    /* It failed or lost a rank this long ago. Zero if it has not. */
    uint8_t is_blocked; /* An operation waits, which after a failure holds its stream. */
    uint8_t is_closed;  /* A rank has aborted or revoked it, and no operation has failed by that. */
    uint8_t is_replaced; /* It has been shrunk or grown, and not been used since. */
    uint8_t is_growing;  /* Its WAIT_MEMBERSHIP is that of a grow. */

    float usual_wait_s; /* Waits of this length come again and again. */
    float gap_s;        /* So may times of this length in which no operation starts or ends. */

    /* The rest covers the last `window_s` seconds. */
    float window_s, waited_s;
    uint32_t has_paused; /* The window was begun anew after a pause, such as for a checkpoint. */
    uint32_t collectives, transfers;
    uint32_t period; /* The calls repeat after this many collectives. Zero if they do not. */
    struct wait_sample
        samples[REPORT_SAMPLES]; /* The latest is first, and unused ones are zeros. */
};

/* All links in one direction between two ranks, as reported by the end that times them. */
struct link_report {
    int32_t peer, is_sending;
    char transport[16];
    float bytes_s; /* This is the average rate over the rank's window. */
    float speed;   /* This is the rate while a long slot is on its way, or zero if unknown. */
};

/* The start of a member list. An entry for each rank follows. */
struct member_list_head {
    struct auth_key secret; /* This is the observers' secret. */
    uint64_t nranks;
};

struct member_list_entry {
    struct rank_identity identity;
    struct endpoint endpoint;
};

#endif
