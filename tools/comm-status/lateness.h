/* Finds the ranks that keep others waiting. */
#ifndef TOOLS_COMM_STATUS_LATENESS_H
#define TOOLS_COMM_STATUS_LATENESS_H

#include "job.h"

/* Sets the job's step, and its ranks' fields from `team` on. */
void lateness_find(struct job *job);

#endif
