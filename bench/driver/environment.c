#include "environment.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void environment_override(struct overrides *overrides, const char *name, const char *value) {
    const char *earlier = getenv(name);
    overrides->names[overrides->count] = name;
    overrides->values[overrides->count++] = earlier ? strdup(earlier) : NULL;
    setenv(name, value, 1);
}

bool environment_is_read_again(const char *name) { return strcmp(name, "NCCL_PROTO") == 0; }

void environment_end_overrides(struct overrides *overrides, bool keep) {
    for (int i = overrides->count - 1; i >= 0; i--) {
        bool restores = !keep || environment_is_read_again(overrides->names[i]);
        if (restores && overrides->values[i]) setenv(overrides->names[i], overrides->values[i], 1);
        if (restores && !overrides->values[i]) unsetenv(overrides->names[i]);
        free(overrides->values[i]);
    }
}

void environment_set_default(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 0);
}
