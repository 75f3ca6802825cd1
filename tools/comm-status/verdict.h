/* Says in one sentence what is wrong with a job. */
#ifndef TOOLS_COMM_STATUS_VERDICT_H
#define TOOLS_COMM_STATUS_VERDICT_H

#include "job.h"

/* Of several problems, it names the likeliest cause of the others. */
void verdict_decide(struct job *job, struct status_client *client);

#endif
