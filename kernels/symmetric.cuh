// A short path for a collective on windows that all ranks pass with the same offsets. A kernel of a
// few microseconds spends much of its time fetching instructions, so this code runs straight
// through.
//
// A block takes the handshake of its first channel as a barrier. If the ranks' offers differ, it
// gives its channels back, and the usual path then makes the same offer again.
#pragma once

#include "handshake.cuh"

template <class Element>
constexpr bool has_symmetric_path = sizeof(typename Element::Stored) > 1 && !is_generic<Element>;

// Sums or copies this rank's part of the array, with eight loads in flight in each thread.
template <class Element>
struct SymmetricMove {
    const gpu_symmetric &part;

    // More than half of `width` ranks take part. The vectors that were not read are zeros.
    template <int width>
    DEVICE Vector combine(const Vector (&vectors)[width]) const {
        if (count_bits(part.from) == 1) {
            Vector only = {};
            FOR_UNROLLED (Vector one : vectors)
                only = {only.x | one.x, only.y | one.y, only.z | one.z, only.w | one.w};
            return only;
        }
        auto sums = Values<Element, Vector>::of(vectors[0]);
        FOR_UNROLLED (int rank = 1; rank < width; rank++)
            if (rank <= width / 2 || part.from & port_bit(rank))
                sums.template fold<COMM_SUM>(sums.of(vectors[rank]));
        return sums.rounded();
    }

    // The blocks take a warp's width in turn, so that a small part keeps them all busy.
    template <int width>
    DEVICE void make() const {
        constexpr uint32_t count = FAST_DIRECT_RANKS / width, vector_bytes = sizeof(Vector);
        uint32_t warp = thread_index() / WARP_THREADS * block_count() + block_index();
        uint32_t stride = block_count() * thread_count() * vector_bytes;
        FOR_ROLLED (uint32_t first = (warp * WARP_THREADS + lane_index()) * vector_bytes;
                    first < part.bytes; first += count * stride) {
            Vector vectors[count][width] = {};
            FOR_UNROLLED (uint32_t i = 0, at = first; i < count; i++, at += stride)
                FOR_UNROLLED (int rank = 0; rank < width; rank++)
                    load_bulk_if<false>(at < part.bytes && part.from & port_bit(rank),
                                        part.input + at + rank * part.input_stride,
                                        vectors[i][rank]);
            FOR_UNROLLED (uint32_t i = 0, at = first; i < count; i++, at += stride) {
                if (at >= part.bytes) break;
                Vector result = combine(vectors[i]);
                FOR_UNROLLED (int rank = 0; rank < width; rank++)
                    store_bulk_if(part.to & port_bit(rank),
                                  part.output + at + rank * part.output_stride, result);
            }
        }
    }
};

// A whole block calls this. Its last warp has a lane for each peer, and lanes 0 and 1 also claim
// the block's two channels.
template <class Element>
DEVICE Agreement try_symmetric(const gpu_collectives &arguments) {
    const gpu_rank &me = arguments.me;
    bool is_control = thread_index() >= thread_count() - WARP_THREADS;
    int lane = lane_index(), channel = block_index() + lane * block_count();
    bool claims = is_control && lane < 2 && channel < arguments.channels;
    const gpu_link *stored = &me.links[gpu_link_index(me.nranks, block_index(), lane, false)];
    SymmetricMove<Element> move = {arguments.symmetric};
    gpu_link from = {}, to = {};
    uint64_t finished = 0, first_finished = 0;
    Agreement agreed = USE_FIFOS;
    bool has_offered = false;
    auto handshake = [&] {
        const work &work = *arguments.works;
        return Handshake(me, from, to, first_finished,
                         fifo_stamp(work.signature, work.root, first_finished + 1));
    };
    begin_kernel(me, COLLECTIVE_EXITS);
    if (is_control) {
        if (claims) finished = local_exchange(&me.sequences[channel], CLAIMED);
        if (lane < me.nranks && lane != me.rank) from = stored[0], to = stored[1];
        first_finished = warp_read(finished, 0);
        has_offered = claim_holds(me, finished);
        agreed = ABORTED;
        if (has_offered) {
            begin_collective(me, *arguments.works, first_finished + 1, channel == 0);
            if (from.end.credit) give_credit(from); // The previous kernel may owe it.
            agreed = handshake().agree_on_offsets(arguments.offer);
        }
    }
    bool moves = block_any(agreed == USE_BUFFERS);
    if (moves) {
        admit_next_kernel();
        if (me.nranks > 4)
            move.template make<8>();
        else if (me.nranks > 2)
            move.template make<4>();
        else
            move.template make<2>();
        block_any(false);
        if (is_control && !handshake().exchange_done_flags()) agreed = ABORTED;
    }
    if (claims && agreed != ABORTED) me.sequences[channel] = finished + moves;
    if (block_any(agreed == ABORTED)) {
        if (has_offered) handshake().withdraw(*arguments.works);
        if (is_control && channel == 0) note_failure(me.status, me.journal, finished, 0);
        block_any(false);
        return ABORTED;
    }
    return moves ? USE_BUFFERS : USE_FIFOS;
}
