/* Lets the launches of a group run beside each other, whatever streams their calls named. */
#include "engine/gpu/collectives.h"
#include "engine/gpu/gpu_engine.h"
#include "engine/gpu/one_sided.h"
#include "engine/gpu/transfers.h"

static comm_stream_t stream_of(const struct task_list *list, int index) {
    return list->collectives[index].stream;
}

static comm_result_t make_stream_wait(struct gpu_engine *engine, comm_stream_t from,
                                      comm_stream_t to) {
    if (from == to) return COMM_SUCCESS;
    CUDA_TRY(event_record, engine->join_event, from);
    return CUDA_CALL(stream_wait_event, to, engine->join_event, 0);
}

static bool uses_stream(const struct task_list *list, comm_stream_t stream) {
    for (int i = 0; i < list->call_count; i++)
        if (stream_of(list, i) == stream) return true;
    return false;
}

/* Whether the blocks of a group might not all fit on `gpu`. Ranks could then each start different
 * kernels and never the rest, so communicators must take turns. */
static bool is_crowded(const struct task_list *lists, int count, const struct gpu *gpu) {
    float load = 0;
    for (const struct task_list *list = lists; list < lists + count; list++)
        if (list->engine->view.gpu->context == gpu->context)
            load += gpu_engine_of(list)->sharing.load *
                    (float)((list->collective_count > 0) +
                            (list->transfer_count + list->one_sided_count > 0));
    return load > 1;
}

/* Ranks of one communicator must never queue behind each other. */
static bool needs_own_streams(const struct task_list *lists, int count, int index) {
    const struct task_list *list = &lists[index];
    bool shared = false;
    for (const struct task_list *other = lists; other < lists + count; other++) {
        if (other == list || other->engine->view.gpu->context != list->engine->view.gpu->context ||
            !uses_stream(other, stream_of(list, 0)))
            continue;
        if (other->engine->view.comm_hash == list->engine->view.comm_hash) return true;
        shared = true;
    }
    return shared && !is_crowded(lists, count, list->engine->view.gpu);
}

/* Makes a list wait for the earlier ones on its GPU. The lists have the same order on all ranks. */
static comm_result_t await_turn(const struct task_list *lists, int index) {
    const struct rank_view *view = &lists[index].engine->view;
    struct gpu_engine *engine = gpu_engine_of(&lists[index]);
    for (const struct task_list *other = lists; other < lists + index; other++) {
        const struct gpu_engine *earlier = gpu_engine_of(other);
        bool same_graph = order_capture_id(&earlier->order) == order_capture_id(&engine->order);
        if (other->engine->view.gpu->context == view->gpu->context &&
            other->engine->view.comm_hash != view->comm_hash && same_graph)
            COMM_TRY(make_stream_wait(engine, stream_of(other, 0), stream_of(&lists[index], 0)));
    }
    return COMM_SUCCESS;
}

static comm_result_t fork_queue(struct gpu_engine *engine, enum queue queue, comm_stream_t from) {
    COMM_TRY(order_side_stream(&engine->order, queue, &engine->streams[queue]));
    return make_stream_wait(engine, from, engine->streams[queue]);
}

static void map_peers_buffers(const struct task_list *list) {
    const struct rank_view *view = &list->engine->view;
    bool offers = false;
    for (int i = 0; i < list->collective_count; i++)
        offers |= work_may_offer(&list->collectives[i].work);
    if (!offers) return;
    struct gpu_scope scope = gpu_enter(view->gpu); /* A capture may be in progress. */
    buffer_mappings_catch_up(view->mappings);
    gpu_leave(view->gpu, scope);
}

/* A list is launched on its first stream, which first waits for its other streams. */
static comm_result_t before_launches(const struct task_list *lists, int count, int index) {
    const struct task_list *list = &lists[index];
    struct gpu_engine *engine = gpu_engine_of(list);
    comm_stream_t first = stream_of(list, 0);
    if (list->engine->view.links->network) COMM_TRY(gpu_open_transfer_links(engine, list));
    map_peers_buffers(list);
    for (int i = 1; i < list->call_count; i++)
        if (stream_of(list, i) != stream_of(list, i - 1))
            COMM_TRY(make_stream_wait(engine, stream_of(list, i), first));
    COMM_TRY(order_begin(&engine->order, first));
    engine->rank.eager = !engine->order.capture;
    if (engine->rank.eager) task_count_calls(list);

    engine->streams[QUEUE_COLLECTIVES] = engine->streams[QUEUE_TRANSFERS] = first;
    bool shared = needs_own_streams(lists, count, index);
    if (list->collective_count > 0 && shared)
        COMM_TRY(fork_queue(engine, QUEUE_COLLECTIVES, first));
    if (list->transfer_count + list->one_sided_count > 0 && shared)
        COMM_TRY(fork_queue(engine, QUEUE_TRANSFERS, first));
    return COMM_SUCCESS;
}

/* Where lists take turns on a stream, each one's transfers run beside its own collectives only. */
static comm_result_t launch_list(struct gpu_engine *engine, const struct task_list *list) {
    comm_stream_t first = stream_of(list, 0);
    bool forks = list->collective_count > 0 && list->transfer_count > 0 &&
                 engine->streams[QUEUE_TRANSFERS] == first;
    if (forks) COMM_TRY(fork_queue(engine, QUEUE_TRANSFERS, first));
    COMM_TRY(gpu_launch_collectives(engine, list));
    COMM_TRY(gpu_launch_transfers(engine, list));
    if (!forks) return COMM_SUCCESS;
    COMM_TRY(make_stream_wait(engine, engine->streams[QUEUE_TRANSFERS], first));
    engine->streams[QUEUE_TRANSFERS] = first;
    return COMM_SUCCESS;
}

static comm_result_t launches(const struct task_list *lists, int count, int index) {
    const struct rank_view *view = &lists[index].engine->view;
    if (index > 0 && is_crowded(lists, count, view->gpu)) COMM_TRY(await_turn(lists, index));
    struct gpu_engine *engine = gpu_engine_of(&lists[index]);
    COMM_TRY(gpu_launch_puts(engine, &lists[index]));
    COMM_TRY(launch_list(engine, &lists[index]));
    return gpu_launch_waits(engine, &lists[index]);
}

static comm_result_t after_launches(const struct task_list *lists, int count, int index) {
    (void)count;
    const struct task_list *list = &lists[index];
    struct gpu_engine *engine = gpu_engine_of(list);
    comm_stream_t first = stream_of(list, 0);
    for (int queue = 0; queue < QUEUE_COUNT; queue++)
        COMM_TRY(make_stream_wait(engine, engine->streams[queue], first));
    COMM_TRY(order_end(&engine->order, first));
    buffer_mappings_end_offers(list->engine->view.mappings, engine->order.blocks_launched);
    for (int i = 1; i < list->call_count; i++)
        if (stream_of(list, i) != stream_of(list, i - 1))
            COMM_TRY(make_stream_wait(engine, first, stream_of(list, i)));
    return COMM_SUCCESS;
}

/* Each pass covers all lists before the next begins: nothing that may block comes between two
 * launches that wait for each other, and no join gets ahead of a launch in a hardware queue. */
comm_result_t gpu_engine_run(const struct task_list *lists, int count) {
    static comm_result_t (*const passes[])(const struct task_list *, int,
                                           int) = {before_launches, launches, after_launches};
    for (size_t pass = 0; pass < sizeof passes / sizeof *passes; pass++)
        for (int index = 0; index < count; index++) {
            const struct gpu *gpu = lists[index].engine->view.gpu;
            cuda_context_t previous = gpu_switch(gpu);
            comm_result_t result = passes[pass](lists, count, index);
            gpu_switch_back(gpu, previous);
            COMM_TRY(result);
        }
    return COMM_SUCCESS;
}
