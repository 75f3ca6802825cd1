/* How long to keep trying to connect, so as to outlast a network outage. */
#ifndef COMM_CONTROL_SOCKET_OUTAGE_H
#define COMM_CONTROL_SOCKET_OUTAGE_H

#include "control/socket/socket.h"

/* A network takes a moment to find its routes again after an outage. Zero means for ever, both as
 * the limit and as the result. */
static inline int64_t outage_patience_ms(int64_t outage_limit_ms) {
    return outage_limit_ms ? outage_limit_ms + 3000 : 0;
}

#endif
