/* The facts, the lock and the thread that all parts of one rank's control plane share.
 *
 * The control thread holds `lock` for each of its steps. A function of these parts expects the lock
 * to be held, unless it creates or frees the part, or its comment says that it takes the lock. */
#ifndef COMM_CONTROL_PEERS_CONTEXT_H
#define COMM_CONTROL_PEERS_CONTEXT_H

#include "base/failure.h"
#include "base/journal.h"
#include "base/settings.h"
#include "control/socket/auth.h"
#include "control/socket/event_loop.h"
#include "control/socket/outage.h"
#include <pthread.h>

enum {
    TICK_MS = 50,         /* The control thread does its periodic work this often. */
    IDLE_TICK_MS = 200,   /* It slows to this once no operation has run for a while. */
    LOSS_GRACE_MS = 1000, /* Operations may go on this long after a rank is lost. */
    /* A peer that refuses a connection has most likely failed or died. The notice of that makes a
     * better error, and arrives within this time. */
    EXPLANATION_MS = LOSS_GRACE_MS + 200,
};

struct context {
    /* These do not change once the control thread runs, and so need no lock. */
    const struct settings *settings;
    struct failure *failure;
    struct journal *journal;
    int rank, nranks;
    int levels; /* This is log2(nranks) rounded up: the number of neighbours on each side. */
    struct auth_key secret;

    pthread_mutex_t lock;
    pthread_cond_t changed; /* Wakes the callers that wait for the control thread. */
    struct event_loop_member member;
    int64_t failed_ms;   /* The control thread saw the failure at this time. Zero until then. */
    int64_t leave_by_ms; /* A rank that is leaving ends by this time. NEVER until it leaves. */
    bool has_ended;      /* The rank has left, and its steps do nothing more. */
};

static inline bool context_has_failed(const struct context *context) {
    return failure_result(context->failure) != COMM_SUCCESS;
}

static inline bool context_is_leaving(const struct context *context) {
    return context->leave_by_ms != NEVER;
}

/* How long to keep trying to connect to another rank. Zero means for ever. */
static inline int64_t context_patience_ms(const struct context *context) {
    return outage_patience_ms(context->settings->outage_limit_ms);
}

/* Asks the control thread for a step. It needs no lock. */
static inline void context_wake(struct context *context) { event_loop_wake(&context->member); }

#endif
