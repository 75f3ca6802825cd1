/* Many ranks under an ordinary descriptor limit, and the cost of a communicator at rest. */
#include "base/system.h"
#include "support/device.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <time.h>

struct figures {
    int64_t start_ns, ready_ns;
    int descriptors, all_to_all_descriptors;
};

static void start_up(struct rank *rank) {
    struct figures *own = (struct figures *)rank->shared + rank->index;
    limit_descriptors(1024);
    int inherited = holdings_now().descriptors;
    comm_unique_id_t id = rank_share_id(rank);
    comm_t comm;
    own->start_ns = system_now_ns();
    CHECK_OK(comm_init_rank(&comm, rank->count, id, rank->index));
    own->ready_ns = system_now_ns();
    rank_barrier();
    struct batch *batch = batch_create(rank, 1 << 16);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 100, 0));
    own->descriptors = holdings_now().descriptors - inherited;
    rank_barrier();
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, 4, 0));
    own->all_to_all_descriptors = holdings_now().descriptors - inherited;
    rank_barrier();
    CHECK_OK(comm_destroy(comm));
    batch_destroy(batch);
}

static void start_ranks(int nranks, int hosts) {
    job_run(&(struct job){start_up, NULL, nranks, JOB_PROCESSES, hosts, .limit_s = 180});
    const struct figures *each = job_shared();
    struct figures all = each[0];
    for (int rank = 1; rank < nranks; rank++)
        all = (struct figures){MIN(all.start_ns, each[rank].start_ns),
                               MAX(all.ready_ns, each[rank].ready_ns),
                               MAX(all.descriptors, each[rank].descriptors),
                               MAX(all.all_to_all_descriptors, each[rank].all_to_all_descriptors)};
    print_message("%3d ranks on %2d host(s): init %.1f ms, at most %d descriptors a rank, and %d "
                  "after an all-to-all\n",
                  nranks, hosts, (all.ready_ns - all.start_ns) / 1e6, all.descriptors,
                  all.all_to_all_descriptors);
    if (hosts > 1) assert_true(all.descriptors < nranks / 2);
}

static void up_to_64_ranks_start_and_reduce(void **state) {
    start_ranks(8, 1);
    start_ranks(64, 1);
}

static void with_1024_descriptors_256_ranks_reduce_and_exchange(void **state) {
    if (option_scaled(100) < 100) skip_because("256 ranks need the full TEST_EFFORT");
    start_ranks(256, 1);
    start_ranks(256, 32);
}

static long shared_bytes_mapped(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    long bytes = 0;
    for (char line[1024], *end; fgets(line, sizeof line, maps);) {
        unsigned long start = strtoul(line, &end, 16);
        if (strstr(line, "memfd:libcomm")) bytes += (long)(strtoul(end + 1, NULL, 16) - start);
    }
    fclose(maps);
    return bytes;
}

static void a_rank_maps_only_its_own_links(struct rank *rank) {
    struct batch *batch = batch_create(rank, 1 << 16);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, 10, 0));
    long bytes = shared_bytes_mapped();
    CHECK_THAT(bytes > 0 && bytes <= 4L * MIB * rank->count, "%ld bytes are mapped", bytes);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static int64_t processor_ns(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * 1000000000LL + used.tv_nsec;
}

static int64_t time_group_of_sends(const struct rank *rank, comm_t comm, int count) {
    int32_t *sent = device_allocate(2 * sizeof *sent * count), *received = sent + count;
    CHECK_OK(comm_group_start());
    for (int i = 0; i < count; i++) {
        sent[i] = i;
        CHECK_OK(comm_send(&sent[i], 1, COMM_INT32, 1 - rank->index, comm, NULL));
        CHECK_OK(comm_recv(&received[i], 1, COMM_INT32, 1 - rank->index, comm, NULL));
    }
    rank_barrier();
    int64_t before_ns = processor_ns();
    CHECK_OK(comm_group_end());
    int64_t used_ns = processor_ns() - before_ns;
    CHECK(memcmp(sent, received, count * sizeof *sent) == 0);
    return used_ns;
}

/* Sixteen times the sends; the square would be 256 times the time. A rank also spends time waiting
 * for the other, so the best of a few tries counts. */
static void grouped_sends_to_one_peer_take_linear_time(struct rank *rank) {
    comm_t comm = rank_connect(rank, 2, NULL);
    int64_t few_ns = 0, many_ns = INT64_MAX;
    for (int i = 0; i < 3; i++) {
        int64_t used_ns = time_group_of_sends(rank, comm, 2000);
        few_ns += used_ns / 3;
        used_ns = time_group_of_sends(rank, comm, 32000);
        many_ns = MIN(many_ns, used_ns);
    }
    CHECK_THAT(many_ns < 64 * few_ns, "%.1f ms against %.1f", many_ns / 1e6, few_ns / 1e6);
    rank_leave(rank, comm);
}

static void rest(struct rank *rank) {
    struct batch *batch = batch_create(rank, 1 << 16);
    comm_t comm = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 100, 0));
    int64_t before_ns = processor_ns();
    system_sleep_us(1000000);
    ((double *)rank->shared)[rank->index] = (processor_ns() - before_ns) / 1e7;
    CHECK_OK(comm_destroy(comm));
    batch_destroy(batch);
}

static void an_idle_communicator_uses_under_one_percent_of_a_core(void **state) {
#ifdef __SANITIZE_THREAD__
    skip_because("the sanitizer's own work would be measured");
#endif
    job_run(&(struct job){rest, .nranks = 4, .mode = JOB_PROCESSES, .hosts = 2});
    const double *percent = job_shared();
    print_message("idle: %.2f%% of a core\n", percent[0]);
    for (int rank = 0; rank < 4; rank++) assert_true(percent[rank] < 1);
}

/* In processor time, since many ranks share few cores. */
static int64_t time_all_reduces(struct batch *batch, comm_t comm) {
    for (int i = 0; i < 20; i++) outcome_add(batch, comm, CALL_ALL_REDUCE, 100, 0);
    batch_load(batch);
    rank_barrier();
    int64_t before_ns = processor_ns();
    batch_issue(batch);
    int64_t used_ns = processor_ns() - before_ns;
    batch_check(batch);
    batch_clear(batch);
    return used_ns;
}

/* Two communicators take turns, so that a change in the machine's speed meets both alike. Only the
 * second has had an all-to-all, and the best of a few tries counts. */
static void time_around_an_all_to_all(struct rank *rank) {
    _Atomic int64_t *sums_ns = rank->shared;
    struct batch *batch = batch_create(rank, MIB);
    comm_t comms[2];
    for (int i = 0; i < 2; i++) comms[i] = rank_connect(rank, rank->count, NULL);
    CHECK_OK(outcome_of(batch, comms[1], CALL_ALL_TO_ALL, 4, 0));
    int64_t best_ns[2] = {INT64_MAX, INT64_MAX};
    for (int i = 0; i < 10; i++) {
        int64_t used_ns = time_all_reduces(batch, comms[i % 2]);
        best_ns[i % 2] = MIN(best_ns[i % 2], used_ns);
    }
    for (int i = 0; i < 2; i++) {
        sums_ns[i] += best_ns[i];
        rank_leave(rank, comms[i]);
    }
    batch_destroy(batch);
}

static void skip_under_sanitizers(void) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip_because("the sanitizer's own work would be measured");
#endif
}

static void an_all_reduce_is_no_slower_after_an_all_to_all(void **state) {
    skip_under_sanitizers();
    job_run(&(struct job){time_around_an_all_to_all, NULL, 64, JOB_PROCESSES, .hosts = 16});
    const int64_t *sums_ns = job_shared();
    print_message("%.1f ms without an all-to-all, %.1f after one\n", sums_ns[0] / 1e6,
                  sums_ns[1] / 1e6);
    assert_true(sums_ns[1] < 1.5 * sums_ns[0]);
}

/* Two teams of ranks take turns at making a communicator, so that a change in the machine's speed
 * meets both alike. One keeps 199 others meanwhile, and the other nine. */
enum { MANY = 200, FEW = 10, TEAM = 4, TRIES = 20 };

/* Collective. Only the ranks of `team` get a communicator. */
static comm_t connect_team(const struct rank *rank, int team, int64_t *took_ns) {
    comm_unique_id_t *id = rank->shared;
    comm_t comm = NULL;
    rank_barrier();
    int64_t began_ns = system_now_ns();
    if (rank->index == team * TEAM) CHECK_OK(comm_get_unique_id(id));
    rank_barrier();
    if (rank->index / TEAM == team) CHECK_OK(comm_init_rank(&comm, TEAM, *id, rank->index % TEAM));
    *took_ns = system_now_ns() - began_ns;
    return comm;
}

static comm_t add_communicator(struct batch *batch, int team, int64_t *took_ns) {
    comm_t comm = connect_team(batch->rank, team, took_ns);
    if (comm) CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, 4, 0));
    if (comm) CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 100, 0));
    return comm;
}

/* Gives the quickest init of this rank's team. */
static double time_inits_ms(struct batch *batch) {
    int64_t best_ns = INT64_MAX, took_ns;
    for (int i = 0; i < 2 * TRIES; i++) {
        comm_t comm = add_communicator(batch, i % 2, &took_ns);
        if (comm) best_ns = MIN(best_ns, took_ns);
        rank_leave(batch->rank, comm);
    }
    return best_ns / 1e6;
}

static void keep_many(struct rank *rank) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (limit.rlim_max < 8192) rank_skip("it needs a limit of 8192 descriptors");
    limit_descriptors(8192);
    struct batch *batch = batch_create(rank, 1 << 16);
    int threads = holdings_now().threads;
    comm_t comms[MANY + FEW] = {0};
    int64_t took_ns;
    for (int i = 1; i < MANY + FEW - 1; i++)
        comms[i] = add_communicator(batch, i >= MANY, &took_ns);
    double *init_ms = (double *)((comm_unique_id_t *)rank->shared + 1);
    init_ms[rank->index] = time_inits_ms(batch);
    comms[0] = add_communicator(batch, 0, &took_ns);
    system_sleep_us(2000000);
    int64_t before_ns = processor_ns();
    system_sleep_us(2000000);
    double percent = (processor_ns() - before_ns) / 2e7;
    threads = holdings_now().threads - threads;
    double late_ms = init_ms[rank->index % TEAM], early_ms = init_ms[TEAM + rank->index % TEAM];
    fprintf(stderr, "%d threads, %.2f%% of a core; the 10th took %.2f ms and the 200th %.2f\n",
            threads, percent, early_ms, late_ms);
    CHECK(threads <= 8 && percent <= 2 && late_ms <= 2 * early_ms);
    rank_barrier();
    for (int i = 0; i < MANY + FEW; i++) CHECK_OK(comm_destroy(comms[i]));
    batch_destroy(batch);
}

static void two_hundred_communicators_share_their_threads(void **state) {
    skip_under_sanitizers();
    job_run(&(struct job){keep_many, NULL, 2 * TEAM, JOB_PROCESSES, .hosts = 4, .limit_s = 300});
    print_message("%s", job_stderr(0));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(up_to_64_ranks_start_and_reduce),
        cmocka_unit_test(with_1024_descriptors_256_ranks_reduce_and_exchange),
        JOB_TEST(a_rank_maps_only_its_own_links, .nranks = 32, .mode = JOB_PROCESSES),
        JOB_TEST(grouped_sends_to_one_peer_take_linear_time, .nranks = 2, .mode = JOB_PROCESSES),
        cmocka_unit_test(an_all_reduce_is_no_slower_after_an_all_to_all),
        cmocka_unit_test(two_hundred_communicators_share_their_threads),
        cmocka_unit_test(an_idle_communicator_uses_under_one_percent_of_a_core),
    };
    return RUN_TESTS(tests);
}
