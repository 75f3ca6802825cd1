#include "transport/net/nccl_plugin/close_watcher.h"

#include "base/system.h"
#include <sys/param.h>

/* A handshake usually takes microseconds, and a communicator closes its links one after another. So
 * a closing link is polled often at first, and then after a fraction of the time since
 * its socket last had input. */
enum { EAGER_MS = 2, SLEEP_DIVISOR = 16, MAX_SLEEP_MS = 10 };

static void step(void *context) {
    struct close_watcher *watcher = context;
    struct poller *poller = &watcher->member.poller;
    int64_t now_ms = system_now_ms();
    bool has_input = poller_is_ready(poller, watcher->socket);
    if (has_input) watcher->input_ms = now_ms;
    if (has_input || watcher->status.is_closing) watcher->status = watcher->progress(watcher);
    if (!watcher->status.socket_ended) poller_watch(poller, watcher->socket, POLLIN);

    int64_t quiet_ms = now_ms - watcher->input_ms;
    if (watcher->status.is_closing && quiet_ms < EAGER_MS) {
        event_loop_step_soon(&watcher->member);
    } else if (watcher->status.is_closing) {
        poller_wake_at(poller, now_ms + MIN(1 + quiet_ms / SLEEP_DIVISOR, MAX_SLEEP_MS));
    } else if (quiet_ms <= EVENT_LOOP_QUIET_MS) {
        poller_wake_at(poller, now_ms + 2L * EVENT_LOOP_QUIET_MS); /* That step gets it parked. */
    }
}

comm_result_t close_watcher_start(struct close_watcher *watcher) {
    watcher->member.step = step;
    watcher->member.context = watcher;
    watcher->input_ms = system_now_ms();
    return event_loop_join(&watcher->member, EVENT_LOOP_PLUGIN);
}

void close_watcher_stop(struct close_watcher *watcher) {
    event_loop_leave(&watcher->member);
    poller_free(&watcher->member.poller);
}
