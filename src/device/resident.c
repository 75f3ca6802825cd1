#include "device/resident.h"
#include "base/error.h"
#include "base/system.h"
#include <string.h>
#include <sys/mman.h>

/* Beyond this much unused memory in a context, running out is a greater danger than waiting to free
 * it. */
static const size_t spare_limit_bytes = (size_t)1 << 30;

enum { EVICTION_WAIT_MS = 200 };

struct area {
    struct area *next;
    enum { AREA_PRIVATE, AREA_FROM_DRIVER, AREA_SHARED, AREA_ON_GPU } kind;
    void *memory;  /* as kernels address it */
    void *mapping; /* our own mapping of it, if we pinned that */
    size_t bytes;
    bool in_use;
};

struct context {
    struct context *next;
    struct gpu gpu;
    struct gpu held; /* keeps a primary context alive while it has users */
    /* The kernels are never unloaded, as driver 580 loses about 1.3 MiB of GPU memory each time. */
    struct kernels kernels;
    bool is_loaded;
    pthread_mutex_t nvls_lock; /* It is held while that kernel loads. */
    struct area *areas;
    size_t spare_bytes;
    int users;
    bool is_changing; /* A thread is loading or evicting it, without holding the lock. */
};

/* This lock is never held during a call that waits for a device, as other contexts must go on. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct context *contexts;

static struct context *find_context(const struct gpu *gpu) {
    struct context *context = contexts;
    while (context &&
           (context->gpu.context != gpu->context || context->gpu.context_id != gpu->context_id))
        context = context->next;
    return context;
}

/* ---- Areas ---- */

static void undo_area(const struct area *area) {
    if (area->kind == AREA_ON_GPU) {
        cuda.free(area->memory);
    } else if (area->kind == AREA_FROM_DRIVER) {
        cuda.host_free(area->memory);
    } else {
        cuda.host_unregister(area->mapping);
        munmap(area->mapping, area->bytes);
    }
}

static void free_spare_areas(struct context *context) {
    struct area *spare = NULL;
    pthread_mutex_lock(&lock);
    for (struct area **at = &context->areas, *area; (area = *at);) {
        if (area->in_use) {
            at = &area->next;
            continue;
        }
        *at = area->next;
        area->next = spare;
        spare = area;
    }
    context->spare_bytes = 0;
    pthread_mutex_unlock(&lock);
    for (struct area *area; (area = spare); free(area)) {
        spare = area->next;
        undo_area(area);
    }
}

/* With the lock. */
static comm_result_t list_area(struct context *context, struct area area) {
    struct area *listed;
    COMM_TRY(SYSTEM_ALLOCATE(listed, 1));
    *listed = area;
    listed->next = context->areas;
    context->areas = listed;
    return COMM_SUCCESS;
}

static comm_result_t hand_out(const struct gpu *gpu, struct area area, void **memory) {
    area.in_use = true;
    pthread_mutex_lock(&lock);
    comm_result_t result = list_area(find_context(gpu), area);
    pthread_mutex_unlock(&lock);
    if (result == COMM_SUCCESS)
        *memory = area.memory;
    else
        undo_area(&area);
    return result;
}

static comm_result_t map_pages(int descriptor, size_t offset, size_t bytes, void **memory) {
    int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, descriptor, (off_t)offset);
    if (mapped == MAP_FAILED) return error_from_errno("cannot map %zu bytes of memory", bytes);
    /* After a fork, copy-on-write would part our pages from those that a device has pinned. */
    madvise(mapped, bytes, MADV_DONTFORK);
    *memory = mapped;
    return COMM_SUCCESS;
}

static comm_result_t cannot_pin(size_t bytes) {
    return error_set(COMM_ERROR_CUDA, "cannot pin %zu bytes of host memory: %s", bytes,
                     error_message());
}

/* Takes over the mapping. */
static comm_result_t pin(const struct gpu *gpu, struct area area, void **memory) {
    if (CUDA_CALL(host_register, area.mapping, area.bytes, CUDA_HOST_MAPPED) != COMM_SUCCESS) {
        munmap(area.mapping, area.bytes);
        return cannot_pin(area.bytes);
    }
    area.memory = area.mapping;
    if (gpu_attribute(gpu->device, CUDA_HOST_POINTERS) ||
        CUDA_CALL(host_device_pointer, &area.memory, area.mapping, 0) == COMM_SUCCESS)
        return hand_out(gpu, area, memory);
    undo_area(&area);
    return cannot_pin(area.bytes);
}

comm_result_t resident_map(const struct gpu *gpu, int descriptor, size_t offset, size_t bytes,
                           void **memory) {
    struct area area = {.kind = AREA_SHARED, .bytes = bytes};
    COMM_TRY(map_pages(descriptor, offset, bytes, &area.mapping));
    return pin(gpu, area, memory);
}

/* Under WSL, pages that we pin get another address on the GPU. Pages that the driver allocates keep
 * theirs. */
static comm_result_t allocate_by_driver(const struct gpu *gpu, size_t bytes, void **memory) {
    struct area area = {.kind = AREA_FROM_DRIVER, .bytes = bytes};
    if (CUDA_CALL(host_allocate, &area.memory, bytes, CUDA_HOST_ALLOCATE_MAPPED) != COMM_SUCCESS)
        return cannot_pin(bytes);
    memset(area.memory, 0, bytes);
    return hand_out(gpu, area, memory);
}

static void *take_spare_area(const struct gpu *gpu, size_t bytes) {
    pthread_mutex_lock(&lock);
    struct context *context = find_context(gpu);
    struct area *area = context->areas;
    while (area && (area->in_use || area->bytes != bytes ||
                    (area->kind != AREA_PRIVATE && area->kind != AREA_FROM_DRIVER)))
        area = area->next;
    if (area) {
        area->in_use = true;
        context->spare_bytes -= bytes;
    }
    pthread_mutex_unlock(&lock);
    return area ? memset(area->memory, 0, bytes) : NULL;
}

comm_result_t resident_allocate(const struct gpu *gpu, size_t bytes, void **memory) {
    if (!gpu->context) return map_pages(-1, 0, bytes, memory);
    *memory = take_spare_area(gpu, bytes);
    if (*memory) return COMM_SUCCESS;
    if (!gpu_attribute(gpu->device, CUDA_HOST_POINTERS))
        return allocate_by_driver(gpu, bytes, memory);
    struct area area = {.kind = AREA_PRIVATE, .bytes = bytes};
    COMM_TRY(map_pages(-1, 0, bytes, &area.mapping));
    /* Pinning places the pages for good. */
    if (gpu->facts) gpu->bind_memory(gpu->facts, area.mapping, bytes);
    return pin(gpu, area, memory);
}

void resident_free(const struct gpu *gpu, void *memory, size_t bytes) {
    if (!memory) return;
    if (!gpu->context) {
        munmap(memory, bytes);
        return;
    }
    pthread_mutex_lock(&lock);
    struct context *context = find_context(gpu);
    for (struct area *area = context->areas; area; area = area->next)
        if (area->memory == memory) area->in_use = false;
    context->spare_bytes += bytes;
    pthread_mutex_unlock(&lock);
}

void resident_discard(void *on_gpu, size_t bytes) {
    struct area area = {.kind = AREA_ON_GPU, .memory = on_gpu, .bytes = bytes};
    struct gpu current = {0};
    cuda.context_get(&current.context);
    current.context_id = gpu_context_id(current.context);
    pthread_mutex_lock(&lock);
    struct context *context = find_context(&current);
    bool is_kept = context && context->users > 0 && list_area(context, area) == COMM_SUCCESS;
    if (is_kept) context->spare_bytes += bytes;
    pthread_mutex_unlock(&lock);
    if (!is_kept) undo_area(&area);
}

/* ---- Contexts ---- */

static void end_change(struct context *context, int users) {
    pthread_mutex_lock(&lock);
    context->is_changing = false;
    context->users = users;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

/* With the lock. */
static comm_result_t add_context(struct context **added, const struct gpu *gpu) {
    struct context *context;
    COMM_TRY(SYSTEM_ALLOCATE(context, 1));
    *context =
        (struct context){.next = contexts, .gpu = *gpu, .nvls_lock = PTHREAD_MUTEX_INITIALIZER};
    *added = contexts = context;
    return COMM_SUCCESS;
}

static comm_result_t admit_first_user(struct context *context, const struct gpu *gpu) {
    struct gpu attached;
    comm_result_t result = gpu_attach_like(&attached, gpu);
    if (result == COMM_SUCCESS && !context->is_loaded) result = kernels_load(&context->kernels);
    if (result == COMM_SUCCESS) {
        context->is_loaded = true;
        context->held = attached;
    } else {
        gpu_detach(&attached);
    }
    end_change(context, result == COMM_SUCCESS);
    return result;
}

comm_result_t resident_acquire(const struct gpu *gpu, const struct kernels **kernels) {
    if (gpu_is_gone(gpu))
        return error_set(COMM_ERROR_USAGE, "the CUDA context has been destroyed or reset");
    pthread_mutex_lock(&lock);
    struct context *context;
    while ((context = find_context(gpu)) && context->is_changing)
        pthread_cond_wait(&changed, &lock);
    comm_result_t result = context ? COMM_SUCCESS : add_context(&context, gpu);
    bool is_first = result == COMM_SUCCESS && context->users++ == 0;
    if (is_first) context->is_changing = true;
    pthread_mutex_unlock(&lock);
    COMM_TRY(result);
    if (is_first) COMM_TRY(admit_first_user(context, gpu));
    *kernels = &context->kernels;
    return COMM_SUCCESS;
}

comm_result_t resident_load_nvls(const struct gpu *gpu) {
    pthread_mutex_lock(&lock);
    struct context *context = find_context(gpu);
    pthread_mutex_unlock(&lock);
    pthread_mutex_lock(&context->nvls_lock);
    comm_result_t result = kernels_load_nvls(&context->kernels);
    pthread_mutex_unlock(&context->nvls_lock);
    return result;
}

static void *evict(void *argument) {
    struct context *context = argument;
    struct gpu_scope scope = gpu_enter(&context->gpu);
    free_spare_areas(context);
    gpu_leave(&context->gpu, scope);
    gpu_detach(&context->held);
    end_change(context, 0);
    return NULL;
}

/* Eviction waits for the device, so a thread does it, and finishes at once if the device is idle.
 * If the thread cannot start, the context's next communicator evicts. */
static void evict_in_background(struct context *context) {
    pthread_t thread;
    if (system_start_thread(&thread, "comm-evict", evict, context) != COMM_SUCCESS) {
        end_change(context, 0);
        return;
    }
    for (int64_t end_ms = system_now_ms() + EVICTION_WAIT_MS; system_now_ms() < end_ms;
         system_sleep_us(200))
        if (pthread_tryjoin_np(thread, NULL) == 0) return;
    pthread_detach(thread);
}

void resident_release(const struct gpu *gpu, bool may_wait) {
    pthread_mutex_lock(&lock);
    struct context *context = find_context(gpu);
    bool hoards = context->spare_bytes > spare_limit_bytes;
    pthread_mutex_unlock(&lock);
    if (hoards && may_wait) free_spare_areas(context);

    pthread_mutex_lock(&lock);
    bool is_last = context->is_changing = --context->users == 0;
    pthread_mutex_unlock(&lock);
    if (is_last && may_wait) evict(context);
    if (is_last && !may_wait) evict_in_background(context);
}
