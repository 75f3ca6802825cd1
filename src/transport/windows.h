/* Shares registered buffers within a host, for zero-copy collectives. A rank publishes its own in a
 * directory in shared memory, and maps those that the other ranks have published. */
#ifndef COMM_TRANSPORT_WINDOWS_H
#define COMM_TRANSPORT_WINDOWS_H

#include "collectives/zero_copy.h"
#include "transport/links.h"

struct windows;

/* Gives NULL where the plan has no zero-copy path; the functions below accept that. */
comm_result_t windows_create(struct windows **windows, const struct links *links,
                             comm_stream_t stream, const struct failure *failure);

/* Names the word in GPU memory in which kernels count what they have finished. */
void windows_count_by(struct windows *windows, const uint32_t *finished);

/* Teardown has two steps. The first needs the bootstrap, and the second must come after the last
 * kernel has ended. */
void windows_withdraw(struct windows *windows);
void windows_destroy(struct windows *windows);

/* For a suspend, once all operations have ended, the first frees the table's GPU memory. The second
 * restores it. In between, nothing is offered, and the other ranks' directories are not read. */
void windows_vacate(struct windows *windows);
comm_result_t windows_refill(struct windows *windows);

comm_result_t windows_register(struct windows *windows, void *pointer, size_t bytes,
                               comm_registration_t *registration);
comm_result_t windows_deregister(struct windows *windows, comm_registration_t registration);

/* Decides whether `work` negotiates zero-copy, with the same answer on all ranks. Call it in order
 * for each work that may offer. None negotiates until some rank has registered a buffer, since
 * negotiating makes every rank wait for all. None tries the shortcut until this rank has registered
 * one. */
void windows_decide(struct windows *windows, struct work *work);

/* Maps and unmaps what the other ranks have published and withdrawn. That may wait for the device,
 * so it comes before the first launch of a group. */
void windows_catch_up(struct windows *windows);

/* Makes this rank's offer for `work`. One that a graph has `captured` stays good for the
 * communicator's life. */
struct offer windows_offer(struct windows *windows, const struct work *work, bool captured);

/* Says that the offers made so far end when the kernels' count of finished work reaches `count`. On
 * the host they end at once.
 */
void windows_end_offers(struct windows *windows, uint32_t count);

size_t windows_bytes(const struct windows *windows);

/* Gives the table of mappings, which kernels can read. It is NULL as long as nothing is mapped. */
const struct window *windows_table(const struct windows *windows);

#endif
