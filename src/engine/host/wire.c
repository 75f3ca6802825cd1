#include "engine/host/wire.h"
#include "collectives/wire.h"
#include "engine/host/reduce.h"
#include <sys/param.h>

/* The sources or the targets of a move. Each address moves on from group to group. */
struct side {
    char *plain[HOST_PORTS], *wire[MAX_PORTS - HOST_PORTS];
    int plain_count, wire_count;
};

static struct side side_of(const struct host_ports *ports, const struct work *work,
                           const struct step *step, struct move move, bool is_target) {
    struct side side = {0};
    uint32_t offset = is_target ? move.to_offset : move.from_offset;
    for (int port = 0; port < MAX_PORTS; port++) {
        if (!((is_target ? move.to : move.from) & port_bit(port))) continue;
        if (port == ports->own) {
            side.plain[side.plain_count++] = is_target ? work->output + move.output_offset
                                                       : (char *)work->input + move.input_offset;
            continue;
        }
        char *slot = host_link_slot((is_target ? ports->to : ports->from)[port]);
        if (port < HOST_PORTS)
            side.plain[side.plain_count++] = slot + cursor_slot_offset(step, port, offset);
        else
            side.wire[side.wire_count++] = slot + wire_bytes(work, offset);
    }
    return side;
}

static void advance(struct side *side, const struct work *work) {
    for (int i = 0; i < side->plain_count; i++)
        side->plain[i] += (size_t)WIRE_GROUP * wire_element_bytes(work);
    for (int i = 0; i < side->wire_count; i++) side->wire[i] += wire_group_bytes(work);
}

static void decode_group(float *sums, const struct work *work, const char *group, bool adds) {
    bool is_int8 = wire_is_int8(work);
    for (size_t lane = 0; lane < WIRE_LANES; lane++) {
        struct wire_block block = {0};
        memcpy(block.vectors[0], group + lane * WIRE_VECTOR_BYTES, WIRE_VECTOR_BYTES);
        if (is_int8)
            memcpy(&block.scale, group + WIRE_ROW_BYTES + lane * sizeof block.scale,
                   sizeof block.scale);
        else
            memcpy(block.vectors[1], group + WIRE_ROW_BYTES + lane * WIRE_VECTOR_BYTES,
                   WIRE_VECTOR_BYTES);
        float values[WIRE_BLOCK];
        wire_decode(is_int8, &block, values);
        for (int i = 0; i < WIRE_BLOCK; i++) {
            float *sum = &sums[wire_element_at(wire_element_bytes(work), lane, i)];
            *sum = adds ? *sum + values[i] : values[i];
        }
    }
}

static void encode_group(char *group, const struct work *work, const float *sums) {
    for (size_t lane = 0; lane < WIRE_LANES; lane++) {
        float values[WIRE_BLOCK];
        for (int i = 0; i < WIRE_BLOCK; i++)
            values[i] = sums[wire_element_at(wire_element_bytes(work), lane, i)];
        struct wire_block block = wire_encode(wire_is_int8(work), values);
        memcpy(group + lane * WIRE_VECTOR_BYTES, block.vectors[0], WIRE_VECTOR_BYTES);
        if (wire_is_int8(work))
            memcpy(group + WIRE_ROW_BYTES + lane * sizeof block.scale, &block.scale,
                   sizeof block.scale);
        else
            memcpy(group + WIRE_ROW_BYTES + lane * WIRE_VECTOR_BYTES, block.vectors[1],
                   WIRE_VECTOR_BYTES);
    }
}

/* Adds elements up into float32, or with `narrows` turns one float32 source into elements. */
static void convert(void *out, const void *const *sources, int source_count, size_t count,
                    const struct work *work, bool narrows) {
    if (work->type == COMM_FLOAT32)
        host_reduce(out, sources, source_count, count, COMM_FLOAT32, COMM_SUM, 1);
    else
        host_reduce_carried(out, sources, source_count, count, work->type, COMM_SUM, 1, narrows,
                            !narrows);
}

static void add_sources(float *sums, const struct work *work, const struct side *from, size_t count,
                        int divisor) {
    if (from->plain_count)
        convert(sums, (const void *const *)from->plain, from->plain_count, count, work, false);
    for (int i = 0; i < from->wire_count; i++) decode_group(sums, work, from->wire[i], true);
    for (int i = 0; i < WIRE_GROUP && divisor > 1; i++) sums[i] /= (float)divisor;
}

static void move_group(const struct work *work, struct move move, const struct side *from,
                       const struct side *to, size_t count) {
    float sums[WIRE_GROUP] = {0};
    const char *encoded = wire_passes_on(move) ? from->wire[0] : NULL;
    if (!encoded) add_sources(sums, work, from, count, move.finishes ? work->divisor : 1);
    for (int i = 0; i < to->wire_count; i++)
        if (encoded) {
            memcpy(to->wire[i], encoded, wire_group_bytes(work));
        } else {
            encode_group(to->wire[i], work, sums);
            encoded = to->wire[i];
        }
    if (encoded && to->plain_count) decode_group(sums, work, encoded, false);
    for (int i = 0; i < to->plain_count; i++)
        convert(to->plain[i], (const void *[]){sums}, 1, count, work, true);
}

void host_move_over_wire(const struct host_ports *ports, const struct work *work,
                         const struct step *step, struct move move) {
    struct side from = side_of(ports, work, step, move, false);
    struct side to = side_of(ports, work, step, move, true);
    size_t count = move.bytes / wire_element_bytes(work);
    for (size_t done = 0; done < count; done += WIRE_GROUP) {
        move_group(work, move, &from, &to, MIN(count - done, WIRE_GROUP));
        advance(&from, work);
        advance(&to, work);
    }
}
