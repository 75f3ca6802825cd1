/* Tells the other ranks when the communicator has failed, and then releases its operations. */
#ifndef COMM_CONTROL_PEERS_FAILURES_H
#define COMM_CONTROL_PEERS_FAILURES_H

#include "control/peers/losses.h"

struct failures;

comm_result_t failures_create(struct failures **created, struct context *context, struct mesh *mesh,
                              struct losses *losses, struct first_cause_relay *relay);
void failures_free(struct failures *failures);

/* Fails the communicator with the pending message, which the other ranks get word for word. */
void failures_raise(struct failures *failures, comm_result_t result);

/* Does the same for an error that is not to count as the job's first cause. */
void failures_spread(struct failures *failures, comm_result_t result);

/* Notices a failure that any thread has raised. It then sends whatever the other ranks have not
 * been told yet: the first cause, the first loss and the failure. */
void failures_step(struct failures *failures, int64_t now_ms);

/* These two take the lock. bootstrap.h describes them. */
void failures_revoke(struct failures *failures);
void failures_skip_release_delay(struct failures *failures);

#endif
