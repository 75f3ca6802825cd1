/* An NCCL network plug-in that has been started: its devices, and its calls in one form for all
 * interface versions. The calls belong between nccl_log_begin and nccl_log_end. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_PLUGIN_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_PLUGIN_H

#include "topology/facts.h"
#include "transport/net/nccl_plugin/log.h"

enum { NCCL_MAX_GROUP = 8 }; /* libcomm names at most this many buffers in one call. */

struct nccl_device {
    char name[NIC_NAME_BYTES]; /* It is unique in the plug-in, and a ring's `device` is one. */
    char *pci_path;            /* This is its folder in /sys, or NULL for a virtual device. */
    uint64_t guid;             /* Devices with the same guid and port share one cable. */
    int port, megabits_s;
    float latency_us; /* It is zero if unknown. */
    bool takes_gpu_pointer, takes_dma_buf, always_flush;
    int group; /* A receive or a flush may name this many buffers, from 1 to NCCL_MAX_GROUP. */
    size_t most_message_bytes;
};

struct nccl_plugin {
    int version;
    struct nccl_net_table table;
    void *context; /* From version 11, `init` gives this, and `listen` and `connect` take it. */
    struct nccl_net_config config;
    int device_count;
    struct nccl_device *devices;
};

/* Starts the newest version that a loaded library has. `plugin` must never move or be freed. */
comm_result_t nccl_plugin_start(struct nccl_plugin *plugin, void *library, int traffic_class);

/* Makes `plugin` a copy of a started one whose connections have another traffic class. The same
 * rules hold for it. */
comm_result_t nccl_plugin_derive(struct nccl_plugin *plugin, const struct nccl_plugin *started,
                                 int traffic_class);

static inline bool nccl_plugin_takes_traffic_class(const struct nccl_plugin *plugin) {
    return plugin->version >= 10;
}

struct nccl_buffer {
    void *data, *region;
    int bytes, tag;
};

comm_result_t nccl_plugin_listen(const struct nccl_plugin *plugin, int device, void *handle,
                                 void **listener);
comm_result_t nccl_plugin_connect(const struct nccl_plugin *plugin, int device, void *handle,
                                  void **connection);
comm_result_t nccl_plugin_accept(const struct nccl_plugin *plugin, void *listener,
                                 void **connection);

/* `dma_buf` is -1, or stands for the same GPU memory. */
comm_result_t nccl_plugin_register(const struct nccl_plugin *plugin, void *connection, void *data,
                                   size_t bytes, bool on_gpu, int dma_buf, void **region);

comm_result_t nccl_plugin_send(const struct nccl_plugin *plugin, void *connection,
                               const struct nccl_buffer *buffer, void **request);
comm_result_t nccl_plugin_receive(const struct nccl_plugin *plugin, void *connection,
                                  const struct nccl_buffer *buffers, int count, void **request);
comm_result_t nccl_plugin_flush(const struct nccl_plugin *plugin, void *connection,
                                const struct nccl_buffer *buffers, int count, void **request);

/* It gives no length, since some plug-ins report none. */
static inline comm_result_t nccl_plugin_test(const struct nccl_plugin *plugin, void *request,
                                             int *done) {
    int lengths[NCCL_MAX_GROUP];
    *done = 0;
    return nccl_log_check("test", COMM_ERROR_REMOTE, plugin->table.test(request, done, lengths));
}

#endif
