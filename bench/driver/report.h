/* The results, as a table on the terminal and as a JSON file. Only the first worker reports. */
#ifndef BENCH_REPORT_H
#define BENCH_REPORT_H

#include "trial.h"
#include "workload.h"
#include <stdio.h>

/* One size of one collective. */
struct row {
    struct call call;
    enum launch launch;
    size_t asked_bytes;
    struct result results[PLACEMENT_COUNT][MOST_VARIANTS];
};

static inline double row_gigabytes_per_second(const struct row *row, const struct result *result) {
    return workload_bytes(&row->call) / result->time_us / 1e3;
}

static inline const char *row_op_name(const struct row *row) {
    return shapes[row->call.collective].reduces ? op_names[row->call.op] : "none";
}

static inline int row_root(const struct row *row) {
    return shapes[row->call.collective].has_root ? row->call.root : -1;
}

struct table {
    const struct contender *contenders;
    const struct options *options;
    double bus_total, host_us[MOST_VARIANTS];
    int figures;
    enum collective heading_collective;
    enum launch heading_launch;
    bool has_rows;
};

void table_open(struct table *table, const struct contender *contenders);
void table_heading(struct table *table, const struct row *row); /* before each run of sizes */
void table_row(struct table *table, const struct row *row);
void table_close(struct table *table, uint64_t wrong);

/* The file is a whole document after each row, so that a run which dies leaves what it had. */
struct json {
    const struct contender *contenders;
    FILE *file; /* NULL if none was asked for */
    bool has_rows;
};

void json_open(struct json *json, const struct contender *contenders);
void json_row(struct json *json, const struct row *row);
void json_close(struct json *json);

#endif
