#include "transport/net/nccl_plugin/plugin.h"

#include "base/system.h"
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { HIGHEST_VERSION_SOUGHT = 32 };

/* ---- Starting ---- */

static const struct nccl_net_table *find_table(void *library, int version) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
    return dlsym(library, symbol);
}

static comm_result_t refuse_versions(void *library) {
    for (int version = HIGHEST_VERSION_SOUGHT; version > 0; version--)
        if (find_table(library, version))
            return error_set(COMM_ERROR_SYSTEM,
                             "it has interface version %d, and libcomm speaks %d to %d", version,
                             NCCL_NET_OLDEST, NCCL_NET_NEWEST);
    return error_set(COMM_ERROR_SYSTEM, "it is no NCCL network plug-in");
}

static int ignore_event(void **event, int kind, void *parent, int64_t plugin, void *data) {
    (void)event, (void)kind, (void)parent, (void)plugin, (void)data;
    return NCCL_NET_OK;
}

static int call_init(struct nccl_plugin *plugin, const struct nccl_net_table *table) {
    if (plugin->version < 10) return table->init.v6(nccl_log_line);
    if (plugin->version < 11) return table->init.v10(nccl_log_line, ignore_event);
    /* NCCL passes a communicator's id here, so no two contexts have the same. */
    uint64_t id = system_process_token() + (uint64_t)(plugin->config.traffic_class + 1L);
    return table->init.v11(&plugin->context, id, &plugin->config, nccl_log_line, ignore_event);
}

static bool is_complete(const struct nccl_net_table *table) {
    return table->name && table->count_devices && table->describe_device && table->listen.v6 &&
           table->connect.v6 && table->accept.v6 && table->register_memory.v6 &&
           table->deregister && table->send.v6 && table->receive.v6 && table->test &&
           table->close_sender && table->close_receiver && table->close_listener;
}

/* The ports of one card may have one name, and a long name may differ only where it is cut. */
static void name_device(struct nccl_plugin *plugin, int index, const char *name) {
    char *unique = plugin->devices[index].name;
    snprintf(unique, NIC_NAME_BYTES, "%s", name ? name : "");
    bool taken = !*unique;
    for (int i = 0; i < index; i++) taken |= strcmp(plugin->devices[i].name, unique) == 0;
    size_t kept = MIN(strlen(unique), NIC_NAME_BYTES - sizeof "#65535");
    if (taken) snprintf(unique + kept, NIC_NAME_BYTES - kept, "#%hu", (unsigned short)index);
}

static comm_result_t read_device(struct nccl_plugin *plugin, int index) {
    struct nccl_net_properties given;
    memset(&given, 0, sizeof given);
    COMM_TRY(nccl_log_check("getProperties", COMM_ERROR_SYSTEM,
                            plugin->table.describe_device(index, &given)));
    int version = plugin->version;
    struct nccl_net_port port = version < 8   ? given.v6
                                : version < 9 ? given.v8.port
                                              : given.v9.port;
    size_t most_bytes =
        version < 12 ? given.limits.v9.most_transfer_bytes : given.limits.v12.most_transfer_bytes;
    bool reaches_gpu = plugin->table.flush != NULL;
    struct nccl_device *device = &plugin->devices[index];
    *device = (struct nccl_device){
        .pci_path = given.pci_path ? strdup(given.pci_path) : NULL,
        .guid = given.guid,
        .port = port.number,
        .megabits_s = port.megabits_s,
        .latency_us = port.latency_us,
        .takes_gpu_pointer = reaches_gpu && given.memory_kinds & NCCL_NET_GPU,
        .takes_dma_buf =
            reaches_gpu && given.memory_kinds & NCCL_NET_DMA_BUF && plugin->table.register_dma_buf,
        .always_flush = version >= 9 && given.v9.always_flush,
        .group = MAX(1, MIN(port.most_grouped_receives, NCCL_MAX_GROUP)),
        .most_message_bytes = most_bytes ? most_bytes : INT_MAX,
    };
    name_device(plugin, index, given.name);
    if (port.offload_kind == 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM,
                     "its device %s needs kernels that unpack received data on the GPU (network "
                     "device type %d), which libcomm lacks",
                     device->name, port.offload_kind);
}

comm_result_t nccl_plugin_start(struct nccl_plugin *plugin, void *library, int traffic_class) {
    *plugin = (struct nccl_plugin){.version = NCCL_NET_NEWEST, .config = {traffic_class}};
    const struct nccl_net_table *table;
    while (!(table = find_table(library, plugin->version)))
        if (--plugin->version < NCCL_NET_OLDEST) return refuse_versions(library);
    if (!table->init.v6) return error_set(COMM_ERROR_SYSTEM, "it has no init function");
    COMM_TRY(nccl_log_check("init", COMM_ERROR_SYSTEM, call_init(plugin, table)));

    /* The table is copied only now, because some plug-ins fill it in `init`. */
    plugin->table = *table;
    if (!is_complete(&plugin->table))
        return error_set(COMM_ERROR_SYSTEM, "it lacks a name or a required function");
    int count = 0;
    COMM_TRY(nccl_log_check("devices", COMM_ERROR_SYSTEM, plugin->table.count_devices(&count)));
    if (count < 1) return error_set(COMM_ERROR_SYSTEM, "it finds no device");
    COMM_TRY(SYSTEM_ALLOCATE(plugin->devices, count));
    for (int index = 0; index < count; index++) COMM_TRY(read_device(plugin, index));
    plugin->device_count = count;
    return COMM_SUCCESS;
}

/* Version 10 is told the traffic class at each connect. Later ones are told in `init`, which they
 * expect again for every context. */
comm_result_t nccl_plugin_derive(struct nccl_plugin *plugin, const struct nccl_plugin *started,
                                 int traffic_class) {
    *plugin = *started;
    plugin->config.traffic_class = traffic_class;
    plugin->context = NULL;
    if (plugin->version < 11) return COMM_SUCCESS;
    return nccl_log_check("init", COMM_ERROR_SYSTEM, call_init(plugin, &plugin->table));
}

/* ---- Connecting ---- */

comm_result_t nccl_plugin_listen(const struct nccl_plugin *plugin, int device, void *handle,
                                 void **listener) {
    memset(handle, 0, NCCL_NET_HANDLE_BYTES);
    int status = plugin->version < 11
                     ? plugin->table.listen.v6(device, handle, listener)
                     : plugin->table.listen.v11(plugin->context, device, handle, listener);
    return nccl_log_check("listen", COMM_ERROR_SYSTEM, status);
}

static int call_connect(const struct nccl_plugin *plugin, int device, void *handle,
                        void **connection) {
    const struct nccl_net_table *table = &plugin->table;
    struct nccl_net_config config = plugin->config;
    void *offload = NULL;
    if (plugin->version < 7) return table->connect.v6(device, handle, connection);
    if (plugin->version < 10) return table->connect.v7(device, handle, connection, &offload);
    if (plugin->version < 11)
        return table->connect.v10(device, &config, handle, connection, &offload);
    return table->connect.v11(plugin->context, device, handle, connection, &offload);
}

comm_result_t nccl_plugin_connect(const struct nccl_plugin *plugin, int device, void *handle,
                                  void **connection) {
    return nccl_log_check("connect", COMM_ERROR_REMOTE,
                          call_connect(plugin, device, handle, connection));
}

comm_result_t nccl_plugin_accept(const struct nccl_plugin *plugin, void *listener,
                                 void **connection) {
    void *offload = NULL;
    int status = plugin->version < 7 ? plugin->table.accept.v6(listener, connection)
                                     : plugin->table.accept.v7(listener, connection, &offload);
    return nccl_log_check("accept", COMM_ERROR_REMOTE, status);
}

comm_result_t nccl_plugin_register(const struct nccl_plugin *plugin, void *connection, void *data,
                                   size_t bytes, bool on_gpu, int dma_buf, void **region) {
    const struct nccl_net_table *table = &plugin->table;
    int kind = on_gpu ? NCCL_NET_GPU : NCCL_NET_HOST;
    if (dma_buf >= 0)
        return nccl_log_check(
            "regMrDmaBuf", COMM_ERROR_SYSTEM,
            table->register_dma_buf(connection, data, bytes, kind, 0, dma_buf, region));
    int status = plugin->version < 8
                     ? table->register_memory.v6(connection, data, (int)bytes, kind, region)
                     : table->register_memory.v8(connection, data, bytes, kind, region);
    return nccl_log_check("regMr", COMM_ERROR_SYSTEM, status);
}

/* ---- Messages ---- */

static int call_send(const struct nccl_plugin *plugin, void *connection, struct nccl_buffer from,
                     void **request) {
    const struct nccl_net_table *table = &plugin->table;
    if (plugin->version < 9)
        return table->send.v6(connection, from.data, from.bytes, from.tag, from.region, request);
    if (plugin->version < 10)
        return table->send.v9(connection, from.data, from.bytes, from.tag, from.region, request);
    return table->send.v10(connection, from.data, from.bytes, from.tag, from.region, NULL, request);
}

comm_result_t nccl_plugin_send(const struct nccl_plugin *plugin, void *connection,
                               const struct nccl_buffer *buffer, void **request) {
    *request = NULL;
    return nccl_log_check("isend", COMM_ERROR_REMOTE,
                          call_send(plugin, connection, *buffer, request));
}

/* Several buffers, in the arrays that a plug-in takes. */
struct columns {
    void *data[NCCL_MAX_GROUP], *regions[NCCL_MAX_GROUP], *events[NCCL_MAX_GROUP];
    size_t wide_bytes[NCCL_MAX_GROUP];
    int bytes[NCCL_MAX_GROUP], tags[NCCL_MAX_GROUP];
};

static void fill_columns(struct columns *columns, const struct nccl_buffer *buffers, int count) {
    for (int i = 0; i < count; i++) {
        columns->data[i] = buffers[i].data;
        columns->regions[i] = buffers[i].region;
        columns->events[i] = NULL;
        columns->wide_bytes[i] = columns->bytes[i] = buffers[i].bytes;
        columns->tags[i] = buffers[i].tag;
    }
}

static int call_receive(const struct nccl_plugin *plugin, void *connection, struct columns *to,
                        int count, void **request) {
    const struct nccl_net_table *table = &plugin->table;
    if (plugin->version < 9)
        return table->receive.v6(connection, count, to->data, to->bytes, to->tags, to->regions,
                                 request);
    if (plugin->version < 10)
        return table->receive.v9(connection, count, to->data, to->wide_bytes, to->tags, to->regions,
                                 request);
    return table->receive.v10(connection, count, to->data, to->wide_bytes, to->tags, to->regions,
                              to->events, request);
}

comm_result_t nccl_plugin_receive(const struct nccl_plugin *plugin, void *connection,
                                  const struct nccl_buffer *buffers, int count, void **request) {
    struct columns columns;
    fill_columns(&columns, buffers, count);
    *request = NULL; /* Another value would permit a plug-in to report no completion. */
    return nccl_log_check("irecv", COMM_ERROR_REMOTE,
                          call_receive(plugin, connection, &columns, count, request));
}

comm_result_t nccl_plugin_flush(const struct nccl_plugin *plugin, void *connection,
                                const struct nccl_buffer *buffers, int count, void **request) {
    struct columns columns;
    fill_columns(&columns, buffers, count);
    *request = NULL;
    return nccl_log_check("iflush", COMM_ERROR_SYSTEM,
                          plugin->table.flush(connection, count, columns.data, columns.bytes,
                                              columns.regions, request));
}
