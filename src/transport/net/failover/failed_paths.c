#include "transport/net/failover/failed_paths.h"

#include "control/bootstrap.h"
#include <stdio.h>
#include <string.h>

enum { ONE_EVENT_MS = 15000, EVENTS = 16 };

static struct event {
    char name[BOOTSTRAP_PATH_NAME_BYTES];
    bool is_return;
    int64_t ms; /* It happened at this time, which is zero in an unused entry. */
} of_nics[EVENTS], of_paths[EVENTS];

/* Finds the entry for the first `length` bytes of `path`. A new name replaces the oldest entry. */
static struct event *find_event(struct event *events, const char *path, size_t length) {
    struct event blank = {0}, *oldest = events;
    snprintf(blank.name, sizeof blank.name, "%.*s", (int)length, path);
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

bool failed_paths_is_new_event(const char *path, bool is_return, int64_t now_ms) {
    struct event *event = find_event(of_nics, path, strcspn(path, " "));
    bool is_new = is_over(event, now_ms) || event->is_return != is_return;
    event->is_return = is_return;
    event->ms = now_ms;
    return is_new;
}

void failed_paths_add(const char *path, int64_t now_ms) {
    struct event *event = find_event(of_paths, path, strlen(path));
    if (is_over(event, now_ms)) event->ms = now_ms;
}

bool failed_paths_failed_after(const char *path, int64_t time_ms) {
    for (const struct event *event = of_paths; event < of_paths + EVENTS; event++)
        if (event->ms > time_ms && strcmp(event->name, path) == 0) return true;
    return false;
}
