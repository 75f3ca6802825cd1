#include "topology/facts.h"

comm_result_t facts_detect(struct rank_facts *facts, const struct settings *settings) {
    (void)settings;
    facts->numa_node = -1;
    return COMM_SUCCESS;
}

/* Without a NUMA node there is nowhere nearer to move. */
void facts_bind_thread(const struct rank_facts *facts) { (void)facts; }

void facts_bind_memory(const struct rank_facts *facts, void *memory, size_t bytes) {
    (void)facts, (void)memory, (void)bytes;
}
