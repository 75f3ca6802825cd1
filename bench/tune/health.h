/* The speeds of a machine's links, and the verdict on them. A link is judged only against its
 * twins, the links of the same kind, so no speed need be known beforehand. */
#ifndef BENCH_TUNE_HEALTH_H
#define BENCH_TUNE_HEALTH_H

#include <stdbool.h>
#include <stdint.h>

enum { MAX_TWIN_GROUPS = 32, HEALTH_NAME_BYTES = 72, FINDING_BYTES = 384 };

enum link_level { LEVEL_WITHIN_GPU, LEVEL_WITHIN_HOST, LEVEL_NETWORK, LEVEL_COUNT };

struct health_rank {
    char host_name[HEALTH_NAME_BYTES], nic[HEALTH_NAME_BYTES]; /* The second may be empty. */
    int host, local_index, device;
    int nic_gigabytes_s; /* as the NIC reports it, or zero */
};

struct twin_group {
    char name[HEALTH_NAME_BYTES];
    enum link_level level;
    bool is_judged;     /* Its speed is the hardware's, and not the scheduler's. */
    double gigabytes_s; /* the median of its ranks' best links */
};

struct health_link {
    int a, b, group;
    int round;             /* Links of one round share no rank, and are measured together. */
    bool only_exonerates;  /* It crosses rails, so it may be slow with nothing wrong. */
    const char *transport; /* "p2p", "shm" or "network" */
    double gigabytes_s;    /* in each direction, in the best try */
    int tries;
    uint64_t wrong;
    bool is_slow;
};

struct finding {
    const char *part; /* "GPU", "NIC", "host" or "link" */
    int rank, peer;   /* The second is -1 except for a link. */
    char text[FINDING_BYTES];
};

struct health {
    int nranks, hosts, link_count, group_count, finding_count;
    struct health_rank *ranks;
    struct health_link *links;
    struct twin_group groups[MAX_TWIN_GROUPS];
    struct finding *findings;
};

/* Sets the speed of each group, and `is_slow` of each link. */
void health_compare(struct health *health);

/* Does the same, and then names the fewest parts that explain the slow links. */
void health_judge(struct health *health);

void health_free(struct health *health);

#endif
