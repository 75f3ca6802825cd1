/* A GPU or a NIC that is slower than its twins gets one warning, and sound machines get none.
 * Runs beside other tests. */
#include "base/log.h"
#include "support/fault.h"
#include "support/job.h"
#include "topology/plan.h"
#include "topology/slow_links.h"
#include <stdio.h>
#include <string.h>

enum { HOSTS = 3, GPUS = 4, RANKS = HOSTS * GPUS };

static struct rank_facts facts[RANKS];

static int make_sound_cluster(void **state) {
    for (int rank = 0; rank < RANKS; rank++) {
        int gpu = rank % GPUS;
        facts[rank] = (struct rank_facts){.host = rank / GPUS,
                                          .process = rank,
                                          .peer_access = UINT64_MAX,
                                          .multiprocessors = 132,
                                          .uuid = {rank},
                                          .place.address = pci_address(0, 1 + gpu, 0, 0),
                                          .nvlinks.switch_gigabytes_s = 450,
                                          .nics = {1, PATH_PCIE_SWITCH, 50},
                                          .model = 0x2330,
                                          .pcie_lanes = 16,
                                          .has_measured_nvlinks = true};
        snprintf(facts[rank].bus_id, sizeof facts->bus_id, "0000:0%d:00.0", 1 + gpu);
        snprintf(facts[rank].nics.names[0], NIC_NAME_BYTES, "mlx5_%d", gpu);
    }
    return 0;
}

/* The second check stands for a second communicator. */
static void check_twice(struct rank *rank) {
    struct plan *plan;
    struct settings settings;
    CHECK_OK(settings_load(&settings));
    CHECK_OK(plan_create(&plan, facts, RANKS, &settings));
    for (int i = 0; i < 2; i++) slow_links_check_plan(plan, rank->index);
    plan_destroy(plan);
}

/* With NULL, all ranks are quiet. */
static void expect_one_warning(int from, const char *words) {
    job_run(&(struct job){check_twice, .nranks = RANKS, .mode = JOB_PROCESSES});
    for (int rank = 0; rank < RANKS; rank++)
        if (count_occurrences(job_stderr(rank), "\n") != (words && rank == from))
            fail_msg("rank %d says: %s", rank, job_stderr(rank));
    if (words && !strstr(job_stderr(from), words)) fail_msg("%s", job_stderr(from));
}

static void a_gpu_that_lacks_nvlinks_is_named(void **state) {
    facts[6].nvlinks.switch_gigabytes_s = 0;
    expect_one_warning(4, "the GPU of rank 6, at 0000:03:00.0, has NVLinks for 0 GB/s");
    facts[6].nvlinks.switch_gigabytes_s = 425;
    expect_one_warning(4, "NVLinks for 425 GB/s, and that of rank 0, of the same model, for 450");
}

static void a_gpu_on_a_narrow_link_is_named(void **state) {
    facts[1].pcie_lanes = 8;
    expect_one_warning(0, "the GPU of rank 1, at 0000:02:00.0, has a PCIe link of 8 lanes");
}

static void a_nic_that_is_slower_than_on_other_hosts_is_named(void **state) {
    facts[11].nics.gigabytes_s = 25;
    expect_one_warning(8, "mlx5_3 carries 25 GB/s for rank 11, and 50 GB/s on the host of rank 3");
}

static void differences_that_are_no_faults_get_no_warning(void **state) {
    facts[0].model = 0x2324; /* an H800 */
    facts[0].nvlinks.switch_gigabytes_s = 200;
    facts[1].has_measured_nvlinks = false;
    facts[1].nvlinks.switch_gigabytes_s = facts[1].pcie_lanes = 0;
    facts[2].pcie_lanes = 32;
    for (int rank = 3; rank < RANKS; rank += GPUS) facts[rank].nics.gigabytes_s = 25;
    expect_one_warning(0, NULL);
}

static void cards_without_a_bridge_get_no_warning(void **state) {
    for (int rank = 0; rank < RANKS; rank++) {
        facts[rank].nvlinks = (struct nvlinks){0};
        if (rank >= 8) continue;
        facts[rank].nvlinks.peers[0].address = facts[rank ^ 1].place.address;
        facts[rank].nvlinks.peers[0].gigabytes_s = 300;
    }
    expect_one_warning(0, NULL);
}

#define TEST(function) cmocka_unit_test_setup(function, make_sound_cluster)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_gpu_that_lacks_nvlinks_is_named),
        TEST(a_gpu_on_a_narrow_link_is_named),
        TEST(a_nic_that_is_slower_than_on_other_hosts_is_named),
        TEST(differences_that_are_no_faults_get_no_warning),
        TEST(cards_without_a_bridge_get_no_warning),
    };
    return RUN_TESTS(tests);
}
