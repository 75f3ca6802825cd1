/* Reads the journal, compares it with other ranks', and fails operations that cannot end well. */
#include "base/system.h"
#include "control/control.h"
#include "control/describe.h"
#include <sys/param.h>

enum {
    COMPARE_MS = 400,   /* how often a busy rank shows its history to the next */
    SUSPICION_MS = 300, /* a wait this long is looked into */
    PROBE_MS = 2000,    /* a probe is kept this long after the wait that it was for */
    HOPELESS_TICKS = 8,
    IN_FLIGHT_MS =
        15000, /* data that a plug-in has taken from a rank may outlast it by an outage */
};

static bool unpack(struct journal_entry entry, struct operation *operation) {
    return journal_unpack_entry(entry, operation) && operation->sequence;
}

static bool find_own(const struct bootstrap *peers, uint64_t sequence, struct operation *own) {
    return unpack(journal_load_entry(&peers->owner.journal->started[sequence % JOURNAL_DEPTH]),
                  own) &&
           own->sequence == sequence;
}

void watchdog_find_latest(struct bootstrap *peers) {
    struct operation latest = journal_latest(peers->owner.journal);
    if (latest.sequence > peers->watchdog.latest.sequence) peers->watchdog.latest = latest;
}

void watchdog_fill_status(struct bootstrap *peers, struct progress_report *status) {
    watchdog_find_latest(peers);
    *status = (struct progress_report){.gathers = peers->gather.count,
                                       .previous_rank = control_next_present(peers, -1)};
    status->previous_latest =
        journal_pack_operation(&peers->sightings[status->previous_rank].latest);
    struct operation own;
    for (uint64_t age = 0; age < PROGRESS_HISTORY; age++)
        if (find_own(peers, peers->watchdog.latest.sequence - age, &own))
            status->recent[age] = journal_pack_operation(&own);
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        status->waits[kind] = journal_load(&peers->owner.journal->waits[kind]);
}

/* Oldest first: the first difference is the cause of the later ones. */
static void compare_histories(struct bootstrap *peers, const struct tie *tie) {
    struct operation mine, theirs;
    for (int age = PROGRESS_HISTORY - 1; age >= 0; age--) {
        if (unpack(tie->status.recent[age], &theirs) && find_own(peers, theirs.sequence, &mine) &&
            !operations_agree(&mine, &theirs)) {
            describe_mismatch(peers->rank, &mine, tie->peer, &theirs);
            control_fail(peers, COMM_ERROR_USAGE);
            return;
        }
    }
}

static void note_progress(struct sighting *sighting, struct journal_entry entry) {
    struct operation operation;
    if (unpack(entry, &operation) && operation.sequence > sighting->latest.sequence)
        sighting->latest = operation;
}

void watchdog_hear_status(struct bootstrap *peers, struct tie *tie, const struct message *message) {
    const struct progress_report *status = &message->status;
    struct sighting *sighting = &peers->sightings[tie->peer];
    tie->status = *status;
    sighting->heard_ms = system_now_ms();
    sighting->gathers = status->gathers;
    for (int kind = 0; kind < WAIT_KINDS; kind++) sighting->waits[kind] = status->waits[kind];
    note_progress(sighting, status->recent[0]);
    if (status->previous_rank >= 0 && status->previous_rank < peers->nranks)
        note_progress(&peers->sightings[status->previous_rank], status->previous_latest);
    if (message->type == MESSAGE_GOODBYE) {
        int *earliest = &peers->watchdog.earliest_leaver;
        sighting->presence = LEFT;
        if (*earliest == NO_RANK ||
            sighting->latest.sequence < peers->sightings[*earliest].latest.sequence)
            *earliest = tie->peer;
    }
    compare_histories(peers, tie);
}

/* Any disagreement shows between some two ranks that are next to each other. */
static void share_history(struct bootstrap *peers, int64_t now_ms) {
    struct watchdog *watchdog = &peers->watchdog;
    if (now_ms < watchdog->compared_ms + COMPARE_MS) return;
    for (const struct tie *tie = peers->ties; tie; tie = tie->next) compare_histories(peers, tie);
    struct tie *next = control_reach(peers, control_next_present(peers, 1), now_ms + PROBE_MS);
    if (next && next->told_sequence != watchdog->latest.sequence) control_query(peers, next);
    watchdog->compared_ms = now_ms;
}

static void explain_fault(struct bootstrap *peers, uint64_t fault, int64_t now_ms) {
    const struct journal *journal = peers->owner.journal;
    if (fault == FAULT_OVERLAP) {
        control_fail(peers,
                     error_set(COMM_ERROR_USAGE,
                               "two operations of one communicator ran at the same time on "
                               "rank %d. Let one thread at a time call it or launch its graphs.",
                               peers->rank));
        return;
    }
    struct operation mine, theirs;
    journal_unpack_entry(journal_load_entry(&journal->fault_mine), &mine);
    journal_unpack_entry(journal_load_entry(&journal->fault_theirs), &theirs);
    /* A slot's number is its link's, cut short. */
    if (operations_agree(&mine, &peers->watchdog.latest)) mine = peers->watchdog.latest;
    int peer = (int)(journal_load(&journal->fault_peer) % peers->nranks);
    /* The slot may be from an earlier or later call of the peer's, which its history would show. */
    int64_t *seen_ms = &peers->watchdog.fault_seen_ms;
    struct tie *tie = control_reach(peers, peer, now_ms + PROBE_MS);
    if (!*seen_ms) *seen_ms = now_ms;
    if (tie && mine.kind != KIND_TRANSFER && now_ms < *seen_ms + SUSPICION_MS) {
        control_query(peers, tie);
        return;
    }
    describe_mismatch(peers->rank, &mine, peer, &theirs);
    control_fail(peers, COMM_ERROR_USAGE);
}

static void fail_for_leaver(struct bootstrap *peers, const struct wait *wait, int leaver) {
    char waiting[ERROR_MESSAGE_BYTES / 4] = "", progress[ERROR_MESSAGE_BYTES / 4] = "";
    stall_describe_wait(peers, wait, waiting, sizeof waiting);
    bool has_left = peers->sightings[leaver].presence == LEFT;
    if (has_left) stall_describe_progress(peers, leaver, progress, sizeof progress);
    control_fail(
        peers, error_set(COMM_ERROR_REMOTE,
                         "rank %d destroyed the communicator or left (%s), but rank %d still needs "
                         "it for %s",
                         leaver, has_left ? progress : "or died", peers->rank, waiting));
}

/* `is_live` says that the engine has looked again since the last tick: an old record proves
 * nothing, for the engine may not have been running. */
static void check_wait(struct bootstrap *peers, const struct wait *wait, bool is_live,
                       int64_t now_ms) {
    struct watchdog *watchdog = &peers->watchdog;
    int *ticks = &watchdog->hopeless_ticks[wait->kind], leaver = watchdog->earliest_leaver;
    bool is_present = peers->sightings[wait->peer].presence == PRESENT;
    if (wait->ms && wait->kind == WAIT_COLLECTIVE && leaver != NO_RANK &&
        peers->sightings[leaver].latest.sequence < watchdog->latest.sequence) {
        fail_for_leaver(peers, wait, leaver);
    } else if (wait->ms < (is_present ? SUSPICION_MS : 1)) {
        *ticks = 0;
    } else if (is_present) {
        struct tie *tie = control_reach(peers, wait->peer, now_ms + PROBE_MS);
        if (tie && tie->told_sequence != watchdog->latest.sequence) control_query(peers, tie);
    } else if (is_live && ++*ticks >= HOPELESS_TICKS) {
        if (!peers->data_trails || wait->ms >= IN_FLIGHT_MS)
            fail_for_leaver(peers, wait, wait->peer);
    }
}

/* Programs often exit without destroying, so operations get time to finish, unless they are plainly
 * waiting for the rank that is gone. */
static void check_loss(struct bootstrap *peers, const struct wait waits[], int64_t now_ms) {
    bool is_needed = waits[WAIT_GATHER].ms >= SUSPICION_MS;
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        is_needed |= waits[kind].ms >= SUSPICION_MS && waits[kind].peer == peers->loss.rank;
    if (now_ms >= peers->loss_ms + (is_needed ? SUSPICION_MS : LOSS_GRACE_MS))
        control_fail(peers, error_set(COMM_ERROR_REMOTE, "%s", peers->loss.text));
}

/* A GPU goes on counting while its process is stopped, and the control thread's clock does not. */
static int64_t time_waited(struct watchdog *watchdog, int kind, uint64_t word, int64_t now_ms) {
    int64_t ms = (int64_t)journal_wait_ms(word), *began_ms = &watchdog->wait_began_ms[kind];
    if (ms == 0) return 0;
    watchdog->busy_ms = now_ms;
    if (journal_wait_ms(watchdog->waits[kind]) == 0)
        *began_ms = now_ms - MIN(ms, IDLE_TICK_MS + JOURNAL_WAIT_THRESHOLD_MS);
    return MIN(ms, now_ms - *began_ms);
}

void bootstrap_expect_trailing_data(struct bootstrap *peers) {
    pthread_mutex_lock(&peers->lock);
    peers->data_trails = true;
    pthread_mutex_unlock(&peers->lock);
}

void watchdog_tick(struct bootstrap *peers, int64_t now_ms) {
    const struct journal *journal = peers->owner.journal;
    const struct gather *gather = &peers->gather;
    uint64_t fault = journal_load(&journal->fault), before = peers->watchdog.latest.sequence;
    watchdog_find_latest(peers);
    ledger_tick(peers, now_ms);
    if (fault != FAULT_NONE || peers->watchdog.latest.sequence != before)
        peers->watchdog.busy_ms = now_ms;
    if (fault != FAULT_NONE) {
        explain_fault(peers, fault, now_ms);
        return;
    }
    struct wait waits[WAIT_GATHER + 1] = {0}, *longest = &waits[WAIT_GATHER];
    if (gather->is_running)
        *longest = (struct wait){WAIT_GATHER, peers->ahead[gather->level]->peer,
                                 now_ms - gather->started_ms};
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        uint64_t word = journal_load(&journal->waits[kind]);
        waits[kind] = (struct wait){kind, journal_wait_peer(word) % peers->nranks,
                                    time_waited(&peers->watchdog, kind, word, now_ms)};
        if (waits[kind].ms > longest->ms) longest = &waits[kind];
        if (!peers->loss.result)
            check_wait(peers, &waits[kind], word != peers->watchdog.waits[kind], now_ms);
        peers->watchdog.waits[kind] = word;
    }
    if (peers->loss.result) {
        check_loss(peers, waits, now_ms);
    } else {
        share_history(peers, now_ms);
        stall_tick(peers, longest, now_ms);
    }
}
