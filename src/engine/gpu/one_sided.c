#include "engine/gpu/one_sided.h"
#include "engine/gpu/gpu_engine.h"
#include "engine/gpu/launch.h"
#include "engine/gpu/moe.h"
#include "engine/gpu/one_sided_arguments.h"
#include <sys/param.h>

enum {
    PIECE_BYTES = 32 << 10, /* A block has this many bytes in flight. */
    DELIVERING_BLOCKS = 8,
};

struct batch {
    struct gpu_one_sided_entry entries[ONE_SIDED_KINDS][MAX_ONE_SIDED];
    int32_t counts[ONE_SIDED_KINDS];
};

struct packed_arguments {
    struct gpu_one_sided launch;
    struct gpu_one_sided_entry entries[MAX_ONE_SIDED];
};

static struct one_sided *one_sided_of(const struct gpu_engine *engine) {
    return &engine->base.view.windows->one_sided;
}

comm_device_window_t gpu_engine_device_window(const struct engine *base,
                                              const struct window *window) {
    const struct gpu_engine *engine = (const struct gpu_engine *)base;
    struct gpu_status *status = engine->rank.status;
    struct journal *journal = base->view.journal;
    comm_device_window_t argument = {base->view.rank, base->view.nranks,
                                     .state = one_sided_of(engine)->state};
    argument.state.wait = (struct comm_wait_state){
        &status->aborted,   &status->checked_at, &status->waited_until_ns,
        &status->waited_us, &journal->abort,     &journal->waits[WAIT_SIGNAL],
        &journal->waited_us};
    if (!window) return argument;
    argument.id = window->id;
    argument.base = window->base;
    argument.stride = window->segment->stride;
    return argument;
}

static int delivering_blocks(const struct gpu_engine *engine) {
    return MIN(DELIVERING_BLOCKS, engine->base.view.plan->waiting_blocks);
}

/* Small blocks fit beside the kernels that are running. */
comm_result_t gpu_engine_deliver(struct engine *base) {
    const struct gpu_engine *engine = (struct gpu_engine *)base;
    if (cuda.stream_query(base->view.stream) == CUDA_NOT_READY) return COMM_SUCCESS;
    struct packed_arguments packed = {
        .launch = {.all = gpu_engine_device_window(base, NULL), .only_delivers = true}};
    struct kernels in_order = {.overlap = false};
    return kernels_launch(&in_order, engine->one_sided->functions[false][COMM_UINT8],
                          delivering_blocks(engine), BLOCK_THREADS / 4, &packed, base->view.stream);
}

/* ---- Launches ---- */

static int count_blocks(const struct gpu_engine *engine, const struct batch *batch) {
    uint64_t bytes = 0, pieces = 0;
    for (int i = 0; i < batch->counts[ONE_SIDED_PUT]; i++) {
        const struct gpu_one_sided_entry *put = &batch->entries[ONE_SIDED_PUT][i];
        bytes += put->bytes;
        pieces += howmany(put->bytes, put->count);
    }
    if (bytes > PIECE_BYTES)
        return (int)MIN(pieces, (uint64_t)engine->base.view.plan->waiting_blocks);
    bool has_only_waits = batch->counts[ONE_SIDED_PUT] + batch->counts[ONE_SIDED_SIGNAL] == 0;
    for (int i = 0; has_only_waits && i < batch->counts[ONE_SIDED_WAIT]; i++)
        if (batch->entries[ONE_SIDED_WAIT][i].place < 0) return delivering_blocks(engine);
    return 1;
}

/* Where one block does all, a signal can travel with the last put to its peer. */
static void attach_signals(struct batch *batch) {
    struct gpu_one_sided_entry *signals = batch->entries[ONE_SIDED_SIGNAL],
                               *puts = batch->entries[ONE_SIDED_PUT];
    for (int i = batch->counts[ONE_SIDED_SIGNAL] - 1; i >= 0; i--) {
        int last = signals[i].place < 0 ? batch->counts[ONE_SIDED_PUT] - 1 : -1;
        while (last >= 0 && puts[last].peer != signals[i].peer) last--;
        if (last < 0 || puts[last].signal != COMM_NO_SIGNAL) continue;
        puts[last].signal = signals[i].signal;
        if (--signals[i].count == 0) signals[i] = signals[--batch->counts[ONE_SIDED_SIGNAL]];
    }
}

static int count_entries(const struct batch *batch) {
    return batch->counts[ONE_SIDED_PUT] + batch->counts[ONE_SIDED_SIGNAL] +
           batch->counts[ONE_SIDED_WAIT];
}

static comm_result_t launch_batch(struct gpu_engine *engine, struct batch *batch) {
    if (count_entries(batch) == 0) return COMM_SUCCESS;
    int blocks = count_blocks(engine, batch), count = 0;
    if (blocks == 1) attach_signals(batch);
    struct packed_arguments packed;
    packed.launch =
        (struct gpu_one_sided){engine->rank, gpu_engine_device_window(&engine->base, NULL),
                               .finished_blocks = one_sided_of(engine)->finished_blocks};
    for (int kind = 0; kind < ONE_SIDED_KINDS; kind++) {
        packed.launch.counts[kind] = batch->counts[kind];
        for (int i = 0; i < batch->counts[kind]; i++)
            packed.entries[count++] = batch->entries[kind][i];
        batch->counts[kind] = 0;
    }
    int threads =
        packed.launch.counts[ONE_SIDED_PUT] || blocks > 1 || packed.launch.all.state.windows
            ? sharing_block_threads(&engine->sharing, blocks)
            : roundup(count, WARP_THREADS);
    return gpu_launch(engine, QUEUE_TRANSFERS,
                      engine->one_sided->functions[count <= FEW_ONE_SIDED][COMM_UINT8], blocks,
                      threads, &packed);
}

/* ---- Packing ---- */

static comm_result_t add_entry(struct gpu_engine *engine, struct batch *batch,
                               enum one_sided_kind kind, struct gpu_one_sided_entry entry) {
    const struct member *me = one_sided_member(one_sided_of(engine));
    entry.place = segments_place_of(me, entry.peer);
    for (int i = 0; kind != ONE_SIDED_PUT && i < batch->counts[kind]; i++) {
        struct gpu_one_sided_entry *same = &batch->entries[kind][i];
        if (same->peer != entry.peer || same->signal != entry.signal || same->count > INT32_MAX)
            continue;
        same->count += entry.count;
        return COMM_SUCCESS;
    }
    if (count_entries(batch) == MAX_ONE_SIDED) COMM_TRY(launch_batch(engine, batch));
    batch->entries[kind][batch->counts[kind]++] = entry;
    return COMM_SUCCESS;
}

static comm_result_t add_put(struct gpu_engine *engine, struct batch *batch,
                             const struct one_sided_call *call) {
    const struct rank_view *view = &engine->base.view;
    if (!engine->rank.eager) windows_note_capture(call->window);
    char *mapped = windows_peer_pointer(view->windows, call->window, call->peer);
    uint64_t share = roundup(howmany(call->bytes, view->plan->waiting_blocks), PIECE_BYTES);
    uint32_t slot_bytes = one_sided_of(engine)->fifos.ends[call->peer][true].empty.capacity;
    return add_entry(
        engine, batch, ONE_SIDED_PUT,
        (struct gpu_one_sided_entry){.peer = call->peer,
                                     .signal = COMM_NO_SIGNAL,
                                     .count = mapped ? MIN(share, 1U << 30)
                                                     : slot_bytes - 2 * COMM_MESSAGE_BYTES,
                                     .source = call->source,
                                     .target = mapped ? mapped + call->offset : NULL,
                                     .window = call->window->id,
                                     .offset = call->offset,
                                     .bytes = call->bytes});
}

static comm_result_t add_calls(struct gpu_engine *engine, struct batch *batch,
                               const struct task_list *list, bool waits) {
    for (int i = 0; i < list->one_sided_count; i++) {
        const struct one_sided_call *call = &list->one_sided[i].one_sided;
        if ((call->wait_count > 0) != waits) continue;
        if (call->bytes) COMM_TRY(add_put(engine, batch, call));
        if (call->signal == COMM_NO_SIGNAL) continue;
        COMM_TRY(add_entry(engine, batch, waits ? ONE_SIDED_WAIT : ONE_SIDED_SIGNAL,
                           (struct gpu_one_sided_entry){.peer = call->peer,
                                                        .signal = call->signal,
                                                        .count = waits ? call->wait_count : 1}));
    }
    return COMM_SUCCESS;
}

/* Waits share the launch of small puts, where nothing has to come between them. */
static comm_result_t launch_calls(struct gpu_engine *engine, const struct task_list *list,
                                  bool puts, bool waits) {
    struct trace_subject subject = task_trace_one_sided(list, puts, waits);
    if (subject.counts.sends + subject.counts.receives == 0) return COMM_SUCCESS;
    bool traces = engine->base.view.trace;
    if (traces) COMM_TRY(gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, &subject, 1));
    struct batch batch;
    for (int kind = 0; kind < ONE_SIDED_KINDS; kind++) batch.counts[kind] = 0;
    if (puts) COMM_TRY(add_calls(engine, &batch, list, false));
    if (count_blocks(engine, &batch) > 1) COMM_TRY(launch_batch(engine, &batch));
    if (waits) COMM_TRY(add_calls(engine, &batch, list, true));
    COMM_TRY(launch_batch(engine, &batch));
    return traces ? gpu_launch_trace_marker(engine, QUEUE_TRANSFERS, NULL, 0) : COMM_SUCCESS;
}

static bool has_other_calls(const struct task_list *list) {
    for (int i = 0; i < list->one_sided_count; i++)
        if (list->one_sided[i].one_sided.moe.kind != MOE_NONE) return true;
    return list->call_count > list->one_sided_count;
}

comm_result_t gpu_launch_puts(struct gpu_engine *engine, const struct task_list *list) {
    if (list->one_sided_count == 0) return COMM_SUCCESS;
    return launch_calls(engine, list, true, !has_other_calls(list));
}

comm_result_t gpu_launch_waits(struct gpu_engine *engine, const struct task_list *list) {
    if (list->one_sided_count == 0 || !has_other_calls(list)) return COMM_SUCCESS;
    comm_device_window_t all = gpu_engine_device_window(&engine->base, NULL);
    COMM_TRY(gpu_launch_moe(engine, list, &all));
    return launch_calls(engine, list, false, true);
}
