/* What the topology tests share: the rules that every plan obeys, and where their files are. */
#ifndef TESTS_TOPOLOGY_CHECKS_H
#define TESTS_TOPOLOGY_CHECKS_H

#include "collectives/choices.h"

enum { ALL_TRANSPORTS = TRANSPORT_P2P | TRANSPORT_SHM | TRANSPORT_NETWORK };

/* The first rule that the plan breaks, or "". */
const char *broken_rule(const struct plan *plan, const struct settings *settings);

/* The same for the rules of hosts that are all alike: even loads on NICs, and rails that
 * are kept. */
const char *broken_network_rule(const struct plan *plan, const struct settings *settings);

/* The row and protocol that the plan chooses. */
struct variant variant_at(const struct plan *plan, const struct settings *settings, enum kind kind,
                          uint64_t bytes);

/* How many steps of a ring, the last back to the first included, take `path`. */
int steps_on(const struct plan *plan, int ring, enum path path);

/* A file in the generated machines' directory. The text lasts until the next call. */
const char *fixture(const char *name);

#endif
