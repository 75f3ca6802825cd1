/* What a rank of a job can do: check, meet the other ranks, and join communicators.
 *
 * cmocka's assertions do not work in a rank; use CHECK. "Collective" means that every rank of the
 * job calls the function, so it is of no use once one has died. */
#ifndef TESTS_SUPPORT_RANK_H
#define TESTS_SUPPORT_RANK_H

#include "comm.h"
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct rank {
    int index, count;
    const void *argument; /* the job's argument */
    void *shared;         /* JOB_SHARED_BYTES that start zeroed and that all ranks see */
    int device;           /* the current GPU, index % the number of GPUs; or COMM_DEVICE_HOST */
    comm_stream_t stream; /* non-blocking; NULL on the host */
};

/* Each of these ends the whole job. */
__attribute__((format(printf, 3, 4), noreturn)) void rank_fail(const char *file, int line,
                                                               const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void rank_skip(const char *format, ...);

#define FAIL(...) rank_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK_THAT(condition, ...) ((condition) ? (void)0 : FAIL(__VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s is false", #condition)
#define CHECK_OK(call) CHECK_RESULT(call, COMM_SUCCESS, "")

/* Checks that the call gives `result`, and that comm_get_last_error(NULL) then contains `text`. */
#define CHECK_RESULT(call, result, text)                                                           \
    rank_check_result(__FILE__, __LINE__, #call, call, result, text)
void rank_check_result(const char *file, int line, const char *call, comm_result_t result,
                       comm_result_t expected, const char *text);

/* Says what this rank is doing, for the report of a failure, a crash or an overrun. */
__attribute__((format(printf, 1, 2))) void rank_note(const char *format, ...);

pid_t rank_process(int index);

/* Records a value for a key, and gives false if the previous rank recorded another. It does not
 * wait for other ranks. */
bool rank_agrees(uint64_t key, uint64_t value);

/* Collective: waits for all ranks. */
void rank_barrier(void);

/* Collective: changes every process's environment, as a job's `environment` does. */
void rank_set_environment(const struct rank *rank, const char *assignments);

/* Collective: rank 0 makes an id, and all get it. */
comm_unique_id_t rank_share_id(const struct rank *rank);

/* Runs `calls`, which may be NULL. With JOB_ONE_THREAD it is collective: the first thread of each
 * process runs those of all its ranks in one group. */
typedef void rank_calls_t(struct rank *rank, void *argument);
void rank_issue(struct rank *rank, rank_calls_t *calls, void *argument);

/* Collective: the first `nranks` ranks get a new communicator, the others NULL. `config` may be
 * NULL. */
comm_t rank_connect(struct rank *rank, int nranks, const comm_config_t *config);

/* Gives the result that comm_get_async_error reports. */
comm_result_t rank_state_of(comm_t comm);

/* Collective: destroys `comm`, which may be NULL, once every rank's stream is idle. */
void rank_leave(const struct rank *rank, comm_t comm);

#endif
