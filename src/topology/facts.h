/* Finds out a rank's facts, and binds threads and memory near its GPU. */
#ifndef COMM_TOPOLOGY_FACTS_H
#define COMM_TOPOLOGY_FACTS_H

#include "base/settings.h"
#include "topology/rank_facts.h"

/* A rank's cores, divided among the ranks of its host that have the same. Launchers give two ranks
 * either the same cores or none in common. */
int facts_core_share(const struct rank_facts *facts, int nranks, int rank);

/* Given the fields that all ranks have filled in themselves, tells whether facts_detect could
 * change anything. */
bool facts_worth_detecting(const struct rank_facts *facts, int nranks,
                           const struct settings *settings);

/* Adds what hwloc and NVML know of the rank's GPU. The machine is discovered once a process. */
comm_result_t facts_detect(struct rank_facts *facts, const struct settings *settings);

/* Replaces facts_detect, and gives the rank the place of GPU number `index` in the machine of
 * COMM_PLAN_FOR. */
comm_result_t facts_emulate(struct rank_facts *facts, int index, const struct settings *settings);

/* After either of those, this gives the rank the nearest of these in place of the devices that were
 * detected, but none that only manages NVSwitches. Where their places are unknown, the
 * `local_ranks` of the host divide them in order. */
void facts_choose_nics(struct rank_facts *facts, const struct offered_nic *nics, int count,
                       int local_index, int local_ranks);

/* Move the calling thread, or memory not yet touched, near the rank's GPU, as far as allowed. */
void facts_bind_thread(const struct rank_facts *facts);
void facts_bind_memory(const struct rank_facts *facts, void *memory, size_t bytes);

#endif
