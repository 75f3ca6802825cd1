/* Passes settings to the libraries under test, through the environment. */
#ifndef BENCH_ENVIRONMENT_H
#define BENCH_ENVIRONMENT_H

#include "options.h"

/* The variables that were overridden, with their earlier values. It starts zeroed, and has room
 * for a variant's settings and its host id. */
struct overrides {
    int count;
    const char *names[MAX_SETTINGS + 1];
    char *values[MAX_SETTINGS + 1]; /* NULL for a variable that was unset */
};

void environment_override(struct overrides *overrides, const char *name, const char *value);

/* Whether NCCL reads the variable at every init. It reads most only once, when it first needs them.
 */
bool environment_is_read_again(const char *name);

/* Puts the earlier values back, and frees their copies. With `keep`, those that NCCL may read later
 * stay. */
void environment_end_overrides(struct overrides *overrides, bool keep);

/* Sets a variable unless the user has set it. */
void environment_set_default(const char *name, int value);

#endif
