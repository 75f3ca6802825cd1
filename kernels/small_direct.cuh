// Moves a piece of any size for a kernel of direct_single.cuh.
#pragma once

#include "direct_single.cuh"

// Up to eight lines are in flight, from as many sources as there are.
template <class Element>
DEVICE bool make_move(const gpu_rank &me, const LineMove<Element> &lines, const Slots &slots) {
    if (!lines.folds())
        return lines.lines_each > 2 ? lines.template copy<8>(me, slots)
                                    : lines.template copy<2>(me, slots);
    if constexpr (sizeof(typename Element::Stored) >
                  1) { // Sums of bytes would not fit the registers.
        if (me.nranks <= 2) return lines.template fold<2, 4>(me, slots);
        if (me.nranks <= 4) return lines.template fold<4, 2>(me, slots);
    }
    return lines.template fold<8, 1>(me, slots);
}

template <class Element>
DEVICE bool move_piece(const gpu_direct_single &arguments, const Slots *slots, uint32_t piece) {
    await_previous_kernel();
    if (block_any(false)) return false;
    bool going = true;
    FOR_ROLLED (int index = 0; going && index < direct_phases(&arguments.work); index++)
        going = make_move(arguments.me, share_of<Element, false>(arguments, index, piece),
                          slots[index]);
    return !block_any(!going);
}
