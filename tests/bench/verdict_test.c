/* comm-tune's verdict on planted speeds of links. Runs beside other tests. */
#include "../../bench/tune/health.h"
#include "support/options.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GPUS = 4, NVLINK = 0, NETWORK = 1 };

struct machine {
    int hosts;
    unsigned slow_gpus, slow_nics, reporting_nics; /* a bit for each rank */
    int slow_link;                                 /* one more than its index */
};

static void add_link(struct health *health, const struct machine *machine,
                     struct health_link link) {
    unsigned slow = link.group == NVLINK ? machine->slow_gpus : machine->slow_nics;
    bool is_slow =
        (slow >> link.a | slow >> link.b) & 1 || health->link_count + 1 == machine->slow_link;
    double noise = 1 - 0.03 * (health->link_count % 5);
    link.gigabytes_s = (link.group == NVLINK ? 300 : 48) * noise / (is_slow ? 2 : 1);
    health->links[health->link_count++] = link;
}

/* `expected` is the start of the only finding, or NULL for none. */
static void expect(struct machine machine, const char *expected) {
    int nranks = machine.hosts * GPUS;
    struct health health = {
        nranks,
        machine.hosts,
        .group_count = 2,
        .ranks = calloc(nranks, sizeof *health.ranks),
        .links = calloc((size_t)nranks * nranks, sizeof *health.links),
        .groups = {{"NVSwitch", LEVEL_WITHIN_HOST, true, 0}, {"network", LEVEL_NETWORK, true, 0}}};
    for (int a = 0; a < nranks; a++) {
        struct health_rank *rank = &health.ranks[a];
        *rank = (struct health_rank){"",       "",       a / GPUS,
                                     a % GPUS, a % GPUS, machine.reporting_nics >> a & 1 ? 25 : 50};
        snprintf(rank->host_name, sizeof rank->host_name, "node%d", rank->host);
        snprintf(rank->nic, sizeof rank->nic, "mlx5_%d", rank->local_index);
        for (int b = a + 1; b < nranks; b++) {
            bool is_local = a / GPUS == b / GPUS;
            bool crosses = !is_local && machine.hosts == 2 && b % GPUS == (a + 1) % GPUS;
            if (is_local || crosses || a % GPUS == b % GPUS)
                add_link(&health, &machine,
                         (struct health_link){a, b, !is_local, .only_exonerates = crosses});
        }
    }
    health_judge(&health);
    assert_int_equal(health.finding_count, expected != NULL);
    if (expected) assert_memory_equal(health.findings->text, expected, strlen(expected));
    health_free(&health);
}

static void a_healthy_machine_has_no_finding(void **state) {
    for (int hosts = 1; hosts <= 5; hosts++) expect((struct machine){.hosts = hosts}, NULL);
}

static void a_nic_at_half_speed_is_named_wherever_it_is(void **state) {
    for (int hosts = 2; hosts <= 5; hosts++)
        for (int rank = 0; rank < hosts * GPUS; rank++) {
            char text[64];
            snprintf(text, sizeof text, "NIC mlx5_%d of node%d (rank %d) is slow", rank % GPUS,
                     rank / GPUS, rank);
            expect((struct machine){hosts, .slow_nics = 1U << rank}, text);
            expect((struct machine){hosts, 0, 1U << rank, .reporting_nics = 1U << rank}, text);
        }
}

static void a_slow_gpu_host_or_link_is_one_finding(void **state) {
    expect((struct machine){1, .slow_gpus = 4}, "GPU 2 of node0 (rank 2) has slow links");
    expect((struct machine){3, .slow_nics = 0xf0}, "host node1 is slow on all of its NICs");
    expect((struct machine){3, .slow_gpus = 0xf00}, "host node2 is slow on all of its links");
    expect((struct machine){3, .slow_link = 1},
           "the link between GPU 0 of node0 (rank 0) and GPU 1");
    expect((struct machine){3, .slow_link = 4}, "the link between NIC mlx5_0 of node0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_healthy_machine_has_no_finding),
        cmocka_unit_test(a_nic_at_half_speed_is_named_wherever_it_is),
        cmocka_unit_test(a_slow_gpu_host_or_link_is_one_finding)};
    return RUN_TESTS(tests);
}
