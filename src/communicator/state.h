/* A communicator and all that it owns. */
#ifndef COMM_COMMUNICATOR_STATE_H
#define COMM_COMMUNICATOR_STATE_H

#include "communicator/operators.h"
#include "communicator/registrations.h"
#include "communicator/resources.h"
#include "communicator/tracer.h"
#include "device/user_kernels.h"
#include <pthread.h>

struct comm {
    /* A call with an old handle may read these three while the memory is being reused. */
    _Atomic comm_t handle;
    atomic_int references; /* one for the user's handle, and one for each call in progress */
    atomic_bool closed;    /* the user has destroyed or aborted it */

    atomic_bool initialising, aborted, revoked;
    atomic_bool released; /* the last reference has gone, and the other ranks have been told */
    atomic_bool is_suspended;
    atomic_bool suspension_is_pending; /* a suspend or a resume is under way */
    bool init_succeeded; /* the init has succeeded; this is valid once `initialising` is false */
    bool finalized;
    atomic_bool
        failure_is_known; /* a call has returned the failure, or the caller has acted on it */
    /* The thread whose open group holds its init, suspend or resume; or zero. */
    _Atomic pthread_t deferred_by;
    struct comm *next; /* in a list of closed communicators */

    int rank, nranks;
    struct rank_table rank_table;
    struct rank_identity
        identity; /* this rank's identity; a child inherits it, and an init fills it in */
    _Atomic int own_sharers; /* how many of its ranks are on this rank's GPU */
    int gpu_sharers; /* the largest own_sharers among the process's communicators at its init */
    comm_config_t config; /* its `name` is NULL, since the rank table has the label */
    char network_name[SETTING_TEXT_BYTES]; /* the memory that config.network points into */
    struct failure failure;
    struct settings settings;
    struct tuning *tuning;
    const struct comm *parent; /* of a split, shrink or grow; valid only during the init */
    struct gpu gpu;
    struct user_kernels user_kernels;
    atomic_bool has_shared_abort_flag;

    const struct kernels *kernels;
    comm_stream_t stream; /* for setting up; nothing on it ever waits for a peer */
    struct journal *journal;
    struct tracer *tracer;
    struct bootstrap *peers;
    struct resources resources;
    struct operators operators;
    struct registrations registrations;

    /* Splits, shrinks and grows may run on threads of their own, but must use the control plane in
     * the order of the calls. These count the calls, and those that have finished with it. */
    atomic_int children_requested, children_settled;
    /* These count collectives at the latest shrink. All are zero before one. */
    struct {
        _Atomic uint64_t finished_on_all, finished, started;
    } at_shrink;
    comm_unique_id_t grow_id; /* an id that this rank has made and no grow has used; or zeros */
};

#endif
