#include "compat/windows.h"
#include "api/for_drop_in.h"
#include "base/system.h"
#include "compat/deferred.h"
#include "compat/errors.h"
#include "compat/nccl_api.h"
#include <stdatomic.h>
#include <stdio.h>

/* ---- What kernels read ---- */

static comm_result_t write_directory(const struct registered *registered, const void *to,
                                     const void *from, size_t bytes) {
    struct directory_place directory = registered->directory;
    return comm_window_write(registered->comm, directory.window,
                             (const char *)to - (const char *)directory.address, from, bytes);
}

static comm_result_t write_entry(const struct registered *registered,
                                 struct compat_table_entry entry) {
    struct compat_table *table =
        &registered->directory.address->tables[registered->entry / COMPAT_TABLE_ENTRIES];
    int index = registered->entry % COMPAT_TABLE_ENTRIES;
    if (index == 0 && registered->entry > 0)
        COMM_TRY(write_directory(registered, &table[-1].next, &table, sizeof(void *)));
    return write_directory(registered, &table->entries[index], &entry, sizeof entry);
}

static comm_result_t find_part(const struct registered *registered, comm_window_t window, int peer,
                               void *part) {
    return comm_window_peer_pointer(registered->comm, window, peer, 0, part);
}

/* Windows with the same stride share these. */
static comm_result_t write_distances(const struct registered *made,
                                     struct compat_window *contents) {
    int stride = (int)contents->stride_4g, first = made->rank - contents->lsa_rank, *distances;
    if (stride >= REGISTRY_STRIDES)
        return error_report(made->rank, error_set(COMM_ERROR_ARGUMENT, "the window is too large"));
    if (SYSTEM_ALLOCATE(distances, made->nranks) != COMM_SUCCESS)
        return error_report(made->rank, COMM_ERROR_SYSTEM);
    for (int peer = 0; peer < made->nranks; peer++) distances[peer] = COMPAT_NO_DISTANCE;
    for (int place = 0; place < made->lsa_size; place++) distances[first + place] = place * stride;
    contents->distances = &made->directory.address->distances[(size_t)stride * made->nranks];
    comm_result_t result =
        write_directory(made, contents->distances, distances, made->nranks * sizeof *distances);
    free(distances);
    return result;
}

/* The ranks of an LSA team are neighbours on one host, so their parts are one stride apart. */
static comm_result_t describe(const struct registered *made, struct compat_window *contents) {
    *contents = (struct compat_window){.lsa_rank = made->rank % made->lsa_size, .rank = made->rank};
    int first = made->rank - contents->lsa_rank;
    char *second;
    COMM_TRY(find_part(made, made->window, first, &contents->base));
    COMM_TRY(find_part(made, made->window, first + (made->lsa_size > 1), &second));
    contents->stride_4g = (uint32_t)((second - contents->base) >> 32);
    return write_distances(made, contents);
}

/* ---- Creating and destroying ---- */

comm_result_t compat_window_start(comm_t comm, void *pointer, struct registered *registered) {
    *registered = (struct registered){.comm = comm, .pointer = pointer};
    COMM_TRY(compat_result(comm_mapped_count(comm, &registered->lsa_size)));
    COMM_TRY(ncclCommUserRank(comm, &registered->rank));
    return ncclCommCount(comm, &registered->nranks);
}

/* All ranks get the same result, so they agree on whether there is a directory. */
static comm_result_t create_with_directory(struct registered *made, size_t bytes) {
    COMM_TRY(comm_window_create(made->comm, made->pointer, bytes, &made->window));
    struct directory_place *directory = &made->directory;
    *directory = registry_directory(made->comm);
    if (directory->window) return COMM_SUCCESS;
    size_t distance_bytes = (size_t)REGISTRY_STRIDES * made->nranks * sizeof(int);
    COMM_TRY(comm_window_create(made->comm, NULL, sizeof(struct directory) + distance_bytes,
                                &directory->window));
    return find_part(made, directory->window, made->rank, &directory->address);
}

static comm_result_t publish(struct registered *made, size_t bytes,
                             struct compat_window *contents) {
    COMM_TRY(describe(made, contents));
    if (!made->pointer) COMM_TRY(find_part(made, made->window, made->rank, &made->pointer));
    COMM_TRY(error_report(made->rank, registry_add(made)));
    COMM_TRY(write_directory(made, made->handle, contents, sizeof *contents));
    return write_entry(made, (struct compat_table_entry){made->pointer, bytes, made->handle});
}

static comm_result_t create(struct registered *made, size_t bytes, struct compat_window *contents) {
    comm_result_t result = create_with_directory(made, bytes);
    if (result == COMM_SUCCESS) result = publish(made, bytes, contents);
    if (result == COMM_SUCCESS) return result;
    registry_remove(made);
    if (made->window) comm_window_destroy(made->comm, made->window);
    made->window = NULL;
    return result;
}

comm_result_t compat_window_create(struct registered *made, size_t bytes,
                                   struct compat_window *contents) {
    return compat_result(create(made, bytes, contents));
}

/* The write fails only where no kernel will read the entry again. */
comm_result_t compat_window_destroy(const struct registered *registered) {
    error_set_quiet(true);
    if (registered->window) write_entry(registered, (struct compat_table_entry){0});
    error_set_quiet(false);
    registry_remove(registered);
    if (registered->window)
        return compat_result(comm_window_destroy(registered->comm, registered->window));
    return ncclCommDeregister(registered->comm, registered->handle);
}

/* ---- NCCL's calls ---- */

struct registration {
    struct registered start;
    size_t bytes;
    struct compat_window **handle;
};

static comm_result_t register_plainly(struct registered *made, size_t bytes) {
    static atomic_bool has_warned;
    char cause[ERROR_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", error_message());
    COMM_TRY(ncclCommRegister(made->comm, made->pointer, bytes, (void **)&made->handle));
    if (bytes > 0 && !atomic_exchange(&has_warned, true))
        log_warn(made->rank,
                 "ncclCommWindowRegister: the window serves collectives only, and no put or kernel "
                 "may use it, since %s",
                 cause);
    return compat_report(registry_add(made));
}

/* A rank without a buffer takes part with no bytes, so that the others need not wait for it. */
static comm_result_t register_window(comm_t comm, const void *arguments) {
    (void)comm;
    const struct registration *call = arguments;
    struct registered made = call->start;
    error_set_quiet(true);
    comm_result_t result =
        create(&made, made.pointer ? call->bytes : 0, &(struct compat_window){0});
    error_set_quiet(false);
    if (result != COMM_SUCCESS) COMM_TRY(register_plainly(&made, call->bytes));
    *call->handle = made.handle;
    return COMM_SUCCESS;
}

/* Every window is what the flags can ask for: fit for collectives, and strictly ordered. */
comm_result_t ncclCommWindowRegister(comm_t comm, void *pointer, size_t bytes,
                                     struct compat_window **window, int flags) {
    (void)flags;
    if (!window) return compat_null("ncclCommWindowRegister", "place for the window");
    *window = NULL;
    struct registration call = {.bytes = bytes, .handle = window};
    COMM_TRY(compat_window_start(comm, pointer, &call.start));
    return deferred_submit(register_window, comm, &call, sizeof call);
}

/* libcomm accepts any handle for a communicator that is gone, and otherwise refuses an unknown one.
 */
comm_result_t ncclCommWindowDeregister(comm_t comm, struct compat_window *window) {
    struct registered found;
    if (comm && registry_find(comm, window, &found)) return compat_window_destroy(&found);
    return ncclCommDeregister(comm, window);
}

static comm_result_t refuse_handle(const char *call, const struct compat_window *handle) {
    return compat_fail(COMM_ERROR_ARGUMENT,
                       "%s: %p is no window of the communicator, or has been deregistered", call,
                       (const void *)handle);
}

comm_result_t compat_window_find(const char *call, comm_t comm, const struct compat_window *handle,
                                 struct registered *found) {
    if (!registry_find(comm, handle, found)) return refuse_handle(call, handle);
    if (found->window) return COMM_SUCCESS;
    return compat_fail(COMM_ERROR_ARGUMENT,
                       "%s: the window at %p serves collectives only. Give every rank's part the "
                       "same offset in one allocation from ncclMemAlloc or cuMemCreate.",
                       call, found->pointer);
}

comm_result_t ncclWinGetUserPtr(comm_t comm, struct compat_window *window, void **pointer) {
    if (!comm || !pointer) return compat_null(__func__, "communicator or place for the pointer");
    struct registered found;
    if (!registry_find(comm, window, &found)) return refuse_handle(__func__, window);
    *pointer = found.pointer;
    return COMM_SUCCESS;
}
