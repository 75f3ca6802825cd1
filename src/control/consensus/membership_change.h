/* A request that some of a communicator's ranks agree on making a new one: a shrink or a grow. */
#ifndef COMM_CONTROL_CONSENSUS_MEMBERSHIP_CHANGE_H
#define COMM_CONTROL_CONSENSUS_MEMBERSHIP_CHANGE_H

#include "base/failure.h"

struct membership_change {
    uint8_t *stays;  /* Each rank's entry is 1 if it takes part. Agreement may clear entries. */
    bool finds_lost; /* Ranks that are gone are left out, and cause no error. */
    /* This is NULL except in a grow, which a failure of the communicator ends. */
    const comm_unique_id_t *grow_id;
    const atomic_bool *aborted[2]; /* Either of these flags ends it. */
    comm_unique_id_t id;           /* Agreement sets this to the id of the new communicator. */
    struct failure *init_failure;  /* That of the init that follows, raised if it cannot succeed. */
};

#endif
