/* Kernels poll the flags of short messages that a NIC writes into GPU memory.
 * Runs on both engines.
 * Runs beside other tests. */
#include "base/system.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "support/batch.h"
#include "support/device.h"
#include "support/job.h"
#include "support/options.h"
#include "transport/net/network.h"
#include "transport/net/wire.h"

#include <stdlib.h>

/* More operations than a link has slots. */
enum { LAP = 5 };

static comm_t join(struct rank *rank, struct network **network) {
    comm_t comm = rank_connect(rank, rank->count, NULL), found;
    CHECK_OK(handle_table_find(comm, &found));
    CHECK(found->resources.links.staging.gpu_direct);
    *network = found->resources.links.network;
    return comm;
}

static void run(void (*scenario)(struct rank *), int nranks, int hosts, const char *environment) {
    job_skip_without_simulator();
    wire_skip_unless_allowed();
    wire_use_strict(10);
    setenv("TEST_QUIRKS", "gpu,coherent", 1);
    job_run(
        &(struct job){scenario, NULL, nranks, JOB_PROCESSES, hosts, .environment = environment});
}

static void broadcast_from_rank_0(struct batch *batch, comm_t comm, size_t count, uint64_t seed) {
    batch_add(batch, comm,
              (struct trial){CALL_BROADCAST, COMM_UINT8, .count = count, .seed = seed});
    batch_run(batch);
}

static void receive_with_the_proxy_halted(struct rank *rank) {
    struct network *network;
    comm_t comm = join(rank, &network);
    struct batch *batch = batch_create(rank, MIB);
    /* A proxy that keeps up has posted the receive for the next message. */
    for (int seed = 0; seed < LAP; seed++) {
        broadcast_from_rank_0(batch, comm, 500, seed);
        CHECK_OK(network_flush(network));
    }
    if (rank->index == 1) network_halt(network);
    rank_barrier();
    broadcast_from_rank_0(batch, comm, 300, LAP);
    if (rank->index == 1) {
        CHECK(!network_flush_until(network, 0));
        CHECK_OK(network_restart(network));
    }
    batch_exercise(batch, comm, 100, 1);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void a_short_message_does_not_wait_for_the_receivers_proxy(void **state) {
    run(receive_with_the_proxy_halted, 2, 2, "COMM_ALGO=direct COMM_PROTO=latency");
}

static void ask_for_whole_words(struct rank *rank) {
    struct network *network;
    comm_t comm = join(rank, &network);
    CHECK(!network_writes_whole_words(network));
    struct batch *batch = batch_create(rank, MIB);
    for (int seed = 0; seed < LAP; seed++) batch_exercise(batch, comm, 100, seed);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void nothing_is_polled_where_the_plugin_has_ruled_out_ll(void **state) {
    run(ask_for_whole_words, 2, 2, "NCCL_PROTO=simple");
}

/* Fills the links' slots with payload that looks like lines, with the flags of the first 256 slots
 * in turn. */
static void send_forged_lines(struct rank *rank, comm_t comm, char *buffer, size_t bytes) {
    uint64_t *words = malloc(bytes);
    for (size_t i = 0; i < bytes / sizeof *words; i++)
        words[i] = (1ULL << 31 | i / 2 % 256) << 32 | 0xbadbad;
    device_write(rank, buffer + rank->index * bytes, words, bytes);
    for (int i = 0; i < LAP; i++)
        CHECK_OK(comm_all_gather(buffer + rank->index * bytes, buffer, bytes, COMM_UINT8, comm,
                                 rank->stream));
    device_wait(rank->stream);
    free(words);
}

/* One rank is late each time, so that the others poll before its message is there. The sizes rise,
 * so that messages reach into bytes that the earlier ones have left alone. */
static void follow_forged_lines(struct rank *rank) {
    enum { FORGED_BYTES = 512 << 10 };
    struct network *network;
    comm_t comm = join(rank, &network);
    struct batch *batch = batch_create(rank, MIB);
    char *buffer = device_allocate((size_t)FORGED_BYTES * rank->count);
    static const size_t counts[] = {2048, 0, 2048, 0, 8, 1024, 2048};
    for (int i = 0; i < COUNT_OF(counts); i++) {
        if (!counts[i]) send_forged_lines(rank, comm, buffer, FORGED_BYTES);
        for (int seed = 0; counts[i] && seed < LAP; seed++) {
            batch_draw(batch, comm, CALL_ALL_GATHER, COMM_UINT8, COMM_SUM, counts[i],
                       i * LAP + seed);
            if (rank->index == seed % rank->count) system_sleep_us(5000);
            batch_run(batch);
        }
    }
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void old_payload_is_never_taken_for_a_flag(void **state) {
    run(follow_forged_lines, 2, 2, "COMM_ALGO=direct");
    run(follow_forged_lines, 4, 4, "COMM_ALGO=tree");
}

static void disagree_on_a_clean_link(struct rank *rank) {
    struct network *network;
    comm_t comm = join(rank, &network);
    float *buffer = device_allocate(MIB);
    for (int i = 0; i <= LAP; i++)
        CHECK_OK(comm_all_reduce(buffer, buffer, 16 + (i == LAP && rank->index == 1), COMM_FLOAT32,
                                 COMM_SUM, comm, rank->stream));
    device_wait(rank->stream);
    CHECK_RESULT(comm_synchronize(comm), COMM_ERROR_USAGE, "does not match");
    rank_barrier();
    comm_abort(comm);
}

static void a_mismatch_is_found_in_a_polled_message(void **state) {
    run(disagree_on_a_clean_link, 2, 2, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_short_message_does_not_wait_for_the_receivers_proxy),
        cmocka_unit_test(nothing_is_polled_where_the_plugin_has_ruled_out_ll),
        cmocka_unit_test(old_payload_is_never_taken_for_a_flag),
        cmocka_unit_test(a_mismatch_is_found_in_a_polled_message),
    };
    return RUN_TESTS(tests);
}
