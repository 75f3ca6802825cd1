/* Spreads word of the first thing that goes wrong through all communicators of the job. The ranks
 * that it breaks may exit and so break others, whose errors can then say where it began.
 *
 * The word is the process's, and only the control thread reads it. */
#include "base/system.h"
#include "base/text.h"
#include "control/control.h"
#include <string.h>

/* A framework may take this long to end a rank that has failed. */
enum { LASTS_MS = 120 * 1000 };

#define FIRST_CAUSE ". First cause: "

static struct first_cause first;
static uint32_t serial;
static _Atomic int64_t heard_ms; /* zero if there is none */

static bool is_known(void) { return heard_ms && system_now_ms() < heard_ms + LASTS_MS; }

const char *causes_text(void) { return is_known() ? first.text : ""; }

void bootstrap_forget_cause(void) { heard_ms = 0; }

void causes_tell(struct bootstrap *peers) {
    if (peers->told_cause == serial) return;
    peers->told_cause = serial;
    if (is_known() && !peers->has_ended && peers->leave_by_ms == NEVER)
        control_flood(peers, MESSAGE_CAUSE, &first);
}

/* At once where it can, as the program may exit the moment that it has its error. */
void causes_hear(struct bootstrap *peers, const struct first_cause *cause) {
    if (is_known()) return;
    first = *cause;
    heard_ms = system_now_ms();
    serial++;
    causes_tell(peers);
    for (struct bootstrap *other = control_next_in_process(&peers->member, NULL); other;
         other = control_next_in_process(&peers->member, other)) {
        control_wake(other);
        if (other == peers || pthread_mutex_trylock(&other->lock) != 0) continue;
        causes_tell(other);
        pthread_mutex_unlock(&other->lock);
    }
}

void causes_note(struct bootstrap *peers, const char *text, int lost_rank) {
    const struct roster *roster = peers->owner.failure->roster;
    const struct actor *lost = roster_actor(roster, lost_rank);
    if (!roster_actor(roster, peers->rank) || is_known()) return;
    struct first_cause cause = {.identity = roster->identity,
                                .lost = lost ? *lost : (struct actor){0}};
    text_append(cause.text, sizeof cause.text, "%s", text);
    roster_explain(roster, cause.text, sizeof cause.text);
    causes_hear(peers, &cause);
}

void causes_explain(const struct bootstrap *peers) {
    const struct roster *roster = peers->owner.failure->roster;
    const struct actor *lost = peers->loss.result ? roster_actor(roster, peers->loss.rank) : NULL;
    if (!is_known() || !roster_actor(roster, peers->rank) || first.identity == roster->identity ||
        (lost && actors_are_one(lost, &first.lost)) || strstr(error_message(), FIRST_CAUSE))
        return;
    char text[ERROR_MESSAGE_BYTES] = "";
    text_append(text, sizeof text, "%s", error_message());
    roster_explain(roster, text, sizeof text);
    error_format("%s" FIRST_CAUSE "%s", text, first.text);
}
