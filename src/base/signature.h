/* What identifies an operation, packed so that it travels with every slot. Shared with kernels. */
#ifndef COMM_BASE_SIGNATURE_H
#define COMM_BASE_SIGNATURE_H

#include <stdbool.h>
#include <stdint.h>

/* Marks a function that both the host compiler and nvcc compile. */
#ifdef __CUDACC__
#define PORTABLE static __host__ __device__ __forceinline__
#else
#define PORTABLE static inline
#endif

enum kind {
    KIND_ALL_REDUCE,
    KIND_ALL_GATHER,
    KIND_REDUCE_SCATTER,
    KIND_REDUCE,
    KIND_BROADCAST,
    KIND_TRANSFER,        /* a send and its receive; the count is in bytes */
    KIND_ALL_REDUCE_NORM, /* Its work is an all-reduce, with the hidden size in place of a root. */
};

enum {
    COLLECTIVE_KINDS = KIND_TRANSFER,
    TYPE_COUNT = 12,
    OP_PREMUL_SUM = 5, /* follows comm_op_t's built-in operators */
    COUNT_BITS = 48,
    PACKED_COUNT_BITS = 19, /* see signature_add_hash */
    PACKED_BIT = 59,
    RANK_BITS = 18,
    MAX_RANKS = 1 << RANK_BITS,
};

/* An operation with its fields unpacked. Collectives are numbered from 1; unused fields
 * are zero. */
struct operation {
    uint64_t sequence;
    uint64_t count;
    int kind, type, op, root;
};

/* Whether the array has a chunk for each rank, and the call's count is that of one. */
PORTABLE bool kind_has_chunks(int kind) {
    return kind == KIND_ALL_GATHER || kind == KIND_REDUCE_SCATTER;
}

PORTABLE bool kind_reduces(int kind) {
    return kind == KIND_ALL_REDUCE || kind == KIND_REDUCE_SCATTER || kind == KIND_REDUCE;
}

/* Packs count, kind, type and operator into the low 59 bits of a word. */
PORTABLE uint64_t signature_pack(uint64_t count, int kind, int type, int op) {
    return count | (uint64_t)(kind | type << 4 | op << 8) << COUNT_BITS;
}

/* The collective that carries a pack of small calls has the signature of the first, with a hash of
 * them all in the bits that a small count leaves free. Only the headers of slots compare it. */
PORTABLE uint64_t signature_add_hash(uint64_t signature, uint64_t hash) {
    return signature | 1ULL << PACKED_BIT |
           hash >> (64 - COUNT_BITS + PACKED_COUNT_BITS) << PACKED_COUNT_BITS;
}

PORTABLE struct operation signature_unpack(uint64_t signature, int root, uint64_t sequence) {
    int fields = (int)(signature >> COUNT_BITS);
    int count_bits = signature >> PACKED_BIT & 1 ? PACKED_COUNT_BITS : COUNT_BITS;
    struct operation operation = {sequence,        signature & ((1ULL << count_bits) - 1),
                                  fields & 15,     fields >> 4 & 15,
                                  fields >> 8 & 7, root};
    return operation;
}

#endif
