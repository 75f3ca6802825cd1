/* What every operation of the API does first and last. */
#ifndef COMM_API_ENTRY_H
#define COMM_API_ENTRY_H

#include "api/group.h"
#include "base/log.h"
#include "device/ranges.h"

/* The name of an operation's range in a profiler starts with this. */
#define RANGE_PREFIX "libcomm "

/* Turns the caller's handle into a communicator that is held and usable, and opens the range. An
 * error has been reported, and needs no entry_end. */
static inline comm_result_t entry_begin(comm_t *comm, const char *range) {
    comm_result_t result = communicator_hold_usable(*comm, comm);
    if (result == COMM_SUCCESS)
        ranges_begin(range);
    else
        group_return(*comm ? (*comm)->rank : NO_RANK, result);
    return result;
}

/* Reports the operation's result, and returns it. */
static inline comm_result_t entry_end(comm_t comm, comm_result_t result) {
    result = group_return_for(comm, result);
    ranges_end();
    communicator_drop(comm);
    return result;
}

/* Writes the operation's line for COMM_DEBUG=calls. The format describes its arguments. */
#define ENTRY_LOG(comm, range, format, ...)                                                        \
    do {                                                                                           \
        if (!log_enabled(LOG_CALLS)) break;                                                        \
        const struct rank_table *previous = log_use_rank_table(&(comm)->rank_table);               \
        log_info((comm)->rank, "%s " format, (range) + sizeof RANGE_PREFIX - 1, __VA_ARGS__);      \
        log_use_rank_table(previous);                                                              \
    } while (0)

#endif
