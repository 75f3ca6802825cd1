/* Calls the drop-in from a job's ranks. It holds its own copy of libcomm, so a test of it must not
 * use the harness's communicators. */
#ifndef TESTS_COMPAT_DROP_IN_H
#define TESTS_COMPAT_DROP_IN_H

#include "compat/nccl_api.h"
#include "support/job.h"
#include <string.h>

#define EXPECT(call, result, text) expect(__LINE__, call, result, text)
#define OK(call) EXPECT(call, COMM_SUCCESS, "")
#define EQUAL(array, ...)                                                                          \
    CHECK(memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})) == 0)

static inline void expect(int line, comm_result_t result, comm_result_t expected,
                          const char *text) {
    const char *message = ncclGetLastError(NULL);
    if (result != expected || !strstr(message, text))
        rank_fail(__FILE__, line, "got %d, not %d \"%s\": %s", result, expected, text, message);
}

/* As NCCL_CONFIG_INITIALIZER. */
static inline struct compat_config unset_config(void) {
    struct compat_config config;
    for (size_t at = 0; at < sizeof config; at += sizeof(int))
        memcpy((char *)&config + at, &(int){COMPAT_UNSET}, sizeof(int));
    config.header = (struct compat_header){sizeof config, COMPAT_MAGIC, COMPAT_VERSION};
    config.netName = config.commName = NULL;
    return config;
}

static inline comm_unique_id_t share_id(struct rank *rank) {
    comm_unique_id_t *id = rank->shared;
    rank_barrier();
    if (rank->index == 0) OK(ncclGetUniqueId(id));
    rank_barrier();
    return *id;
}

static inline comm_t join(struct rank *rank) {
    comm_t comm;
    OK(ncclCommInitRank(&comm, rank->count, share_id(rank), rank->index));
    return comm;
}

/* Collective. */
static inline void leave(comm_t comm) {
    rank_barrier();
    OK(ncclCommDestroy(comm));
}

static inline struct compat_window *register_window(comm_t comm, void *pointer, size_t bytes) {
    struct compat_window *window;
    OK(ncclCommWindowRegister(comm, pointer, bytes, &window, 1));
    CHECK(window);
    return window;
}

static inline int count_by_sum(comm_t comm) {
    int value = 1;
    OK(ncclAllReduce(&value, &value, 1, COMM_INT32, COMM_SUM, comm, NULL));
    return value;
}

static inline void run(void (*function)(struct rank *), int nranks, const char *environment) {
    job_run(&(struct job){
        .run = function, .nranks = nranks, .mode = JOB_PROCESSES, .environment = environment});
}

#endif
