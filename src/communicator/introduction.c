#include "communicator/introduction.h"
#include "base/system.h"
#include "base/text.h"
#include "communicator/directory.h"
#include "communicator/handle.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { MOST_SEATS = 1024 };

struct card {
    struct actor actor;
    uint64_t identity, clock_ns; /* only rank 0's values of these are used */
};

/* The identities that this process has given out. It has one for each GPU, or several where ranks
 * of one communicator share a GPU; `turn` tells those apart. */
static struct {
    pthread_mutex_t lock;
    uint64_t process; /* which a fork changes */
    int count;
    struct {
        int device, turn, job_rank;
    } at[MOST_SEATS];
} seats = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Finds the identity that the process has for this GPU and turn, or keeps `actor` as a new one. */
static void take_seat(struct actor *actor, int turn) {
    pthread_mutex_lock(&seats.lock);
    if (seats.process != actor->process) seats.count = 0;
    seats.process = actor->process;
    int seat = 0;
    while (seat < seats.count &&
           (seats.at[seat].device != actor->device || seats.at[seat].turn != turn))
        seat++;
    if (seat < seats.count)
        actor->job_rank = seats.at[seat].job_rank;
    else if (seat < MOST_SEATS)
        seats.at[seats.count++] = (__typeof__(*seats.at)){actor->device, turn, actor->job_rank};
    actor->seat = seat;
    pthread_mutex_unlock(&seats.lock);
}

/* A launcher's number is of no use where it has started one process for several ranks. */
static void find_own_actor(struct comm *comm, const struct card *cards) {
    struct actor *own = &comm->actor;
    *own = cards[comm->rank].actor;
    int turn = 0, namesakes = 0;
    for (int rank = 0; rank < comm->nranks; rank++) {
        const struct actor *other = &cards[rank].actor;
        turn += rank < comm->rank && other->process == own->process && other->device == own->device;
        namesakes += other->job_rank == own->job_rank;
    }
    if (own->job_rank == NO_RANK || namesakes > 1) own->job_rank = comm->rank;
    take_seat(own, turn);
}

static comm_result_t describe_self(const struct comm *comm, struct card *card) {
    COMM_TRY(system_random(&card->identity, sizeof card->identity));
    card->actor = actor_of_process();
    card->actor.process = system_process_token();
    card->actor.device = comm->gpu.device;
    if (*comm->settings.host_id) {
        *card->actor.host = '\0';
        text_append_printable(card->actor.host, sizeof card->actor.host, comm->settings.host_id);
    }
    uint64_t uuid[2] = {0};
    if (comm->gpu.context) CUDA_TRY(device_uuid, uuid, comm->gpu.device);
    card->actor.gpu = comm->gpu.context ? (uuid[0] * 31 + uuid[1]) | 1ULL << 63 : 0;
    return COMM_SUCCESS;
}

/* Rank 0 reads its clock between the two gathers, and so between this rank's two readings. */
static comm_result_t exchange_cards(struct comm *comm, struct card *cards) {
    struct card *own = &cards[comm->rank];
    COMM_TRY(describe_self(comm, own));
    uint64_t before_ns = trace_clock_ns();
    COMM_TRY(bootstrap_all_gather(comm->peers, cards, sizeof *cards));
    if (!comm->actor.process) find_own_actor(comm, cards);
    own->actor = comm->actor;
    own->clock_ns = trace_clock_ns();
    COMM_TRY(bootstrap_all_gather(comm->peers, cards, sizeof *cards));
    uint64_t after_ns = trace_clock_ns(), first_ns = cards[0].clock_ns;
    if (comm->actor.seat == 0 && cards[0].actor.process != comm->actor.process)
        trace_move_clock((int64_t)(first_ns - MIN(MAX(first_ns, before_ns), after_ns)));
    return COMM_SUCCESS;
}

static comm_result_t fill_roster(struct comm *comm, const struct card *cards) {
    struct roster *roster = &comm->roster;
    struct actor *actors;
    COMM_TRY(SYSTEM_ALLOCATE(actors, comm->nranks));
    for (int rank = 0; rank < comm->nranks; rank++) {
        actors[rank] = cards[rank].actor;
        actors[rank].host[sizeof actors->host - 1] = '\0';
    }
    roster->identity = cards[0].identity;
    roster->nranks = comm->nranks;
    if (!*roster->label)
        snprintf(roster->label, sizeof roster->label, "#%04x", (unsigned)(roster->identity >> 48));
    roster->actors = actors;
    return COMM_SUCCESS;
}

/* A job's first communicator usually has all its ranks, and later ones only some. */
static void count_gpu_sharers(struct comm *comm, const struct card *cards) {
    int sharers = 0;
    for (int rank = 0; comm->actor.gpu && rank < comm->nranks; rank++)
        sharers += cards[rank].actor.gpu == comm->actor.gpu;
    comm->own_sharers = sharers;
    comm_t handle, other;
    for (unsigned place = 0; sharers && (handle = directory_handle_at(place)); place++) {
        if (communicator_hold(handle, &other) != COMM_SUCCESS) continue;
        if (other->gpu.device == comm->gpu.device) sharers = MAX(sharers, other->own_sharers);
        communicator_drop(other);
    }
    comm->gpu_sharers = sharers;
}

comm_result_t introduction_run(struct comm *comm) {
    struct card *cards;
    COMM_TRY(SYSTEM_ALLOCATE(cards, comm->nranks));
    comm_result_t result = exchange_cards(comm, cards);
    if (result == COMM_SUCCESS) result = fill_roster(comm, cards);
    if (result == COMM_SUCCESS) count_gpu_sharers(comm, cards);
    free(cards);
    return result;
}
