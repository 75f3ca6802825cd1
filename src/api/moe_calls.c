#include "api/moe_calls.h"
#include "api/arguments.h"
#include "api/entry.h"
#include "engine/task_buffers.h"

enum { VECTOR_ALIGNMENT = 16 };

comm_result_t moe_check_buffers(comm_t comm, comm_stream_t stream, const struct moe_buffer *buffers,
                                int count) {
    for (const struct moe_buffer *buffer = buffers; buffer < buffers + count; buffer++) {
        if (buffer->bytes == 0 || (!buffer->at && buffer->use & OPTIONAL)) continue;
        if (buffer->use & IN_VECTORS && (uintptr_t)buffer->at % VECTOR_ALIGNMENT)
            return error_set(COMM_ERROR_ARGUMENT, "the %s, %p, is not aligned to %d bytes",
                             buffer->name, buffer->at, VECTOR_ALIGNMENT);
        COMM_TRY(arguments_check_buffer(comm->resources.engine, buffer->at, buffer->type,
                                        buffer->name, stream));
        for (const struct moe_buffer *other = buffers; other < buffer; other++)
            if ((buffer->use | other->use) & WRITTEN && other->at &&
                ranges_overlap(buffer->at, buffer->bytes, other->at, other->bytes))
                return error_set(COMM_ERROR_ARGUMENT, "the %s overlaps the %s", buffer->name,
                                 other->name);
    }
    return COMM_SUCCESS;
}

static comm_result_t submit(moe_prepare_t *prepare, const void *arguments, comm_window_t window,
                            comm_t comm, comm_stream_t stream) {
    struct task task = {.comm = comm,
                        .engine = comm->resources.engine,
                        .stream = stream,
                        .is_one_sided = true,
                        .one_sided = {.peer = comm->rank, .signal = COMM_NO_SIGNAL}};
    struct one_sided_call *call = &task.one_sided;
    COMM_TRY(windows_hold(&comm->resources.windows, window, &call->window));
    comm_result_t result = prepare(comm, call->window, arguments, stream, &call->moe);
    if (result == COMM_SUCCESS) result = group_submit_task(&task);
    windows_drop(call->window);
    return result;
}

comm_result_t moe_issue(const char *range, moe_prepare_t *prepare, const void *arguments,
                        comm_window_t window, comm_t comm, comm_stream_t stream) {
    COMM_TRY(entry_begin(&comm, range));
    ENTRY_LOG(comm, range, "with window %p on stream %p", (void *)window, (void *)stream);
    return entry_end(comm, submit(prepare, arguments, window, comm, stream));
}
