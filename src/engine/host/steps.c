#include "engine/host/steps.h"
#include "base/types.h"
#include "engine/host/reduce.h"
#include <string.h>

#define FOR_EACH_PORT(port, mask)                                                                  \
    for (uint32_t rest = (mask), port; rest && ((port) = __builtin_ctz(rest), true);               \
         rest &= rest - 1)

/* A shorter payload is copied in less time than its sender would wait for it to leave. */
enum { LEAST_DIRECT_BYTES = 32 * 1024 };

static struct user_buffer *next_user_buffer(const struct host_link *link) {
    return &link->user_buffers->slots[link->slot & (link->size.depth - 1)];
}

bool host_link_use_user_buffer(struct host_link *link, const char *at, uint32_t bytes,
                               bool sending) {
    if (!link->user_buffers || bytes < LEAST_DIRECT_BYTES || link->user_buffers->asked > link->slot)
        return false;
    *next_user_buffer(link) = (struct user_buffer){(char *)at, bytes};
    if (sending) link->user_buffer_end = link->slot + 1;
    return true;
}

char *host_link_received(const struct host_link *link) {
    if (!link->user_buffers) return host_link_slot(link);
    return user_buffers_payload(link->user_buffers, link->slot & (link->size.depth - 1),
                                fifo_payload_bytes(fifo_load_header(link->end.control, link->slot)),
                                host_link_slot(link));
}

bool host_link_has_room(struct host_link *link, struct host_wait *wait, enum wait_kind kind) {
    if (fifo_has_room(link->credit, link->slot, link->size.depth)) return true;
    link->credit = __atomic_load_n(link->end.credit, __ATOMIC_ACQUIRE);
    if (fifo_has_room(link->credit, link->slot, link->size.depth)) return true;
    wait->peers[kind] = link->peer;
    return false;
}

static void record_mismatch(struct journal *journal, int peer, struct fifo_header mine,
                            struct fifo_header theirs) {
    if (__atomic_load_n(&journal->fault, __ATOMIC_RELAXED) != FAULT_NONE) return;
    host_store_entry(&journal->fault_mine, fifo_journal_entry(mine));
    host_store_entry(&journal->fault_theirs, fifo_journal_entry(theirs));
    __atomic_store_n(&journal->fault_peer, peer, __ATOMIC_RELAXED);
    __atomic_store_n(&journal->fault, FAULT_MISMATCH, __ATOMIC_RELEASE);
}

bool host_link_has_arrived(struct host_link *link, struct fifo_header stamp, struct host_wait *wait,
                           enum wait_kind kind) {
    struct fifo_header header = fifo_load_header(link->end.control, link->slot);
    if (fifo_has_arrived(header, link->slot)) {
        if (fifo_matches(header, stamp)) return true;
        record_mismatch(wait->journal, link->peer, stamp, fifo_unseal(header));
    } else if (link->network) {
        if (link->user_buffers) link->user_buffers->asked = link->slot + 1;
        network_expect(link->network, link->peer, link->channel);
    }
    wait->peers[kind] = link->peer;
    return false;
}

/* Looks at every link, so that each proxied one is asked for. */
bool host_step_is_ready(const struct host_ports *ports, struct step step, struct fifo_header stamp,
                        struct host_wait *wait) {
    bool ready = true;
    FOR_EACH_PORT (port, step.fill)
        ready &= host_link_has_room(ports->to[port], wait, WAIT_COLLECTIVE);
    FOR_EACH_PORT (port, step.await)
        ready &= host_link_has_arrived(ports->from[port], stamp, wait, WAIT_COLLECTIVE);
    return ready;
}

void host_link_publish(struct host_link *link, struct fifo_header stamp, uint32_t bytes) {
    if (link->user_buffers && link->user_buffer_end <= link->slot)
        next_user_buffer(link)->at = NULL;
    fifo_store_header(link->end.control, link->slot, fifo_seal(stamp, link->slot, bytes));
    link->slot++;
    struct operation sent = signature_unpack(stamp.signature, 0, 0);
    if (sent.kind != KIND_TRANSFER || sent.count > SMALL_SEND_BYTES)
        link->must_deliver = link->slot;
}

void host_link_release(struct host_link *link) {
    if (link->user_buffers) next_user_buffer(link)->at = NULL;
    __atomic_store_n(link->end.credit, ++link->slot, __ATOMIC_RELEASE);
}

void host_step_finish(const struct host_ports *ports, struct step step, struct fifo_header stamp) {
    FOR_EACH_PORT (port, step.send) host_link_publish(ports->to[port], stamp, step.sent_bytes);
    FOR_EACH_PORT (port, step.release) host_link_release(ports->from[port]);
}

/* Only the first target may also be a source. The first source is a float32 partial sum if the fold
 * `takes_wide`, and the first target if it `gives_wide`. */
static void fold(const struct work *work, struct move move, const void **sources, int source_count,
                 void **targets, int target_count, bool takes_wide, bool gives_wide) {
    if (source_count == 0 || target_count == 0) return;
    int divisor = move.finishes ? work->divisor : 1;
    const void *result = sources[0];
    size_t count = move.bytes / type_bytes(work->type);
    if (takes_wide || gives_wide) {
        host_reduce_carried(targets[0], sources, source_count, count, work->type, work->op, divisor,
                            takes_wide, gives_wide);
        result = targets[0];
    } else if (source_count > 1 || divisor > 1) {
        host_reduce(targets[0], sources, source_count, count, work->type, work->op, divisor);
        result = targets[0];
    }
    for (int i = 0; i < target_count; i++)
        if (targets[i] != result) memmove(targets[i], result, move.bytes);
}

void host_fold_buffers(const struct work *work, struct move move, const void **sources,
                       int source_count, void *target) {
    fold(work, move, sources, source_count, &target, 1, false, false);
}

static const char *own_source(const struct work *work, struct move move, char *scratch) {
    const char *input = work->input + move.input_offset;
    if (work->scaling == SCALE_NONE) return input;
    uint64_t scale = work->scaling == SCALE_BY_VALUE
                         ? work->scale
                         : host_widen((const void *)work->scale, work->type);
    host_scale(scratch, input, move.bytes / type_bytes(work->type), work->type, scale);
    return scratch;
}

static bool only_copies(const struct work *work, struct move move) {
    return !(move.from & (move.from - 1)) && !(move.finishes && work->divisor > 1);
}

void host_receive_into_output(const struct host_ports *ports, const struct work *work,
                              const struct step *step, struct move move) {
    uint32_t own = port_bit(ports->own);
    if (move.to & own && move.from & step->await & step->release && only_copies(work, move) &&
        move.from_offset == 0)
        host_link_use_user_buffer(ports->from[__builtin_ctz(move.from)],
                                  work->output + move.output_offset, move.bytes, false);
}

static bool is_in_place(const struct work *work) {
    uintptr_t input = (uintptr_t)work->input, output = (uintptr_t)work->output;
    return (input < output ? output - input : input - output) < work->total_bytes;
}

/* Where the move's result will stay until the collective ends, if that is a whole slot; or NULL. */
static const char *lasting_result(const struct host_ports *ports, const struct work *work,
                                  const struct step *step, struct move move) {
    uint32_t own = port_bit(ports->own);
    if (step->moves > 1 || move.to_offset || move.bytes != step->sent_bytes) return NULL;
    if (move.to & own) return work->output + move.output_offset;
    bool is_input = move.from == own && only_copies(work, move) && work->scaling == SCALE_NONE;
    return is_input && !is_in_place(work) ? work->input + move.input_offset : NULL;
}

void host_move(const struct host_ports *ports, const struct work *work, const struct step *step,
               struct move move, char *scratch) {
    if (move.bytes == 0) return;
    const void *sources[MAX_PORTS];
    void *targets[MAX_PORTS];
    int source_count = 0, target_count = 0;
    FOR_EACH_PORT (port, move.from)
        sources[source_count++] = (int)port == ports->own
                                      ? own_source(work, move, scratch)
                                      : host_link_received(ports->from[port]) +
                                            cursor_slot_offset(step, (int)port, move.from_offset);
    if (move.to & port_bit(ports->own)) targets[target_count++] = work->output + move.output_offset;
    const char *lasting = lasting_result(ports, work, step, move);
    FOR_EACH_PORT (port, move.to & ~port_bit(ports->own))
        if (!lasting || !(step->send & port_bit(port)) ||
            !host_link_use_user_buffer(ports->to[port], lasting, move.bytes, true))
            targets[target_count++] = host_link_slot(ports->to[port]) +
                                      cursor_slot_offset(step, (int)port, move.to_offset);
    fold(work, move, sources, source_count, targets, target_count, work_reads_wide(work, move.from),
         work_writes_wide(work, move.to));
}
