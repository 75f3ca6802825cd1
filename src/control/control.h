/* The state of one rank's control plane, shared by the files of this directory.
 *
 * Each rank is tied to the ranks 1, 2, 4... before and after it. These ties carry all-gathers in
 * O(log n) rounds and flood bad news, and the end of one without a goodbye is a death. As ranks
 * leave, each ties to the next that remains, so that the rest stay connected. A tie that is reset
 * or falls silent has not ended: it is dialed again.
 *
 * The control thread holds `lock` for each step. */
#ifndef COMM_CONTROL_CONTROL_H
#define COMM_CONTROL_CONTROL_H

#include "control/bootstrap.h"
#include "control/dial.h"
#include "control/loop.h"
#include "control/socket/connection.h"
#include "control/socket/listener.h"
#include "control/status/report.h"
#include "control/status/root_cause_thread.h"
#include <pthread.h>

enum {
    TICK_MS = 50,
    IDLE_TICK_MS = 200,   /* while no operation has started or waited for a while */
    LOSS_GRACE_MS = 1000, /* the longest that operations may go on after a rank is lost */
    /* A peer that refuses has most likely failed or died, and word of that says more. */
    EXPLANATION_MS = LOSS_GRACE_MS + 200,
};

#define INTERFACE_ADVICE "Set COMM_SOCKET_IFNAME to an interface that the hosts share."

struct tie {
    struct tie *next;
    struct connection connection;
    int peer, level; /* the second of a neighbour */
    enum purpose purpose;
    bool is_outgoing;
    bool is_finished; /* its end has been dealt with */
    bool has_spoken, owes_answer, told_loss, told_last_words;
    uint64_t told_sequence;        /* of this rank's latest collective, in the last status sent */
    int64_t expires_ms;            /* of a probe that this rank dialed */
    struct progress_report status; /* the peer's latest */
    struct buffer parts;           /* whole gather frames that have not been used yet */
};

enum presence { PRESENT, LEFT, GONE /* whether it left or died is not known */ };

enum loss { LOSS_NONE, LOSS_ENDED, LOSS_UNSURE /* it may live on beyond an outage */ };

/* What this rank last heard of another. */
struct sighting {
    enum presence presence;
    enum loss loss;
    bool is_agreed_lost;
    uint32_t gathers;
    int64_t heard_ms, asked_ms;
    struct operation latest;
    uint64_t waits[WAIT_KINDS];
};

/* How sockets for transports come and go between this rank and another. */
struct approach {
    struct paths *paths;        /* once they have been asked for */
    struct handover *handovers; /* oldest first */
    _Atomic uint32_t news;
    struct meter *meter; /* or NULL */
};

struct gather {
    char *all;
    size_t bytes;
    bool is_running, has_sent;
    int level;
    uint32_t count;
    int64_t started_ms;
};

struct wait {
    int kind, peer;
    int64_t ms; /* zero if there is none */
};

struct watchdog {
    struct operation latest;
    int64_t compared_ms, fault_seen_ms, busy_ms;
    uint64_t waits[WAIT_KINDS];
    int64_t wait_began_ms[WAIT_KINDS];
    int hopeless_ticks[WAIT_KINDS];
    int earliest_leaver; /* the rank that left with the fewest collectives done, or NO_RANK */
};

struct stall {
    struct stall_claim claim; /* the one that holds */
    int64_t claimed_ms, longest_ms;
    bool is_reported, is_counting;
    int asked, settled; /* the ranks below these have been asked, and have answered or will not */
    struct root_cause_thread *search; /* NULL, or of the claim that this rank is counting for */
};

/* Counts since init. */
struct tally {
    int64_t ms;
    uint64_t waited_us, collectives, transfers;
};

struct ledger {
    struct tally seen,
        tallies[2]; /* the latest, and two earlier ones: the older begins the window */
    int64_t opened_ms, started_ms, active_ms;
    struct meter *meters;
};

struct bootstrap {
    struct bootstrap_owner owner;
    int rank, nranks, levels;
    uint64_t process;
    struct auth_key secret;
    struct interfaces interfaces;
    struct endpoint *endpoints;
    bool knows_endpoints;
    bool is_host; /* it has called rendezvous_server_acquire */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct loop_member member;
    bool has_desk, has_started, has_ended;
    int64_t leave_by_ms, ticked_ms;

    struct listener *listener;
    struct connection call_back; /* from the rendezvous */
    struct tie *ties;
    struct tie *ahead[RANK_BITS], *behind[RANK_BITS]; /* by 2^level; these stay when they end */
    struct sighting *sightings;
    struct approach *approaches;
    struct handover *dialing; /* those of all approaches that are under way */
    uint32_t tries;           /* calls of bootstrap_dial_path */
    void (*ring_bell)(void *context, int peer);
    void *bell_context;
    struct descriptor_offer *offers;

    struct notice loss;    /* the first */
    struct notice finding; /* a failure whose words hold for every rank */
    int64_t loss_ms, failed_ms;
    struct gather gather;
    struct watchdog watchdog;
    struct stall stall;
    struct ledger ledger;
    uint32_t told_cause;

    bool data_trails; /* a rank may leave before all that it has sent has arrived */
    bool is_revoked, has_agreed;
    bool skips_release_delay; /* a failure releases the streams at once */
    bool has_reported_hold;
    bool saw_silence;    /* some rank has been cut off for longer than the outage limit */
    bool is_left_out;    /* other ranks have shrunk without this one */
    bool had_other_list; /* its latest shrink ended because another rank's list differed */
    int spread_losses;
    struct paxos *paxos; /* during a shrink */
    struct paxos_series *all_series;
    struct call *errands;
};

static inline bool control_has_failed(const struct bootstrap *peers) {
    return failure_result(peers->owner.failure) != COMM_SUCCESS;
}

static inline int64_t control_patience_ms(const struct bootstrap *peers) {
    return dial_patience_ms(peers->owner.settings->outage_limit_ms);
}

/* ---- arrival.c ---- */

/* Tells the rendezvous of this rank and blocks for its verdict. */
comm_result_t rendezvous_client_join(struct bootstrap *peers, struct unique_id *unique_id,
                                     struct join_request *join,
                                     struct endpoint neighbours[RANK_BITS]);

/* ---- assembly.c ---- */

void assembly_free(struct bootstrap *peers);

/* ---- causes.c ---- */

/* Something has gone wrong in this communicator. `lost_rank` is NO_RANK unless it is a loss. */
void causes_note(struct bootstrap *peers, const char *text, int lost_rank);
void causes_hear(struct bootstrap *peers, const struct first_cause *cause);
void causes_tell(struct bootstrap *peers);

/* Adds the first cause to the pending message, if it is another. */
void causes_explain(const struct bootstrap *peers);
const char *causes_text(void);

/* ---- control.c ---- */

/* During a step of `member`: the process's bootstrap after `previous`, or the first; or NULL. */
struct bootstrap *control_next_in_process(const struct loop_member *member,
                                          const struct bootstrap *previous);

listener_admit control_admit;
comm_result_t control_create_ties(struct bootstrap *peers);
comm_result_t control_start(struct bootstrap *peers, const struct endpoint neighbours[RANK_BITS]);
void control_wake(struct bootstrap *peers);
void control_hear(struct bootstrap *peers, struct tie *tie, const struct message *message);
void control_free_ties(struct bootstrap *peers);

/* Fails the communicator with the pending message, which the other ranks get word for word. */
void control_fail(struct bootstrap *peers, comm_result_t result);

/* A tie to `peer` that lasts until `until_ms` at least, dialed if need be; or NULL. */
struct tie *control_reach(struct bootstrap *peers, int peer, int64_t until_ms);

/* Sends this rank's status and asks for the peer's, unless an answer is still owed. */
void control_query(struct bootstrap *peers, struct tie *tie);

/* The nearest rank that has not left, going by `direction`, 1 or -1; at worst this rank. */
int control_next_present(const struct bootstrap *peers, int direction);

void control_flood(struct bootstrap *peers, enum message_type type, const void *body);

/* ---- errands.c ---- */

void errands_admit(struct bootstrap *peers, int socket, const struct greeting *greeting);
void errands_step(struct bootstrap *peers, int64_t now_ms);
void errands_watch(const struct bootstrap *peers, struct poller *poller);
void errands_free(struct bootstrap *peers);

/* ---- gather.c ---- */

void gather_hear(struct bootstrap *peers, struct tie *tie, const struct message *message);
void gather_step(struct bootstrap *peers);

/* ---- handover.c ---- */

void handover_admit(struct bootstrap *peers, int socket, const struct greeting *greeting);
void handover_step(struct bootstrap *peers);
void handover_watch(const struct bootstrap *peers, struct poller *poller);
void handover_free(struct bootstrap *peers);

/* The paths to a rank whose contact is known; NULL without memory. */
const struct paths *handover_paths(struct bootstrap *peers, int peer);

/* Puts a dial's error into words for the user. */
comm_result_t handover_explain(comm_result_t result, int peer);

/* ---- losses.c ---- */

void losses_note(struct bootstrap *peers, const struct notice *loss);

/* ---- offers.c ---- */

void offers_admit(struct bootstrap *peers, int socket, const struct greeting *greeting);
void offers_free(struct bootstrap *peers);

/* ---- redial.c ---- */

void redial_tie(struct bootstrap *peers, struct tie *tie, int64_t now_ms);

/* When a tie that is CONNECTION_BROKEN next needs redial_tie. */
int64_t redial_due_ms(const struct bootstrap *peers, const struct tie *tie);

/* ---- status/desk.c ---- */

/* Around a bootstrap's time in the loop. */
comm_result_t desk_acquire(void);
void desk_release(void);

/* On the control thread: takes over an observer's socket. */
void desk_admit(int socket);

/* ---- status/ledger.c ---- */

void ledger_tick(struct bootstrap *peers, int64_t now_ms);
comm_result_t ledger_report(struct bootstrap *peers, struct buffer *ranks, struct buffer *links);
void ledger_free(struct bootstrap *peers);

/* ---- watchdog.c ---- */

void watchdog_find_latest(struct bootstrap *peers);
void watchdog_fill_status(struct bootstrap *peers, struct progress_report *status);
void watchdog_hear_status(struct bootstrap *peers, struct tie *tie, const struct message *message);
void watchdog_tick(struct bootstrap *peers, int64_t now_ms);

/* ---- stall.c ---- */

void stall_hear_claim(struct bootstrap *peers, const struct stall_claim *claim);
void stall_tick(struct bootstrap *peers, const struct wait *longest, int64_t now_ms);

/* Asks more ranks, if this one is finding out who is missing. */
void stall_step(struct bootstrap *peers, int64_t now_ms);

/* Appends what this rank is waiting in: "all-reduce #7 of 8 int32", "a send to rank 2". */
void stall_describe_wait(const struct bootstrap *peers, const struct wait *wait, char *text,
                         size_t bytes);

/* Appends what is known of `rank`: "last started all-reduce #6 of 8 int32". */
void stall_describe_progress(const struct bootstrap *peers, int rank, char *text, size_t bytes);

#endif
