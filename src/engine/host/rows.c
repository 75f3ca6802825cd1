#include "engine/host/rows.h"
#include "base/types.h"
#include "engine/host/reduce.h"
#include <math.h>
#include <sys/param.h>

enum { SUM_ELEMENTS = 1024 };

static void convert(void *out, const void *in, size_t count, comm_type_t type, bool widens) {
    if (type == COMM_FLOAT32)
        memcpy(out, in, count * sizeof(float));
    else
        host_reduce_carried(out, &in, 1, count, type, COMM_SUM, 1, !widens, widens);
}

static void sum_row(const struct row_table *table, const struct moe_job *job, uint32_t row,
                    comm_type_t type) {
    size_t element_bytes = type_bytes(type), elements = job->row_bytes / element_bytes;
    for (size_t first = 0; first < elements; first += SUM_ELEMENTS) {
        size_t count = MIN(SUM_ELEMENTS, elements - first);
        float sums[SUM_ELEMENTS], terms[SUM_ELEMENTS];
        memset(sums, 0, count * sizeof *sums);
        for (uint32_t link = row * job->width; link < (row + 1) * job->width; link++) {
            if (!table->links[link]) continue;
            convert(terms, table->links[link] + first * element_bytes, count, type, true);
            for (size_t i = 0; i < count; i++) {
                float product = table->factors[link] * terms[i]; /* It must not be fused. */
                sums[i] += product;
            }
        }
        convert(table->rows[row] + first * element_bytes, sums, count, type, false);
    }
}

static void quantise_row(const struct row_table *table, const struct moe_job *job, uint32_t row,
                         comm_type_t type, comm_type_t float8) {
    size_t group_bytes = MOE_SCALE_GROUP * type_bytes(type);
    for (size_t group = 0; group < job->row_bytes / group_bytes; group++) {
        float values[MOE_SCALE_GROUP], largest = 0;
        char narrow[MOE_SCALE_GROUP];
        convert(values, table->rows[row] + group * group_bytes, MOE_SCALE_GROUP, type, true);
        for (int i = 0; i < MOE_SCALE_GROUP; i++)
            if (fabsf(values[i]) > largest) largest = fabsf(values[i]);
        struct quantisation by = quantisation_of(largest, float8);
        for (int i = 0; i < MOE_SCALE_GROUP; i++) values[i] *= by.multiplier;
        host_reduce_carried(narrow, &(const void *){values}, 1, MOE_SCALE_GROUP, float8, COMM_SUM,
                            1, true, false);
        for (uint32_t link = row * job->width; link < (row + 1) * job->width; link++) {
            if (!table->links[link]) continue;
            memcpy(table->links[link] + group * sizeof narrow, narrow, sizeof narrow);
            table->link_scales[link][group] = by.scale;
        }
    }
}

static void copy_row(const struct row_table *table, const struct moe_job *job, uint32_t row) {
    for (uint32_t link = row * job->width; link < (row + 1) * job->width; link++)
        if (table->links[link]) memcpy(table->links[link], table->rows[row], job->row_bytes);
}

void host_move_rows(const struct row_table *table, const struct moe_job *job, comm_type_t type,
                    comm_type_t float8) {
    for (uint32_t row = 0; row < job->rows; row++) {
        if (!table->rows[row]) continue;
        if (job->move == MOVE_COPY) copy_row(table, job, row);
        if (job->move == MOVE_QUANTISE) quantise_row(table, job, row, type, float8);
        if (job->move == MOVE_SUM) sum_row(table, job, row, type);
    }
}
