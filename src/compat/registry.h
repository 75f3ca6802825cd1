/* Remembers what each ncclWindow_t stands for, and gives it a place in its communicator's
 * directory. Any thread may make these calls, and all of them pass copies. */
#ifndef COMM_COMPAT_REGISTRY_H
#define COMM_COMPAT_REGISTRY_H

#include "comm.h"
#include "compat/nccl_device_types.h"

/* No communicator of libcomm's has more windows. */
enum { REGISTRY_WINDOWS = 1 << 16 };

/* A stride, in units of 4 GiB, is below this, as no GPU holds a larger allocation. */
enum { REGISTRY_STRIDES = 256 };

/* What kernels read about a communicator's windows. It fills a window of its own. */
struct directory {
    struct compat_table tables[REGISTRY_WINDOWS / COMPAT_TABLE_ENTRIES];
    struct compat_window windows[REGISTRY_WINDOWS];
    int distances[]; /* by stride, and then by rank */
};

/* Both are NULL until the communicator's first window. */
struct directory_place {
    comm_window_t window;
    struct directory *address; /* for kernels */
};

struct registered {
    struct compat_window *handle; /* It is the registration if there is no `window`. */
    comm_t comm;
    comm_window_t window;
    void *pointer;
    int rank, nranks, lsa_size;
    struct directory_place directory;
    int entry; /* its index in the directory's tables */
};

struct directory_place registry_directory(comm_t comm);

/* Sets the `handle` and the `entry` of one that has a `window`. */
comm_result_t registry_add(struct registered *registered);

/* A NULL `comm` stands for any. */
bool registry_find(comm_t comm, const struct compat_window *handle, struct registered *found);

void registry_remove(const struct registered *registered);

/* Forgets a communicator, whose end has freed its windows. */
void registry_forget(comm_t comm);

#endif
