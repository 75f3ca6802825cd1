/* The API's calls that make and free operators. */
#include "base/types.h"
#include "communicator/communicator.h"
#include "engine/host/reduce.h"

static comm_result_t create(comm_op_t *op, const void *scalar, comm_type_t type,
                            comm_memory_t memory, comm_t comm) {
    if (!op || !scalar) return error_null(op ? "scalar" : "place for the operator");
    COMM_TRY(type_check(type));
    if (memory == COMM_MEMORY_HOST)
        return operators_add(
            &comm->operators,
            (struct premultiplier){SCALE_BY_VALUE, type, .scale = host_widen(scalar, type)}, op);
    if (memory != COMM_MEMORY_GPU)
        return error_set(COMM_ERROR_ARGUMENT,
                         "the scalar's memory must be COMM_MEMORY_HOST or COMM_MEMORY_GPU");
    COMM_TRY(engine_check_pointer(comm->resources.engine, scalar, "scalar", NULL));
    return operators_add(&comm->operators,
                         (struct premultiplier){SCALE_BY_POINTER, type, .scale = (uintptr_t)scalar},
                         op);
}

comm_result_t comm_op_create_premul_sum(comm_op_t *op, const void *scalar, comm_type_t type,
                                        comm_memory_t scalar_memory, comm_t comm) {
    /* Some callers ignore the result, and must not be left with a plain sum. */
    if (op) *op = COMM_OP_LIMIT;
    comm_result_t result = communicator_hold_usable(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    return communicator_return(comm, create(op, scalar, type, scalar_memory, comm));
}

comm_result_t comm_op_destroy(comm_op_t op, comm_t comm) {
    comm_result_t result = communicator_hold(comm, &comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    return communicator_return(comm, operators_remove(&comm->operators, op));
}
