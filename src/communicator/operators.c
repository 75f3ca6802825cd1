#include "communicator/operators.h"
#include "collectives/algorithms.h"

#include "engine/host/reduce.h"

#include "base/system.h"
#include "base/types.h"
#include <stdatomic.h>

/* Far enough from the built-in operators that a wrong number is no created one. */
enum { FIRST_CREATED_OP = 1024 };

/* Numbers come round again only after two billion others, and processes count from different
 * starts. So an operator that has been destroyed, or belongs elsewhere, is not taken for another.
 */
static comm_op_t next_number(void) {
    static _Atomic uint64_t count;
    return FIRST_CREATED_OP +
           (system_process_token() / 2 + count++) % (COMM_OP_LIMIT - FIRST_CREATED_OP);
}

static comm_result_t find(const struct operators *operators, comm_op_t op,
                          struct premultiplier **entry) {
    for (int i = 0; i < operators->count; i++) {
        *entry = &operators->entries[i];
        if ((*entry)->number == op) return COMM_SUCCESS;
    }
    return error_set(COMM_ERROR_ARGUMENT, "%d is no operator of this communicator", op);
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
 * direct algorithm and the chain keep it in float32, and the wire types have its range. */
void operators_average(struct work *work, int nranks) {
    if (!type_has_short_range(work->type) || algorithm_of(work)->folds_in_rank_order ||
        algorithm_of(work)->has_wire_type) {
        work->divisor = nranks;
        return;
    }
    float share = 1.0F / (float)nranks;
    work->must_answer = work->tries_handshake = false;
    work->scaling = SCALE_BY_VALUE;
    work->scale = host_widen(&share, COMM_FLOAT32);
}

void operators_free(struct operators *operators) { free(operators->entries); }

comm_result_t operators_add(struct operators *operators, struct premultiplier entry,
                            comm_op_t *op) {
    int count = operators->count + 1;
    struct premultiplier *grown = reallocarray(operators->entries, count, sizeof entry);
    if (!grown) return system_out_of_memory(count, sizeof entry);
    *op = entry.number = next_number();
    operators->entries = grown;
    operators->entries[operators->count++] = entry;
    return COMM_SUCCESS;
}

comm_result_t operators_remove(struct operators *operators, comm_op_t op) {
    struct premultiplier *entry;
    COMM_TRY(find(operators, op, &entry));
    *entry = operators->entries[--operators->count];
    return COMM_SUCCESS;
}
