/* The rendezvous server: a port, and a thread that serves any number of sessions there.
 *
 * Nobody can tell an id that will never be used from one that will be used later. So all open ids
 * of a process share one server, which ends with the last of them. The server at COMM_ID's port
 * lasts while a rank 0 of this process is in init, and meanwhile also serves the sessions of other
 * processes' ranks 0. */
#ifndef COMM_CONTROL_RENDEZVOUS_SERVER_H
#define COMM_CONTROL_RENDEZVOUS_SERVER_H

#include "control/rendezvous/batch_job.h"
#include "control/rendezvous/unique_id.h"

/* Opens a session and makes its id. The session ends by itself once every rank has its result. */
comm_result_t rendezvous_server_open_session(comm_unique_id_t *id, const struct settings *settings);

/* Listens at COMM_ID's port until the id is released. The id's host must have been resolved.
 * `allowed_interfaces` is COMM_SOCKET_IFNAME. Ranks that name a batch job other than `batch_job`
 * are refused. */
comm_result_t rendezvous_server_acquire(const struct unique_id *unique_id,
                                        const char *allowed_interfaces,
                                        const char batch_job[BATCH_JOB_NAME_BYTES]);

/* If this process serves the id's session, and that is at COMM_ID's port or expects no more ranks,
 * this stops the session and waits a moment for it to end. */
void rendezvous_server_release(const struct unique_id *unique_id);

/* If this process serves the id's session, this lists the ranks that have not come, and returns the
 * first. Otherwise it returns NO_RANK. */
int rendezvous_server_list_absent(const struct unique_id *unique_id, char *text, size_t bytes);

/* Calls session_abandon if this process serves the id's session. Any bytes are safe to pass. */
void rendezvous_server_abandon(const comm_unique_id_t *id, const char *reason);

#endif
