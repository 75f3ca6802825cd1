/* The wire types, in which partial sums may cross between hosts. Shared with kernels.
 *
 * A piece travels in groups of WIRE_GROUP elements, the last filled up with zeros. A group has a
 * block of WIRE_BLOCK elements for each lane of a warp, and takes 16-byte vectors from its blocks
 * in turn, both in the array and on the wire. An int8 group ends with a scale for each block.
 *
 * All ranks must end with the same bits. So a rank that sends a sum keeps what the receivers will
 * decode, and one that only passes a sum on copies it without decoding. */
#ifndef COMM_COLLECTIVES_WIRE_H
#define COMM_COLLECTIVES_WIRE_H

#include "collectives/stages.h"
#include "comm.h"
#include <string.h>

enum {
    WIRE_LANES = 32,
    WIRE_BLOCK = 16,
    WIRE_GROUP = WIRE_LANES * WIRE_BLOCK,
    WIRE_VECTOR_BYTES = 16,
    WIRE_ROW_BYTES = WIRE_LANES * WIRE_VECTOR_BYTES,
};

/* The codes of int8. Those beyond the largest stand for what is not finite. */
enum { WIRE_LARGEST_CODE = 126, WIRE_INFINITE_CODE = 127, WIRE_NAN_CODE = -128 };
enum { WIRE_INFINITY_BITS = 0x7f800000, WIRE_MAGNITUDE_BITS = 0x7fffffff };

/* An int8 block has only the first vector, and the scale, which is a bfloat16. */
struct wire_block {
    uint32_t vectors[2][4];
    uint16_t scale;
};

/* work.parameter is a comm_wire_type_t. */
PORTABLE bool wire_is_int8(const struct work *work) { return work->parameter == COMM_WIRE_INT8; }

/* The subset of `ports` that lead to other hosts. */
PORTABLE uint32_t wire_ports(uint32_t ports) { return ports & ~(port_bit(HOST_PORTS) - 1); }

/* Whether a move only passes on what came from another host. */
PORTABLE bool wire_passes_on(struct move move) {
    return wire_ports(move.from) == move.from && !(move.from & (move.from - 1));
}

/* ---- Sizes and places ---- */

PORTABLE uint32_t wire_element_bytes(const struct work *work) {
    return work->type == COMM_FLOAT32 ? 4 : 2;
}

PORTABLE uint32_t wire_groups(const struct work *work, uint32_t bytes) {
    return (bytes / wire_element_bytes(work) + WIRE_GROUP - 1) / WIRE_GROUP;
}

PORTABLE uint32_t wire_group_bytes(const struct work *work) {
    return WIRE_ROW_BYTES + (wire_is_int8(work) ? 2 * WIRE_LANES : (int)WIRE_ROW_BYTES);
}

/* What an offset or a length in a slot of whole pieces becomes on the wire. */
PORTABLE uint32_t wire_bytes(const struct work *work, uint32_t bytes) {
    uint32_t pieces = bytes / work->piece_bytes, rest = bytes - pieces * work->piece_bytes;
    return (pieces * wire_groups(work, work->piece_bytes) + wire_groups(work, rest)) *
           wire_group_bytes(work);
}

/* Links within a host are mapped, and take no notice of a slot's length. */
PORTABLE struct step wire_shorten(const struct work *work, struct step step) {
    if (wire_ports(step.send)) step.sent_bytes = wire_bytes(work, step.sent_bytes);
    return step;
}

/* Where element `i` of a lane's block lies in its group of the array. */
PORTABLE uint32_t wire_element_at(uint32_t element_bytes, uint32_t lane, uint32_t i) {
    uint32_t in_vector = WIRE_VECTOR_BYTES / element_bytes;
    return (i / in_vector * WIRE_LANES + lane) * in_vector + i % in_vector;
}

/* ---- Values ---- */

PORTABLE uint32_t wire_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float wire_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to the nearest, but never a finite value to infinity. */
PORTABLE uint32_t wire_to_bfloat16(float value) {
    uint32_t bits = wire_bits_of(value), magnitude = bits & WIRE_MAGNITUDE_BITS;
    if (magnitude > WIRE_INFINITY_BITS) return WIRE_MAGNITUDE_BITS >> 16;
    return (magnitude >= WIRE_INFINITY_BITS - 0x8000 ? bits : bits + 0x7fff + (bits >> 16 & 1)) >>
           16;
}

/* The bits of a block's largest magnitude that is under `limit`, or of the least that has a scale
 * with an inverse. */
PORTABLE uint32_t wire_largest_under(const float *values, uint32_t limit) {
    uint32_t largest = wire_bits_of(0x1p-119F);
    for (int i = 0; i < WIRE_BLOCK; i++) {
        uint32_t magnitude = wire_bits_of(values[i]) & WIRE_MAGNITUDE_BITS;
        if (magnitude < limit && magnitude > largest) largest = magnitude;
    }
    return largest;
}

/* The scale is rounded up. */
PORTABLE uint16_t wire_scale_for(uint32_t largest) {
    return (uint16_t)((wire_bits_of(wire_float_of(largest) / (float)WIRE_LARGEST_CODE) + 0xffff) >>
                      16);
}

/* Adding 1.5 * 2^23 rounds a small value to an integer, and leaves that in the low bits. */
PORTABLE uint32_t wire_finite_to_int8(float value, float inverse_scale) {
    return wire_bits_of(value * inverse_scale + 0x1.8p23F) & 0xff;
}

PORTABLE uint32_t wire_to_int8(float value, float inverse_scale) {
    uint32_t magnitude = wire_bits_of(value) & WIRE_MAGNITUDE_BITS;
    if (magnitude < WIRE_INFINITY_BITS) return wire_finite_to_int8(value, inverse_scale);
    if (magnitude > WIRE_INFINITY_BITS) return (uint8_t)WIRE_NAN_CODE;
    return (uint8_t)(value > 0 ? WIRE_INFINITE_CODE : -WIRE_INFINITE_CODE);
}

/* Whether all codes of an int8 block are finite. It takes four at a time: a byte's top bit ends up
 * set if its magnitude is beyond WIRE_LARGEST_CODE. */
PORTABLE bool wire_has_finite_codes(const struct wire_block *block) {
    uint32_t beyond = 0;
    for (int i = 0; i < WIRE_BLOCK / 4; i++) {
        uint32_t codes = block->vectors[0][i], signs = codes >> 7 & 0x01010101;
        beyond |= (codes ^ signs * 0xff) + signs + 0x01010101;
    }
    return !(beyond & 0x80808080);
}

/* A GPU converts integers slowly, so the code goes into the low bits of 2^23 instead. */
PORTABLE float wire_finite_from_int8(uint32_t codes, int index, float scale) {
    uint32_t biased = (codes ^ 0x80808080) >> index * 8 & 0xff;
    return (wire_float_of(wire_bits_of(0x1p23F) | biased) - (0x1p23F + 0x80)) * scale;
}

PORTABLE float wire_from_int8(uint32_t byte, float scale) {
    int code = (int)((byte & 0xff) ^ 0x80) - 0x80;
    if (code == WIRE_NAN_CODE) return wire_float_of(WIRE_MAGNITUDE_BITS);
    bool is_finite = code <= WIRE_LARGEST_CODE && code >= -WIRE_LARGEST_CODE;
    return (float)code * (is_finite ? scale : wire_float_of(WIRE_INFINITY_BITS));
}

PORTABLE struct wire_block wire_encode(bool is_int8, const float *values) {
    struct wire_block block = {{{0, 0, 0, 0}, {0, 0, 0, 0}}, 0};
    if (!is_int8) {
        for (int i = 0; i < WIRE_BLOCK; i++)
            block.vectors[i / 8][i / 2 % 4] |= wire_to_bfloat16(values[i]) << i % 2 * 16;
        return block;
    }
    uint32_t largest = wire_largest_under(values, UINT32_MAX);
    bool is_finite = largest < WIRE_INFINITY_BITS;
    if (!is_finite) largest = wire_largest_under(values, WIRE_INFINITY_BITS);
    block.scale = wire_scale_for(largest);
    float inverse_scale = 1 / wire_float_of((uint32_t)block.scale << 16);
    if (is_finite)
        for (int i = 0; i < WIRE_BLOCK; i++)
            block.vectors[0][i / 4] |= wire_finite_to_int8(values[i], inverse_scale) << i % 4 * 8;
    else
        for (int i = 0; i < WIRE_BLOCK; i++)
            block.vectors[0][i / 4] |= wire_to_int8(values[i], inverse_scale) << i % 4 * 8;
    return block;
}

PORTABLE void wire_decode(bool is_int8, const struct wire_block *block, float *values) {
    float scale = wire_float_of((uint32_t)block->scale << 16);
    if (!is_int8)
        for (int i = 0; i < WIRE_BLOCK; i++)
            values[i] = wire_float_of(block->vectors[i / 8][i / 2 % 4] >> i % 2 * 16 << 16);
    else if (wire_has_finite_codes(block))
        for (int i = 0; i < WIRE_BLOCK; i++)
            values[i] = wire_finite_from_int8(block->vectors[0][i / 4], i % 4, scale);
    else
        for (int i = 0; i < WIRE_BLOCK; i++)
            values[i] = wire_from_int8(block->vectors[0][i / 4] >> i % 4 * 8, scale);
}

#endif
