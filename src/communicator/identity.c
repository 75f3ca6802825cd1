#include "communicator/identity.h"
#include "base/system.h"
#include "base/text.h"
#include "communicator/communicator.h"
#include "communicator/handle_table.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { MOST_IDENTITIES = 1024 };

struct identity_message {
    struct rank_identity identity;
    uint64_t comm_hash, clock_ns; /* only rank 0's values of these are used */
    int32_t unused_job_rank;      /* as in `known` */
};

/* The identities that this process has given out. It has one for each GPU, or several where ranks
 * of one communicator share a GPU; `turn` tells those apart. */
static struct {
    pthread_mutex_t lock;
    uint64_t process; /* which a fork changes */
    int count;
    int unused_job_rank; /* above all that the process has met; zero if it has met none */
    struct {
        int device, turn, job_rank;
    } at[MOST_IDENTITIES];
} known = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Finds the identity that the process has for this GPU and turn, or keeps `identity` as a new one.
 */
static void assign_index(struct rank_identity *identity, int turn) {
    pthread_mutex_lock(&known.lock);
    int index_in_process = 0;
    while (index_in_process < known.count &&
           (known.at[index_in_process].device != identity->device ||
            known.at[index_in_process].turn != turn))
        index_in_process++;
    if (index_in_process < known.count)
        identity->job_rank = known.at[index_in_process].job_rank;
    else if (index_in_process < MOST_IDENTITIES)
        known.at[known.count++] =
            (__typeof__(*known.at)){identity->device, turn, identity->job_rank};
    identity->index_in_process = index_in_process;
    pthread_mutex_unlock(&known.lock);
}

static void recall_identity(const struct comm *comm, struct identity_message *message) {
    pthread_mutex_lock(&known.lock);
    if (known.process != message->identity.process) known.count = known.unused_job_rank = 0;
    known.process = message->identity.process;
    message->unused_job_rank = known.unused_job_rank;
    if (comm->identity.process)
        message->identity.job_rank = comm->identity.job_rank;
    else if (known.count == 1 && known.at->device == message->identity.device)
        message->identity.job_rank = known.at->job_rank;
    pthread_mutex_unlock(&known.lock);
}

static void note_job_ranks(const struct comm *comm, const struct identity_message *messages) {
    pthread_mutex_lock(&known.lock);
    for (const struct identity_message *met = messages; met < messages + comm->nranks; met++)
        known.unused_job_rank = MAX(MAX(known.unused_job_rank, met->unused_job_rank),
                                    MIN(met->identity.job_rank, INT32_MAX - MAX_RANKS) + 1);
    pthread_mutex_unlock(&known.lock);
}

/* A rank that joins older ones must not take the number of a survivor, or of a rank that is lost.
 */
static int number_newcomer(const struct comm *comm, const struct identity_message *messages) {
    int unused = 0, launched = 0, earlier_newcomers = 0;
    for (int rank = 0; rank < comm->nranks; rank++) {
        unused = MAX(unused, messages[rank].unused_job_rank);
        launched = MAX(launched, MIN(messages[rank].identity.job_rank, INT32_MAX - MAX_RANKS) + 1);
        earlier_newcomers += rank < comm->rank && !messages[rank].unused_job_rank;
    }
    bool joins_older = unused && !messages[comm->rank].unused_job_rank;
    return joins_older ? MAX(comm->rank, MAX(unused, launched) + earlier_newcomers) : comm->rank;
}

/* A launcher's number is of no use where it has started one process for several ranks. */
static void find_own_identity(struct comm *comm, const struct identity_message *messages) {
    struct rank_identity *own = &comm->identity;
    *own = messages[comm->rank].identity;
    int turn = 0, namesakes = 0;
    for (int rank = 0; rank < comm->nranks; rank++) {
        const struct rank_identity *other = &messages[rank].identity;
        turn += rank < comm->rank && other->process == own->process && other->device == own->device;
        namesakes += other->job_rank == own->job_rank;
    }
    if (own->job_rank == NO_RANK || namesakes > 1) own->job_rank = number_newcomer(comm, messages);
    assign_index(own, turn);
}

static comm_result_t describe_self(const struct comm *comm, struct identity_message *message) {
    COMM_TRY(system_random(&message->comm_hash, sizeof message->comm_hash));
    message->identity = identity_of_process();
    message->identity.process = system_process_token();
    message->identity.device = comm->gpu.device;
    if (*comm->settings.host_id) {
        *message->identity.host = '\0';
        text_append_printable(message->identity.host, sizeof message->identity.host,
                              comm->settings.host_id);
    }
    recall_identity(comm, message);
    uint64_t uuid[2] = {0};
    if (comm->gpu.context) CUDA_TRY(device_uuid, uuid, comm->gpu.device);
    message->identity.gpu = comm->gpu.context ? (uuid[0] * 31 + uuid[1]) | 1ULL << 63 : 0;
    return COMM_SUCCESS;
}

/* Rank 0 reads its clock between the two gathers, and so between this rank's two readings. */
static comm_result_t exchange_messages(struct comm *comm, struct identity_message *messages) {
    struct identity_message *own = &messages[comm->rank];
    COMM_TRY(describe_self(comm, own));
    uint64_t before_ns = trace_clock_ns();
    COMM_TRY(bootstrap_all_gather(comm->peers, messages, sizeof *messages));
    if (!comm->identity.process) find_own_identity(comm, messages);
    own->identity = comm->identity;
    own->clock_ns = trace_clock_ns();
    COMM_TRY(bootstrap_all_gather(comm->peers, messages, sizeof *messages));
    uint64_t after_ns = trace_clock_ns(), first_ns = messages[0].clock_ns;
    if (comm->identity.index_in_process == 0 &&
        messages[0].identity.process != comm->identity.process)
        trace_move_clock((int64_t)(first_ns - MIN(MAX(first_ns, before_ns), after_ns)));
    return COMM_SUCCESS;
}

static comm_result_t fill_rank_table(struct comm *comm, const struct identity_message *messages) {
    struct rank_table *rank_table = &comm->rank_table;
    struct rank_identity *identities;
    COMM_TRY(SYSTEM_ALLOCATE(identities, comm->nranks));
    for (int rank = 0; rank < comm->nranks; rank++) {
        identities[rank] = messages[rank].identity;
        identities[rank].host[sizeof identities->host - 1] = '\0';
    }
    rank_table->comm_hash = messages[0].comm_hash;
    rank_table->nranks = comm->nranks;
    if (!*rank_table->label)
        snprintf(rank_table->label, sizeof rank_table->label, "#%04x",
                 (unsigned)(rank_table->comm_hash >> 48));
    rank_table->identities = identities;
    return COMM_SUCCESS;
}

/* A job's first communicator usually has all its ranks, and later ones only some. */
static void count_gpu_sharers(struct comm *comm, const struct identity_message *messages) {
    int sharers = 0;
    for (int rank = 0; comm->identity.gpu && rank < comm->nranks; rank++)
        sharers += messages[rank].identity.gpu == comm->identity.gpu;
    comm->own_sharers = sharers;
    comm_t handle, other;
    for (unsigned place = 0; sharers && (handle = handle_table_handle_at(place)); place++) {
        if (communicator_hold(handle, &other) != COMM_SUCCESS) continue;
        if (other->gpu.device == comm->gpu.device) sharers = MAX(sharers, other->own_sharers);
        communicator_drop(other);
    }
    comm->gpu_sharers = sharers;
}

comm_result_t identity_exchange(struct comm *comm) {
    struct identity_message *messages;
    COMM_TRY(SYSTEM_ALLOCATE(messages, comm->nranks));
    comm_result_t result = exchange_messages(comm, messages);
    if (result == COMM_SUCCESS) result = fill_rank_table(comm, messages);
    if (result == COMM_SUCCESS) note_job_ranks(comm, messages);
    if (result == COMM_SUCCESS) count_gpu_sharers(comm, messages);
    free(messages);
    return result;
}
