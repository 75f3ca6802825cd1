// Zero-copy for a long send from a window: the receiver loads the data from there itself.
//
// On each channel the sender first offers its place in the window, in a slot whose header says that
// it is empty. A receiver that does not have the window at hand refuses, and the data follows in
// slots as usual. Otherwise it pulls its channel's share. Either answer goes into the offer's slot,
// before the credit for it. After a pull the sender closes with another empty slot, which proves
// that it has not failed and let its buffer go meanwhile.
#pragma once

#include "fifo.cuh"

#include "engine/gpu/pull_arguments.h"

enum class Phase : uint32_t {
    copying, // in slots
    offering,
    offered,
    expecting, // The receiver's first slot may be an offer.
    answering,
    pulling,
    closing,
};

struct PullSlot {
    uint64_t id, offset, is_accepted;
};

DEVICE PullSlot *pull_slot(const gpu_link &link) {
    return reinterpret_cast<PullSlot *>(payload_of(link));
}

// The pieces of a pull are long, because nothing has to be handed on between them.
DEVICE uint32_t pull_piece_bytes(const transfer &transfer) {
    constexpr uint32_t MOST_PIECES = 32;
    uint64_t each = transfer.bytes / (uint64_t(transfer.channels) * transfer.piece_bytes);
    return transfer.piece_bytes * uint32_t(each < MOST_PIECES ? each : MOST_PIECES);
}

DEVICE Phase first_phase(const gpu_pulls &pulls, bool sending) {
    if (!(pulls.transfers[sending] & port_bit(lane_index()))) return Phase::copying;
    return sending ? Phase::offering : Phase::expecting;
}

// Whether a transfer that is not copying can take a step. Its first slot tells a receiver what
// kind of step that is.
DEVICE bool can_step(const gpu_rank &me, gpu_link &link, fifo_header stamp, Phase &phase) {
    if (phase == Phase::offering) return has_room(link);
    if (phase == Phase::offered) return (link.credit = load_credit<false>(link)) == link.slot;
    if (phase == Phase::answering || phase == Phase::pulling) return true;
    uint32_t bytes;
    if (!has_arrived<false, false>(me, link, stamp, &bytes)) return false;
    if (phase == Phase::expecting) phase = bytes ? Phase::copying : Phase::answering;
    return true;
}

DEVICE const char *pull_source(const gpu_pulls &pulls, const gpu_link &link) {
    return pulls.base + link.peer * pulls.stride + load_relaxed(&pull_slot(link)->offset);
}

DEVICE void answer(gpu_link &link, bool is_accepted) {
    store_relaxed(&pull_slot(link)->is_accepted, is_accepted);
    link.slot++;
}

// Ends a step in any phase but `copying`, and returns whether the transfer goes on. A receiver's
// fence and credit must follow.
DEVICE bool finish_pull_step(const gpu_pulls &pulls, const transfer &transfer, gpu_link &link,
                             fifo_header stamp, Phase &phase, uint64_t &start) {
    if (phase == Phase::offering) {
        store_words_relaxed(pull_slot(link), {pulls.id, uint64_t(transfer.input - pulls.origin)});
        fence_release();
        publish(link, stamp, 0);
        phase = Phase::offered;
    } else if (phase == Phase::offered) {
        phase = Phase::copying;
        if (!load_relaxed(&pull_slot(link_after(link, -1))->is_accepted)) return true;
        publish(link, stamp, 0);
        return false;
    } else if (phase == Phase::answering && load_relaxed(&pull_slot(link)->id) != pulls.id) {
        answer(link, false);
        phase = Phase::copying;
    } else if (phase == Phase::answering) {
        start = start / transfer.piece_bytes * pull_piece_bytes(transfer);
        phase = Phase::pulling;
    } else if (phase == Phase::pulling) {
        start += uint64_t(transfer.channels) * pull_piece_bytes(transfer);
        if (start < transfer.bytes) return true;
        answer(link, true);
        phase = Phase::closing;
    } else {
        link.slot++;
        return false;
    }
    return true;
}
