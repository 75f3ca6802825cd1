// Asynchronous work: a task starts on worker threads once the tasks before it are done.
#pragma once

#include "machine.h"

namespace sim {

struct Work {
    Device *device;
    unsigned parts = 0; // each gets a thread; with none, the task only orders others
    std::function<void(unsigned part)> run = nullptr;
};

struct Task;
using TaskPointer = std::shared_ptr<Task>;
using Tasks = std::vector<TaskPointer>;

struct Task {
    Work work;
    Tasks successors;
    unsigned blockers = 0, parts_running = 0;
    uint64_t done_ns = 0; // zero until then
};

// These need the machine's mutex.
TaskPointer submit(Work work, const Tasks &after = {});
void wait_for(Call &call, const TaskPointer &task);

} // namespace sim
