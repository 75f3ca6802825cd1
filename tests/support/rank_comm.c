/* The part of rank.h that calls comm.h. */
#include "device.h"
#include "job_state.h"
#include <string.h>

void rank_check_result(const char *file, int line, const char *call, comm_result_t result,
                       comm_result_t expected, const char *text) {
    if (result == expected && !*text) return;
    const char *message = comm_get_last_error(NULL);
    if (result == expected && strstr(message, text)) return;
    rank_fail(file, line, "%s gave %d (%s) \"%s\", expected %d (%s) \"%s\"", call, result,
              comm_get_error_string(result), message, expected, comm_get_error_string(expected),
              text);
}

comm_unique_id_t rank_share_id(const struct rank *rank) {
    if (rank->index == 0) CHECK_OK(comm_get_unique_id(&job_state->id));
    rank_barrier();
    comm_unique_id_t id = job_state->id;
    rank_barrier();
    return id;
}

void rank_issue(struct rank *rank, rank_calls_t *calls, void *argument) {
    if (job_state->job.mode != JOB_ONE_THREAD) {
        if (calls) calls(rank, argument);
        return;
    }
    struct rank_state *own = &job_state->ranks[rank->index];
    own->calls = calls;
    own->calls_argument = argument;
    rank_barrier();
    if (own->leader == rank->index) {
        CHECK_OK(comm_group_start());
        for (int i = rank->index; i < rank->count; i++) {
            struct rank_state *other = &job_state->ranks[i];
            if (other->leader != rank->index || !other->calls) continue;
            device_select(&other->rank);
            other->calls(&other->rank, other->calls_argument);
        }
        device_select(rank);
        CHECK_OK(comm_group_end());
    }
    rank_barrier();
}

struct joining {
    comm_t comm;
    int nranks;
    comm_unique_id_t id;
    const comm_config_t *config;
};

static void join(struct rank *rank, void *argument) {
    struct joining *joining = argument;
    CHECK_OK(comm_init_rank_config(&joining->comm, joining->nranks, joining->id, rank->index,
                                   joining->config));
}

comm_t rank_connect(struct rank *rank, int nranks, const comm_config_t *config) {
    struct joining joining = {.nranks = nranks, .id = rank_share_id(rank), .config = config};
    rank_issue(rank, rank->index < nranks ? join : NULL, &joining);
    rank_delay();
    return joining.comm;
}

comm_result_t rank_state_of(comm_t comm) {
    comm_result_t state;
    CHECK_OK(comm_get_async_error(comm, &state));
    return state;
}

void rank_leave(const struct rank *rank, comm_t comm) {
    device_wait(rank->stream);
    rank_barrier();
    CHECK_OK(comm_destroy(comm));
    rank_barrier();
}
