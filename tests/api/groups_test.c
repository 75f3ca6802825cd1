/* Sends, receives, the collectives made of them, groups and created operators, over each kind of
 * link. Runs on both engines.
 * Runs beside other tests. */
#include "base/types.h"
#include "collectives/partition.h"
#include "support/batch.h"
#include "support/device.h"
#include "support/job.h"
#include "support/reference.h"
#include <stdlib.h>

enum { BATCH_BYTES = 40 << 20 };

/* More than a link holds, with the two thread blocks that these tests allow. */
static size_t flood_bytes(void) { return option_share(4500001); }

/* The message has the same data at both of its ends. */
static void add_transfer(struct batch *batch, comm_t comm, enum call call, int peer, size_t bytes,
                         uint64_t number) {
    const struct rank *rank = batch->rank;
    comm_type_t type = number % TYPE_COUNT;
    struct trial trial =
        trial_draw(call, type, COMM_SUM, bytes / type_bytes(type), number, rank->index, 1);
    trial.root = (peer + rank->count) % rank->count;
    trial.in_place = false;
    batch_add(batch, comm, trial);
}

static void chunks_go_to_all_to_one_and_from_one(struct batch *batch, comm_t comm) {
    const size_t sizes[] = {0, 8, 1000, 70001, flood_bytes() / 8};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        for (enum call call = CALL_ALL_TO_ALL; call <= CALL_SCATTER; call++) {
            comm_type_t type = (3 * i + call) % TYPE_COUNT;
            batch_draw(batch, comm, call, type, COMM_SUM, sizes[i] / type_bytes(type),
                       10 * i + call);
        }
        batch_run(batch);
    }
}

/* No group: each rank receives from the one before, then sends to the next. */
static void lone_transfers_pair_up_in_order(struct batch *batch, comm_t comm) {
    int index = batch->rank->index;
    const size_t sizes[] = {24, 0, flood_bytes(), 8, 8, 40000};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        if (index > 0) add_transfer(batch, comm, CALL_RECV, index - 1, sizes[i], i);
        if (index + 1 < batch->rank->count)
            add_transfer(batch, comm, CALL_SEND, index + 1, sizes[i], i);
    }
    batch_run(batch);
}

/* Each rank waits for all its sends to end before it posts a receive. */
static void small_sends_end_before_they_are_received(struct batch *batch, comm_t comm) {
    const struct rank *rank = batch->rank;
    for (int round = 0; round < 3 && rank->count > 1; round++) {
        for (int i = 0; i < 2 * SMALL_SENDS; i++)
            add_transfer(batch, comm, i < SMALL_SENDS ? CALL_SEND : CALL_RECV,
                         rank->index + (i < SMALL_SENDS ? 1 : -1),
                         round == 1 ? 8 : SMALL_SEND_BYTES, 70 + i % SMALL_SENDS);
        batch_load(batch);
        for (int i = 0; i < batch->count; i++) {
            CHECK_OK(trial_call(&batch->trials[i], rank->stream));
            device_wait(rank->stream);
            if (i == SMALL_SENDS - 1) rank_barrier();
        }
        batch_check(batch);
        batch_clear(batch);
        rank_barrier();
    }
}

static void small_sends_need_no_receiver(struct rank *rank) {
    struct batch *batch = batch_create(rank, MIB);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    SCENARIO(small_sends_end_before_they_are_received, batch, comm);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* Run one after the other, each of these orders would deadlock. */
static void grouped_transfers_progress_together(struct batch *batch, comm_t comm) {
    int index = batch->rank->index;
    for (int round = 0; round < 2; round++) {
        for (int half = 0; half < 2; half++) {
            bool sends = half == round;
            for (int way = -1; way <= 1; way += 2)
                add_transfer(batch, comm, sends ? CALL_SEND : CALL_RECV,
                             sends ? index + way : index - way, flood_bytes(), 20 + round + way);
        }
        batch_run_grouped(batch);
    }
}

/* More than fits in one launch, to every peer and to the own rank, receives in another order. */
static void many_uneven_transfers_share_a_group(struct batch *batch, comm_t comm) {
    int index = batch->rank->index, count = batch->rank->count;
    int each = (int)option_share(40) + 1;
    for (int i = 0; i < each * count; i++) {
        uint64_t message = random_at(index * 1000 + i % count * 100 + i / count);
        add_transfer(batch, comm, CALL_SEND, i % count, message % 7 ? message % 5000 : 0, message);
    }
    for (int i = 0; i < each * count; i++) {
        int peer = count - 1 - i / each;
        uint64_t message = random_at(peer * 1000 + index * 100 + i % each);
        add_transfer(batch, comm, CALL_RECV, peer, message % 7 ? message % 5000 : 0, message);
    }
    batch_run_grouped(batch);
}

static void many_small_collectives_share_a_group(struct batch *batch, comm_t comm) {
    for (uint64_t i = 0; i < option_share(300); i++) {
        uint64_t draw = random_at(i + 1);
        /* Runs of one sort, which can share a launch, between changes of every sort. */
        uint64_t sort = i % 100 < 70 ? random_at(i / 100) : draw;
        batch_draw(batch, comm, sort % CALL_COLLECTIVES, (sort >> 8) % TYPE_COUNT,
                   (sort >> 16) % (COMM_AVG + 1), (draw >> 24) % 50, 1000 + i);
    }
    batch_run_grouped(batch);
}

/* Ranks need not agree on where their transfers stand among the five collectives. */
static void transfers_and_collectives_mix(struct batch *batch, comm_t comm) {
    int index = batch->rank->index;
    add_transfer(batch, comm, index % 2 ? CALL_SEND : CALL_RECV, index + (index % 2 ? 1 : -1),
                 flood_bytes(), 30);
    for (enum call call = 0; (int)call < CALL_COLLECTIVES; call++)
        batch_draw(batch, comm, call, COMM_BFLOAT16, COMM_SUM, 999 << call % 4, 40 + call);
    add_transfer(batch, comm, index % 2 ? CALL_RECV : CALL_SEND, index + (index % 2 ? -1 : 1),
                 flood_bytes(), 30);
    for (enum call call = CALL_ALL_TO_ALL; call <= CALL_SCATTER; call++)
        batch_draw(batch, comm, call, COMM_FLOAT64, COMM_SUM, 333, 40 + call);
    batch_run_grouped(batch);
}

static void only_the_outermost_end_starts_a_group(struct batch *batch, comm_t comm) {
    CHECK_OK(comm_group_start());
    CHECK_OK(comm_group_end());

    struct trial *trial = batch_draw(batch, comm, CALL_ALL_REDUCE, COMM_INT32, COMM_SUM, 100, 50);
    batch_load(batch);
    for (int depth = 0; depth < 3; depth++) CHECK_OK(comm_group_start());
    CHECK_OK(trial_call(trial, batch->rank->stream));
    for (int depth = 3; depth > 1; depth--) CHECK_OK(comm_group_end());
    rank_barrier();
    batch_check_untouched(batch);
    CHECK_OK(comm_group_end());
    batch_check(batch);
    batch_clear(batch);
}

static void grouped_collectives_keep_their_order(struct batch *batch, comm_t comm) {
    enum { COUNT = 3, STEPS = 5 };
    struct rank *rank = batch->rank;
    int32_t values[COUNT] = {1, 2, 3}, *data = (int32_t *)batch->buffer, factor = 1;
    device_write(rank, data, values, sizeof values);
    CHECK_OK(comm_group_start());
    for (int step = 0; step < STEPS; step++, data += COUNT, factor *= rank->count)
        CHECK_OK(
            comm_all_reduce(data, data + COUNT, COUNT, COMM_INT32, COMM_SUM, comm, rank->stream));
    CHECK_OK(comm_group_end());
    device_read(rank, values, data, sizeof values);
    for (int i = 0; i < COUNT; i++) CHECK(values[i] == (i + 1) * factor);
}

/* Host scalars are copied at once, the others read late; the operator is freed before it runs. */
static void premultiplied_sums_use_each_ranks_scalar(struct batch *batch, comm_t comm) {
    struct rank *rank = batch->rank;
    uint64_t scalars[TYPE_COUNT] = {0}, *late = (uint64_t *)(batch->buffer + BATCH_BYTES / 2);
    comm_op_t ops[TYPE_COUNT];
    device_write(rank, late, scalars, sizeof scalars);
    for (int round = 0; round < 2; round++) {
        for (comm_type_t type = 0; type < (int)TYPE_COUNT; type++) {
            uint64_t scalar = scalars[type] = trial_scalar(type, rank->index);
            bool on_host = (type + round + rank->index) % 2;
            CHECK_OK(comm_op_create_premul_sum(&ops[type], on_host ? &scalar : late + type, type,
                                               on_host ? COMM_MEMORY_HOST : COMM_MEMORY_GPU, comm));
            for (enum call call = 0; (int)call < CALL_REDUCTIONS; call++)
                batch_draw(batch, comm, call, type, ops[type], round ? 77 : option_share(9001),
                           100 * type + call);
        }
        device_write(rank, late, scalars, sizeof scalars);
        batch_load(batch);
        CHECK_OK(comm_group_start());
        batch_issue(batch);
        for (int i = 0; i < TYPE_COUNT; i++) CHECK_OK(comm_op_destroy(ops[i], comm));
        CHECK_OK(comm_group_end());
        batch_check(batch);
        batch_clear(batch);
    }
}

/* Odd ranks name the communicators in the opposite order. */
static void a_group_spans_communicators(struct batch *batch, const comm_t *comms,
                                        comm_stream_t second_stream) {
    struct rank *rank = batch->rank;
    for (int i = 0; i < 2; i++) {
        int which = (i + rank->index) % 2;
        batch_draw(batch, comms[which], CALL_ALL_REDUCE, COMM_FLOAT32, COMM_SUM, flood_bytes() / 4,
                   60 + which);
        batch_draw(batch, comms[which], CALL_ALL_TO_ALL, COMM_INT64, COMM_SUM, 500, 62 + which);
    }
    comm_stream_t streams[] = {rank->stream, second_stream};
    batch_load(batch);
    CHECK_OK(comm_group_start());
    for (const struct trial *trial = batch->trials; trial < batch->trials + batch->count; trial++)
        CHECK_OK(trial_call(trial, streams[trial->comm != comms[0]]));
    CHECK_OK(comm_group_end());
    device_wait(streams[1]);
    batch_check(batch);
    batch_clear(batch);
}

static void groups_and_transfers_work(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    batch->delays = true;
    rank_set_environment(rank, rank->argument ? rank->argument : "COMM_MAX_BLOCKS=2");
    comm_t comm = rank_connect(rank, rank->count, NULL);
    SCENARIO(chunks_go_to_all_to_one_and_from_one, batch, comm);
    SCENARIO(lone_transfers_pair_up_in_order, batch, comm);
    SCENARIO(grouped_transfers_progress_together, batch, comm);
    SCENARIO(many_uneven_transfers_share_a_group, batch, comm);
    SCENARIO(many_small_collectives_share_a_group, batch, comm);
    SCENARIO(small_sends_end_before_they_are_received, batch, comm);
    SCENARIO(transfers_and_collectives_mix, batch, comm);
    SCENARIO(only_the_outermost_end_starts_a_group, batch, comm);
    SCENARIO(grouped_collectives_keep_their_order, batch, comm);
    SCENARIO(premultiplied_sums_use_each_ranks_scalar, batch, comm);
    comm_t comms[] = {comm, rank_connect(rank, rank->count, NULL)};
    comm_stream_t second_stream = device_create_stream();
    SCENARIO(a_group_spans_communicators, batch, comms, second_stream);
    SCENARIO(a_group_spans_communicators, batch, comms, rank->stream);
    rank_leave(rank, comms[1]);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void narrow_the_links(int rank, const void *argument) {
    partition_transfer_limits = (struct transfer_limits){128 * 1024, 30000};
}

static void one_thread_exchanges_for_all_ranks(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    SCENARIO(chunks_go_to_all_to_one_and_from_one, batch, comm);
    SCENARIO(lone_transfers_pair_up_in_order, batch, comm);
    SCENARIO(grouped_transfers_progress_together, batch, comm);
    SCENARIO(many_uneven_transfers_share_a_group, batch, comm);
    SCENARIO(transfers_and_collectives_mix, batch, comm);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

/* Large collectives begin to look for registered buffers at the same call on every rank. */
static void a_refused_group_leaves_ranks_in_step(struct rank *rank) {
    enum { COUNT = 1 << 18 };
    comm_config_t config = {.size = sizeof config, .memory = COMM_MEMORY_HOST, .reproducible = 1};
    comm_t comm = rank_connect(rank, rank->count, &config);
    int *data = calloc(COUNT, sizeof *data);
    CHECK(data != NULL);
    if (rank->index == 0) {
        CHECK_OK(comm_group_start());
        CHECK_OK(comm_all_reduce(data, data, COUNT, COMM_INT32, COMM_SUM, comm, NULL));
        CHECK_OK(comm_send(data, 1, COMM_INT32, 0, comm, NULL));
        CHECK_RESULT(comm_group_end(), COMM_ERROR_USAGE, "pair up");
    }
    rank_barrier();
    void *shareable;
    comm_registration_t registration;
    CHECK_OK(comm_mem_alloc(&shareable, 1));
    CHECK_OK(comm_register(comm, shareable, 1, &registration));
    data[COUNT - 1] = 1;
    CHECK_OK(comm_all_reduce(data, data, COUNT, COMM_INT32, COMM_SUM, comm, NULL));
    CHECK(data[COUNT - 1] == rank->count);
    rank_leave(rank, comm);
    CHECK_OK(comm_mem_free(shareable));
    free(data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        JOB_TEST_AS(groups_and_transfers_work, "_on_one_rank", .nranks = 1, .argument = ""),
        /* Two communicators of two ranks with this many blocks are resident together. */
        JOB_TEST_AS(groups_and_transfers_work, "_with_many_blocks", .nranks = 2,
                    .argument = "COMM_MAX_BLOCKS=16"),
        JOB_TEST_AS(groups_and_transfers_work, "_between_processes", .nranks = 5,
                    .mode = JOB_PROCESSES),
        JOB_TEST_AS(groups_and_transfers_work, "_over_shm_by_ring", .nranks = 3,
                    .environment = "COMM_TRANSPORT=shm COMM_ALGO=ring"),
        JOB_TEST_AS(groups_and_transfers_work, "_across_hosts", .nranks = 4, .hosts = 2),
        JOB_TEST_AS(groups_and_transfers_work, "_on_the_links_of_many_ranks", .nranks = 3,
                    .hosts = 3, .argument = "COMM_MAX_BLOCKS=3", .prepare = narrow_the_links),
        JOB_TEST(small_sends_need_no_receiver, .nranks = 3, .hosts = 3, .mode = JOB_PROCESSES),
        JOB_TEST(one_thread_exchanges_for_all_ranks, .nranks = 4, .mode = JOB_ONE_THREAD),
        JOB_TEST(a_refused_group_leaves_ranks_in_step, .nranks = 2),
    };
    return RUN_TESTS(tests);
}
