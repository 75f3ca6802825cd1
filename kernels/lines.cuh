// Makes the moves of a step in the latency protocol. A line is two 8-byte words, each with four
// bytes of payload beside the slot's flag, so data announces itself and needs no fence.
#pragma once

#include "move.cuh"
#include "wait.cuh"

// A move, with what it takes to find its sources and targets.
struct LineEnds {
    const Slots &slots;
    int own;
    uint32_t from, to;
    uint32_t from_offset, to_offset;
    const char *input;
    char *output;
};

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

// Polls up to `width` of `ports` together, and takes them out of the set. The own port's place in
// `payloads` is skipped. False after an abort.
template <int width>
DEVICE bool receive_lines(const gpu_rank &me, const LineEnds &ends, uint32_t &ports, uint32_t at,
                          uint64_t (&payloads)[width]) {
    uint32_t offset = 2 * (ends.from_offset + at), batch = ports;
    for (uint32_t passes = 0;;) {
        Words lines[width];
        uint32_t flags[width], wrong = 0;
        ports = batch;
        UNROLLED for (int s = 0; s < width; s++) {
            lines[s] = {0, 0};
            flags[s] = 0;
            if (!ports) continue;
            int port = take_port(ports);
            if (port == ends.own) continue;
            Slot slot = ends.slots.from[port];
            lines[s] = load_words_relaxed(slot.at + offset);
            flags[s] = slot.flag;
        }
        UNROLLED for (int s = 0; s < width; s++) {
            wrong |= (uint32_t(lines[s].low >> 32) ^ flags[s]) |
                     (uint32_t(lines[s].high >> 32) ^ flags[s]);
            payloads[s] = uint32_t(lines[s].low) | lines[s].high << 32;
        }
        if (!wrong) return true;
        if (!keep_waiting(me, passes)) return false;
    }
}

template <class Element, int width>
DEVICE bool fold_lines(const gpu_rank &me, const LineEnds &ends, const work &work, int divisor,
                       uint32_t at, uint64_t &payload) {
    using Sums = Values<Element, uint64_t>;
    uint64_t own = payload;
    Sums sums = {};
    for (uint32_t ports = ends.from; ports;) {
        uint32_t batch = ports;
        uint64_t payloads[width];
        if (!receive_lines(me, ends, ports, at, payloads)) return false;
        int count = count_bits(batch), own_index = -1;
        if (batch & port_bit(ends.own)) own_index = count_bits(batch & (port_bit(ends.own) - 1));
        with_op(work.op, [&](auto constant) {
            UNROLLED for (int s = 0; s < width; s++) {
                if (s >= count) break;
                Sums next = Sums::of(s == own_index ? own : payloads[s]);
                if (s == 0 && batch == ends.from)
                    sums = next;
                else
                    sums.template fold<constant.value>(next);
            }
        });
    }
    if (divisor > 1) sums.divide(divisor);
    payload = sums.rounded();
    return true;
}

// `width` sources are polled at a time; zero is for a move whose only source is the input. False
// after an abort.
template <class Element, int width>
DEVICE bool move_lines(const gpu_rank &me, const Slots &slots, int own_port, const work &work,
                       const move &move, Crew crew) {
    LineEnds ends = {slots,
                     own_port,
                     move.from,
                     move.to,
                     move.from_offset,
                     move.to_offset,
                     work.input + move.input_offset,
                     work.output + move.output_offset};
    using Bits = BitsOf<typename Element::Stored>;
    uint32_t own = port_bit(ends.own);
    int divisor = move.finishes ? work.divisor : 1;
    NOT_UNROLLED for (uint32_t at = crew.thread * LINE_PAYLOAD_BYTES; at < move.bytes;
                      at += crew.threads * LINE_PAYLOAD_BYTES) {
        uint64_t payload[1] = {0};
        if (ends.from & own) {
            *payload = load_payload<Bits>(ends.input + at, move.bytes - at);
            if (work.scaling != SCALE_NONE)
                *payload = scaled<Element>(*payload, scale_of<Element>(work));
        }
        if constexpr (width > 0) {
            uint32_t ports = ends.from;
            if (ports & (ports - 1) || divisor > 1) {
                if (!fold_lines<Element, width>(me, ends, work, divisor, at, *payload))
                    return false;
            } else if (ports != own && !receive_lines(me, ends, ports, at, payload)) {
                return false;
            }
        }
        for (uint32_t ports = ends.to & ~own; ports;) {
            Slot slot = ends.slots.to[take_port(ports)];
            store_words_relaxed(slot.at + 2 * (ends.to_offset + at), line_of(*payload, slot.flag));
        }
        if (ends.to & own) store_payload<Bits>(ends.output + at, move.bytes - at, *payload);
    }
    return true;
}
