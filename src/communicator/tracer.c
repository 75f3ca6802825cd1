#include "communicator/tracer.h"
#include "base/file.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "base/types.h"
#include "collectives/algorithms.h"
#include "communicator/perfetto.h"
#include "control/socket/event_loop.h"
#include "device/resident.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/param.h>
#include <unistd.h>

enum { WRITE_EVERY_MS = 20, LAST_LOCK_MS = 200 };

static const size_t ring_bytes = TRACE_RECORDS * sizeof(struct trace_record);

/* A communicator's collectives, or its transfers. */
struct track {
    uint64_t id, latest_ns;
    bool is_described;
    int open_slices;
    uint32_t waited_us; /* the journal's count when the open slices began */
};

struct tracer {
    pthread_mutex_t lock;
    struct event_loop_member member;
    const struct gpu *gpu;
    const struct failure *failure;
    char path[PATH_MAX];
    struct trace_record *ring;
    uint32_t taken;    /* records */
    int64_t offset_ns; /* from the engine's clock to the trace's */
    struct track tracks[2];
    struct buffer output;
    bool has_told_failure, is_broken;
};

static void describe_track(struct tracer *tracer, struct track *track) {
    const struct rank_table *rank_table = tracer->failure->rank_table;
    const struct rank_identity *identity = rank_table_find(rank_table, tracer->failure->rank);
    uint64_t parent = identity->process + identity->index_in_process;
    char name[2 * IDENTITY_TEXT_BYTES] = "";
    identity_describe(identity, name, sizeof name);
    perfetto_put_track(&tracer->output, parent, 0, name);
    snprintf(name, sizeof name, "rank %d of %s%s", tracer->failure->rank, rank_table->label,
             track == tracer->tracks ? "" : ", sends and receives");
    track->id = rank_table->comm_hash + 2ULL * tracer->failure->rank + (track - tracer->tracks);
    perfetto_put_track(&tracer->output, track->id, parent, name);
    track->is_described = true;
}

static void put(struct tracer *tracer, struct track *track, uint64_t time_ns,
                enum perfetto_type type, const char *name,
                const struct perfetto_argument *arguments) {
    if (!track->is_described) describe_track(tracer, track);
    track->latest_ns = MAX(track->latest_ns, time_ns);
    perfetto_put_event(&tracer->output, track->id, track->latest_ns, type, name, arguments);
    track->open_slices += (type == PERFETTO_BEGIN) - (type == PERFETTO_END);
}

static void begin_collective(struct tracer *tracer, const struct trace_record *record,
                             uint64_t time_ns) {
    const struct trace_subject *subject = &record->subject;
    struct operation call = signature_unpack(subject->signature, subject->root, record->sequence);
    uint64_t chunks = kind_has_chunks(call.kind) ? tracer->failure->rank_table->nranks : 1;
    bool has_root = call.kind == KIND_REDUCE || call.kind == KIND_BROADCAST;
    put(tracer, tracer->tracks, time_ns, PERFETTO_BEGIN, kind_name(call.kind),
        (struct perfetto_argument[]){
            {"number", .number = call.sequence},
            {"bytes", .number = call.count * chunks * type_bytes(call.type)},
            {"type", .text = type_name(call.type)},
            {"algorithm", .text = algorithms[subject->variant.algorithm].name},
            {"protocol", .text = subject->variant.latency ? "latency" : "bandwidth"},
            {has_root ? "root" : NULL, .number = call.root},
            {0}});
}

static void begin_transfers(struct tracer *tracer, const struct trace_subject *subject,
                            uint64_t time_ns) {
    int sends = subject->counts.sends, receives = subject->counts.receives;
    put(tracer, &tracer->tracks[1], time_ns, PERFETTO_BEGIN,
        !receives ? "send"
        : !sends  ? "receive"
                  : "send and receive",
        (struct perfetto_argument[]){
            {"bytes", .number = signature_unpack(subject->signature, 0, 0).count},
            {"sends", .number = sends},
            {"receives", .number = receives},
            {subject->root == NO_RANK ? NULL : "peer", .number = subject->root},
            {0}});
}

/* A record was made after the host asked for it and before it was read. Those two bounds are often
 * tight, and so follow a GPU's clock as it drifts. */
static uint64_t time_of(struct tracer *tracer, const struct trace_record *record) {
    tracer->offset_ns = MIN(tracer->offset_ns, (int64_t)(trace_clock_ns() - record->clock_ns));
    if (record->launched_ns)
        tracer->offset_ns =
            MAX(tracer->offset_ns, (int64_t)(record->launched_ns - record->clock_ns));
    return record->clock_ns + tracer->offset_ns;
}

static void take(struct tracer *tracer, const struct trace_record *record) {
    struct track *track = &tracer->tracks[record->is_transfer];
    uint64_t time_ns = time_of(tracer, record);
    if (record->event == TRACE_BEGIN) {
        track->waited_us = record->waited_us;
        if (record->is_transfer)
            begin_transfers(tracer, &record->subject, time_ns);
        else
            begin_collective(tracer, record, time_ns);
        return;
    }
    while (track->open_slices > 0)
        put(tracer, track, time_ns, PERFETTO_END, NULL,
            (struct perfetto_argument[]){
                {"wait_us", .number = (uint32_t)(record->waited_us - track->waited_us)},
                {record->event == TRACE_FAIL ? "failed" : NULL, .number = 1},
                {0}});
}

/* Goes on half a ring behind the engine, which has lapped the reader. */
static void skip_lost(struct tracer *tracer, const struct trace_record *newer) {
    uint32_t next = (uint32_t)newer->number - TRACE_RECORDS / 2;
    for (struct track *track = tracer->tracks; track < tracer->tracks + 2; track++)
        while (track->open_slices > 0)
            put(tracer, track, 0, PERFETTO_END, NULL, &(struct perfetto_argument){0});
    put(tracer, tracer->tracks, tracer->tracks->latest_ns ? 0 : time_of(tracer, newer),
        PERFETTO_INSTANT, "records lost",
        (struct perfetto_argument[]){{"records", .number = next - tracer->taken}, {0}});
    tracer->taken = next;
}

static void encode_new_records(struct tracer *tracer) {
    for (int i = 0; i < TRACE_RECORDS; i++) {
        struct trace_record record = trace_get(tracer->ring, tracer->taken);
        int32_t ahead = (int32_t)(record.number - trace_number(tracer->taken));
        if (!record.number || ahead < 0) break;
        if (ahead > 0) {
            skip_lost(tracer, &record);
            continue;
        }
        take(tracer, &record);
        tracer->taken++;
    }
    comm_result_t result = failure_result(tracer->failure);
    if (result == COMM_SUCCESS || tracer->has_told_failure) return;
    tracer->has_told_failure = true;
    char message[ERROR_MESSAGE_BYTES] = "";
    text_append_printable(message, sizeof message, tracer->failure->message);
    put(tracer, tracer->tracks, trace_clock_ns(), PERFETTO_INSTANT,
        result == COMM_ERROR_ABORTED ? "aborted" : "failed",
        (struct perfetto_argument[]){{"message", .text = message}, {0}});
}

static int open_file(const char *path) {
    return open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
}

/* Appends from several hosts need a lock on NFS. The lock's holder may be stopped, so nobody waits
 * long for it.
 */
static bool is_locked_by_another(int file) {
    return fcntl(file, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0 &&
           (errno == EAGAIN || errno == EACCES);
}

static bool append(int file, struct buffer *output) {
    size_t start = output->start, bytes = buffer_size(output);
    output->start += bytes;
    return file_write(file, output->bytes + start, bytes);
}

static void write_new_records(struct tracer *tracer, bool is_last) {
    pthread_mutex_lock(&tracer->lock);
    if (!tracer->is_broken && (is_last || buffer_size(&tracer->output) < ring_bytes))
        encode_new_records(tracer);
    if (!tracer->is_broken && buffer_size(&tracer->output)) {
        int file = open_file(tracer->path);
        for (int64_t end_ms = system_now_ms() + LAST_LOCK_MS;
             file >= 0 && is_last && system_now_ms() < end_ms && is_locked_by_another(file);)
            system_sleep_us(1000);
        tracer->is_broken = file < 0 || ((is_last || !is_locked_by_another(file)) &&
                                         !append(file, &tracer->output));
        if (tracer->is_broken)
            log_warn(tracer->failure->rank, "the trace ends here, as %s cannot be written: %m",
                     tracer->path);
        if (file >= 0) close(file);
    }
    pthread_mutex_unlock(&tracer->lock);
}

static void step(void *context) {
    struct tracer *tracer = context;
    write_new_records(tracer, false);
    poller_wake_at(&tracer->member.poller, system_now_ms() + WRITE_EVERY_MS);
}

/* The path is made absolute, as the program may change its folder. */
comm_result_t tracer_open(struct tracer **opened, const char *pattern, const struct gpu *gpu,
                          const struct failure *failure) {
    COMM_TRY(SYSTEM_ALLOCATE(*opened, 1));
    struct tracer *tracer = *opened;
    *tracer = (struct tracer){.lock = PTHREAD_MUTEX_INITIALIZER,
                              .member = {.step = step, .context = tracer},
                              .gpu = gpu,
                              .failure = failure,
                              .offset_ns = INT64_MIN};
    char path[PATH_MAX];
    text_expand_path(path, sizeof path, pattern);
    int file = open_file(path);
    if (file >= 0) close(file);
    if (file < 0 || !realpath(path, tracer->path))
        return error_from_errno("cannot open COMM_TRACE, %s", path);
    COMM_TRY(resident_allocate(gpu, ring_bytes, (void **)&tracer->ring));
    return event_loop_join(&tracer->member, EVENT_LOOP_TRACE);
}

struct trace_record *tracer_ring(const struct tracer *tracer) {
    return tracer ? tracer->ring : NULL;
}

void tracer_flush(struct tracer *tracer) {
    if (tracer && tracer->ring) write_new_records(tracer, true);
}

void tracer_close(struct tracer *tracer) {
    if (!tracer) return;
    event_loop_leave(&tracer->member);
    tracer_flush(tracer);
    resident_free(tracer->gpu, tracer->ring, ring_bytes);
    poller_free(&tracer->member.poller);
    buffer_free(&tracer->output);
    free(tracer);
}
