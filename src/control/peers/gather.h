/* An all-gather of small host buffers over the connections to the neighbours.
 *
 * In round k a rank holds the parts of 2^k ranks, starting with its own. It sends them to the rank
 * 2^k behind, and receives as many from the rank 2^k ahead. */
#ifndef COMM_CONTROL_PEERS_GATHER_H
#define COMM_CONTROL_PEERS_GATHER_H

#include "control/peers/failures.h"

struct gather;

comm_result_t gather_create(struct gather **created, struct context *context, struct mesh *mesh,
                            struct failures *failures);
void gather_free(struct gather *gather);

/* Begins an all-gather, which the control thread's steps then carry out. `all` has `bytes` for each
 * rank, and must not be NULL. */
void gather_start(struct gather *gather, void *all, size_t bytes);

/* Takes the lock, starts an all-gather, and blocks until it ends or the communicator fails. In a
 * broadcast only rank 0 has a part, and `all` holds no other. */
comm_result_t gather_run(struct gather *gather, void *all, size_t bytes, bool is_broadcast);

/* Keeps a MESSAGE_DATA until its round. A neighbour may be several rounds or calls ahead. */
void gather_receive(struct gather *gather, const struct peer_connection *link,
                    const struct message *message);
void gather_step(struct gather *gather);

/* The rank that the running all-gather waits for, or NO_RANK if none is running. */
int gather_awaited_rank(const struct gather *gather);

/* When the latest all-gather began, and how many have begun. */
int64_t gather_started_ms(const struct gather *gather);
uint32_t gather_count(const struct gather *gather);

#endif
