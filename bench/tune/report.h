/* The table of links, the verdict, and the JSON file. */
#ifndef BENCH_TUNE_REPORT_H
#define BENCH_TUNE_REPORT_H

#include "session.h"

void report_links(const struct session *session);
void report_verdict(const struct session *session);

/* Writes all that is known so far, if --json asks for it. */
void report_json(const struct session *session, bool is_complete);

#endif
