#include "engine/host/handshake.h"

/* Gives where `rank` counts the offsets of `place` from, or NULL if that is not mapped. */
static char *resolve(const struct mapped_buffer *table, int rank, struct buffer_place place) {
    if (place.base) return place.base + rank * place.stride;
    if (!table || !place.id) return NULL;
    const struct mapped_buffer *mapping = &table[mapped_buffer_index(rank, place.id)];
    return journal_load(&mapping->id) == place.id ? mapping->base : NULL;
}

static void send_offer(struct handshake *handshake, const struct cursor *at,
                       const struct host_ports *ports, const struct mapped_buffer *table,
                       struct fifo_header stamp) {
    const struct offer *mine = &handshake->mine;
    handshake->agrees = mine->yes;
    for (int rank = 0; rank < at->route->size; rank++) {
        if (rank == ports->own) continue;
        handshake->inputs[rank] = resolve(table, rank, mine->input);
        handshake->outputs[rank] = resolve(table, rank, mine->output);
        handshake->agrees &= (!mine->input.id || handshake->inputs[rank]) &&
                             (!mine->output.id || handshake->outputs[rank]);
    }
    const uint64_t words[] = {handshake->agrees ? offer_signature(stamp) : 0, mine->input.id,
                              mine->output.id, mine->input.offset, mine->output.offset};
    for (int rank = 0; rank < at->route->size; rank++)
        for (int i = 0; rank != ports->own && i < FIFO_OFFER_LINES; i++)
            ports->to[rank]->end.control->offer[i][0] = words[i];
}

static void read_offers(struct handshake *handshake, const struct cursor *at,
                        const struct host_ports *ports, struct fifo_header stamp) {
    const struct offer *mine = &handshake->mine;
    handshake->inputs[ports->own] = at->work->input;
    handshake->outputs[ports->own] = at->work->output;
    for (int rank = 0; rank < at->route->size && handshake->agrees; rank++) {
        if (rank == ports->own) continue;
        uint64_t(*words)[2] = ports->from[rank]->end.control->offer;
        handshake->agrees = words[OFFER_SIGNATURE][0] == offer_signature(stamp) &&
                            words[OFFER_INPUT_ID][0] == mine->input.id &&
                            words[OFFER_OUTPUT_ID][0] == mine->output.id;
        if (mine->input.id) handshake->inputs[rank] += (int64_t)words[OFFER_INPUT][0];
        if (mine->output.id) handshake->outputs[rank] += (int64_t)words[OFFER_OUTPUT][0];
    }
}

/* Whether a chunk is finished once, by its owner, and then copied by the others. */
static bool shares_results(const struct work *work) {
    return work->kind == KIND_ALL_REDUCE || work->kind == KIND_ALL_GATHER;
}

/* Does the part of `owner`'s moves that writes this rank's output: from the inputs, or from the
 * owner's output. */
static void pull(const struct handshake *handshake, const struct cursor *at, int owner,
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
            sources[count++] = handshake->outputs[owner] + move.output_offset;
            move.finishes = false;
        }
        for (int rank = 0; rank < place.size && !from_output; rank++)
            if (move.from & port_bit(rank))
                sources[count++] = handshake->inputs[rank] + move.input_offset;
        host_fold_buffers(work, move, sources, count, target);
    }
}

static void pull_all(const struct handshake *handshake, const struct cursor *at,
                     bool from_outputs) {
    for (int i = 0; i < at->route->size; i++)
        if (from_outputs == (i > 0 && shares_results(at->work)))
            pull(handshake, at, wrap(at->route->index + i, at->route->size), from_outputs);
}

/* A done flag counts the barriers that its rank has entered. */
static uint64_t flag_of(const struct handshake *handshake) {
    return handshake->sequence * HANDSHAKE_OVER + handshake->round;
}

/* A rank that has sent a slot instead is in another operation, which this reports. */
static bool all_have_entered(const struct handshake *handshake, const struct cursor *at,
                             const struct host_ports *ports, struct fifo_header stamp,
                             struct host_wait *wait) {
    for (int rank = 0; rank < at->route->size; rank++) {
        struct host_link *link = ports->from[rank];
        if (rank == ports->own) continue;
        bool has_slot =
            fifo_has_arrived(fifo_load_header(link->end.control, link->slot), link->slot);
        if (journal_load(&link->end.control->done_flag) >= flag_of(handshake)) continue;
        if (has_slot) host_link_has_arrived(link, stamp, wait, WAIT_COLLECTIVE);
        wait->peers[WAIT_COLLECTIVE] = link->peer;
        return false;
    }
    return true;
}

bool host_handshake(struct handshake *handshake, struct cursor *at, const struct host_ports *ports,
                    const struct mapped_buffer *table, struct fifo_header stamp,
                    struct host_wait *wait) {
    enum handshake_round round = handshake->round;
    if (!handshake->has_entered) {
        if (round == HANDSHAKE_OFFERED) send_offer(handshake, at, ports, table, stamp);
        for (int rank = 0; rank < at->route->size; rank++)
            if (rank != ports->own)
                __atomic_store_n(&ports->to[rank]->end.control->done_flag, flag_of(handshake),
                                 __ATOMIC_RELEASE);
        return handshake->has_entered = true;
    }
    if (!all_have_entered(handshake, at, ports, stamp, wait)) return false;
    if (round == HANDSHAKE_OFFERED) read_offers(handshake, at, ports, stamp);
    if (handshake->agrees && round <= HANDSHAKE_FOLDED)
        pull_all(handshake, at, round == HANDSHAKE_FOLDED);
    if (round == HANDSHAKE_CONFIRMED) at->piece = at->work->pieces;
    handshake->round = handshake->agrees || round == HANDSHAKE_OFFERED ? round + 1 : HANDSHAKE_OVER;
    handshake->has_entered = false;
    return true;
}
