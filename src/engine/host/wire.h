/* Makes the moves of a sum that crosses between hosts in a wire type; see collectives/wire.h. */
#ifndef COMM_ENGINE_HOST_WIRE_H
#define COMM_ENGINE_HOST_WIRE_H

#include "engine/host/steps.h"

/* Takes the place of host_move, for a move with a port to another host. */
void host_move_over_wire(const struct host_ports *ports, const struct work *work,
                         const struct step *step, struct move move);

#endif
