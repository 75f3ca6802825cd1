/* Writes the results to the file that --json names. The file is a whole document after each row,
 * so a run that dies leaves the results that it had. */
#ifndef BENCH_JSON_REPORT_H
#define BENCH_JSON_REPORT_H

#include "row.h"
#include <stdio.h>

struct json_report {
    const struct contender *contenders;
    FILE *file; /* NULL without --json */
};

void json_report_open(struct json_report *report, const struct contender *contenders);
void json_report_row(const struct json_report *report, const struct row *row);
void json_report_close(const struct json_report *report);

/* For a benchmark with fields of its own, which it writes between these two through json_writer.h.
 * The first returns false if there is no file or no result. */
bool json_report_begin_result(const struct json_report *report, int contender, enum launch launch,
                              const struct result *result);
void json_report_end_result(const struct json_report *report);

#endif
