/* Blocks and releases GPU streams, so that a test decides what is still running. */
#ifndef TESTS_SUPPORT_STREAMS_H
#define TESTS_SUPPORT_STREAMS_H

#include "batch.h"

enum { SETTLE_US = 30000 };

void *pinned_page(void);

/* A barrier is a pinned word that blocks a stream until it is lifted. */
void stream_hold(uint32_t *barrier, comm_stream_t stream);
void stream_release(uint32_t *barrier);
void stream_check_held(comm_stream_t stream);

/* Makes `then` wait for all that `first` has so far. */
void stream_join(comm_stream_t first, comm_stream_t then);

/* Collective: makes a loaded batch with an all-reduce on each of `comms`. They differ in their
 * counts, so that two in the wrong order do not match. */
struct batch *load_all_reduces(struct rank *rank, const comm_t *comms, int count);

void issue(const struct batch *batch, int trial, comm_stream_t stream);

/* Collective: destroys both. */
void leave(struct batch *batch, comm_t comm);

#endif
