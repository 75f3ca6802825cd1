/* A communicator and all that it owns. */
#ifndef COMM_COMMUNICATOR_STATE_H
#define COMM_COMMUNICATOR_STATE_H

#include "communicator/generation.h"
#include "communicator/operators.h"
#include "communicator/registrations.h"
#include "communicator/tracer.h"
#include <pthread.h>

struct comm {
    /* A call with an old handle may read these three while the memory is being reused. */
    _Atomic comm_t handle;
    atomic_int references; /* one for the user's handle, and one for each call in progress */
    atomic_bool closed;

    atomic_bool initialising, aborted, revoked, released;
    atomic_bool is_suspended, is_switching; /* the second: a suspend or resume is under way */
    bool came_up; /* its init has succeeded; read it once `initialising` is over */
    bool finalized;
    atomic_bool
        failure_is_known; /* a call has returned the failure, or the caller has acted on it */
    _Atomic pthread_t
        deferred_by;   /* the thread whose open group holds its init or switch, or zero */
    struct comm *next; /* among those that have been closed */

    int rank, nranks;
    struct roster roster;
    struct actor actor;      /* its `process` is zero until init, unless it is the parent's */
    _Atomic int own_sharers; /* its ranks on this rank's GPU */
    int gpu_sharers;         /* the most of any of the process's communicators, at its init */
    comm_config_t config;    /* without its name */
    char network_name[SETTING_TEXT_BYTES]; /* the memory that config.network points into */
    struct failure failure;
    struct settings settings;
    struct gpu gpu;

    const struct kernels *kernels;
    comm_stream_t stream; /* for set-up; it never waits for a peer */
    struct journal *journal;
    struct tracer *tracer;
    struct bootstrap *peers;
    struct generation current;
    struct operators operators;
    struct registrations registrations;

    /* Splits, shrinks and grows may run on threads of their own, but must use the bootstrap in the
     * order of the calls. */
    atomic_int descents_called, descents_settled;
    _Atomic uint64_t finished_on_all; /* one more than a shrink has found, or zero */
    comm_unique_id_t grow_id; /* zeros, or one that this rank has made and no grow has used */
};

#endif
