#include "transport/window/one_sided.h"
#include "base/system.h"
#include "device/resident.h"
#include <string.h>
#include <unistd.h>

comm_result_t one_sided_write(const struct one_sided *one_sided, const void *to, const void *from,
                              size_t bytes) {
    if (!one_sided_member(one_sided)->gpu->context) {
        memcpy((void *)to, from, bytes);
        return COMM_SUCCESS;
    }
    CUDA_TRY(copy_async, (void *)to, from, bytes, one_sided->stream);
    return CUDA_CALL(stream_synchronize, one_sided->stream);
}

/* The engine may be reading the word, and trusts what was written before once it sees it. */
static comm_result_t publish_word(const struct one_sided *one_sided, const uint64_t *to,
                                  uint64_t value) {
    if (one_sided_member(one_sided)->gpu->context)
        return one_sided_write(one_sided, to, &value, sizeof value);
    __atomic_store_n((uint64_t *)to, value, __ATOMIC_RELEASE);
    return COMM_SUCCESS;
}

static comm_result_t publish_fifo(const struct one_sided *one_sided, int peer, bool sending) {
    const struct comm_peer *entry = &one_sided->state.peers[peer];
    const struct comm_fifo *to = sending ? &entry->outgoing : &entry->incoming,
                           *from = &one_sided->fifos.ends[peer][sending].empty;
    COMM_TRY(one_sided_write(one_sided, &to->credit, &from->credit,
                             sizeof *from - offsetof(struct comm_fifo, credit)));
    return publish_word(one_sided, &to->headers, from->headers);
}

/* ---- Opening ---- */

static bool maps_all_ranks(const struct member *me) {
    for (int peer = 0; peer < me->plan->nranks; peer++)
        if (!segments_are_mapped(me, peer)) return false;
    return true;
}

static comm_result_t create_state(struct one_sided *one_sided, struct region **region) {
    const struct member *me = one_sided_member(one_sided);
    size_t counters = (size_t)me->plan->nranks * COMM_ALL_SIGNALS;
    size_t windows = maps_all_ranks(me) ? 0 : COMM_MAX_WINDOWS;
    struct comm_one_sided *state = &one_sided->state;
    size_t bytes = 3 * counters * sizeof *state->arrived + windows * sizeof *state->windows +
                   me->plan->nranks * sizeof *state->peers + sizeof *one_sided->finished_blocks;
    COMM_TRY(local_create(me, bytes, region));
    state->arrived = (uint64_t *)(*region)->base;
    state->sent = state->arrived + counters;
    state->awaited = state->sent + counters;
    struct comm_window_entry *table = (struct comm_window_entry *)(state->awaited + counters);
    state->windows = windows ? table : NULL;
    state->peers = (struct comm_peer *)(table + windows);
    one_sided->finished_blocks = (uint32_t *)(state->peers + me->plan->nranks);
    if (me->gpu->context) CUDA_TRY(fill_async, (*region)->base, 0, bytes, one_sided->stream);
    if (windows) COMM_TRY(resident_allocate(me->gpu, getpagesize(), (void **)&state->stray_put));
    return COMM_SUCCESS;
}

static comm_result_t write_peers(const struct one_sided *one_sided) {
    const struct member *me = one_sided_member(one_sided);
    struct comm_peer *peers;
    COMM_TRY(SYSTEM_ALLOCATE(peers, me->plan->nranks));
    for (int peer = 0; peer < me->plan->nranks; peer++)
        peers[peer] =
            (struct comm_peer){segments_place_of(me, peer), one_sided->fifos.ends[peer][true].empty,
                               one_sided->fifos.ends[peer][false].empty};
    comm_result_t result =
        one_sided_write(one_sided, one_sided->state.peers, peers, me->plan->nranks * sizeof *peers);
    free(peers);
    return result;
}

comm_result_t one_sided_open(struct one_sided *one_sided, struct segments *segments,
                             const struct voter *voter) {
    struct region *region = NULL;
    comm_result_t result = message_fifos_create(&one_sided->fifos, voter);
    if (result == COMM_SUCCESS) {
        result = create_state(one_sided, &region);
        if (result == COMM_SUCCESS) result = write_peers(one_sided);
        result = segments_map(segments, one_sided_member(one_sided), voter, result, region,
                              region ? region->base : NULL, &one_sided->segment);
    }
    if (result != COMM_SUCCESS) {
        if (one_sided->stream) cuda.stream_synchronize(one_sided->stream);
        one_sided_close(one_sided, segments);
    } else {
        one_sided->state.mapped_arrived = one_sided->segment->base;
        one_sided->state.mapped_stride = one_sided->segment->stride;
        one_sided->is_open = true;
    }
    region_release(region);
    return result;
}

void one_sided_close(struct one_sided *one_sided, struct segments *segments) {
    const struct member *me = one_sided_member(one_sided);
    segments_release(segments, me, one_sided->segment);
    resident_free(me->gpu, one_sided->state.stray_put, getpagesize());
    message_fifos_destroy(&one_sided->fifos);
    one_sided->segment = NULL;
    one_sided->state = (struct comm_one_sided){0};
}

/* ---- In use ---- */

comm_result_t one_sided_connect(struct one_sided *one_sided, int peer, bool sending) {
    struct message_fifo *fifo = &one_sided->fifos.ends[peer][sending];
    pthread_mutex_lock(&one_sided->lock);
    comm_result_t result = message_fifos_connect(&one_sided->fifos, peer, sending);
    if (result == COMM_SUCCESS && !fifo->control) result = publish_fifo(one_sided, peer, sending);
    if (result == COMM_SUCCESS) fifo->control = fifo->staged->link.end.control;
    pthread_mutex_unlock(&one_sided->lock);
    return result;
}

comm_result_t one_sided_set_window(struct one_sided *one_sided, uint64_t id, char *base,
                                   size_t bytes) {
    if (!one_sided->state.windows) return COMM_SUCCESS;
    const struct comm_window_entry *entry = &one_sided->state.windows[id % COMM_MAX_WINDOWS];
    if (bytes) COMM_TRY(one_sided_write(one_sided, &entry->base, &base, sizeof base));
    return publish_word(one_sided, &entry->extent, bytes ? id / COMM_MAX_WINDOWS << 48 | bytes : 0);
}

comm_result_t one_sided_check_puts(const struct one_sided *one_sided) {
    uint64_t sender = one_sided->state.stray_put ? journal_load(one_sided->state.stray_put) : 0;
    if (!sender) return COMM_SUCCESS;
    return error_set(COMM_ERROR_USAGE,
                     "a kernel of rank %d put data outside a window of rank %d, or raised a signal "
                     "that does not exist",
                     (int)sender - 1, one_sided_member(one_sided)->rank);
}

comm_result_t one_sided_restart(struct one_sided *one_sided) {
    for (int end = 0; one_sided->is_open && end < 2 * one_sided_member(one_sided)->plan->nranks;
         end++)
        if (one_sided->fifos.ends[end / 2][end % 2].staged)
            COMM_TRY(publish_fifo(one_sided, end / 2, end % 2));
    return message_fifos_restart(&one_sided->fifos);
}
