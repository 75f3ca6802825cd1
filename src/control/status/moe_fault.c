#include "control/status/moe_fault.h"
#include "base/moe_fault.h"
#include "base/types.h"
#include "control/describe.h"
#include <stdio.h>

enum { PHRASE_BYTES = 120 };

static const char *const kind_names[MOE_KINDS] = {"nothing", "dispatch", "combine", "all-to-all-v"};

/* A rank is in a barrier if it has repeated its previous call, which the other has not. */
static void describe_call(int rank, uint64_t signature, uint64_t other, char text[PHRASE_BYTES]) {
    int kind = moe_signature_kind(signature), float8 = moe_signature_float8(signature);
    if (kind == MOE_NONE) kind = MOE_DISPATCH + MOE_COMBINE - moe_signature_kind(other);
    const char *option = kind == MOE_DISPATCH ? " with an earlier handle" : " with gradients";
    snprintf(text, PHRASE_BYTES, "rank %d called %s%s%s%s", rank, kind_names[kind],
             float8 ? " of " : "", float8 ? type_name(float8) : "",
             moe_signature_option(signature) ? option : "");
}

static void describe_other_call(int rank, int peer, uint64_t mine, uint64_t theirs,
                                long long call) {
    char sides[2][PHRASE_BYTES]; /* The lower rank is first, so both ranks say the same. */
    describe_call(rank, mine, theirs, sides[rank > peer]);
    describe_call(peer, theirs, mine, sides[rank <= peer]);
    bool differs_in_handle = (mine ^ theirs) % moe_signature(0, 0, false, 1) == 0;
    error_format("dispatch or combine #%lld does not match: %s, %s%s", call, sides[0], sides[1],
                 differs_in_handle ? ", but their handles come from different dispatches" : "");
}

comm_result_t moe_fault_describe(const struct journal *journal, int rank) {
    struct journal_entry mine = journal_load_entry(&journal->fault_mine),
                         theirs = journal_load_entry(&journal->fault_theirs);
    long long first = (long long)mine.position, second = (long long)theirs.signature,
              third = (long long)theirs.position;
    int peer = (int)journal_load(&journal->fault_peer);
    switch ((enum moe_fault)mine.signature) {
    case MOE_BAD_EXPERT:
        error_format(
            "rank %d routed its token %lld to expert %lld, but there are %lld experts, and "
            "only -1 means none",
            rank, first, second, third);
        break;
    case MOE_TOO_MANY_ROWS:
        error_format("rank %d's experts need %lld rows, but max_rows is %lld", rank, first, second);
        break;
    case MOE_MISMATCH: describe_other_call(rank, peer, first, second, third); break;
    case MOE_BAD_HANDLE:
        error_format("rank %d passed a handle that no dispatch of this comm_moe_t has filled",
                     rank);
        break;
    case MOE_OTHER_TOKENS:
        error_format("rank %d passed %lld tokens with the handle of a dispatch of %lld", rank,
                     first, second);
        break;
    case MOE_BAD_PHASE:
        error_format(first ? "rank %d did not follow a COMM_MOE_SEND with its COMM_MOE_RECEIVE"
                           : "rank %d passed COMM_MOE_RECEIVE with no COMM_MOE_SEND before it",
                     rank);
        break;
    case MOE_BAD_RANGE:
        error_format(
            "rank %d's all-to-all-v sends %lld elements from offset %lld to rank %d, but its "
            "send buffer has %lld",
            rank, second, first, peer, third);
        break;
    case MOE_TOO_MANY_ELEMENTS:
        error_format("an all-to-all-v sends %lld elements to rank %d, whose capacity is %lld",
                     first, rank, second);
        break;
    case MOE_OTHER_ARGUMENTS:
        error_format("an all-to-all-v does not match: rank %d passed %s, rank %d passed %s%s", rank,
                     type_name((int)first), peer, type_name((int)second),
                     first == second ? " and another window" : "");
        break;
    }
    return COMM_ERROR_USAGE;
}

comm_result_t moe_fault_describe_order(int rank, uint64_t position, int peer,
                                       const struct operation *theirs) {
    char collective[PHRASE_BYTES] = "";
    describe_operation(theirs, collective, sizeof collective);
    return error_set(COMM_ERROR_USAGE,
                     "the order of the calls does not match: rank %d called %s, rank %d called %s",
                     rank, kind_names[position % MOE_KINDS], peer, collective);
}
