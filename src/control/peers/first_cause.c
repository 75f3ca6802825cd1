#include "control/peers/first_cause.h"
#include "base/system.h"
#include "base/text.h"
#include <string.h>

/* A cause is kept this long, because a framework may take that long to end a failed rank. */
enum { KEPT_MS = 120 * 1000 };

#define FIRST_CAUSE ". First cause: "

static struct first_cause first;
static uint32_t serial;
static _Atomic int64_t learned_ms; /* This is zero if there is no cause. */

static pthread_mutex_t relays_lock = PTHREAD_MUTEX_INITIALIZER;
static struct first_cause_relay *relays;

static void forget_relays_in_child(void) {
    relays_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    relays = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_relays_in_child);
}

void first_cause_register(struct first_cause_relay *relay) {
    pthread_mutex_lock(&relays_lock);
    relay->next = relays;
    relays = relay;
    pthread_mutex_unlock(&relays_lock);
}

void first_cause_unregister(struct first_cause_relay *relay) {
    pthread_mutex_lock(&relays_lock);
    struct first_cause_relay **place = &relays;
    while (*place != relay) place = &(*place)->next;
    *place = relay->next;
    pthread_mutex_unlock(&relays_lock);
}

static bool is_known(void) { return learned_ms && system_now_ms() < learned_ms + KEPT_MS; }

const char *first_cause_text(void) { return is_known() ? first.text : ""; }

void first_cause_forget(void) { learned_ms = 0; }

void first_cause_send(struct first_cause_relay *relay) {
    if (relay->sent_serial == serial) return;
    relay->sent_serial = serial;
    if (is_known() && !context_is_leaving(relay->context))
        mesh_flood(relay->mesh, MESSAGE_CAUSE, &first);
}

/* The other communicators send it at once if their locks are free, because the program may exit as
 * soon as it has its error. Otherwise they send it in their next step. */
void first_cause_receive(struct first_cause_relay *relay, const struct first_cause *cause) {
    if (is_known()) return;
    first = *cause;
    learned_ms = system_now_ms();
    serial++;
    first_cause_send(relay);
    pthread_mutex_lock(&relays_lock);
    for (struct first_cause_relay *other = relays; other; other = other->next) {
        context_wake(other->context);
        if (other == relay || pthread_mutex_trylock(&other->context->lock) != 0) continue;
        first_cause_send(other);
        pthread_mutex_unlock(&other->context->lock);
    }
    pthread_mutex_unlock(&relays_lock);
}

void first_cause_note(struct first_cause_relay *relay, const char *text, int lost_rank) {
    const struct rank_table *rank_table = relay->context->failure->rank_table;
    const struct rank_identity *lost = rank_table_find(rank_table, lost_rank);
    if (!rank_table_find(rank_table, relay->context->rank) || is_known()) return;
    struct first_cause cause = {.comm_hash = rank_table->comm_hash,
                                .lost = lost ? *lost : (struct rank_identity){0}};
    text_append(cause.text, sizeof cause.text, "%s", text);
    rank_table_explain(rank_table, cause.text, sizeof cause.text);
    first_cause_receive(relay, &cause);
}

void first_cause_explain(const struct first_cause_relay *relay, int lost_rank) {
    const struct rank_table *rank_table = relay->context->failure->rank_table;
    const struct rank_identity *lost = rank_table_find(rank_table, lost_rank);
    if (!is_known() || !rank_table_find(rank_table, relay->context->rank) ||
        first.comm_hash == rank_table->comm_hash ||
        (lost && identities_are_equal(lost, &first.lost)) || strstr(error_message(), FIRST_CAUSE))
        return;
    char text[ERROR_MESSAGE_BYTES] = "";
    text_append(text, sizeof text, "%s", error_message());
    rank_table_explain(rank_table, text, sizeof text);
    error_format("%s" FIRST_CAUSE "%s", text, first.text);
}
