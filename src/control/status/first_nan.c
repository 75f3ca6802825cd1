#include "control/status/first_nan.h"
#include "base/log.h"
#include "base/nan.h"
#include "base/system.h"
#include "control/describe.h"
#include <inttypes.h>

enum {
    SETTLE_MS = 500, /* The claims of other ranks arrive within this time. */
    FLUSH_MS = SETTLE_MS + 4 * IDLE_TICK_MS,
};

struct first_nan {
    struct first_nan *next;
    struct context *context;
    struct mesh *mesh;
    struct nan_claim
        claim;        /* This is the earliest so far. Its sequence is zero if there is none. */
    int64_t found_ms; /* This rank's own NaN was first seen at this time. */
    _Atomic uint64_t infected_ns; /* It began the claim's collective at this time, or has not. */
    atomic_bool is_settled;       /* Its own NaN has been reported, or is not the first. */
    char text[REPORT_NAN_BYTES];
};

/* This lists the process's communicators that look for NaNs. */
static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;
static struct first_nan *all;

static void forget_all_in_child(void) {
    all_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    all = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_all_in_child);
}

comm_result_t first_nan_create(struct first_nan **created, struct context *context,
                               struct mesh *mesh) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct first_nan){.context = context, .mesh = mesh};
    if (!context->settings->check_nan) return COMM_SUCCESS;
    context->journal->checks_nan = true;
    pthread_mutex_lock(&all_lock);
    (*created)->next = all;
    all = *created;
    pthread_mutex_unlock(&all_lock);
    return COMM_SUCCESS;
}

void first_nan_free(struct first_nan *nan) {
    if (nan && nan->context->settings->check_nan) {
        pthread_mutex_lock(&all_lock);
        struct first_nan **place = &all;
        while (*place != nan) place = &(*place)->next;
        *place = nan->next;
        pthread_mutex_unlock(&all_lock);
    }
    free(nan);
}

/* Each word of a position has the sequence number above the root. */
static const struct nan_record *earliest_record(const struct journal *journal) {
    const struct nan_record *earliest = NULL, *records = journal->nan_records;
    for (const struct nan_record *record = records; record < records + NAN_RECORDS; record++) {
        if (!journal_load(&record->clock_ns)) continue;
        if (!earliest || record->operation.position < earliest->operation.position ||
            (record->operation.position == earliest->operation.position &&
             record->place < earliest->place))
            earliest = record;
    }
    return earliest;
}

void first_nan_receive(struct first_nan *nan, const struct nan_claim *claim) {
    const struct nan_claim *known = &nan->claim;
    if (!claim->sequence ||
        (known->sequence && (claim->sequence > known->sequence ||
                             (claim->sequence == known->sequence && claim->rank >= known->rank))))
        return;
    nan->claim = *claim;
    nan->infected_ns = 0;
    mesh_flood(nan->mesh, MESSAGE_NAN, claim);
}

static const struct rank_identity *identity_of(const struct first_nan *nan) {
    return rank_table_find(nan->context->failure->rank_table, nan->context->rank);
}

/* The times are those of one GPU or host, so no clocks need to agree. */
static bool was_infected_elsewhere(const struct first_nan *nan, uint64_t before_ns) {
    bool was = false;
    pthread_mutex_lock(&all_lock);
    for (const struct first_nan *other = all; other && !was; other = other->next)
        was = other != nan && other->infected_ns && other->infected_ns < before_ns &&
              identities_are_equal(identity_of(other), identity_of(nan));
    pthread_mutex_unlock(&all_lock);
    return was;
}

static void report(struct first_nan *nan, const struct nan_record *record,
                   const struct operation *operation) {
    static const char *const values[NAN_VALUES] = {"", "NaN", "infinity", "minus infinity"};
    text_append(nan->text, sizeof nan->text, "%s at element %" PRIu64 " of its input to ",
                values[record->place % NAN_VALUES], record->place / NAN_VALUES);
    describe_operation(operation, nan->text, sizeof nan->text);
    log_warn(
        nan->context->rank,
        "rank %d is the first to pass on a value that is not finite: it has %s (COMM_CHECK_NAN)",
        nan->context->rank, nan->text);
}

void first_nan_tick(struct first_nan *nan, int64_t now_ms) {
    const struct context *context = nan->context;
    const struct journal *journal = context->journal;
    if (!context->settings->check_nan || !identity_of(nan)) return;
    const struct nan_record *record = nan->is_settled ? NULL : earliest_record(journal);
    struct operation operation = {0};
    if (record) {
        journal_unpack_entry(record->operation, &operation);
        first_nan_receive(nan, &(struct nan_claim){operation.sequence, context->rank});
        if (!nan->found_ms) nan->found_ms = now_ms;
    }
    uint64_t sequence = nan->claim.sequence;
    if (sequence && !nan->infected_ns && journal_latest(journal).sequence >= sequence)
        nan->infected_ns = journal_load(&journal->checked_ns[sequence % JOURNAL_DEPTH]);
    if (!record) return;
    bool is_passed_on = was_infected_elsewhere(nan, record->clock_ns);
    if (!is_passed_on && now_ms < nan->found_ms + SETTLE_MS) return;
    if (!is_passed_on && nan->claim.rank == (uint64_t)context->rank)
        report(nan, record, &operation);
    nan->is_settled = true;
}

void first_nan_report(const struct first_nan *nan, struct rank_report *report) {
    memcpy(report->nan, nan->text, sizeof report->nan);
}

static bool is_due(const struct first_nan *nan) {
    return nan->context->settings->check_nan && !nan->is_settled &&
           earliest_record(nan->context->journal);
}

static bool is_any_due(void) {
    pthread_mutex_lock(&all_lock);
    const struct first_nan *nan = all;
    while (nan && !is_due(nan)) nan = nan->next;
    pthread_mutex_unlock(&all_lock);
    return nan;
}

/* Many programs exit as soon as they see a NaN, so this runs then too. */
__attribute__((destructor)) static void await_all_reports(void) {
    int64_t end_ms = system_now_ms() + FLUSH_MS;
    while (is_any_due() && system_now_ms() < end_ms) system_sleep_us(TICK_MS * 1000L / 4);
}

/* The other communicators need this one's knowledge, to tell that their NaN came from here. */
void first_nan_flush(struct first_nan *nan) {
    if (nan->context->settings->check_nan) await_all_reports();
}
