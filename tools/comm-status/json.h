/* Prints a job for programs. What is unknown or does not apply is null. */
#ifndef TOOLS_COMM_STATUS_JSON_H
#define TOOLS_COMM_STATUS_JSON_H

#include "job.h"

void json_print_job(const struct job *job);

#endif
