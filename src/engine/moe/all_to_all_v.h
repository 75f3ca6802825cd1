/* The stages of an all-to-all-v. Each rank tells each other its count, is granted an offset in that
 * one's window, puts its data there, and says that it is done. The signals carry the count and the
 * offset themselves. Shared with kernels. */
#ifndef COMM_ENGINE_MOE_ALL_TO_ALL_V_H
#define COMM_ENGINE_MOE_ALL_TO_ALL_V_H

#include "engine/moe/run.h"

/* A stage that signals the peers that are not mapped follows each that signals the others. */
enum {
    VARIED_COUNT,
    VARIED_SEND_COUNT,
    VARIED_GRANT,
    VARIED_SEND_GRANT,
    VARIED_DATA,
    VARIED_SEND_DONE,
    VARIED_RECEIVE,
    VARIED_STAGES,

    PIECE_BYTES = 252 << 10,
    ARGUMENT_BITS = 12, /* Below its bytes, a count has the type and the low bits of the window. */
};

COMM_INLINE uint64_t own_arguments(const struct moe_run *run) {
    return (run->launch->window.id << 4 | (uint64_t)run->launch->call.all_to_all_v.type) %
           (1 << ARGUMENT_BITS);
}

/* The value that a signal to `peer` carries. */
COMM_INLINE uint64_t sent_value(const struct moe_run *run, int peer, int signal) {
    if (signal == SIGNAL_COUNT)
        return *awaited_word(run, peer, WORD_SEND_BYTES) << ARGUMENT_BITS | own_arguments(run);
    return signal == SIGNAL_GRANT ? *awaited_word(run, peer, WORD_RECV_OFFSET) : 0;
}

COMM_INLINE uint64_t arrived_value(const struct moe_run *run, int peer, int signal) {
    return comm_load_relaxed(arrived_word(run, peer, signal)) - *awaited_word(run, peer, signal) -
           1;
}

COMM_INLINE void consume_signal(const struct moe_run *run, int peer, int signal) {
    *awaited_word(run, peer, signal) = comm_load_relaxed(arrived_word(run, peer, signal));
}

COMM_INLINE void signal_mapped_peers(const struct moe_run *run, int signal) {
    const comm_device_window_t *window = &run->launch->window;
    FOR_EACH_THREAD (run, i, window->nranks) {
        int peer = (int)i;
        int64_t place = window->state.peers[peer].place;
        if (place < 0) continue;
        window->state.sent[comm_counter_index(peer, signal)] += sent_value(run, peer, signal);
        comm_fence();
        comm_signal_mapped(&window->state, window->rank, peer, place, signal);
    }
}

COMM_INLINE int peer_of_item(const struct moe_run *run, uint32_t item) {
    return (int)((run->launch->window.rank + item) % run->launch->window.nranks);
}

COMM_INLINE void signal_item(const struct moe_run *run, int signal, uint32_t item,
                             struct moe_job *job) {
    int peer = peer_of_item(run, item);
    if (run->launch->window.state.peers[peer].place >= 0) return;
    job->peer = peer;
    job->message.signal =
        sent_value(run, peer, signal) << COMM_SIGNAL_BITS | (uint64_t)(signal + 1);
}

COMM_INLINE bool await_all_peers(struct moe_run *run, int signal) {
    uint32_t nranks = run->launch->window.nranks;
    FOR_EACH_PASS (run->threads, peer, nranks)
        if (!await_signals(run, peer < nranks ? (int)peer : NO_PEER, signal, 1)) return false;
    return true;
}

COMM_INLINE bool count_item(const struct moe_run *run) {
    const struct all_to_all_v_call *call = &run->launch->call.all_to_all_v;
    bool is_bad = false;
    FOR_EACH_THREAD (run, peer, run->launch->window.nranks) {
        uint64_t count = call->send_counts[peer];
        uint64_t offset = call->send_offsets ? call->send_offsets[peer] : 0;
        for (uint32_t lower = 0; !call->send_offsets && lower < peer; lower++)
            offset += call->send_counts[lower];
        *awaited_word(run, (int)peer, WORD_SEND_OFFSET) = offset * call->element_bytes;
        *awaited_word(run, (int)peer, WORD_SEND_BYTES) = count * call->element_bytes;
        if (count == 0 || (offset <= call->send_elements && count <= call->send_elements - offset))
            continue;
        moe_fault(run, MOE_BAD_RANGE, (int)peer, offset, count, call->send_elements);
        is_bad = true;
    }
    if (comm_sync(run->threads, is_bad)) return false;
    signal_mapped_peers(run, SIGNAL_COUNT);
    return true;
}

COMM_INLINE bool grant_item(struct moe_run *run) {
    const struct all_to_all_v_call *call = &run->launch->call.all_to_all_v;
    int nranks = run->launch->window.nranks;
    if (!await_all_peers(run, SIGNAL_COUNT)) return false;
    bool is_bad = false;
    FOR_EACH_THREAD (run, peer, nranks) {
        uint64_t value = arrived_value(run, (int)peer, SIGNAL_COUNT);
        consume_signal(run, (int)peer, SIGNAL_COUNT);
        call->recv_counts[peer] = (value >> ARGUMENT_BITS) / call->element_bytes;
        if (value % (1 << ARGUMENT_BITS) == own_arguments(run)) continue;
        moe_fault(run, MOE_OTHER_ARGUMENTS, (int)peer, call->type, value % 16, 0);
        is_bad = true;
    }
    if (comm_sync(run->threads, is_bad)) return false;
    FOR_EACH_THREAD (run, peer, nranks) {
        uint64_t before = 0;
        for (uint32_t lower = 0; lower < peer; lower++) before += call->recv_counts[lower];
        *awaited_word(run, (int)peer, WORD_RECV_OFFSET) =
            call->recv_offset + before * call->element_bytes;
        uint64_t total = before + call->recv_counts[peer];
        if ((int)peer < nranks - 1 || total <= call->recv_elements) continue;
        moe_fault(run, MOE_TOO_MANY_ELEMENTS, 0, total, call->recv_elements, 0);
        is_bad = true;
    }
    if (comm_sync(run->threads, is_bad)) return false;
    signal_mapped_peers(run, SIGNAL_GRANT);
    return true;
}

COMM_INLINE void data_open(const struct moe_run *run, struct moe_stage *stage) {
    int nranks = run->launch->window.nranks;
    uint64_t most = 1;
    for (int peer = 0; peer < nranks; peer++)
        if (*awaited_word(run, peer, WORD_SEND_BYTES) > most)
            most = *awaited_word(run, peer, WORD_SEND_BYTES);
    stage->items = nranks * (uint32_t)((most + PIECE_BYTES - 1) / PIECE_BYTES);
    stage->closes = true;
}

/* The peers take turns, piece by piece, so that all blocks work for one that gets much. */
COMM_INLINE bool data_item(struct moe_run *run, uint32_t item, struct moe_job *job) {
    int peer = peer_of_item(run, item);
    uint64_t start = (uint64_t)(item / run->launch->window.nranks) * PIECE_BYTES;
    uint64_t bytes = *awaited_word(run, peer, WORD_SEND_BYTES);
    if (start >= bytes) return true;
    if (!await_signals(run, run->threads.index == 0 ? peer : NO_PEER, SIGNAL_GRANT, 1))
        return false;
    job->peer = peer;
    job->source =
        run->launch->call.all_to_all_v.send + *awaited_word(run, peer, WORD_SEND_OFFSET) + start;
    job->message.window = run->launch->window.id;
    job->message.offset = arrived_value(run, peer, SIGNAL_GRANT) + start;
    job->message.bytes = bytes - start < PIECE_BYTES ? bytes - start : (uint64_t)PIECE_BYTES;
    return true;
}

/* ---- The stages ---- */

/* The last stage has no items, so that every block helps to deliver. */
COMM_INLINE bool all_to_all_v_open(struct moe_run *run, int index, struct moe_stage *stage) {
    const comm_device_window_t *window = &run->launch->window;
    if (index == VARIED_COUNT || index == VARIED_GRANT) {
        stage->items = 1;
        stage->closes = true;
    } else if (index == VARIED_DATA) {
        data_open(run, stage);
    } else if (index == VARIED_RECEIVE) {
        return await_all_peers(run, SIGNAL_GRANT) && await_all_peers(run, SIGNAL_DONE);
    } else {
        stage->items = window->state.windows ? window->nranks : 0;
        return await_stage(run, index - 1);
    }
    return true;
}

COMM_INLINE bool all_to_all_v_item(struct moe_run *run, int index, uint32_t item,
                                   struct moe_job *job) {
    if (index == VARIED_COUNT) return count_item(run);
    if (index == VARIED_GRANT) return grant_item(run);
    if (index == VARIED_DATA) return data_item(run, item, job);
    signal_item(run, SIGNAL_COUNT + index / 2, item, job);
    return true;
}

COMM_INLINE void all_to_all_v_close(const struct moe_run *run, int index) {
    if (index == VARIED_DATA) signal_mapped_peers(run, SIGNAL_DONE);
}

COMM_INLINE void all_to_all_v_end(const struct moe_run *run) {
    FOR_EACH_THREAD (run, peer, run->launch->window.nranks) {
        consume_signal(run, (int)peer, SIGNAL_GRANT);
        consume_signal(run, (int)peer, SIGNAL_DONE);
    }
}

#endif
