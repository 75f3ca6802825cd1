/* The proxy uses processors only when there is work for them. */
#include "base/system.h"
#include "support/fault.h"
#include "support/rig.h"
#include <sys/param.h>
#include <time.h>

static int count_pool_threads(void) { return count_threads("comm", "comm-proxy-bulk\n"); }

static void open_channels(struct rig *rig, struct rank *rank) {
    RIG_OK(rig_open(rig, rank));
    for (int channel = 0; channel < 8; channel++) rig_add_both_ways(rig, channel);
}

static void stream_small_then_large(struct rank *rank) {
    struct rig rig = {.threaded = true, .length_of = rig_short_length};
    open_channels(&rig, rank);
    RIG_OK(rig_stream(&rig, 100));
    CHECK(count_pool_threads() == 0);
    rank_barrier();
    rig.length_of = rig_full_length;
    RIG_OK(rig_stream(&rig, 50));
    CHECK_THAT(count_pool_threads() == 5, "%d pool threads for 16 cores", count_pool_threads());
    rig_close(&rig);
}

static void the_thread_pool_starts_only_for_large_slots(void **state) {
    job_run(&(struct job){.run = stream_small_then_large,
                          .environment = "COMM_TRANSPORT=tcp",
                          .nranks = 2,
                          .mode = JOB_PROCESSES});
}

static void wait_behind_a_kernel(struct rank *rank) {
    struct rig rig = {.threaded = true, .on_one_host = true, .length_of = rig_full_length};
    RIG_OK(rig_open(&rig, rank));
    for (int peer = 0; peer < rank->count; peer++)
        for (int sending = 0; sending < 2 && peer != rank->index; sending++)
            rig_add(&rig, peer, 0, sending);
    network_announce(rig.network, 1);
    RIG_OK(rig_stream(&rig, 50));
    bool is_crowded = rank->count > 2;
    CHECK_THAT(count_pool_threads() == (is_crowded ? 0 : 2), "%d pool threads",
               count_pool_threads());

    rank_barrier();
    long sleeps = -count_proxy_sleeps();
    system_sleep_us(1000 * 1000);
    sleeps += count_proxy_sleeps();
    CHECK_THAT(is_crowded ? sleeps > 200 : sleeps < 10, "%ld sleeps", sleeps);
    RIG_OK(rig_stream(&rig, 50));
    rig_close(&rig);
}

static void the_proxy_spins_and_has_a_pool_only_if_its_rank_has_cores_to_spare(void **state) {
    for (int nranks = 2; nranks <= 4; nranks += 2)
        job_run(&(struct job){.run = wait_behind_a_kernel,
                              .environment = "COMM_TRANSPORT=tcp",
                              .nranks = nranks,
                              .mode = JOB_PROCESSES});
}

static void rest_after_work(struct rank *rank) {
    struct rig rig = {.threaded = true};
    open_channels(&rig, rank);
    RIG_OK(rig_stream(&rig, 20));
    /* Neither an end that waits for its peer's, nor a full ring, may keep it busy. */
    rig_add(&rig, 1 - rank->index, 100, false);
    rig.length_of = rig_short_length;
    rig.links[0].goal += RIG_DEPTH + 2;
    RIG_OK(rig_run(&rig));
    system_sleep_us(300 * 1000);

    clock_t before = clock();
    system_sleep_us(1000 * 1000);
    ((double *)rank->shared)[rank->index] = 100.0 * (double)(clock() - before) / CLOCKS_PER_SEC;

    rig.links[1].goal += RIG_DEPTH + 2;
    RIG_OK(rig_run(&rig));
    rig_add(&rig, 1 - rank->index, 100, true);
    RIG_OK(rig_stream(&rig, 20));
    rig_close(&rig);
}

static double busier_idle_percent(void) {
    job_run(&(struct job){.run = rest_after_work,
                          .environment = "COMM_TRANSPORT=tcp",
                          .nranks = 2,
                          .mode = JOB_PROCESSES});
    const double *percents = job_shared();
    print_message("idle: %.2f%% and %.2f%% of a core\n", percents[0], percents[1]);
    return MAX(percents[0], percents[1]);
}

/* On a virtual machine the same wake-ups take from 0.3% to over 1%, so the best job counts. */
static void an_idle_proxy_takes_under_one_percent_and_finds_new_work_unasked(void **state) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    busier_idle_percent();
#else
    for (int tries = 1; busier_idle_percent() >= 1; tries++) assert_true(tries < 4);
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_thread_pool_starts_only_for_large_slots),
        cmocka_unit_test(the_proxy_spins_and_has_a_pool_only_if_its_rank_has_cores_to_spare),
        cmocka_unit_test(an_idle_proxy_takes_under_one_percent_and_finds_new_work_unasked),
    };
    return RUN_TESTS(tests);
}
