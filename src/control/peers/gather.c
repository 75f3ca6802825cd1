/* All-gather over the neighbour ties. In round k a rank holds the 2^k parts from its own on; it
 * passes them to the rank 2^k behind and gets as many from the rank 2^k ahead. */
#include "base/system.h"
#include "control/control.h"
#include <string.h>
#include <sys/param.h>

/* Parts that may wrap around the end of the array. */
struct span {
    char *start;
    size_t bytes, wrapped_bytes;
};

static struct span span_from(const struct bootstrap *peers, int first) {
    const struct gather *gather = &peers->gather;
    int distance = 1 << gather->level, count = MIN(distance, peers->nranks - distance);
    int before_end = MIN(count, peers->nranks - first);
    return (struct span){gather->all + first * gather->bytes, before_end * gather->bytes,
                         (count - before_end) * gather->bytes};
}

void gather_hear(struct bootstrap *peers, struct tie *tie, const struct message *message) {
    if (buffer_append(&tie->parts, &message->bytes, sizeof message->bytes) ||
        buffer_append(&tie->parts, message->body, message->bytes))
        failure_raise(peers->owner.failure, COMM_ERROR_SYSTEM);
}

static comm_result_t receive_round(struct bootstrap *peers, struct tie *tie) {
    struct buffer *parts = &tie->parts;
    if (!buffer_size(parts)) {
        if (!tie->is_finished || peers->sightings[tie->peer].presence != LEFT)
            return COMM_IN_PROGRESS;
        return error_set(COMM_ERROR_REMOTE,
                         "rank %d destroyed the communicator while rank %d waits for it in init or "
                         "split",
                         tie->peer, peers->rank);
    }
    struct span span = span_from(peers, tie->peer);
    const char *frame = parts->bytes + parts->start;
    size_t bytes;
    memcpy(&bytes, frame, sizeof bytes);
    if (bytes != span.bytes + span.wrapped_bytes)
        return error_set(COMM_ERROR_USAGE, "rank %d and rank %d are out of step in init or split",
                         peers->rank, tie->peer);
    memcpy(span.start, frame + sizeof bytes, span.bytes);
    memcpy(peers->gather.all, frame + sizeof bytes + span.bytes, span.wrapped_bytes);
    parts->start += sizeof bytes + bytes;
    return COMM_SUCCESS;
}

void gather_step(struct bootstrap *peers) {
    struct gather *gather = &peers->gather;
    if (!gather->is_running) return;
    for (; gather->level < peers->levels; gather->level++) {
        if (!gather->has_sent) {
            struct span span = span_from(peers, peers->rank);
            connection_send_parts(&peers->behind[gather->level]->connection, span.start, span.bytes,
                                  gather->all, span.wrapped_bytes);
        }
        comm_result_t result = receive_round(peers, peers->ahead[gather->level]);
        gather->has_sent = result != COMM_SUCCESS;
        if (result != COMM_SUCCESS && result != COMM_IN_PROGRESS) control_fail(peers, result);
        if (result != COMM_SUCCESS) return;
    }
    gather->is_running = false;
    pthread_cond_broadcast(&peers->changed);
}

comm_result_t bootstrap_all_gather(struct bootstrap *peers, void *all, size_t bytes) {
    if (bytes > WIRE_MAX_DATA_BYTES / (size_t)peers->nranks)
        return error_set(COMM_ERROR_INTERNAL, "cannot gather %zu bytes from each of %d ranks",
                         bytes, peers->nranks);
    struct gather *gather = &peers->gather;
    char nothing;
    pthread_mutex_lock(&peers->lock);
    *gather = (struct gather){.all = bytes ? all : &nothing,
                              .bytes = bytes,
                              .is_running = true,
                              .count = gather->count + 1,
                              .started_ms = system_now_ms()};
    control_wake(peers);
    while (gather->is_running && !control_has_failed(peers))
        pthread_cond_wait(&peers->changed, &peers->lock);
    bool is_whole = !gather->is_running;
    gather->is_running = false;
    gather->all = NULL;
    pthread_mutex_unlock(&peers->lock);
    return is_whole ? COMM_SUCCESS : failure_check(peers->owner.failure);
}
