#include "tasks.h"
#include "memory.h"
#include <csignal>
#include <thread>
#include <utility>

namespace sim {
namespace {

struct Worker {
    std::condition_variable assigned;
    TaskPointer task;
    unsigned part = 0;
};

// The latest first, whose stacks are still in the cache.
auto &idle_workers = *new std::vector<Worker *>;

void start(const TaskPointer &task);

// NOLINTNEXTLINE(misc-no-recursion): only as deep as a run of tasks without work is long
void finish(const TaskPointer &task) {
    task->done_ns = now_ns();
    task->work.device->unfinished_tasks--;
    task->work.run = nullptr;
    for (const TaskPointer &successor : std::exchange(task->successors, {}))
        if (--successor->blockers == 0) start(successor);
    machine.changed.notify_all();
}

void serve(Worker *worker) {
    act_as_device();
    pthread_setname_np(pthread_self(), "sim-gpu");
    std::unique_lock lock(machine.mutex);
    for (;;) {
        worker->assigned.wait(lock, [&] { return worker->task != nullptr; });
        TaskPointer task = std::move(worker->task);
        lock.unlock();
        task->work.run(worker->part);
        lock.lock();
        idle_workers.push_back(worker);
        if (--task->parts_running == 0) finish(task);
    }
}

Worker *take_worker() {
    if (!idle_workers.empty()) {
        Worker *worker = idle_workers.back();
        idle_workers.pop_back();
        return worker;
    }
    auto *worker = new Worker;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(serve, worker).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return worker;
}

void start(const TaskPointer &task) { // NOLINT(misc-no-recursion)
    task->parts_running = task->work.parts;
    if (task->work.parts == 0) finish(task);
    for (unsigned part = 0; part < task->work.parts; part++) {
        Worker *worker = take_worker();
        worker->task = task;
        worker->part = part;
        worker->assigned.notify_one();
    }
}

} // namespace

TaskPointer submit(Work work, const Tasks &after) {
    auto task = std::make_shared<Task>();
    task->work = std::move(work);
    task->work.device->unfinished_tasks++;
    for (const TaskPointer &earlier : after) {
        if (!earlier || earlier->done_ns) continue;
        earlier->successors.push_back(task);
        task->blockers++;
    }
    if (task->blockers == 0) start(task);
    return task;
}

void wait_for(Call &call, const TaskPointer &task) {
    call.wait_until([task] { return !task || task->done_ns; });
}

} // namespace sim
