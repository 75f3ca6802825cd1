/* An NCCL network plug-in for tests, built once for each interface version: the emulated NIC, with
 * the habits of real plug-ins and a check of every rule that they rely on.
 *
 * It always fills its table in `init`, connects only when polled, turns requests away now and then,
 * reports no lengths, and is gone once its exit handler has run. A broken rule aborts the process.
 * As in aws-ofi-nccl, closing a connection with requests in flight breaks all others that the same
 * thread has opened on that device.
 *
 * Its `init` sets NCCL_TOPO_FILE to TEST_TOPO_FILE.
 * TEST_QUIRKS adds to that, by any of these words:
 *
 *   gpu, dma-buf  takes "GPU" memory, which is ordinary memory that changes only when flushed
 *   coherent      that memory needs no flush          forced   it asks for flushes on any GPU
 *   grouped       takes several buffers in a receive  eager    a send finishes before it arrives
 *   twins         all devices have one name           small    messages are limited to 8 KiB
 *   chatty        `init` logs at every level          unpack   its devices need kernels' help
 *   empty         has no device                       partial  lacks a required function
 *   deaf          a flush changes nothing             no-peermem  GPU memory cannot be registered
 *   one-context   a second `init` fails             descriptor  each connection keeps one open
 *   lying          adds 16 MiB to the length in a slot's descriptor
 *   bad-init, bad-regMr, bad-irecv   that function fails; the last, at its 50th call */
#ifndef TESTS_TRANSPORT_NET_STRICT_PLUGIN_H
#define TESTS_TRANSPORT_NET_STRICT_PLUGIN_H

/* Exported as `strict_counters`. */
struct strict_counters {
    void (*on_call)(void); /* may be NULL */
    _Atomic int inits, sends, receives, receives_finished, flushes;
    _Atomic int gpu_regions, dma_buf_regions, open_objects;
    _Atomic int closes_in_flight;
    _Atomic int last_device;
    /* The traffic classes of the latest listen and connect; -1 if the version is not told. */
    _Atomic int listen_class, connect_class;
};

#endif
