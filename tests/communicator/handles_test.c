/* A handle that is used where it is not valid gives an error, and touches nobody else's. */
#include "base/system.h"
#include "support/job.h"
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* More communicators than the library keeps apart after they are closed. */
enum { MANY = 40 };

static comm_t create_alone(void) {
    comm_t comm;
    CHECK_OK(comm_init_all(&comm, 1, NULL));
    return comm;
}

static void check_works(comm_t comm, int nranks) {
    int sum = 1;
    CHECK_OK(comm_all_reduce(&sum, &sum, 1, COMM_INT32, COMM_SUM, comm, NULL));
    CHECK(sum == nranks);
}

static void check_every_call_refuses(comm_t comm, comm_result_t result, const char *words) {
    int data[4] = {0}, *out = data + 2;
    comm_t child;
    comm_op_t op;
    comm_result_t state;
    comm_registration_t registration;
#define REFUSED(call) CHECK_RESULT(call, result, words)
    REFUSED(comm_all_reduce(data, out, 1, COMM_INT32, COMM_SUM, comm, NULL));
    REFUSED(comm_all_gather(data, out, 1, COMM_INT32, comm, NULL));
    REFUSED(comm_reduce_scatter(data, out, 1, COMM_INT32, COMM_SUM, comm, NULL));
    REFUSED(comm_reduce(data, out, 1, COMM_INT32, COMM_SUM, 0, comm, NULL));
    REFUSED(comm_broadcast(data, out, 1, COMM_INT32, 0, comm, NULL));
    REFUSED(comm_all_to_all(data, out, 1, COMM_INT32, comm, NULL));
    REFUSED(comm_gather(data, out, 1, COMM_INT32, 0, comm, NULL));
    REFUSED(comm_scatter(data, out, 1, COMM_INT32, 0, comm, NULL));
    REFUSED(comm_send(data, 1, COMM_INT32, 0, comm, NULL));
    REFUSED(comm_recv(data, 1, COMM_INT32, 0, comm, NULL));
    REFUSED(comm_split(comm, 0, 0, &child, NULL));
    REFUSED(comm_count(comm, out));
    REFUSED(comm_rank(comm, out));
    REFUSED(comm_device(comm, out));
    REFUSED(comm_get_async_error(comm, &state));
    REFUSED(comm_op_create_premul_sum(&op, data, COMM_INT32, COMM_MEMORY_HOST, comm));
    REFUSED(comm_op_destroy(op, comm));
    REFUSED(comm_register(comm, data, sizeof data, &registration));
    REFUSED(comm_deregister(comm, (comm_registration_t)data));
    REFUSED(comm_synchronize(comm));
    REFUSED(comm_finalize(comm));
    REFUSED(comm_destroy(comm));
    REFUSED(comm_abort(comm));
    CHECK(comm_get_version(NULL) != COMM_SUCCESS && strstr(comm_get_last_error(comm), words));
}

static void check_is_unknown(comm_t comm) {
    check_every_call_refuses(comm, COMM_ERROR_ARGUMENT, "is no communicator of this process");
}

static void garbage_is_no_communicator(struct rank *rank) {
    comm_t comm = create_alone();
    check_is_unknown((comm_t)rank);
    check_is_unknown((comm_t)UINTPTR_MAX);
    for (int bit = 0; bit < 64; bit++) {
        check_is_unknown((comm_t)((uintptr_t)1 << bit));
        check_is_unknown((comm_t)((uintptr_t)comm ^ (uintptr_t)1 << bit));
    }
    check_works(comm, 1);
    CHECK_OK(comm_destroy(comm));
}

static void a_handle_whose_memory_is_reused_reaches_no_other_communicator(struct rank *rank) {
    comm_t old = create_alone(), comms[MANY];
    CHECK_OK(comm_destroy(old));
    for (int i = 0; i < MANY; i++) CHECK_OK(comm_destroy(create_alone()));
    for (int i = 0; i < MANY; i++) comms[i] = create_alone();
    check_is_unknown(old);
    for (int i = 0; i < MANY; i++) {
        check_works(comms[i], 1);
        CHECK_OK(comm_destroy(comms[i]));
    }
}

static void a_handle_that_was_just_closed_can_be_polled_and_closed_again(struct rank *rank) {
    comm_t comm = rank_connect(rank, 1, NULL), *shared = rank->shared;
    if (comm) *shared = comm;
    rank_barrier();
    if (comm) CHECK_OK(comm_abort(comm));
    while (rank_state_of(*shared) != COMM_ERROR_ABORTED) system_sleep_us(10);
    CHECK_OK(comm_abort(*shared));
    rank_barrier();
    CHECK_OK(comm_destroy(*shared));
    CHECK_RESULT(comm_finalize(*shared), COMM_ERROR_ABORTED, "was aborted");
}

struct parts {
    comm_t comm;
    comm_op_t op;
    comm_registration_t registration;
};

static struct parts add_parts(comm_t comm, void *buffer) {
    struct parts parts = {.comm = comm};
    CHECK_OK(comm_op_create_premul_sum(&parts.op, &(int){2}, COMM_INT32, COMM_MEMORY_HOST, comm));
    CHECK_OK(comm_register(comm, buffer, 4, &parts.registration));
    return parts;
}

static void end_parts(struct parts parts) {
    CHECK_OK(comm_op_destroy(parts.op, parts.comm));
    CHECK_OK(comm_deregister(parts.comm, parts.registration));
}

static void check_parts_are_refused(struct parts parts, comm_t comm) {
    int value = 1;
    CHECK_RESULT(comm_all_reduce(&value, &value, 1, COMM_INT32, parts.op, comm, NULL),
                 COMM_ERROR_ARGUMENT, "no operator of this communicator");
    CHECK_RESULT(comm_op_destroy(parts.op, comm), COMM_ERROR_ARGUMENT, "no operator");
    CHECK_RESULT(comm_deregister(comm, parts.registration), COMM_ERROR_ARGUMENT, "no registration");
}

static void handles_of_another_process_are_refused(struct rank *rank) {
    struct parts *all = rank->shared;
    comm_t comm = rank_connect(rank, 2, NULL);
    all[rank->index] = add_parts(comm, all);
    rank_barrier();
    check_is_unknown(all[1 - rank->index].comm);
    check_parts_are_refused(all[1 - rank->index], comm);
    end_parts(all[rank->index]);
    check_works(comm, 2);
    rank_leave(rank, comm);
}

static void
operators_and_registrations_are_valid_only_where_and_while_they_live(struct rank *rank) {
    comm_t comm = rank_connect(rank, 2, NULL), other = rank_connect(rank, 2, NULL);
    void *buffer;
    CHECK_OK(comm_mem_alloc(&buffer, 4096));
    struct parts ended = add_parts(comm, buffer);
    end_parts(ended);
    struct parts live = add_parts(comm, buffer), foreign = add_parts(other, buffer);
    check_parts_are_refused(ended, comm);
    check_parts_are_refused(foreign, comm);
    check_parts_are_refused((struct parts){comm, 1024, (comm_registration_t)rank}, comm);
    end_parts(live);
    end_parts(foreign);
    rank_leave(rank, comm);
    rank_leave(rank, other);
    CHECK_OK(comm_mem_free(buffer));
}

static void in_a_child(void (*run)(comm_t), comm_t comm) {
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        run(comm);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK_THAT(status == 0, "the child ended with status %#x", status);
}

static void use_inherited(comm_t comm) {
    check_every_call_refuses(comm, COMM_ERROR_USAGE, "the process that forked this one");
}

static void end_inherited_group(comm_t comm) {
    CHECK_RESULT(comm_group_end(), COMM_ERROR_USAGE, "the process that forked this one");
}

static void a_forked_child_cannot_act_for_its_parent(struct rank *rank) {
    comm_t comm = rank_connect(rank, 2, NULL), half;
    in_a_child(use_inherited, comm);
    check_works(comm, 2);

    int sum = 1;
    CHECK_OK(comm_group_start());
    CHECK_OK(comm_all_reduce(&sum, &sum, 1, COMM_INT32, COMM_SUM, comm, NULL));
    in_a_child(end_inherited_group, comm);
    CHECK_OK(comm_split(comm, rank->index, 0, &half, NULL));
    in_a_child(end_inherited_group, comm);
    CHECK_OK(comm_group_end());
    CHECK(sum == 2);
    check_works(comm, 2);
    rank_leave(rank, half);
    rank_leave(rank, comm);
}

static void create_own(comm_t inherited) {
    for (int i = 0; i < MANY; i++) {
        comm_t comm = create_alone();
        check_works(comm, 1);
        CHECK_OK(comm_destroy(comm));
    }
    use_inherited(inherited);
}

static void a_forked_child_can_create_its_own(struct rank *rank) {
#ifdef __SANITIZE_THREAD__
    rank_skip("ThreadSanitizer allows no new thread after the fork of a process with threads");
#endif
    comm_t comm = create_alone();
    in_a_child(create_own, comm);
    check_works(comm, 1);
    CHECK_OK(comm_destroy(comm));
}

static void get_an_error(comm_t comm) {
    CHECK_RESULT(comm_finalize(comm), COMM_ERROR_ARGUMENT, "NULL");
}

static void a_fork_beside_a_thread_that_reads_errors_does_not_hang_the_child(struct rank *rank) {
    atomic_bool *is_done = rank->shared;
    while (rank->index == 1 && !*is_done) comm_get_last_error(NULL);
    for (int i = 0; rank->index == 0 && i < 50; i++) in_a_child(get_an_error, NULL);
    *is_done = true;
}

int main(void) {
    unsetenv("TEST_ENGINE");
    const struct CMUnitTest tests[] = {
        JOB_TEST(garbage_is_no_communicator, .nranks = 1),
        JOB_TEST(a_handle_whose_memory_is_reused_reaches_no_other_communicator, .nranks = 1),
        JOB_TEST(a_handle_that_was_just_closed_can_be_polled_and_closed_again, .nranks = 3),
        JOB_TEST(handles_of_another_process_are_refused, .nranks = 2, .mode = JOB_PROCESSES),
        JOB_TEST(operators_and_registrations_are_valid_only_where_and_while_they_live, .nranks = 2),
        JOB_TEST(a_forked_child_cannot_act_for_its_parent, .nranks = 2, .mode = JOB_PROCESSES),
        JOB_TEST(a_forked_child_can_create_its_own, .nranks = 1),
        JOB_TEST(a_fork_beside_a_thread_that_reads_errors_does_not_hang_the_child, .nranks = 2),
    };
    return RUN_TESTS(tests);
}
