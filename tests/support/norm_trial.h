/* Random tokens for comm_all_reduce_norm, with their right results. The reference follows the
 * manual's arithmetic one value at a time, and shares no code with the library. */
#ifndef TESTS_SUPPORT_NORM_TRIAL_H
#define TESTS_SUPPORT_NORM_TRIAL_H

#include "rank.h"

enum norm_array { SEND, RESIDUAL, WEIGHT, NEW_RESIDUAL, NORMED, SCALES, NORM_ARRAYS };

enum norm_placement {
    NORM_APART,
    NORM_IN_PLACE,          /* The residual is updated, and the normed rows replace send. */
    NORM_RESIDUAL_IN_SEND,  /* The new residual replaces send. */
    NORM_RESIDUAL_IN_PLACE, /* Only the residual is updated. */
    NORM_PLACEMENTS
};

struct norm_trial {
    size_t tokens, hidden;
    comm_type_t type;
    comm_type_t float8; /* zero for normed rows of `type` */
    bool per_token, lacks_residual;
    bool has_odd_rows; /* Some rows are zeros, tiny or huge, or have a NaN or an infinity. */
    uint64_t seed;
    size_t period; /* If this is not zero, the tokens repeat after so many. */

    /* These may differ between ranks. */
    enum norm_placement placement;
    int offset; /* of the buffers, in elements past an aligned address */

    /* norm_trial_load fills these in. */
    struct rank *rank;
    char *memory, *arrays[NORM_ARRAYS];
    char *loaded, *expected; /* copies of `memory`, before and after the call */
    size_t bytes;
};

static const float NORM_EPSILON = 1e-5F;

/* Writes inputs and poison into `memory`, and returns the bytes of it that the trial takes. */
size_t norm_trial_load(struct norm_trial *trial, struct rank *rank, char *memory);
void norm_trial_reload(const struct norm_trial *trial);
void norm_trial_free(struct norm_trial *trial);

/* Makes the call on `count` of the tokens. */
comm_result_t norm_trial_call(const struct norm_trial *trial, size_t first, size_t count,
                              comm_t comm);

/* Both wait for the stream, and check that nothing but the outputs has changed. */
void norm_trial_check(const struct norm_trial *trial);
void norm_trial_check_poisoned(const struct norm_trial *trial);

/* An element of an input, as `rank` has it. */
double norm_trial_input(const struct norm_trial *trial, enum norm_array array, int rank,
                        size_t token, size_t index);

#endif
