/* A row of results, which the first worker prints in the table and writes to the JSON file. */
#ifndef BENCH_ROW_H
#define BENCH_ROW_H

#include "measurement.h"
#include "workload.h"

/* The results of all contenders for one size of one collective. */
struct row {
    struct call call;
    enum launch launch;
    size_t asked_bytes;
    struct result results[PLACEMENT_COUNT][MAX_VARIANTS];
};

static inline double row_gigabytes_per_second(const struct row *row, const struct result *result) {
    return workload_bytes(&row->call) / result->time_us / 1e3;
}

static inline const char *row_op_name(const struct row *row) {
    return collective_traits[row->call.collective].reduces ? op_names[row->call.op] : "none";
}

static inline int row_root(const struct row *row) {
    return collective_traits[row->call.collective].has_root ? row->call.root : -1;
}

#endif
