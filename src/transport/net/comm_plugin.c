#include "transport/net/comm_plugin.h"

#include "base/error.h"
#include <dlfcn.h>

enum { OLDEST_VERSION = 2 };

static bool is_complete(const comm_transport_t *table) {
    return table->name && table->create && table->progress && table->destroy &&
           (table->connect || table->address_bytes == 0) &&
           table->address_bytes <= COMM_TRANSPORT_MAX_ADDRESS_BYTES;
}

static comm_result_t load(const comm_transport_t **table, const char *path) {
    /* It is never unloaded, since its threads or exit handlers may outlive the communicator. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return error_set(COMM_ERROR_ARGUMENT, "cannot load COMM_TRANSPORT_PLUGIN: %s", dlerror());
    const comm_transport_t *found = dlsym(library, "comm_transport_plugin");
    dlclose(library);
    if (!found)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s does not define comm_transport_plugin", path);
    if (found->version < OLDEST_VERSION)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s was built for interface version %u, which "
                         "libcomm no longer loads. Rebuild it against the current comm_transport.h",
                         path, found->version);
    if (found->version > COMM_TRANSPORT_VERSION)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s has interface version %u, but the newest that "
                         "this libcomm knows is %d",
                         path, found->version, COMM_TRANSPORT_VERSION);
    if (!is_complete(found))
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s lacks a name or a required function, or its "
                         "addresses exceed %d bytes",
                         path, COMM_TRANSPORT_MAX_ADDRESS_BYTES);
    *table = found;
    return COMM_SUCCESS;
}

comm_result_t comm_plugin_check(const char *path) {
    const comm_transport_t *table;
    return load(&table, path);
}

static comm_result_t open_backend(struct backend *backend) {
    const comm_transport_t *table = NULL;
    COMM_TRY(load(&table, backend->owner->settings->transport_plugin));
    if (table->open) COMM_TRY(table->open(&backend->context, &backend->options, &backend->traits));
    backend->table = table;
    return COMM_SUCCESS;
}

const struct backend_ops comm_plugin_backend = {.kind = TRANSPORT_PLUGIN, .open = open_backend};
