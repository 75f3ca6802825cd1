/* The host engine's side of the handshake in zero_copy.h.
 *
 * A process can be stopped at any point and for any time, so a rank only ever reads the others'
 * buffers: nothing can then overwrite an output that its owner has poisoned or taken back. That
 * takes more barriers than a kernel needs. */
#ifndef COMM_ENGINE_HOST_HANDSHAKE_H
#define COMM_ENGINE_HOST_HANDSHAKE_H

#include "collectives/zero_copy.h"
#include "engine/host/steps.h"

/* The barriers, in their order. Each name says what a rank has done when it enters. */
enum handshake_round {
    HANDSHAKE_OFFERED,
    HANDSHAKE_FOLDED, /* It has read the offers, and if they agree its own chunk is in its output.
                       */
    HANDSHAKE_DONE,   /* It reads the others' buffers no more. */
    HANDSHAKE_CONFIRMED, /* It had not failed by then, so what was read from it is good. */
    HANDSHAKE_OVER
};

struct handshake {
    enum handshake_round round;
    bool has_entered, agrees;
    uint64_t sequence;
    struct offer mine;
    const char *inputs[MAX_PORTS];
    char *outputs[MAX_PORTS];
};

/* Takes one step if it can, and returns whether it did. Once the handshake is over, the cursor is
 * done if the ranks used zero-copy, and otherwise still at its start. */
bool host_handshake(struct handshake *handshake, struct cursor *at, const struct host_ports *ports,
                    const struct mapped_buffer *table, struct fifo_header stamp,
                    struct host_wait *wait);

#endif
