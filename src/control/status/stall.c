/* The warning and the timeout for a long wait. One of the waiting ranks claims the report, asks
 * every rank what it is doing, and names those that are missing. It asks each directly, since a
 * stopped rank would pass nothing on. Meanwhile an inquest looks for what they in turn wait for. */
#include "base/log.h"
#include "base/system.h"
#include "control/control.h"
#include "control/describe.h"
#include <sys/param.h>

enum {
    SETTLE_MS = 100, /* for a lower rank's claim to arrive */
    ANSWER_MS = 700,
    PROBE_MS = 200, /* a probe is kept this long after it was last needed */
    CENSUS_MS = 10000,
    MAX_ASKED = 64,
    MAX_NAMED = 6,
};

void stall_describe_wait(const struct bootstrap *peers, const struct wait *wait, char *text,
                         size_t bytes) {
    if (wait->kind == WAIT_COLLECTIVE)
        describe_operation(&peers->watchdog.latest, text, bytes);
    else if (wait->kind == WAIT_GATHER)
        text_append(text, bytes, "init or split");
    else
        text_append(text, bytes, "a %s rank %d",
                    wait->kind == WAIT_SEND ? "send to" : "receive from", wait->peer);
}

void stall_describe_progress(const struct bootstrap *peers, int rank, char *text, size_t bytes) {
    static const char *const verbs[WAIT_KINDS] = {"in it for", "to send to", "to receive from"};
    const struct sighting *sighting = &peers->sightings[rank];
    text_append(text, bytes, sighting->latest.sequence ? "last started " : "no collective yet");
    if (sighting->latest.sequence) describe_operation(&sighting->latest, text, bytes);
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        if (sighting->waits[kind])
            text_append(text, bytes, ", waits %s rank %d", verbs[kind],
                        journal_wait_peer(sighting->waits[kind]));
}

static bool is_silent(const struct bootstrap *peers, int rank) {
    const struct sighting *sighting = &peers->sightings[rank];
    return sighting->presence == PRESENT && sighting->heard_ms < peers->stall.claimed_ms;
}

static bool is_missing(const struct bootstrap *peers, const struct wait *wait, int rank) {
    const struct sighting *sighting = &peers->sightings[rank];
    if (rank == peers->rank) return false;
    if (is_silent(peers, rank)) return true;
    if (wait->kind == WAIT_GATHER) return sighting->gathers < peers->gather.count;
    if (wait->kind != WAIT_COLLECTIVE) return rank == wait->peer;
    return sighting->presence != GONE &&
           sighting->latest.sequence < peers->watchdog.latest.sequence;
}

static void describe_rank(const struct bootstrap *peers, int rank, char *text, size_t bytes) {
    text_append(text, bytes, "rank %d (%s", rank,
                peers->sightings[rank].presence != PRESENT ? "has left; "
                : is_silent(peers, rank) ? "does not respond, perhaps stopped; as last heard, "
                                         : "");
    stall_describe_progress(peers, rank, text, bytes);
    text_append(text, bytes, ")");
}

static void describe_missing(const struct bootstrap *peers, const struct wait *wait, char *text,
                             size_t bytes) {
    int missing = 0;
    for (int rank = 0; rank < peers->stall.settled; rank++) {
        if (!is_missing(peers, wait, rank) || ++missing > MAX_NAMED) continue;
        text_append(text, bytes, missing == 1 ? "Missing: " : ", ");
        describe_rank(peers, rank, text, bytes);
    }
    if (!missing) {
        text_append(text, bytes, "No rank is known to be missing; it waits for ");
        describe_rank(peers, wait->peer, text, bytes);
    }
    uint8_t *present = missing > MAX_NAMED ? calloc(peers->stall.settled, 1) : NULL;
    if (!present) return;
    char all[ERROR_MESSAGE_BYTES / 4];
    for (int rank = 0; rank < peers->stall.settled; rank++)
        present[rank] = !is_missing(peers, wait, rank);
    describe_absent_ranks(present, peers->stall.settled, all, sizeof all);
    text_append(text, bytes, "; in all, %s", all);
    free(present);
}

static void report(struct bootstrap *peers, const struct wait *wait) {
    bool is_timeout = peers->stall.claim.is_timeout;
    const char *setting = !is_timeout                 ? "COMM_STALL_WARNING"
                          : wait->kind == WAIT_GATHER ? "COMM_INIT_TIMEOUT"
                                                      : "COMM_TIMEOUT";
    char text[ERROR_MESSAGE_BYTES] = "";
    stall_describe_wait(peers, wait, text, sizeof text);
    text_append(text, sizeof text, " %s %.1f s on rank %d (%s). ",
                is_timeout ? "timed out after" : "has been waiting for", wait->ms / 1e3,
                peers->rank, setting);
    const char *finding = peers->stall.search ? inquest_finding(peers->stall.search) : "";
    if (*finding) text_append(text, sizeof text, "Cause: %s. ", finding);
    describe_missing(peers, wait, text, sizeof text);
    if (is_timeout)
        control_fail(peers, error_set(COMM_ERROR_TIMEOUT, "%s", text));
    else
        log_warn(peers->rank, "%s", text);
}

static void end_inquest(struct stall *stall) {
    root_cause_thread_free(stall->search);
    stall->search = NULL;
}

void stall_hear_claim(struct bootstrap *peers, const struct stall_claim *claim) {
    struct stall *stall = &peers->stall;
    if (claim->round < stall->claim.round ||
        (claim->round == stall->claim.round && claim->rank >= stall->claim.rank))
        return;
    stall->claim = *claim;
    stall->claimed_ms = system_now_ms();
    stall->is_reported = true;
    stall->is_counting = claim->rank == peers->rank;
    stall->asked = stall->settled = 0;
    end_inquest(stall);
    control_flood(peers, MESSAGE_CLAIM, claim);
}

void stall_step(struct bootstrap *peers, int64_t now_ms) {
    struct stall *stall = &peers->stall;
    if (!stall->is_counting || !peers->knows_endpoints || now_ms < stall->claimed_ms + SETTLE_MS)
        return;
    const struct roster *roster = peers->owner.failure->roster;
    if (stall->asked == 0 && roster_actor(roster, peers->rank))
        stall->search = root_cause_thread_start(roster->identity, peers->rank,
                                                &peers->endpoints[peers->rank], peers->secret);
    int unanswered = 0;
    for (int rank = stall->settled; rank < peers->nranks && unanswered < MAX_ASKED; rank++) {
        struct sighting *sighting = &peers->sightings[rank];
        if (rank == stall->asked) {
            sighting->asked_ms = now_ms;
            stall->asked++;
        }
        if (rank != peers->rank && is_silent(peers, rank) &&
            now_ms < sighting->asked_ms + ANSWER_MS) {
            control_query(peers, control_reach(peers, rank, now_ms + PROBE_MS));
            unanswered++;
        }
        if (!unanswered) stall->settled = rank + 1;
    }
}

static bool has_passed(int64_t limit_ms, const struct wait *wait) {
    return limit_ms && wait->ms >= limit_ms;
}

void stall_tick(struct bootstrap *peers, const struct wait *longest, int64_t now_ms) {
    const struct settings *settings = peers->owner.settings;
    struct stall *stall = &peers->stall;
    bool is_timeout = has_passed(
        longest->kind == WAIT_GATHER ? settings->init_timeout_ms : settings->timeout_ms, longest);
    bool is_long = has_passed(settings->stall_warning_ms, longest);
    if (longest->ms <= stall->longest_ms / 2) stall->is_reported = false;
    stall->longest_ms = longest->ms;
    if (stall->is_counting) {
        bool is_counted = stall->settled == peers->nranks || !peers->knows_endpoints ||
                          now_ms >= stall->claimed_ms + CENSUS_MS;
        is_counted &= !stall->search || inquest_finding(stall->search);
        bool goes_on = stall->claim.is_timeout ? is_timeout : is_long;
        if (is_counted && goes_on) report(peers, longest);
        stall->is_counting = goes_on && !is_counted;
        if (!stall->is_counting) end_inquest(stall);
        return;
    }
    uint64_t sequence = longest->kind == WAIT_COLLECTIVE ? peers->watchdog.latest.sequence : 0;
    bool is_known = stall->is_reported || (sequence && sequence == stall->claim.sequence);
    /* Another rank's claim of a timeout lapses, since that rank's wait may have ended. */
    int64_t lapse_ms = MIN(2 * ANSWER_MS + peers->nranks, CENSUS_MS + ANSWER_MS);
    bool is_claimed = stall->claim.is_timeout && now_ms < stall->claimed_ms + lapse_ms;
    if (!is_claimed && (is_timeout || (is_long && !is_known)))
        stall_hear_claim(peers, &(struct stall_claim){stall->claim.round + 1, sequence, peers->rank,
                                                      is_timeout});
}
