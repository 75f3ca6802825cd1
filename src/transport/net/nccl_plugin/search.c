#include "transport/net/nccl_plugin/search.h"

#include "base/log.h"
#include "base/system.h"
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_FILE "libnccl-net.so"

/* A library is never unloaded, as its threads and exit handlers may outlive any communicator, and
 * never started again, as few plug-ins survive that. It has an entry for each traffic class that
 * has been asked for, and the later entries are derived from its first. */
struct started {
    struct started *next;
    void *library;
    int traffic_class;
    struct nccl_plugin plugin;
    comm_result_t result;
    char cause[ERROR_MESSAGE_BYTES];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct started *all_started;

/* What one communicator looks for. */
struct search {
    const char *network; /* The name that the plug-in must have, or NULL if any will do. */
    int traffic_class, rank;
};

static enum transport transport_named(const char *name) {
    if (!*name) return 0;
    if (strcasecmp(name, "Socket") == 0) return TRANSPORT_TCP;
    return strcasecmp(name, "IB") == 0 ? TRANSPORT_VERBS : TRANSPORT_PLUGIN;
}

enum transport nccl_search_demand(const struct settings *settings) {
    if (*settings->transport_plugin) return 0;
    return transport_named(settings->network) & settings->transports;
}

/* Leaves `*library` NULL if there is no such file. A file that does not load is an error. */
static comm_result_t load_file(void **library, const char *file) {
    *library = dlopen(file, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (*library) return COMM_SUCCESS;
    /* The loader's message starts with a bare name only if it found no file for that name. */
    const char *why = dlerror();
    size_t length = strlen(file);
    bool missing = strchr(file, '/') ? access(file, F_OK) != 0
                                     : strncmp(why, file, length) == 0 && why[length] == ':';
    return missing ? COMM_SUCCESS : error_set(COMM_ERROR_SYSTEM, "cannot load %s: %s", file, why);
}

static comm_result_t load_named(void **library, const char *name) {
    comm_result_t as_file = load_file(library, name);
    if (*library) return COMM_SUCCESS;
    char file[PATH_MAX];
    if (!strchr(name, '/') &&
        snprintf(file, sizeof file, "libnccl-net-%s.so", name) < (int)sizeof file)
        COMM_TRY(load_file(library, file));
    if (*library) return COMM_SUCCESS;
    COMM_TRY(as_file);
    if (strchr(name, '/'))
        return error_set(COMM_ERROR_SYSTEM, "NCCL_NET_PLUGIN names %s, which does not exist", name);
    return error_set(COMM_ERROR_SYSTEM,
                     "NCCL_NET_PLUGIN names %s, but the loader finds neither that nor %s", name,
                     file);
}

static void log_devices(const struct nccl_plugin *plugin, int rank) {
    for (int i = 0; i < plugin->device_count; i++) {
        const struct nccl_device *device = &plugin->devices[i];
        log_info(rank, "NCCL plug-in %s, interface version %d: %s, %d Mbit/s, host memory%s%s",
                 plugin->table.name, plugin->version, device->name, device->megabits_s,
                 device->takes_gpu_pointer ? ", GPU pointers" : "",
                 device->takes_dma_buf ? ", dma-bufs" : "");
    }
}

/* `first` is the library's first entry, or NULL if `started` is that. */
static void start(struct started *started, const struct started *first, int rank) {
    nccl_log_begin(rank);
    started->result =
        first ? nccl_plugin_derive(&started->plugin, &first->plugin, started->traffic_class)
              : nccl_plugin_start(&started->plugin, started->library, started->traffic_class);
    snprintf(started->cause, sizeof started->cause, "%s", error_message());
    nccl_log_end();
    if (!first) log_devices(&started->plugin, rank);
}

static comm_result_t find_or_start(const struct started **found, void *library,
                                   const struct search *search) {
    const struct started *first = NULL;
    struct started **end = &all_started;
    for (; *end; end = &(*end)->next) {
        if ((*end)->library != library) continue;
        if (!first) first = *end;
        *found = *end;
        if (first->result != COMM_SUCCESS || (*end)->traffic_class == search->traffic_class)
            return COMM_SUCCESS;
    }
    COMM_TRY(SYSTEM_ALLOCATE(*end, 1));
    (*end)->library = library;
    (*end)->traffic_class = search->traffic_class;
    start(*end, first, search->rank);
    *found = *end;
    return COMM_SUCCESS;
}

static comm_result_t try_library(const struct nccl_plugin **plugin, void *library, const char *name,
                                 const struct search *search) {
    const struct started *started;
    COMM_TRY(find_or_start(&started, library, search));
    if (started->result != COMM_SUCCESS)
        return error_set(started->result, "%s: %s", basename(name), started->cause);
    const char *wanted = search->network, *offered = started->plugin.table.name;
    if (wanted && strcasecmp(wanted, offered) != 0)
        return error_set(COMM_ERROR_SYSTEM, "the network of %s is called %s", basename(name),
                         offered);
    *plugin = &started->plugin;
    return COMM_SUCCESS;
}

static comm_result_t try_default(const struct nccl_plugin **plugin, const struct search *search) {
    void *library;
    COMM_TRY(load_file(&library, DEFAULT_FILE));
    if (library) return try_library(plugin, library, DEFAULT_FILE, search);
    if (!search->network) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM,
                     "NCCL_NET_PLUGIN is not set, and the loader finds no " DEFAULT_FILE);
}

/* Takes the first of the list that is usable. The error has the causes of all. */
static comm_result_t try_list(const struct nccl_plugin **plugin, const char *list,
                              const struct search *search) {
    char causes[ERROR_MESSAGE_BYTES] = "", name[PATH_MAX];
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        snprintf(name, sizeof name, "%.*s", (int)length, list);
        if (!*name || strcasecmp(name, "none") == 0) continue;
        void *library;
        if (load_named(&library, name) == COMM_SUCCESS &&
            try_library(plugin, library, name, search) == COMM_SUCCESS)
            return COMM_SUCCESS;
        size_t used = strlen(causes);
        snprintf(causes + used, sizeof causes - used, "%s%s", used ? "; " : "", error_message());
    }
    if (!*causes && !search->network) return COMM_SUCCESS;
    return error_set(COMM_ERROR_SYSTEM, "%s", *causes ? causes : "NCCL_NET_PLUGIN names none");
}

comm_result_t nccl_search(const struct nccl_plugin **plugin, const struct settings *settings,
                          const struct gpu *gpu, int rank) {
    *plugin = NULL;
    enum transport demand = nccl_search_demand(settings);
    if (!(settings->transports & TRANSPORT_PLUGIN) || *settings->transport_plugin ||
        (demand && demand != TRANSPORT_PLUGIN))
        return COMM_SUCCESS;
    bool names_plugin = transport_named(settings->network) == TRANSPORT_PLUGIN;
    struct search search = {names_plugin ? settings->network : NULL, settings->traffic_class, rank};
    const char *list = getenv("NCCL_NET_PLUGIN");
    struct gpu_scope scope = gpu_enter(gpu);
    pthread_mutex_lock(&lock);
    comm_result_t result =
        list && *list ? try_list(plugin, list, &search) : try_default(plugin, &search);
    pthread_mutex_unlock(&lock);
    gpu_leave(gpu, scope);
    return result;
}
