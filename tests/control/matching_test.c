/* Communicators that share a COMM_ID get their own ranks, whoever made the ids and whoever is late.
 * Runs beside other tests. */
#include "base/system.h"
#include "support/fault.h"
#include "support/job.h"
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LATE_US = 300000 };

static const comm_config_t on_host = {.size = sizeof on_host, .memory = COMM_MEMORY_HOST};

static comm_unique_id_t own_id(void) {
    comm_unique_id_t id;
    CHECK_OK(comm_get_unique_id(&id));
    return id;
}

/* Collective. */
static comm_unique_id_t id_from(const struct rank *rank, int maker) {
    comm_unique_id_t *shared = rank->shared;
    rank_barrier();
    if (rank->index == maker) *shared = own_id();
    rank_barrier();
    return *shared;
}

/* `members` has a digit for each rank of a communicator: its index in the job. */
static void start(const struct rank *rank, comm_t *comm, comm_unique_id_t id, const char *members) {
    const char *own = strchr(members, '0' + rank->index);
    *comm = NULL;
    if (own) CHECK_OK(comm_init_rank_config(comm, strlen(members), id, own - members, &on_host));
}

/* `purpose` tells communicators of the same members apart. */
static void check_and_destroy(const struct rank *rank, comm_t comm, const char *members,
                              char purpose) {
    if (!comm) return;
    char own[2] = {'0' + rank->index, purpose}, all[8][2];
    CHECK_OK(comm_all_gather(own, all, sizeof own, COMM_INT8, comm, NULL));
    for (int i = 0; members[i]; i++)
        CHECK_THAT(all[i][0] == members[i] && all[i][1] == purpose, "rank %d of %s%c is %.2s", i,
                   members, purpose, all[i]);
    CHECK_OK(comm_destroy(comm));
}

static void create(const struct rank *rank, comm_unique_id_t id, const char *members,
                   char purpose) {
    comm_t comm;
    start(rank, &comm, id, members);
    check_and_destroy(rank, comm, members, purpose);
}

struct pair {
    int makers[2]; /* of the ids; -1 for every rank itself */
    const char *members[2];
    int late;
    bool at_once;
};

static void create_pair(struct rank *rank) {
    const struct pair *pair = rank->argument;
    comm_unique_id_t ids[2];
    comm_t comms[2];
    for (int i = 0; i < rank->index; i++) own_id(); /* ranks need not have made equally many */
    for (int i = 0; i < 2; i++)
        ids[i] = pair->makers[i] < 0 ? own_id() : id_from(rank, pair->makers[i]);
    if (rank->index == pair->late) system_sleep_us(LATE_US);
    if (pair->at_once) CHECK_OK(comm_group_start());
    for (int i = 0; i < 2; i++) start(rank, &comms[i], ids[i], pair->members[i]);
    if (pair->at_once) CHECK_OK(comm_group_end());
    for (int i = 0; i < 2; i++) check_and_destroy(rank, comms[i], pair->members[i], 'a' + i);
}

static void run_job(struct job job) {
    char environment[128];
    int keeper;
    snprintf(environment, sizeof environment, "COMM_INIT_TIMEOUT=10 COMM_ID=127.0.0.1:%d",
             reserve_port(&keeper));
    job.environment = environment;
    job_run(&job);
    close(keeper);
}

static void run(void (*each)(struct rank *), int nranks) {
    run_job((struct job){each, .nranks = nranks, .mode = JOB_PROCESSES});
}

static void run_pair(int nranks, struct pair pair) {
    for (int at_once = 0; at_once < 2; at_once++) {
        pair.at_once = at_once;
        run_job((struct job){create_pair, &pair, nranks, .mode = JOB_PROCESSES});
    }
}

static void an_early_rank_waits_for_the_communicator_of_its_id(void **state) {
    struct pair pair = {{0, 0}, {"01", "02"}, .late = 1};
    run_pair(3, pair);
    run_job((struct job){create_pair, &pair, 3, .mode = JOB_THREADS});
}

static void the_maker_of_an_id_need_not_be_rank_zero(void **state) {
    run_pair(3, (struct pair){{1, 2}, {"01", "02"}, .late = 1});
    run_pair(3, (struct pair){{2, 2}, {"01", "02"}, .late = 1});
    run_pair(4, (struct pair){{3, 3}, {"01", "02"}, .late = 1});
}

static void two_processes_can_be_rank_zero_at_once(void **state) {
    run_pair(4, (struct pair){{0, 2}, {"01", "23"}, .late = 1});
    run_pair(4, (struct pair){{0, 2}, {"01", "23"}, .late = 3});
    run_pair(3, (struct pair){{0, 2}, {"01", "21"}, .late = 0});
}

static void ids_that_every_rank_makes_pair_up_in_order(void **state) {
    for (int late = 0; late < 2; late++)
        run_pair(3, (struct pair){{-1, -1}, {"012", "012"}, .late = late});
    run_pair(3, (struct pair){{-1, -1}, {"012", "01"}, .late = 2});
    struct pair pair = {{-1, -1}, {"012", "102"}, .late = 2};
    run_job((struct job){create_pair, &pair, 3, .mode = JOB_PROCESSES});
    run_job((struct job){create_pair, &pair, 3, .mode = JOB_THREADS});
}

static void a_sent_id_may_follow_or_precede_own_ones(void **state) {
    run_pair(3, (struct pair){{-1, 0}, {"01", "02"}, .late = 1});
    run_pair(3, (struct pair){{0, -1}, {"012", "012"}, .late = 1});
    run_pair(3, (struct pair){{0, -1}, {"012", "021"}, .late = 1});
    run_pair(3, (struct pair){{-1, 0}, {"012", "012"}, .late = 0});
}

/* Rank 0 sends its id to rank 1, rank 3 sends its own to rank 2, and rank 4 keeps its own. */
static void mix_ids_in_one_communicator(struct rank *rank) {
    comm_unique_id_t ids[] = {id_from(rank, 0), id_from(rank, 3), own_id()};
    if (rank->index == 3) system_sleep_us(LATE_US);
    for (int use = 0; use < 2; use++) create(rank, ids[rank->index / 2], "01234", 'a' + use);
}

static void one_communicator_may_mix_ids_and_use_them_again(void **state) {
    run(mix_ids_in_one_communicator, 5);
}

static void drive_two_ranks(struct rank *rank) {
    comm_t comms[2];
    int sums[2] = {1, 1};
    CHECK_OK(comm_group_start());
    for (int i = 1; i >= 0; i--)
        CHECK_OK(comm_init_rank_config(&comms[i], 4, own_id(), 2 * rank->index + i, &on_host));
    CHECK_OK(comm_group_end());
    CHECK_OK(comm_group_start());
    for (int i = 0; i < 2; i++)
        CHECK_OK(comm_all_reduce(&sums[i], &sums[i], 1, COMM_INT32, COMM_SUM, comms[i], NULL));
    CHECK_OK(comm_group_end());
    CHECK(sums[0] == 4 && sums[1] == 4);
    for (int i = 0; i < 2; i++) CHECK_OK(comm_destroy(comms[i]));
}

static void one_thread_may_make_an_id_for_each_of_its_ranks(void **state) {
    run(drive_two_ranks, 2);
}

static void fork_the_rank(struct rank *rank) {
    comm_unique_id_t id = own_id();
    pid_t child = fork();
    if (child == 0) {
        create(rank, id, "01", 'a');
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void each_host_may_make_an_id_and_fork_its_ranks(void **state) { run(fork_the_rank, 2); }

/* The child is this program anew, under a shell. It reads its id from a pipe. */
static pid_t spawn_rank(comm_unique_id_t id, int index, const char *members, char purpose) {
    int ends[2];
    CHECK(pipe(ends) == 0 && write(ends[1], &id, sizeof id) == sizeof id);
    char command[128];
    snprintf(command, sizeof command, "/proc/%d/exe %d %d %s %c; exit", getpid(), ends[0], index,
             members, purpose);
    pid_t child;
    CHECK(posix_spawn(&child, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", command, NULL},
                      environ) == 0);
    close(ends[0]);
    close(ends[1]);
    return child;
}

/* It is outside the job, and so reports by its exit status alone. */
static int be_a_spawned_rank(char **arguments) {
    comm_unique_id_t id;
    comm_t comm;
    const char *members = arguments[2];
    char own[2] = {arguments[1][0], arguments[3][0]}, all[8][2];
    int nranks = strlen(members), rank = strchr(members, own[0]) - members;
    if (read(strtol(arguments[0], NULL, 10), &id, sizeof id) != sizeof id ||
        comm_init_rank_config(&comm, nranks, id, rank, &on_host) ||
        comm_all_gather(own, all, sizeof own, COMM_INT8, comm, NULL) || comm_destroy(comm))
        return 1;
    for (int i = 0; i < nranks; i++)
        if (all[i][0] != members[i] || all[i][1] != own[1]) return 2;
    return 0;
}

static void await_children(const pid_t *children, int count) {
    for (int i = 0, status; i < count; i++)
        CHECK_THAT(waitpid(children[i], &status, 0) == children[i] && status == 0,
                   "child %d ended with %#x", i, status);
}

static void spawn_two_ranks(struct rank *rank) {
    comm_unique_id_t id = own_id();
    pid_t children[2];
    for (int i = 0; i < 2; i++) children[i] = spawn_rank(id, 2 * rank->index + i, "0123", 'a');
    await_children(children, 2);
}

static void each_host_may_make_an_id_and_spawn_its_ranks(void **state) { run(spawn_two_ranks, 2); }

/* The second communicator's rank 1 comes while only the first is open, and has that place free. */
static void spawn_two_communicators(struct rank *rank) {
    comm_unique_id_t first = own_id(), second = own_id();
    pid_t children[4] = {spawn_rank(first, 0, "01", 'a'), spawn_rank(second, 3, "23", 'b')};
    system_sleep_us(LATE_US);
    children[2] = spawn_rank(first, 1, "01", 'a');
    children[3] = spawn_rank(second, 2, "23", 'b');
    await_children(children, 4);
}

static void a_launchers_two_ids_make_two_communicators(void **state) {
    run(spawn_two_communicators, 1);
}

struct creation {
    const struct rank *rank;
    comm_unique_id_t id;
    char purpose;
    pthread_t thread;
};

static void *create_in_thread(void *argument) {
    const struct creation *creation = argument;
    create(creation->rank, creation->id, "01", creation->purpose);
    return NULL;
}

static void start_threads_in_opposite_orders(struct rank *rank) {
    struct creation creations[2];
    for (int i = 0; i < 2; i++)
        creations[i] = (struct creation){rank, own_id(), .purpose = 'a' + i};
    for (int i = 0; i < 2; i++) {
        struct creation *creation = &creations[i ^ rank->index];
        CHECK(pthread_create(&creation->thread, NULL, create_in_thread, creation) == 0);
        system_sleep_us(LATE_US / 3);
    }
    for (int i = 0; i < 2; i++) pthread_join(creations[i].thread, NULL);
}

static void own_ids_keep_their_order_on_other_threads(void **state) {
    run(start_threads_in_opposite_orders, 2);
}

/* Rank 1's process passes two ranks from one thread. They could be of one communicator or two. */
static void swap_ranks_at_once(struct rank *rank) {
    comm_t comms[2];
    CHECK_OK(comm_group_start());
    for (int i = 0; i < 2; i++)
        CHECK_OK(comm_init_rank_config(&comms[i], 3, own_id(), rank->index * (1 + i), &on_host));
    CHECK_RESULT(comm_group_end(), COMM_ERROR_USAGE, "cannot tell two communicators");
}

static void own_ids_that_could_mean_either_communicator_are_refused(void **state) {
    run(swap_ranks_at_once, 2);
}

static void come_with_an_id_that_rank_zero_lacks(struct rank *rank) {
    comm_unique_id_t used = id_from(rank, 0), unused = id_from(rank, 0);
    comm_t comm;
    if (rank->index == 1) {
        setenv("COMM_INIT_TIMEOUT", "1", 1);
        CHECK_RESULT(comm_init_rank(&comm, 2, unused, 1), COMM_ERROR_TIMEOUT,
                     "none with this rank's id");
    }
    create(rank, used, "01", 'a');
}

static void a_rank_with_another_id_is_told_so_and_harms_nobody(void **state) {
    run(come_with_an_id_that_rank_zero_lacks, 2);
}

static void find_the_port_taken(struct rank *rank) {
    comm_t comm;
    comm_unique_id_t id = own_id();
    if (rank->index == 1) {
        system_sleep_us(LATE_US);
        setenv("COMM_SECRET", "of another job", 1);
        CHECK_RESULT(comm_init_rank(&comm, 2, own_id(), 0), COMM_ERROR_SYSTEM, "by another job");
    }
    create(rank, id, "01", 'a');
}

static void a_port_that_another_job_has_is_named(void **state) { run(find_the_port_taken, 2); }

int main(int argc, char **argv) {
    if (argc == 5) return be_a_spawned_rank(argv + 1);
    unsetenv("TEST_ENGINE");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_early_rank_waits_for_the_communicator_of_its_id),
        cmocka_unit_test(the_maker_of_an_id_need_not_be_rank_zero),
        cmocka_unit_test(two_processes_can_be_rank_zero_at_once),
        cmocka_unit_test(ids_that_every_rank_makes_pair_up_in_order),
        cmocka_unit_test(a_sent_id_may_follow_or_precede_own_ones),
        cmocka_unit_test(one_communicator_may_mix_ids_and_use_them_again),
        cmocka_unit_test(one_thread_may_make_an_id_for_each_of_its_ranks),
        cmocka_unit_test(each_host_may_make_an_id_and_fork_its_ranks),
        cmocka_unit_test(each_host_may_make_an_id_and_spawn_its_ranks),
        cmocka_unit_test(a_launchers_two_ids_make_two_communicators),
        cmocka_unit_test(own_ids_keep_their_order_on_other_threads),
        cmocka_unit_test(own_ids_that_could_mean_either_communicator_are_refused),
        cmocka_unit_test(a_rank_with_another_id_is_told_so_and_harms_nobody),
        cmocka_unit_test(a_port_that_another_job_has_is_named),
    };
    return RUN_TESTS(tests);
}
