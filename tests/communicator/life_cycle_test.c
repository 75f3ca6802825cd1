/* Communicators are created, split, configured and ended as comm.h says. Runs on both engines.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/batch.h"
#include "support/device.h"
#include "support/job.h"

enum { BATCH_BYTES = 4 << 20, COUNT = 3000 };

static void check_place(const struct rank *rank, comm_t comm, int index, int count) {
    int number;
    CHECK_OK(comm_rank(comm, &number));
    CHECK_THAT(number == index, "the rank is %d, not %d", number, index);
    CHECK_OK(comm_count(comm, &number));
    CHECK_THAT(number == count, "the count is %d, not %d", number, count);
    CHECK_OK(comm_device(comm, &number));
    CHECK_THAT(number == rank->device, "the device is %d, not %d", number, rank->device);
}

static comm_result_t state_after(comm_t comm, comm_result_t passing) {
    while (rank_state_of(comm) == passing) system_sleep_us(1000);
    return rank_state_of(comm);
}

struct split {
    comm_t parent, child;
    int color, key;
};

static void call_split(struct rank *rank, void *argument) {
    struct split *split = argument;
    CHECK_OK(comm_split(split->parent, split->color, split->key, &split->child, NULL));
}

static comm_t split(struct rank *rank, comm_t parent, int color, int key) {
    struct split split = {parent, (comm_t)rank, color, key};
    rank_issue(rank, parent ? call_split : NULL, &split);
    return parent ? split.child : NULL;
}

/* Six ranks. The children's folds are in rank order only if they inherit the config. */
static void splits_order_by_key_and_outlive_their_parent(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    batch->in_rank_order = true;
    comm_config_t config = {.size = sizeof config, .max_blocks = 2, .reproducible = 1};
    comm_t world = rank_connect(rank, rank->count, &config);
    int index = rank->index;

    comm_t halves = split(rank, world, index % 2 * 1000, -index);
    check_place(rank, halves, 2 - index / 2, 3);
    batch_exercise(batch, halves, COUNT, index % 2);
    batch_exercise(batch, world, COUNT, 2);

    comm_t most = split(rank, world, index == 2 ? COMM_SPLIT_NO_COLOR : 0, 7);
    if (index == 2)
        CHECK(most == NULL);
    else
        check_place(rank, most, index - (index > 2), 5);
    rank_leave(rank, world);
    batch_exercise(batch, most, COUNT, 3);

    comm_t alone = split(rank, most, index, 0);
    if (alone) check_place(rank, alone, 0, 1);
    batch_exercise(batch, alone, COUNT, 10 + index);
    rank_leave(rank, most);
    rank_leave(rank, alone);
    batch_exercise(batch, halves, COUNT, 4 + index % 2);
    rank_leave(rank, halves);
    batch_destroy(batch);
}

static void nonblocking_calls_return_at_once(struct batch *batch) {
    struct rank *rank = batch->rank;
    comm_config_t config = {.size = sizeof config, .nonblocking = 1};
    comm_unique_id_t id = rank_share_id(rank);
    comm_t comm, child;
    /* Rank 0 cannot be done before the others have begun. */
    if (rank->index != 0) rank_barrier();
    CHECK_RESULT(comm_init_rank_config(&comm, rank->count, id, rank->index, &config),
                 COMM_IN_PROGRESS, "");
    if (rank->index == 0) {
        CHECK(rank_state_of(comm) == COMM_IN_PROGRESS);
        rank_barrier();
    }
    CHECK(state_after(comm, COMM_IN_PROGRESS) == COMM_SUCCESS);
    check_place(rank, comm, rank->index, rank->count);
    rank_barrier();
    batch_exercise(batch, comm, COUNT, 1);

    rank_barrier();
    CHECK_RESULT(comm_split(comm, 0, -rank->index, &child, NULL), COMM_IN_PROGRESS, "");
    CHECK(state_after(child, COMM_IN_PROGRESS) == COMM_SUCCESS);
    check_place(rank, child, rank->count - 1 - rank->index, rank->count);
    rank_barrier();
    batch_exercise(batch, child, COUNT, 2);
    rank_leave(rank, child);
    rank_leave(rank, comm);
}

/* Its init starts only at the group's end, so a call that waited for it would wait for ever. */
static void a_group_cannot_use_what_it_creates(void) {
    comm_unique_id_t id;
    comm_config_t config = {.size = sizeof config, .memory = COMM_MEMORY_HOST};
    comm_t comm;
    CHECK_OK(comm_get_unique_id(&id));
    CHECK_OK(comm_group_start());
    CHECK_OK(comm_init_rank_config(&comm, 1, id, 0, &config));
    CHECK_RESULT(comm_finalize(comm), COMM_ERROR_USAGE, "open group");
    CHECK_OK(comm_group_end());
    CHECK_OK(comm_finalize(comm));
    CHECK_OK(comm_destroy(comm));
}

static void finalize_waits_and_ends_operations(struct batch *batch) {
    struct rank *rank = batch->rank;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    struct trial *trial = batch_draw(batch, comm, CALL_ALL_REDUCE, COMM_INT32, COMM_SUM, COUNT, 3);
    batch_load(batch);
    if (rank->index == 0) system_sleep_us(20000);
    batch_issue(batch);
    CHECK_OK(comm_finalize(comm));
    /* Read on another stream, the result is there only if finalize has waited. */
    comm_stream_t stream = rank->stream;
    rank->stream = device_create_stream();
    batch_check(batch);
    rank->stream = stream;
    CHECK_RESULT(trial_call(trial, stream), COMM_ERROR_USAGE, "finalize");
    batch_clear(batch);
    rank_leave(rank, comm);
}

/* The root has destroyed its communicator before the others even make their call. */
static void destroy_does_not_wait_for_others(struct batch *batch) {
    struct rank *rank = batch->rank;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    int32_t value = 42 + rank->index;
    device_write(rank, batch->buffer, &value, sizeof value);
    if (rank->index != 0) rank_barrier();
    CHECK_OK(comm_broadcast(batch->buffer, batch->buffer, 1, COMM_INT32, 0, comm, rank->stream));
    CHECK_OK(comm_destroy(comm));
    if (rank->index == 0) rank_barrier();
    device_read(rank, &value, batch->buffer, sizeof value);
    CHECK(value == 42);
    rank_barrier();
}

static void caps_on_blocks_may_differ(struct batch *batch) {
    struct rank *rank = batch->rank;
    comm_config_t config = {.size = sizeof config, .max_blocks = rank->index * 3 % 5};
    comm_t comm = rank_connect(rank, rank->count, &config);
    batch_exercise(batch, comm, option_share(40000), 4);
    rank_leave(rank, comm);
}

static void an_abort_reaches_the_others(struct batch *batch) {
    struct rank *rank = batch->rank;
    comm_t comm = rank_connect(rank, rank->count, NULL);
    batch_exercise(batch, comm, COUNT, 5);
    rank_barrier();
    if (rank->index != 1) {
        /* The host engine reports the failure here, and a GPU later. */
        comm_all_reduce(batch->buffer, batch->buffer, 1, COMM_INT32, COMM_SUM, comm, rank->stream);
        device_wait(rank->stream);
        CHECK(state_after(comm, COMM_SUCCESS) == COMM_ERROR_REMOTE);
        CHECK_RESULT(comm_send(batch->buffer, 1, COMM_INT8, 1, comm, rank->stream),
                     COMM_ERROR_REMOTE, "rank 1");
    }
    CHECK_OK(comm_abort(comm));
    rank_barrier();

    /* An init that nobody else joins. */
    comm_config_t config = {.size = sizeof config, .nonblocking = 1};
    comm_unique_id_t id;
    CHECK_OK(comm_get_unique_id(&id));
    CHECK_RESULT(comm_init_rank_config(&comm, 2, id, 0, &config), COMM_IN_PROGRESS, "");
    CHECK_OK(comm_abort(comm));
}

static void communicators_start_and_end_in_every_way(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    SCENARIO(an_abort_reaches_the_others, batch);
    SCENARIO(nonblocking_calls_return_at_once, batch);
    SCENARIO(finalize_waits_and_ends_operations, batch);
    SCENARIO(destroy_does_not_wait_for_others, batch);
    SCENARIO(caps_on_blocks_may_differ, batch);
    batch_destroy(batch);
}

static void init_all_creates_them(struct batch *batch) {
    struct rank *rank = batch->rank;
    comm_t *comms = rank->shared;
    int *devices = (int *)(comms + rank->count);
    devices[rank->index] = rank->device;
    rank_barrier();
    if (rank->index == 0)
        CHECK_OK(comm_init_all(comms, rank->count, option_on_gpu() ? devices : NULL));
    rank_barrier();
    check_place(rank, comms[rank->index], rank->index, rank->count);
    batch_exercise(batch, comms[rank->index], COUNT, 1);
    rank_barrier();
    for (int i = 0; rank->index == 0 && i < rank->count; i++) CHECK_OK(comm_destroy(comms[i]));
}

static void the_config_can_ask_for_host_memory(struct rank *rank) {
    comm_config_t config = {.size = sizeof config, .memory = COMM_MEMORY_HOST};
    comm_t comm = rank_connect(rank, rank->count, &config);
    int device, sum = rank->index;
    CHECK_OK(comm_device(comm, &device));
    CHECK_OK(comm_all_reduce(&sum, &sum, 1, COMM_INT32, COMM_SUM, comm, NULL));
    CHECK(device == COMM_DEVICE_HOST && sum == rank->count * (rank->count - 1) / 2);
    rank_leave(rank, comm);
}

static void one_process_holds_all_ranks(struct rank *rank) {
    struct batch *batch = batch_create(rank, BATCH_BYTES);
    init_all_creates_them(batch);
    the_config_can_ask_for_host_memory(rank);
    a_group_cannot_use_what_it_creates();
    batch_destroy(batch);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        JOB_TEST_AS(splits_order_by_key_and_outlive_their_parent, "_across_hosts", .nranks = 6,
                    .hosts = 2),
        JOB_TEST_AS(splits_order_by_key_and_outlive_their_parent, "_from_one_thread", .nranks = 6,
                    .mode = JOB_ONE_THREAD),
        JOB_TEST_AS(communicators_start_and_end_in_every_way, "_as_threads", .nranks = 3),
        JOB_TEST_AS(communicators_start_and_end_in_every_way, "_as_processes", .nranks = 3,
                    .mode = JOB_PROCESSES, .hosts = 2),
        JOB_TEST(one_process_holds_all_ranks, .nranks = 5),
    };
    return RUN_TESTS(tests);
}
