#include "control/describe.h"
#include "base/error.h"
#include "base/journal.h"
#include "base/types.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { PHRASE_BYTES = 160, MAX_RANGES = 24 };

void describe_operation(const struct operation *operation, char *text, size_t bytes) {
    text_append(text, bytes, "%s #%" PRIu64 " of %" PRIu64 " %s", kind_name(operation->kind),
                operation->sequence, operation->count, type_name(operation->type));
}

const char *describe_peer_wait(int kind) {
    static const char *const words[WAIT_KINDS] = {[WAIT_SEND] = "a send to",
                                                  [WAIT_RECEIVE] = "a receive from",
                                                  [WAIT_SIGNAL] = "a wait for a signal from"};
    return words[kind];
}

void describe_absent_ranks(const uint8_t *present, int nranks, char *text, size_t bytes) {
    int absent = 0, ranges = 0;
    for (int rank = 0; rank < nranks; rank++) absent += !present[rank];
    snprintf(text, bytes, absent == 1 ? "rank" : "ranks");
    for (int rank = 0; rank < nranks && ranges < MAX_RANGES; rank++) {
        if (present[rank]) continue;
        int first = rank;
        while (rank + 1 < nranks && !present[rank + 1]) rank++;
        text_append(text, bytes, "%s %d", ranges++ ? "," : "", first);
        if (rank > first) text_append(text, bytes, "-%d", rank);
        absent -= rank - first + 1;
    }
    if (absent) text_append(text, bytes, " and %d more", absent);
}

bool operations_agree(const struct operation *a, const struct operation *b) {
    return a->kind == b->kind && a->count == b->count && a->type == b->type && a->op == b->op &&
           a->root == b->root;
}

/* What one rank did, with the details in which it differs from the other. */
static void describe_side(int rank, const struct operation *own, const struct operation *other,
                          char text[PHRASE_BYTES]) {
    bool same_kind = own->kind == other->kind;
    snprintf(text, PHRASE_BYTES, "rank %d %s%s%s %" PRIu64 " %s", rank,
             same_kind ? "passed" : "called ", same_kind ? "" : kind_name(own->kind),
             same_kind ? "" : " on", own->count,
             own->kind == KIND_TRANSFER ? "bytes" : type_name(own->type));
    if (same_kind && own->op != other->op)
        text_append(text, PHRASE_BYTES, " with operator %s", op_name(own->op));
    if (same_kind && own->root != other->root)
        text_append(text, PHRASE_BYTES, " with %s %d",
                    own->kind == KIND_ALL_REDUCE_NORM ? "hidden size" : "root", own->root);
}

void describe_mismatch(int rank, const struct operation *mine, int peer,
                       const struct operation *theirs) {
    if (operations_agree(mine, theirs)) {
        error_format("rank %d and rank %d are out of step: %s #%" PRIu64
                     " on rank %d received data of another call, or of the same call in a group of "
                     "another size",
                     rank, peer, kind_name(mine->kind), mine->sequence, rank);
    } else if (mine->kind == KIND_TRANSFER && theirs->kind == KIND_TRANSFER) {
        error_format("a send does not match its receive: rank %d sent %" PRIu64
                     " bytes, rank %d expected %" PRIu64 " bytes",
                     peer, theirs->count, rank, mine->count);
    } else {
        char sides[2][PHRASE_BYTES]; /* The lower rank is first, so both ranks say the same. */
        describe_side(rank, mine, theirs, sides[rank > peer]);
        describe_side(peer, theirs, mine, sides[rank <= peer]);
        error_format("%s #%" PRIu64 " does not match: %s, %s",
                     mine->kind == theirs->kind ? kind_name(mine->kind) : "operation",
                     mine->sequence, sides[0], sides[1]);
    }
}
