/* An MoE operation is a dispatch, a combine or an all-to-all-v. Each reads its sizes from the
 * buffers' memory while it runs. These are their arguments. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_CALL_H
#define COMM_ENGINE_MOE_CALL_H

#include "base/moe_fault.h"
#include "comm.h"
#include "comm/device_layout.h"

enum { MOE_MAX_TOP_K = 32, MOE_SCALE_GROUP = 128, MOE_MAX_OBJECTS = 64 };

/* It is twice the bits of an expert's number, which makes moe_rank_of exact. */
enum { MOE_RECIPROCAL_BITS = 40 };

/* The limits of the kernels in one_domain.cuh. */
enum {
    MOE_LANES = 32,          /* one for each rank */
    MOE_FLAG_WORDS = 32,     /* at least one for each block of a dispatch */
    MOE_TOKEN_GROUPS = 2048, /* one for each rank and 32 tokens */
};

/* The kernels of permute.cuh serve this many ranks, and as many experts on each. */
enum { MOE_PERMUTED_KEYS = 512 };

/* The library's signals, and its other uses of the words that count them. */
enum {
    SIGNAL_COUNT = COMM_SIGNALS, /* These three are the rounds of an all-to-all-v. */
    SIGNAL_GRANT,
    SIGNAL_DONE,
    WORD_SEND_OFFSET, /* For each peer, an all-to-all-v keeps these three in `awaited`. */
    WORD_SEND_BYTES,
    WORD_RECV_OFFSET,
    WORD_POSITION,    /* The rank keeps its moe_position there too. */
    SIGNAL_FIRST_MOE, /* Each comm_moe_t has two from here on, one for each direction. */
    WORD_PROGRESS = SIGNAL_FIRST_MOE + 2 * MOE_MAX_OBJECTS, /* struct moe_progress */
};

/* A comm_moe_t, as one rank sees it. A domain is one of the plan's if its ranks all map each
 * other's windows, or else a single rank. A rank has a link to one rank of each domain, its
 * forwarder there, and then a link to each rank whose forwarder it is. Each link has a box in the
 * window, through which its rows pass in both directions. */
struct moe_layout {
    int32_t experts, local_experts, top_k, hidden, max_tokens, type, alignment;
    int32_t by_expert, max_blocks;
    uint32_t row_bytes, max_rows;
    int32_t domains, own_domain, members, links, own_place, largest_domain, first_signal;
    uint64_t owner; /* Handles carry this. */
    /* It is MOE_FLAG_WORDS where the kernels of one_domain.cuh apply, and else one. */
    uint32_t flag_words;
    uint32_t header_bytes;
    bool has_permute_kernels; /* The kernels of permute.cuh apply. */
    bool may_pull;            /* Both kinds of kernels apply; see `origins`. */
    uint64_t box_bytes;
    uint64_t expert_reciprocal; /* 2^MOE_RECIPROCAL_BITS / local_experts, rounded up */

    /* Offsets in the window, which starts with a struct moe_state. All ranks have the same. The
     * arrays from `experts` to `parts` have a row for each token that each rank may send.
     *
     * With may_pull, a source may keep its tokens, in further rows of its own `rows` and `scales`.
     * A row's entry in `origins` is then the token's number, and otherwise -1. */
    struct {
        uint32_t flags, counts, peers, members, links;
        uint64_t experts, weights, origins, scales, rows, parts, boxes, end;
    } window;

    /* Offsets in a handle, which starts with a struct moe_handle. */
    struct {
        uint32_t link_counts, sent_counts, received_counts, expert_counts, expert_starts;
        uint64_t routes, link_tokens, targets, forwarded, end;
    } handle;
};

/* The start of a box. A dispatch follows it with the count for each place in the domain. */
struct moe_header {
    uint64_t tag;
    int32_t count, unused;
};

/* Dispatches are the odd steps, and combines the even ones. */
struct moe_state {
    struct moe_header barrier;
    uint64_t steps, calls; /* that have ended */
    uint64_t sent;         /* the signature of a call whose receive is due, or zero */
};

struct moe_peer {
    int32_t domain, place;
};

struct moe_link {
    int32_t peer, remote_box;
    uint64_t turn; /* the messages that the running call has put in order */
};

struct moe_handle {
    uint64_t owner, step;
    int32_t tokens;
};

/* One of a token's top k choices. The slots number the tokens that its source sends to the expert's
 * rank, and to that rank's domain. A slot is complemented if an earlier choice has the same. */
struct __attribute__((aligned(16))) moe_route {
    int32_t expert; /* If it is -1, the other fields mean nothing. */
    int32_t slot, domain_slot;
    float weight;
};

/* A dispatch reads the token side and writes the row side. A combine does the opposite. */
struct moe_call {
    char *tokens, *rows, *handle;
    const int32_t *token_experts;
    const float *token_scales;
    float *token_weights; /* For a combine these two are the weights' gradients. */
    float *row_weights;
    const float *factors; /* The rows of a combine are multiplied by these. */
    float *row_scales;
    int32_t *row_experts, *row_counts;
    int32_t count, float8;
    bool sends, receives, routes; /* A dispatch routes unless it reuses the handle. */
    bool has_gradients, rows_are_in_window;
    bool is_permuted_apart; /* A kernel of permute.cuh moves the caller's rows. */
};

struct all_to_all_v_call {
    const char *send;
    const uint64_t *send_counts, *send_offsets;
    uint64_t *recv_counts;
    char *recv;
    uint64_t send_elements, recv_elements, recv_offset;
    int32_t type, element_bytes;
};

struct moe_operation {
    int32_t kind;
    union {
        struct moe_call moe;
        struct all_to_all_v_call all_to_all_v;
    };
};

struct moe_launch {
    comm_device_window_t window;
    struct moe_operation call;
    struct moe_layout layout;
};

PORTABLE uint32_t moe_rank_of(const struct moe_layout *layout, int expert) {
    return (uint32_t)((uint32_t)expert * layout->expert_reciprocal >> MOE_RECIPROCAL_BITS);
}

/* The bytes of a row, and of its scales, as a dispatch delivers it. */
PORTABLE uint32_t moe_sent_row_bytes(const struct moe_layout *layout, const struct moe_call *call) {
    return call->float8 ? (uint32_t)layout->hidden : layout->row_bytes;
}

PORTABLE uint32_t moe_scale_count(const struct moe_layout *layout, const struct moe_call *call) {
    return call->float8 ? (uint32_t)layout->hidden / MOE_SCALE_GROUP : 0;
}

/* The number of weights that go with a row of the caller's. */
PORTABLE uint32_t moe_row_width(const struct moe_layout *layout) {
    return layout->by_expert ? 1 : (uint32_t)layout->top_k;
}

/* Whether the stages of a combine must fill the window before it can send. */
PORTABLE bool moe_has_parts_to_write(const struct moe_call *call) {
    return !call->is_permuted_apart && (!call->rows_are_in_window || call->has_gradients);
}

struct moe_output {
    char *at; /* It may be NULL. */
    uint64_t bytes;
};

enum { MOE_OUTPUTS = 5 };

PORTABLE struct moe_output moe_output_of(void *at, uint64_t bytes) {
    struct moe_output output = {(char *)at, at ? bytes : 0};
    return output;
}

/* The buffers that a call writes, and that a failed one fills with 0xFF. */
PORTABLE struct moe_output moe_output_at(const struct moe_operation *any,
                                         const struct moe_layout *layout, int nranks, int index) {
    if (any->kind == MOE_ALL_TO_ALL_V) {
        const struct all_to_all_v_call *call = &any->all_to_all_v;
        if (index == 0) return moe_output_of(call->recv, call->recv_elements * call->element_bytes);
        return moe_output_of(call->recv_counts, index == 1 ? nranks * sizeof(uint64_t) : 0);
    }
    const struct moe_call *call = &any->moe;
    uint64_t tokens = call->count, rows = layout->max_rows;
    if (any->kind == MOE_COMBINE) {
        if (index == 0) return moe_output_of(call->tokens, tokens * layout->row_bytes);
        return moe_output_of(call->token_weights,
                             index == 1 ? tokens * layout->top_k * sizeof(float) : 0);
    }
    uint64_t choice_bytes = rows * moe_row_width(layout) * sizeof(float);
    uint64_t counts = layout->by_expert ? layout->local_experts : nranks;
    switch (index) {
    case 0: return moe_output_of(call->rows, rows * moe_sent_row_bytes(layout, call));
    case 1:
        return moe_output_of(call->row_scales,
                             rows * moe_scale_count(layout, call) * sizeof(float));
    case 2: return moe_output_of(call->row_experts, choice_bytes);
    case 3: return moe_output_of(call->row_weights, choice_bytes);
    default: return moe_output_of(call->row_counts, counts * sizeof(int32_t));
    }
}

#endif
