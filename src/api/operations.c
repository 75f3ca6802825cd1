/* The API's operations: each checks its arguments and becomes one or more tasks. */

#include "api/arguments.h"
#include "api/entry.h"
#include "api/overlap.h"
#include "base/types.h"
#include <sys/param.h>

/* The arguments of any operation. Those that it lacks are zero. */
struct call {
    const char *send;
    char *recv;
    size_t count;
    comm_type_t type;
    comm_op_t op;
    int root; /* in a send or a receive, the peer */
    comm_t comm;
    comm_stream_t stream;
    enum kind kind;
};

/* The size of `chunks` times the call's count. */
static comm_result_t check_size(const struct call *call, int chunks, uint64_t *bytes) {
    COMM_TRY(type_check(call->type));
    if (__builtin_mul_overflow(call->count, type_bytes(call->type) * chunks, bytes) ||
        *bytes >> COUNT_BITS)
        return error_set(COMM_ERROR_ARGUMENT,
                         "a count of %zu %s overflows the largest size, 2^%d bytes", call->count,
                         type_name(call->type), COUNT_BITS);
    return COMM_SUCCESS;
}

static comm_result_t check_buffer(const struct call *call, const void *buffer, const char *name) {
    return arguments_check_buffer(call->comm->resources.engine, buffer, call->type, name,
                                  call->stream);
}

/* The sizes are what this rank uses of each buffer, and may be zero. */
static comm_result_t check_buffers(const struct call *call, uint64_t send_bytes,
                                   uint64_t recv_bytes) {
    if (send_bytes) COMM_TRY(check_buffer(call, call->send, "send buffer"));
    if (recv_bytes) COMM_TRY(check_buffer(call, call->recv, "receive buffer"));
    if (call->comm->settings.like_nccl) return COMM_SUCCESS; /* see overlap_settle_list */
    return overlap_check_call(call->send, send_bytes, call->recv, recv_bytes, call->comm->rank);
}

static comm_result_t submit_collective(const struct call *call) {
    comm_t comm = call->comm;
    enum kind kind = call->kind;
    struct task task = {.comm = comm,
                        .engine = comm->resources.engine,
                        .stream = call->stream,
                        .work = {.kind = kind,
                                 .type = call->type,
                                 .root = call->root,
                                 .input = call->send,
                                 .output = call->recv}};
    struct work *work = &task.work;
    COMM_TRY(check_size(call, kind_has_chunks(kind) ? comm->nranks : 1, &work->total_bytes));
    COMM_TRY(arguments_check_rank(call->comm, call->root, "root"));
    int op;
    COMM_TRY(operators_apply(&comm->operators, call->op, work, &op));
    work->chunk_bytes = call->count * type_bytes(call->type);
    COMM_TRY(check_buffers(call, work_input_bytes(work, comm->rank),
                           work_output_bytes(work, comm->rank)));

    work->signature = comm->settings.compares_bytes && !kind_reduces(kind)
                          ? signature_pack(work->chunk_bytes, kind, COMM_UINT8, op)
                          : signature_pack(call->count, kind, call->type, op);
    link_plan_prepare(comm->resources.link_plan, work);
    if (op == COMM_AVG) operators_average(work, comm->nranks);
    return group_submit_task(&task);
}

/* Sends or receives chunk number `chunk` of the call's buffer. */
static comm_result_t submit_chunk(const struct call *call, bool sending, int peer, int chunk) {
    uint64_t bytes = call->count * type_bytes(call->type);
    struct task task = {
        .comm = call->comm,
        .engine = call->comm->resources.engine,
        .stream = call->stream,
        .is_transfer = true,
        .transfer = {.bytes = bytes, .peer = peer, .after = -1, .sending = sending}};
    if (bytes && sending) task.transfer.input = call->send + chunk * bytes;
    if (bytes && !sending) task.transfer.output = call->recv + chunk * bytes;
    partition_transfer(&task.transfer, call->comm->resources.plan, call->comm->rank);
    return group_submit_task(&task);
}

static comm_result_t submit_transfer(const struct call *call, bool sending) {
    uint64_t bytes;
    COMM_TRY(check_size(call, 1, &bytes));
    COMM_TRY(arguments_check_rank(call->comm, call->root, "peer"));
    COMM_TRY(check_buffers(call, sending ? bytes : 0, sending ? 0 : bytes));
    return submit_chunk(call, sending, call->root, 0);
}

static comm_result_t submit_send(const struct call *call) { return submit_transfer(call, true); }
static comm_result_t submit_recv(const struct call *call) { return submit_transfer(call, false); }

/* All-to-all, gather and scatter: in each direction a chunk for every rank, or one for the root. */
static comm_result_t submit_chunks(const struct call *call, bool sends_to_all,
                                   bool receives_from_all, bool rooted_send, bool rooted_receive) {
    uint64_t bytes;
    COMM_TRY(check_size(call, call->comm->nranks, &bytes));
    COMM_TRY(arguments_check_rank(call->comm, call->root, "root"));
    uint64_t chunk_bytes = call->count * type_bytes(call->type);
    COMM_TRY(check_buffers(call, sends_to_all ? bytes : rooted_send * chunk_bytes,
                           receives_from_all ? bytes : rooted_receive * chunk_bytes));
    comm_t comm = call->comm;
    comm_group_start();
    if (rooted_send) group_return_for(comm, submit_chunk(call, true, call->root, 0));
    if (rooted_receive) group_return_for(comm, submit_chunk(call, false, call->root, 0));
    for (int peer = 0; peer < call->comm->nranks; peer++) {
        if (sends_to_all) group_return_for(comm, submit_chunk(call, true, peer, peer));
        if (receives_from_all) group_return_for(comm, submit_chunk(call, false, peer, peer));
    }
    return group_end();
}

static comm_result_t submit_all_to_all(const struct call *call) {
    return submit_chunks(call, true, true, false, false);
}

static comm_result_t submit_gather(const struct call *call) {
    return submit_chunks(call, false, call->comm->rank == call->root, true, false);
}

static comm_result_t submit_scatter(const struct call *call) {
    return submit_chunks(call, call->comm->rank == call->root, false, false, true);
}

/* `range` is what a profiler shows. */
static comm_result_t issue(const char *range, comm_result_t (*submit)(const struct call *),
                           struct call call) {
    COMM_TRY(entry_begin(&call.comm, range));
    ENTRY_LOG(call.comm, range, "of %zu %s%s%s, %s %d, from %p to %p on stream %p", call.count,
              type_name(call.type), kind_reduces(call.kind) ? ", " : "",
              kind_reduces(call.kind) ? op_name(MIN((unsigned)call.op, OP_PREMUL_SUM)) : "",
              call.kind == KIND_TRANSFER ? "peer or root" : "root", call.root,
              (const void *)call.send, (void *)call.recv, (void *)call.stream);
    return entry_end(call.comm, submit(&call));
}

comm_result_t comm_all_reduce(const void *send, void *recv, size_t count, comm_type_t type,
                              comm_op_t op, comm_t comm, comm_stream_t stream) {
    return issue(RANGE_PREFIX "all-reduce", submit_collective,
                 (struct call){send, recv, count, type, op, 0, comm, stream, KIND_ALL_REDUCE});
}

comm_result_t comm_all_gather(const void *send, void *recv, size_t send_count, comm_type_t type,
                              comm_t comm, comm_stream_t stream) {
    return issue(
        RANGE_PREFIX "all-gather", submit_collective,
        (struct call){send, recv, send_count, type, COMM_SUM, 0, comm, stream, KIND_ALL_GATHER});
}

comm_result_t comm_reduce_scatter(const void *send, void *recv, size_t recv_count, comm_type_t type,
                                  comm_op_t op, comm_t comm, comm_stream_t stream) {
    return issue(
        RANGE_PREFIX "reduce-scatter", submit_collective,
        (struct call){send, recv, recv_count, type, op, 0, comm, stream, KIND_REDUCE_SCATTER});
}

comm_result_t comm_reduce(const void *send, void *recv, size_t count, comm_type_t type,
                          comm_op_t op, int root, comm_t comm, comm_stream_t stream) {
    return issue(RANGE_PREFIX "reduce", submit_collective,
                 (struct call){send, recv, count, type, op, root, comm, stream, KIND_REDUCE});
}

comm_result_t comm_broadcast(const void *send, void *recv, size_t count, comm_type_t type, int root,
                             comm_t comm, comm_stream_t stream) {
    return issue(
        RANGE_PREFIX "broadcast", submit_collective,
        (struct call){send, recv, count, type, COMM_SUM, root, comm, stream, KIND_BROADCAST});
}

/* The calls that are made of transfers. */
static comm_result_t issue_transfers(const char *range,
                                     comm_result_t (*submit)(const struct call *), const void *send,
                                     void *recv, size_t count, comm_type_t type, int root,
                                     comm_t comm, comm_stream_t stream) {
    return issue(
        range, submit,
        (struct call){send, recv, count, type, COMM_SUM, root, comm, stream, KIND_TRANSFER});
}

comm_result_t comm_all_to_all(const void *send, void *recv, size_t count, comm_type_t type,
                              comm_t comm, comm_stream_t stream) {
    return issue_transfers(RANGE_PREFIX "all-to-all", submit_all_to_all, send, recv, count, type, 0,
                           comm, stream);
}

comm_result_t comm_gather(const void *send, void *recv, size_t count, comm_type_t type, int root,
                          comm_t comm, comm_stream_t stream) {
    return issue_transfers(RANGE_PREFIX "gather", submit_gather, send, recv, count, type, root,
                           comm, stream);
}

comm_result_t comm_scatter(const void *send, void *recv, size_t count, comm_type_t type, int root,
                           comm_t comm, comm_stream_t stream) {
    return issue_transfers(RANGE_PREFIX "scatter", submit_scatter, send, recv, count, type, root,
                           comm, stream);
}

comm_result_t comm_send(const void *send, size_t count, comm_type_t type, int peer, comm_t comm,
                        comm_stream_t stream) {
    return issue_transfers(RANGE_PREFIX "send", submit_send, send, NULL, count, type, peer, comm,
                           stream);
}

comm_result_t comm_recv(void *recv, size_t count, comm_type_t type, int peer, comm_t comm,
                        comm_stream_t stream) {
    return issue_transfers(RANGE_PREFIX "receive", submit_recv, NULL, recv, count, type, peer, comm,
                           stream);
}
