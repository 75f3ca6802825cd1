/* The three forms of comm-topo's report. */
#ifndef COMM_TOPO_REPORT_H
#define COMM_TOPO_REPORT_H

#include "survey.h"

/* Each writes the whole report to standard output. */
void report_text(const struct survey *survey);
void report_json(const struct survey *survey);
void report_svg(const struct survey *survey);

#endif
