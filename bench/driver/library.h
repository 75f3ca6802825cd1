/* The interface of everything that can be timed: libcomm, other libraries, and the bare limits of
 * the hardware. */
#ifndef BENCH_LIBRARY_H
#define BENCH_LIBRARY_H

#include "introspect.h"
#include "worker.h"

/* A variant as one worker runs it. */
struct contender {
    const struct variant *variant;
    struct worker *worker;
    int first_rank; /* in its communicator, which may have fewer ranks than the run */
    void *handles[MAX_LOCAL_RANKS]; /* the library's own state for each local rank */
    struct buffers buffers[MAX_LOCAL_RANKS], registrations[MAX_LOCAL_RANKS];
    char version[64];
    double init_ms, first_call_ms, gpu_mib;
};

/* Every worker calls these together. A failure ends the run. Only `open` and `issue` must be set.
 */
struct library {
    const char *name;
    bool is_limit;             /* its output means nothing, and is not checked */
    bool keeps_environment;    /* it may read its settings at any time */
    const char *host_variable; /* the variable that puts a process on an emulated host */

    /* One thread of each process calls `load`, untimed, with the variant's settings in the
     * environment. */
    void (*load)(struct contender *);
    void (*open)(struct contender *);
    void (*close)(struct contender *);
    void (*register_buffers)(struct contender *); /* replaces `buffers` with ones of its own */
    void (*release_buffers)(struct contender *);
    bool (*supports)(const struct call *);
    void (*issue)(struct contender *, const struct call *calls); /* one for each local rank */
    void (*check_health)(struct contender *);
    struct prediction (*predict)(const struct contender *, const struct call *);
};

extern const struct library library_comm, library_nccl, library_mpi;
extern const struct library library_empty, library_zero_copy, library_pcie;

#endif
