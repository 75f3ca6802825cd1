/* The interface between libcomm and a network transport: tcp, verbs, or a plug-in.
 *
 * A transport carries slots, whole and in order, from the ring at a link's sending end to the ring
 * at its receiving end. A plug-in is a shared object that defines `comm_transport_plugin`; it need
 * not link with libcomm. Calls on one link never overlap, but may come from different threads, and
 * calls on different links may run at once. No call may wait for the peer or call CUDA. */
#ifndef COMM_TRANSPORT_H
#define COMM_TRANSPORT_H

#include "comm.h"
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only append fields. libcomm loads plug-ins built for version 2 or later. */
#define COMM_TRANSPORT_VERSION 2
#define COMM_TRANSPORT_MAX_ADDRESS_BYTES 256

/* What `open` may report. */
enum {
    /* The data travels on the link's socket, moved by the processor. libcomm then progresses busy
     * links on several threads, and may leave a receiving end whose `done` did not advance alone
     * until more bytes reach the socket. */
    COMM_TRANSPORT_ON_SOCKET = 1,
    /* Rings may have their payload in GPU memory, given as a dma-buf. */
    COMM_TRANSPORT_DMA_BUF = 2,
    /* With an error: the machine has no such hardware, so falling back deserves no warning. */
    COMM_TRANSPORT_ABSENT = 4,
    /* Rings may have their payload in GPU memory, given by its address alone. */
    COMM_TRANSPORT_GPU_POINTER = 8,
    /* It is quicker on rings that are `payload_only`. */
    COMM_TRANSPORT_PAYLOAD_ONLY = 16
};

/* Valid until `close`. */
typedef struct {
    /* Says, as printf would, why the call in progress on this thread is about to fail. */
    void (*explain)(const char *format, ...);
    const char *devices; /* COMM_IB_HCA, or "" */
    int gid_index;       /* COMM_IB_GID_INDEX, or -1 */
    size_t ring_bytes;   /* The payloads of the collectives' rings add up to about this. */
} comm_transport_options_t;

/* Delivered unchanged, along with the first `bytes` of the slot's payload. */
typedef struct {
    uint64_t bytes;    /* from zero to `slot_bytes`; the receiving end must refuse more */
    uint64_t label[2]; /* opaque */
} comm_transport_slot_t;

/* One end of a link, valid until `destroy`. Slots are numbered from zero for ever: slot s is
 * slots[s % depth], and its payload is at (s % depth) * slot_bytes. Both ends have one shape. */
typedef struct {
    int sending;
    int channel;        /* the same at both ends; spread channels over devices */
    const char *device; /* the network device nearest to the rank, or NULL */
    int socket;         /* non-blocking TCP to the other end, authenticated; libcomm closes it */
    uint32_t depth, slot_bytes;
    comm_transport_slot_t *slots;
    char *payload;       /* host memory, unless the transport's traits allow GPU memory */
    int payload_dma_buf; /* -1, or the payload is GPU memory, at offset 0 of this descriptor */
    int payload_on_gpu;  /* `payload` is an address on the GPU; always so with a dma-buf */
    int payload_only;    /* if both ends say so, the receiver's `slots` need not be written */
} comm_transport_ring_t;

typedef struct {
    uint32_t version;       /* COMM_TRANSPORT_VERSION */
    uint32_t address_bytes; /* `create` writes this many. With zero, `connect` is not called. */
    const char *name;

    /* Once for each rank of a communicator. If it fails on any, all fall back to another transport.
     * `*context` starts as NULL and `*traits` as zero. Both functions may be NULL. */
    comm_result_t (*open)(void **context, const comm_transport_options_t *options,
                          unsigned *traits);
    void (*close)(void *context);

    /* Makes one end and writes the address by which the other end will reach it. */
    comm_result_t (*create)(void **link, void *context, const comm_transport_ring_t *ring,
                            void *address);

    /* The receiving end connects first, so the sending end may send as soon as it has connected.
     * From here on the socket is the transport's to use. */
    comm_result_t (*connect)(void *link, const void *peer_address);

    /* Works on the slots from `*done` up to `offered`, at most `depth` of them, and advances
     * `*done` past those that are finished. Neither number ever falls. After an error it is not
     * called again.
     *
     * Sending: offered slots are full. One is finished when it may be overwritten, and will arrive
     * even if this end is destroyed. The call comes only while some slot is unfinished.
     *
     * Receiving: offered slots are free, as the first `depth` are from the start. One is finished
     * when all of it is visible to this thread, or in GPU memory to the GPU. The call may not come
     * until a slot is needed. That the sending end has been destroyed is no error.
     *
     * If the path is dead, one of the ends must fail within 25 s. A slow peer is no error. */
    comm_result_t (*progress)(void *link, uint64_t offered, uint64_t *done);

    /* At any point after `create` has succeeded. Afterwards nothing may touch the ring. */
    void (*destroy)(void *link);

    /* May be NULL. Called once the addresses have been exchanged, and again for
     * as long as it returns COMM_IN_PROGRESS. Only then does `progress` begin. */
    comm_result_t (*establish)(void *link);
} comm_transport_t;

COMM_API extern const comm_transport_t comm_transport_plugin;

#ifdef __cplusplus
}
#endif

#endif
