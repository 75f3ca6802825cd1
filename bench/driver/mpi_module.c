#include "mpi_module.h"
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

static void start(int *process, int *processes) {
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, process);
    MPI_Comm_size(MPI_COMM_WORLD, processes);
}

static void stop(void) { MPI_Finalize(); }

static void version(char *text, size_t capacity) {
    char full[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(full, &length);
    snprintf(text, capacity, "%.*s", (int)strcspn(full, ",\n"), full);
}

static void gather_in_place(void *all, int bytes_each) {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, all, bytes_each, MPI_BYTE, MPI_COMM_WORLD);
}

static MPI_Datatype datatype(comm_type_t type) {
    switch (type) {
    case COMM_INT8: return MPI_INT8_T;
    case COMM_UINT8: return MPI_UINT8_T;
    case COMM_INT32: return MPI_INT32_T;
    case COMM_UINT32: return MPI_UINT32_T;
    case COMM_INT64: return MPI_INT64_T;
    case COMM_UINT64: return MPI_UINT64_T;
    case COMM_FLOAT32: return MPI_FLOAT;
    case COMM_FLOAT64: return MPI_DOUBLE;
    default: return MPI_DATATYPE_NULL;
    }
}

static MPI_Op reduction(comm_op_t op) {
    switch (op) {
    case COMM_SUM: return MPI_SUM;
    case COMM_PROD: return MPI_PROD;
    case COMM_MAX: return MPI_MAX;
    case COMM_MIN: return MPI_MIN;
    default: return MPI_OP_NULL;
    }
}

static bool supports(const struct call *call) {
    /* MPI's reduce-scatter in place leaves its result at another offset than libcomm's. */
    if (call->collective == REDUCE_SCATTER && call->in_place) return false;
    if (call->collective == PUT) return false;
    return call->count <= INT_MAX && datatype(call->type) != MPI_DATATYPE_NULL &&
           reduction(call->op) != MPI_OP_NULL;
}

static void issue(const struct call *call) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Datatype type = datatype(call->type);
    MPI_Op op = reduction(call->op);
    int count = (int)call->count, type_bytes;
    bool is_root = call->rank == call->root;
    const void *send = call->in_place ? MPI_IN_PLACE : call->send;
    switch (call->collective) {
    case ALL_REDUCE: MPI_Allreduce(send, call->recv, count, type, op, world); break;
    case ALL_GATHER: MPI_Allgather(send, count, type, call->recv, count, type, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(send, call->recv, count, type, op, world); break;
    case REDUCE:
        MPI_Reduce(is_root ? send : call->send, call->recv, count, type, op, call->root, world);
        break;
    case BROADCAST:
        MPI_Bcast(is_root ? call->send : call->recv, count, type, call->root, world);
        MPI_Type_size(type, &type_bytes);
        if (is_root && !call->in_place) memcpy(call->recv, call->send, call->count * type_bytes);
        break;
    case ALL_TO_ALL: MPI_Alltoall(send, count, type, call->recv, count, type, world); break;
    default:
        MPI_Sendrecv(send, count, type, call_next(call), 0, call->recv, count, type,
                     call_previous(call), 0, world, MPI_STATUS_IGNORE);
    }
}

COMM_API const struct mpi_module mpi_module = {start,           stop,     version,
                                               gather_in_place, supports, issue};
