/* The plan in words, for the log and for comm-topo. */
#ifndef COMM_TOPOLOGY_EXPLAIN_H
#define COMM_TOPOLOGY_EXPLAIN_H

#include "topology/plan.h"

const char *explain_path(enum path path); /* "NVSwitch", "PCIe switch" */

/* "p2p", "shm" or "network", and why. */
const char *explain_transport(const struct plan *plan, int a, int b);
const char *explain_transport_reason(const struct plan *plan, int a, int b);

/* Logs this rank's part of the plan at the info level. */
void plan_log(const struct plan *plan, int rank);

#endif
