// The tree. On the way up a rank folds its children's pieces with its own and passes the sum to its
// parent; on the way down it stores the result and passes it to its children. An all-reduce goes
// in both directions at once, with a team for each.
#include "collective.cuh"
#include "collectives/pattern_tree.h"

struct Tree : DefaultAlgorithm {
    // This equals work.has_two_directions, but reading that makes the bandwidth kernels spill more.
    static DEVICE bool has_two_directions(const work &work) { return work.kind == KIND_ALL_REDUCE; }

    static DEVICE int peer(const work &, const route *place, int port, bool sending) {
        return tree_peer(place, port, sending);
    }

    template <class Channel>
    static DEVICE bool run(const Channel &channel, const work &work) {
        cursor at = channel.start(work);
        if (tree_steps(&at) == 0) return true;
        FOR_ROLLED (; at.piece < work.pieces; at.piece += work.channels)
            if (!channel.template pass<3>(work, TREE_OWN_PORT, tree_move(&at, 0))) return false;
        return true;
    }
};

#define TREE_KERNELS(type, Element) COLLECTIVE_KERNELS(tree, Tree, type, Element)
FOR_EACH_TYPE(TREE_KERNELS)
