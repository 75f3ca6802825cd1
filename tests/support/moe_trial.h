/* Dispatches and combines seeded tokens, and checks every bit against a model of its own. Any rank
 * can work out what all others send. */
#ifndef TESTS_SUPPORT_MOE_TRIAL_H
#define TESTS_SUPPORT_MOE_TRIAL_H

#include "device.h"

enum { MOE_TRIAL_MAX_RANKS = 72 };

enum moe_pattern { MOE_UNIFORM, MOE_SPARSE, MOE_ONE_EXPERT, MOE_HOT_RANK, MOE_PATTERNS };

struct moe_routing {
    uint64_t seed;
    enum moe_pattern pattern;
    int counts[MOE_TRIAL_MAX_RANKS]; /* of each rank's tokens */
    uint64_t probe; /* Unless this is zero, every rank's last token is one and the same. */
};

struct moe_trial {
    struct rank *rank;
    comm_t comm;
    comm_moe_t moe;
    comm_moe_config_t config;
    comm_moe_sizes_t sizes;
    int domains[MOE_TRIAL_MAX_RANKS]; /* the lowest rank of each rank's domain */

    /* A test may change these between the calls below. Both calls have every optional array. */
    struct moe_routing routing;
    comm_moe_dispatch_t dispatch;
    comm_moe_combine_t combine;
    float *scales;
};

/* These two are collective. */
struct moe_trial moe_trial_open(struct rank *rank, comm_t comm, comm_moe_config_t config);
void moe_trial_close(struct moe_trial *trial);

/* Draws a routing, in which some ranks have no tokens and some the most. */
struct moe_routing moe_trial_draw(const struct moe_trial *trial, uint64_t seed);

/* Each writes a call's inputs for the trial's routing. Tokens with another `salt` differ. */
void moe_trial_load_dispatch(struct moe_trial *trial, uint64_t salt);
void moe_trial_load_combine(struct moe_trial *trial);

/* Each is collective, and makes its call whole or in two phases. */
void moe_trial_dispatch(struct moe_trial *trial, bool is_split);
void moe_trial_combine(struct moe_trial *trial, bool is_split);

/* Each waits for the stream and counts the wrong values in a call's outputs. */
size_t moe_trial_wrong_rows(const struct moe_trial *trial, uint64_t salt);
size_t moe_trial_wrong_tokens(const struct moe_trial *trial);

/* Collective: draws a routing and a series of calls from `seed`, and checks each of them. */
void moe_trial_exercise(struct moe_trial *trial, uint64_t seed);

#endif
