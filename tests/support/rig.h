/* Runs a rank's network with no engine above it. It sends patterned slots, and checks each on
 * arrival. */
#ifndef TESTS_SUPPORT_RIG_H
#define TESTS_SUPPORT_RIG_H

#include "job.h"
#include "transport/net/network.h"

enum { RIG_MAX_RANKS = 4, RIG_MAX_LINKS = 32, RIG_SLOT_BYTES = 128 * 1024, RIG_DEPTH = 4 };

struct rig_link {
    struct network_link link;
    uint64_t count, goal; /* slots that this end has handled, and is to handle */
};

struct rig {
    struct journal journal;
    struct rank *rank;
    struct bootstrap *peers;
    struct plan *plan;
    struct network *network;
    struct rank_facts facts[RIG_MAX_RANKS];
    struct failure failure;
    struct rig_link links[RIG_MAX_LINKS];
    struct settings settings;
    int link_count;

    /* The test sets these, and may leave all of them zero. */
    bool threaded, on_one_host;
    bool as_dma_buf; /* payloads come as descriptors of ordinary memory */
    /* If this is NULL, slots get a mix of the lengths that some transport treats specially. */
    uint32_t (*length_of)(uint64_t slot);
};

/* Collective. The plan assumes hosts of 16 cores. Call rig_close whatever the result. */
comm_result_t rig_open(struct rig *rig, struct rank *rank);
void rig_close(struct rig *rig);

struct rig_link *rig_add(struct rig *rig, int peer, int channel, bool sending);

/* For two ranks, these add this rank's end of a link from rank 0 to rank 1, or of one each way. */
struct rig_link *rig_add_one_way(struct rig *rig, int channel);
void rig_add_both_ways(struct rig *rig, int channel);

/* Sends and receives until every link has reached its goal, and then flushes. It never wakes the
 * proxy, like a graph replay. */
comm_result_t rig_run(struct rig *rig);

/* Raises every link's goal by `slots`, and runs. */
comm_result_t rig_stream(struct rig *rig, uint64_t slots);

/* Progresses the network for a while, whatever the goals, with every receiver expected. */
void rig_idle(struct rig *rig, int milliseconds);

uint32_t rig_full_length(uint64_t slot);
uint32_t rig_short_length(uint64_t slot);

/* Gives the path of `name` in this program's build folder. It is valid until the next call. */
const char *rig_built_file(const char *name);

/* Checks that the call gives `result`, and that the pending message then contains `text`. */
#define RIG_CHECK(call, result, text) rig_check(__FILE__, __LINE__, call, result, text)
#define RIG_OK(call) RIG_CHECK(call, COMM_SUCCESS, "")
void rig_check(const char *file, int line, comm_result_t result, comm_result_t expected,
               const char *text);

#endif
