/* Prints the results as a table: that of nccl-tests, or one with a column for each contender. */
#ifndef BENCH_TABLE_H
#define BENCH_TABLE_H

#include "row.h"

struct table {
    const struct contender *contenders;
    const struct options *options;
    double bus_total; /* the sum of `figures` bus bandwidths, for their average */
    int figures;
    double host_us[MAX_VARIANTS];       /* each contender's host cost at the first eager size */
    enum collective heading_collective; /* what the latest heading was for */
    enum launch heading_launch;
    bool has_rows;
};

void table_open(struct table *table, const struct contender *contenders);
void table_heading(struct table *table, const struct row *row); /* before each run of sizes */
void table_row(struct table *table, const struct row *row);
void table_close(struct table *table, uint64_t wrong);

#endif
