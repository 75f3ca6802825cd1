/* The three forms of comm-topo's report. */
#ifndef COMM_TOPO_REPORT_H
#define COMM_TOPO_REPORT_H

#include "overview.h"

/* Each writes the whole report to standard output. */
void report_text(const struct overview *overview);
void report_json(const struct overview *overview);
void report_svg(const struct overview *overview);

#endif
