// NVLS: the direct and the hierarchical algorithms, with the NVSwitch reducing and multicasting
// within the host. One kernel serves all types. GPUs that lack the instructions get no kernel.
//
// The steps are the usual ones, and so are the headers and credits on the links within the host.
// But those links carry no data. That lies in a multicast FIFO, whose slots have a part for each
// rank of the host. A rank scatters into all parts of its own copy of a slot, and then reduces its
// own part of all copies. It multicasts a result to its own part of the next slot, and gathers from
// the other parts of its own copy.
//
// Whenever a rank fills a slot of that FIFO, it sends a header to every rank of the host. So room
// on all links means that the slot is free, as the FIFO is as deep as they are.
#include <multimem.cuh>

#ifdef HAS_MULTIMEM
#include "nvls_moves.cuh"
#include "rail_pattern.cuh"
#include "stages.cuh"

using ByteChannel = Channel<Plain<uint8_t>, false>;

DEVICE int own_port_of(const work &work, const route *place) {
    return work.stages ? stages_own_port(place, false) : direct_own_port(place);
}

DEVICE uint32_t host_ports_of(const work &work, const route *place) {
    return work.stages ? stages_host_ports(place, false) : direct_everyone(place);
}

// The multicast FIFO is the link to the own rank; see draft_multicast_fifos.
struct SwitchChannel : ByteChannel {
    // Every rank fills a slot before it reads the others' parts of it.
    DEVICE void point_at_parts(int own_port, uint32_t host) const {
        const gpu_link &fifo = state.to[own_port];
        int port = lane_index();
        auto part_of = [&](uint64_t slot) {
            uint32_t part = (uint32_t(slot) & (fifo.depth - 1)) * count_bits(host) + port;
            return fifo.end.payload + (size_t(part) << fifo.slot_shift);
        };
        if (!(host & port_bit(port))) return;
        state.slots.to[port].at = part_of(fifo.slot);
        state.slots.from[port].at = part_of(fifo.slot - 1);
    }

    DEVICE void make(const work &work, int own_port, uint32_t host, bool scatters, const move &move,
                     ThreadGroup group) const {
        const Slots &slots = state.slots;
        const fifo_end &fifo = state.to[own_port].end;
        auto through_switch = [&](const Slot &own) {
            return reinterpret_cast<char *>(fifo.control) + (own.at - fifo.payload);
        };
        Ends ends = ends_of(slots, own_port, work, move, move.from_offset, move.to_offset);
        SwitchMove switched = {nullptr, nullptr, move.bytes, move.finishes};
        if (scatters) {
            ends.target = slots.to[lane_index()].at;
            ends.to = move.to ? move.to : port_bit(own_port);
            ends.buffers = 0;
        }
        if ((move.from & host) == host) {
            switched.reduced = through_switch(slots.from[own_port]);
            ends.from &= ~host;
        }
        if ((move.to & host) == host) {
            switched.multicast = through_switch(slots.to[own_port]);
            ends.to &= ~host | port_bit(own_port);
        }
        make_switch_move(ends, work, switched, group);
    }

    // As Channel::take. A scatter gets one more move, which the patterns then make for the own
    // rank.
    template <int fast_sources = 0, class Mover = void, class MoveAt>
    DEVICE bool take(const work &work, int own_port, const step &step, MoveAt move_at) const {
        uint32_t host = host_ports_of(work, own_route());
        bool going = true, scatters = kind_reduces(work.kind) && step.fill & host && !step.await;
        if (Team::is_control_warp()) {
            give_owed_credits();
            point_at_slots(step);
            warp_barrier();
            point_at_parts(own_port, host);
            going = await<false>(step.fill, step.await);
            fence_alias();
        }
        if (Team::any(!going)) return false;
        Team::share(step.moves + scatters, [&](int j, ThreadGroup group) {
            make(work, own_port, host, scatters, move_at(j), group);
        });
        Team::any(false);
        if (!Team::is_control_warp()) return true;
        finish_step(step, step.send);
        if (lane_index() == own_port && step.send & host) {
            state.to[own_port].slot++;
            state.to[own_port].used = true;
        }
        return true;
    }

    // Waits until the other ranks have read all that this one has scattered. CUDA does not say
    // that they still could once this rank has exited.
    DEVICE bool await_readers(const work &work) const {
        bool going = true;
        if (Team::is_control_warp()) {
            give_owed_credits();
            gpu_link &to = state.to[lane_index()];
            bool is_reader =
                host_ports_of(work, own_route()) & port_bit(lane_index()) && to.peer != me.rank;
            going = warp_wait(me, WAIT_COLLECTIVE, [&] {
                if (is_reader) to.credit = load_credit<true>(to);
                return is_reader && to.credit < to.slot ? to.peer : -1;
            });
        }
        return !Team::any(!going);
    }
};

struct Nvls : Stages<RailPattern> {
    static DEVICE int peer(const work &work, const route *place, int port, bool sending) {
        if (!work.stages)
            return sending && port == place->index ? port : direct_peer(place, port, sending);
        if (sending && port == stages_own_port(place, false))
            return place->ranks[place->index * place->rail_count + port];
        return Stages::peer(work, place, port, sending);
    }

    static DEVICE bool run_direct(const SwitchChannel &channel, const work &work) {
        cursor at = channel.start(work);
        FOR_ROLLED (; at.piece < work.pieces; at.piece += work.channels)
            FOR_ROLLED (at.index = 0; at.index < direct_steps(&at); at.index++)
                if (!channel.take(work, channel.me.rank, direct_step(&at, {}),
                                  [&](int j) { return direct_move(&at, j); }))
                    return false;
        return true;
    }

    static DEVICE bool run(const SwitchChannel &channel, const work &work) {
        if (!(work.stages ? Stages::run(channel, work) : run_direct(channel, work))) return false;
        return work.kind != KIND_REDUCE_SCATTER || channel.await_readers(work);
    }
};

// ---- Windows ----

// The switch serves the buffers that were offered: all but an all-gather's input and a
// reduce-scatter's output.
DEVICE void move_between_windows(const ByteChannel &channel, const work &work, const offer &mine) {
    const route *place = channel.own_route();
    uint32_t own = port_bit(place->index);
    FOR_ROLLED (uint64_t piece = channel.first_piece; piece < work.pieces; piece += work.channels) {
        move move = zero_copy_move(&work, place, piece);
        Ends ends = {work.input + move.input_offset,
                     work.output + move.output_offset,
                     mine.input.id ? 0 : own,
                     mine.output.id ? 0 : own,
                     place->index,
                     own};
        SwitchMove switched = {
            mine.input.id ? mine.input.base + mine.input.offset + move.input_offset : nullptr,
            mine.output.id ? mine.output.base + mine.output.offset + move.output_offset : nullptr,
            move.bytes, true};
        make_switch_move(ends, work, switched, {Team::thread(), Team::threads()});
    }
    Team::any(false);
}

// As try_handshake.
DEVICE Agreement try_windows(const ByteChannel &channel, const work &work, const offer &mine) {
    auto handshake = [&] { return Handshake(channel.me, channel.state); };
    bool is_control = Team::is_control_warp();
    Agreement agreed = USE_FIFOS;
    if (is_control) { // An offer's bases are multicast addresses, so the offsets must be equal.
        agreed = handshake().agree_on_offsets(mine);
        fence_alias();
    }
    if (Team::any(agreed == USE_BUFFERS)) {
        admit_next_kernel();
        move_between_windows(channel, work, mine);
        if (is_control) {
            agreed = handshake().exchange_done_flags() ? USE_BUFFERS : ABORTED;
            fence_alias();
        } else {
            agreed = USE_BUFFERS;
        }
    }
    if (agreed == ABORTED) {
        handshake().withdraw(work);
        fence_alias(); // The poison must come after the peers' multicast stores.
    }
    return Team::any(agreed == ABORTED) ? ABORTED : agreed;
}

template <>
DEVICE bool run_work<Nvls>(const ByteChannel &channel, const work &work,
                           const gpu_collectives &arguments) {
    Agreement agreed =
        arguments.tries_handshake ? try_windows(channel, work, arguments.offer) : USE_FIFOS;
    return agreed == USE_FIFOS ? Nvls::run(SwitchChannel{channel}, work) : agreed == USE_BUFFERS;
}

BANDWIDTH_KERNEL(nvls, Nvls, uint8, Plain<uint8_t>)
#endif
