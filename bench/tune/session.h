/* What the steps of comm-tune share. Every worker has its own, and all hold the same figures. */
#ifndef BENCH_TUNE_SESSION_H
#define BENCH_TUNE_SESSION_H

#include "../driver/library.h"
#include "internals.h"

enum { MAX_CHECKS = 64, MAX_COMPARISONS = 32, CHECK_NAME_BYTES = 128 };

struct check {
    char name[CHECK_NAME_BYTES];
    uint64_t wrong;
};

/* The columns are the command line's, followed by libcomm with the new file. */
struct comparison {
    enum collective collective;
    size_t bytes;
    double time_us[MAX_VARIANTS + 1]; /* zero for one that did not run */
};

struct session {
    struct worker *worker;
    struct contender *contenders; /* The first is libcomm on all ranks, with no tuning file. */
    bool reports;                 /* Only the first worker does. */
    enum launch launch;
    unsigned collectives;
    size_t largest_bytes;
    char device[DEVICE_TEXT_BYTES];

    uint64_t wrong;
    struct check checks[MAX_CHECKS];
    struct health health; /* It has the ranks from the start, and the links once they are timed. */
    struct layout layouts[MAX_LAYOUTS];
    struct comparison comparisons[MAX_COMPARISONS];
    int check_count, layout_count, comparison_count;
    const char *written_path; /* NULL until the file is written */
};

static inline comm_t session_world(const struct session *session) {
    return session->contenders->handles[0];
}

#endif
