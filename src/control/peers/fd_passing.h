/* Passes file descriptors between the ranks of one host, over a unix socket. A fabric handle is
 * plain bytes, which ranks on any host fetch in the same way. */
#ifndef COMM_CONTROL_PEERS_FD_PASSING_H
#define COMM_CONTROL_PEERS_FD_PASSING_H

#include "control/peers/mesh.h"

enum { OFFERED_BYTES = 64 };

struct fd_passing;

comm_result_t fd_passing_create(struct fd_passing **created, struct context *context,
                                const struct address_book *book, const struct mesh *mesh);
void fd_passing_free(struct fd_passing *passing);

/* Sends what the greeting asks for, and closes `socket`. */
void fd_passing_accept(struct fd_passing *passing, int socket, const struct greeting *greeting);

/* Any thread calls these five, without the lock. bootstrap.h describes them. */
comm_result_t fd_passing_offer(struct fd_passing *passing, uint64_t key, int descriptor,
                               const void *bytes);
void fd_passing_withdraw(struct fd_passing *passing, uint64_t key);
comm_result_t fd_passing_fetch(struct fd_passing *passing, int peer, uint64_t key, int *descriptor);
comm_result_t fd_passing_fetch_bytes(struct fd_passing *passing, int peer, uint64_t key,
                                     void *bytes, bool *is_offered);
comm_result_t fd_passing_explain_withdrawal(struct fd_passing *passing, int peer);

#endif
