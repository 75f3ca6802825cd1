/* Connects a broken link again, by another NIC if need be, and returns it to its own in the end.
 *
 * The sending end leads, and a link that still runs is left alone until step 3:
 *
 *   1. The sender dials a new socket.
 *   2. The receiver says that it is ready.
 *   3. The sender halts, and says which attempt this is, so that both take NICs of one rail.
 *   4. The receiver halts, and gives its mark.
 *   5. Both reopen their transport on the new socket, and go on from the mark.
 *
 * Once a tcp link has moved, the others that take its old way follow, at both ends (ways.h). */
#ifndef COMM_TRANSPORT_NET_FAILOVER_FAILOVER_H
#define COMM_TRANSPORT_NET_FAILOVER_FAILOVER_H

#include "base/error.h"
#include <stdbool.h>
#include <stdint.h>

struct poller;
struct pump;

/* Starts zeroed. Only healing_step uses it. */
struct healing {
    enum {
        HEALING_IDLE,
        HEALING_DIALING,
        HEALING_AWAITING_READY,
        HEALING_AWAITING_ATTEMPT,
        HEALING_AWAITING_MARK,
        HEALING_CONNECTING,
    } phase;
    int socket; /* the new one, while a word is awaited */
    uint64_t word;
    size_t word_bytes;
    uint32_t news;     /* bootstrap_socket_news, as last dealt with */
    uint32_t cuts;     /* the pump's, likewise */
    uint64_t examined; /* the pump's `done`, when it last owed nothing */
    int64_t phase_ms, due_ms;

    /* At the sending end. Attempt 0 is the link's usual way. */
    unsigned attempt;
    bool has_run, is_away;
    bool is_resting; /* it is halted, and nothing waits for it */
    bool was_last_try, dials_any_path;
    int64_t return_pause_ms;
    int64_t trusted_ms; /* it heeds only those links that have left its way since */

    /* Of the outage under way, if `troubled_ms` is not zero. */
    int64_t troubled_ms;
    bool is_returning; /* it was the link itself that broke off, to take its usual way */
    int reconnections;
    char cause[ERROR_MESSAGE_BYTES / 4];
};

/* For one thread: does what is due, and tells `poller` what to wait for beyond the next tick. */
void healing_step(struct pump *pump, struct poller *poller, int64_t now_ms);

void healing_end(struct healing *healing);

#endif
