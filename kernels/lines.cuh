// Makes the moves of a step in the latency protocol. A line is two 8-byte words, each with four
// bytes of payload beside the slot's flag, so data announces itself and needs no fence.
#pragma once

#include "move.cuh"
#include "wait.cuh"

template <class Stored>
using BitsOf = std::conditional_t<
    sizeof(Stored) == 1, uint8_t,
    std::conditional_t<sizeof(Stored) == 2, uint16_t,
                       std::conditional_t<sizeof(Stored) == 4, uint32_t, uint64_t>>>;

DEVICE bool is_whole_word(const void *at, uint32_t bytes) {
    return bytes >= sizeof(uint64_t) && reinterpret_cast<uintptr_t>(at) % sizeof(uint64_t) == 0;
}

// Up to 8 of the `bytes` that remain of a caller's buffer.
template <class Bits>
DEVICE uint64_t load_payload(const char *at, uint32_t bytes) {
    if (is_whole_word(at, bytes)) return *reinterpret_cast<const uint64_t *>(at);
    uint64_t payload = 0;
    UNROLLED for (uint32_t i = 0; i < sizeof payload; i += sizeof(Bits)) if (i < bytes) payload |=
        uint64_t(*reinterpret_cast<const Bits *>(at + i)) << 8 * i;
    return payload;
}

template <class Bits>
DEVICE void store_payload(char *at, uint32_t bytes, uint64_t payload) {
    if (is_whole_word(at, bytes)) {
        *reinterpret_cast<uint64_t *>(at) = payload;
        return;
    }
    UNROLLED for (uint32_t i = 0; i < sizeof payload; i += sizeof(Bits)) if (i < bytes) *
        reinterpret_cast<Bits *>(at + i) = Bits(payload >> 8 * i);
}

DEVICE Words line_of(uint64_t payload, uint32_t flag) {
    return {uint32_t(payload) | uint64_t(flag) << 32, payload >> 32 | uint64_t(flag) << 32};
}

// Non-zero unless the line has arrived whole.
DEVICE uint32_t open_line(Words line, uint32_t flag, uint64_t &payload) {
    payload = uint32_t(line.low) | line.high << 32;
    return (uint32_t(line.low >> 32) ^ flag) | (uint32_t(line.high >> 32) ^ flag);
}

DEVICE uint32_t read_line(const char *at, uint32_t flag, uint64_t &payload) {
    return open_line(load_words_relaxed(at), flag, payload);
}

// A thread's share of a move: the payloads at `first`, `first + stride` and so on. Functions that
// give a bool give false after an abort.
template <class Element>
struct LineMove {
    using Bits = BitsOf<typename Element::Stored>;
    using Sums = Values<Element, uint64_t>;

    const work &operation;
    uint32_t own, from, to; // port bits
    uint32_t first, stride, bytes, from_offset, to_offset;
    int divisor;
    const char *input;
    char *output;

    DEVICE LineMove(const work &work, int own_port, const move &move, Crew crew)
        : operation(work), own(port_bit(own_port)), from(move.from), to(move.to),
          first(crew.thread * LINE_PAYLOAD_BYTES), stride(crew.threads * LINE_PAYLOAD_BYTES),
          bytes(move.bytes), from_offset(move.from_offset), to_offset(move.to_offset),
          divisor(move.finishes ? work.divisor : 1), input(work.input + move.input_offset),
          output(work.output + move.output_offset) {}

    DEVICE bool folds() const { return (from & (from - 1)) || divisor > 1; }

    DEVICE uint64_t read_input(uint32_t at) const {
        if (!(from & own) || at >= bytes) return 0;
        uint64_t payload = load_payload<Bits>(input + at, bytes - at);
        if (operation.scaling == SCALE_NONE) return payload;
        return scaled<Element>(payload, scale_of<Element>(operation));
    }

    DEVICE uint64_t first_input() const { return read_input(first); }

    // `count` payloads, a stride apart, from the one source.
    template <int count>
    DEVICE bool receive(const gpu_rank &me, const Slots &slots, uint32_t at,
                        uint64_t (&payloads)[count]) const {
        Slot slot = slots.from[lowest_bit(from)];
        for (uint32_t passes = 0;;) {
            Words lines[count];
            UNROLLED for (int i = 0; i < count; i++) {
                uint32_t offset = i == 0 || at + i * stride < bytes ? at + i * stride : at;
                lines[i] = load_words_relaxed(slot.at + 2 * (from_offset + offset));
            }
            uint32_t wrong = 0;
            UNROLLED for (int i = 0; i < count; i++) wrong |=
                open_line(lines[i], slot.flag, payloads[i]);
            if (!wrong) return true;
            if (!keep_waiting(me, passes)) return false;
        }
    }

    template <int count>
    DEVICE void deliver(const Slots &slots, uint32_t at, const uint64_t (&payloads)[count]) const {
        NOT_UNROLLED for (uint32_t ports = to & ~own; ports;) {
            Slot slot = slots.to[take_port(ports)];
            UNROLLED for (int i = 0; i < count; i++) if (i == 0 || at + i * stride < bytes)
                store_words_relaxed(slot.at + 2 * (to_offset + at + i * stride),
                                    line_of(payloads[i], slot.flag));
        }
        if (!(to & own)) return;
        UNROLLED for (int i = 0; i < count; i++, at += stride) if (i == 0 || at < bytes)
            store_payload<Bits>(output + at, bytes - at, payloads[i]);
    }

    // Polls the first `width` of `ports` together, and takes them out of the set.
    template <int width>
    DEVICE bool gather(const gpu_rank &me, const Slots &slots, uint32_t &ports, uint32_t at,
                       uint64_t own_payload, uint64_t (&payloads)[width]) const {
        for (uint32_t passes = 0, batch = ports;; ports = batch) {
            Words lines[width];
            uint32_t wrong = 0, again = batch;
            UNROLLED for (auto &line : lines) {
                line = {0, 0};
                if (ports & -ports & ~own)
                    line = load_words_relaxed(slots.from[lowest_bit(ports)].at +
                                              2 * (from_offset + at));
                ports &= ports - 1;
            }
            UNROLLED for (int s = 0; s < width; s++, again &= again - 1) {
                payloads[s] = own_payload;
                if (again & -again & ~own)
                    wrong |= open_line(lines[s], slots.from[lowest_bit(again)].flag, payloads[s]);
            }
            if (!wrong) return true;
            if (!keep_waiting(me, passes)) return false;
        }
    }

    // `payload` comes in as the input's, and leaves as the result.
    template <int width>
    DEVICE bool fold(const gpu_rank &me, const Slots &slots, uint32_t at, uint64_t &payload) const {
        Sums sums = {};
        NOT_UNROLLED for (uint32_t ports = from; ports;) {
            bool starts = ports == from;
            int count = count_bits(ports);
            uint64_t payloads[width];
            if (!gather(me, slots, ports, at, payload, payloads)) return false;
            with_op(operation.op, [&](auto constant) {
                UNROLLED for (int s = 0; s < width; s++) {
                    if (s == 0 && starts)
                        sums = Sums::of(payloads[s]);
                    else if (s < count)
                        sums.template fold<constant.value>(Sums::of(payloads[s]));
                }
            });
        }
        if (divisor > 1) sums.divide(divisor);
        payload = sums.rounded();
        return true;
    }

    // A line at a time, polling `width` sources together; zero is for the input alone.
    template <int width>
    DEVICE bool make(const gpu_rank &me, const Slots &slots, uint64_t first_payload) const {
        uint64_t payload[1] = {first_payload};
        NOT_UNROLLED for (uint32_t at = first; at < bytes; at += stride) {
            uint64_t next = read_input(at + stride);
            if constexpr (width > 0)
                if (folds() ? !fold<width>(me, slots, at, *payload)
                            : from != own && !receive(me, slots, at, payload))
                    return false;
            deliver(slots, at, payload);
            *payload = next;
        }
        return true;
    }

    // Where a thread has many lines and nothing to fold, several can be in flight.
    DEVICE bool is_long_copy() const { return bytes > 2 * stride && !folds(); }

    template <int count>
    DEVICE bool copy(const gpu_rank &me, const Slots &slots) const {
        NOT_UNROLLED for (uint32_t at = first; at < bytes; at += count * stride) {
            uint64_t payloads[count];
            if (from == own)
                UNROLLED for (int i = 0; i < count; i++) payloads[i] = read_input(at + i * stride);
            else if (!receive(me, slots, at, payloads))
                return false;
            deliver(slots, at, payloads);
        }
        return true;
    }
};
