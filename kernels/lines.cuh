// Makes the moves of a step in the latency protocol. A line is two 8-byte words, each with four
// bytes of payload beside the slot's flag, so the receiver sees from the data itself that it has
// arrived, and no fence is needed.
#pragma once

#include "move.cuh"
#include "wait.cuh"

template <class Stored>
using BitsOf = std::conditional_t<
    sizeof(Stored) == 1, uint8_t,
    std::conditional_t<sizeof(Stored) == 2, uint16_t,
                       std::conditional_t<sizeof(Stored) == 4, uint32_t, uint64_t>>>;

// Loads up to 8 bytes of a caller's buffer, one element at a time, with all loads in flight
// together. `bytes` is what remains of the buffer, and may be zero or negative.
template <class Bits>
DEVICE uint64_t load_elements(const char *at, int bytes) {
    Bits elements[sizeof(uint64_t) / sizeof(Bits)];
    FOR_UNROLLED (int i = 0; i < int(sizeof(uint64_t) / sizeof(Bits)); i++)
        elements[i] = i * int(sizeof(Bits)) < bytes ? reinterpret_cast<const Bits *>(at)[i] : 0;
    return same_bits<uint64_t>(elements);
}

template <class Bits>
DEVICE void store_elements(char *at, int bytes, uint64_t payload) {
    FOR_UNROLLED (int i = 0; i < int(sizeof payload); i += sizeof(Bits))
        if (i < bytes) *reinterpret_cast<Bits *>(at + i) = Bits(payload >> 8 * i);
}

DEVICE Words line_of(uint64_t payload, uint32_t flag) {
    return {uint32_t(payload) | uint64_t(flag) << 32, payload >> 32 | uint64_t(flag) << 32};
}

DEVICE uint64_t payload_of(Words line) { return uint32_t(line.low) | line.high << 32; }

// Returns zero if both words of the line have arrived.
DEVICE uint32_t wrong_flags(Words line, uint32_t flag) {
    return (uint32_t(line.low >> 32) ^ flag) | (uint32_t(line.high >> 32) ^ flag);
}

// Few operations scale or divide, so these two are not inlined.
template <class Element>
DEVICE_CALLED uint64_t scaled_payload(uint64_t payload, typename Element::Value scale) {
    return scaled<Element>(payload, scale);
}

template <class Element>
DEVICE_CALLED uint64_t divided_payload(Values<Element, uint64_t> sums, int divisor) {
    sums.divide(divisor);
    return sums.rounded();
}

template <class Element>
DEVICE uint64_t finished(const work &work, const Values<Element, uint64_t> &sums, int divisor) {
    if constexpr (is_generic<Element>)
        return finished_generic(sums, work.type, divisor);
    else
        return divisor > 1 ? divided_payload<Element>(sums, divisor) : sums.rounded();
}

// Takes the lowest port out of a set, and with it those that are less than `width` above it.
template <int width>
struct PortRange {
    int base;
    uint32_t ports; // Bit 0 stands for port `base`.

    DEVICE explicit PortRange(uint32_t &set) : base(lowest_bit(set)), ports(set >> base) {
        set &= ~((port_bit(width) - 1) << base);
    }

    DEVICE bool has(int s) const { return ports & port_bit(s); }

    DEVICE void load(const Slot *table, Slot (&slots)[width]) const {
        FOR_UNROLLED (int s = 0; s < width; s++) slots[s] = load_slot(table[base + s]);
    }
};

DEVICE uint32_t lines_for_each(const move &move, ThreadGroup group) {
    uint32_t pass_bytes = group.threads * LINE_PAYLOAD_BYTES;
    return move.bytes <= pass_bytes ? 1 : (move.bytes + pass_bytes - 1) / pass_bytes;
}

// A thread's share of a move. Each warp has a range of the move that ends at `end`. Within it, the
// thread takes the payloads at `first`, `first + stride` and so on, with `count` in flight at a
// time. The functions that wait return false after an abort.
//
// A warp takes about five cycles for an instruction, so it runs only 400 in a microsecond. To save
// instructions, ports are taken in ranges of `width` neighbours, whose slots lie at constant
// offsets, and nothing is computed inside a polling loop.
template <class Element>
struct LineMove {
    using Bits = BitsOf<typename Element::Stored>;
    using Sums = Values<Element, uint64_t>;

    static constexpr uint32_t stride = WARP_THREADS * LINE_PAYLOAD_BYTES;

    const work &operation;
    uint32_t own, from, to; // port bits
    uint32_t lines_each, first, end, from_offset, to_offset;
    int divisor;
    const char *input;
    char *output;

    DEVICE LineMove(const work &work, int own_port, const move &move, ThreadGroup group,
                    uint32_t lines)
        : operation(work), own(port_bit(own_port)), from(move.from), to(move.to), lines_each(lines),
          first(group.thread / WARP_THREADS * lines * stride + lane_index() * LINE_PAYLOAD_BYTES),
          end((group.thread / WARP_THREADS + 1) * lines * stride), from_offset(move.from_offset),
          to_offset(move.to_offset), divisor(move.finishes ? work.divisor : 1),
          input(work.input + move.input_offset), output(work.output + move.output_offset) {
        if (end > move.bytes) end = move.bytes;
    }

    DEVICE bool folds() const { return (from & (from - 1)) || divisor > 1; }
    DEVICE bool has(uint32_t at, int i) const { return i == 0 || i * stride < end - at; }

    // ---- The caller's buffers ----

    // Whether a batch can take whole words without a test for each.
    DEVICE bool is_whole(const char *buffer, uint32_t at, int count) const {
        return reinterpret_cast<uintptr_t>(buffer) % LINE_PAYLOAD_BYTES == 0 &&
               (end % LINE_PAYLOAD_BYTES == 0 ||
                at + (count - 1) * stride + LINE_PAYLOAD_BYTES <= end);
    }

    template <int count>
    DEVICE void read_input(uint32_t at, uint64_t (&payloads)[count]) const {
        FOR_UNROLLED (auto &payload : payloads) payload = 0;
        if (!(from & own)) return;
        if (is_whole(input, at, count)) {
            FOR_UNROLLED (int i = 0; i < count; i++)
                if (has(at, i))
                    payloads[i] = *reinterpret_cast<const uint64_t *>(input + at + i * stride);
        } else {
            FOR_UNROLLED (int i = 0; i < count; i++)
                payloads[i] = load_elements<Bits>(input + at + i * stride, end - (at + i * stride));
        }
        if (operation.scaling == SCALE_NONE) return;
        FOR_UNROLLED (auto &payload : payloads) {
            if constexpr (is_generic<Element>)
                payload = scaled_generic<Element>(payload, operation.type, operation.scaling,
                                                  operation.scale);
            else
                payload = scaled_payload<Element>(payload, scale_of<Element>(operation));
        }
    }

    template <int count>
    DEVICE void write_output(uint32_t at, const uint64_t (&payloads)[count]) const {
        if (!(to & own)) return;
        if (is_whole(output, at, count)) {
            FOR_UNROLLED (int i = 0; i < count; i++)
                if (has(at, i))
                    *reinterpret_cast<uint64_t *>(output + at + i * stride) = payloads[i];
        } else {
            FOR_UNROLLED (int i = 0; i < count; i++)
                store_elements<Bits>(output + at + i * stride, end - (at + i * stride),
                                     payloads[i]);
        }
    }

    // ---- One slot ----

    template <int count>
    DEVICE void send(bool wanted, Slot slot, uint32_t at, const uint64_t (&payloads)[count]) const {
        FOR_UNROLLED (int i = 0; i < count; i++)
            store_words_relaxed_if(wanted && has(at, i),
                                   slot.at + 2 * (to_offset + at) + 2 * i * stride,
                                   line_of(payloads[i], slot.flag));
    }

    // A batch of lines that a thread waits for. Those that it does not want count as arrived.
    template <int count>
    struct Awaited {
        const char *at;
        uint32_t flag;
        bool wanted;
        Words lines[count];

        DEVICE void expect(const LineMove &move, Slot slot, uint32_t offset, bool wants) {
            at = slot.at + 2 * (move.from_offset + offset);
            flag = slot.flag;
            wanted = wants;
            FOR_UNROLLED (auto &line : lines) line = line_of(0, flag);
        }

        DEVICE void poll(const LineMove &move, uint32_t offset) {
            FOR_UNROLLED (int i = 0; i < count; i++)
                load_words_relaxed_if(wanted && move.has(offset, i), at + 2 * i * stride, lines[i]);
        }

        DEVICE uint32_t missing() const {
            uint32_t wrong = 0;
            FOR_UNROLLED (auto &line : lines) wrong |= wrong_flags(line, flag);
            return wrong;
        }
    };

    template <int count>
    DEVICE void finish(Sums (&sums)[count], uint64_t (&payloads)[count]) const {
        FOR_UNROLLED (int i = 0; i < count; i++)
            payloads[i] = finished<Element>(operation, sums[i], divisor);
    }

    // ---- Any number of slots ----

    template <int width, int count>
    DEVICE void deliver(const Slots &slots, uint32_t at, const uint64_t (&payloads)[count]) const {
        FOR_ROLLED (uint32_t ports = to & ~own; ports;) {
            PortRange<width> range(ports);
            Slot targets[width];
            range.load(slots.to, targets);
            FOR_UNROLLED (int s = 0; s < width; s++) send(range.has(s), targets[s], at, payloads);
        }
        write_output(at, payloads);
    }

    template <int width, int count>
    DEVICE bool gather(const gpu_rank &me, const Slots &slots, uint32_t at, PortRange<width> range,
                       Awaited<count> (&sources)[width]) const {
        range.ports &= ~(own >> range.base);
        Slot places[width];
        range.load(slots.from, places);
        FOR_UNROLLED (int s = 0; s < width; s++)
            sources[s].expect(*this, places[s], at, range.has(s));
        for (uint32_t passes = 0;;) {
            uint32_t wrong = 0;
            FOR_UNROLLED (auto &source : sources) source.poll(*this, at);
            FOR_UNROLLED (auto &source : sources) wrong |= source.missing();
            if (!wrong) return true;
            if (!keep_waiting(me, passes)) return false;
        }
    }

    // Makes a move that has one source, and so passes its bits on unchanged.
    template <int count>
    DEVICE bool copy(const gpu_rank &me, const Slots &slots) const {
        FOR_ROLLED (uint32_t at = first; at < end; at += count * stride) {
            uint64_t payloads[count];
            if (from == own) {
                read_input(at, payloads);
            } else {
                Awaited<count> source[1];
                uint32_t ports = from;
                if (!gather(me, slots, at, PortRange<1>(ports), source)) return false;
                FOR_UNROLLED (int i = 0; i < count; i++) payloads[i] = payload_of(source->lines[i]);
            }
            deliver<(count > 2 ? 1 : 4)>(slots, at, payloads);
        }
        return true;
    }

    template <int width, int count>
    DEVICE bool fold(const gpu_rank &me, const Slots &slots) const {
        FOR_ROLLED (uint32_t at = first; at < end; at += count * stride) {
            uint64_t payloads[count];
            read_input(at, payloads);
            Sums sums[count] = {};
            FOR_ROLLED (uint32_t ports = from; ports;) {
                bool starts = ports == from;
                PortRange<width> range(ports);
                Awaited<count> sources[width];
                if (!gather(me, slots, at, range, sources)) return false;
                with_fold<Element>(operation, [&](auto fold_into) {
                    FOR_UNROLLED (int s = 0; s < width; s++)
                        FOR_UNROLLED (int i = 0; i < count; i++) {
                            Sums next = Sums::of(sources[s].wanted ? payload_of(sources[s].lines[i])
                                                                   : payloads[i]);
                            if (s == 0 && starts)
                                sums[i] = next;
                            else if (range.has(s))
                                fold_into(sums[i], next);
                        }
                });
            }
            finish(sums, payloads);
            deliver<width>(slots, at, payloads);
        }
        return true;
    }
};
