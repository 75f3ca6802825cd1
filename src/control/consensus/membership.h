/* Lets the ranks of a communicator agree on the members of a new one, for a shrink or a grow. */
#ifndef COMM_CONTROL_CONSENSUS_MEMBERSHIP_H
#define COMM_CONTROL_CONSENSUS_MEMBERSHIP_H

#include "control/consensus/membership_change.h"
#include "control/peers/losses.h"

struct membership;

comm_result_t membership_create(struct membership **created, struct context *context,
                                struct address_book *book, struct mesh *mesh,
                                struct losses *losses);
void membership_free(struct membership *membership);

/* These three take the lock. bootstrap.h describes them. */
comm_result_t membership_agree(struct membership *membership, struct membership_change *change);
comm_result_t membership_confirm(struct membership *membership, bool has_joined);
void membership_leave_out_all(struct membership *membership);

/* The control thread calls the rest. The first takes over `socket`. */
void membership_accept(struct membership *membership, int socket, const struct greeting *greeting);
void membership_step(struct membership *membership, int64_t now_ms);
void membership_watch(const struct membership *membership, struct poller *poller);

struct membership_status {
    int64_t changed_ms; /* A shrink or a grow last succeeded at this time, or zero. */
    int64_t waiting_ms; /* The rank has waited in one since this time, or zero. */
    int awaited_rank;   /* This may be NO_RANK. */
    bool is_growing;
};

struct membership_status membership_status(const struct membership *membership);

/* Another rank has said that it goes on without this one. */
void membership_note_left_out(struct membership *membership);

#endif
