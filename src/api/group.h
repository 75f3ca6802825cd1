/* Each thread's group of deferred calls, through which a checked call reaches an engine. */
#ifndef COMM_API_GROUP_H
#define COMM_API_GROUP_H

#include "communicator/request.h"
#include "engine/task.h"

/* These run now, or keep the call for the group's end. The caller holds the task's communicator. */
comm_result_t group_submit_task(const struct task *task);
comm_result_t group_submit_request(struct request *request);

/* Ends an API call that groups defer: reports `result`, makes an error fail the open group too, and
 * returns it. */
comm_result_t group_return(int rank, comm_result_t result);

/* As group_return, for a communicator that the caller has a reference to. */
comm_result_t group_return_for(comm_t comm, comm_result_t result);

/* comm_group_end, without the report. */
comm_result_t group_end(void);

/* Whether this thread's open group holds `comm`. */
bool group_uses(comm_t comm);

#endif
