/* Exchanges the ranks' latest collectives and waits, and fails the communicator if they disagree.
 *
 * A query, its answer and a goodbye each carry the sender's struct progress_report. */
#ifndef COMM_CONTROL_PEERS_PROGRESS_H
#define COMM_CONTROL_PEERS_PROGRESS_H

#include "control/peers/failures.h"

/* What this rank has last heard of another. */
struct peer_progress {
    struct operation latest;    /* It started this collective last. All zeros if there is none. */
    uint64_t waits[WAIT_KINDS]; /* These are packed as in the journal. */
};

struct progress;

comm_result_t progress_create(struct progress **created, struct context *context, struct mesh *mesh,
                              struct failures *failures);
void progress_free(struct progress *progress);

/* Reads this rank's latest collective from the journal, and returns it. */
const struct operation *progress_refresh(struct progress *progress);

/* This rank's latest collective, as of the last refresh. */
const struct operation *progress_latest(const struct progress *progress);

const struct peer_progress *progress_of_rank(const struct progress *progress, int rank);

/* Of the ranks that have left, the one with the fewest collectives, or NO_RANK. */
int progress_earliest_leaver(const struct progress *progress);

/* What this rank knows of the one before it, which others cannot ask if it is stopped. */
struct relayed_progress progress_of_previous(const struct progress *progress);

/* Records such knowledge of another rank's, unless it is stale or not valid. */
void progress_note_relayed(struct progress *progress, const struct relayed_progress *relayed);

/* Sends this rank's report and asks for the peer's, unless an answer is still awaited. */
void progress_query(struct progress *progress, struct peer_connection *link);

/* Does the same, over a probe if need be, unless `peer` knows this rank's latest collective. */
void progress_update_peer(struct progress *progress, int peer, int64_t until_ms);

/* Handles a MESSAGE_QUERY, a MESSAGE_ANSWER or a MESSAGE_GOODBYE. */
void progress_receive(struct progress *progress, struct peer_connection *link,
                      const struct message *message);

/* Compares the reports received earlier with the collectives that this rank has started since. */
void progress_compare_all(struct progress *progress);

/* Says goodbye on every connection that has not carried its last message yet. */
void progress_send_goodbyes(struct progress *progress);

#endif
