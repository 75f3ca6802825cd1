/* Remembers which paths have failed lately, for all links of all communicators in a process.
 *
 * Paths have the names that failover_ops.h gives them. Only the thread that runs failover calls
 * these functions. */
#ifndef COMM_TRANSPORT_NET_FAILOVER_FAILED_PATHS_H
#define COMM_TRANSPORT_NET_FAILOVER_FAILED_PATHS_H

#include <stdbool.h>
#include <stdint.h>

/* Whether a link that has left `path`, or returned to it, is the first to report that event. One
 * event breaks many links, and all paths through one local NIC count as one here. */
bool failed_paths_is_new_event(const char *path, bool is_return, int64_t now_ms);

/* Records that a link has had to leave `path` for another. This counts only once for each event, so
 * that two hosts cannot drive each other's links back and forth. */
void failed_paths_add(const char *path, int64_t now_ms);

bool failed_paths_failed_after(const char *path, int64_t time_ms);

#endif
