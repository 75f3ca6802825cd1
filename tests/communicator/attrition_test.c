/* Seeded runs that kill one to three ranks, in operations, shrinks and grows, while the rest shrink
 * and take in a spare. TEST_RUNS says how many, and TEST_SEED the seed of the first.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/fault.h"
#include "support/outcome.h"
#include "support/reference.h"
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { MEMBERS = 7, SPARE = MEMBERS, MAX_ERAS = 64 };

/* A victim's clock starts when it reaches its moment. */
enum moment { AT_WORK, AT_SHRINK, AT_GROW, MOMENTS, SPARED = MOMENTS };

struct script {
    uint64_t seed;
    enum moment moments[MEMBERS];
    int delays_us[MEMBERS];
    uint64_t victims;
};

struct board {
    atomic_size_t finished[MEMBERS]; /* in the first era */
    atomic_uint dead;
    atomic_int invitations; /* each is written whole before it is counted */
    struct {
        comm_unique_id_t id;
        int nranks;
    } invitation[MAX_ERAS];
    atomic_int failed_shrinks, failed_grows;
};

struct life {
    struct rank *rank;
    struct batch *batch;
    comm_t comm;
    int era;          /* the shrinks that have led to `comm` */
    unsigned members; /* a bit for each of the job's ranks */
    bool is_armed;
};

static void *kill_on_time(void *argument) {
    const struct rank *rank = argument;
    system_sleep_us(((const struct script *)rank->argument)->delays_us[rank->index]);
    ((struct board *)rank->shared)->dead |= 1U << rank->index;
    kill(getpid(), SIGKILL);
    return NULL;
}

static void reach(struct life *life, enum moment moment) {
    const struct script *script = life->rank->argument;
    int index = life->rank->index;
    if (index == SPARE || life->is_armed || script->moments[index] != moment) return;
    life->is_armed = true;
    pthread_t killer;
    CHECK(pthread_create(&killer, NULL, kill_on_time, life->rank) == 0);
}

/* Every rank that gets a communicator in one era must get the same. */
static void enter_era(struct life *life, comm_t comm) {
    CHECK_OK(comm_abort(life->comm));
    life->comm = comm;
    life->era++;
    int rank, nranks;
    CHECK_OK(comm_rank(comm, &rank));
    CHECK_OK(comm_count(comm, &nranks));
    CHECK(life->era < MAX_ERAS && nranks == __builtin_popcount(life->members));
    CHECK(rank == __builtin_popcount(life->members & ((1U << life->rank->index) - 1)));
}

static void shrink(struct life *life) {
    struct board *board = life->rank->shared;
    reach(life, AT_SHRINK);
    comm_t child;
    comm_result_t result;
    while ((result = comm_shrink(life->comm, NULL, COMM_SHRINK_LOST, &child, NULL)) != COMM_SUCCESS)
        CHECK_THAT(result == COMM_ERROR_REMOTE && ++board->failed_shrinks < 4 * MEMBERS, "%d: %s",
                   result, comm_get_last_error(NULL));
    int lost[MEMBERS + 1], count;
    CHECK_OK(comm_lost_ranks(life->comm, lost, MEMBERS + 1, &count));
    unsigned before = life->members;
    for (int index = 0, rank = 0, i = 0; index <= SPARE && i < count; index++) {
        if (!(before >> index & 1) || rank++ != lost[i]) continue;
        CHECK_THAT(board->dead >> index & 1, "rank %d lives, but was left out", index);
        life->members &= ~(1U << index);
        i++;
    }
    size_t finished, least = SIZE_MAX;
    for (int index = 0; index < MEMBERS; index++)
        if (life->members >> index & 1) least = MIN(least, life->era ? 0 : board->finished[index]);
    CHECK_OK(comm_finished_count(life->comm, &finished));
    CHECK_THAT(finished == least, "%zu have finished on all, not %zu", least, finished);
    enter_era(life, child);
    CHECK_THAT(rank_agrees(~(uint64_t)life->era, life->members), "survivors disagree");
}

static bool grow(struct life *life, comm_t *grown) {
    struct board *board = life->rank->shared;
    int nranks = __builtin_popcount(life->members) + 1;
    reach(life, AT_GROW);
    if (life->rank->index == __builtin_ctz(life->members)) {
        __typeof__(board->invitation[0]) *invitation = &board->invitation[board->invitations];
        invitation->nranks = nranks;
        if (comm_get_grow_id(life->comm, &invitation->id) == COMM_SUCCESS) board->invitations++;
    }
    comm_result_t result = comm_grow(life->comm, nranks, NULL, grown, NULL);
    CHECK_THAT(rank_agrees(~(uint64_t)(MAX_ERAS + life->era), result == COMM_SUCCESS),
               "members disagree");
    if (result == COMM_SUCCESS) result = outcome_of(life->batch, *grown, CALL_ALL_GATHER, 1000, 0);
    CHECK_THAT(result == COMM_SUCCESS || result == COMM_ERROR_REMOTE, "%d: %s", result,
               comm_get_last_error(NULL));
    board->failed_grows += result != COMM_SUCCESS;
    return result == COMM_SUCCESS;
}

static void serve_as_member(struct life *life) {
    const struct script *script = life->rank->argument;
    reach(life, AT_WORK);
    for (uint64_t draw = script->seed;
         outcome_of(life->batch, life->comm, random_next(&draw) % CALL_COLLECTIVES,
                    1 + random_next(&draw) % 20000, 0) == COMM_SUCCESS;)
        ((struct board *)life->rank->shared)->finished[life->rank->index]++;
    for (bool is_done = false; !is_done;) {
        shrink(life);
        comm_t grown = NULL;
        /* With a victim among them, they go round again once it has died. */
        is_done = grow(life, &grown) && !(life->members & script->victims);
        CHECK_OK(is_done ? comm_destroy(grown) : comm_abort(grown));
        CHECK(is_done || life->members & script->victims);
        while (!is_done && rank_state_of(life->comm) == COMM_SUCCESS) system_sleep_us(1000);
    }
}

static void serve_as_spare(struct life *life) {
    const struct script *script = life->rank->argument;
    struct board *board = life->rank->shared;
    int final_count = MEMBERS + 1 - __builtin_popcountll(script->victims);
    for (int next = 0;; next++) {
        while (board->invitations <= next) system_sleep_us(1000);
        int nranks = board->invitation[next].nranks;
        comm_t comm;
        comm_result_t result =
            comm_init_rank(&comm, nranks, board->invitation[next].id, nranks - 1);
        if (result == COMM_SUCCESS)
            result = outcome_of(life->batch, comm, CALL_ALL_GATHER, 1000, 0);
        CHECK_THAT(result == COMM_SUCCESS || (result == COMM_ERROR_REMOTE && nranks > final_count),
                   "%d: %s", result, comm_get_last_error(NULL));
        CHECK_OK(comm_destroy(comm));
        if (nranks == final_count) return;
    }
}

static void live(struct rank *rank) {
    struct life life = {rank, batch_create(rank, 4 << 20), .members = (1U << MEMBERS) - 1};
    struct holdings before = holdings_at_start();
    life.comm = rank_connect(rank, MEMBERS, NULL);
    rank_barrier();
    (rank->index == SPARE ? serve_as_spare : serve_as_member)(&life);
    CHECK_OK(comm_destroy(life.comm));
    /* The rendezvous of an init that failed tells latecomers why for 10 s. */
    for (int i = 0; i < 1100 && holdings_now().threads > before.threads; i++)
        system_sleep_us(10000);
    holdings_check(before);
    batch_destroy(life.batch);
}

/* The first victim dies at work, or nobody would shrink. */
static struct script draw_script(uint64_t seed) {
    struct script script = {.seed = seed};
    uint64_t draw = random_at(seed);
    for (int index = 0; index < MEMBERS; index++) script.moments[index] = SPARED;
    for (int i = (int)(random_next(&draw) % 3); i >= 0; i--) {
        int index = (int)(random_next(&draw) % (random_next(&draw) % 2 ? 2 : MEMBERS));
        script.victims |= 1U << index;
        script.moments[index] = i == 0 ? AT_WORK : random_next(&draw) % MOMENTS;
        script.delays_us[index] = (int)(random_next(&draw) % (1000 << random_next(&draw) % 8));
    }
    return script;
}

static void survivors_agree_whenever_ranks_die(void **state) {
    long first = option_number("TEST_SEED", 1),
         runs = option_number("TEST_RUNS", option_scaled(15));
    int failed_shrinks = 0, failed_grows = 0;
    for (long seed = first; seed < first + runs; seed++) {
        struct script script = draw_script(seed);
        print_message("seed %ld\n", seed);
        job_run(&(struct job){live, &script, MEMBERS + 1, JOB_PROCESSES, 1 << seed % 3,
                              .doomed = script.victims});
        failed_shrinks += ((struct board *)job_shared())->failed_shrinks > 0;
        failed_grows += ((struct board *)job_shared())->failed_grows > 0;
    }
    print_message("%ld runs: a death spoiled a shrink in %d, and a grow in %d\n", runs,
                  failed_shrinks, failed_grows);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(survivors_agree_whenever_ranks_die)};
    return RUN_TESTS(tests);
}
