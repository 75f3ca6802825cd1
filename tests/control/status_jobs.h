/* The jobs that status_test.c asks about. They never end, and one rank may have a planted fault. */
#ifndef TESTS_CONTROL_STATUS_JOBS_H
#define TESTS_CONTROL_STATUS_JOBS_H

#include "support/job.h"
#include <stdatomic.h>

enum program {
    MESH,     /* tensor, data and pipeline groups */
    BUBBLES,  /* a pipeline with one batch, whose stages mostly wait */
    EXPERTS,  /* all-to-all, with loads that vary at random */
    SIGNALS,  /* the same through a window */
    RECOVERY, /* data parallel, after a loss and a shrink whose parent is kept */
    SEPARATE, /* groups of different speeds that never meet */
    PAIRS,    /* the same, as sends and receives of one communicator */
};

enum trouble {
    KILLED,
    STOPPED,
    SLOW,
    DISORDERED,
    THROTTLED,
    HEALTHY,
    ABSENT,
    CHECKPOINTED, /* The victim has once written a checkpoint, which is no fault. */
    MISSES_SHRINK,
    MISSES_INIT,
};

struct scene {
    enum program program;
    enum trouble fault;
    int tensor, data, stages; /* Outside a mesh, only their product and `tensor` count. */
    int victim;
    int seed;
    void (*watch)(struct rank *rank);
};

struct progress {
    atomic_bool is_ready; /* The fault has struck, or has had time to show. */
    char verdict[1024];
};

static inline int scene_ranks(const struct scene *scene) {
    return scene->tensor * scene->data * scene->stages;
}

/* Whether the job goes on in spite of its fault. */
static inline bool scene_goes_on(const struct scene *scene) {
    return scene->fault == SLOW || scene->fault == THROTTLED || scene->fault == HEALTHY ||
           scene->fault == CHECKPOINTED;
}

/* The rank's argument is the scene, and its shared memory the progress. */
void scene_run(struct rank *rank, comm_t world);

#endif
