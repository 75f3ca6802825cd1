// The body of every collective's kernel. It gives each team a channel and its links, and runs an
// algorithm on them for each work of the launch.
#pragma once

#include "symmetric.cuh"

// A kernel file derives a struct from this one, and adds two functions. `peer` gives the rank
// behind a port, or -1. `run` takes all steps of a work on one channel, and returns false after an
// abort.
struct DefaultAlgorithm {
    static constexpr bool has_handshake = false;   // See zero_copy.h.
    static constexpr bool is_hierarchical = false; // It has STAGES_BY_RAIL.

    static DEVICE route find_route(const gpu_rank &me, const work &work, int channel) {
        return me.routes[route_index(&work, channel, me.ring_count)];
    }

    static DEVICE bool has_two_directions(const work &) { return false; }
};

// Port r leads to rank r.
struct AllPairs : DefaultAlgorithm {
    static DEVICE route find_route(const gpu_rank &me, const work &, int) {
        return direct_route(me.rank, me.nranks);
    }

    static DEVICE int peer(const work &, const route *place, int port, bool sending) {
        return direct_peer(place, port, sending);
    }
};

// Where GPU memory keeps the link behind this lane's port between kernels.
template <class Algorithm>
DEVICE gpu_link &stored_link(const gpu_rank &me, int channel, int direction, int peer,
                             bool sending) {
    if (Algorithm::is_hierarchical)
        channel = stages_link_channel(lane_index(), channel, direction, me.channels);
    return me.links[gpu_link_index(me.nranks, channel, peer, sending)];
}

// The control warp loads the links behind the team's ports into shared memory.
template <class Algorithm>
DEVICE void load_links(const gpu_rank &me, const work &work, ChannelState &state, int channel,
                       int direction) {
    route place = Algorithm::find_route(me, work, channel);
    int port = lane_index();
    int from = Algorithm::peer(work, &place, port, false);
    int to = Algorithm::peer(work, &place, port, true);
    gpu_link from_link = {}, to_link = {};
    if (from >= 0) from_link = stored_link<Algorithm>(me, channel, direction, from, false);
    if (to >= 0) to_link = stored_link<Algorithm>(me, channel, direction, to, true);

    state.from[port] = from_link;
    state.to[port] = to_link;
    state.owed[port] = 0;
    if (port == 0) state.rank_route = place;
    if (Algorithm::is_hierarchical && from == me.rank)
        state.slots.from[port] = state.slots.to[port] = slot_of<false>(from_link); // the stash
}

// Both directions of a channel load the same links, so each stores only those that it has used.
template <class Algorithm>
DEVICE void store_links(const gpu_rank &me, const ChannelState &state, int channel, int direction) {
    const gpu_link &from = state.from[lane_index()], &to = state.to[lane_index()];
    if (from.used)
        store_link(stored_link<Algorithm>(me, channel, direction, from.peer, false), from);
    if (to.used) store_link(stored_link<Algorithm>(me, channel, direction, to.peer, true), to);
}

// Runs a work on the FIFOs, unless the ranks agree on zero-copy. Returns false after an abort.
template <class Algorithm, class Channel>
DEVICE bool run_work(const Channel &channel, const work &work, const gpu_collectives &arguments) {
    if constexpr (Algorithm::has_handshake)
        if (arguments.tries_handshake) {
            ChannelState &state = channel.state;
            Agreement agreed =
                try_handshake<typename Channel::Element>(arguments, work, channel.index, state);
            if (agreed != USE_FIFOS) return agreed == USE_BUFFERS;
            if (Team::is_control_warp())
                load_links<Algorithm>(channel.me, work, state, channel.index, 0);
            Team::any(false);
        }
    return Algorithm::run(channel, work);
}

// Copies the works to shared memory. If they stayed in the kernel's arguments, the compiler would
// hoist all that derives from them into registers.
DEVICE void copy_works(work *works, const gpu_collectives &arguments) {
    const auto *from = reinterpret_cast<const uint64_t *>(arguments.works);
    if (thread_index() < arguments.count * sizeof(work) / sizeof *from)
        reinterpret_cast<uint64_t *>(works)[thread_index()] = from[thread_index()];
    static_assert(sizeof arguments.works <= BLOCK_THREADS / 2 * sizeof *from, "a word a thread");
}

// All threads of a block that has succeeded call this, after a barrier.
DEVICE void end_works(const gpu_rank &me) {
    if (thread_index() != 0) return;
    tell_proxy(me, COLLECTIVE_EXITS);
    leave(me, COLLECTIVE_EXITS);
}

// All threads of an aborted block call this.
DEVICE void fail_works(const gpu_rank &me, const work *works, int count) {
    leave_failed(me, COLLECTIVE_EXITS, [&] {
        note_failure_elsewhere(me, count);
        for (int i = 0; i < count; i++) poison_output(me, works[i]);
    });
}

// Each team runs a channel of its own, or the two teams of a block run the two directions of one.
template <class Algorithm, class Element, bool latency>
DEVICE void run_collectives(const gpu_collectives &arguments) {
    BLOCK_SHARED ChannelState states[2];
    BLOCK_SHARED work works[MAX_BATCH];
    const gpu_rank &me = arguments.me;
    if constexpr (Algorithm::has_handshake && has_symmetric_path<Element>)
        if (arguments.offer.is_symmetric) {
            Agreement agreed = try_symmetric<Element>(arguments);
            if (agreed == USE_BUFFERS) return end_works(me);
            if (agreed == ABORTED) return fail_works(me, arguments.works, 1);
        }
    ChannelState &state = states[Team::index()];
    bool paired = Algorithm::has_two_directions(arguments.works[0]);
    int direction = paired ? Team::index() : 0, port = lane_index();
    int index = block_index() + (paired ? 0 : Team::index() * block_count());
    bool is_control = Team::is_control_warp() && index < arguments.channels, going = true;
    bool tries_handshake = Algorithm::has_handshake && arguments.tries_handshake;
    copy_works(works, arguments);
    if (tries_handshake) find_matching_mappings(arguments, state.slots);

    begin_kernel(me, COLLECTIVE_EXITS);
    if (is_control) {
        uint64_t sequence = direction == 0 ? claim(me, index) : 0;
        if (tries_handshake)
            load_links<AllPairs>(me, arguments.works[0], state, index, direction);
        else
            load_links<Algorithm>(me, arguments.works[0], state, index, direction);
        going = claim_holds(me, sequence);
        if (going && state.from[port].end.credit)
            give_credit(state.from[port]); // The previous kernel may owe it.
        if (port == 0) state.sequence = sequence;
    }
    going = !block_any(!going);
    // Merged works all start now. A mismatch on any channel then finds its call in the journal.
    if (arguments.is_merged && going && block_index() == 0 && int(thread_index()) < arguments.count)
        begin_collective(me, works[thread_index()], states[0].sequence + thread_index() + 1, true);

    // Channel 0 counts the works that it has no part in too, so its count is their number.
    int done = 0;
    FOR_ROLLED (int i = 0; going && i < arguments.count; i++) {
        uint32_t first_piece = index - arguments.first_channels[i];
        done += index == 0 || first_piece < works[i].channels;
        if (first_piece >= works[i].channels) continue;
        if (is_control) {
            warp_barrier();
            if (port == 0)
                state.stamp =
                    fifo_add_tag(begin_collective(me, works[i],
                                                  states[Team::index() - direction].sequence + done,
                                                  index == 0 && direction == 0),
                                 arguments.tags[i]);
            warp_barrier();
        }
        Channel<Element, latency> channel = {me, state, index, direction, first_piece};
        going = run_work<Algorithm>(channel, works[i], arguments);
    }

    if (block_any(!going)) {
        if (block_index() == 0 && thread_index() == 0)
            note_failure(me.status, me.journal, states[0].sequence, 0);
        return fail_works(me, works, arguments.count);
    }
    admit_next_kernel();
    if (is_control) {
        store_links<Algorithm>(me, state, index, direction);
        if (port == 0 && direction == 0) me.sequences[index] = state.sequence + done;
    }
    block_any(false);
    end_works(me);
}

// A kernel has one block on a multiprocessor. The bandwidth protocol needs all those registers for
// loads in flight, and the latency protocol needs them so as not to spill.
#define BANDWIDTH_KERNEL(file, Algorithm, type, Element)                                           \
    COMM_KERNEL(file##_bandwidth_##type, BLOCK_THREADS, gpu_collectives) {                         \
        run_collectives<Algorithm, Element, false>(arguments);                                     \
    }

// Defines the kernels of both protocols for one type. `file` is the name of the kernel file.
#define COLLECTIVE_KERNELS(file, Algorithm, type, Element)                                         \
    BANDWIDTH_KERNEL(file, Algorithm, type, Element)                                               \
    COMM_KERNEL(file##_latency_##type, BLOCK_THREADS, gpu_collectives) {                           \
        run_collectives<Algorithm, Element, true>(arguments);                                      \
    }
