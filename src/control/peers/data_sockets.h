/* Connects and accepts the TCP sockets that transports use, and keeps them until they are taken. */
#ifndef COMM_CONTROL_PEERS_DATA_SOCKETS_H
#define COMM_CONTROL_PEERS_DATA_SOCKETS_H

#include "control/peers/address_book.h"
#include "control/peers/context.h"

struct data_sockets;

comm_result_t data_sockets_create(struct data_sockets **created, struct context *context,
                                  struct address_book *book);
void data_sockets_free(struct data_sockets *sockets);

/* The control thread calls these three. The first takes over `socket`. */
void data_sockets_accept(struct data_sockets *sockets, int socket, const struct greeting *greeting);
void data_sockets_step(struct data_sockets *sockets);
void data_sockets_watch(const struct data_sockets *sockets, struct poller *poller);

/* Any thread calls the rest, without the lock. bootstrap.h describes them. */
int data_sockets_count_paths(struct data_sockets *sockets, int peer);
bool data_sockets_takes_path(struct data_sockets *sockets, int peer, int path, int socket);
void data_sockets_name(const struct data_sockets *sockets, int socket, char *name, size_t bytes);
comm_result_t data_sockets_connect(struct data_sockets *sockets, int peer, uint32_t tag, int path);
comm_result_t data_sockets_try_path(struct data_sockets *sockets, int peer, uint32_t tag, int path,
                                    int64_t patience_ms);
comm_result_t data_sockets_take(struct data_sockets *sockets, int peer, uint32_t tag,
                                bool is_outgoing, int *socket);
bool data_sockets_has(struct data_sockets *sockets, int peer, uint32_t tag);
uint32_t data_sockets_event_count(const struct data_sockets *sockets, int peer);
void data_sockets_set_callback(struct data_sockets *sockets,
                               void (*callback)(void *argument, int peer), void *argument);

#endif
