// A single one-shot between a few hosts, in the latency protocol and with one piece on each
// channel. It sends the same as stages.cu, or as direct.cu if the hosts have one rank each, so each
// rank may choose either. It takes as few instructions and memory round trips as possible.
//
// A block is one channel, and its last warp is the control warp. Each other thread takes the same
// line of every rail's part through all stages, so a call may be in place.
#include "small_stages_links.cuh"
#include "tiny.cuh"

template <class Bits>
DEVICE_CALLED uint64_t load_ragged(const char *at, int bytes) {
    return load_elements<Bits>(at, bytes);
}

template <class Bits>
DEVICE_CALLED void store_ragged(char *at, int bytes, uint64_t payload) {
    store_elements<Bits>(at, bytes, payload);
}

// The payload of the only line that is not zero, or of several that are equal.
DEVICE uint64_t only_payload(const RankLines &lines) {
    uint64_t payload = 0;
    FOR_UNROLLED (Words line : lines) payload |= payload_of(line);
    return payload;
}

// One line of the block's piece, in all parts of one chunk. The functions that wait return false
// after an abort.
template <class Element>
struct StageLine {
    using Bits = BitsOf<typename Element::Stored>;
    using Sums = Values<Element, uint64_t>;

    const gpu_small_stages &arguments;
    const work &operation;
    const Slots *slots;
    uint32_t chunk, own;
    uint32_t at, first; // its payload's offset in the piece, and in the part
    uint32_t local_at;  // A slot within the host holds the other hosts' chunks side by side.
    int left;           // the bytes from there to the end of a whole part's piece
    uint64_t parts;

    DEVICE StageLine(const gpu_small_stages &launch, const Slots *slot_sets, uint32_t line)
        : arguments(launch), operation(launch.work), slots(slot_sets),
          chunk(line >> launch.lines_shift), own(port_bit(launch.rail)),
          at((line - (chunk << launch.lines_shift)) * LINE_PAYLOAD_BYTES),
          first(block_index() * operation.piece_bytes + at),
          local_at(chunk ? (chunk - 1) * operation.piece_bytes + at : at),
          left(int(operation.piece_bytes - at)), parts(launch.parts[chunk]) {
        if (left > int(operation.chunk_bytes - first)) left = int(operation.chunk_bytes - first);
    }

    // The bit of the host that the chunk belongs to.
    DEVICE uint32_t owner() const {
        return port_bit(wrap(int(arguments.host + chunk), int(arguments.hosts)));
    }

    // ---- The caller's buffers, whose last parts may be short or empty ----

    DEVICE uint32_t part(uint32_t rail) const { return uint8_t(parts >> 8 * rail); }

    DEVICE int bytes(uint32_t rail) const {
        int rest = int(operation.total_bytes - part(rail) * operation.chunk_bytes - first);
        return rest < left ? rest : left;
    }

    DEVICE uint32_t present(uint32_t rails) const {
        uint32_t found = 0;
        FOR_UNROLLED (int rail = 0; rail < SMALL_STAGES_WIDTH; rail++)
            found |= uint32_t(bytes(rail) > 0) << rail;
        return rails & found;
    }

    DEVICE bool is_whole(const char *place, uint32_t rail) const {
        return bytes(rail) >= LINE_PAYLOAD_BYTES &&
               reinterpret_cast<uintptr_t>(place) % LINE_PAYLOAD_BYTES == 0;
    }

    DEVICE uint64_t read(uint32_t rail) const {
        const char *place = operation.input + uint32_t(part(rail) * operation.input_stride + first);
        return is_whole(place, rail) ? *reinterpret_cast<const uint64_t *>(place)
                                     : load_ragged<Bits>(place, bytes(rail));
    }

    DEVICE void write(uint32_t rail, uint64_t payload) const {
        char *place = operation.output + uint32_t(part(rail) * operation.output_stride + first);
        if (is_whole(place, rail))
            *reinterpret_cast<uint64_t *>(place) = payload;
        else
            store_ragged<Bits>(place, bytes(rail), payload);
    }

    // ---- The stages ----

    DEVICE const Slots &scattered() const {
        return slots[operation.has_chunks && chunk == 0 ? SECOND_SLOTS : FIRST_SLOTS];
    }

    DEVICE const Slots &gathered() const {
        return slots[operation.has_chunks && chunk == 0 ? FIRST_SLOTS : SECOND_SLOTS];
    }

    // The loads are on their way while `await_room` runs. The root of a broadcast fills its output
    // as it scatters.
    template <class AwaitRoom>
    DEVICE bool scatter(AwaitRoom await_room) const {
        uint32_t rails = present(arguments.scatter_to);
        uint64_t payloads[SMALL_STAGES_WIDTH] = {};
        FOR_UNROLLED (int rail = 0; rail < SMALL_STAGES_WIDTH; rail++)
            if (rails & port_bit(rail)) payloads[rail] = read(rail);
        if (!await_room()) return false;
        if (!rails) return true;
        send_lines(scattered(), rails, local_at, [&](int rail) { return payloads[rail]; });
        if (operation.kind != KIND_BROADCAST) return true;
        FOR_UNROLLED (int rail = 0; rail < SMALL_STAGES_WIDTH; rail++)
            if (rails & port_bit(rail)) write(rail, payloads[rail]);
        return true;
    }

    // Gives what the host contributes to this rail's part, and for a reduction also its sums before
    // rounding. The lines stay in their slots, so a second call takes the place of a stash.
    DEVICE bool collect(uint64_t &payload, Sums &sums) const {
        payload = arguments.sources & own ? read(arguments.rail) : 0;
        sums = Sums::of(payload);
        if (arguments.sources == own) return true;
        RankLines lines;
        if (!await_lines(arguments.me, scattered(), arguments.sources & ~own, local_at, payload,
                         lines))
            return false;
        if (operation.kind == KIND_BROADCAST) {
            payload = only_payload(lines);
        } else {
            sums = fold_lines<Element>(operation, arguments.rails, lines);
            payload = finished<Element>(operation, sums, 1);
        }
        return true;
    }

    DEVICE bool send_out() const {
        uint64_t payload;
        Sums sums;
        if (bytes(arguments.rail) <= 0) return true;
        if (!collect(payload, sums)) return false;
        send_lines(slots[NETWORK_SLOTS], chunk ? owner() : arguments.network_to, at,
                   [&](int) { return payload; });
        return true;
    }

    // A sum that several ranks compute, or that the flat one-shot does, runs in the order of the
    // hosts. Any other goes on from the own host's.
    DEVICE uint64_t fold_hosts(Sums sums, const RankLines &lines) const {
        bool is_in_order = operation.has_stash || !operation.stages;
        uint32_t hosts = is_in_order ? port_bit(arguments.hosts) - 2 : arguments.network_from;
        if (is_in_order) sums = Sums::of(payload_of(lines[0]));
        with_fold<Element>(operation, [&](auto fold_into) {
            FOR_UNROLLED (int host = 0; host < SMALL_STAGES_WIDTH; host++)
                if (hosts & port_bit(host)) fold_into(sums, Sums::of(payload_of(lines[host])));
        });
        return finished<Element>(operation, sums, operation.divisor);
    }

    // Completes this rail's part, and gives it to its targets.
    DEVICE bool receive() const {
        uint64_t payload = 0;
        Sums sums = {};
        if (bytes(arguments.rail) <= 0) return true;
        if (chunk == 0 && arguments.sources && !collect(payload, sums)) return false;
        uint32_t hosts = operation.kind != KIND_ALL_GATHER ? arguments.network_from
                         : chunk                           ? owner()
                                                           : 0;
        if (hosts) {
            RankLines lines;
            if (!await_lines(arguments.me, slots[NETWORK_SLOTS], hosts, at, payload, lines))
                return false;
            payload = kind_reduces(operation.kind) ? fold_hosts(sums, lines) : only_payload(lines);
        }
        if (arguments.targets & ~own)
            send_lines(gathered(), arguments.targets & ~own, local_at,
                       [&](int) { return payload; });
        if (arguments.targets & own) write(arguments.rail, payload);
        return true;
    }

    DEVICE bool gather() const {
        uint32_t rails = present(arguments.gather_from);
        RankLines lines;
        if (!await_lines(arguments.me, gathered(), rails, local_at, 0, lines)) return false;
        FOR_UNROLLED (int rail = 0; rail < SMALL_STAGES_WIDTH; rail++)
            if (rails & port_bit(rail)) write(rail, payload_of(lines[rail]));
        return true;
    }
};

// Its four barriers pair with those of StageLinks. It returns false after an abort.
template <class Element>
DEVICE bool move_piece(const gpu_small_stages &arguments, const Slots *slots) {
    using Line = StageLine<Element>;
    uint32_t threads = thread_count() - WARP_THREADS;
    bool going = true;
    // A line belongs to the same thread in every stage.
    auto for_each_line = [&](bool has_part, uint32_t first_chunk, uint32_t end_chunk, auto take) {
        uint32_t end = has_part ? end_chunk << arguments.lines_shift : 0;
        FOR_ROLLED (uint32_t line = thread_index(); going && line < end; line += threads)
            if (line >> arguments.lines_shift >= first_chunk)
                going = take(Line(arguments, slots, line));
    };
    bool only_scatters = arguments.work.kind == KIND_REDUCE_SCATTER;

    begin_kernel(arguments.me, COLLECTIVE_EXITS);
    bool has_room = false;
    auto await_room = [&] { return has_room || (has_room = !block_any(false)); };
    for_each_line(arguments.scatter_to, 0, arguments.chunks,
                  [&](const Line &line) { return line.scatter(await_room); });
    if (!going || !await_room()) return false;
    for_each_line(arguments.network_to, only_scatters, only_scatters ? arguments.chunks : 1,
                  [](const Line &line) { return line.send_out(); });
    if (block_any(!going) || block_any(false)) return false;
    for_each_line(arguments.targets, 0, only_scatters ? 1 : arguments.chunks,
                  [](const Line &line) { return line.receive(); });
    for_each_line(arguments.gather_from, 0, arguments.chunks,
                  [](const Line &line) { return line.gather(); });
    return !block_any(!going);
}

template <class Element>
DEVICE void run_small_stages(const gpu_small_stages &arguments) {
    BLOCK_SHARED Slots slots[SLOT_SETS];
    const gpu_rank &me = arguments.me;
    if (thread_index() >= thread_count() - WARP_THREADS) {
        StageLinks links(arguments);
        if (links.run(slots)) return;
        if (block_index() == 0 && lane_index() == 0)
            note_failure(me.status, me.journal, links.sequence, 0);
    } else if (move_piece<Element>(arguments, slots)) {
        return;
    }
    leave_failed(me, COLLECTIVE_EXITS, [&] {
        note_failure_elsewhere(me, 1);
        poison_output(me, arguments.work);
    });
}

#define SMALL_STAGES_KERNEL(type, Element)                                                         \
    COMM_KERNEL(small_stages_latency_##type, BLOCK_THREADS + WARP_THREADS, gpu_small_stages) {     \
        run_small_stages<Element>(arguments);                                                      \
    }
FOR_EACH_TYPE(SMALL_STAGES_KERNEL)
