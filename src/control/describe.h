/* Puts operations, mismatches and sets of ranks into words. */
#ifndef COMM_CONTROL_DESCRIBE_H
#define COMM_CONTROL_DESCRIBE_H

#include "base/signature.h"
#include "base/text.h"

/* Appends "all-reduce #7 of 1024 float32". */
void describe_operation(const struct operation *operation, char *text, size_t bytes);

/* Writes "rank 3" or "ranks 1, 4-6", for those whose entry is zero. */
void describe_absent_ranks(const uint8_t *present, int nranks, char *text, size_t bytes);

/* Compares everything except the sequence numbers. */
bool operations_agree(const struct operation *a, const struct operation *b);

/* Sets the pending message. For a transfer, this rank is the receiver. */
void describe_mismatch(int rank, const struct operation *mine, int peer,
                       const struct operation *theirs);

/* For a wait for one peer, gives the words before that peer, such as "a send to". */
const char *describe_peer_wait(int kind);

#endif
