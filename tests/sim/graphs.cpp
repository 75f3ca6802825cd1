// Capture, graphs and user objects.
#include "streams.h"

using namespace sim;

struct CUgraphExec_st {
    CUgraph_st graph;
    TaskPointer last_launch;
};

struct CUuserObject_st {
    std::shared_ptr<void> payload; // graphs and their launches share it
    unsigned references;           // the caller's
};

namespace {

enum { CAPTURE_GLOBAL = 0 };

Handles<CUgraph_st> graphs;
Handles<CUgraphExec_st> executables;
Handles<CUuserObject_st> user_objects;
thread_local int thread_mode = CAPTURE_GLOBAL;

bool all_nodes_lead_to(const CUgraph_st &graph, std::set<size_t> reached) {
    for (size_t i = graph.nodes.size(); i-- > 0;) {
        if (!reached.count(i)) return false;
        reached.insert(graph.nodes[i].after.begin(), graph.nodes[i].after.end());
    }
    return true;
}

// The handles of captured nodes are even, and those of recordings odd.
void change_edge(const Call &call, cuda_graph_t graph, cuda_graph_node_t from, cuda_graph_node_t to,
                 bool adds) {
    call.require(uintptr_t(from) % 2 == 0 && uintptr_t(to) % 2 == 1,
                 "only edges from a captured node to a recording are simulated");
    std::set<size_t> &after = graphs.get(call, graph).recordings.at(uintptr_t(to) / 2).after;
    size_t node = uintptr_t(from) / 2 - 1;
    call.require(adds ? after.insert(node).second : after.erase(node) == 1,
                 "the edge is added twice, or removed without being there");
}

int release(const Call &call, cuda_user_object_t object, unsigned count) {
    call.require(user_objects.get(call, object).references >= count, "too few references");
    object->references -= count;
    return object->references ? CUDA_OK : user_objects.destroy(call, object);
}

} // namespace

void sim::forbid_during_capture(const Call &call) {
    if (thread_mode == CUDA_CAPTURE_RELAXED) return;
    for (Stream *stream : streams.live) {
        const Capture *capture = stream->capture.get();
        if (!capture) continue;
        call.require(capture->thread == std::this_thread::get_id()
                         ? capture->mode == CUDA_CAPTURE_RELAXED
                         : capture->mode != CAPTURE_GLOBAL || thread_mode != CAPTURE_GLOBAL,
                     "illegal during a capture, unless the thread's capture mode is relaxed");
    }
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    std::swap(*mode, thread_mode);
    return CUDA_OK;
}

int cuStreamBeginCapture_v2(comm_stream_t handle, int mode) {
    static uint64_t last_id;
    Call call;
    call.require(uintptr_t(handle) > 1, "the legacy default stream cannot be captured");
    Stream &stream = current_stream(call, handle);
    call.require(!stream.capture, "the stream is being captured already");
    stream.capture = std::make_shared<Capture>(
        Capture{++last_id, mode, std::this_thread::get_id(), &stream, graphs.add(new CUgraph_st)});
    return CUDA_OK;
}

int cuStreamEndCapture(comm_stream_t handle, cuda_graph_t *graph) {
    Call call;
    Stream &stream = any_stream(call, handle);
    std::shared_ptr<Capture> capture = stream.capture;
    call.require(capture && capture->origin == &stream, "no capture began on this stream");
    call.require(all_nodes_lead_to(*capture->graph, stream.nodes),
                 "a stream that joined the capture has work that was not joined back");
    for (Stream *member : streams.live) {
        if (member->capture != capture) continue;
        member->capture = nullptr;
        member->nodes.clear();
    }
    capture->origin = nullptr;
    *graph = capture->graph;
    return CUDA_OK;
}

int cuStreamGetCaptureInfo_v2(comm_stream_t handle, int *status, uint64_t *id, cuda_graph_t *graph,
                              const cuda_graph_node_t **dependencies, size_t *dependency_count) {
    Call call;

    Stream &stream = any_stream(call, handle);
    if (would_disturb_capture(stream)) return CAPTURE_IMPLICIT;
    *status = stream.capture ? CUDA_CAPTURE_ACTIVE : CUDA_CAPTURE_NONE;
    if (stream.capture && id) *id = stream.capture->id;
    if (stream.capture && graph) *graph = stream.capture->graph;
    stream.shown_nodes.clear();
    for (size_t node : stream.nodes) stream.shown_nodes.push_back(cuda_graph_node_t(2 * node + 2));
    if (dependencies) *dependencies = stream.shown_nodes.data();
    if (dependency_count) *dependency_count = stream.shown_nodes.size();
    return CUDA_OK;
}

int cuGraphAddEventRecordNode(cuda_graph_node_t *node, cuda_graph_t graph,
                              const cuda_graph_node_t *after, size_t count, cuda_event_t event) {
    Call call;
    std::vector<Recording> &recordings = graphs.get(call, graph).recordings;
    events.get(call, event);
    *node = cuda_graph_node_t(2 * recordings.size() + 1);
    recordings.push_back({event, {}});
    for (size_t i = 0; i < count; i++) change_edge(call, graph, after[i], *node, true);
    return CUDA_OK;
}

int cuGraphAddDependencies(cuda_graph_t graph, const cuda_graph_node_t *from,
                           const cuda_graph_node_t *to, size_t count) {
    Call call;
    for (size_t i = 0; i < count; i++) change_edge(call, graph, from[i], to[i], true);
    return CUDA_OK;
}

int cuGraphRemoveDependencies(cuda_graph_t graph, const cuda_graph_node_t *from,
                              const cuda_graph_node_t *to, size_t count) {
    Call call;
    if (graphs.get(call, graph).allocates) return INVALID_VALUE;
    for (size_t i = 0; i < count; i++) change_edge(call, graph, from[i], to[i], false);
    return CUDA_OK;
}

int cuGraphInstantiateWithFlags(cuda_graph_exec_t *executable, cuda_graph_t graph,
                                unsigned long long) {
    Call call;
    *executable = executables.add(new CUgraphExec_st{graphs.get(call, graph), nullptr});
    return CUDA_OK;
}

int cuGraphLaunch(cuda_graph_exec_t executable, comm_stream_t handle) {
    Call call;
    Stream &stream = current_stream(call, handle);
    call.require(!stream.capture, "illegal on a stream that is being captured");
    const CUgraph_st &graph = executables.get(call, executable).graph;
    TaskPointer begin = enqueue(call, stream, {&stream.device}, {executable->last_launch});
    Tasks tasks;
    for (const Node &node : graph.nodes) {
        Tasks after = {begin};
        for (size_t index : node.after) after.push_back(tasks[index]);
        if (node.awaited) after.push_back(events.get(call, node.awaited).task);
        tasks.push_back(submit(node.work, after));
    }
    for (const Recording &recording : graph.recordings) {
        Tasks after = {begin};
        for (size_t index : recording.after) after.push_back(tasks[index]);
        tasks.push_back(submit({&stream.device}, after));
        static_cast<Point &>(events.get(call, recording.event)) = {tasks.back(), nullptr, {}};
    }
    auto keep_alive = [objects = graph.user_objects](unsigned) {};
    executable->last_launch = enqueue(call, stream, {&stream.device, 0, keep_alive}, tasks);
    return CUDA_OK;
}

int cuGraphDestroy(cuda_graph_t graph) {
    Call call;
    return graphs.destroy(call, graph);
}

int cuGraphExecDestroy(cuda_graph_exec_t executable) {
    Call call;
    return executables.destroy(call, executable);
}

// As in CUDA, the destructor runs some time later on another thread.
int cuUserObjectCreate(cuda_user_object_t *object, void *pointer, void (*destroy)(void *),
                       unsigned references, unsigned flags) {
    Call call;
    call.require(references > 0 && flags == CUDA_USER_OBJECT_NO_SYNC, "bad count or flags");
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    auto destroy_later = [destroy](void *payload) { std::thread(destroy, payload).detach(); };
    *object = user_objects.add(new CUuserObject_st{{pointer, destroy_later}, references});
    return CUDA_OK;
}

int cuUserObjectRelease(cuda_user_object_t object, unsigned count) {
    Call call;
    return release(call, object, count);
}

int cuGraphRetainUserObject(cuda_graph_t graph, cuda_user_object_t object, unsigned count,
                            unsigned flags) {
    Call call;
    graphs.get(call, graph).user_objects.push_back(user_objects.get(call, object).payload);
    return flags & CUDA_USER_OBJECT_MOVE ? release(call, object, count) : CUDA_OK;
}
