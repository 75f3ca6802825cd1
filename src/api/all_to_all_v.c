/* The API's all-to-all-v. */
#include "api/moe_calls.h"
#include "api/windows.h"
#include "base/types.h"

/* A signal has room for a count of this many bits. */
enum { MOST_BYTES_BITS = 36 };

static comm_result_t check_capacity(const char *name, uint64_t count, comm_type_t type) {
    if (count < (1ULL << MOST_BYTES_BITS) / type_bytes(type)) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "a %s of %llu %s is not below 64 GiB", name,
                     (unsigned long long)count, type_name(type));
}

static comm_result_t check_buffers(comm_t comm, const struct window *window,
                                   const struct all_to_all_v_call *call, comm_stream_t stream) {
    uint64_t table_bytes = comm->nranks * sizeof(uint64_t);
    uint64_t recv_bytes = call->recv_elements * call->element_bytes;
    /* The caller knows the window at its own address, at the mapped one, or at both. */
    const struct segment *segment = window->segment;
    const char *alias = segment->pointer + (window->base - segment->base) + call->recv_offset;
    const struct moe_buffer buffers[] = {
        {"place in the window", call->recv, recv_bytes, COMM_UINT8, WRITTEN},
        {"place in the window", alias, alias == call->recv ? 0 : recv_bytes, COMM_UINT8, WRITTEN},
        {"send buffer", call->send, call->send_elements * call->element_bytes, COMM_UINT8, READ},
        {"array of send counts", call->send_counts, table_bytes, COMM_UINT64, READ},
        {"array of send offsets", call->send_offsets, table_bytes, COMM_UINT64, READ | OPTIONAL},
        {"array of received counts", call->recv_counts, table_bytes, COMM_UINT64, WRITTEN},
    };
    return moe_check_buffers(comm, stream, buffers, sizeof buffers / sizeof *buffers);
}

static comm_result_t prepare(comm_t comm, struct window *window, const void *arguments,
                             comm_stream_t stream, struct moe_operation *prepared) {
    struct all_to_all_v_call call = *(const struct all_to_all_v_call *)arguments;
    COMM_TRY(type_check(call.type));
    COMM_TRY(check_capacity("send capacity", call.send_elements, call.type));
    COMM_TRY(check_capacity("receive capacity", call.recv_elements, call.type));
    call.element_bytes = (int32_t)type_bytes(call.type);
    COMM_TRY(window_check_range(window, comm->rank, call.recv_offset,
                                call.recv_elements * call.element_bytes));
    call.recv =
        windows_peer_pointer(&comm->resources.windows, window, comm->rank) + call.recv_offset;
    COMM_TRY(check_buffers(comm, window, &call, stream));
    for (int end = 0; end < 2 * comm->nranks; end++)
        COMM_TRY(engine_connect(comm->resources.engine, end / 2, end % 2));
    *prepared = (struct moe_operation){MOE_ALL_TO_ALL_V, .all_to_all_v = call};
    return COMM_SUCCESS;
}

comm_result_t comm_all_to_all_v(const void *send, size_t send_capacity, const size_t *send_counts,
                                const size_t *send_offsets, comm_window_t window, size_t offset,
                                size_t recv_capacity, size_t *recv_counts, comm_type_t type,
                                comm_t comm, comm_stream_t stream) {
    struct all_to_all_v_call call = {.send = send,
                                     .send_counts = send_counts,
                                     .send_offsets = send_offsets,
                                     .send_elements = send_capacity,
                                     .recv_elements = recv_capacity,
                                     .recv_offset = offset,
                                     .type = type};
    call.recv_counts = recv_counts;
    return moe_issue("libcomm all-to-all-v", prepare, &call, window, comm, stream);
}
