/* Lets a run of small collectives in a merged group share their messages between hosts. Their
 * inputs are copied into one buffer, a single collective works on that in place, and the results
 * are copied out. That collective is the pack's combined call.
 *
 * A pack holds either broadcasts and all-gathers, or reductions of one type and operator. Its
 * layout follows from the calls' signatures and roots. So does its length, except that it ends
 * before a call that reads what it writes. Ranks that end it differently find a mismatch. */
#ifndef COMM_ENGINE_PACKING_H
#define COMM_ENGINE_PACKING_H

#include "engine/gpu/pack_arguments.h"
#include "engine/task.h"

/* Where a call's whole array lies in the buffer. If the call has chunks, they are `stride` apart.
 */
struct packed_place {
    uint32_t offset, stride;
};

struct pack {
    struct work combined; /* It has no buffers yet. */
    struct packed_place places[PACKED_CALLS];
};

/* The size of the buffer, which is zero for a communicator that never packs. */
size_t packing_buffer_bytes(const struct rank_view *view);

/* Sets place.packed in the first call of each pack. */
void packing_choose(struct task *tasks, int count);

void packing_lay_out(struct pack *pack, const struct task *tasks, int count);

/* The bytes of its output that a call changes on this rank. An in-place root changes none. */
uint64_t packing_written_bytes(const struct work *work, int rank);

#endif
