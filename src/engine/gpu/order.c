#include "engine/gpu/order.h"
#include "base/error.h"
#include "base/system.h"
#include "device/resident.h"
#include "transport/net/network.h"
#include <unistd.h>

struct capture {
    struct capture *next;
    struct order *order;
    uint64_t id;
    atomic_bool is_gone; /* Every graph made from it is destroyed, and their launches have ended. */

    cuda_event_t tail;           /* This event follows the capture's latest operation. */
    cuda_graph_node_t recording; /* This node records order.latest, after `tail_nodes`. */
    cuda_graph_node_t *tail_nodes;
    size_t tail_node_count;
    comm_stream_t side_streams[QUEUE_COUNT];
};

comm_result_t order_open(struct order *order, const struct gpu *gpu, comm_stream_t set_up_stream,
                         uint32_t *blocks_done) {
    order->gpu = gpu;
    order->set_up_stream = set_up_stream;
    order->blocks_done = blocks_done;
    COMM_TRY(resident_allocate(gpu, getpagesize(), (void **)&order->blocks_seen));
    return CUDA_CALL(event_create, &order->latest, CUDA_EVENT_NO_TIMING);
}

static void destroy_streams(comm_stream_t streams[QUEUE_COUNT]) {
    for (int queue = 0; queue < QUEUE_COUNT; queue++)
        if (streams[queue]) cuda.stream_destroy(streams[queue]);
}

static void free_gone_captures(struct order *order) {
    for (struct capture **at = &order->captures, *capture; (capture = *at);) {
        if (!capture->is_gone) {
            at = &capture->next;
            continue;
        }
        *at = capture->next;
        destroy_streams(capture->side_streams);
        if (capture->tail) cuda.event_destroy(capture->tail);
        free(capture->tail_nodes);
        free(capture);
    }
}

void order_close(struct order *order) {
    free_gone_captures(order);
    destroy_streams(order->side_streams);
    if (order->latest) cuda.event_destroy(order->latest);
    resident_free(order->gpu, order->blocks_seen, getpagesize());
}

/* ---- Plain calls ---- */

/* This never touches the stream of those calls, which may be gone. */
static comm_result_t await_plain_calls(const struct order *order, comm_stream_t stream) {
    return CUDA_CALL(stream_wait_value, stream, order->blocks_done, order->blocks_launched,
                     CUDA_WAIT_AT_LEAST);
}

/* Without graphs, only a change of stream costs anything. */
static comm_result_t begin_plain_call(struct order *order, comm_stream_t stream) {
    unsigned long long id;
    CUDA_TRY(stream_id, stream, &id);
    bool changes_stream = order->last_stream_id != 0 && order->last_stream_id != id + 1;
    order->last_stream_id = id + 1;
    order->latest_covers_calls = order->mixes_graphs && order->graphs > 0;
    if (order->latest_covers_calls) return CUDA_CALL(stream_wait_event, stream, order->latest, 0);
    return changes_stream ? await_plain_calls(order, stream) : COMM_SUCCESS;
}

/* Calls that were made before there was a graph may still be running when it is launched. */
static comm_result_t cover_plain_calls(struct order *order) {
    if (order->latest_covers_calls || order->last_stream_id == 0) return COMM_SUCCESS;
    comm_stream_t stream;
    COMM_TRY(order_side_stream(order, QUEUE_COLLECTIVES, &stream));
    COMM_TRY(await_plain_calls(order, stream));
    CUDA_TRY(event_record, order->latest, stream);
    order->latest_covers_calls = true;
    return COMM_SUCCESS;
}

/* ---- Captures ---- */

/* CUDA calls this on a thread of its own, where no CUDA call is allowed. After the first store the
 * capture may be freed, and after the second the order. */
static void forget_capture(void *argument) {
    struct capture *capture = argument;
    struct order *order = capture->order;
    if (order->network) network_count_graphs(order->network, -1);
    capture->is_gone = true;
    order->graphs--;
}

static comm_result_t watch_graph(struct capture *capture, cuda_graph_t graph) {
    cuda_user_object_t object;
    CUDA_TRY(user_object_create, &object, capture, forget_capture, 1, CUDA_USER_OBJECT_NO_SYNC);
    capture->is_gone = false;
    capture->order->graphs++;
    if (capture->order->network) network_count_graphs(capture->order->network, 1);
    comm_result_t result =
        CUDA_CALL(graph_retain_user_object, graph, object, 1, CUDA_USER_OBJECT_MOVE);
    if (result != COMM_SUCCESS) cuda.user_object_release(object, 1);
    return result;
}

static comm_result_t add_event_nodes(struct capture *capture, comm_stream_t stream,
                                     cuda_graph_t graph) {
    cuda_event_t latest = capture->order->latest;
    CUDA_TRY(graph_add_event_record, &capture->recording, graph, NULL, 0, latest);
    return CUDA_CALL(stream_wait_event, stream, latest, CUDA_EVENT_WAIT_EXTERNAL);
}

static comm_result_t add_capture(struct order *order, comm_stream_t stream, uint64_t id,
                                 cuda_graph_t graph) {
    free_gone_captures(order);
    if (order->mixes_graphs) COMM_TRY(cover_plain_calls(order));
    struct capture *capture;
    COMM_TRY(SYSTEM_ALLOCATE(capture, 1));
    *capture = (struct capture){order->captures, order, .is_gone = true};
    order->captures = capture;
    CUDA_TRY(event_create, &capture->tail, CUDA_EVENT_NO_TIMING);
    COMM_TRY(watch_graph(capture, graph));
    if (order->mixes_graphs) COMM_TRY(add_event_nodes(capture, stream, graph));
    capture->id = id;
    order->capture = capture;
    return COMM_SUCCESS;
}

static comm_result_t begin_captured_call(struct order *order, comm_stream_t stream, uint64_t id,
                                         cuda_graph_t graph) {
    struct capture *capture = order->captures;
    while (capture && capture->id != id) capture = capture->next;
    order->capture = capture;
    if (capture) return CUDA_CALL(stream_wait_event, stream, capture->tail, 0);
    struct gpu_scope scope = gpu_enter(order->gpu);
    comm_result_t result = add_capture(order, stream, id, graph);
    gpu_leave(order->gpu, scope);
    return result;
}

static bool is_tail_node(const struct capture *capture, cuda_graph_node_t node) {
    for (size_t i = 0; i < capture->tail_node_count; i++)
        if (capture->tail_nodes[i] == node) return true;
    return false;
}

/* Any operation may turn out to be the graph's last, so the recording moves behind each in turn.
 * Nothing depends on it, which leaves one operation free to overlap the launch of the next.
 * CUDA removes no edge from a graph that allocates memory; there the earlier ones stay. */
static comm_result_t move_recording(struct capture *capture, comm_stream_t stream) {
    int status;
    cuda_graph_t graph;
    const cuda_graph_node_t *nodes;
    size_t count, *kept = &capture->tail_node_count;
    CUDA_TRY(capture_info, stream, &status, NULL, &graph, &nodes, &count);
    while (*kept > 0 && cuda.graph_remove_edges(graph, &capture->tail_nodes[*kept - 1],
                                                &capture->recording, 1) == CUDA_OK)
        --*kept;
    size_t room = *kept + count + 1;
    cuda_graph_node_t *grown = reallocarray(capture->tail_nodes, room, sizeof(cuda_graph_node_t));
    if (!grown) return system_out_of_memory(room, sizeof(cuda_graph_node_t));
    capture->tail_nodes = grown;
    for (const cuda_graph_node_t *node = nodes; node < nodes + count; node++) {
        if (is_tail_node(capture, *node)) continue;
        CUDA_TRY(graph_add_edges, graph, node, &capture->recording, 1);
        capture->tail_nodes[(*kept)++] = *node;
    }
    return COMM_SUCCESS;
}

static comm_result_t end_captured_call(struct capture *capture, comm_stream_t stream) {
    if (capture->order->mixes_graphs) COMM_TRY(move_recording(capture, stream));
    return CUDA_CALL(event_record, capture->tail, stream);
}

/* ---- Both ---- */

comm_result_t order_begin(struct order *order, comm_stream_t stream) {
    int status;
    uint64_t id;
    cuda_graph_t graph;
    order->capture = NULL;
    CUDA_TRY(capture_info, stream, &status, &id, &graph, NULL, NULL);
    if (status == CUDA_CAPTURE_NONE) return begin_plain_call(order, stream);
    if (status == CUDA_CAPTURE_ACTIVE) return begin_captured_call(order, stream, id, graph);
    return error_set(COMM_ERROR_CUDA, "an earlier error has invalidated the stream's capture");
}

comm_result_t order_end(struct order *order, comm_stream_t stream) {
    if (order->capture) return end_captured_call(order->capture, stream);
    return order->latest_covers_calls ? CUDA_CALL(event_record, order->latest, stream)
                                      : COMM_SUCCESS;
}

void order_count_launch(struct order *order, int blocks) {
    if (order->capture) return;
    order->blocks_launched += blocks;
    if (order->network) network_announce(order->network, 1);
}

comm_result_t order_side_stream(struct order *order, enum queue queue, comm_stream_t *stream) {
    comm_stream_t *own =
        &(order->capture ? order->capture->side_streams : order->side_streams)[queue];
    if (!*own) CUDA_TRY(stream_create, own, CUDA_STREAM_NON_BLOCKING);
    *stream = *own;
    return COMM_SUCCESS;
}

uint64_t order_capture_id(const struct order *order) {
    return order->capture ? order->capture->id : 0;
}

/* Copies the counter rather than making a stream wait for it: a waiting stream holds up those that
 * share its hardware queue. After a CUDA error nothing runs any more. */
bool order_is_idle(struct order *order) {
    if (order->graphs > 0 && cuda.event_query(order->latest) == CUDA_NOT_READY) return false;
    if (order->last_stream_id == 0) return true;
    int status = cuda.stream_query(order->set_up_stream);
    if (status != CUDA_OK) return status != CUDA_NOT_READY;
    if (*order->blocks_seen == order->blocks_launched) return true;
    return cuda.copy_async(order->blocks_seen, order->blocks_done, sizeof *order->blocks_seen,
                           order->set_up_stream) != CUDA_OK;
}
