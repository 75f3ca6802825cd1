#include "batch.h"
#include "device.h"
#include "reference.h"
#include "tsan.h"
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { GUARD_BYTES = 256, POISON = 0x6b, MAX_DELAY_US = 400 };

struct batch *batch_create(struct rank *rank, size_t capacity) {
    struct batch *batch = calloc(1, sizeof *batch);
    CHECK(batch);
    batch->rank = rank;
    batch->capacity = capacity;
    batch->buffer = device_allocate(capacity);
    batch->context = "";
    CHECK((batch->loaded = malloc(capacity)) && (batch->fetched = malloc(capacity)));
    return batch;
}

void batch_destroy(struct batch *batch) {
    free(batch->loaded);
    free(batch->fetched);
    free(batch);
}

void batch_name(const char *context, struct batch *batch, ...) {
    batch->context = context;
    rank_note("%s", context);
}

static char *reserve(struct batch *batch, size_t offset_bytes, size_t bytes) {
    size_t start = MAX(batch->used, GUARD_BYTES) + offset_bytes;
    batch->used = roundup(start + bytes, GUARD_BYTES) + GUARD_BYTES;
    CHECK_THAT(batch->used <= batch->capacity, "the batch needs %zu bytes", batch->used);
    return batch->buffer + start;
}

static void place(struct batch *batch, struct trial *trial) {
    size_t element_bytes = reference_bytes(trial->type), chunk_bytes = trial->count * element_bytes;
    size_t send_bytes = trial_send_bytes(trial), recv_bytes = trial_recv_bytes(trial);
    if (trial->in_place) {
        char *whole =
            reserve(batch, trial->send_offset * element_bytes, MAX(send_bytes, recv_bytes));
        size_t own_chunk = trial->call == CALL_ALL_TO_ALL ? 0 : trial->rank * chunk_bytes;
        trial->send = whole + (recv_bytes > chunk_bytes ? own_chunk : 0);
        trial->recv = whole + (send_bytes > chunk_bytes ? own_chunk : 0);
    } else {
        trial->send = reserve(batch, trial->send_offset * element_bytes, send_bytes);
        trial->recv = reserve(batch, trial->recv_offset * element_bytes, recv_bytes);
    }
    if (trial->null_if_unused && !send_bytes) trial->send = NULL;
    if (trial->null_if_unused && !recv_bytes) trial->recv = NULL;
}

struct trial *batch_add(struct batch *batch, comm_t comm, struct trial trial) {
    if (!comm) return NULL;
    CHECK(batch->count < BATCH_MAX_TRIALS);
    trial.comm = comm;
    trial.in_rank_order = batch->in_rank_order;
    CHECK_OK(comm_rank(comm, &trial.rank));
    CHECK_OK(comm_count(comm, &trial.nranks));
    place(batch, &trial);
    batch->trials[batch->count] = trial;
    return &batch->trials[batch->count++];
}

struct trial *batch_draw(struct batch *batch, comm_t comm, enum call call, comm_type_t type,
                         comm_op_t op, size_t count, uint64_t seed) {
    if (!comm) return NULL;
    int nranks;
    CHECK_OK(comm_count(comm, &nranks));
    return batch_add(batch, comm,
                     trial_draw(call, type, op, count, seed, batch->rank->index, nranks));
}

void batch_load(struct batch *batch) {
    tsan_ignore_begin();
    memset(batch->loaded, POISON, batch->used);
    for (struct trial *trial = batch->trials; trial < batch->trials + batch->count; trial++) {
        trial->seed = random_at(trial->seed + 1);
        if (trial->send) trial_fill(trial, batch->loaded + (trial->send - batch->buffer));
    }
    tsan_ignore_end();
    device_write(batch->rank, batch->buffer, batch->loaded, batch->used);
}

static void call_trials(struct rank *rank, void *argument) {
    const struct batch *batch = argument;
    for (const struct trial *trial = batch->trials; trial < batch->trials + batch->count; trial++) {
        uint64_t random = random_at(trial->seed ^ (uint64_t)rank->index);
        if (batch->delays && random % 8 == 0) usleep((random >> 8) % MAX_DELAY_US);
        rank_note("%s %s", batch->context, trial_describe(trial));
        CHECK_OK(trial_call(trial, rank->stream));
    }
}

static void call_trials_in_group(struct rank *rank, void *batch) {
    CHECK_OK(comm_group_start());
    call_trials(rank, batch);
    CHECK_OK(comm_group_end());
}

void batch_issue(struct batch *batch) { rank_issue(batch->rank, call_trials, batch); }

static void check_the_rest(const struct batch *batch) {
    tsan_ignore_begin();
    bool is_same = memcmp(batch->loaded, batch->fetched, batch->used) == 0;
    tsan_ignore_end();
    if (is_same) return;
    size_t at = 0;
    while (batch->loaded[at] == batch->fetched[at]) at++;
    const char *changed = batch->buffer + at;
    const struct trial *nearest = batch->trials;
    for (const struct trial *trial = nearest; trial < batch->trials + batch->count; trial++) {
        const char *first = trial->send ? trial->send : trial->recv;
        if (first && first <= changed + GUARD_BYTES / 2) nearest = trial;
    }
    FAIL("an input or guard byte at %p became %#x, near send %p and recv %p of %s", changed,
         (uint8_t)batch->fetched[at], nearest->send, nearest->recv, trial_describe(nearest));
}

void batch_check_untouched(struct batch *batch) {
    device_read(batch->rank, batch->fetched, batch->buffer, batch->used);
    check_the_rest(batch);
}

void batch_check(struct batch *batch) {
    device_read(batch->rank, batch->fetched, batch->buffer, batch->used);
    for (const struct trial *trial = batch->trials; trial < batch->trials + batch->count; trial++) {
        CHECK_THAT(rank_state_of(trial->comm) == COMM_SUCCESS, "%s",
                   comm_get_last_error(trial->comm));
        if (!trial->recv) continue;
        size_t start = trial->recv - batch->buffer;
        tsan_ignore_begin();
        trial_check(trial, batch->fetched + start);
        memcpy(batch->loaded + start, batch->fetched + start, trial_recv_bytes(trial));
        tsan_ignore_end();
    }
    check_the_rest(batch);
}

void batch_clear(struct batch *batch) { batch->used = batch->count = 0; }

static void run(struct batch *batch, rank_calls_t *calls) {
    batch_load(batch);
    rank_issue(batch->rank, calls, batch);
    batch_check(batch);
    batch_clear(batch);
}

void batch_run(struct batch *batch) { run(batch, call_trials); }
void batch_run_grouped(struct batch *batch) { run(batch, call_trials_in_group); }

void batch_exercise(struct batch *batch, comm_t comm, size_t count, uint64_t seed) {
    for (enum call call = 0; (int)call < CALL_COLLECTIVES; call++)
        batch_draw(batch, comm, call, COMM_FLOAT32, COMM_SUM, count + call, random_at(seed) + call);
    batch_run(batch);
}
