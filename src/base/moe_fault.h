/* What a dispatch, a combine or an all-to-all-v can find wrong while it runs. Shared with kernels.
 */
#ifndef COMM_BASE_MOE_FAULT_H
#define COMM_BASE_MOE_FAULT_H

#include "base/signature.h"

enum moe_kind { MOE_NONE, MOE_DISPATCH, MOE_COMBINE, MOE_ALL_TO_ALL_V };

/* A rank's position counts the phases of its calls so far, a send and a receive in each, and tells
 * the kind of the latest. */
enum { MOE_KINDS = MOE_ALL_TO_ALL_V + 1 };

PORTABLE uint64_t moe_phases(uint64_t position) { return position / MOE_KINDS; }
PORTABLE uint64_t moe_position_after(uint64_t position, int kind, uint32_t phases) {
    return (moe_phases(position) + phases) * MOE_KINDS + kind;
}

/* The comments name a fault's three values. */
enum moe_fault {
    MOE_BAD_EXPERT,        /* the token, its expert, and the number of experts */
    MOE_TOO_MANY_ROWS,     /* the rows, and the capacity */
    MOE_MISMATCH,          /* the own signature, the peer's, and the number of the call */
    MOE_BAD_HANDLE,        /* none */
    MOE_OTHER_TOKENS,      /* the call's tokens, and the handle's */
    MOE_BAD_PHASE,         /* whether a receive is due */
    MOE_BAD_RANGE,         /* the offset, the count, and the elements of the send buffer */
    MOE_TOO_MANY_ELEMENTS, /* the elements, and the capacity */
    MOE_OTHER_ARGUMENTS,   /* the own type, and the peer's */
};

/* The signature of a dispatch or a combine. Its kind is MOE_NONE in a barrier. The option is
 * that a dispatch reuses a handle, or that a combine carries gradients. `routing` tells the
 * dispatch that has filled the handle. */
enum { MOE_SIGNATURE_BITS = 24 };

PORTABLE uint32_t moe_signature(int kind, int float8, bool option, uint64_t routing) {
    return (uint32_t)(kind | float8 << 2 | option << 6) | (uint32_t)(routing & 0x1ffff) << 7;
}
PORTABLE int moe_signature_kind(uint64_t signature) { return (int)(signature & 3); }
PORTABLE int moe_signature_float8(uint64_t signature) { return (int)(signature >> 2 & 15); }
PORTABLE bool moe_signature_option(uint64_t signature) { return signature >> 6 & 1; }

#endif
