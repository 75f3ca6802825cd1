#include "control/peers/progress.h"
#include "base/system.h"
#include "control/describe.h"

struct progress {
    struct context *context;
    struct mesh *mesh;
    struct failures *failures;
    struct operation latest;
    struct peer_progress *ranks;
    int earliest_leaver;
};

comm_result_t progress_create(struct progress **created, struct context *context, struct mesh *mesh,
                              struct failures *failures) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct progress){context, mesh, failures, .earliest_leaver = NO_RANK};
    return SYSTEM_ALLOCATE((*created)->ranks, context->nranks);
}

void progress_free(struct progress *progress) {
    if (progress) free(progress->ranks);
    free(progress);
}

const struct operation *progress_refresh(struct progress *progress) {
    struct operation latest = journal_latest(progress->context->journal);
    if (latest.sequence > progress->latest.sequence) progress->latest = latest;
    return &progress->latest;
}

const struct operation *progress_latest(const struct progress *progress) {
    return &progress->latest;
}

const struct peer_progress *progress_of_rank(const struct progress *progress, int rank) {
    return &progress->ranks[rank];
}

int progress_earliest_leaver(const struct progress *progress) { return progress->earliest_leaver; }

static bool unpack(struct journal_entry entry, struct operation *operation) {
    return journal_unpack_entry(entry, operation) && operation->sequence;
}

static bool find_own(const struct progress *progress, uint64_t sequence, struct operation *own) {
    const struct journal *journal = progress->context->journal;
    return unpack(journal_load_entry(&journal->started[sequence % JOURNAL_DEPTH]), own) &&
           own->sequence == sequence;
}

/* ---- Sending ---- */

struct relayed_progress progress_of_previous(const struct progress *progress) {
    int rank = mesh_next_present(progress->mesh, -1);
    return (struct relayed_progress){journal_pack_operation(&progress->ranks[rank].latest),
                                     .rank = rank};
}

static void send_report(struct progress *progress, struct peer_connection *link,
                        enum message_type type) {
    uint64_t sequence = progress_refresh(progress)->sequence;
    struct progress_report report = {.previous = progress_of_previous(progress)};
    struct operation own;
    for (uint64_t age = 0; age < PROGRESS_HISTORY; age++)
        if (find_own(progress, sequence - age, &own))
            report.recent[age] = journal_pack_operation(&own);
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        report.waits[kind] = journal_load(&progress->context->journal->waits[kind]);
    report.moe_position = journal_load(&progress->context->journal->moe_position);
    link->sent_sequence = sequence;
    connection_send(&link->connection, type, &report);
}

/* Only one query is under way at a time, so that nothing piles up in front of a stopped rank. */
void progress_query(struct progress *progress, struct peer_connection *link) {
    if (link->awaits_answer) return;
    link->awaits_answer = true;
    send_report(progress, link, MESSAGE_QUERY);
}

void progress_update_peer(struct progress *progress, int peer, int64_t until_ms) {
    struct peer_connection *link = mesh_reach(progress->mesh, peer, until_ms);
    if (link && link->sent_sequence != progress->latest.sequence) progress_query(progress, link);
}

void progress_send_goodbyes(struct progress *progress) {
    for (struct peer_connection *link = mesh_connections(progress->mesh); link; link = link->next) {
        if (!link->has_sent_last_message) send_report(progress, link, MESSAGE_GOODBYE);
        link->has_sent_last_message = true;
    }
}

/* ---- Receiving ---- */

/* The oldest collective is compared first, because the first difference causes the later ones. */
static void compare(struct progress *progress, const struct peer_connection *link) {
    struct operation mine, theirs;
    for (int age = PROGRESS_HISTORY - 1; age >= 0; age--) {
        if (unpack(link->report.recent[age], &theirs) &&
            find_own(progress, theirs.sequence, &mine) && !operations_agree(&mine, &theirs)) {
            describe_mismatch(progress->context->rank, &mine, link->peer, &theirs);
            failures_raise(progress->failures, COMM_ERROR_USAGE);
            return;
        }
    }
}

void progress_compare_all(struct progress *progress) {
    for (struct peer_connection *link = mesh_connections(progress->mesh); link; link = link->next)
        compare(progress, link);
}

static void note_latest(struct peer_progress *known, struct journal_entry entry) {
    struct operation operation;
    if (unpack(entry, &operation) && operation.sequence > known->latest.sequence)
        known->latest = operation;
}

void progress_note_relayed(struct progress *progress, const struct relayed_progress *relayed) {
    if (relayed->rank >= 0 && relayed->rank < progress->context->nranks)
        note_latest(&progress->ranks[relayed->rank], relayed->latest);
}

void progress_receive(struct progress *progress, struct peer_connection *link,
                      const struct message *message) {
    struct peer_progress *known = &progress->ranks[link->peer];
    link->report = message->progress;
    for (int kind = 0; kind < WAIT_KINDS; kind++) known->waits[kind] = link->report.waits[kind];
    note_latest(known, link->report.recent[0]);
    progress_note_relayed(progress, &link->report.previous);
    int *earliest = &progress->earliest_leaver;
    if (message->type == MESSAGE_GOODBYE &&
        (*earliest == NO_RANK ||
         known->latest.sequence < progress->ranks[*earliest].latest.sequence))
        *earliest = link->peer;
    compare(progress, link);
    if (message->type == MESSAGE_ANSWER) link->awaits_answer = false;
    if (message->type == MESSAGE_QUERY && !link->has_sent_last_message)
        send_report(progress, link, MESSAGE_ANSWER);
}
