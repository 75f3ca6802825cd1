#include "transport/net/verbs/device.h"

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "topology/ports.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { POLL_INTERVAL_MS = 50 };

/* ---- The library ---- */

struct verbs_library verbs;
static char load_error[200];

static void load_library(void) {
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    bool complete = library;
#define LOAD(name) complete = complete && (*(void **)&verbs.name = dlsym(library, "ibv_" #name));
    VERBS_FUNCTIONS(LOAD)
#undef LOAD
    if (!complete) {
        snprintf(load_error, sizeof load_error, "%s", dlerror());
        return;
    }
    *(void **)&verbs.reg_dmabuf_mr = dlsym(library, "ibv_reg_dmabuf_mr");
    verbs.fork_init(); /* Before Linux 5.12, a fork would take pages away from the device. */
}

/* libibverbs obeys the same variable. */
bool verbs_device_sysfs_has(const char *pattern) {
    const char *root = secure_getenv("SYSFS_PATH");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root ? root : "/sys", pattern);
    glob_t found;
    bool any = glob(path, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return any;
}

comm_result_t verbs_device_list(struct ibv_device ***list, int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_library);
    if (*load_error) return error_set(COMM_ERROR_SYSTEM, "cannot load libibverbs: %s", load_error);
    *list = verbs.get_device_list(count);
    if (*list && *count > 0) return COMM_SUCCESS;
    if (*list) verbs.free_device_list(*list);
    return error_set(COMM_ERROR_SYSTEM,
                     "libibverbs finds no device; is its driver or /dev/infiniband missing?");
}

/* ---- Events ---- */

/* A link that an event breaks reports that itself, so only faults of the device are warnings. */
static void handle_event(struct verbs_device *device, const struct ibv_async_event *event) {
    const char *text = verbs.event_type_str(event->event_type);
    switch (event->event_type) {
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
        log_info(NO_RANK, "verbs: %s port %d reports \"%s\"", device->name, event->element.port_num,
                 text);
        device->changes++;
        break;
    case IBV_EVENT_DEVICE_FATAL:
        device->is_dead = true;
        device->changes++;
        __attribute__((fallthrough));
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        log_warn(NO_RANK, "verbs: %s reports \"%s\"", device->name, text);
        break;
    default: log_info(NO_RANK, "verbs: %s reports \"%s\"", device->name, text);
    }
}

void verbs_device_read_events(struct verbs_device *device) {
    struct ibv_async_event event;
    while (verbs.get_async_event(device->context, &event) == 0) {
        handle_event(device, &event);
        verbs.ack_async_event(&event);
    }
}

void verbs_device_poll_events(struct verbs_device *device, int64_t now_ms) {
    int64_t due_ms = device->next_poll_ms;
    if (now_ms >= due_ms &&
        atomic_compare_exchange_strong(&device->next_poll_ms, &due_ms, now_ms + POLL_INTERVAL_MS))
        verbs_device_read_events(device);
}

/* ---- Sharing ---- */

static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static struct verbs_device *open_devices;
static pid_t open_process; /* A forked child must not use its parent's devices. */

static void close_device(struct verbs_device *device) {
    if (device->domain) verbs.dealloc_pd(device->domain);
    if (device->context) verbs.close_device(device->context);
    free(device);
}

static comm_result_t set_up(struct verbs_device *device, struct ibv_device *found) {
    if (found->transport_type != IBV_TRANSPORT_IB)
        return error_set(COMM_ERROR_SYSTEM,
                         "%s has no reliable-connected queue pairs over InfiniBand or RoCE",
                         found->name);
    device->context = verbs.open_device(found);
    if (!device->context) return error_from_errno("cannot open %s", found->name);
    device->name = device->context->device->name;
    device->folder = device->context->device->ibdev_path;
    if (fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK) != 0)
        return error_from_errno("cannot watch the events of %s", found->name);
    struct ibv_device_attr limits;
    errno = verbs.query_device(device->context, &limits);
    if (errno != 0) return error_from_errno("%s cannot describe itself", found->name);
    device->port_count = limits.phys_port_cnt;
    device->domain = verbs.alloc_pd(device->context);
    return device->domain ? COMM_SUCCESS
                          : error_from_errno("%s gives no protection domain", found->name);
}

static comm_result_t open_named(struct verbs_device *device, const char *name) {
    struct ibv_device **list;
    int count, index = 0;
    COMM_TRY(verbs_device_list(&list, &count));
    while (index < count && strcmp(list[index]->name, name) != 0) index++;
    comm_result_t result = index < count ? set_up(device, list[index])
                                         : error_set(COMM_ERROR_SYSTEM, "%s is gone", name);
    verbs.free_device_list(list);
    return result;
}

static comm_result_t find_or_open(struct verbs_device **found, const char *name) {
    if (open_process != getpid()) open_devices = NULL;
    open_process = getpid();
    for (*found = open_devices; *found; *found = (*found)->next) {
        if (strcmp((*found)->name, name) != 0) continue;
        verbs_device_read_events(*found);
        if (!(*found)->is_dead) return COMM_SUCCESS;
    }
    struct verbs_device *device;
    COMM_TRY(SYSTEM_ALLOCATE(device, 1));
    comm_result_t result = open_named(device, name);
    if (result != COMM_SUCCESS) {
        close_device(device);
        return result;
    }
    device->next = open_devices;
    *found = open_devices = device;
    return COMM_SUCCESS;
}

comm_result_t verbs_device_acquire(struct verbs_device **device, const char *name) {
    pthread_mutex_lock(&open_lock);
    comm_result_t result = find_or_open(device, name);
    if (*device) (*device)->users++;
    pthread_mutex_unlock(&open_lock);
    return result;
}

void verbs_device_release(struct verbs_device *device) {
    if (!device) return;
    pthread_mutex_lock(&open_lock);
    struct verbs_device **at = &open_devices;
    while (*at && *at != device) at = &(*at)->next;
    if (*at && --device->users == 0) {
        *at = device->next;
        close_device(device);
    }
    pthread_mutex_unlock(&open_lock);
}

/* ---- Product data ---- */

/* The answer is kept, because the card's product data is slow to read. */
bool verbs_device_manages_switches(struct verbs_device *device) {
    if (!device->manages_switches)
        device->manages_switches = ports_card_has_mark(device->folder) ? 1 : -1;
    return device->manages_switches > 0;
}
