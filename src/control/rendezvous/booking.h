/* This process's inits under COMM_ID that have been called and have not ended.
 *
 * Ids that the ranks made themselves pair up by their order. Inits that run at once have threads of
 * their own, so they are booked at the call, and each waits until those with earlier ids are
 * seated. */
#ifndef COMM_CONTROL_RENDEZVOUS_BOOKING_H
#define COMM_CONTROL_RENDEZVOUS_BOOKING_H

#include "comm.h"
#include "control/rendezvous/id_stamp.h"

/* Starts zeroed, and stays so for an id that was not made under COMM_ID. */
struct booking {
    struct booking *next;
    struct id_stamp stamp, caller;
    enum id_origin origin;
    int port, rank;
    int64_t called_ms;
    bool has_joined;
};

/* Called by the thread that called init. */
void booking_open(struct booking *booking, const comm_unique_id_t *id, int rank);
void booking_close(struct booking *booking);

void booking_set_joined(struct booking *booking, bool has_joined);

/* Whether a rank 0 may open its meeting now, or another rank join one that has another id. */
bool booking_has_turn(const struct booking *booking);

/* Whether this process is about to open a meeting at `port`. */
bool booking_expects_rank_zero(int port);

#endif
