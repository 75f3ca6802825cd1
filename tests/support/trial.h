/* A trial is one rank's part in one operation on random data: the call, its inputs, and its right
 * result. */
#ifndef TESTS_SUPPORT_TRIAL_H
#define TESTS_SUPPORT_TRIAL_H

#include "comm.h"
#include <stdbool.h>
#include <stdint.h>

enum call {
    CALL_ALL_REDUCE,
    CALL_REDUCE_SCATTER,
    CALL_REDUCE,
    CALL_ALL_GATHER,
    CALL_BROADCAST,
    CALL_ALL_TO_ALL,
    CALL_GATHER,
    CALL_SCATTER,
    CALL_SEND,
    CALL_RECV,
};

enum { CALL_REDUCTIONS = CALL_ALL_GATHER, CALL_COLLECTIVES = CALL_ALL_TO_ALL };

struct trial {
    enum call call;
    comm_type_t type;
    comm_op_t op; /* a created operator must multiply by trial_scalar */
    size_t count;
    int root;      /* for a send or a receive, the peer */
    uint64_t seed; /* all ranks use the same one, and each operation another */

    /* These may differ between ranks. */
    bool in_place;
    bool null_if_unused;
    int send_offset, recv_offset; /* elements past an aligned address */

    /* A batch fills these in. */
    comm_t comm;
    int rank, nranks;
    bool in_rank_order; /* a reduction must be the left-to-right fold, bit for bit */
    char *send, *recv;
};

/* Makes a trial of `call`, with everything but type, operator and count drawn from `seed`. */
struct trial trial_draw(enum call call, comm_type_t type, comm_op_t op, size_t count, uint64_t seed,
                        int rank, int nranks);

/* Gives the bits of the scalar by which `rank` multiplies in a pre-multiplied sum. */
uint64_t trial_scalar(comm_type_t type, int rank);

/* These give zero for a buffer that this rank does not use. */
size_t trial_send_bytes(const struct trial *trial);
size_t trial_recv_bytes(const struct trial *trial);

comm_result_t trial_call(const struct trial *trial, comm_stream_t stream);

/* Both take host memory. The check fails the rank. */
void trial_fill(const struct trial *trial, void *send);
void trial_check(const struct trial *trial, const void *recv);

/* The text is valid until this thread calls the function again. */
const char *trial_describe(const struct trial *trial);

#endif
