#include "status_jobs.h"
#include "base/system.h"
#include <linux/tcp.h>
#include <netinet/in.h>
#include <signal.h>
#include <unistd.h>

enum { WORK_US = 60000, FAULT_STEP = 3, SETTLED_STEP = 70, BULK = 1 << 16 };

/* The sockets that have sent the most, which are those to the next rank of the data group. */
static void throttle_link(void) {
    for (int file = 0; file < 1024; file++) {
        struct tcp_info info = {0};
        getsockopt(file, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        if (info.tcpi_bytes_acked > BULK)
            CHECK(setsockopt(file, SOL_SOCKET, SO_MAX_PACING_RATE, &(int){5 << 20}, 4) == 0);
    }
}

/* A job ends by being killed, which fails the calls of the ranks that are killed last. */
static void go_on_after(comm_result_t result) {
    if (result != COMM_SUCCESS) pause();
}

static comm_t split(comm_t world, int color, const char *name) {
    comm_config_t config = COMM_CONFIG_INIT;
    config.name = name;
    comm_t child;
    CHECK_OK(comm_split(world, color, 0, &child, &config));
    return child;
}

static void sum(comm_t comm, size_t count) {
    static float values[BULK];
    go_on_after(comm_all_reduce(values, values, count, COMM_FLOAT32, COMM_SUM, comm, NULL));
}

/* Each stage works on the next step's batch while the one after it has this step's. */
static void run_mesh(struct rank *rank, comm_t world) {
    const struct scene *scene = rank->argument;
    struct progress *progress = rank->shared;
    int width = scene->tensor * scene->data, stage = rank->index / width, token = 0;
    comm_t tensor = split(world, rank->index / scene->tensor, "tensor \"\\\033[2J\n%s");
    comm_t data = split(world, stage * width + rank->index % scene->tensor, "data");
    comm_t pipeline = split(world, rank->index % width, "pipeline");
    for (int step = 0;; step++) {
        enum trouble fault =
            rank->index == scene->victim && step >= FAULT_STEP ? scene->fault : HEALTHY;
        if (rank->index == scene->victim &&
            step == (scene_goes_on(scene) ? SETTLED_STEP : FAULT_STEP))
            progress->is_ready = true;
        if (fault == KILLED || fault == STOPPED) raise(fault == KILLED ? SIGKILL : SIGSTOP);
        if (fault == ABSENT) pause();
        if (fault == THROTTLED && step == FAULT_STEP) throttle_link();
        system_sleep_us(WORK_US + (fault == SLOW) * WORK_US / 10);
        comm_group_start();
        if (stage > 0) comm_recv(&token, 1, COMM_INT32, stage - 1, pipeline, NULL);
        if (stage + 1 < scene->stages) comm_send(&step, 1, COMM_INT32, stage + 1, pipeline, NULL);
        go_on_after(comm_group_end());
        if (fault == DISORDERED) sum(data, BULK);
        sum(tensor, 64);
        sum(data, BULK);
        sum(world, 1);
    }
}

/* ---- The other programs ---- */

enum { STAGE_US = 250000, SHORT_WORK_US = 20000, FAULT_MS = 1000, SETTLED_MS = 4000, TOKENS = 16 };

struct worker {
    const struct scene *scene;
    struct progress *progress;
    int index, nranks;
    unsigned random;
    int64_t ready_ms, fault_ms;
};

/* A checkpoint and an absence begin at a step's start, and a slow rank takes twice as long. */
static void work(struct worker *worker, long us, bool starts_step) {
    const struct scene *scene = worker->scene;
    enum trouble fault = worker->index == scene->victim ? scene->fault : HEALTHY;
    bool strikes = starts_step && system_now_ms() >= worker->fault_ms;
    if (strikes && fault == CHECKPOINTED) {
        system_sleep_us(1000L * (1200 + rand_r(&worker->random) % 2000));
        worker->ready_ms = system_now_ms() + rand_r(&worker->random) % 2000;
        worker->fault_ms = INT64_MAX;
    }
    if (strikes && fault == ABSENT) {
        worker->progress->is_ready = true;
        pause();
    }
    if (worker->index == scene->victim && system_now_ms() >= worker->ready_ms)
        worker->progress->is_ready = true;
    system_sleep_us(fault == SLOW ? 2 * us : us);
}

static void run_bubbles(struct worker *worker, comm_t world) {
    int token = 0;
    long us = worker->scene->fault == SLOW ? SHORT_WORK_US / 2 : STAGE_US;
    for (int direction = 1;; direction = -direction) {
        int before = worker->index - direction, after = worker->index + direction;
        if (before >= 0 && before < worker->nranks)
            go_on_after(comm_recv(&token, 1, COMM_INT32, before, world, NULL));
        work(worker, us, direction == 1);
        if (after >= 0 && after < worker->nranks)
            go_on_after(comm_send(&token, 1, COMM_INT32, after, world, NULL));
    }
}

static void exchange_signals(const struct worker *worker, comm_t world) {
    go_on_after(comm_group_start());
    for (int peer = 0; peer < worker->nranks; peer++) {
        if (peer == worker->index) continue;
        go_on_after(comm_signal(peer, 0, world, NULL));
        go_on_after(comm_wait_signal(peer, 0, 1, world, NULL));
    }
    go_on_after(comm_group_end());
}

/* An expert's load is between a half and one and a half times the mean. */
static void run_experts(struct worker *worker, comm_t world) {
    static int tokens[2][JOB_MAX_RANKS * TOKENS];
    comm_window_t window = NULL;
    if (worker->scene->program == SIGNALS) CHECK_OK(comm_window_create(world, NULL, 4096, &window));
    for (;;) {
        work(worker, SHORT_WORK_US / 2 + rand_r(&worker->random) % SHORT_WORK_US, true);
        if (window)
            exchange_signals(worker, world);
        else
            go_on_after(comm_all_to_all(tokens[0], tokens[1], TOKENS, COMM_INT32, world, NULL));
    }
}

static void run_steps(struct worker *worker, comm_t comm, long us) {
    for (;;) {
        work(worker, us, true);
        sum(comm, 64);
    }
}

static void miss_call(const struct worker *worker, enum trouble call) {
    if (worker->index != worker->scene->victim || worker->scene->fault != call) return;
    worker->progress->is_ready = true;
    pause();
}

/* The rank that dies is not the victim, nor the one that is asked. */
static void run_recovery(struct worker *worker, comm_t world) {
    const struct scene *scene = worker->scene;
    comm_t sibling = split(world, 0, "left over"), comm;
    sum(sibling, 1);
    if (worker->index == (scene->victim == 2 ? 3 : 2)) raise(SIGKILL);
    int value = 0, rank, nranks;
    CHECK(comm_all_reduce(&value, &value, 1, COMM_INT32, COMM_SUM, world, NULL) != COMM_SUCCESS);
    miss_call(worker, MISSES_SHRINK);
    go_on_after(comm_shrink(world, NULL, COMM_SHRINK_LOST, &comm, NULL));
    CHECK_OK(comm_rank(comm, &rank));
    CHECK_OK(comm_count(comm, &nranks));
    comm_unique_id_t id;
    if (rank == 0) CHECK_OK(comm_get_unique_id(&id));
    CHECK_OK(comm_broadcast(&id, &id, sizeof id, COMM_UINT8, 0, comm, NULL));
    miss_call(worker, MISSES_INIT);
    go_on_after(comm_init_rank(&comm, nranks, id, rank));
    int64_t spent_ms = system_now_ms() - worker->fault_ms + FAULT_MS;
    worker->fault_ms += spent_ms;
    if (worker->ready_ms != INT64_MAX) worker->ready_ms += spent_ms;
    run_steps(worker, comm, SHORT_WORK_US);
}

/* In every other pair both ranks work at once, and in the rest they take turns. */
static void run_pairs(struct worker *worker, comm_t world) {
    int tokens[2] = {0}, peer = worker->index ^ 1;
    bool takes_turns = worker->index / 2 % 2;
    if (takes_turns && peer < worker->index)
        go_on_after(comm_recv(tokens, 1, COMM_INT32, peer, world, NULL));
    for (;;) {
        work(worker, SHORT_WORK_US, true);
        go_on_after(comm_group_start());
        go_on_after(comm_send(tokens, 1, COMM_INT32, peer, world, NULL));
        go_on_after(comm_recv(tokens + 1, 1, COMM_INT32, peer, world, NULL));
        go_on_after(comm_group_end());
    }
}

void scene_run(struct rank *rank, comm_t world) {
    const struct scene *scene = rank->argument;
    struct worker worker = {scene,
                            rank->shared,
                            rank->index,
                            scene_ranks(scene),
                            scene->seed * JOB_MAX_RANKS + rank->index,
                            INT64_MAX,
                            system_now_ms() + FAULT_MS};
    /* A healthy pipeline is asked at any moment, in its first bubbles too. */
    bool has_bubbles = scene->program == BUBBLES && scene->fault == HEALTHY;
    if (scene_goes_on(scene) && scene->fault != CHECKPOINTED)
        worker.ready_ms =
            system_now_ms() + (has_bubbles ? rand_r(&worker.random) % 6000 : SETTLED_MS);
    int group = rank->index / scene->tensor;
    switch (scene->program) {
    case MESH: run_mesh(rank, world); break;
    case BUBBLES: run_bubbles(&worker, world); break;
    case EXPERTS:
    case SIGNALS: run_experts(&worker, world); break;
    case RECOVERY: run_recovery(&worker, world); break;
    case SEPARATE:
        run_steps(&worker, split(world, group, "separate"), SHORT_WORK_US * (1L + group % 3));
        break;
    case PAIRS: run_pairs(&worker, world); break;
    }
}
