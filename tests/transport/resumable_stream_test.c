/* The resumable stream between two ends in one thread, over loopback connections that break. */
#include "control/socket/resumable_stream.h"
#include "control/socket/socket.h"
#include "support/options.h"
#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

enum { LONG_BYTES = 1 << 20, SMALL_SOCKET_BYTES = 16 * 1024 };

static struct end {
    struct resumable_stream stream;
    int socket;
} sender, receiver;

static void connect_ends(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket_open(AF_INET);
    socket_set_option(listener, SOL_SOCKET, SO_RCVBUF, SMALL_SOCKET_BYTES);
    assert_int_equal(bind(listener, (void *)&address, sizeof address) || listen(listener, 1), 0);
    getsockname(listener, (void *)&address, &(socklen_t){sizeof address});
    sender.socket = socket_open(AF_INET);
    assert_true(connect(sender.socket, (void *)&address, sizeof address) == 0 ||
                errno == EINPROGRESS);
    assert_int_equal(poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 5000), 1);
    receiver.socket = socket_accept(listener);
    socket_close(&listener);
}

static int open_ends(void **state) { return connect_ends(), 0; }

static int close_ends(void **state) {
    resumable_stream_free(&sender.stream);
    resumable_stream_free(&receiver.stream);
    socket_close(&sender.socket);
    socket_close(&receiver.socket);
    return 0;
}

static void await_input(void) {
    assert_int_equal(poll(&(struct pollfd){.fd = receiver.socket, .events = POLLIN}, 1, 5000), 1);
}

static void every_byte_arrives_once_across_resets(void **state) {
    static char bytes[LONG_BYTES];
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = (char)(i % 251);
    assert_int_equal(resumable_stream_append(&sender.stream, bytes, sizeof bytes), COMM_SUCCESS);
    int resends = 0;
    while (receiver.stream.received < sizeof bytes) {
        assert_int_equal(resumable_stream_send(&sender.stream, sender.socket, NULL, 0), 0);
        await_input();
        resumable_stream_poll_acknowledged(&sender.stream, sender.socket);
        socket_reset(&sender.socket);
        assert_int_equal(resumable_stream_drain(&receiver.stream, receiver.socket), COMM_SUCCESS);
        socket_reset(&receiver.socket);
        resends += receiver.stream.received < sender.stream.written;
        assert_true(resumable_stream_resume(&sender.stream, receiver.stream.received));
        connect_ends();
    }
    assert_true(resends > 0);
    assert_false(resumable_stream_has_unacknowledged(&sender.stream));
    assert_int_equal(buffer_size(&receiver.stream.input), sizeof bytes);
    assert_memory_equal(receiver.stream.input.bytes, bytes, sizeof bytes);
}

static void only_unacknowledged_bytes_are_copied(void **state) {
    struct iovec piece = {"abcdef", 6};
    assert_int_equal(resumable_stream_send(&sender.stream, sender.socket, &piece, 1), 0);
    assert_true(resumable_stream_resume(&sender.stream, 4));
    assert_int_equal(resumable_stream_append(&sender.stream, "abc", 3), COMM_SUCCESS);
    assert_int_equal(sender.stream.output.capacity, 0);
    assert_int_equal(resumable_stream_append(&sender.stream, "def", 3), COMM_SUCCESS);
    assert_int_equal(buffer_size(&sender.stream.output), 2);
    assert_memory_equal(sender.stream.output.bytes, "ef", 2);
}

static void a_direct_read_leaves_the_rest_in_the_input(void **state) {
    char first[4];
    struct iovec sent = {"abcdef", 6}, direct = {first, sizeof first};
    int error;
    assert_int_equal(resumable_stream_send(&sender.stream, sender.socket, &sent, 1), 0);
    await_input();
    assert_int_equal(
        resumable_stream_receive(&receiver.stream, receiver.socket, &direct, 16, &error), 0);
    assert_int_equal(error, 0);
    assert_int_equal(direct.iov_len, 4);
    assert_memory_equal(first, "abcd", 4);
    assert_int_equal(buffer_size(&receiver.stream.input), 2);
    assert_memory_equal(receiver.stream.input.bytes, "ef", 2);
    socket_close(&sender.socket);
    await_input();
    assert_int_equal(resumable_stream_receive(&receiver.stream, receiver.socket, NULL, 16, &error),
                     0);
    assert_int_equal(error, EPIPE);
}

static void an_impossible_offset_is_refused(void **state) {
    assert_int_equal(resumable_stream_append(&sender.stream, "abcdef", 6), COMM_SUCCESS);
    assert_false(resumable_stream_resume(&sender.stream, 1));
    assert_int_equal(resumable_stream_send(&sender.stream, sender.socket, NULL, 0), 0);
    assert_true(resumable_stream_resume(&sender.stream, 3));
    assert_false(resumable_stream_resume(&sender.stream, 2));
    assert_int_equal(sender.stream.written, 3);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, open_ends, close_ends)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_byte_arrives_once_across_resets),
        TEST(only_unacknowledged_bytes_are_copied),
        TEST(a_direct_read_leaves_the_rest_in_the_input),
        TEST(an_impossible_offset_is_refused),
    };
    return RUN_TESTS(tests);
}
