// Streams, events, and the graphs that are captured from them.
#pragma once

#include "tasks.h"
#include <thread>

namespace sim {

struct Capture;

// A point in a stream: a task that was submitted, or the nodes that a capture has reached.
struct Point {
    TaskPointer task;
    std::shared_ptr<Capture> capture;
    std::set<size_t> nodes;
};

struct Node {
    Work work;
    std::set<size_t> after;
    cuda_event_t awaited; // an external event, looked at by each launch
};

// A node that the program added itself, which records an event at each launch.
struct Recording {
    cuda_event_t event;
    std::set<size_t> after;
};

struct Capture {
    uint64_t id;
    int mode;
    std::thread::id thread;
    comm_stream_t origin; // null once the capture has ended
    cuda_graph_t graph;
};

} // namespace sim

struct CUstream_st : sim::InContext, sim::Point {
    CUstream_st(sim::Device &owner, bool is_blocking);

    uint64_t id;
    std::vector<cuda_graph_node_t> shown_nodes; // as last given to the program
    bool blocking;                              // takes turns with the legacy default stream
};

struct CUevent_st : sim::InContext, sim::Point {
    explicit CUevent_st(sim::Device &owner) : InContext(owner) {}
};

struct CUgraph_st {
    std::vector<sim::Node> nodes;
    std::vector<sim::Recording> recordings;
    std::vector<std::shared_ptr<void>> user_objects;
    bool allocates = false;
};

namespace sim {

using Stream = CUstream_st;

extern Handles<Stream> streams;
extern Handles<CUevent_st> events;

// Both know the default streams' handles. The second insists on the current device.
Stream &any_stream(const Call &call, comm_stream_t handle);
Stream &current_stream(const Call &call, comm_stream_t handle);

// Whether `stream` is the legacy default stream, and a stream that it would wait for is capturing.
bool would_disturb_capture(const Stream &stream);

// Gives null if the work was captured.
TaskPointer enqueue(const Call &call, Stream &stream, Work work, const Tasks &also_after = {});

// For the calls that CUDA deems unsafe while a capture that is not relaxed goes on.
void forbid_during_capture(const Call &call);

} // namespace sim
