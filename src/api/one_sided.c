/* The API's one-sided calls: each checks its arguments and becomes a task. */
#include "api/arguments.h"
#include "api/entry.h"
#include "api/windows.h"
#include "base/types.h"

/* The arguments of any of them. Those that a call lacks are zero. */
struct call {
    enum { PUT, SIGNAL, WAIT } kind;
    const void *send;
    size_t count, offset;
    comm_type_t type;
    comm_window_t window;
    int peer, signal, wait_count;
    comm_stream_t stream;
};

static comm_result_t check_put(comm_t comm, const struct call *call, struct one_sided_call *put) {
    COMM_TRY(type_check(call->type));
    if (__builtin_mul_overflow(call->count, type_bytes(call->type), &put->bytes))
        return error_set(COMM_ERROR_ARGUMENT, "a count of %zu %s overflows", call->count,
                         type_name(call->type));
    COMM_TRY(windows_hold(&comm->resources.windows, call->window, &put->window));
    COMM_TRY(window_check_range(put->window, call->peer, call->offset, put->bytes));
    if (put->bytes == 0) return COMM_SUCCESS;
    if (!call->send) return error_null("send buffer");
    return engine_check_pointer(comm->resources.engine, call->send, "send buffer", &call->stream);
}

static comm_result_t check_call(comm_t comm, const struct call *call,
                                struct one_sided_call *checked) {
    COMM_TRY(arguments_check_rank(comm, call->peer, "peer"));
    if ((unsigned)call->signal >= COMM_SIGNALS &&
        (call->kind != PUT || call->signal != COMM_NO_SIGNAL))
        return error_set(COMM_ERROR_ARGUMENT, "the signal, %d, is not between 0 and %d",
                         call->signal, COMM_SIGNALS - 1);
    if (call->wait_count < 0)
        return error_set(COMM_ERROR_ARGUMENT, "the count, %d, is negative", call->wait_count);
    if (call->kind == PUT) return check_put(comm, call, checked);
    if (comm->resources.windows.one_sided.is_open) return COMM_SUCCESS;
    return error_set(COMM_ERROR_USAGE, "a communicator has no signals before its first window");
}

static comm_result_t submit(comm_t comm, const struct call *call) {
    struct task task = {.comm = comm,
                        .engine = comm->resources.engine,
                        .stream = call->stream,
                        .is_one_sided = true,
                        .one_sided = {.source = call->send,
                                      .offset = call->offset,
                                      .peer = call->peer,
                                      .signal = call->signal,
                                      .wait_count = call->wait_count}};
    comm_result_t result = check_call(comm, call, &task.one_sided);
    bool does_nothing = call->kind == WAIT
                            ? call->wait_count == 0
                            : !task.one_sided.bytes && call->signal == COMM_NO_SIGNAL;
    if (result == COMM_SUCCESS && !does_nothing)
        result = engine_connect(task.engine, call->peer, call->kind != WAIT);
    if (result == COMM_SUCCESS && !does_nothing) result = group_submit_task(&task);
    if (task.one_sided.window) windows_drop(task.one_sided.window);
    return result;
}

static comm_result_t issue(comm_t comm, struct call call) {
    static const char *const ranges[] = {RANGE_PREFIX "put", RANGE_PREFIX "signal",
                                         RANGE_PREFIX "wait"};
    COMM_TRY(entry_begin(&comm, ranges[call.kind]));
    ENTRY_LOG(comm, ranges[call.kind],
              "with peer %d, signal %d, %zu elements from %p to offset %zu on stream %p", call.peer,
              call.signal, call.count, call.send, call.offset, (void *)call.stream);
    return entry_end(comm, submit(comm, &call));
}

comm_result_t comm_put(const void *send, size_t count, comm_type_t type, int peer,
                       comm_window_t window, size_t offset, int signal, comm_t comm,
                       comm_stream_t stream) {
    return issue(comm,
                 (struct call){PUT, send, count, offset, type, window, peer, signal, 0, stream});
}

comm_result_t comm_signal(int peer, int signal, comm_t comm, comm_stream_t stream) {
    return issue(comm, (struct call){SIGNAL, .peer = peer, .signal = signal, .stream = stream});
}

comm_result_t comm_wait_signal(int peer, int signal, int count, comm_t comm, comm_stream_t stream) {
    return issue(comm, (struct call){WAIT, .peer = peer, .signal = signal, .wait_count = count,
                                     .stream = stream});
}
