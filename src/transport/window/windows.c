#include "transport/window/windows.h"
#include "base/system.h"
#include <search.h>
#include <sys/param.h>

static const struct member *member_of(const struct windows *windows) {
    return one_sided_member(&windows->one_sided);
}

static int compare_handles(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const struct window *)left)->handle,
              b = (uintptr_t)((const struct window *)right)->handle;
    return a < b ? -1 : a > b;
}

void windows_init(struct windows *windows, struct links *links, comm_stream_t stream) {
    windows->one_sided.fifos.links = links;
    windows->one_sided.stream = stream;
    pthread_mutex_init(&windows->one_sided.lock, NULL);
    pthread_mutex_init(&windows->segments.lock, NULL);
    pthread_mutex_init(&windows->lock, NULL);
}

char *windows_peer_pointer(const struct windows *windows, const struct window *window, int peer) {
    int place = segments_place_of(member_of(windows), peer);
    return place < 0 ? NULL : window->base + place * window->segment->stride;
}

bool windows_offer(struct windows *windows, const char *pointer, size_t bytes, bool captured,
                   struct buffer_place *place) {
    pthread_mutex_lock(&windows->lock);
    struct segment *segment = segments_find(&windows->segments, pointer, bytes);
    if (segment) {
        windows->offers++;
        if (captured) segment->is_captured = true;
        *place = (struct buffer_place){WINDOW_ID_BIT | segment->id, pointer - segment->pointer,
                                       segment->base, segment->stride};
    }
    pthread_mutex_unlock(&windows->lock);
    return segment != NULL;
}

bool windows_use_multicast(struct windows *windows, const char *pointer,
                           struct buffer_place *place) {
    if (!(place->id & WINDOW_ID_BIT)) return place->id == 0;
    pthread_mutex_lock(&windows->lock);
    const struct segment *segment = segments_find(&windows->segments, pointer, 1);
    bool has_it = segment && (WINDOW_ID_BIT | segment->id) == place->id && segment->has_multicast;
    if (has_it)
        *place =
            (struct buffer_place){place->id, pointer - segment->start, segment->multicast.base, 0};
    pthread_mutex_unlock(&windows->lock);
    return has_it && place->offset % MULTICAST_ALIGNMENT == 0;
}

void windows_end_offers(struct windows *windows) {
    pthread_mutex_lock(&windows->lock);
    windows->ended_offers = windows->offers;
    pthread_mutex_unlock(&windows->lock);
}

/* ---- Ending windows ---- */

static void free_window(struct windows *windows, struct window *window) {
    segments_release(&windows->segments, member_of(windows), window->segment);
    windows->taken_signals &= ~window->signals;
    windows->allocated_bytes -= window->allocated_bytes;
    free(window->moe);
    free(window->bytes);
    free(window);
}

/* With the lock. */
static void unlist(struct windows *windows, struct window *window) {
    tdelete(window, &windows->by_handle, compare_handles);
    windows->exposed -= atomic_exchange(&window->is_exposed, false);
    window->references--;
    window->next_retired = windows->retired;
    windows->retired = window;
}

static comm_result_t refuse_handle(comm_window_t handle) {
    return error_set(COMM_ERROR_ARGUMENT,
                     "%p is no window of this communicator, or has been destroyed already",
                     (void *)handle);
}

comm_result_t windows_hold(struct windows *windows, comm_window_t handle, struct window **window) {
    pthread_mutex_lock(&windows->lock);
    struct window **found =
        tfind(&(struct window){.handle = handle}, &windows->by_handle, compare_handles);
    *window = found ? *found : NULL;
    if (*window) (*window)->references++;
    pthread_mutex_unlock(&windows->lock);
    return *window ? COMM_SUCCESS : refuse_handle(handle);
}

comm_result_t windows_retire(struct windows *windows, comm_window_t handle) {
    pthread_mutex_lock(&windows->lock);
    struct window **found =
        tfind(&(struct window){.handle = handle}, &windows->by_handle, compare_handles);
    if (found) unlist(windows, *found);
    pthread_mutex_unlock(&windows->lock);
    return found ? COMM_SUCCESS : refuse_handle(handle);
}

/* Moves from one list to another the windows that only operations enqueued so far can use. */
static void move_unused(struct window **from, struct window **to, bool has_graphs) {
    for (struct window *window; (window = *from);) {
        if (window->references > 0 || (has_graphs && window->segment->is_captured)) {
            from = &window->next_retired;
            continue;
        }
        *from = window->next_retired;
        window->next_retired = *to;
        *to = window;
    }
}

/* A delivery may have read a window's entry just before that is cleared, so the engine must be idle
 * both before and after. */
void windows_free_retired(struct windows *windows, bool has_graphs, bool (*is_idle)(void *),
                          void *context) {
    struct window *unused = NULL;
    pthread_mutex_lock(&windows->lock);
    uint64_t offers = windows->ended_offers;
    move_unused(&windows->retired, &unused, has_graphs);
    pthread_mutex_unlock(&windows->lock);
    bool may_free = unused && is_idle(context);
    for (struct window *window = unused; window && may_free; window = window->next_retired)
        may_free = one_sided_set_window(&windows->one_sided, window->id, NULL, 0) == COMM_SUCCESS;
    may_free = may_free && (!windows->one_sided.state.windows || is_idle(context));
    pthread_mutex_lock(&windows->lock);
    if (!may_free || windows->offers != offers) move_unused(&unused, &windows->retired, false);
    for (struct window *window; (window = unused); free_window(windows, window)) {
        unused = window->next_retired;
        windows->is_taken[window->id % COMM_MAX_WINDOWS] = false;
        windows->count--;
    }
    pthread_mutex_unlock(&windows->lock);
}

void windows_free(struct windows *windows) {
    if (!windows->one_sided.fifos.links) return;
    while (windows->by_handle) unlist(windows, *(struct window **)windows->by_handle);
    for (struct window *window; (window = windows->retired); free_window(windows, window))
        windows->retired = window->next_retired;
    one_sided_close(&windows->one_sided, &windows->segments);
    free(windows->is_taken);
}

/* ---- Creating windows ---- */

static comm_result_t allocate_memory(const struct windows *windows, size_t bytes,
                                     struct region **region) {
    const struct gpu *gpu = member_of(windows)->gpu;
    COMM_TRY(local_create(member_of(windows), bytes, region));
    if (!gpu->context) return COMM_SUCCESS;
    CUDA_TRY(fill_async, (*region)->base, 0, bytes, windows->one_sided.stream);
    return CUDA_CALL(stream_synchronize, windows->one_sided.stream);
}

/* The program may unmap its own allocation and map another at that address while a destroyed window
 * lingers. So the window knows such memory by another address, which goes to `*address`. */
static comm_result_t find_memory(const struct windows *windows, void **address, size_t bytes,
                                 struct region **region) {
    void *pointer = *address;
    const struct gpu *gpu = member_of(windows)->gpu;
    if (bytes == 0 || bytes >> COUNT_BITS)
        return error_set(COMM_ERROR_ARGUMENT, "its part cannot have %zu bytes", bytes);
    if (gpu->context && !gpu_attribute(gpu->device, CUDA_VIRTUAL_MEMORY))
        return error_set(COMM_ERROR_CUDA, "its GPU has no virtual memory management");
    if (!pointer) return allocate_memory(windows, bytes, region);
    *region = region_find(pointer, bytes);
    if (!*region && gpu->context) COMM_TRY(region_adopt(region, address, bytes));
    if (!*region)
        return error_set(
            COMM_ERROR_ARGUMENT,
            "the %zu bytes at %p do not lie in one allocation from comm_mem_alloc or cuMemCreate",
            bytes, pointer);
    if ((*region)->device == gpu->device) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "%p is not in the memory of %s", pointer,
                     gpu->context ? "the communicator's GPU" : "the host");
}

/* Gives the first id from `id` on whose entry in the table is free. */
static comm_result_t propose_id(struct windows *windows, uint64_t *id) {
    pthread_mutex_lock(&windows->lock);
    bool has_room = windows->count < COMM_MAX_WINDOWS;
    while (has_room && windows->is_taken[*id % COMM_MAX_WINDOWS]) ++*id;
    pthread_mutex_unlock(&windows->lock);
    if (has_room) return COMM_SUCCESS;
    return error_set(COMM_ERROR_USAGE, "it has %d windows already", COMM_MAX_WINDOWS);
}

/* Ranks destroy windows at different times, so they try ids until one is free on all. */
static comm_result_t agree_on_id(struct windows *windows, const struct voter *voter,
                                 struct window *window, uint64_t bytes) {
    for (uint64_t first = windows->next_id;;) {
        struct {
            uint64_t id, bytes;
        } mine = {windows->next_id, bytes}, *all;
        comm_result_t result =
            mine.id - first < COMM_MAX_WINDOWS
                ? propose_id(windows, &mine.id)
                : error_set(COMM_ERROR_USAGE, "the ranks have %d windows", COMM_MAX_WINDOWS);
        result = vote_and_gather(voter, result, &mine, sizeof mine, &all);
        bool agrees = true;
        for (int rank = 0; rank < voter->nranks && result == COMM_SUCCESS; rank++) {
            agrees &= all[rank].id == mine.id;
            windows->next_id = MAX(windows->next_id, all[rank].id);
            window->bytes[rank] = all[rank].bytes;
        }
        free(all);
        COMM_TRY(result);
        if (agrees) break;
    }
    window->id = windows->next_id++;
    return COMM_SUCCESS;
}

static comm_result_t list(struct windows *windows, struct window *window) {
    pthread_mutex_lock(&windows->lock);
    bool is_listed = tsearch(window, &windows->by_handle, compare_handles);
    if (is_listed) windows->is_taken[window->id % COMM_MAX_WINDOWS] = true;
    windows->count += is_listed;
    pthread_mutex_unlock(&windows->lock);
    return is_listed ? COMM_SUCCESS : system_out_of_memory(1, sizeof *window);
}

/* Takes over the window. The last vote keeps any rank from putting before all can deliver. */
static comm_result_t publish(struct windows *windows, const struct voter *voter,
                             struct window *window) {
    comm_result_t listed = list(windows, window), result = listed;
    if (result == COMM_SUCCESS)
        result = one_sided_set_window(&windows->one_sided, window->id,
                                      windows_peer_pointer(windows, window, voter->rank),
                                      window->bytes[voter->rank]);
    result = vote(voter, result);
    if (listed != COMM_SUCCESS)
        free_window(windows, window);
    else if (result != COMM_SUCCESS)
        windows_retire(windows, window->handle);
    return result;
}

static comm_result_t allocate_window(struct windows *windows, struct window **window) {
    if (!windows->is_taken) COMM_TRY(SYSTEM_ALLOCATE(windows->is_taken, COMM_MAX_WINDOWS));
    COMM_TRY(SYSTEM_ALLOCATE(*window, 1));
    (*window)->handle = system_new_handle();
    (*window)->references = 1;
    return SYSTEM_ALLOCATE((*window)->bytes, member_of(windows)->plan->nranks);
}

comm_result_t windows_create(struct windows *windows, const struct voter *voter,
                             comm_result_t result, void *pointer, size_t bytes,
                             comm_window_t *handle) {
    const struct member *me = member_of(windows);
    struct region *region = NULL;
    struct window *window = NULL;
    struct segment *segment;
    if (result == COMM_SUCCESS) result = find_memory(windows, &pointer, bytes, &region);
    if (result == COMM_SUCCESS) result = allocate_window(windows, &window);
    result = segments_map(&windows->segments, me, voter, result, region, pointer, &segment);
    region_release(region);
    if (!window) return result;
    window->segment = segment;
    if (result == COMM_SUCCESS && !windows->one_sided.is_open)
        result = one_sided_open(&windows->one_sided, &windows->segments, voter);
    if (result == COMM_SUCCESS) result = segments_bind_multicast(segment, me, voter);
    if (result == COMM_SUCCESS) result = agree_on_id(windows, voter, window, bytes);
    if (result != COMM_SUCCESS) {
        free_window(windows, window);
        return result;
    }
    window->base = segment->base + (pointer ? (char *)pointer - segment->pointer : 0);
    window->allocated_bytes = pointer ? 0 : segment->own->bytes;
    windows->allocated_bytes += window->allocated_bytes;
    comm_window_t created = window->handle;
    COMM_TRY(publish(windows, voter, window));
    *handle = created;
    return COMM_SUCCESS;
}
