/* The tcp transport's receiving end, fed by hand through a loopback connection. */
#include "support/options.h"
#include "transport/net/tcp/link.h"
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { DEPTH = 2, SLOT_BYTES = 16 };

static struct {
    int feed;
    comm_transport_ring_t ring;
    comm_transport_slot_t slots[DEPTH];
    char payload[DEPTH + 1][SLOT_BYTES]; /* the last must stay untouched */
    void *link;
    uint64_t done;
} end;

static int open_end(void **state) {
    memset(&end, 0, sizeof end);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    end.feed = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, length) || listen(listener, 1) ||
        getsockname(listener, (void *)&address, &length) ||
        connect(end.feed, (void *)&address, length))
        return -1;
    end.ring = (comm_transport_ring_t){.socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK),
                                       .depth = DEPTH,
                                       .slot_bytes = SLOT_BYTES,
                                       .slots = end.slots,
                                       .payload = end.payload[0]};
    close(listener);
    return tcp_transport.create(&end.link, NULL, &end.ring, NULL);
}

static int close_end(void **state) {
    tcp_transport.destroy(end.link);
    return close(end.feed) | close(end.ring.socket);
}

/* With no bytes, ends the stream. */
static comm_result_t feed(const void *bytes, size_t count) {
    assert_int_equal(count ? write(end.feed, bytes, count) : shutdown(end.feed, SHUT_WR), count);
    assert_int_equal(poll(&(struct pollfd){.fd = end.ring.socket, .events = POLLIN}, 1, 5000), 1);
    return tcp_transport.progress(end.link, DEPTH, &end.done);
}

static const struct {
    comm_transport_slot_t slot;
    char payload[SLOT_BYTES];
} full = {{SLOT_BYTES, {11, 22}}, "fifteen letters"};

static void a_slot_that_trickles_in_finishes_with_its_last_byte(void **state) {
    for (size_t i = 0; i < sizeof full; i++) {
        assert_int_equal(end.done, 0);
        assert_int_equal(feed((const char *)&full + i, 1), COMM_SUCCESS);
    }
    assert_int_equal(end.done, 1);
    assert_memory_equal(&end.slots[0], &full.slot, sizeof full.slot);
    assert_string_equal(end.payload[0], full.payload);
    assert_int_equal(feed(NULL, 0), COMM_SUCCESS);
}

static void an_end_within_a_slot_is_an_error(void **state) {
    assert_int_equal(feed(&full, sizeof full - 1), COMM_SUCCESS);
    assert_int_equal(feed(NULL, 0), COMM_ERROR_REMOTE);
    assert_int_equal(end.done, 0);
}

static void a_length_beyond_the_slot_is_refused(void **state) {
    assert_int_equal(feed(&full, sizeof full), COMM_SUCCESS);
    comm_transport_slot_t too_long[4] = {{.bytes = SLOT_BYTES + 1}, {1, {1, 1}}};
    assert_int_equal(feed(too_long, sizeof too_long), COMM_ERROR_REMOTE);
    assert_int_equal(end.done, 1);
    assert_int_equal(end.payload[DEPTH][0], 0);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, open_end, close_end)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_slot_that_trickles_in_finishes_with_its_last_byte),
        TEST(an_end_within_a_slot_is_an_error),
        TEST(a_length_beyond_the_slot_is_refused),
    };
    return RUN_TESTS(tests);
}
