// The body of a collective's kernel: it gives each team its channel and links, and runs an
// algorithm on them for each work of the launch.
#pragma once

#include "shortcut.cuh"

// What an algorithm tells run_collectives, besides `run`, if it has nothing special to say.
struct UsualAlgorithm {
    static constexpr bool negotiates = false, is_staged = false, has_shortcut = false;

    static DEVICE route place(const gpu_rank &me, const work &work, int channel) {
        return me.routes[route_index(&work, channel, me.ring_count)];
    }

    static DEVICE bool has_two_strands(const work &) { return false; }
};

// Ports are ranks.
struct AllPairs : UsualAlgorithm {
    static DEVICE route place(const gpu_rank &me, const work &, int) {
        return direct_route(me.rank, me.nranks);
    }

    static DEVICE int peer(const work &, const route *place, int port, bool) {
        return direct_peer(place, port);
    }
};

// Where the link behind this lane's port is kept.
template <class Algorithm>
DEVICE gpu_link &stored_link(const gpu_rank &me, int channel, int strand, int peer, bool sending) {
    if (Algorithm::is_staged)
        channel = stages_link_channel(lane_index(), channel, strand, me.channels);
    return me.links[gpu_link_index(me.nranks, channel, peer, sending)];
}

// For the warp that minds the links: loads those of the team's ports.
template <class Algorithm>
DEVICE void load_links(const gpu_rank &me, const work &work, ChannelState &state, int channel,
                       int strand) {
    route place = Algorithm::place(me, work, channel);
    int port = lane_index();
    int from = Algorithm::peer(work, &place, port, false);
    int to = Algorithm::peer(work, &place, port, true);
    gpu_link from_link = {}, to_link = {};
    if (from >= 0) from_link = stored_link<Algorithm>(me, channel, strand, from, false);
    if (to >= 0) to_link = stored_link<Algorithm>(me, channel, strand, to, true);

    state.from[port] = from_link;
    state.to[port] = to_link;
    state.owed[port] = 0;
    if (port == 0) state.place = place;
    if (Algorithm::is_staged && from == me.rank)
        state.slots.from[port] = state.slots.to[port] = slot_of<false>(from_link); // the stash
}

// Two strands load the same links but use different ones.
template <class Algorithm>
DEVICE void store_links(const gpu_rank &me, const ChannelState &state, int channel, int strand) {
    const gpu_link &from = state.from[lane_index()], &to = state.to[lane_index()];
    if (from.used)
        store_counters(stored_link<Algorithm>(me, channel, strand, from.peer, false), from);
    if (to.used) store_counters(stored_link<Algorithm>(me, channel, strand, to.peer, true), to);
}

// Runs a work on the FIFOs, unless the ranks agree to do without. False after an abort.
template <class Algorithm, class Channel>
DEVICE bool run_work(const Channel &channel, const work &work, const gpu_collectives &arguments) {
    using Element = typename Channel::Element;
    ChannelState &state = channel.state;
    Agreement agreed = USE_FIFOS;
    if constexpr (Algorithm::has_shortcut)
        if (arguments.tries_shortcut)
            agreed = try_shortcut<Element>(arguments, work, channel.index, state);
    if constexpr (Algorithm::negotiates && !Channel::latency)
        if (agreed == USE_FIFOS && work.negotiates)
            agreed =
                try_zero_copy<Element>(arguments, work, channel.index, state.stamp, state.slots);
    if (agreed != USE_FIFOS) return agreed == USE_BUFFERS;
    if constexpr (Algorithm::negotiates)
        if (arguments.tries_shortcut || work.negotiates) {
            if (Team::minds_links())
                load_links<Algorithm>(channel.me, work, state, channel.index, 0);
            Team::any(false);
        }
    return Algorithm::run(channel, work);
}

// Left among the arguments, all that derives from a work would be hoisted into registers.
DEVICE void copy_works(work *works, const gpu_collectives &arguments) {
    const auto *from = reinterpret_cast<const uint64_t *>(arguments.works);
    if (thread_index() < arguments.count * sizeof(work) / sizeof *from)
        reinterpret_cast<uint64_t *>(works)[thread_index()] = from[thread_index()];
    static_assert(sizeof arguments.works <= BLOCK_THREADS / 2 * sizeof *from, "a word a thread");
}

// An Algorithm says how many strands a work has, where a rank
// stands, who is behind each port, and how to run a work on a channel.
template <class Algorithm, class Element, bool latency>
DEVICE void run_collectives(const gpu_collectives &arguments) {
    BLOCK_SHARED ChannelState states[2];
    BLOCK_SHARED work works[MAX_BATCH];
    const gpu_rank &me = arguments.me;
    ChannelState &state = states[Team::index()];
    bool paired = Algorithm::has_two_strands(arguments.works[0]);
    int strand = paired ? Team::index() : 0, port = lane_index();
    int index = block_index() + (paired ? 0 : Team::index() * block_count());
    bool minds = Team::minds_links() && index < arguments.channels, going = true;
    bool tries_shortcut = Algorithm::has_shortcut && arguments.tries_shortcut;
    copy_works(works, arguments);
    if (tries_shortcut) find_twin_windows(arguments, state.slots);

    await_previous_kernel();
    if (minds) {
        uint64_t sequence = strand == 0 ? claim(me, index) : 0;
        if (tries_shortcut)
            load_links<AllPairs>(me, arguments.works[0], state, index, strand);
        else
            load_links<Algorithm>(me, arguments.works[0], state, index, strand);
        going = claim_holds(me, sequence);
        if (going && state.from[port].end.credit) give_credit(state.from[port]); // may be owed
        if (port == 0) state.sequence = sequence;
    }
    going = !block_any(!going);

    Channel<Element, latency> channel = {me, state, index, strand};
    int done = 0;
    FOR_ROLLED (int i = 0; going && i < arguments.count; i++) {
        if (index >= works[i].channels) continue;
        done++;
        if (minds) {
            warp_barrier();
            if (port == 0)
                state.stamp =
                    begin_collective(me, works[i], states[Team::index() - strand].sequence + done,
                                     index == 0 && strand == 0);
            warp_barrier();
        }
        going = run_work<Algorithm>(channel, works[i], arguments);
    }

    if (block_any(!going)) {
        if (block_index() == 0 && thread_index() == 0)
            note_failure(me.status, me.journal, states[0].sequence, 0);
        return leave_failed(me, COLLECTIVE_EXITS, [&] {
            note_failure_elsewhere(me, arguments.count);
            for (int i = 0; i < arguments.count; i++) poison_output(me, works[i]);
        });
    }
    admit_next_kernel();
    if (minds) {
        store_links<Algorithm>(me, state, index, strand);
        if (port == 0 && strand == 0) me.sequences[index] = state.sequence + done;
    }
    block_any(false);
    if (thread_index() != 0) return;
    tell_proxy(me, COLLECTIVE_EXITS);
    leave(me, COLLECTIVE_EXITS);
}

// The bandwidth protocol needs all the registers that it can get for loads in flight, and the
// latency protocol so as not to spill.
#define COLLECTIVE_KERNELS(family, Algorithm, type, Element)                                       \
    COMM_KERNEL(family##_bandwidth_##type, BLOCK_THREADS, gpu_collectives) {                       \
        run_collectives<Algorithm, Element, false>(arguments);                                     \
    }                                                                                              \
    COMM_KERNEL(family##_latency_##type, BLOCK_THREADS, gpu_collectives) {                         \
        run_collectives<Algorithm, Element, true>(arguments);                                      \
    }
