#include "control/status/watchdog.h"
#include "base/moe_fault.h"
#include "base/system.h"
#include "control/describe.h"
#include "control/status/moe_fault.h"
#include <sys/param.h>

enum {
    COMPARE_MS = 400,   /* A busy rank sends its latest collectives to the next rank this often. */
    SUSPICION_MS = 300, /* A wait that lasts this long is looked into. */
    PROBE_MS = 2000,    /* A probe is kept for this long after it was last needed. */
    HOPELESS_TICKS = 8, /* A wait for a rank that has left fails after this many ticks. */
    /* Data that a plug-in has taken from a rank may arrive a whole outage after that rank left. */
    IN_FLIGHT_MS = 15000,
};

/* What the watchdog remembers of one kind of wait. */
struct wait_history {
    uint64_t word;      /* The journal held this at the last tick. */
    int64_t began_ms;   /* The wait began at this time, by the control thread's clock. */
    int hopeless_ticks; /* The engine has waited for a rank that has left in this many ticks. */
};

struct watchdog {
    struct watchdog_inputs uses;
    struct wait_history waits[WAIT_KINDS];
    int64_t compared_ms, fault_seen_ms, busy_ms;
    bool expects_trailing_data; /* A rank may leave before all that it has sent has arrived. */
};

comm_result_t watchdog_create(struct watchdog **created, struct watchdog_inputs inputs) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    (*created)->uses = inputs;
    return COMM_SUCCESS;
}

void watchdog_free(struct watchdog *watchdog) { free(watchdog); }

int64_t watchdog_busy_ms(const struct watchdog *watchdog) { return watchdog->busy_ms; }

void watchdog_expect_trailing_data(struct watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->uses.context->lock);
    watchdog->expects_trailing_data = true;
    pthread_mutex_unlock(&watchdog->uses.context->lock);
}

/* If any ranks disagree, then some two that are next to each other in the ring disagree. */
static void compare_with_next(struct watchdog *watchdog, int64_t now_ms) {
    const struct watchdog_inputs *uses = &watchdog->uses;
    if (now_ms < watchdog->compared_ms + COMPARE_MS) return;
    progress_compare_all(uses->progress);
    progress_update_peer(uses->progress, mesh_next_present(uses->mesh, 1), now_ms + PROBE_MS);
    watchdog->compared_ms = now_ms;
}

/* Merged calls start together, so the one at fault may be any of the latest launch. */
static void find_in_journal(const struct journal *journal, uint64_t latest,
                            struct operation *call) {
    uint64_t calls = MIN(journal_load(&journal->largest_launch), MIN(latest, JOURNAL_DEPTH));
    for (uint64_t age = 0; age < calls; age++) {
        struct operation entered;
        if (journal_unpack_entry(
                journal_load_entry(&journal->started[(latest - age) % JOURNAL_DEPTH]), &entered) &&
            operations_agree(call, &entered)) {
            *call = entered;
            return;
        }
    }
}

static void explain_fault(struct watchdog *watchdog, uint64_t fault, int64_t now_ms) {
    const struct watchdog_inputs *uses = &watchdog->uses;
    const struct journal *journal = uses->context->journal;
    if (fault == FAULT_MOE) {
        failures_raise(uses->failures, moe_fault_describe(journal, uses->context->rank));
        return;
    }
    if (fault == FAULT_OVERLAP) {
        failures_raise(uses->failures,
                       error_set(COMM_ERROR_USAGE,
                                 "two operations of one communicator ran at the same time on "
                                 "rank %d. Let one thread at a time call it or launch its graphs.",
                                 uses->context->rank));
        return;
    }
    struct operation mine, theirs;
    journal_unpack_entry(journal_load_entry(&journal->fault_mine), &mine);
    journal_unpack_entry(journal_load_entry(&journal->fault_theirs), &theirs);
    /* A slot carries only the low bits of its link's count, so the journal's number is better. */
    find_in_journal(journal, progress_latest(uses->progress)->sequence, &mine);
    int peer = (int)(journal_load(&journal->fault_peer) % uses->context->nranks);
    /* The slot may come from an earlier or a later call of the peer's. Its report would show that.
     */
    struct peer_connection *link = mesh_reach(uses->mesh, peer, now_ms + PROBE_MS);
    if (!watchdog->fault_seen_ms) watchdog->fault_seen_ms = now_ms;
    if (link && mine.kind != KIND_TRANSFER && now_ms < watchdog->fault_seen_ms + SUSPICION_MS) {
        progress_query(uses->progress, link);
        return;
    }
    describe_mismatch(uses->context->rank, &mine, peer, &theirs);
    failures_raise(uses->failures, COMM_ERROR_USAGE);
}

static void fail_for_leaver(const struct watchdog_inputs *uses, const struct wait *wait,
                            int leaver) {
    char waiting[ERROR_MESSAGE_BYTES / 4] = "", progress[ERROR_MESSAGE_BYTES / 4] = "";
    stall_describe_wait(wait, progress_latest(uses->progress), waiting, sizeof waiting);
    bool has_left = mesh_presence(uses->mesh, leaver) == PEER_LEFT;
    if (has_left)
        stall_describe_progress(progress_of_rank(uses->progress, leaver), progress,
                                sizeof progress);
    failures_raise(
        uses->failures,
        error_set(COMM_ERROR_REMOTE,
                  "rank %d destroyed the communicator or left (%s), but rank %d still needs "
                  "it for %s",
                  leaver, has_left ? progress : "or died", uses->context->rank, waiting));
}

/* In a group of several communicators, an MoE operation may follow the group's sends and receives
 * while its collectives run. So only a rank that waits for nothing else has left one out. */
static bool waits_only_in_collective(const struct progress_report *report) {
    return journal_wait_ms(report->waits[WAIT_COLLECTIVE]) >= SUSPICION_MS &&
           !(report->waits[WAIT_SEND] | report->waits[WAIT_RECEIVE] | report->waits[WAIT_SIGNAL]);
}

/* MoE operations have no numbers among the collectives. Two ranks disagree on their order if
 * one is ahead in those, and the other in the collectives. A report that shows this may be old. */
static void compare_order(const struct watchdog_inputs *uses, int peer, int64_t now_ms) {
    uint64_t position = journal_load(&uses->context->journal->moe_position);
    struct peer_connection *link =
        position ? mesh_reach(uses->mesh, peer, now_ms + PROBE_MS) : NULL;
    if (!link || moe_phases(link->report.moe_position) >= moe_phases(position)) return;
    struct operation theirs;
    if (waits_only_in_collective(&link->report) &&
        journal_unpack_entry(link->report.recent[0], &theirs) &&
        theirs.sequence > progress_refresh(uses->progress)->sequence)
        failures_raise(uses->failures,
                       moe_fault_describe_order(uses->context->rank, position, peer, &theirs));
    else
        progress_query(uses->progress, link);
}

/* `is_live` says that the engine has updated the wait since the last tick. An old record proves
 * nothing, because the engine may not have been running. */
static void check_wait(struct watchdog *watchdog, const struct wait *wait, bool is_live,
                       int64_t now_ms) {
    const struct watchdog_inputs *uses = &watchdog->uses;
    int *ticks = &watchdog->waits[wait->kind].hopeless_ticks;
    int leaver = progress_earliest_leaver(uses->progress);
    bool is_present = mesh_presence(uses->mesh, wait->peer) == PEER_PRESENT;
    if (wait->ms && wait->kind == WAIT_COLLECTIVE && leaver != NO_RANK &&
        progress_of_rank(uses->progress, leaver)->latest.sequence <
            progress_latest(uses->progress)->sequence) {
        fail_for_leaver(uses, wait, leaver);
    } else if (wait->ms < (is_present ? SUSPICION_MS : 1)) {
        *ticks = 0;
    } else if (is_present) {
        progress_update_peer(uses->progress, wait->peer, now_ms + PROBE_MS);
        if (wait->kind == WAIT_SIGNAL) compare_order(uses, wait->peer, now_ms);
    } else if (is_live && ++*ticks >= HOPELESS_TICKS) {
        if (!watchdog->expects_trailing_data || wait->ms >= IN_FLIGHT_MS)
            fail_for_leaver(uses, wait, wait->peer);
    }
}

/* Programs often exit without destroying the communicator. So operations get time to finish, unless
 * they are plainly waiting for the lost rank. */
static void check_loss(const struct watchdog_inputs *uses, const struct wait waits[],
                       int64_t now_ms) {
    const struct notice *loss = losses_first(uses->losses);
    bool is_needed = waits[WAIT_GATHER].ms >= SUSPICION_MS;
    bool is_waiting = waits[WAIT_GATHER].ms;
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        is_needed |= waits[kind].ms >= SUSPICION_MS && waits[kind].peer == loss->rank;
        is_waiting |= waits[kind].ms != 0;
    }
    if (now_ms < losses_first_ms(uses->losses) + (is_needed ? SUSPICION_MS : LOSS_GRACE_MS)) return;
    /* A death has been noted as a cause already. An abort is one only if it breaks an operation. */
    bool is_cause = is_waiting && losses_first_is_deliberate(uses->losses);
    (is_cause ? failures_raise : failures_spread)(uses->failures,
                                                  error_set(COMM_ERROR_REMOTE, "%s", loss->text));
}

/* A GPU goes on counting while its process is stopped. The control thread's clock does not, so the
 * smaller of the two times counts. */
static int64_t time_waited(struct watchdog *watchdog, int kind, uint64_t word, int64_t now_ms) {
    struct wait_history *history = &watchdog->waits[kind];
    int64_t ms = (int64_t)journal_wait_ms(word);
    if (ms == 0) return 0;
    watchdog->busy_ms = now_ms;
    if (journal_wait_ms(history->word) == 0)
        history->began_ms = now_ms - MIN(ms, IDLE_TICK_MS + JOURNAL_WAIT_THRESHOLD_MS);
    return MIN(ms, now_ms - history->began_ms);
}

void watchdog_tick(struct watchdog *watchdog, int64_t now_ms) {
    const struct watchdog_inputs *uses = &watchdog->uses;
    const struct journal *journal = uses->context->journal;
    uint64_t fault = journal_load(&journal->fault),
             before = progress_latest(uses->progress)->sequence;
    if (progress_refresh(uses->progress)->sequence != before || fault != FAULT_NONE)
        watchdog->busy_ms = now_ms;
    if (fault != FAULT_NONE) {
        explain_fault(watchdog, fault, now_ms);
        return;
    }
    struct wait waits[WAIT_GATHER + 1] = {0}, *longest = &waits[WAIT_GATHER];
    int awaited = gather_awaited_rank(uses->gather);
    if (awaited != NO_RANK)
        *longest = (struct wait){WAIT_GATHER, awaited, now_ms - gather_started_ms(uses->gather)};
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        uint64_t word = journal_load(&journal->waits[kind]);
        waits[kind] = (struct wait){kind, journal_wait_peer(word) % uses->context->nranks,
                                    time_waited(watchdog, kind, word, now_ms)};
        if (waits[kind].ms > longest->ms) longest = &waits[kind];
        if (!losses_first(uses->losses))
            check_wait(watchdog, &waits[kind], word != watchdog->waits[kind].word, now_ms);
        watchdog->waits[kind].word = word;
    }
    if (losses_first(uses->losses)) {
        check_loss(uses, waits, now_ms);
    } else {
        compare_with_next(watchdog, now_ms);
        stall_tick(uses->stall, longest, now_ms);
    }
}
