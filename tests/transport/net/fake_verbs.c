/* A stand-in for libibverbs: the devices of a made-up sysfs, their events, and their memory. */
#include "fake_verbs.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { PORT_UP = 4, TABLE_LENGTH = 8, LINE_BYTES = 64 };

struct context {
    struct ibv_context public;
    struct ibv_device device;
    bool was_up, is_dead; /* as the events have told */
    long lid;
};

struct region {
    struct ibv_mr public;
    struct region *next;
    uint64_t address;
    unsigned access;
    bool is_deaf;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;

/* ---- Files ---- */

static char *read_line(const char *folder, const char *file, char line[LINE_BYTES]) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, file);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    memset(line, 0, LINE_BYTES);
    if (descriptor < 0) return line;
    REQUIRE(read(descriptor, line, LINE_BYTES - 1) > 0);
    close(descriptor);
    line[strcspn(line, "\n")] = '\0';
    return line;
}

long fake_read_number(const char *folder, const char *file) {
    char line[LINE_BYTES];
    return strtol(read_line(folder, file, line), NULL, 0);
}

bool fake_is_up(const char *folder) { return fake_read_number(folder, "ports/1/state") == PORT_UP; }

void fake_log(const struct ibv_context *context, const char *what, const char *details) {
    char path[PATH_MAX];
    const char *sysfs = getenv("SYSFS_PATH");
    REQUIRE(sysfs);
    snprintf(path, sizeof path, "%s/../log", sysfs);
    FILE *log = fopen(path, "ae");
    REQUIRE(log);
    fprintf(log, "%s %s %s%s\n", basename(sysfs), what, context->device->name, details);
    fclose(log);
}

/* ---- Devices ---- */

int ibv_fork_init(void) { return 0; }

/* One allocation, with the devices behind the pointers. */
struct ibv_device **ibv_get_device_list(int *count) {
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/class/infiniband/*", getenv("SYSFS_PATH"));
    glob_t found;
    *count = glob(pattern, 0, NULL, &found) == 0 ? (int)found.gl_pathc : 0;
    struct ibv_device **list = calloc(*count + 1, sizeof(void *) + sizeof **list);
    for (int i = 0; i < *count; i++) {
        list[i] = (struct ibv_device *)(list + *count + 1) + i;
        list[i]->transport_type = IBV_TRANSPORT_IB;
        snprintf(list[i]->name, sizeof list[i]->name, "%s", basename(found.gl_pathv[i]));
        snprintf(list[i]->ibdev_path, sizeof list[i]->ibdev_path, "%s", found.gl_pathv[i]);
    }
    globfree(&found);
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free((void *)list); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    errno = EIO;
    if (fake_read_number(device->ibdev_path, "fatal")) return NULL;
    struct context *context = calloc(1, sizeof *context);
    context->device = *device;
    context->was_up = fake_is_up(device->ibdev_path);
    context->lid = fake_read_number(device->ibdev_path, "ports/1/lid");
    context->public = (struct ibv_context){
        .device = &context->device,
        .ops = {.poll_cq = fake_poll_cq, .post_send = fake_post_send, .post_recv = fake_post_recv},
        .async_fd = eventfd(0, EFD_CLOEXEC)};
    fake_log(&context->public, "open", "");
    return &context->public;
}

int ibv_close_device(struct ibv_context *context) {
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){.phys_port_cnt = 1};
    return (void)context, 0;
}

int(ibv_query_port)(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    const char *folder = context->device->ibdev_path;
    char line[LINE_BYTES];
    bool is_roce = *read_line(folder, "ports/1/link_layer", line) == 'E';
    REQUIRE(port == 1);
    *(struct ibv_port_attr *)out = (struct ibv_port_attr){
        .state = fake_is_up(folder) ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = TABLE_LENGTH,
        .pkey_tbl_len = TABLE_LENGTH,
        .lid = fake_read_number(folder, "ports/1/lid"),
        .link_layer = is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND};
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    char file[32], line[LINE_BYTES];
    snprintf(file, sizeof file, "ports/%d/gids/%d", port, index);
    *gid = (union ibv_gid){0};
    inet_pton(AF_INET6, read_line(context->device->ibdev_path, file, line), gid);
    return index < TABLE_LENGTH ? 0 : -1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    char file[32];
    snprintf(file, sizeof file, "ports/%d/pkeys/%d", port, index);
    *key = htons(fake_read_number(context->device->ibdev_path, file));
    return index < TABLE_LENGTH ? 0 : -1;
}

/* ---- Events ---- */

static bool find_event(struct context *context, enum ibv_event_type *type) {
    const char *folder = context->device.ibdev_path;
    long lid = fake_read_number(folder, "ports/1/lid");
    if (!context->is_dead && fake_read_number(folder, "fatal")) {
        context->is_dead = true;
        *type = IBV_EVENT_DEVICE_FATAL;
    } else if (context->was_up != fake_is_up(folder)) {
        context->was_up = !context->was_up;
        *type = context->was_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
    } else if (context->lid != lid) {
        context->lid = lid;
        *type = IBV_EVENT_LID_CHANGE;
    } else {
        return false;
    }
    return true;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    REQUIRE(fcntl(context->async_fd, F_GETFL) & O_NONBLOCK);
    event->element.port_num = 1;
    pthread_mutex_lock(&lock);
    bool found = find_event((struct context *)context, &event->event_type);
    pthread_mutex_unlock(&lock);
    errno = EAGAIN;
    return found ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { (void)event; }

const char *ibv_event_type_str(enum ibv_event_type type) {
    return type == IBV_EVENT_PORT_ERR       ? "port error"
           : type == IBV_EVENT_PORT_ACTIVE  ? "port active"
           : type == IBV_EVENT_DEVICE_FATAL ? "local catastrophic error"
                                            : "LID change";
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_RETRY_EXC_ERR      ? "transport retry counter exceeded"
           : status == IBV_WC_RESP_TIMEOUT_ERR ? "response timeout error"
                                               : "Work Request Flushed Error";
}

/* ---- Memory ---- */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain = calloc(1, sizeof *domain);
    domain->context = context;
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) {
    pthread_mutex_lock(&lock);
    for (const struct region *at = regions; at; at = at->next) REQUIRE(at->public.pd != domain);
    pthread_mutex_unlock(&lock);
    free(domain);
    return 0;
}

static void *simulator_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

static bool is_on_gpu(const void *memory) {
    int (*ask)(const void *) = simulator_function("sim_is_device_memory");
    return ask && ask(memory);
}

/* Logs which GPU holds the memory, and returns false if the host refuses it. */
static bool admit_gpu(const struct ibv_context *context, const void *memory) {
    enum { DEVICE_ORDINAL = 9 };
    static atomic_int first_gpu = -1;
    int (*ask)(unsigned, const int *, void **, const void *) =
        simulator_function("cuPointerGetAttributes");
    int gpu, none = -1;
    REQUIRE(ask(1, (int[]){DEVICE_ORDINAL}, (void *[]){&gpu}, memory) == 0);
    atomic_compare_exchange_strong(&first_gpu, &none, gpu);
    if (gpu != first_gpu && fake_read_number(getenv("SYSFS_PATH"), "one_gpu")) return false;
    char details[16];
    snprintf(details, sizeof details, " gpu%d", gpu);
    fake_log(context, "maps", details);
    return true;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *memory, size_t bytes, uint64_t address,
                                unsigned access) {
    static uint32_t last_key;
    const char *folder = domain->context->device->ibdev_path;
    bool on_gpu = is_on_gpu(memory);
    if (on_gpu) fake_log(domain->context, "gpu", "");
    bool is_refused = on_gpu && !admit_gpu(domain->context, memory);
    errno = EFAULT;
    if (is_refused) return NULL;
    if (on_gpu && !fake_read_number(getenv("SYSFS_PATH"), "module/nvidia_peermem/version"))
        return NULL;
    struct region *region = malloc(sizeof *region);
    pthread_mutex_lock(&lock);
    last_key++;
    *region = (struct region){{domain->context, domain, memory, bytes, 0, last_key, last_key},
                              regions,
                              address,
                              access,
                              on_gpu && fake_read_number(folder, "deaf")};
    regions = region;
    pthread_mutex_unlock(&lock);
    return &region->public;
}

int ibv_dereg_mr(struct ibv_mr *region) {
    pthread_mutex_lock(&lock);
    struct region **at = &regions;
    while (&(*at)->public != region) at = &(*at)->next;
    *at = (*at)->next;
    pthread_mutex_unlock(&lock);
    free(region);
    return 0;
}

static void reach_simulated_gpus(void) {
    static _Thread_local bool has_asked;
    void (*act_as_device)(void) = has_asked ? NULL : simulator_function("sim_act_as_device");
    if (act_as_device) act_as_device();
    has_asked = true;
}

char *fake_reach(const struct ibv_pd *domain, uint32_t key, uint64_t address, size_t bytes,
                 unsigned access) {
    reach_simulated_gpus();
    pthread_mutex_lock(&lock);
    const struct region *region = regions;
    while (region && region->public.lkey != key) region = region->next;
    pthread_mutex_unlock(&lock);
    REQUIRE(region && region->public.pd == domain && (region->access & access) == access);
    REQUIRE(address >= region->address &&
            address + bytes <= region->address + region->public.length);
    if (region->is_deaf && access == IBV_ACCESS_REMOTE_WRITE) return NULL;
    return (char *)region->public.addr + (address - region->address);
}
