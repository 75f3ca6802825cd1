#include "control/socket/poller.h"
#include "base/system.h"
#include <errno.h>
#include <sys/param.h>

void poller_watch(struct poller *poller, int socket, short events) {
    poller->ready_count = 0;
    if (socket < 0) return;
    if (poller->count == poller->capacity) {
        int capacity = 2 * poller->capacity + 32;
        struct pollfd *grown = realloc(poller->watched, capacity * sizeof *grown);
        poller->incomplete |= !grown;
        if (!grown) return;
        poller->watched = grown;
        poller->capacity = capacity;
    }
    poller->watched[poller->count++] = (struct pollfd){.fd = socket, .events = events};
}

void poller_wake_at(struct poller *poller, int64_t time_ms) {
    if (!poller->has_alarm || time_ms < poller->alarm_ms) poller->alarm_ms = time_ms;
    poller->has_alarm = true;
}

void poller_sleep(struct poller *poller) {
    system_begin_heartbeat();
    int64_t now_ms = system_now_ms();
    poller_wake_at(poller, now_ms + (poller->incomplete ? 5 : SYSTEM_HEARTBEAT_MS));
    int ready = poll(poller->watched, poller->count, (int)MAX(0, poller->alarm_ms - now_ms));
    poller->incomplete |= ready < 0 && errno != EINTR;
    if (ready < 0 && poller->incomplete) system_sleep_us(5000);
    system_end_heartbeat();
}

void poller_end_round(struct poller *poller) {
    poller->ready_count = 0;
    for (int i = 0; i < poller->count; i++)
        if (poller->watched[i].revents) poller->watched[poller->ready_count++] = poller->watched[i];
    poller->count = 0;
    poller->has_alarm = false;
}

void poller_wait(struct poller *poller) {
    poller_sleep(poller);
    poller_end_round(poller);
}

bool poller_is_ready(const struct poller *poller, int socket) {
    for (int i = 0; i < poller->ready_count; i++)
        if (poller->watched[i].fd == socket) return true;
    return poller->incomplete && socket >= 0;
}

void poller_free(struct poller *poller) { free(poller->watched); }
