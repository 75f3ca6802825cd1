/* Counts the references to a communicator, and frees it when the last has gone. */
#ifndef COMM_COMMUNICATOR_COMMUNICATOR_H
#define COMM_COMMUNICATOR_COMMUNICATOR_H

#include "communicator/handle_table.h"
#include "communicator/state.h"

/* Gives an empty communicator that is `initialising` and has the user's reference. */
comm_result_t communicator_create(comm_t *created);

/* Finds the user's handle as handle_table_find does, and takes a reference unless it is closed. */
comm_result_t communicator_hold(comm_t handle, comm_t *found);

static inline bool communicator_is_in_progress(const struct comm *comm) {
    return comm->initialising || comm->suspension_is_pending;
}

/* As communicator_hold, but waits for an init, suspend or resume to end. If that call is deferred
 * in this thread's open group it would never end, so the communicator is refused. */
comm_result_t communicator_hold_initialised(comm_t handle, comm_t *found);

/* As communicator_hold_initialised, but fails unless operations may be issued. */
comm_result_t communicator_hold_usable(comm_t handle, comm_t *found);

/* Fails unless operations may be issued. The caller has a reference. */
comm_result_t communicator_check_usable(comm_t comm);

/* Drops a reference. The last one frees everything. */
void communicator_drop(comm_t comm);

/* Drops the user's reference, if nobody has yet. */
void communicator_close(comm_t comm);

/* Notes that the caller is given `result`, so that comm_destroy does not report that failure again.
 */
void communicator_note_result(comm_t comm, comm_result_t result);

/* As error_report, in the name of a communicator that is held. */
comm_result_t communicator_report(comm_t comm, comm_result_t result);

/* Ends an API call that holds `comm`: reports `result`, and returns it. */
comm_result_t communicator_return(comm_t comm, comm_result_t result);

/* Waits until this rank's operations have ended, or the communicator has failed. */
comm_result_t communicator_drain(comm_t comm);

/* As communicator_drain, but does not wait for the network to send what the kernels have left. */
comm_result_t communicator_await_gpu(comm_t comm);

/* Whether this rank's kernels end by `end_ms`, whether they succeed or fail. */
bool communicator_settles(comm_t comm, int64_t end_ms);

/* An aborted communicator keeps its memory for the user's kernels, until the user has destroyed the
 * windows that those were given. This does that for a handle that may be closed or gone. */
void communicator_release_window(comm_t handle, comm_window_t window);

/* Frees the closed communicators whose memory was still in use by kernels or graphs. */
void communicator_sweep(void);

#endif
