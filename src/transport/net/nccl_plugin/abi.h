/* The binary interface of NCCL's network plug-ins, versions 6 to 12, in declarations of our own.
 *
 * A plug-in exports one table for each version that it speaks, as ncclNetPlugin_vN. All versions
 * have the members below in this order; later ones append more, which libcomm does not call. Where
 * a member's type has changed, a union has one form for each, named after its first version. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_ABI_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_ABI_H

#include <stddef.h>
#include <stdint.h>

enum {
    NCCL_NET_OLDEST = 6,
    NCCL_NET_NEWEST = 12,
    NCCL_NET_HANDLE_BYTES = 128, /* `listen` writes these, and `connect` may change them. */
    NCCL_NET_REQUESTS = 32,      /* A connection must take this many at once. */
    NCCL_NET_REQUESTS_V6 = 8,
};

/* What every function returns. */
enum {
    NCCL_NET_OK,
    NCCL_NET_CUDA_ERROR,
    NCCL_NET_SYSTEM_ERROR,
    NCCL_NET_INTERNAL_ERROR,
    NCCL_NET_INVALID_ARGUMENT,
    NCCL_NET_INVALID_USAGE,
    NCCL_NET_REMOTE_ERROR,
};

/* Kinds of memory, as bits. */
enum { NCCL_NET_HOST = 1, NCCL_NET_GPU = 2, NCCL_NET_DMA_BUF = 4 };

/* Levels of a log line. */
enum { NCCL_NET_WARN = 2, NCCL_NET_INFO = 3, NCCL_NET_ABORT = 4, NCCL_NET_TRACE = 5 };

typedef void nccl_net_logger_t(int level, unsigned long subsystems, const char *file, int line,
                               const char *format, ...);
typedef int nccl_net_profiler_t(void **event, int kind, void *parent, int64_t plugin, void *data);

struct nccl_net_config {
    int traffic_class; /* With -1 the plug-in chooses. */
};

/* The members that end each version's properties, or that later versions continue from. */
struct nccl_net_port {
    int megabits_s, number;
    float latency_us;
    int most_connections, most_grouped_receives;
    int offload_kind, offload_version; /* From version 7, nonzero if kernels must take part. */
};

struct nccl_net_properties {
    const char *name, *pci_path;
    uint64_t guid;
    int memory_kinds;
    union {
        struct nccl_net_port v6;
        struct {
            int registers_globally;
            struct nccl_net_port port;
        } v8;
        struct {
            int registers_globally, always_flush;
            struct nccl_net_port port;
        } v9;
    };
    union {
        struct {
            int fused_count, fused[4];
            size_t most_transfer_bytes, most_collective_bytes;
        } v9;
        struct {
            int fused_count, fused[8];
            size_t most_transfer_bytes, most_collective_bytes;
            int most_joined_requests;
            int16_t rail, plane;
        } v12;
    } limits;
};

// clang-format off
struct nccl_net_table {
    const char *name;
    union {
        int (*v6)(nccl_net_logger_t *logger);
        int (*v10)(nccl_net_logger_t *logger, nccl_net_profiler_t *profiler);
        int (*v11)(void **context, uint64_t id, struct nccl_net_config *config,
                   nccl_net_logger_t *logger, nccl_net_profiler_t *profiler);
    } init;
    int (*count_devices)(int *count);
    int (*describe_device)(int device, struct nccl_net_properties *properties);
    union {
        int (*v6)(int device, void *handle, void **listener);
        int (*v11)(void *context, int device, void *handle, void **listener);
    } listen;

    /* These two leave `*connection` NULL until it is made. */
    union {
        int (*v6)(int device, void *handle, void **connection);
        int (*v7)(int device, void *handle, void **connection, void **offload);
        int (*v10)(int device, struct nccl_net_config *config, void *handle, void **connection,
                   void **offload);
        int (*v11)(void *context, int device, void *handle, void **connection, void **offload);
    } connect;
    union {
        int (*v6)(void *listener, void **connection);
        int (*v7)(void *listener, void **connection, void **offload);
    } accept;

    union {
        int (*v6)(void *connection, void *data, int bytes, int kind, void **region);
        int (*v8)(void *connection, void *data, size_t bytes, int kind, void **region);
    } register_memory;
    int (*register_dma_buf)(void *connection, void *data, size_t bytes, int kind, uint64_t offset,
                            int descriptor, void **region);
    int (*deregister)(void *connection, void *region);

    /* These two leave `*request` NULL if they must be tried again. Sends meet receives in order,
     * and a send's tag picks its buffer within a receive of several. */
    union {
        int (*v6)(void *connection, void *data, int bytes, int tag, void *region, void **request);
        int (*v9)(void *connection, void *data, size_t bytes, int tag, void *region,
                  void **request);
        int (*v10)(void *connection, void *data, size_t bytes, int tag, void *region, void *event,
                   void **request);
    } send;
    union {
        int (*v6)(void *connection, int count, void **data, int *bytes, int *tags, void **regions,
                  void **request);
        int (*v9)(void *connection, int count, void **data, size_t *bytes, int *tags,
                  void **regions, void **request);
        int (*v10)(void *connection, int count, void **data, size_t *bytes, int *tags,
                   void **regions, void **events, void **request);
    } receive;

    /* Leaves `*request` NULL if there is nothing to wait for. */
    int (*flush)(void *connection, int count, void **data, int *bytes, void **regions,
                 void **request);
    int (*test)(void *request, int *done, int *bytes);
    int (*close_sender)(void *connection);
    int (*close_receiver)(void *connection);
    int (*close_listener)(void *listener);
};
// clang-format on

#endif
