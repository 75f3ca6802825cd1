#include "transport/net/failover/failed_paths.h"

#include "control/bootstrap.h"
#include <stdio.h>
#include <string.h>

enum { ONE_EVENT_MS = 15000, EVENTS = 16 };

static struct event {
    char name[BOOTSTRAP_PATH_NAME_BYTES];
    bool is_return;
    int64_t ms; /* zero if there has been none */
} of_nics[EVENTS], of_ways[EVENTS];

/* The latest under the first `length` bytes of `way`. A new name takes the place of the oldest. */
static struct event *find_event(struct event *events, const char *way, size_t length) {
    struct event blank = {0}, *oldest = events;
    snprintf(blank.name, sizeof blank.name, "%.*s", (int)length, way);
    for (struct event *event = events; event < events + EVENTS; event++) {
        if (strcmp(event->name, blank.name) == 0) return event;
        if (event->ms < oldest->ms) oldest = event;
    }
    *oldest = blank;
    return oldest;
}

static bool is_over(const struct event *event, int64_t now_ms) {
    return !event->ms || now_ms >= event->ms + ONE_EVENT_MS;
}

bool ways_is_new_event(const char *way, bool is_return, int64_t now_ms) {
    struct event *event = find_event(of_nics, way, strcspn(way, " "));
    bool is_new = is_over(event, now_ms) || event->is_return != is_return;
    event->is_return = is_return;
    event->ms = now_ms;
    return is_new;
}

void ways_leave(const char *way, int64_t now_ms) {
    struct event *event = find_event(of_ways, way, strlen(way));
    if (is_over(event, now_ms)) event->ms = now_ms;
}

bool ways_was_left_after(const char *way, int64_t time_ms) {
    for (const struct event *event = of_ways; event < of_ways + EVENTS; event++)
        if (event->ms > time_ms && strcmp(event->name, way) == 0) return true;
    return false;
}
