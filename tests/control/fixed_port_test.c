/* Who may join at COMM_ID's port, and on which addresses it is open. */
#include "base/system.h"
#include "support/fault.h"
#include "support/job.h"
#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

static const comm_config_t on_host = {.size = sizeof on_host, .memory = COMM_MEMORY_HOST};

static comm_result_t join(comm_t *comm, int nranks, int rank) {
    comm_unique_id_t id;
    CHECK_OK(comm_get_unique_id(&id));
    return comm_init_rank_config(comm, nranks, id, rank, &on_host);
}

static void join_and_sum(int rank) {
    comm_t comm;
    int sum = 1;
    CHECK_OK(join(&comm, 2, rank));
    CHECK_OK(comm_all_reduce(&sum, &sum, 1, COMM_INT32, COMM_SUM, comm, NULL));
    CHECK(sum == 2);
    CHECK_OK(comm_destroy(comm));
}

static bool is_open(const char *host, int port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    CHECK(inet_pton(AF_INET, host, &address.sin_addr) == 1);
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    bool has_connected = connect(probe, (struct sockaddr *)&address, sizeof address) == 0;
    close(probe);
    return has_connected;
}

static void await_port(const char *host, int port) {
    while (!is_open(host, port)) system_sleep_us(2000);
}

/* ---- Batch jobs ---- */

struct two_jobs {
    const char *owner, *other; /* the variables of the port's owner, and of the other ranks */
    const char *refusal;       /* NULL if they may join */
    int port;
};

static void set_variables(const char *assignments) {
    char copy[256];
    snprintf(copy, sizeof copy, "%s", assignments);
    for (char *rest = copy, *value; (value = strsep(&rest, " "));) {
        const char *name = strsep(&value, "=");
        CHECK(value && setenv(name, value, 1) == 0);
    }
}

static void meet_another_job(struct rank *rank) {
    const struct two_jobs *jobs = rank->argument;
    set_variables(rank->index == 0 || (rank->index == 1 && jobs->refusal) ? jobs->owner
                                                                          : jobs->other);
    if (rank->index == 2) {
        comm_t comm;
        await_port("127.0.0.1", jobs->port);
        for (int posing_as = 1; posing_as >= 0; posing_as--) {
            CHECK_RESULT(join(&comm, 2, posing_as), COMM_ERROR_USAGE, jobs->refusal);
            CHECK(strstr(comm_get_last_error(NULL), "only if they share a COMM_SECRET"));
        }
        *(_Atomic bool *)rank->shared = true;
        return;
    }
    while (jobs->refusal && rank->index == 1 && !*(_Atomic bool *)rank->shared)
        system_sleep_us(2000);
    join_and_sum(rank->index);
}

static void run_two_jobs_by(const char *id_variable, struct two_jobs jobs) {
    char environment[512];
    int keeper;
    jobs.port = reserve_port(&keeper);
    snprintf(environment, sizeof environment,
             "SLURM_JOB_ID= SLURM_JOBID= PBS_JOBID= LSB_JOBID= SGE_ROOT= COBALT_JOBID= OAR_JOB_ID= "
             "FLUX_ENCLOSING_ID= FLUX_JOB_ID= COMM_INIT_TIMEOUT=10 %s=127.0.0.1:%d",
             id_variable, jobs.port);
    job_run(&(struct job){meet_another_job, &jobs, jobs.refusal ? 3 : 2, JOB_PROCESSES,
                          .environment = environment});
    close(keeper);
    assert_string_equal(job_stderr(0), "");
}

static void run_two_jobs(const char *owner, const char *other, const char *refusal) {
    run_two_jobs_by("COMM_ID", (struct two_jobs){owner, other, .refusal = refusal});
}

#define COMPONENTS " SLURM_JOB_ID_HET_GROUP_0=100 SLURM_JOB_ID_HET_GROUP_1=101"

static void another_job_is_refused_and_the_owner_goes_on(void **state) {
    run_two_jobs("SLURM_JOB_ID=100", "SLURM_JOB_ID=101",
                 "in use by Slurm job 100, but this rank belongs to Slurm job 101");
    run_two_jobs("SLURM_JOB_ID=100" COMPONENTS, "SLURM_JOB_ID=102" COMPONENTS, "Slurm job 102");
    run_two_jobs("PBS_JOBID=7[1].head", "PBS_JOBID=7[2].head", "PBS job 7[2].head");
    run_two_jobs("LSB_JOBID=7 LSB_JOBINDEX=1", "LSB_JOBID=7 LSB_JOBINDEX=2", "LSF job 7[2]");
    run_two_jobs("SGE_ROOT=/sge JOB_ID=7", "SGE_ROOT=/sge JOB_ID=8 SGE_TASK_ID=undefined",
                 "Grid Engine job 8.");
    run_two_jobs("FLUX_JOB_ID=fA", "FLUX_JOB_ID=fB", "Flux job fB");
    run_two_jobs("COBALT_JOBID=7", "OAR_JOB_ID=7", "Cobalt job 7, but this rank belongs to OAR");
}

static void the_same_holds_for_nccls_variable(void **state) {
    run_two_jobs_by("COMM_LIKE_NCCL=1 NCCL_COMM_ID",
                    (struct two_jobs){"SLURM_JOB_ID=1", "SLURM_JOB_ID=2", .refusal = "job 2"});
}

static void jobs_that_share_a_secret_join(void **state) {
    run_two_jobs("SLURM_JOB_ID=100 COMM_SECRET=ours", "SLURM_JOB_ID=101 COMM_SECRET=ours", NULL);
}

static void the_parts_of_one_job_join(void **state) {
    run_two_jobs("SLURM_JOB_ID=100 SLURM_STEP_ID=0", "SLURM_JOBID=100 SLURM_STEP_ID=1", NULL);
    run_two_jobs("SLURM_JOB_ID=100" COMPONENTS, "SLURM_JOB_ID=101" COMPONENTS, NULL);
    run_two_jobs("FLUX_ENCLOSING_ID=fJ FLUX_JOB_ID=fA", "FLUX_ENCLOSING_ID=fJ FLUX_JOB_ID=fB",
                 NULL);
    run_two_jobs("JOB_ID=not-of", "JOB_ID=a-scheduler", NULL);
}

static void a_rank_whose_launcher_dropped_the_variables_joins(void **state) {
    run_two_jobs("SLURM_JOB_ID=100", "SLURM_JOB_ID=", NULL);
    run_two_jobs("SLURM_JOB_ID=", "SLURM_JOB_ID=100", NULL);
}

/* ---- Addresses ---- */

#define FRONT "192.0.2.1"
#define BACK "198.51.100.1"
enum { PORT = 29500 };

struct exposure {
    const char *host, *interfaces; /* in rank 0's COMM_ID and COMM_SOCKET_IFNAME */
    bool is_front_open, is_back_open;
};

/* The host has two interfaces, and resolves its own name as Debian does. */
static void make_host(void) {
    if (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        rank_skip("it needs the right to make namespaces");
    /* NOLINTNEXTLINE(cert-env33-c): the command is a constant */
    if (system("PATH=$PATH:/usr/sbin:/sbin; ip link set lo up &&"
               "ip link add front up type veth peer name back && ip link set back up &&"
               "ip address add " FRONT "/24 dev front && ip address add " BACK "/24 dev back &&"
               "mount -t tmpfs tmpfs /run &&"
               "printf '127.0.0.1 localhost\\n127.0.1.1 node0\\n' >/run/hosts &&"
               "mount --bind /run/hosts /etc/hosts") != 0)
        rank_skip("it needs iproute2 and mount");
}

static void set_id(const char *host) {
    char id[64];
    snprintf(id, sizeof id, "%s:%d", host, PORT);
    setenv("COMM_ID", id, 1);
}

static void probe_the_port(struct rank *rank) {
    const struct exposure *exposure = rank->argument;
    setenv("COMM_SOCKET_IFNAME", exposure->interfaces, 1);
    if (rank->index == 0) make_host();
    rank_barrier();
    if (rank->index == 0) {
        set_id(exposure->host);
    } else {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/ns/net", rank_process(0));
        CHECK(setns(open(path, O_RDONLY), CLONE_NEWNET) == 0);
        await_port("127.0.0.1", PORT);
        /* Loopback is the first of its addresses to open. */
        if (exposure->is_front_open) await_port(FRONT, PORT);
        if (exposure->is_back_open) await_port(BACK, PORT);
        system_sleep_us(100000);
        CHECK(is_open(FRONT, PORT) == exposure->is_front_open);
        CHECK(is_open(BACK, PORT) == exposure->is_back_open);
        set_id(exposure->is_front_open ? FRONT : "127.0.0.1");
    }
    join_and_sum(rank->index);
}

static void run_exposure(struct exposure exposure) {
    job_run(&(struct job){probe_the_port, &exposure, 2, JOB_PROCESSES,
                          .environment = "COMM_INIT_TIMEOUT=10"});
}

static void a_loopback_address_listens_on_loopback_only(void **state) {
    run_exposure((struct exposure){"127.0.0.1", "", false, false});
    run_exposure((struct exposure){"127.0.0.5", "front", false, false});
    run_exposure((struct exposure){"localhost", "", false, false});
}

static void the_port_obeys_the_choice_of_interfaces(void **state) {
    run_exposure((struct exposure){FRONT, "", true, true});
    run_exposure((struct exposure){FRONT, "front", true, false});
    run_exposure((struct exposure){"0.0.0.0", "^back", true, false});
    run_exposure((struct exposure){"node0", "lo", false, false});
}

static void an_address_that_the_id_names_is_always_open(void **state) {
    run_exposure((struct exposure){FRONT, "lo", true, false});
}

static void a_host_name_that_is_loopback_at_home_is_open_to_others(void **state) {
    run_exposure((struct exposure){"node0", "", true, true});
    run_exposure((struct exposure){"node0", "front", true, false});
}

int main(void) {
    unsetenv("TEST_ENGINE");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_job_is_refused_and_the_owner_goes_on),
        cmocka_unit_test(the_same_holds_for_nccls_variable),
        cmocka_unit_test(jobs_that_share_a_secret_join),
        cmocka_unit_test(the_parts_of_one_job_join),
        cmocka_unit_test(a_rank_whose_launcher_dropped_the_variables_joins),
        cmocka_unit_test(a_loopback_address_listens_on_loopback_only),
        cmocka_unit_test(the_port_obeys_the_choice_of_interfaces),
        cmocka_unit_test(an_address_that_the_id_names_is_always_open),
        cmocka_unit_test(a_host_name_that_is_loopback_at_home_is_open_to_others),
    };
    return RUN_TESTS(tests);
}
