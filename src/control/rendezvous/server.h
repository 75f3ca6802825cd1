/* Where ranks meet: a port, and a thread that serves any number of meetings there.
 *
 * Nobody can tell an id that will never be used from one that will be used later, so all of a
 * process's open ids share one rendezvous, which ends with the last of them. The one at COMM_ID's
 * port lasts while a rank 0 of this process is in init, and meanwhile serves other processes' too.
 */
#ifndef COMM_CONTROL_RENDEZVOUS_SERVER_H
#define COMM_CONTROL_RENDEZVOUS_SERVER_H

#include "control/rendezvous/batch_job.h"
#include "control/socket/endpoint.h"

/* Makes the invitation to a new meeting, which ends by itself once every rank has its verdict. */
comm_result_t rendezvous_server_open_session(struct unique_id *unique_id,
                                             const struct settings *settings);

/* Listens at the port of an invitation whose host has been resolved, until a
 * rendezvous_server_release. `allowed_interfaces` is COMM_SOCKET_IFNAME. Ranks that name a batch
 * job other than `batch_job` are refused. */
comm_result_t rendezvous_server_acquire(const struct unique_id *unique_id,
                                        const char *allowed_interfaces,
                                        const char batch_job[BATCH_JOB_NAME_BYTES]);

/* If this process holds that meeting, and hosts it or it expects no more ranks, waits a moment for
 * it to end. */
void rendezvous_server_release(const struct unique_id *unique_id);

/* If this process holds that meeting, does as session_abandon. */
void rendezvous_server_abandon(const struct unique_id *unique_id, const char *reason);

#endif
