#include "compat/registry.h"
#include "base/error.h"
#include "base/system.h"
#include <search.h>

enum { WORD_BITS = 64, WORDS = REGISTRY_WINDOWS / WORD_BITS };

struct owner {
    struct owner *next;
    comm_t comm;
    struct directory_place directory;
    void *by_handle; /* a tree of tsearch */
    int next_slot;
    uint64_t taken_slots[WORDS], taken_entries[WORDS];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct owner *owners;

static void lock_registry(void) { pthread_mutex_lock(&lock); }
static void unlock_registry(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_registry, unlock_registry, unlock_registry);
}

static int compare_handles(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const struct registered *)left)->handle,
              b = (uintptr_t)((const struct registered *)right)->handle;
    return a < b ? -1 : a > b;
}

static struct owner **place_of(comm_t comm) {
    struct owner **place = &owners;
    while (*place && (*place)->comm != comm) place = &(*place)->next;
    return place;
}

/* Gives the first clear bit from `bit` on, going round. There is one, as the directory itself takes
 * one of the communicator's windows. */
static int first_clear(const uint64_t *words, int bit) {
    while (words[bit / WORD_BITS] >> bit % WORD_BITS & 1)
        bit = (~words[bit / WORD_BITS] ? bit + 1 : (bit | (WORD_BITS - 1)) + 1) % REGISTRY_WINDOWS;
    return bit;
}

static void flip_places(struct owner *owner, const struct registered *registered) {
    if (!registered->window) return;
    ptrdiff_t slot = registered->handle - owner->directory.address->windows;
    owner->taken_slots[slot / WORD_BITS] ^= UINT64_C(1) << slot % WORD_BITS;
    owner->taken_entries[registered->entry / WORD_BITS] ^= UINT64_C(1)
                                                           << registered->entry % WORD_BITS;
}

struct directory_place registry_directory(comm_t comm) {
    lock_registry();
    const struct owner *owner = *place_of(comm);
    struct directory_place directory = owner ? owner->directory : (struct directory_place){0};
    unlock_registry();
    return directory;
}

/* Slots go round, so that a stale handle stays unknown. Entries stay low, where kernels look first.
 */
static comm_result_t add(struct registered *registered) {
    struct owner **place = place_of(registered->comm);
    if (!*place) COMM_TRY(SYSTEM_ALLOCATE(*place, 1));
    struct owner *owner = *place;
    owner->comm = registered->comm;
    if (registered->window) {
        int slot = first_clear(owner->taken_slots, owner->next_slot);
        owner->next_slot = (slot + 1) % REGISTRY_WINDOWS;
        owner->directory = registered->directory;
        registered->handle = &owner->directory.address->windows[slot];
        registered->entry = first_clear(owner->taken_entries, 0);
    }
    struct registered *copy;
    COMM_TRY(SYSTEM_ALLOCATE(copy, 1));
    *copy = *registered;
    if (!tsearch(copy, &owner->by_handle, compare_handles)) {
        free(copy);
        return system_out_of_memory(1, sizeof *copy);
    }
    flip_places(owner, registered);
    return COMM_SUCCESS;
}

comm_result_t registry_add(struct registered *registered) {
    lock_registry();
    comm_result_t result = add(registered);
    unlock_registry();
    return result;
}

bool registry_find(comm_t comm, const struct compat_window *handle, struct registered *found) {
    const struct registered key = {.handle = (struct compat_window *)handle};
    struct registered **node = NULL;
    lock_registry();
    for (const struct owner *owner = owners; owner && !node; owner = owner->next)
        if (!comm || owner->comm == comm) node = tfind(&key, &owner->by_handle, compare_handles);
    if (node) *found = **node;
    unlock_registry();
    return node != NULL;
}

void registry_remove(const struct registered *registered) {
    lock_registry();
    struct owner *owner = *place_of(registered->comm);
    struct registered **node = owner ? tfind(registered, &owner->by_handle, compare_handles) : NULL;
    if (node) {
        struct registered *copy = *node;
        flip_places(owner, copy);
        tdelete(copy, &owner->by_handle, compare_handles);
        free(copy);
    }
    unlock_registry();
}

void registry_forget(comm_t comm) {
    lock_registry();
    struct owner **place = place_of(comm), *owner = *place;
    if (owner) *place = owner->next;
    unlock_registry();
    if (owner) tdestroy(owner->by_handle, free);
    free(owner);
}
