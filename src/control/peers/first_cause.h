/* Spreads the first thing that goes wrong in a job through all of the job's communicators.
 *
 * The ranks that it breaks may exit and so break other communicators, whose errors can then say
 * where the trouble began. A process keeps one first cause, which only the control thread reads. */
#ifndef COMM_CONTROL_PEERS_FIRST_CAUSE_H
#define COMM_CONTROL_PEERS_FIRST_CAUSE_H

#include "control/peers/mesh.h"

/* One communicator's part in spreading it. It starts zeroed, except for the first two fields. */
struct first_cause_relay {
    struct context *context;
    struct mesh *mesh;
    struct first_cause_relay *next;
    uint32_t sent_serial; /* Of the process's successive causes, this one was sent last. */
};

/* While it is registered, a relay also passes on what other communicators learn. Both are called
 * without the lock, while the context is in the control thread's loop. */
void first_cause_register(struct first_cause_relay *relay);
void first_cause_unregister(struct first_cause_relay *relay);

/* Records a problem of this communicator, unless a cause is known already. `lost_rank` is NO_RANK
 * unless the problem is the loss of a rank. */
void first_cause_note(struct first_cause_relay *relay, const char *text, int lost_rank);

/* Does the same for a cause that another rank has sent. */
void first_cause_receive(struct first_cause_relay *relay, const struct first_cause *cause);

/* Floods the cause through this communicator, unless that has been done. */
void first_cause_send(struct first_cause_relay *relay);

/* Appends the cause to the pending message, unless the cause is in this communicator or is the loss
 * of its `lost_rank`, which may be NO_RANK. */
void first_cause_explain(const struct first_cause_relay *relay, int lost_rank);

/* The text is empty if no cause is known. */
const char *first_cause_text(void);

/* Any thread may call this, without the lock. */
void first_cause_forget(void);

#endif
