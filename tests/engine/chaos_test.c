/* Random collectives, groups, graphs, streams, registrations, puts, splits, delays and faults. Each
 * run ends with right results, or with an error that names the victim. Runs on both engines.
 *
 * TEST_RUNS says how many runs, and TEST_SEED the seed of the first. With TEST_ALGO=hierarchical,
 * all run in stages, and with TEST_ALGO=nvls through the NVSwitch.
 * Runs beside other tests. */
#include "base/error.h"
#include "base/system.h"
#include "support/device.h"
#include "support/outcome.h"
#include "support/reference.h"
#include "support/window.h"
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { STEPS = 16, MAX_COMMS = 3, MAX_GROUP = 3, STREAMS = 3, BATCH_BYTES = 24 << 20 };
enum { ZERO_COPY_COUNT = 540000 }; /* of four bytes each; half as many still take the handshake */

enum { WINDOW_BYTES = 600000 };

enum fate { SPARED, SPARED_TOO, PAUSED, KILLED, EXITS, ABORTS, FATES };

struct script {
    uint64_t seed;
    enum fate fate;
    int victim, fatal_step;
};

struct tally {
    int64_t fault_ms;
    atomic_int errors;
};

/* Every rank draws the same numbers from `random`, whichever communicators it is in. */
struct player {
    struct batch *batch;
    uint64_t random;
    comm_t comms[MAX_COMMS];
    int comm_count;
    comm_stream_t streams[STREAMS];
    comm_registration_t registration; /* with the first communicator */
    struct test_window window;        /* the same */
};

static unsigned draw(uint64_t *random, unsigned bound) { return random_next(random) % bound; }

static void add_operation(struct player *player, comm_t comm, enum call last_call) {
    static const size_t scales[] = {4, 300, 5000, 40000};
    static const comm_type_t types[] = {COMM_INT8, COMM_UINT32, COMM_INT64, COMM_FLOAT32,
                                        COMM_BFLOAT16};
    uint64_t *random = &player->random, seed = random_next(random);
    enum call call = draw(random, last_call + 1);
    comm_type_t type = types[draw(random, 5)];
    comm_op_t op = draw(random, 2) ? COMM_SUM : COMM_MAX;
    size_t scale = scales[draw(random, 4)], count = draw(random, scale);
    if (!comm) return;
    int rank, nranks;
    CHECK_OK(comm_rank(comm, &rank));
    CHECK_OK(comm_count(comm, &nranks));
    if (call != CALL_SEND) {
        batch_add(player->batch, comm, trial_draw(call, type, op, count, seed, rank, nranks));
        return;
    }
    int shift = (int)(seed % nranks);
    batch_add(player->batch, comm,
              (struct trial){CALL_SEND, type, op, count, (rank + shift) % nranks, .seed = seed});
    batch_add(
        player->batch, comm,
        (struct trial){CALL_RECV, type, op, count, (rank + nranks - shift) % nranks, .seed = seed});
}

/* It fails once the communicator has. */
static void toggle_registration(struct player *player) {
    comm_registration_t old = player->registration;
    player->registration = NULL;
    if (old)
        (void)comm_deregister(player->comms[0], old);
    else
        (void)comm_register(player->comms[0], player->batch->buffer, BATCH_BYTES,
                            &player->registration);
}

/* Each rank picks streams and graphs by itself. */
static comm_result_t play_scattered(struct player *player, uint64_t own) {
    uint64_t *random = &player->random;
    int which = (int)draw(random, player->comm_count);
    for (int i = 0; i < MAX_GROUP; i++) add_operation(player, player->comms[which], CALL_SCATTER);
    enum call call = draw(random, CALL_COLLECTIVES);
    bool has_chunks = call == CALL_ALL_GATHER || call == CALL_REDUCE_SCATTER;
    int divisor = (has_chunks ? player->batch->rank->count : 1) * (draw(random, 2) ? 1 : 2);
    if (which == 0 && draw(random, 2))
        batch_draw(player->batch, player->comms[0], call, COMM_INT32, COMM_SUM,
                   ZERO_COPY_COUNT / divisor, random_next(random));
    batch_load(player->batch);
    return outcome_run_scattered(player->batch, player->streams, STREAMS, own).result;
}

/* The first such step makes the window. */
static comm_result_t play_puts(struct player *player, uint64_t own) {
    if (!player->window.window)
        COMM_TRY(
            test_window_add(&player->window, player->batch->rank, player->comms[0], WINDOW_BYTES));
    return test_window_rotate(&player->window, random_next(&player->random), draw(&own, 3) == 0);
}

static comm_result_t play_step(struct player *player) {
    uint64_t *random = &player->random;
    uint64_t own = random_at(random_next(random) + player->batch->rank->index);
    if (draw(&own, 4) == 0) system_sleep_us(draw(&own, 3000));
    if (draw(&own, player->registration ? 12 : 2) == 0) toggle_registration(player);
    if (draw(random, 5) == 0) return play_puts(player, own);
    if (draw(random, 4) == 0) return play_scattered(player, own);
    if (player->comm_count < MAX_COMMS && draw(random, 8) == 0)
        return comm_split(player->comms[0],
                          draw(&own, 6) ? (int)draw(&own, 2) : COMM_SPLIT_NO_COLOR,
                          (int)draw(&own, 4), &player->comms[player->comm_count++], NULL);
    for (unsigned left = draw(random, 2) ? 1 : MAX_GROUP; left > 0; left--)
        add_operation(player, player->comms[draw(random, player->comm_count)], CALL_SEND);
    batch_load(player->batch);
    return outcome_run(player->batch, /*replayed=*/draw(&own, 4) == 0).result;
}

static void *strike(void *argument) {
    const struct rank *rank = argument;
    const struct script *script = rank->argument;
    system_sleep_us((int64_t)(random_at(script->seed) % 3000));
    if (script->fate == PAUSED) {
        pid_t target = rank_process((script->victim + 1) % rank->count);
        kill(target, SIGSTOP);
        system_sleep_us((int64_t)(random_at(script->seed + 1) % 500000));
        kill(target, SIGCONT);
        return NULL;
    }
    outcome_mark_fault(rank);
    if (script->fate == EXITS) _exit(0);
    kill(getpid(), SIGKILL);
    return NULL;
}

static void play(struct rank *rank) {
    const struct script *script = rank->argument;
    struct player player = {batch_create(rank, BATCH_BYTES), script->seed, .comm_count = 1};
    CHECK_OK(comm_mem_alloc((void **)&player.batch->buffer, BATCH_BYTES));
    player.window.source = device_allocate(WINDOW_BYTES);
    for (int i = 0; i < STREAMS; i++) player.streams[i] = device_create_stream();
    comm_t world = player.comms[0] = rank_connect(rank, rank->count, NULL);
    bool is_victim = rank->index == script->victim && script->fate >= PAUSED, has_thread = false;
    pthread_t thread;
    comm_result_t result = COMM_SUCCESS;
    rank_barrier();
    for (int step = 0; step < STEPS && result == COMM_SUCCESS; step++) {
        if (is_victim && step == script->fatal_step && script->fate == ABORTS) {
            outcome_mark_fault(rank);
            result = COMM_ERROR_ABORTED;
            break;
        }
        if (is_victim && step == script->fatal_step)
            CHECK((has_thread = pthread_create(&thread, NULL, strike, rank) == 0));
        result = play_step(&player);
    }
    if (has_thread) pthread_join(thread, NULL);
    /* It needs the victim, so no run in which the victim falls can end well. */
    if (result == COMM_SUCCESS) result = outcome_of(player.batch, world, CALL_ALL_REDUCE, 1, 0);
    if (script->fate <= PAUSED) {
        CHECK_OK(result);
    } else if (!is_victim) {
        char name[32];
        snprintf(name, sizeof name, "rank %d %s", script->victim,
                 script->fate == ABORTS ? "aborted" : "died");
        CHECK(result != COMM_SUCCESS);
        outcome_await(rank, world, COMM_ERROR_REMOTE, name);
        ((struct tally *)rank->shared)->errors++;
    }
    for (int i = 0; i < player.comm_count; i++)
        CHECK_OK((result == COMM_SUCCESS ? comm_destroy : comm_abort)(player.comms[i]));
    CHECK_OK(comm_window_destroy(world, player.window.window));
    CHECK_OK(comm_mem_free(player.batch->buffer));
    batch_destroy(player.batch);
}

static void every_run_ends_with_right_results_or_a_named_error(void **state) {
    static const char *const algorithms[] = {
        "", "", "COMM_ALGO=ring", "COMM_ALGO=tree", "COMM_ALGO=hierarchical", "COMM_ALGO=nvls"};
    enum { NVLS = COUNT_OF(algorithms) - 1, STAGES = NVLS - 1 };
    if (!option_allows("TEST_MODE", "processes")) skip_because("faults need processes");
    long first = option_number("TEST_SEED", 1), failed = 0;
    long runs = option_number("TEST_RUNS", (long)option_scaled(12));
    for (long seed = first; seed < first + runs; seed++) {
        uint64_t random = random_at(seed);
        int nranks = 2 + (int)draw(&random, 5), hosts = 1 + (int)draw(&random, 3);
        struct script script = {.fate = draw(&random, FATES)};
        script.victim = (int)draw(&random, nranks);
        script.fatal_step = (int)draw(&random, STEPS);
        script.seed = random_next(&random);
        bool dies = script.fate == KILLED || script.fate == EXITS;
        int algorithm = (int)draw(&random, STAGES + 1);
        if (!option_allows("TEST_ALGO", "auto"))
            algorithm = option_allows("TEST_ALGO", "nvls") ? NVLS : STAGES;
        if (algorithm == NVLS && hosts < 3) hosts = 1;
        if (algorithm == STAGES || (algorithm == NVLS && hosts > 1)) {
            hosts = 2 + (int)draw(&random, 2);
            nranks = 2 * hosts;
            script.victim %= nranks;
        }
        char environment[64]; /* the report of a failed job shows it */
        snprintf(environment, sizeof environment, "TEST_SEED=%ld %s", seed, algorithms[algorithm]);
        job_run(&(struct job){play, &script, nranks, JOB_PROCESSES, hosts, environment,
                              .doomed = (uint64_t)dies << script.victim});
        int errors = ((struct tally *)job_shared())->errors;
        assert_int_equal(errors, script.fate > PAUSED ? nranks - 1 : 0);
        failed += errors > 0;
    }
    print_message("%ld runs: %ld with right results, %ld with the victim named\n", runs,
                  runs - failed, failed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_run_ends_with_right_results_or_a_named_error)};
    return RUN_TESTS(tests);
}
