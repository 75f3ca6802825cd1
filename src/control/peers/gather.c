#include "control/peers/gather.h"
#include "base/system.h"
#include <string.h>
#include <sys/param.h>

struct gather {
    struct context *context;
    struct mesh *mesh;
    struct failures *failures;
    uint32_t count;
    /* For each level, these are the messages that have not been used yet, each after its length. */
    struct buffer received[RANK_BITS];

    /* The rest describes the latest call. */
    char *all;
    size_t bytes;
    bool is_broadcast;
    int64_t started_ms;
    bool is_running;
    int level;     /* This round is under way. */
    bool has_sent; /* This rank has sent its parts for that round. */
};

/* The parts of one round, which may wrap around the end of the array. */
struct span {
    char *start;
    size_t bytes, wrapped_bytes;
};

comm_result_t gather_create(struct gather **created, struct context *context, struct mesh *mesh,
                            struct failures *failures) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct gather){context, mesh, .failures = failures};
    return COMM_SUCCESS;
}

void gather_free(struct gather *gather) {
    for (int level = 0; gather && level < RANK_BITS; level++) buffer_free(&gather->received[level]);
    free(gather);
}

static struct span span_from(const struct gather *gather, int first) {
    int nranks = gather->context->nranks, distance = 1 << gather->level;
    int count = MIN(distance, nranks - distance), before_end = MIN(count, nranks - first);
    bool has_rank_0 = first == 0 || count > before_end;
    if (gather->is_broadcast) return (struct span){gather->all, has_rank_0 ? gather->bytes : 0, 0};
    return (struct span){gather->all + first * gather->bytes, before_end * gather->bytes,
                         (count - before_end) * gather->bytes};
}

void gather_receive(struct gather *gather, const struct peer_connection *link,
                    const struct message *message) {
    if (link != mesh_ahead(gather->mesh, link->level)) return;
    struct buffer *received = &gather->received[link->level];
    if (buffer_append(received, &message->bytes, sizeof message->bytes) ||
        buffer_append(received, message->body, message->bytes))
        failure_raise(gather->context->failure, COMM_ERROR_SYSTEM);
}

static comm_result_t finish_round(struct gather *gather) {
    const struct peer_connection *link = mesh_ahead(gather->mesh, gather->level);
    struct buffer *received = &gather->received[gather->level];
    if (!buffer_size(received)) {
        if (!link->is_finished || mesh_presence(gather->mesh, link->peer) != PEER_LEFT)
            return COMM_IN_PROGRESS;
        return error_set(COMM_ERROR_REMOTE,
                         "rank %d destroyed the communicator while rank %d waits for it in init or "
                         "split",
                         link->peer, gather->context->rank);
    }
    struct span span = span_from(gather, link->peer);
    const char *frame = received->bytes + received->start;
    size_t bytes;
    memcpy(&bytes, frame, sizeof bytes);
    if (bytes != span.bytes + span.wrapped_bytes)
        return error_set(COMM_ERROR_USAGE, "rank %d and rank %d are out of step in init or split",
                         gather->context->rank, link->peer);
    memcpy(span.start, frame + sizeof bytes, span.bytes);
    memcpy(gather->all, frame + sizeof bytes + span.bytes, span.wrapped_bytes);
    received->start += sizeof bytes + bytes;
    return COMM_SUCCESS;
}

void gather_step(struct gather *gather) {
    if (!gather->is_running) return;
    for (; gather->level < gather->context->levels; gather->level++) {
        if (!gather->has_sent) {
            struct span span = span_from(gather, gather->context->rank);
            connection_send_data(&mesh_behind(gather->mesh, gather->level)->connection, span.start,
                                 span.bytes, gather->all, span.wrapped_bytes);
        }
        comm_result_t result = finish_round(gather);
        gather->has_sent = result != COMM_SUCCESS;
        if (result != COMM_SUCCESS && result != COMM_IN_PROGRESS)
            failures_raise(gather->failures, result);
        if (result != COMM_SUCCESS) return;
    }
    gather->is_running = false;
    pthread_cond_broadcast(&gather->context->changed);
}

void gather_start(struct gather *gather, void *all, size_t bytes) {
    gather->count++;
    gather->all = all;
    gather->bytes = bytes;
    gather->is_broadcast = false;
    gather->started_ms = system_now_ms();
    gather->is_running = true;
    gather->level = 0;
    gather->has_sent = false;
}

comm_result_t gather_run(struct gather *gather, void *all, size_t bytes, bool is_broadcast) {
    struct context *context = gather->context;
    if (bytes > WIRE_MAX_DATA_BYTES / (size_t)(is_broadcast ? 1 : context->nranks))
        return error_set(COMM_ERROR_INTERNAL, "cannot gather %zu bytes from each of %d ranks",
                         bytes, context->nranks);
    char nothing;
    pthread_mutex_lock(&context->lock);
    gather_start(gather, bytes ? all : &nothing, bytes);
    gather->is_broadcast = is_broadcast;
    context_wake(context);
    while (gather->is_running && !context_has_failed(context))
        pthread_cond_wait(&context->changed, &context->lock);
    bool is_whole = !gather->is_running;
    gather->is_running = false;
    gather->all = NULL;
    pthread_mutex_unlock(&context->lock);
    return is_whole ? COMM_SUCCESS : failure_check(context->failure);
}

int gather_awaited_rank(const struct gather *gather) {
    if (!gather->is_running || gather->level == gather->context->levels) return NO_RANK;
    return mesh_ahead(gather->mesh, gather->level)->peer;
}

int64_t gather_started_ms(const struct gather *gather) { return gather->started_ms; }
uint32_t gather_count(const struct gather *gather) { return gather->count; }
