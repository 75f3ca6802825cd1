#include "control/status/stall.h"
#include "base/log.h"
#include "base/system.h"
#include "control/describe.h"
#include "control/status/root_cause_thread.h"
#include <string.h>
#include <sys/param.h>

enum {
    SETTLE_MS = 100,      /* A rank that has claimed waits this long for a lower rank's claim. */
    LAPSE_SLACK_MS = 700, /* A claim outlasts the longest search by this much. */
    MAX_NAMED = 6,
};

struct stall {
    struct context *context;
    const struct address_book *book;
    struct mesh *mesh;
    struct failures *failures;
    struct progress *progress;

    struct stall_claim claim; /* Of all claims so far, this one holds. */
    int64_t claimed_ms;
    int64_t longest_ms; /* The longest wait had this length at the last tick. */
    bool is_claimed;    /* Some rank has claimed the report since this rank's wait began. */
    bool is_reporting;  /* The claim is this rank's own, and the report has yet to be made. */
    bool has_searched;  /* The search for that report has been started, or cannot be. */
    struct root_cause_thread *search;
};

comm_result_t stall_create(struct stall **created, struct context *context,
                           const struct address_book *book, struct mesh *mesh,
                           struct failures *failures, struct progress *progress) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct stall){context, book, mesh, failures, .progress = progress};
    return COMM_SUCCESS;
}

static void end_search(struct stall *stall) {
    root_cause_thread_free(stall->search);
    stall->search = NULL;
    stall->has_searched = false;
}

void stall_free(struct stall *stall) {
    if (stall) end_search(stall);
    free(stall);
}

/* ---- The report ---- */

void stall_describe_wait(const struct wait *wait, const struct operation *latest, char *text,
                         size_t bytes) {
    if (wait->kind == WAIT_COLLECTIVE)
        describe_operation(latest, text, bytes);
    else if (wait->kind == WAIT_GATHER)
        text_append(text, bytes, "init or split");
    else
        text_append(text, bytes, "%s rank %d", describe_peer_wait(wait->kind), wait->peer);
}

void stall_describe_progress(const struct peer_progress *progress, char *text, size_t bytes) {
    static const char *const verbs[WAIT_KINDS] = {"in it for", "to send to", "to receive from",
                                                  "for a signal from"};
    text_append(text, bytes, progress->latest.sequence ? "last started " : "no collective yet");
    if (progress->latest.sequence) describe_operation(&progress->latest, text, bytes);
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        if (progress->waits[kind])
            text_append(text, bytes, ", waits %s rank %d", verbs[kind],
                        journal_wait_peer(progress->waits[kind]));
}

/* In these functions `answers` has an entry for each rank, or is NULL if none could be asked. */
static bool is_silent(const struct stall *stall, const struct status_rank *answers, int rank) {
    return answers && answers[rank].member &&
           answers[rank].member->process->state == PROCESS_SILENT &&
           mesh_presence(stall->mesh, rank) == PEER_PRESENT;
}

/* A rank that has left too early is not among them, because the watchdog fails such a wait. */
static bool is_missing(const struct stall *stall, const struct status_rank *answers,
                       const struct wait *wait, int rank) {
    int own = stall->context->rank;
    if (rank == own || !answers) return false;
    if (is_silent(stall, answers, rank)) return true;
    if (wait_is_for_peer(wait->kind)) return rank == wait->peer;
    return answers[rank].report &&
           root_cause_is_behind(answers[rank].report, answers[own].report, wait->kind);
}

static void describe_rank(const struct stall *stall, const struct status_rank *answers, int rank,
                          char *text, size_t bytes) {
    struct peer_progress progress = *progress_of_rank(stall->progress, rank);
    const struct rank_report *report = answers ? answers[rank].report : NULL;
    if (report) {
        journal_unpack_entry(report->latest, &progress.latest);
        memcpy(progress.waits, report->waits, sizeof progress.waits);
    }
    text_append(text, bytes, "rank %d (%s", rank,
                mesh_presence(stall->mesh, rank) != PEER_PRESENT ? "has left; "
                : is_silent(stall, answers, rank)
                    ? "does not respond, perhaps stopped; as last heard, "
                    : "");
    stall_describe_progress(&progress, text, bytes);
    text_append(text, bytes, ")");
}

static void describe_missing(const struct stall *stall, const struct status_rank *answers,
                             const struct wait *wait, char *text, size_t bytes) {
    int nranks = stall->context->nranks, missing = 0;
    for (int rank = 0; rank < nranks; rank++) {
        if (!is_missing(stall, answers, wait, rank) || ++missing > MAX_NAMED) continue;
        text_append(text, bytes, missing == 1 ? "Missing: " : ", ");
        describe_rank(stall, answers, rank, text, bytes);
    }
    if (!missing) {
        text_append(text, bytes, "No rank is known to be missing; it waits for ");
        describe_rank(stall, answers, wait->peer, text, bytes);
    }
    uint8_t *present = missing > MAX_NAMED ? calloc(nranks, 1) : NULL;
    if (!present) return;
    char all[ERROR_MESSAGE_BYTES / 4];
    for (int rank = 0; rank < nranks; rank++)
        present[rank] = !is_missing(stall, answers, wait, rank);
    describe_absent_ranks(present, nranks, all, sizeof all);
    text_append(text, bytes, "; in all, %s", all);
    free(present);
}

static void report(struct stall *stall, const struct wait *wait) {
    const struct context *context = stall->context;
    const struct status_rank *answers =
        stall->search ? root_cause_thread_ranks(stall->search) : NULL;
    for (int rank = 0; answers && rank < context->nranks; rank++)
        if (answers[rank].report)
            progress_note_relayed(stall->progress, &answers[rank].report->previous);
    bool is_timeout = stall->claim.is_timeout;
    const char *setting = !is_timeout                 ? "COMM_STALL_WARNING"
                          : wait->kind == WAIT_GATHER ? "COMM_INIT_TIMEOUT"
                                                      : "COMM_TIMEOUT";
    char text[ERROR_MESSAGE_BYTES] = "";
    stall_describe_wait(wait, progress_latest(stall->progress), text, sizeof text);
    text_append(text, sizeof text, " %s %.1f s on rank %d (%s). ",
                is_timeout ? "timed out after" : "has been waiting for", wait->ms / 1e3,
                context->rank, setting);
    const char *cause = stall->search ? root_cause_thread_text(stall->search) : "";
    if (*cause) text_append(text, sizeof text, "Cause: %s. ", cause);
    describe_missing(stall, answers, wait, text, sizeof text);
    if (is_timeout)
        failures_raise(stall->failures, error_set(COMM_ERROR_TIMEOUT, "%s", text));
    else
        log_warn(context->rank, "%s", text);
}

/* ---- Claims ---- */

void stall_receive_claim(struct stall *stall, const struct stall_claim *claim) {
    if (claim->round < stall->claim.round ||
        (claim->round == stall->claim.round && claim->rank >= stall->claim.rank))
        return;
    stall->claim = *claim;
    stall->claimed_ms = system_now_ms();
    stall->is_claimed = true;
    stall->is_reporting = claim->rank == stall->context->rank;
    end_search(stall);
    mesh_flood(stall->mesh, MESSAGE_CLAIM, claim);
}

/* Returns true once the report can be made. Early in init there is no search, because processes
 * answer only for communicators whose ranks have been introduced to each other. */
static bool step_search(struct stall *stall, int64_t now_ms) {
    const struct context *context = stall->context;
    const struct rank_table *rank_table = context->failure->rank_table;
    if (now_ms < stall->claimed_ms + SETTLE_MS) return false;
    if (!stall->has_searched && rank_table_find(rank_table, context->rank))
        stall->search =
            root_cause_thread_start(rank_table->comm_hash, context->rank, context->nranks,
                                    &stall->book->endpoints[context->rank], context->secret);
    stall->has_searched = true;
    return !stall->search || root_cause_thread_is_done(stall->search);
}

static bool has_passed(int64_t limit_ms, const struct wait *wait) {
    return limit_ms && wait->ms >= limit_ms;
}

void stall_tick(struct stall *stall, const struct wait *longest, int64_t now_ms) {
    const struct context *context = stall->context;
    const struct settings *settings = context->settings;
    bool is_timeout = has_passed(
        longest->kind == WAIT_GATHER ? settings->init_timeout_ms : settings->timeout_ms, longest);
    bool is_long = has_passed(settings->stall_warning_ms, longest);
    if (longest->ms <= stall->longest_ms / 2) stall->is_claimed = false;
    stall->longest_ms = longest->ms;
    if (stall->is_reporting) {
        bool goes_on = stall->claim.is_timeout ? is_timeout : is_long;
        if (goes_on && !step_search(stall, now_ms)) return;
        if (goes_on) report(stall, longest);
        stall->is_reporting = false;
        end_search(stall);
        return;
    }
    uint64_t sequence =
        longest->kind == WAIT_COLLECTIVE ? progress_latest(stall->progress)->sequence : 0;
    bool is_known = stall->is_claimed || (sequence && sequence == stall->claim.sequence);
    /* Another rank's claim of a timeout lapses, because that rank's wait may have ended. */
    int64_t lapse_ms = root_cause_thread_limit_ms(context->nranks) + LAPSE_SLACK_MS;
    bool is_timeout_claimed = stall->claim.is_timeout && now_ms < stall->claimed_ms + lapse_ms;
    if (!is_timeout_claimed && (is_timeout || (is_long && !is_known)))
        stall_receive_claim(stall, &(struct stall_claim){stall->claim.round + 1, sequence,
                                                         context->rank, is_timeout});
}
