/* Registered buffers: this rank's, which it posts on its notice board, and its mappings of those
 * that the other ranks have posted. */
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

/* In two parts: the first needs the bootstrap, and the second must wait for running kernels. */
void windows_withdraw(struct windows *windows);
void windows_destroy(struct windows *windows);

/* Frees the table's GPU memory, once all operations have ended, and fills it again. In between,
 * nothing is offered, and the other ranks' boards are not followed. */
void windows_vacate(struct windows *windows);
comm_result_t windows_refill(struct windows *windows);

comm_result_t windows_register(struct windows *windows, void *pointer, size_t bytes,
                               comm_registration_t *registration);
comm_result_t windows_deregister(struct windows *windows, comm_registration_t registration);

/* For each work that may offer, in order: settles whether it negotiates, alike on all ranks. None
 * does until some rank has registered a buffer, since the talk makes every rank wait for all. And
 * none tries the shortcut until this rank has. */
void windows_decide(struct windows *windows, struct work *work);

/* Maps and unmaps what the other ranks have posted and taken down. That may wait for the device, so
 * it comes before the first launch of a group. */
void windows_catch_up(struct windows *windows);

/* Makes this rank's offer for `work`. One that a graph has `captured` stays good for the
 * communicator's life. */
struct offer windows_offer(struct windows *windows, const struct work *work, bool captured);

/* Says that the offers made so far are over once that word has reached `count`; on the host, now.
 */
void windows_end_offers(struct windows *windows, uint32_t count);

size_t windows_bytes(const struct windows *windows);

/* Kernels can read it. NULL as long as nothing is mapped. */
const struct window *windows_table(const struct windows *windows);

#endif
