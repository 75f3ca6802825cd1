/* The times of each algorithm, by layout of ranks, collective and size. */
#ifndef BENCH_TUNE_TIMINGS_H
#define BENCH_TUNE_TIMINGS_H

#include "../driver/call.h"

enum {
    TUNED_COLLECTIVES = REDUCE + 1,
    MAX_LAYOUTS = 8,
    MAX_CANDIDATES = 64,
    MAX_POINTS = 40,
    NO_CANDIDATE = -1,
    LINKS_TEXT_BYTES = 96
};

/* Of two times that differ by less than this factor, neither counts as the quicker. */
#define TIMING_NOISE 1.03F

/* The rows of the table of algorithms that have one name, in one protocol. */
struct candidate {
    const char *algorithm;
    bool latency;
    bool uses_multicast; /* It serves only some types, and a fault in it can spoil the context. */
};

static inline const char *candidate_protocol(const struct candidate *candidate) {
    return candidate->latency ? "latency" : "bandwidth";
}

struct timing {
    float us;   /* with the best limit on blocks; zero if it was not timed */
    int blocks; /* that limit, or zero for none */
};

struct point {
    size_t bytes;
    int modelled; /* the candidate that the cost model chooses */
    struct timing timings[MAX_CANDIDATES];
};

/* Each size is twice the one before. */
struct series {
    int count;
    bool holds_beyond; /* The last size is so large that its winner also takes all larger ones. */
    struct point points[MAX_POINTS];
};

struct layout {
    /* The run's ranks form groups, each of this many hosts and this many ranks on each. Zeros stand
     * for all of them. */
    int group_hosts, group_ranks;

    /* The same as the library sees it, for the head of the table. */
    int hosts, ranks_per_host, blocks;
    char links[LINKS_TEXT_BYTES];

    int candidate_count;
    struct candidate candidates[MAX_CANDIDATES];
    struct series series[TUNED_COLLECTIVES];
};

/* The quickest candidate that was timed, or NO_CANDIDATE. */
static inline int point_quickest(const struct layout *layout, const struct point *point,
                                 bool with_multicast) {
    int best = NO_CANDIDATE;
    for (int i = 0; i < layout->candidate_count; i++)
        if (point->timings[i].us > 0 && (with_multicast || !layout->candidates[i].uses_multicast) &&
            (best == NO_CANDIDATE || point->timings[i].us < point->timings[best].us))
            best = i;
    return best;
}

#endif
