/* What a process tells an observer. A question is 8 bytes: zero for the process's report, or a
 * communicator's identity for its register. Asking changes nothing. */
#ifndef COMM_CONTROL_STATUS_REPORT_H
#define COMM_CONTROL_STATUS_REPORT_H

#include "control/socket/wire.h"
#include <string.h>
#include <sys/un.h>

/* Of an abstract unix socket, which ends in the process's token and its id. */
#define REPORT_SOCKET_PREFIX "libcomm-status-"

static inline socklen_t report_address_bytes(const struct sockaddr_un *address) {
    return sizeof address->sun_family + 1 + strlen(address->sun_path + 1);
}

/* One more kind of wait than the journal has. */
enum { WAIT_GATHER = WAIT_KINDS, REPORT_WAIT_KINDS };

/* The start of a report. The ranks' own follow, and then those of their links in the same order. */
struct process_report {
    uint32_t version; /* WIRE_VERSION */
    uint32_t rank_count, link_count, padding;
    char cause[WIRE_TEXT_BYTES]; /* empty, or the first thing that has gone wrong in the job */
};

/* The process's rank in one communicator. */
struct rank_report {
    uint64_t identity;
    struct actor actor;
    char label[LABEL_BYTES];
    int32_t rank, nranks;
    int32_t failure;
    int32_t lost; /* NO_RANK, or the first rank to die or be cut off */
    char failure_text[WIRE_TEXT_BYTES / 2];

    struct journal_entry latest;
    uint64_t waits[REPORT_WAIT_KINDS]; /* as in the journal */
    uint32_t gathers;
    uint32_t is_held_up;   /* it has called a collective that has not started */
    uint32_t gpu_permille; /* that its waiting kernels hold */
    uint32_t link_count;
    float latest_s, idle_s; /* since its latest collective started, and since any sign of work */

    /* Over the recent past. */
    float window_s, waited_s;
    uint32_t collectives, transfers;
    uint32_t period; /* zero, or after how many collectives they repeat */
};

/* All links in one direction between two ranks, from the end that times them. */
struct link_report {
    int32_t peer, is_sending;
    char transport[16];
    float bytes_s; /* over the recent past */
    float speed;   /* in bytes a second while a long slot is on its way; zero if unknown */
};

/* The start of a register. An entry for each rank follows. */
struct member_list_head {
    struct auth_key secret; /* the observers' */
    uint64_t nranks;
};

struct member_list_entry {
    struct actor actor;
    struct endpoint endpoint;
};

#endif
