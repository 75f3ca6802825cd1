#include "collectives/operators.h"
#include "collectives/gpu_engine.h"
#include "collectives/host_reduce.h"
#include "core/communicator.h"
#include "core/system.h"
#include "core/types.h"

/* Far enough from the built-in operators that a wrong number is no created one. */
enum { FIRST_CREATED_OP = 1024 };

static comm_result_t find(const struct operators *operators, comm_op_t op,
                          struct premultiplier **entry) {
    unsigned index = (unsigned)op - FIRST_CREATED_OP;
    if (index >= (unsigned)operators->count || operators->entries[index].scaling == SCALE_NONE)
        return error_set(COMM_ERROR_ARGUMENT, "%d is no operator of this communicator", op);
    *entry = &operators->entries[index];
    return COMM_SUCCESS;
}

comm_result_t operators_apply(const struct operators *operators, comm_op_t op, struct work *work,
                              int *signature_op) {
    work->op = (unsigned)op < COMM_AVG ? op : COMM_SUM;
    work->divisor = 1;
    *signature_op = (unsigned)op <= COMM_AVG ? (int)op : OP_PREMUL_SUM;
    if (*signature_op != OP_PREMUL_SUM) return COMM_SUCCESS;
    struct premultiplier *entry;
    COMM_TRY(find(operators, op, &entry));
    if (entry->type != work->type)
        return error_set(COMM_ERROR_ARGUMENT, "the operator was made for type %s, not %s",
                         type_name(entry->type), type_name(work->type));
    work->scaling = entry->scaling;
    work->scale = entry->scale;
    return COMM_SUCCESS;
}

/* Partial sums travel in the element's type, whose range may be too short for a whole sum. Only the
 * direct algorithm sums in one step, in float32. */
void operators_average(struct work *work, int nranks) {
    bool short_range = work->type == COMM_FLOAT16 || work->type == COMM_FLOAT8_E4M3 ||
                       work->type == COMM_FLOAT8_E5M2;
    if (!short_range || shape_is_direct(work->shape)) {
        work->divisor = nranks;
        return;
    }
    float share = 1.0F / (float)nranks;
    work->negotiates = false;
    work->scaling = SCALE_BY_VALUE;
    work->scale = host_widen(&share, COMM_FLOAT32);
}

void operators_free(struct operators *operators) { free(operators->entries); }

static comm_result_t add(struct operators *operators, struct premultiplier entry, comm_op_t *op) {
    int index = 0;
    while (index < operators->count && operators->entries[index].scaling != SCALE_NONE) index++;
    if (index == operators->count) {
        struct premultiplier *grown = reallocarray(operators->entries, index + 1, sizeof entry);
        if (!grown) return system_out_of_memory(index + 1, sizeof entry);
        operators->entries = grown;
        operators->count++;
    }
    operators->entries[index] = entry;
    *op = FIRST_CREATED_OP + index;
    return COMM_SUCCESS;
}

static comm_result_t create(comm_op_t *op, const void *scalar, comm_type_t type,
                            comm_memory_t memory, comm_t comm) {
    if (!op || !scalar) return error_null(op ? "scalar" : "place for the operator");
    COMM_TRY(type_check(type));
    if (memory == COMM_MEMORY_HOST)
        return add(&comm->operators,
                   (struct premultiplier){SCALE_BY_VALUE, type, host_widen(scalar, type)}, op);
    if (memory != COMM_MEMORY_GPU)
        return error_set(COMM_ERROR_ARGUMENT,
                         "the scalar's memory must be COMM_MEMORY_HOST or COMM_MEMORY_GPU");
    if (comm->gpu_engine) COMM_TRY(gpu_engine_check_pointer(comm, scalar, "scalar", true));
    return add(&comm->operators, (struct premultiplier){SCALE_BY_POINTER, type, (uintptr_t)scalar},
               op);
}

comm_result_t comm_op_create_premul_sum(comm_op_t *op, const void *scalar, comm_type_t type,
                                        comm_memory_t scalar_memory, comm_t comm) {
    /* Some callers ignore the result, and must not be left with a plain sum. */
    if (op) *op = COMM_OP_LIMIT;
    comm_result_t result = communicator_hold_usable(comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    return communicator_return(comm, create(op, scalar, type, scalar_memory, comm));
}

comm_result_t comm_op_destroy(comm_op_t op, comm_t comm) {
    comm_result_t result = communicator_hold(comm);
    if (result != COMM_SUCCESS) return error_report(NO_RANK, result);
    struct premultiplier *entry;
    result = find(&comm->operators, op, &entry);
    if (result == COMM_SUCCESS) entry->scaling = SCALE_NONE;
    return communicator_return(comm, result);
}
