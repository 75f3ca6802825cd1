/* Where every rank of a communicator listens, and by which interfaces this rank reaches it. */
#ifndef COMM_CONTROL_PEERS_ADDRESS_BOOK_H
#define COMM_CONTROL_PEERS_ADDRESS_BOOK_H

#include "control/socket/paths.h"

struct address_book {
    int nranks;
    struct interfaces interfaces; /* These are this host's, as far as the settings allow them. */
    struct endpoint *endpoints;   /* There is one for each rank. */
    /* Init has gathered all endpoints. Until then only this rank's own is known, and those of the
     * neighbours that it connects to. */
    bool is_complete;
    struct paths **paths; /* Each rank's are found when they are first needed. */
};

/* Fills in the endpoint of `rank`, except for its port. The caller frees the book in any case. */
comm_result_t address_book_init(struct address_book *book, int rank, int nranks,
                                const char *allowed_interfaces);
void address_book_free(struct address_book *book);

/* The paths to a rank whose endpoint is known, or NULL without memory. They never change. */
const struct paths *address_book_paths(struct address_book *book, int peer);

/* Whether `peer` runs under another kernel, or in another network namespace. */
bool address_book_is_remote(const struct address_book *book, int peer);

/* Puts the pending error of a connector to `peer` into words for the user. */
comm_result_t address_book_explain_failure(comm_result_t result, int peer);

#endif
