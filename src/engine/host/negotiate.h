/* The host engine's side of zero_copy.h.
 *
 * A process can be stopped at any point and for any time, so a rank only ever reads the others'
 * buffers: nothing can then overwrite an output that its owner has poisoned or taken back. */
#ifndef COMM_ENGINE_HOST_NEGOTIATE_H
#define COMM_ENGINE_HOST_NEGOTIATE_H

#include "engine/host/steps.h"
#include "transport/windows.h"

/* The exchanges, in their order. */
enum talk {
    TALK_OFFERS,
    TALK_VERDICTS,
    TALK_FOLDED,    /* each rank's own chunk is in its output */
    TALK_FAREWELLS, /* a rank reads no more */
    TALK_RECEIPTS,  /* a rank had not given up by then, so what was read of it was good */
    TALK_OVER
};

struct negotiation {
    enum talk talk;
    bool sent;
    struct offer mine;
    const char *inputs[MAX_PORTS];
    char *outputs[MAX_PORTS];
};

/* Takes one step if it can, and says so. When the talk is over, the cursor has either finished or
 * not moved. */
bool host_negotiate(struct negotiation *negotiation, struct cursor *at,
                    const struct host_ports *ports, const struct window *table,
                    struct fifo_header stamp, struct host_wait *wait);

#endif
