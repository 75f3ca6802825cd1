/* The table of a communicator's ranks, by which messages name their hosts, processes and GPUs. */
#ifndef COMM_BASE_RANK_TABLE_H
#define COMM_BASE_RANK_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { NO_RANK = -1, LABEL_BYTES = 72, IDENTITY_TEXT_BYTES = 144 };

/* Identifies a rank of the job across communicators: one process's use of one GPU. It is sent to
 * other ranks byte for byte. */
struct rank_identity {
    uint64_t process;         /* system_process_token */
    uint64_t gpu;             /* a hash of the GPU's UUID; zero on host memory */
    int32_t index_in_process; /* tells apart the identities of one process */
    int32_t job_rank, pid, device;
    char host[72];
};

/* Starts zeroed. The rest is valid once `identities` is set. */
struct rank_table {
    char label[LABEL_BYTES]; /* its name in quotes, or # and the start of its hash */
    uint64_t comm_hash;      /* random, and the same on all ranks */
    int nranks;
    struct rank_identity *_Atomic identities;
};

/* Gives NULL if the table is NULL or does not have that rank yet. */
const struct rank_identity *rank_table_find(const struct rank_table *rank_table, int rank);

/* Appends a legend for the ranks that `text` names as "rank N", unless it has one:
 *     [rank 1 of "tensor" is job rank 5 (node3, pid 4242, GPU 1)] */
void rank_table_explain(const struct rank_table *rank_table, char *text, size_t bytes);

/* Appends "job rank 5 (node3, pid 4242, GPU 1)". */
void identity_describe(const struct rank_identity *identity, char *text, size_t bytes);

static inline bool identities_are_equal(const struct rank_identity *a,
                                        const struct rank_identity *b) {
    return a->process == b->process && a->index_in_process == b->index_in_process;
}

/* Fills in the host, the process id, and the job rank, which is the launcher's or NO_RANK. */
struct rank_identity identity_of_process(void);

#endif
