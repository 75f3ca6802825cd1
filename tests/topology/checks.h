/* What the topology tests share: the rules that every plan obeys, and where their files are. */
#ifndef TESTS_TOPOLOGY_CHECKS_H
#define TESTS_TOPOLOGY_CHECKS_H

#include "topology/plan.h"

enum { ALL_TRANSPORTS = TRANSPORT_P2P | TRANSPORT_SHM | TRANSPORT_NETWORK };

/* The first rule that the plan breaks, or "". */
const char *broken_rule(const struct plan *plan);

/* How many steps of a ring, the last back to the first included, take `path`. */
int steps_on(const struct plan *plan, int ring, enum path path);

/* A file in the generated machines' directory. The text lasts until the next call. */
const char *fixture(const char *name);

#endif
