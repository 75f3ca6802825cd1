/* What the links of a process, in all its communicators, know together of the ways that they take.
 *
 * A way is named as by pump_name_way. Only the thread that heals links calls these. */
#ifndef COMM_TRANSPORT_NET_FAILOVER_FAILED_PATHS_H
#define COMM_TRANSPORT_NET_FAILOVER_FAILED_PATHS_H

#include <stdbool.h>
#include <stdint.h>

/* Whether a link that has left `way`, or returned to it, is the first to tell of that event. One
 * event breaks many links, and those that it left by one NIC count as one. */
bool ways_is_new_event(const char *way, bool is_return, int64_t now_ms);

/* Notes that a link has had to leave `way` for another. This counts once an event, so that two ends
 * cannot drive each other's links to and fro. */
void ways_leave(const char *way, int64_t now_ms);

bool ways_was_left_after(const char *way, int64_t time_ms);

#endif
