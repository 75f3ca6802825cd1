/* The table of a communicator's ranks, by which messages name their hosts, processes and GPUs. */
#ifndef COMM_BASE_ROSTER_H
#define COMM_BASE_ROSTER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { NO_RANK = -1, LABEL_BYTES = 72, ACTOR_TEXT_BYTES = 144 };

/* Identifies a rank of the job across communicators: one process's use of one GPU. It is sent to
 * other ranks byte for byte. */
struct actor {
    uint64_t process; /* system_process_token */
    uint64_t gpu;     /* a hash of the GPU's UUID; zero on host memory */
    int32_t seat;     /* tells apart the identities of one process */
    int32_t job_rank, pid, device;
    char host[72];
};

/* Starts zeroed. The rest is valid once `actors` is set. */
struct roster {
    char label[LABEL_BYTES]; /* its name in quotes, or # and the start of its identity */
    uint64_t identity;       /* random, and the same on all ranks */
    int nranks;
    struct actor *_Atomic actors;
};

/* Gives NULL if the table is NULL or does not have that rank yet. */
const struct actor *roster_actor(const struct roster *roster, int rank);

/* Appends a legend for the ranks that `text` names as "rank N", unless it has one:
 *     [rank 1 of "tensor" is job rank 5 (node3, pid 4242, GPU 1)] */
void roster_explain(const struct roster *roster, char *text, size_t bytes);

/* Appends "job rank 5 (node3, pid 4242, GPU 1)". */
void actor_describe(const struct actor *actor, char *text, size_t bytes);

static inline bool actors_are_one(const struct actor *a, const struct actor *b) {
    return a->process == b->process && a->seat == b->seat;
}

/* Fills in the host, the process id, and the job rank, which is the launcher's or NO_RANK. */
struct actor actor_of_process(void);

#endif
