/* Decides whether sends between rails are forwarded over NVLink, as placement.h describes.
 *
 * Isolated rails need that. Where rails are joined, it keeps a send off the switches between them,
 * on which the sends of an all-to-all collide. */
#ifndef COMM_TRANSPORT_PXN_H
#define COMM_TRANSPORT_PXN_H

#include "transport/local.h"
#include "transport/placement.h"

/* Called by every rank, in its GPU's context, after gpu_direct_decide. */
comm_result_t pxn_decide(struct placement *placement, bool uses_gpu_direct, const struct member *me,
                         struct network *network, const struct settings *settings,
                         comm_stream_t stream);

#endif
