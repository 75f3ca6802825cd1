/* Communicators with the network links of a large job, over a plug-in with aws-ofi-nccl's rules.
 * Runs on both engines.
 * Runs beside other tests.
 *
 * No test can afford the 512 ranks of 64 hosts. So two hosts run, and each rank adds as many links
 * to the other host as the planner gives the busiest rank of 64 hosts with eight B200s. Those links
 * are connected, registered, used and closed as a collective's are, but no kernel touches them.
 * That holds from TEST_EFFORT=300, where both hosts have eight GPUs. Otherwise they have two and
 * one, and add just enough links to need more descriptors than the soft limit allows. */
#include "base/system.h"
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include "support/device.h"
#include "support/fault.h"
#include "support/outcome.h"
#include "transport/net/wire.h"
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

enum { HOSTS = 64, GPUS = 8, COMMUNICATORS = 8, VICTIM = 1, SOFT_LIMIT = 1024 };

static void set_soft_limit(rlim_t hard_limit_needed) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (limit.rlim_max < hard_limit_needed)
        rank_skip("it needs a hard limit of %lu descriptors", hard_limit_needed);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){SOFT_LIMIT, limit.rlim_max}) == 0);
}

static rlim_t soft_limit(void) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    return limit.rlim_cur;
}

static void sum(struct batch *batch, comm_t comm) {
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_REDUCE, 100, 0));
}

static void kill_the_victim(const struct rank *rank) {
    rank_barrier();
    if (rank->index == VICTIM) raise(SIGKILL);
}

static comm_t shrink(comm_t comm) {
    comm_t survivors;
    CHECK_OK(comm_shrink(comm, NULL, COMM_SHRINK_LOST, &survivors, NULL));
    return survivors;
}

/* ---- The links of a large job ---- */

static int count_network_links(const struct plan *plan, const struct settings *settings, int rank) {
    struct link_plan *link_plan;
    assert_int_equal(link_plan_create(&link_plan, plan, settings, rank), COMM_SUCCESS);
    int count = 0;
    for (int peer = 0; peer < plan->nranks; peer++)
        for (int end = 0; end < 2 * plan->channels && peer / GPUS != rank / GPUS; end++)
            count += link_plan_size(link_plan, peer, end / 2, end % 2).depth > 0;
    link_plan_destroy(link_plan);
    return count;
}

static int count_links_of_large_job(void) {
    static struct rank_facts facts[HOSTS * GPUS];
    for (int rank = 0; rank < HOSTS * GPUS; rank++) {
        facts[rank] = (struct rank_facts){.host = rank / GPUS,
                                          .peer_access = UINT64_MAX,
                                          .multiprocessors = 148,
                                          .place.address = pci_address(0, 1 + rank % GPUS, 0, 0),
                                          .nvlinks.switch_gigabytes_s = 900,
                                          .nics = {1, PATH_PCIE_SWITCH, 50, {{'a' + rank % GPUS}}}};
        memcpy(facts[rank].uuid, &rank, sizeof rank);
    }
    struct settings settings;
    struct plan *plan;
    assert_int_equal(settings_load(&settings), COMM_SUCCESS);
    assert_int_equal(plan_create(&plan, facts, HOSTS * GPUS, &settings), COMM_SUCCESS);
    int most = 0;
    for (int host = 0; host < HOSTS; host++)
        most = MAX(most, count_network_links(plan, &settings, host * GPUS + host % GPUS));
    plan_destroy(plan);
    return most;
}

/* Each rank of the larger host has a partner on the other, so one there may have two. */
static bool are_partners(const struct plan *plan, int rank, int peer) {
    int fewer = MIN(grouping_size(&plan->hosts, 0), grouping_size(&plan->hosts, 1));
    return plan->hosts.of[rank] != plan->hosts.of[peer] &&
           plan->hosts.index[rank] % fewer == plan->hosts.index[peer] % fewer;
}

/* Calls `visit`, which may be NULL, with each end of the added links, and makes those that are
 * missing. Their channels are beyond all that the communicator uses. */
static void visit_added_links(comm_t handle, int count,
                              void (*visit)(struct fifo_end end, bool sending)) {
    comm_t comm;
    CHECK_OK(handle_table_find(handle, &comm));
    const struct plan *plan = comm->resources.plan;
    struct links *links = &comm->resources.links;
    CHECK(links->staging.gpu_direct);
    for (int peer = 0; peer < plan->nranks; peer++)
        for (int i = 0; i < roundup(count, 2) && are_partners(plan, comm->rank, peer); i++) {
            struct fifo_end end;
            RIG_OK(links_get(links, peer, 1000 + i / 2, i % 2, &end));
            if (visit) visit(end, i % 2);
        }
    RIG_OK(network_await_links(links->network));
    network_announce(links->network, 0);
}

static void send_slot(struct fifo_end end, bool sending) {
    if (sending) fifo_store_header(end.control, 0, fifo_seal(fifo_stamp(0, 0, 0), 0, 8));
}

static void await_slot(struct fifo_end end, bool sending) {
    while (!sending && !fifo_has_arrived(fifo_load_header(end.control, 0), 0))
        system_sleep_us(1000);
}

/* ---- Dma-bufs, which the simulator lacks ---- */

static struct cuda_driver driver;
static atomic_int exports;

static int get_attribute(int *value, int attribute, int device) {
    if (attribute != CUDA_DMA_BUF) return driver.device_attribute(value, attribute, device);
    *value = 1;
    return CUDA_OK;
}

static int export_range(void *handle, void *start, size_t bytes, int kind,
                        unsigned long long flags) {
    exports++;
    int file = *(int *)handle = memfd_create("dma-buf", MFD_CLOEXEC);
    return file >= 0 && ftruncate(file, (off_t)bytes) == 0 ? CUDA_OK : CUDA_OUT_OF_MEMORY;
}

static bool has_open_dma_buf(void) {
    char command[64];
    snprintf(command, sizeof command, "ls -l /proc/%d/fd | grep -q dma-buf", getpid());
    return system(command) == 0;
}

/* ---- The tests ---- */

static void recover_eight_communicators(struct rank *rank) {
    int count = *(const int *)rank->argument;
    set_soft_limit(5L * COMMUNICATORS * count + SOFT_LIMIT);
    driver = cuda;
    cuda.device_attribute = get_attribute;
    cuda.export_range = export_range;
    struct batch *batch = batch_create(rank, 1 << 16);
    comm_t comms[COMMUNICATORS];
    for (int i = 0; i < COMMUNICATORS; i++) {
        comms[i] = rank_connect(rank, rank->count, NULL);
        visit_added_links(comms[i], count, NULL);
        sum(batch, comms[i]);
    }
    CHECK(exports >= COMMUNICATORS * count && !has_open_dma_buf());
    CHECK(holdings_now().descriptors > SOFT_LIMIT);
    if (rank->index == 0)
        print_message("%d descriptors are open, under a soft limit of %lu\n",
                      holdings_now().descriptors, soft_limit());
    kill_the_victim(rank);
    for (int i = 0; i < COMMUNICATORS; i++) {
        comm_t survivors = shrink(comms[i]);
        visit_added_links(survivors, count, NULL);
        CHECK_OK(comm_abort(comms[i]));
        comms[i] = survivors;
    }
    for (int i = 0; i < COMMUNICATORS; i++) {
        visit_added_links(comms[i], count, send_slot);
        visit_added_links(comms[i], count, await_slot);
        sum(batch, comms[i]);
    }
    for (int i = 0; i < COMMUNICATORS; i++) CHECK_OK(comm_destroy(comms[i]));
    batch_destroy(batch);
}

static void eight_communicators_start_under_the_usual_limit_and_recover(void **state) {
    job_skip_without_simulator();
    wire_skip_unless_allowed();
    wire_use_strict(11);
    int count = count_links_of_large_job();
    print_message("a rank of the large job has up to %d network links\n", count);
    assert_in_range(count, 1, 256);
    bool is_full = option_scaled(100) >= 300;
    if (!is_full) count = MIN(count, SOFT_LIMIT / COMMUNICATORS / 2);
    job_run(&(struct job){recover_eight_communicators, &count, is_full ? 2 * GPUS : 3,
                          JOB_PROCESSES, 2, "SIM_DEVICES=8 TEST_QUIRKS=dma-buf,coherent,descriptor",
                          .doomed = 1 << VICTIM, .limit_s = 600});
}

/* Receives from the victim are in flight, so the plug-in aborts the endpoints that they are on. */
static void recover_beside_a_bystander(struct rank *rank) {
    struct batch *batch = batch_create(rank, 1 << 16);
    comm_t comm = rank_connect(rank, rank->count, NULL), bystander;
    CHECK_OK(
        comm_split(comm, rank->index == VICTIM ? COMM_SPLIT_NO_COLOR : 0, 0, &bystander, NULL));
    CHECK_OK(outcome_of(batch, comm, CALL_ALL_TO_ALL, 100, 0));
    kill_the_victim(rank);
    comm_t survivors = shrink(comm);
    CHECK_OK(comm_abort(comm));
    sum(batch, survivors);
    sum(batch, bystander);
    CHECK_OK(comm_destroy(survivors));
    CHECK_OK(comm_destroy(bystander));
    batch_destroy(batch);
}

static void closing_a_communicator_harms_no_other(void **state) {
    wire_skip_unless_allowed();
    wire_use_strict(11);
    job_run(&(struct job){recover_beside_a_bystander, NULL, 3, JOB_PROCESSES, 3, .limit_s = 300,
                          .doomed = 1 << VICTIM});
}

static void the_soft_limit_is_raised_only_when_it_is_near(struct rank *rank) {
    set_soft_limit(4L * SOFT_LIMIT);
    comm_t first = rank_connect(rank, rank->count, NULL);
    CHECK(soft_limit() == SOFT_LIMIT);
    while (dup(STDERR_FILENO) >= 0) continue;
    comm_t second = rank_connect(rank, rank->count, NULL);
    CHECK(soft_limit() > SOFT_LIMIT && soft_limit() <= 8L * SOFT_LIMIT);
    rank_leave(rank, first);
    rank_leave(rank, second);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        JOB_TEST(the_soft_limit_is_raised_only_when_it_is_near, .nranks = 2, .mode = JOB_PROCESSES,
                 .hosts = 2),
        cmocka_unit_test(closing_a_communicator_harms_no_other),
        cmocka_unit_test(eight_communicators_start_under_the_usual_limit_and_recover),
    };
    return RUN_TESTS(tests);
}
