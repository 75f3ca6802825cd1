#include "checker.h"

#include "reference.h"
#include "tsan.h"
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { GRANULE_BYTES = 16 }; /* pieces start on these */

/* Stands for a range of the whole array. Each rank has a random 64-bit weight, so a sum of weights
 * says which inputs were counted, and how often. `order` hashes how they were grouped. */
struct symbol {
    uint64_t weights, order;
    uint32_t position;
    uint32_t bytes : 24, divisions : 4, folded : 1, folded_twice : 1;
};

struct slot {
    uint32_t bytes;
    struct symbol *pieces;
};

/* A plan gives a link at least two slots. A network link between GPUs has them at each end, on
 * which only pairs of pieces may rely. */
enum { LEAST_DEPTH = 2, DEPTH = 2 * LEAST_DEPTH };

struct link {
    uint64_t sent, awaited, released;
    int peer, channel;
    uint32_t room, depth;
    const struct pipeline *sender, *receiver;
    struct slot slots[DEPTH];
};

struct member {
    struct work work;
    int rank;
    struct link *links; /* on which it sends */
    int link_count;
    struct symbol stash;
    uint8_t *written; /* by granule of the output */
    /* The sum of hash_of(end) - hash_of(start) over all writes. It telescopes to that of the whole
     * output only if they tile it. */
    uint64_t coverage;
    uint64_t orders; /* of all that it has stored */
};

struct pipeline {
    struct member *member;
    struct cursor at;
    struct link *out[MAX_PORTS], *in[MAX_PORTS];
    uint32_t stash_port; /* as a bit, or zero */
};

struct run {
    const struct checked_operation *operation;
    int nranks, directions;
    bool reversed, reduces;
    uint64_t all_weights;
    struct member *members;
    struct pipeline *pipelines;
    const struct pipeline *current;
    struct link *unused_links;
    struct member *wired; /* whose ports are being visited */
};

static char flaw[256];

__attribute__((format(printf, 2, 3))) static bool reject(const struct run *run, const char *format,
                                                         ...) {
    const struct cursor *at = &run->current->at;
    int length = snprintf(
        flaw, sizeof flaw, "rank %d, channel %d, direction %d, piece %lu, step %d, stage %d: ",
        run->current->member->rank, at->channel, at->direction, at->piece, at->index, at->stage);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(flaw + length, sizeof flaw - length, format, arguments);
    va_end(arguments);
    return false;
}

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) return reject(run, __VA_ARGS__);                                         \
    } while (0)

#define EACH_PORT(port, set)                                                                       \
    for (uint32_t rest = (set), port; rest && ((port) = __builtin_ctz(rest), 1); rest &= rest - 1)

static uint64_t hash_of(uint64_t number) { return random_at(number + 1); }

/* Where a rank's output lies in the whole array, and so in its input when in place. */
static uint64_t output_start(const struct work *work, int rank) {
    return work->kind == KIND_REDUCE_SCATTER ? rank * work->chunk_bytes : 0;
}

static bool read_input(struct run *run, const struct move *move, struct symbol *symbol) {
    const struct member *member = run->current->member;
    const struct work *work = &member->work;
    int rank = member->rank;
    REQUIRE(move->input_offset + move->bytes <= work_input_bytes(work, rank),
            "reads past the input");
    uint64_t in_output = move->input_offset - output_start(work, rank);
    if (run->reduces && in_output < work_output_bytes(work, rank))
        REQUIRE(!memchr(member->written + in_output / GRANULE_BYTES, 1,
                        howmany(move->bytes, GRANULE_BYTES)),
                "in place, reads input that it has overwritten");
    uint64_t start = work->kind == KIND_ALL_GATHER ? rank * work->chunk_bytes : 0;
    *symbol = (struct symbol){.weights = hash_of(rank),
                              .order = hash_of(rank),
                              .position = start + move->input_offset,
                              .bytes = move->bytes};
    return true;
}

static bool write_output(struct run *run, const struct move *move, struct symbol symbol) {
    struct member *member = run->current->member;
    const struct work *work = &member->work;
    int rank = member->rank;
    uint64_t start = move->output_offset, end = start + move->bytes;
    REQUIRE(end <= work_output_bytes(work, rank), "writes past the output");
    REQUIRE(symbol.position == output_start(work, rank) + start, "stores data in the wrong place");
    int origin = work->kind == KIND_ALL_GATHER ? (int)(start / work->chunk_bytes) : work->root;
    REQUIRE(symbol.weights == (run->reduces ? run->all_weights : hash_of(origin)),
            "an input is not counted exactly once");
    member->coverage += hash_of(end) - hash_of(start);
    if (!run->reduces) return true;
    REQUIRE(symbol.divisions == 1, "an average would be divided %d times", symbol.divisions);
    member->orders += hash_of(start ^ symbol.order);
    REQUIRE(work->stages || !algorithm_of(work)->folds_in_rank_order || !symbol.folded_twice,
            "a direct fold takes two steps");
    memset(member->written + start / GRANULE_BYTES, 1, howmany(move->bytes, GRANULE_BYTES));
    return true;
}

static struct symbol *piece_in(const struct run *run, const struct slot *slot, uint32_t offset,
                               uint32_t bytes) {
    uint32_t piece_bytes = run->current->member->work.piece_bytes;
    if (offset + bytes > slot->bytes || (offset && offset % piece_bytes)) return NULL;
    return &slot->pieces[offset ? offset / piece_bytes : 0];
}

static bool read_slot(struct run *run, const struct step *step, int port, const struct move *move,
                      struct symbol *symbol) {
    const struct link *link = run->current->in[port];
    REQUIRE(link && link->awaited > link->released, "reads a slot that it does not hold");
    const struct symbol *piece =
        piece_in(run, &link->slots[link->released % DEPTH],
                 cursor_slot_offset(step, port, move->from_offset), move->bytes);
    REQUIRE(piece && piece->bytes == move->bytes, "reads what was not sent");
    *symbol = *piece;
    return true;
}

static bool write_slot(struct run *run, const struct step *step, int port, const struct move *move,
                       struct symbol symbol) {
    REQUIRE(step->fill & port_bit(port), "writes a slot that it does not fill");
    const struct link *link = run->current->out[port];
    struct symbol *piece = piece_in(run, &link->slots[link->sent % DEPTH],
                                    cursor_slot_offset(step, port, move->to_offset), move->bytes);
    REQUIRE(piece && !piece->bytes, "overruns a slot, or writes a part of it twice");
    *piece = symbol;
    return true;
}

static bool read_port(struct run *run, const struct step *step, int port, const struct move *move,
                      struct symbol *symbol) {
    const struct pipeline *pipeline = run->current;
    if (port == cursor_own_port(pipeline->at.work, pipeline->at.route))
        return read_input(run, move, symbol);
    if (port_bit(port) != pipeline->stash_port) return read_slot(run, step, port, move, symbol);
    *symbol = pipeline->member->stash;
    REQUIRE(symbol->bytes == move->bytes && !move->from_offset, "reads what was not stashed");
    return true;
}

static bool write_port(struct run *run, const struct step *step, int port, const struct move *move,
                       struct symbol symbol) {
    const struct pipeline *pipeline = run->current;
    if (port == cursor_own_port(pipeline->at.work, pipeline->at.route))
        return write_output(run, move, symbol);
    if (port_bit(port) != pipeline->stash_port) return write_slot(run, step, port, move, symbol);
    REQUIRE(!move->to_offset, "overruns the stash");
    pipeline->member->stash = symbol;
    return true;
}

static bool do_move(struct run *run, const struct step *step, const struct move *move) {
    if (move->bytes == 0) return true;
    struct symbol fold = {0}, next = {0};
    REQUIRE(move->from && move->to, "a move lacks a source or a target");
    EACH_PORT(port, move->from) {
        if (!read_port(run, step, (int)port, move, &next)) return false;
        if (!fold.bytes) {
            fold = next;
            fold.folded_twice |= next.folded && move->from != port_bit((int)port);
            continue;
        }
        REQUIRE(fold.position == next.position, "folds different parts of the array");
        REQUIRE(!fold.divisions && !next.divisions, "folds a finished result");
        fold.weights += next.weights;
        fold.order = hash_of(fold.order + next.order);
        fold.folded_twice |= next.folded;
        fold.folded = true;
    }
    fold.divisions += move->finishes && run->reduces;
    EACH_PORT(port, move->to) {
        if (!write_port(run, step, (int)port, move, fold)) return false;
    }
    return true;
}

static bool claim(const struct pipeline **end, const struct pipeline *pipeline) {
    if (!*end) *end = pipeline;
    return *end == pipeline;
}

static bool is_ready(struct run *run, const struct step *step) {
    const struct pipeline *pipeline = run->current;
    EACH_PORT(port, step->await) {
        REQUIRE(pipeline->in[port], "waits on a port that nobody sends to");
        if (pipeline->in[port]->awaited == pipeline->in[port]->sent) return false;
    }
    EACH_PORT(port, step->fill) {
        REQUIRE(pipeline->out[port], "sends on a port that has no link");
        if (!fifo_has_room(pipeline->out[port]->released, pipeline->out[port]->sent,
                           pipeline->out[port]->depth))
            return false;
    }
    return true;
}

static bool take_slots(struct run *run, const struct step *step) {
    const struct pipeline *pipeline = run->current;
    EACH_PORT(port, step->await) {
        REQUIRE(claim(&pipeline->in[port]->receiver, pipeline),
                "two pipelines receive on one link");
        pipeline->in[port]->awaited++;
    }
    EACH_PORT(port, step->fill) {
        struct link *link = pipeline->out[port];
        struct slot *slot = &link->slots[link->sent % DEPTH];
        REQUIRE(claim(&link->sender, pipeline), "two pipelines send on one link");
        REQUIRE(step->sent_bytes <= link->room, "overruns a slot with %u bytes", step->sent_bytes);
        if (!slot->pieces)
            *slot = (struct slot){step->sent_bytes,
                                  calloc(step->sent_bytes / pipeline->at.work->piece_bytes + 1,
                                         sizeof(struct symbol))};
        REQUIRE(slot->bytes == step->sent_bytes, "changes the length of a slot as it fills it");
    }
    return true;
}

static bool hand_on_slots(struct run *run, const struct step *step) {
    REQUIRE(!(step->send & ~step->fill), "sends a slot that it has not waited for");
    EACH_PORT(port, step->send) run->current->out[port]->sent++;
    EACH_PORT(port, step->release) {
        struct link *link = run->current->in[port];
        REQUIRE(link && link->released < link->awaited, "releases a slot that it does not hold");
        struct slot *slot = &link->slots[link->released++ % DEPTH];
        free(slot->pieces);
        slot->pieces = NULL;
    }
    return true;
}

/* False if the pipeline has to wait, or on a flaw. */
static bool do_step(struct run *run, struct pipeline *pipeline) {
    const struct checked_operation *operation = run->operation;
    struct step step = cursor_step(&pipeline->at);
    if (operation->spoil_step) operation->spoil_step(&pipeline->at, &step);
    if (!is_ready(run, &step) || !take_slots(run, &step)) return false;
    for (uint32_t j = 0; j < step.moves; j++) {
        struct move move = cursor_move(&pipeline->at, run->reversed ? step.moves - 1 - j : j);
        if (operation->spoil_move) operation->spoil_move(&pipeline->at, &move);
        if (!do_move(run, &step, &move)) return false;
    }
    if (!hand_on_slots(run, &step)) return false;
    cursor_advance(&pipeline->at);
    return true;
}

static bool run_pipelines(struct run *run, int count) {
    for (bool moved = true; moved;) {
        moved = false;
        for (int i = 0; i < count; i++) {
            struct pipeline *pipeline = &run->pipelines[run->reversed ? count - 1 - i : i];
            run->current = pipeline;
            while (!cursor_done(&pipeline->at) && do_step(run, pipeline)) moved = true;
            if (*flaw) return false;
        }
    }
    for (run->current = run->pipelines; run->current < run->pipelines + count; run->current++) {
        const struct member *member = run->current->member;
        REQUIRE(cursor_done(&run->current->at), "deadlock");
        for (const struct link *link = member->links; link < member->links + member->link_count;
             link++)
            REQUIRE(link->sent == link->released, "leaves a slot for the next operation");
    }
    run->current = run->pipelines;
    return true;
}

/* ---- Links, as the link plan has them ---- */

static struct link *find_link(const struct member *sender, int peer, int channel) {
    for (struct link *link = sender->links; link < sender->links + sender->link_count; link++)
        if (link->peer == peer && link->channel == channel) return link;
    return NULL;
}

static struct pipeline *pipeline_of(const struct run *run, const struct link_plan_port *port) {
    return &run->pipelines[run->wired->rank * run->directions + port->direction];
}

static comm_result_t add_sending_port(void *context, const struct link_plan_port *port) {
    struct run *run = context;
    struct member *member = run->wired;
    if (port->peer == member->rank) pipeline_of(run, port)->stash_port = port_bit(port->port);
    if (port->peer == member->rank || !port->sending) return COMM_SUCCESS;
    struct link *link = find_link(member, port->peer, port->link_channel);
    if (!link) {
        const struct plan *plan = run->operation->plan;
        bool has_two_ends = port->work->pairs_pieces && plan->on_gpu &&
                            plan_transport(plan, member->rank, port->peer) == TRANSPORT_NETWORK;
        member->link_count++;
        link = run->unused_links++;
        *link = (struct link){.peer = port->peer,
                              .channel = port->link_channel,
                              .room = link_plan_port_bytes(plan, port),
                              .depth = has_two_ends ? DEPTH : LEAST_DEPTH};
    }
    pipeline_of(run, port)->out[port->port] = link;
    return COMM_SUCCESS;
}

static comm_result_t add_receiving_port(void *context, const struct link_plan_port *port) {
    struct run *run = context;
    if (!port->sending)
        pipeline_of(run, port)->in[port->port] =
            find_link(&run->members[port->peer], run->wired->rank, port->link_channel);
    return COMM_SUCCESS;
}

static const struct route *routes_of(const struct checked_operation *operation, int rank) {
    return operation->routes + (size_t)rank * routes_count(operation->plan);
}

static void visit_ports(struct run *run, struct member *member, int channel,
                        link_plan_visitor *visit) {
    run->wired = member;
    (void)link_plan_visit_channel(run->operation->plan, routes_of(run->operation, member->rank),
                                  &member->work, channel, visit, run);
}

static bool run_channel(struct run *run, int channel) {
    int pipeline_count = run->nranks * run->directions;
    struct link *links = run->unused_links =
        malloc((size_t)pipeline_count * MAX_PORTS * sizeof *links);
    for (struct member *member = run->members; member < run->members + run->nranks; member++) {
        const struct route *route = routes_of_work(routes_of(run->operation, member->rank),
                                                   run->operation->plan, &member->work, channel);
        for (int direction = 0; direction < run->directions; direction++)
            run->pipelines[member->rank * run->directions + direction] = (struct pipeline){
                .member = member, .at = cursor_start(&member->work, route, channel, direction)};
        member->links = run->unused_links;
        member->link_count = 0;
        visit_ports(run, member, channel, add_sending_port);
    }
    for (int rank = 0; rank < run->nranks; rank++)
        visit_ports(run, &run->members[rank], channel, add_receiving_port);
    bool sound = run_pipelines(run, pipeline_count);
    for (struct link *link = links; link < run->unused_links; link++)
        for (int slot = 0; slot < DEPTH; slot++) free(link->slots[slot].pieces);
    free(links);
    return sound;
}

static bool run_channels(struct run *run) {
    const struct work *common = &run->members[0].work;
    for (int i = 0; i < common->channels; i++)
        if (!run_channel(run, run->reversed ? common->channels - 1 - i : i)) return false;
    REQUIRE(common->channels * (common->stages ? run->directions : 1) <=
                run->operation->plan->channels,
            "uses a channel that has no links, or one that a second pipeline borrows");
    for (int rank = 0; rank < run->nranks; rank++) {
        const struct member *member = &run->members[rank];
        REQUIRE(memcmp(&member->work, common, offsetof(struct work, toward_root)) == 0,
                "rank %d partitions the work differently", rank);
        REQUIRE(member->coverage == hash_of(work_output_bytes(common, rank)) - hash_of(0),
                "rank %d does not write each part of its output once", rank);
        REQUIRE(common->kind != KIND_ALL_REDUCE || member->orders == run->members[0].orders,
                "rank %d folds in another order, and may get other bits", rank);
    }
    return true;
}

static bool run_once(const struct checked_operation *operation, bool reversed) {
    const struct plan *plan = operation->plan;
    struct run run = {.operation = operation,
                      .nranks = plan->nranks,
                      .reversed = reversed,
                      .reduces =
                          operation->kind != KIND_ALL_GATHER && operation->kind != KIND_BROADCAST,
                      .members = calloc(plan->nranks, sizeof *run.members),
                      .pipelines = calloc(plan->nranks, 2 * sizeof *run.pipelines)};
    for (int rank = 0; rank < run.nranks; rank++) {
        struct work *work = &run.members[rank].work;
        work->kind = operation->kind;
        work->root = operation->root;
        work->total_bytes = operation->total_bytes;
        partition_work(work, plan, operation->variant, INT_MAX);
        routes_point_to_root(routes_of(operation, rank), plan, work);
        run.members[rank].rank = rank;
        if (run.reduces)
            run.members[rank].written =
                calloc((work_output_bytes(work, rank) + work->piece_bytes) / GRANULE_BYTES + 1, 1);
        run.all_weights += hash_of(rank);
    }
    run.directions = work_directions(&run.members[0].work);
    bool sound = run_channels(&run);
    for (int rank = 0; rank < run.nranks; rank++) free(run.members[rank].written);
    free(run.members);
    free(run.pipelines);
    return sound;
}

const char *checker_run(const struct checked_operation *operation) {
    *flaw = '\0';
    tsan_ignore_begin(); /* No other thread takes part. */
    bool sound =
        run_once(operation, false) && (operation->forwards_only || run_once(operation, true));
    tsan_ignore_end();
    return sound ? NULL : flaw;
}
