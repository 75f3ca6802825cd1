/* The event loop, as a member with a lock sees it. Runs beside other tests. */
#include "base/system.h"
#include "control/socket/event_loop.h"
#include "support/options.h"
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LIMIT_MS = 60 * 1000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int parkings, unlocked_uses;
static int descriptor;

/* Only the loop's thread takes the lock. */
static void note_use(void) {
    if (pthread_mutex_trylock(&lock) != 0) return;
    unlocked_uses++;
    pthread_mutex_unlock(&lock);
}

/* This takes the place of the C library's. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int epoll_ctl(int set, int operation, int watched, struct epoll_event *event) {
    note_use();
    parkings += watched == descriptor;
    return (int)syscall(SYS_epoll_ctl, set, operation, watched, event);
}

static void step(void *context) {
    struct event_loop_member *member = context;
    note_use();
    poller_watch(&member->poller, descriptor, POLLIN);
    poller_wake_at(&member->poller, system_now_ms() + 2L * EVENT_LOOP_QUIET_MS);
}

/* Otherwise another thread could close a socket, and its number be reused, in the meantime. */
static void a_member_is_stepped_and_parked_under_its_lock(void **state) {
    descriptor = eventfd(0, EFD_CLOEXEC);
    struct event_loop_member member = {.step = step, .context = &member, .lock = &lock};
    assert_int_equal(event_loop_join(&member, EVENT_LOOP_CONTROL), COMM_SUCCESS);
    for (int64_t end_ms = system_now_ms() + LIMIT_MS; !parkings && system_now_ms() < end_ms;)
        system_sleep_us(1000);
    event_loop_leave(&member);
    poller_free(&member.poller);
    close(descriptor);
    assert_int_not_equal(parkings, 0);
    assert_int_equal(unlocked_uses, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_member_is_stepped_and_parked_under_its_lock),
    };
    return RUN_TESTS(tests);
}
