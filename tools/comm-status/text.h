/* Prints a job for people. Of a large job it lists only the ranks and links that stand out. */
#ifndef TOOLS_COMM_STATUS_TEXT_H
#define TOOLS_COMM_STATUS_TEXT_H

#include "job.h"

void text_print_job(const struct job *job, bool shows_all);

#endif
