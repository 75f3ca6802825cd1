/* The host engine's side of the negotiation in zero_copy.h.
 *
 * A process can be stopped at any point and for any time, so a rank only ever reads the others'
 * buffers: nothing can then overwrite an output that its owner has poisoned or taken back. */
#ifndef COMM_ENGINE_HOST_NEGOTIATE_H
#define COMM_ENGINE_HOST_NEGOTIATE_H

#include "engine/host/steps.h"
#include "transport/buffer_mappings.h"

/* In each round, every rank sends a message to every other. The rounds come in this order. */
enum negotiation_round {
    NEGOTIATION_OFFERS,
    NEGOTIATION_REACHABLE, /* The sender can reach all buffers that were offered. */
    NEGOTIATION_FOLDED,    /* The sender's own chunk is in its output. */
    NEGOTIATION_DONE,      /* The sender reads the others' buffers no more. */
    NEGOTIATION_CONFIRMED, /* The sender had not failed by then, so what was read from it is good.
                            */
    NEGOTIATION_OVER
};

struct negotiation {
    enum negotiation_round round;
    bool sent;
    struct offer mine;
    const char *inputs[MAX_PORTS];
    char *outputs[MAX_PORTS];
};

/* Takes one step if it can, and returns whether it did. Once the negotiation is over, the cursor is
 * done if the ranks used zero-copy, and otherwise still at its start. */
bool host_negotiate(struct negotiation *negotiation, struct cursor *at,
                    const struct host_ports *ports, const struct mapped_buffer *table,
                    struct fifo_header stamp, struct host_wait *wait);

#endif
