/* The rendezvous and the control plane by themselves, with no engine above them. */
#include "base/system.h"
#include "control/bootstrap.h"
#include "control/control_plane.h"
#include "control/rendezvous/client.h"
#include "support/fault.h"
#include "support/job.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

struct member {
    struct journal journal;
    struct bootstrap *peers;
    struct settings settings;
    struct failure failure;
};

#define MUST(call) CHECK_THAT((call) == COMM_SUCCESS, "%s: %s", #call, error_message())

static comm_unique_id_t create_id(void) {
    struct settings settings;
    comm_unique_id_t id;
    MUST(settings_load(&settings));
    MUST(bootstrap_create_id(&id, &settings));
    return id;
}

static comm_unique_id_t share_id(const struct rank *rank) {
    comm_unique_id_t *shared = rank->shared;
    if (rank->index == 0) *shared = create_id();
    rank_barrier();
    comm_unique_id_t id = *shared;
    rank_barrier();
    return id;
}

static comm_result_t try_join(struct member *member, comm_unique_id_t id, int rank, int nranks) {
    *member = (struct member){.failure.rank = rank};
    struct bootstrap_owner owner = {&member->settings, &member->failure,
                                    .journal = &member->journal};
    return bootstrap_join(&member->peers, &id, rank, nranks, settings_load(&member->settings),
                          &owner);
}

static void join(struct member *member, const struct rank *rank) {
    MUST(try_join(member, share_id(rank), rank->index, rank->count));
}

static void check_gather(const struct member *member, int rank, int nranks, size_t bytes) {
    uint8_t *all = calloc(nranks * bytes + 1, 1);
    for (size_t i = rank * bytes; i < (rank + 1) * bytes; i++) all[i] = i % 251 + 1;
    MUST(bootstrap_all_gather(member->peers, all, bytes));
    for (size_t i = 0; i < nranks * bytes; i++) CHECK(all[i] == i % 251 + 1);
    free(all);
}

static void the_keyed_hash_is_siphash(void **state) {
    /* The example in the appendix of the SipHash paper. */
    struct auth_key key = {{0x0706050403020100, 0x0f0e0d0c0b0a0908}};
    const uint8_t message[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14};
    assert_true(auth_hash(key, message, sizeof message) == 0xa129ca6149be45e5);
}

static void gather_and_leave(struct rank *rank) {
    static const size_t sizes[] = {0, 1, 1000, 0, 300000};
    struct holdings before = {0};
    for (int round = 0; round < 3; round++) {
        if (round == 1) before = holdings_now(); /* a sanitizer starts a thread with the first */
        struct member member;
        join(&member, rank);
        for (int i = 0; i < COUNT_OF(sizes); i++)
            check_gather(&member, rank->index, rank->count, sizes[i]);
        bootstrap_leave(member.peers);
    }
    holdings_check(before);
}

static void ranks_gather_and_leave_nothing_behind(void **state) {
    static const int counts[] = {1, 2, 3, 5, 8};
    for (int i = 0; i < COUNT_OF(counts); i++) {
        job_run(&(struct job){gather_and_leave, .nranks = counts[i], .mode = JOB_PROCESSES});
        for (int rank = 0; rank < counts[i]; rank++) assert_string_equal(job_stderr(rank), "");
    }
}

static int await_socket(const struct member *member, int peer, uint32_t tag, bool is_outgoing) {
    for (int socket;; usleep(200)) {
        MUST(bootstrap_take_socket(member->peers, peer, tag, is_outgoing, &socket));
        if (socket >= 0) return socket;
    }
}

static void pass_sockets(struct rank *rank) {
    struct member member;
    join(&member, rank);
    int next = (rank->index + 1) % rank->count, previous = (rank->index + 2) % rank->count;
    for (int tag = 0; tag < 4; tag++) MUST(bootstrap_connect(member.peers, next, tag, 0));
    for (int tag = 3; tag >= 0; tag--) {
        int out = await_socket(&member, next, tag, true), word = 10 * rank->index + tag;
        int in = await_socket(&member, previous, tag, false);
        CHECK(write(out, &word, sizeof word) == sizeof word);
        CHECK(poll(&(struct pollfd){in, POLLIN, 0}, 1, -1) == 1);
        CHECK(read(in, &word, sizeof word) == sizeof word && word == 10 * previous + tag);
        pid_t child = fork();
        if (child == 0) _exit(fcntl(in, F_GETFD) >= 0);
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        bootstrap_close_socket(in);
        bootstrap_close_socket(out);
    }
    rank_barrier();
    bootstrap_leave(member.peers);
}

static void sockets_reach_their_tag_and_no_child(void **state) {
    job_run(&(struct job){pass_sockets, .nranks = 3, .mode = JOB_PROCESSES});
}

static void await_events(const struct member *member, int peer, uint32_t count) {
    while (bootstrap_socket_event_count(member->peers, peer) < count) usleep(200);
}

static void count_callback(void *callbacks, int peer) { ++*(_Atomic int *)callbacks; }

/* Of every two tries, the acceptor looks only once both have come. */
static void connect_again_and_again(struct rank *rank) {
    struct member member;
    join(&member, rank);
    _Atomic int callbacks = 0;
    bootstrap_set_socket_callback(member.peers, count_callback, (void *)&callbacks);
    CHECK(bootstrap_count_paths(member.peers, 1 - rank->index) == 1);
    rank_barrier();
    for (int turn = 1; turn <= 6; turn++) {
        int socket = -1, word;
        if (rank->index == 0) {
            MUST(bootstrap_try_path(member.peers, 1, 5, turn % 3 ? 0 : BOOTSTRAP_ANY_PATH));
            socket = await_socket(&member, 1, 5, true);
            CHECK(write(socket, &turn, sizeof turn) == sizeof turn);
        } else if (turn % 2 == 0) {
            await_events(&member, 0, turn);
            socket = await_socket(&member, 0, 5, false);
            CHECK(poll(&(struct pollfd){socket, POLLIN, 0}, 1, -1) == 1);
            CHECK(read(socket, &word, sizeof word) == sizeof word && word == turn);
            MUST(bootstrap_take_socket(member.peers, 0, 5, false, &word));
            CHECK(word == -1);
        }
        rank_barrier();
        bootstrap_close_socket(socket);
    }
    bootstrap_set_socket_callback(member.peers, NULL, NULL);
    CHECK(callbacks == 6);
    bootstrap_leave(member.peers);
}

static void a_later_connection_supersedes_an_earlier(void **state) {
    job_run(&(struct job){connect_again_and_again, .nranks = 2, .mode = JOB_PROCESSES});
}

static void pass_descriptors(struct rank *rank) {
    struct member member;
    join(&member, rank);
    int own = memfd_create("offer", 0), fetched, value;
    CHECK(write(own, &rank->index, sizeof value) == sizeof value);
    MUST(bootstrap_offer_descriptor(member.peers, 7, own));
    rank_barrier();
    for (int peer = 0; peer < rank->count; peer++) {
        MUST(bootstrap_fetch_descriptor(member.peers, peer, 7, &fetched));
        CHECK(pread(fetched, &value, sizeof value, 0) == sizeof value && value == peer);
    }
    rank_barrier();
    member.peers->book.endpoints[(rank->index + 1) % rank->count].salt++;
    CHECK(bootstrap_fetch_descriptor(member.peers, (rank->index + 1) % rank->count, 7, &fetched));
    CHECK(fetched == -1 && strstr(error_message(), "another secret"));
    bootstrap_withdraw_descriptor(member.peers, 7);
    MUST(bootstrap_fetch_descriptor(member.peers, rank->index, 7, &fetched));
    CHECK(fetched == -1);
    rank_barrier();
    bootstrap_leave(member.peers);
}

static void descriptors_go_only_to_those_with_the_key(void **state) {
    job_run(&(struct job){pass_descriptors, .nranks = 3, .mode = JOB_PROCESSES});
}

static void blame_the_cause(struct rank *rank) {
    struct member member;
    join(&member, rank);
    if (rank->index == 0) {
        CHECK(bootstrap_explain_withdrawal(member.peers, 1) == COMM_ERROR_REMOTE);
        CHECK(strstr(error_message(), "rank 1 failed while sharing memory"));
    }
    rank_barrier();
    if (rank->index == 2) {
        usleep(20000);
        failure_raise(&member.failure, error_set(COMM_ERROR_SYSTEM, "the disk is on fire"));
    }
    if (rank->index == 0) {
        CHECK(bootstrap_explain_withdrawal(member.peers, 1) != COMM_SUCCESS);
        CHECK_THAT(strstr(error_message(), "on fire"), "%s", error_message());
    }
    rank_barrier();
    bootstrap_leave(member.peers);
}

static void a_withdrawn_offer_is_put_down_to_the_failure_behind_it(void **state) {
    job_run(&(struct job){blame_the_cause, .nranks = 3, .mode = JOB_PROCESSES});
}

enum { FEW_DESCRIPTORS = 36, CROWD = 48 };

static void leave_few_descriptors(int rank, const void *argument) {
    limit_descriptors(holdings_now().descriptors + FEW_DESCRIPTORS);
}

static void crowd_in(struct rank *rank) {
    struct member member;
    join(&member, rank);
    check_gather(&member, rank->index, rank->count, 3);
    bootstrap_leave(member.peers);
}

static void crowd_in_but_one(struct rank *rank) {
    comm_unique_id_t id = share_id(rank);
    struct member member;
    bool is_last = rank->index == CROWD - 1;
    if (is_last) usleep(200000);
    CHECK(try_join(&member, id, is_last ? 9 : rank->index, CROWD) == COMM_ERROR_USAGE);
    CHECK(strstr(error_message(), "both claim to be rank 9"));
    rank_barrier();
}

static void a_rendezvous_serves_more_ranks_than_it_has_descriptors(void **state) {
    struct job job = {crowd_in, .nranks = CROWD, .mode = JOB_PROCESSES,
                      .prepare = leave_few_descriptors};
    job_run(&job);
    job.run = crowd_in_but_one;
    job_run(&job);
}

static void wait_for_a_rank_of_a_failed_parent(struct rank *rank) {
    comm_unique_id_t id = share_id(rank);
    struct member member = {.failure.rank = rank->index};
    struct failure *parent = (struct failure *)((comm_unique_id_t *)rank->shared + 1);
    if (rank->index == 2) {
        usleep(100000);
        failure_raise(parent, error_set(COMM_ERROR_REMOTE, "rank 7 died"));
        return;
    }
    struct bootstrap_owner owner = {&member.settings, &member.failure, &member.journal,
                                    .parent = parent};
    CHECK(bootstrap_join(&member.peers, &id, rank->index, 3, COMM_SUCCESS, &owner) ==
          COMM_ERROR_REMOTE);
    CHECK_THAT(strstr(error_message(), "parent communicator has failed: rank 7 died"), "%s",
               error_message());
}

static void a_split_stops_waiting_when_its_parent_fails(void **state) {
    job_run(&(struct job){wait_for_a_rank_of_a_failed_parent, .nranks = 3, .mode = JOB_THREADS});
}

static void join_as_a_later_release(struct rank *rank) {
    comm_unique_id_t id = share_id(rank);
    struct member member = {0};
    if (rank->index == 0) {
        CHECK(try_join(&member, id, 0, 2) == COMM_ERROR_USAGE);
    } else {
        struct poller poller = {0};
        struct rendezvous_client later = {
            &member.settings, &member.failure,
            .join = {.version = WIRE_VERSION + 1, .rank = 1, .nranks = 2}, .poller = &poller,
            .callback = &(struct connection){0}};
        CHECK(unique_id_decode(&later.unique_id, &id));
        CHECK(rendezvous_client_join(&later) == COMM_ERROR_USAGE);
        poller_free(&poller);
    }
    CHECK_THAT(strstr(error_message(), "rank 1 speaks wire version"), "%s", error_message());
}

static void both_sides_learn_of_another_wire_version(void **state) {
    job_run(&(struct job){join_as_a_later_release, .nranks = 2, .mode = JOB_PROCESSES});
}

enum { STRANGERS = 3 * LISTENER_MAX_PENDING };

/* A third say nothing, a third too little, and a third junk that begins with a huge length. */
static void send_strangers(int port, int sockets[STRANGERS]) {
    uint8_t junk[256];
    MUST(system_random(junk, sizeof junk));
    memset(junk, 0xff, sizeof(struct frame_header));
    for (int i = 0; i < STRANGERS; i++) {
        sockets[i] = connect_to_loopback(port);
        if (i % 3) send(sockets[i], junk, i % 3 == 1 ? 5 : sizeof junk, MSG_NOSIGNAL);
    }
}

static void meet_among_strangers(struct rank *rank) {
    comm_unique_id_t id = share_id(rank);
    struct unique_id unique_id;
    CHECK(unique_id_decode(&unique_id, &id));
    int at_rendezvous[STRANGERS], at_rank[STRANGERS];
    if (rank->index == 1) send_strangers(unique_id.endpoint.port, at_rendezvous);
    rank_barrier();
    int64_t start_ms = system_now_ms();
    struct member member;
    MUST(try_join(&member, id, rank->index, rank->count));
    if (rank->index == 1) {
        send_strangers(member.peers->book.endpoints[0].port, at_rank);
        MUST(bootstrap_connect(member.peers, 0, 0, 0));
    }
    bootstrap_close_socket(await_socket(&member, 1 - rank->index, 0, rank->index == 1));
    check_gather(&member, rank->index, rank->count, 8);
    CHECK(system_now_ms() - start_ms < 2000); /* far below the time that a stranger is given */
    if (rank->index == 0) CHECK(holdings_now().descriptors < LISTENER_MAX_PENDING + 20);
    for (int i = 2; rank->index == 1 && i < STRANGERS; i += 3) {
        uint8_t reply[64] = {0}, nothing[sizeof reply - sizeof(struct challenge)] = {0};
        recv(at_rank[i], reply, sizeof reply, MSG_WAITALL);
        CHECK(memcmp(reply + sizeof(struct challenge), nothing, sizeof nothing) == 0);
    }
    rank_barrier();
    MUST(failure_check(&member.failure));
    bootstrap_leave(member.peers);
}

static void strangers_neither_delay_nor_join(void **state) {
    job_run(&(struct job){meet_among_strangers, .nranks = 2, .mode = JOB_PROCESSES});
}

static void a_huge_length_is_refused_before_its_body(void **state) {
    struct message message;
    struct frame_header header = {MESSAGE_JOIN, WIRE_MAX_BYTES + 1};
    assert_int_equal(wire_decode(&message, (char *)&header, sizeof header), COMM_ERROR_REMOTE);
    header = (struct frame_header){MESSAGE_DATA, UINT32_MAX};
    assert_int_equal(wire_decode(&message, (char *)&header, sizeof header), COMM_ERROR_REMOTE);
}

static void a_failed_connect_lists_each_address(void **state) {
    int keeper, socket = -1;
    struct endpoint endpoint = {.port = reserve_port(&keeper),
                                .addresses = {4, 127, 0, 0, 1, 4, 127, 0, 0, 1}};
    struct connector *connector;
    assert_int_equal(connector_start(&connector, &endpoint, (struct auth_key){0},
                                     (struct greeting){0}, &(struct connector_options){0}),
                     0);
    struct poller poller = {0};
    comm_result_t result;
    while ((result = connector_step(connector, &poller, &socket)) == COMM_IN_PROGRESS) {
        connector_watch(connector, &poller);
        poller_wait(&poller);
    }
    char expected[128];
    snprintf(expected, sizeof expected, "tried 127.0.0.1:%d: refused, 127.0.0.1:%d: refused",
             endpoint.port, endpoint.port);
    assert_int_equal(result, COMM_ERROR_REMOTE);
    assert_string_equal(error_message(), expected);
    connector_free(connector);
    poller_free(&poller);
    close(keeper);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_keyed_hash_is_siphash),
        cmocka_unit_test(ranks_gather_and_leave_nothing_behind),
        cmocka_unit_test(sockets_reach_their_tag_and_no_child),
        cmocka_unit_test(a_later_connection_supersedes_an_earlier),
        cmocka_unit_test(descriptors_go_only_to_those_with_the_key),
        cmocka_unit_test(a_withdrawn_offer_is_put_down_to_the_failure_behind_it),
        cmocka_unit_test(a_rendezvous_serves_more_ranks_than_it_has_descriptors),
        cmocka_unit_test(a_split_stops_waiting_when_its_parent_fails),
        cmocka_unit_test(both_sides_learn_of_another_wire_version),
        cmocka_unit_test(strangers_neither_delay_nor_join),
        cmocka_unit_test(a_huge_length_is_refused_before_its_body),
        cmocka_unit_test(a_failed_connect_lists_each_address),
    };
    return RUN_TESTS(tests);
}
