#include "control/peers/failures.h"
#include "base/log.h"
#include "base/system.h"
#include <string.h>

struct failures {
    struct context *context;
    struct mesh *mesh;
    struct losses *losses;
    struct first_cause_relay *relay;
    struct notice notice; /* The other ranks are sent this, unless its result is COMM_SUCCESS. */
    bool is_revoked;
    bool skips_release_delay; /* A failure releases the streams at once. */
    bool has_reported_hold;   /* The warning that a stream is being held has been printed. */
};

comm_result_t failures_create(struct failures **created, struct context *context, struct mesh *mesh,
                              struct losses *losses, struct first_cause_relay *relay) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct failures){context, mesh, losses, .relay = relay};
    return COMM_SUCCESS;
}

void failures_free(struct failures *failures) { free(failures); }

void failures_spread(struct failures *failures, comm_result_t result) {
    if (context_has_failed(failures->context)) return;
    failures->notice = wire_notice(result, failures->context->rank);
    const struct notice *loss = losses_first(failures->losses);
    if (result == COMM_ERROR_REMOTE)
        first_cause_explain(failures->relay, loss ? loss->rank : NO_RANK);
    failure_raise(failures->context->failure, result);
}

void failures_raise(struct failures *failures, comm_result_t result) {
    if (!context_has_failed(failures->context))
        first_cause_note(failures->relay, error_message(), NO_RANK);
    failures_spread(failures, result);
}

/* A failure that did not come through failures_raise is put into words for the other ranks. */
static void prepare_notice(struct failures *failures) {
    const struct failure *failure = failures->context->failure;
    comm_result_t result = failure_result(failure);
    int rank = failures->context->rank;
    if (failures->notice.result &&
        strstr(failure->message, failures->notice.text) == failure->message)
        return;
    if (result == COMM_ERROR_ABORTED) {
        /* Some programs end by aborting, so an abort is treated as an exit. */
        error_format("rank %d %s the communicator", rank,
                     failures->is_revoked ? "revoked" : "aborted");
        struct notice loss = wire_notice(
            (comm_result_t)(failures->is_revoked ? LOSS_BY_REVOKE : LOSS_BY_ABORT), rank);
        losses_note(failures->losses, &loss);
        failures->notice.result = COMM_SUCCESS;
        return;
    }
    error_format("rank %d failed: %s", rank, failure->message);
    bool is_shared = result == COMM_ERROR_USAGE || result == COMM_ERROR_TIMEOUT;
    failures->notice = wire_notice(is_shared ? result : COMM_ERROR_REMOTE, rank);
    first_cause_note(failures->relay, failures->notice.text, NO_RANK);
}

/* After a failure, running operations wait for the abort word, and so hold their streams. */
static void release_or_hold_streams(struct failures *failures, int64_t now_ms) {
    const struct context *context = failures->context;
    struct journal *journal = context->journal;
    int64_t delay_ms = failures->skips_release_delay ? 0 : context->settings->release_delay_ms;
    if (now_ms >= context->failed_ms + delay_ms) {
        journal_abort(journal);
    } else if (delay_ms == SETTING_FOREVER_MS && !failures->has_reported_hold &&
               failure_result(context->failure) != COMM_ERROR_ABORTED &&
               !journal_load(&journal->abort) && journal_is_blocked(journal)) {
        failures->has_reported_hold = true;
        log_warn(context->rank, "holding the stream of the failed operation, so that nothing uses "
                                "its output, until the communicator is aborted, revoked, shrunk or "
                                "destroyed. COMM_RELEASE_DELAY can limit the wait.");
    }
}

void failures_step(struct failures *failures, int64_t now_ms) {
    struct context *context = failures->context;
    if (!context->failed_ms && context_has_failed(context)) {
        context->failed_ms = now_ms;
        prepare_notice(failures);
    }
    first_cause_send(failures->relay);
    losses_send_first(failures->losses);
    if (!context->failed_ms) return;
    for (struct peer_connection *link = mesh_connections(failures->mesh); link; link = link->next) {
        if (!link->has_sent_last_message && failures->notice.result)
            connection_send(&link->connection, MESSAGE_FAILURE, &failures->notice);
        link->has_sent_last_message = true;
    }
    pthread_cond_broadcast(&context->changed);
    release_or_hold_streams(failures, now_ms);
}

void failures_revoke(struct failures *failures) {
    struct context *context = failures->context;
    pthread_mutex_lock(&context->lock);
    failures->is_revoked = true;
    failure_raise(context->failure, error_set(COMM_ERROR_ABORTED, "the communicator was revoked"));
    journal_abort(context->journal);
    context_wake(context);
    pthread_mutex_unlock(&context->lock);
}

void failures_skip_release_delay(struct failures *failures) {
    pthread_mutex_lock(&failures->context->lock);
    failures->skips_release_delay = true;
    context_wake(failures->context);
    pthread_mutex_unlock(&failures->context->lock);
}
