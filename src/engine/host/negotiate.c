#include "engine/host/negotiate.h"
#include <string.h>

static char *resolve(const struct mapped_buffer *table, int rank, struct buffer_place place) {
    if (!table || !place.id) return NULL;
    const struct mapped_buffer *mapping = &table[mapped_buffer_index(rank, place.id)];
    return __atomic_load_n(&mapping->id, __ATOMIC_ACQUIRE) == place.id
               ? mapping->base + place.offset
               : NULL;
}

/* Whether this rank can reach every buffer that is on offer. */
static bool resolve_offers(struct negotiation *negotiation, const struct cursor *at,
                           const struct host_ports *ports, const struct mapped_buffer *table) {
    negotiation->inputs[ports->own] = at->work->input;
    negotiation->outputs[ports->own] = at->work->output;
    for (int rank = 0; rank < at->route->size; rank++) {
        if (rank == ports->own) continue;
        const struct offer *offer = (const struct offer *)host_link_slot(ports->from[rank]);
        negotiation->inputs[rank] = resolve(table, rank, offer->input);
        negotiation->outputs[rank] = resolve(table, rank, offer->output);
        if (offer->input.id && !negotiation->inputs[rank]) return false;
        if (offer->output.id && !negotiation->outputs[rank]) return false;
    }
    return true;
}

/* Whether a chunk is finished once, by its owner, and then copied by the others. */
static bool shares_results(const struct work *work) {
    return work->kind == KIND_ALL_REDUCE || work->kind == KIND_ALL_GATHER;
}

/* Does the part of `owner`'s moves that writes this rank's output: from the inputs, or from the
 * owner's output. */
static void pull(const struct negotiation *negotiation, const struct cursor *at, int owner,
                 bool from_output) {
    const struct work *work = at->work;
    struct route place = direct_route(owner, at->route->size);
    if (!(direct_own_chunk(work, &place).to & port_bit(at->route->index))) return;
    for (uint64_t piece = zero_copy_first_piece(work, &place, at->channel); piece < work->pieces;
         piece += zero_copy_stride(work, &place)) {
        struct move move = zero_copy_move(work, &place, piece);
        const void *sources[MAX_PORTS];
        void *target = work->output + move.output_offset;
        int count = 0;
        if (from_output) {
            sources[count++] = negotiation->outputs[owner] + move.output_offset;
            move.finishes = false;
        }
        for (int rank = 0; rank < place.size && !from_output; rank++)
            if (move.from & port_bit(rank))
                sources[count++] = negotiation->inputs[rank] + move.input_offset;
        host_fold_buffers(work, move, sources, count, target);
    }
}

static void pull_all(const struct negotiation *negotiation, const struct cursor *at,
                     bool from_outputs) {
    for (int i = 0; i < at->route->size; i++)
        if (from_outputs == (i > 0 && shares_results(at->work)))
            pull(negotiation, at, wrap(at->route->index + i, at->route->size), from_outputs);
}

/* A rank calls this once every other has said yes in the current round. */
static void finish_round(struct negotiation *negotiation, struct cursor *at,
                         const struct host_ports *ports, const struct mapped_buffer *table) {
    if (negotiation->round == NEGOTIATION_OFFERS)
        negotiation->mine.yes = resolve_offers(negotiation, at, ports, table);
    if (negotiation->round == NEGOTIATION_REACHABLE || negotiation->round == NEGOTIATION_FOLDED)
        pull_all(negotiation, at, negotiation->round == NEGOTIATION_FOLDED);
    if (negotiation->round == NEGOTIATION_CONFIRMED) at->piece = at->work->pieces;
    negotiation->round++;
}

bool host_negotiate(struct negotiation *negotiation, struct cursor *at,
                    const struct host_ports *ports, const struct mapped_buffer *table,
                    struct fifo_header stamp, struct host_wait *wait) {
    uint32_t others = direct_everyone(at->route) & ~port_bit(ports->own);
    struct step step =
        negotiation->sent
            ? (struct step){.await = others, .release = others}
            : (struct step){.fill = others, .send = others, .sent_bytes = sizeof(struct offer)};
    if (!host_step_is_ready(ports, step, stamp, wait)) return false;

    bool all_yes = negotiation->mine.yes;
    for (int rank = 0; rank < at->route->size; rank++) {
        if (step.send & port_bit(rank))
            memcpy(host_link_slot(ports->to[rank]), &negotiation->mine, sizeof(struct offer));
        if (step.await & port_bit(rank))
            all_yes &= ((const struct offer *)host_link_slot(ports->from[rank]))->yes != 0;
    }
    if (negotiation->sent && all_yes) finish_round(negotiation, at, ports, table);
    if (negotiation->sent && !all_yes) negotiation->round = NEGOTIATION_OVER;
    negotiation->sent = !negotiation->sent;
    host_step_finish(ports, step, stamp);
    return true;
}
