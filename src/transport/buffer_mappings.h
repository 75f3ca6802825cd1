/* Shares registered buffers within a domain, for zero-copy collectives. A rank publishes its own in
 * a directory in shared memory, and maps those that the other ranks have published. Hosts have no
 * such memory in common, so in a domain of several a rank asks the others' control threads for the
 * buffers that have the same ids as its own. It has no use for any others. */
#ifndef COMM_TRANSPORT_BUFFER_MAPPINGS_H
#define COMM_TRANSPORT_BUFFER_MAPPINGS_H

#include "collectives/zero_copy.h"
#include "transport/window/windows.h"

struct buffer_mappings;

/* Gives NULL where the plan has no zero-copy path; the functions below accept that. Buffers in
 * `windows` are offered too, unless that is NULL. */
comm_result_t buffer_mappings_create(struct buffer_mappings **mappings, const struct links *links,
                                     struct windows *windows, comm_stream_t stream,
                                     const struct failure *failure);

/* Names the word in GPU memory in which kernels count what they have finished. */
void buffer_mappings_count_by(struct buffer_mappings *mappings, const uint32_t *finished);

/* Teardown has two steps. The first needs the bootstrap, and the second must come after the last
 * kernel has ended. */
void buffer_mappings_withdraw(struct buffer_mappings *mappings);
void buffer_mappings_destroy(struct buffer_mappings *mappings);

/* For a suspend, once all operations have ended, the first frees the table's GPU memory. The second
 * restores it. In between, nothing is offered, and the other ranks' directories are not read. */
void buffer_mappings_release_memory(struct buffer_mappings *mappings);
comm_result_t buffer_mappings_restore_memory(struct buffer_mappings *mappings);

comm_result_t buffer_mappings_register(struct buffer_mappings *mappings, void *pointer,
                                       size_t bytes, comm_registration_t *registration);
comm_result_t buffer_mappings_deregister(struct buffer_mappings *mappings,
                                         comm_registration_t registration);

/* Decides whether ranks must answer for `work`, with the same result on all. Call it in order for
 * each work that may offer. They need not until some rank has a window or a registered buffer,
 * since answering makes every rank wait for all; between hosts, they always do. No rank tries the
 * handshake until it has one. */
void buffer_mappings_decide(struct buffer_mappings *mappings, struct work *work);

/* Every rank calls this before it creates a window. */
void buffer_mappings_note_window(struct buffer_mappings *mappings);
bool buffer_mappings_have_windows(const struct buffer_mappings *mappings);

/* Maps and unmaps what the other ranks have published and withdrawn. That may wait for the device,
 * so it comes before the first launch of a group. */
void buffer_mappings_catch_up(struct buffer_mappings *mappings);

/* Makes this rank's offer for `work`. One that a graph has `captured` stays good for the
 * communicator's life. */
struct offer buffer_mappings_offer(struct buffer_mappings *mappings, const struct work *work,
                                   bool captured);

/* Offers these bytes likewise if they lie in a window, and else returns false. */
bool buffer_mappings_offer_window(struct buffer_mappings *mappings, const char *pointer,
                                  size_t bytes, bool captured, struct buffer_place *place);

/* Says that the offers made so far end when the kernels' count of finished work reaches `count`. On
 * the host they end at once.
 */
void buffer_mappings_end_offers(struct buffer_mappings *mappings, uint32_t count);

size_t buffer_mappings_bytes(const struct buffer_mappings *mappings);

/* Gives the table of mappings, which kernels can read. It is NULL as long as nothing is mapped. */
const struct mapped_buffer *buffer_mappings_table(const struct buffer_mappings *mappings);

#endif
