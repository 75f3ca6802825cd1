#include "engine/packing.h"
#include "collectives/cost.h"
#include "engine/task_buffers.h"
#include "topology/speeds.h"
#include <sys/param.h>

enum { BUFFER_BYTES = 4 << 20, MOST_CALL_BYTES = 256 << 10 };
_Static_assert(MOST_CALL_BYTES < 1 << PACKED_COUNT_BITS, "a count leaves room for the hash");

static const float COPIES_US = 6; /* for the two kernels around the combined call */

size_t packing_buffer_bytes(const struct rank_view *view) {
    return view->merges_groups && view->plan->networked ? BUFFER_BYTES : 0;
}

uint64_t packing_written_bytes(const struct work *work, int rank) {
    bool is_kept =
        work->kind == KIND_BROADCAST && rank == work->root && work->input == work->output;
    return is_kept ? 0 : work_output_bytes(work, rank);
}

/* ---- The layout ---- */

/* Each call has a place in both kinds of combined call, since a later call may change the kind. In
 * a combined call with chunks, a call with a root lies only in the root's chunk. */
struct layout {
    int count;
    enum kind kind;
    uint32_t flat_bytes, chunk_bytes;
    uint32_t flat_starts[PACKED_CALLS], chunk_starts[PACKED_CALLS], chunk_ends[PACKED_CALLS];
};

static enum kind common_kind(enum kind kind, int root, const struct work *work) {
    if (work->kind == kind && work->root == root) return kind;
    if (!kind_reduces(kind)) return KIND_ALL_GATHER;
    return kind == KIND_ALL_REDUCE || work->kind == KIND_ALL_REDUCE ? KIND_ALL_REDUCE
                                                                    : KIND_REDUCE_SCATTER;
}

static void add_next(struct layout *layout, const struct task *tasks) {
    int index = layout->count++;
    const struct work *work = &tasks[index].work;
    layout->kind = index ? common_kind(layout->kind, tasks->work.root, work) : work->kind;
    layout->flat_starts[index] = layout->flat_bytes;
    layout->flat_bytes += roundup(work->total_bytes, PIECE_ALIGNMENT);
    uint32_t start = work_has_root(work) ? 0 : layout->chunk_bytes;
    for (int i = 0; i < index && work_has_root(work); i++)
        if (!work_has_root(&tasks[i].work) || tasks[i].work.root == work->root)
            start = layout->chunk_ends[i];
    uint64_t bytes = kind_has_chunks(work->kind) ? work->chunk_bytes : work->total_bytes;
    layout->chunk_starts[index] = start;
    layout->chunk_ends[index] = start + roundup(bytes, PIECE_ALIGNMENT);
    layout->chunk_bytes = MAX(layout->chunk_bytes, layout->chunk_ends[index]);
}

static uint64_t total_bytes_of(const struct layout *layout, int nranks) {
    return kind_has_chunks(layout->kind) ? (uint64_t)layout->chunk_bytes * nranks
                                         : layout->flat_bytes;
}

static uint64_t add_to_hash(uint64_t hash, uint64_t value) {
    return (hash ^ hash >> 32 ^ value) * 0x9e3779b97f4a7c15;
}

/* A combined call with a root has that of all its calls. Any other only shows the first call's. */
static struct work combine(const struct layout *layout, const struct task *tasks) {
    const struct rank_view *view = &tasks->engine->view;
    const struct work *first = &tasks->work;
    uint64_t hash = 0;
    for (const struct task *task = tasks; task < tasks + layout->count; task++)
        hash = add_to_hash(add_to_hash(hash, task->work.signature), task->work.root);
    struct work combined = {.signature = signature_add_hash(first->signature, hash),
                            .total_bytes = total_bytes_of(layout, view->nranks),
                            .root = first->root,
                            .divisor = first->divisor,
                            .kind = layout->kind,
                            .type = kind_reduces(layout->kind) ? first->type : COMM_UINT8,
                            .op = first->op};
    choices_partition_exactly(&view->link_plan->choices, &combined);
    routes_point_to_root(view->link_plan->routes, view->plan, &combined);
    combined.must_answer = combined.tries_handshake = false;
    return combined;
}

void packing_lay_out(struct pack *pack, const struct task *tasks, int count) {
    struct layout layout = {0};
    while (layout.count < count) add_next(&layout, tasks);
    pack->combined = combine(&layout, tasks);
    for (int i = 0; i < count; i++) {
        const struct work *work = &tasks[i].work;
        uint32_t chunk = work_has_root(work) ? work->root : 0;
        pack->places[i] =
            kind_has_chunks(layout.kind)
                ? (struct packed_place){layout.chunk_starts[i] + chunk * layout.chunk_bytes,
                                        layout.chunk_bytes}
                : (struct packed_place){layout.flat_starts[i], (uint32_t)work->chunk_bytes};
    }
}

/* ---- The choice ---- */

static bool can_be_packed(const struct task *task) {
    const struct work *work = &task->work;
    return work->total_bytes <= MOST_CALL_BYTES && !task->norm.hidden && !work_may_offer(work) &&
           work->scaling == SCALE_NONE && !merging_must_keep_algorithm(work);
}

static bool has_same_arithmetic(const struct work *a, const struct work *b) {
    if (!kind_reduces(a->kind)) return !kind_reduces(b->kind);
    return kind_reduces(b->kind) && a->type == b->type && a->op == b->op &&
           a->divisor == b->divisor;
}

static bool reads_a_result(const struct task *tasks, int index) {
    const struct work *work = &tasks[index].work;
    int rank = tasks->engine->view.rank;
    uint64_t bytes = work_input_bytes(work, rank);
    for (const struct task *earlier = tasks; earlier < tasks + index; earlier++)
        if (ranges_overlap(work->input, bytes, earlier->work.output,
                           packing_written_bytes(&earlier->work, rank)))
            return true;
    return false;
}

/* The number of calls from the first on that fit one pack. */
static int count_run(const struct task *tasks, int count) {
    struct layout layout = {0};
    for (int i = 0; i < MIN(count, PACKED_CALLS); i++) {
        if (!can_be_packed(&tasks[i]) || !has_same_arithmetic(&tasks->work, &tasks[i].work) ||
            reads_a_result(tasks, i))
            return i;
        add_next(&layout, tasks);
        if (total_bytes_of(&layout, tasks->engine->view.nranks) > BUFFER_BYTES) return i;
    }
    return layout.count;
}

/* Unpacked, each dozen takes the steps of the largest call with the bytes of all, and each call
 * sends its own messages. */
static float unpacked_us(const struct plan *plan, const struct task *tasks, int count) {
    struct work dozen = tasks->work;
    uint64_t bytes = 0, launches = howmany(count, MERGED_CALLS);
    for (const struct task *task = tasks; task < tasks + count; task++) {
        if (task->work.total_bytes > dozen.total_bytes) dozen = task->work;
        bytes += task->work.total_bytes;
    }
    dozen.total_bytes = bytes / launches;
    return (float)launches * cost_time_us(plan, &dozen) +
           (float)count * speeds_of(plan, PATH_NETWORK, 1).peer_us;
}

/* The calls take the combined call's variant, which is what a trace then shows. */
static void pack_if_quicker(struct task *tasks, int count) {
    const struct plan *plan = tasks->engine->view.plan;
    struct pack pack;
    packing_lay_out(&pack, tasks, count);
    if (cost_time_us(plan, &pack.combined) + COPIES_US >= unpacked_us(plan, tasks, count)) return;
    tasks->place.packed = count;
    for (struct task *task = tasks; task < tasks + count; task++) {
        task->work.algorithm = pack.combined.algorithm;
        task->work.latency = pack.combined.latency;
    }
}

/* The calls of a single launch run side by side, and gain nothing from a pack. */
void packing_choose(struct task *tasks, int count) {
    if (!packing_buffer_bytes(&tasks->engine->view)) return;
    for (int first = 0, length; first < count; first += MAX(length, 1)) {
        length = count_run(tasks + first, count - first);
        if (length > MERGED_CALLS) pack_if_quicker(tasks + first, length);
    }
}
