/* Records which ranks are lost, and passes that on to the other ranks. */
#ifndef COMM_CONTROL_PEERS_LOSSES_H
#define COMM_CONTROL_PEERS_LOSSES_H

#include "control/peers/first_cause.h"

enum loss {
    LOSS_NONE,
    LOSS_ENDED,  /* The rank has died or aborted. */
    LOSS_UNSURE, /* The rank may still be running on the other side of a network outage. */
};

struct losses;

comm_result_t losses_create(struct losses **created, struct context *context, struct mesh *mesh,
                            struct first_cause_relay *relay);
void losses_free(struct losses *losses);

/* Records a loss that this rank has seen or been told of. */
void losses_note(struct losses *losses, const struct notice *loss);

/* Whether the first loss is an abort or a revoke, which programs also use to close communicators.
 */
bool losses_first_is_deliberate(const struct losses *losses);

/* Sends the first loss on every connection that has not carried it yet. */
void losses_send_first(struct losses *losses);

/* The first loss and its time. The notice is NULL while there is none. */
const struct notice *losses_first(const struct losses *losses);
int64_t losses_first_ms(const struct losses *losses);

enum loss losses_of_rank(const struct losses *losses, int rank);

/* An outage is known once some rank has been cut off for longer than the outage limit. */
bool losses_know_of_outage(const struct losses *losses);
void losses_note_outage(struct losses *losses);

/* Records the survivors that a shrink has agreed on. `stays` has an entry for each rank. */
void losses_note_agreement(struct losses *losses, const uint8_t *stays);

/* Works as comm_lost_ranks does, and returns the number of lost ranks. It takes the lock. */
int losses_list(struct losses *losses, int *ranks, int capacity);

#endif
