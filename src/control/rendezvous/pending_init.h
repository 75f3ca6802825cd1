/* Orders this process's inits under COMM_ID that have been called and have not ended.
 *
 * Ids that the ranks made themselves are matched by their order. Inits that run at once have
 * threads of their own. So each is recorded at its call, and waits until those with earlier ids
 * have joined their sessions. */
#ifndef COMM_CONTROL_RENDEZVOUS_PENDING_INIT_H
#define COMM_CONTROL_RENDEZVOUS_PENDING_INIT_H

#include "comm.h"
#include "control/rendezvous/id_stamp.h"

/* It starts zeroed, and stays so for an id that was not made under COMM_ID. */
struct pending_init {
    struct pending_init *next;
    struct id_stamp stamp;  /* This is the stamp of the id. */
    struct id_stamp caller; /* This names the thread that called init. */
    enum id_origin origin;
    int port, rank;
    int64_t called_ms;
    bool has_joined;
};

/* The thread that called init makes the first call. */
void pending_init_open(struct pending_init *pending_init, const comm_unique_id_t *id, int rank);
void pending_init_close(struct pending_init *pending_init);

void pending_init_set_joined(struct pending_init *pending_init, bool has_joined);

/* Whether a rank 0 may open its session now, or another rank may be matched by order now. */
bool pending_init_has_turn(const struct pending_init *pending_init);

/* Whether this process is about to open a session at `port`. */
bool pending_init_expects_rank_zero(int port);

#endif
