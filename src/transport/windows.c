#include "transport/windows.h"
#include "base/log.h"
#include "base/system.h"
#include "collectives/cut.h"

/* A rank's list of its registered buffers, which the other ranks of its host read. */
struct directory {
    /* Only rank 0's counts, for all ranks. It is twice the number of works that some rank has
     * decided not to negotiate. Its low bit is set once a buffer has been published, and the number
     * is then final. */
    _Atomic uint64_t skipped_works;
    _Atomic uint64_t version; /* It rises with every change to the entries. */
    struct entry {
        _Atomic uint64_t id; /* It is zero in an unused entry, and while the rest changes. */
        _Atomic uint64_t key, bytes;
    } entries[MAX_WINDOWS];
};
_Static_assert(sizeof(struct directory) <= SHM_RANK_AREA_BYTES, "a directory fits its place");

/* There is one for each region, however often and in whatever parts the user registers it. */
struct comm_registration {
    struct region *region; /* This reference keeps its addresses from being reused. */
    uint64_t id;
    int users;
    bool captured;         /* A graph offers it, so it stays for the communicator's life. */
    bool is_being_offered; /* The operations that are being started offer it. */
    bool was_offered;      /* Operations that may still be running have offered it. */
    uint32_t needed_until; /* Those have ended when the engine's count reaches this. */
};

/* This rank's mappings of another's buffers, as of one version of that rank's directory. */
struct peer {
    uint64_t version;
    uint64_t ids[MAX_WINDOWS];
    struct region *regions[MAX_WINDOWS];
};

struct windows {
    pthread_mutex_t lock; /* Frameworks register from their allocator's thread. */
    const struct links *links;
    struct comm_registration own[MAX_WINDOWS];
    _Atomic int own_end; /* No registration from this index on is in use. */
    uint64_t works;      /* This many works so far could have negotiated. */
    struct peer *peers;
    struct region *table; /* The engine reads the mappings here, in the memory that it works on. */
    comm_stream_t stream;
    const struct failure *failure;
    const uint32_t *finished; /* This is the engine's count, in GPU memory, or NULL on the host. */
    bool has_offered;         /* Some registration `is_being_offered`. Only the engine uses this. */
    bool is_vacated;
};

/* Stands for all memory that cannot be shared. */
static struct comm_registration unshared;

static const struct member *member_of(const struct windows *windows) { return &windows->links->me; }

static struct directory *directory_of(const struct windows *windows, int rank) {
    return shm_rank_area(&windows->links->shm, member_of(windows), rank);
}

static size_t table_bytes(const struct windows *windows) {
    return (size_t)member_of(windows)->plan->nranks * MAX_WINDOWS * sizeof(struct window);
}

comm_result_t windows_create(struct windows **windows, const struct links *links,
                             comm_stream_t stream, const struct failure *failure) {
    if (!cut_allows_zero_copy(links->me.plan)) return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(*windows, 1));
    pthread_mutex_init(&(*windows)->lock, NULL);
    (*windows)->links = links;
    (*windows)->stream = stream;
    (*windows)->failure = failure;
    return SYSTEM_ALLOCATE((*windows)->peers, links->me.plan->nranks);
}

static comm_result_t clear_table(const struct windows *windows, const struct region *table) {
    if (!member_of(windows)->gpu->context) return COMM_SUCCESS;
    CUDA_TRY(fill_async, table->base, 0, table->bytes, windows->stream);
    return CUDA_CALL(stream_synchronize, windows->stream);
}

static comm_result_t create_table(struct windows *windows) {
    struct region *table;
    COMM_TRY(region_create(&table, table_bytes(windows), member_of(windows)->gpu->device));
    comm_result_t result = clear_table(windows, table);
    if (result == COMM_SUCCESS)
        __atomic_store_n(&windows->table, table, __ATOMIC_RELEASE);
    else
        region_release(table);
    return result;
}

static comm_result_t store_word(const struct windows *windows, void *at, uint64_t value) {
    if (!member_of(windows)->gpu->context) {
        __atomic_store_n((uint64_t *)at, value, __ATOMIC_RELEASE);
        return COMM_SUCCESS;
    }
    CUDA_TRY(copy_async, at, &value, sizeof value, windows->stream);
    return CUDA_CALL(stream_synchronize, windows->stream);
}

/* A kernel may be reading the entry, and trusts the base once it sees the id. The id that is
 * replaced is in nobody's offer any more. */
static comm_result_t set_mapping(struct windows *windows, int rank, uint64_t id, char *base) {
    struct window *mapping = (struct window *)windows->table->base + window_index(rank, id);
    COMM_TRY(store_word(windows, &mapping->base, (uintptr_t)base));
    return store_word(windows, &mapping->id, id);
}

static comm_result_t map_entry(struct windows *windows, int rank, int index, uint64_t id) {
    const struct member *me = member_of(windows);
    const struct entry *entry = &directory_of(windows, rank)->entries[index];
    struct region_name name = {entry->key, entry->bytes};
    if (entry->id != id) return COMM_SUCCESS;
    if (!windows->table) COMM_TRY(create_table(windows));
    struct region **region = &windows->peers[rank].regions[index];
    COMM_TRY(local_open(me, rank, name, me->gpu->device, region));
    return *region ? set_mapping(windows, rank, id, (*region)->base) : COMM_SUCCESS;
}

/* A rank withdraws an entry only after its operations on that buffer have ended, and they end
 * only after ours have let go of it. So the mapping can go at once. */
static void follow_directory(struct windows *windows, int rank) {
    const struct directory *directory = directory_of(windows, rank);
    struct peer *peer = &windows->peers[rank];
    uint64_t version = directory->version;
    if (version == peer->version) return;
    peer->version = version;
    for (int index = 0; index < MAX_WINDOWS; index++) {
        uint64_t id = directory->entries[index].id;
        if (id == peer->ids[index]) continue;
        peer->ids[index] = id;
        region_release(peer->regions[index]);
        peer->regions[index] = NULL;
        if (id && map_entry(windows, rank, index, id) != COMM_SUCCESS)
            log_info(member_of(windows)->rank, "will copy to and from a buffer of rank %d: %s",
                     rank, error_message());
    }
}

static void follow_directories(struct windows *windows) {
    const struct member *me = member_of(windows);
    for (int rank = 0; rank < me->plan->nranks && !windows->is_vacated; rank++)
        if (rank != me->rank) follow_directory(windows, rank);
}

static comm_result_t publish(struct windows *windows, int index, struct region *region) {
    struct region_name name;
    COMM_TRY(local_offer(member_of(windows), region, &name));
    struct directory *directory = directory_of(windows, member_of(windows)->rank);
    uint64_t id = (directory->version + 1) * MAX_WINDOWS + index;
    windows->own[index] = (struct comm_registration){.region = region, .id = id};
    if (index >= windows->own_end) windows->own_end = index + 1;
    directory->entries[index].key = name.key;
    directory->entries[index].bytes = name.bytes;
    directory->entries[index].id = id;
    directory_of(windows, 0)->skipped_works |= 1;
    directory->version++;
    return COMM_SUCCESS;
}

static void unpublish(struct windows *windows, int index) {
    struct directory *directory = directory_of(windows, member_of(windows)->rank);
    directory->entries[index].id = 0;
    directory->version++;
    local_withdraw(member_of(windows), windows->own[index].region);
    region_release(windows->own[index].region);
    windows->own[index] = (struct comm_registration){0};
}

static bool offers_have_ended(const struct windows *windows, const struct comm_registration *own) {
    if (own->is_being_offered) return false;
    if (!own->was_offered) return true;
    uint32_t finished = own->needed_until;
    if (windows->finished && (cuda.copy_async(&finished, windows->finished, sizeof finished,
                                              windows->stream) != CUDA_OK ||
                              cuda.stream_synchronize(windows->stream) != CUDA_OK))
        return false;
    /* An operation that fails can end before the other ranks have let go. */
    return (int32_t)(finished - own->needed_until) >= 0 &&
           failure_result(windows->failure) == COMM_SUCCESS;
}

/* An entry outlives its registration for as long as an operation may use it. What cannot go yet
 * goes at a later call, or with the communicator. */
static void unpublish_unused(struct windows *windows) {
    for (int index = 0; index < windows->own_end; index++) {
        const struct comm_registration *own = &windows->own[index];
        if (own->region && own->users == 0 && !own->captured && offers_have_ended(windows, own))
            unpublish(windows, index);
    }
}

static int find_own(const struct windows *windows, const struct region *region) {
    for (int index = 0; index < MAX_WINDOWS; index++)
        if (windows->own[index].region == region) return index;
    return -1;
}

comm_result_t windows_register(struct windows *windows, void *pointer, size_t bytes,
                               comm_registration_t *registration) {
    *registration = &unshared;
    struct region *region = windows ? region_find(pointer, bytes) : NULL;
    if (!region) return COMM_SUCCESS;
    comm_result_t result = COMM_SUCCESS;
    pthread_mutex_lock(&windows->lock);
    unpublish_unused(windows);
    int index = find_own(windows, region);
    if (index < 0 && region->device == member_of(windows)->gpu->device) {
        index = find_own(windows, NULL);
        if (index >= 0) result = publish(windows, index, region);
        if (index >= 0 && result == COMM_SUCCESS) region = NULL;
    }
    if (index >= 0 && result == COMM_SUCCESS) {
        *registration = &windows->own[index];
        (*registration)->users++;
    }
    follow_directories(windows);
    pthread_mutex_unlock(&windows->lock);
    region_release(region);
    return result;
}

comm_result_t windows_deregister(struct windows *windows, comm_registration_t registration) {
    if (!registration || registration == &unshared) return COMM_SUCCESS;
    size_t index = windows ? ((uintptr_t)registration - (uintptr_t)windows->own) / sizeof unshared
                           : MAX_WINDOWS;
    bool known = index < MAX_WINDOWS;
    if (known) {
        pthread_mutex_lock(&windows->lock);
        known = registration->users > 0;
        registration->users -= known;
        unpublish_unused(windows);
        follow_directories(windows);
        pthread_mutex_unlock(&windows->lock);
    }
    return known ? COMM_SUCCESS
                 : error_set(COMM_ERROR_ARGUMENT, "%p is no registration of this communicator",
                             (void *)registration);
}

static bool locate(struct windows *windows, const char *pointer, size_t bytes, bool captured,
                   struct window_place *place) {
    for (int index = 0; index < windows->own_end; index++) {
        struct comm_registration *own = &windows->own[index];
        if (own->users == 0) continue;
        size_t offset = (uintptr_t)pointer - (uintptr_t)own->region->base;
        if (offset >= own->region->bytes || bytes > own->region->bytes - offset) continue;
        own->captured |= captured;
        own->is_being_offered = windows->has_offered = true;
        *place = (struct window_place){own->id, offset};
        return true;
    }
    return false;
}

void windows_decide(struct windows *windows, struct work *work) {
    work->tries_shortcut &= windows->own_end > 0;
    if (!work->negotiates) return;
    _Atomic uint64_t *shared = &directory_of(windows, 0)->skipped_works;
    uint64_t skipped = *shared, number = ++windows->works;
    while (skipped % 2 == 0 && skipped / 2 < number &&
           !atomic_compare_exchange_weak(shared, &skipped, 2 * number))
        continue;
    work->negotiates = skipped % 2 == 1 && number > skipped / 2;
    if (work->negotiates) work->signature |= SIGNATURE_NEGOTIATES;
}

void windows_catch_up(struct windows *windows) {
    pthread_mutex_lock(&windows->lock);
    unpublish_unused(windows);
    follow_directories(windows);
    pthread_mutex_unlock(&windows->lock);
}

struct offer windows_offer(struct windows *windows, const struct work *work, bool captured) {
    bool root = work->root == member_of(windows)->rank;
    bool others_read = work->kind == KIND_BROADCAST ? root : work->kind != KIND_ALL_GATHER;
    bool others_write = work->kind == KIND_REDUCE ? root : work->kind != KIND_REDUCE_SCATTER;
    struct offer offer = {0};
    pthread_mutex_lock(&windows->lock);
    offer.yes =
        (!others_read || locate(windows, work->input, work->total_bytes, captured, &offer.input)) &&
        (!others_write ||
         locate(windows, work->output, work->total_bytes, captured, &offer.output));
    pthread_mutex_unlock(&windows->lock);
    return offer;
}

void windows_count_by(struct windows *windows, const uint32_t *finished) {
    if (windows) windows->finished = finished;
}

void windows_end_offers(struct windows *windows, uint32_t count) {
    if (!windows || !windows->has_offered) return;
    windows->has_offered = false;
    pthread_mutex_lock(&windows->lock);
    for (struct comm_registration *own = windows->own; own < windows->own + windows->own_end;
         own++) {
        if (!own->is_being_offered) continue;
        own->is_being_offered = false;
        own->was_offered = true;
        own->needed_until = count;
    }
    pthread_mutex_unlock(&windows->lock);
}

const struct window *windows_table(const struct windows *windows) {
    const struct region *table =
        windows ? __atomic_load_n(&windows->table, __ATOMIC_ACQUIRE) : NULL;
    return table ? (const struct window *)table->base : NULL;
}

size_t windows_bytes(const struct windows *windows) {
    return windows ? region_bytes(__atomic_load_n(&windows->table, __ATOMIC_ACQUIRE)) : 0;
}

/* A mapping would keep a buffer's memory from being freed by its owner meanwhile. */
void windows_vacate(struct windows *windows) {
    if (!windows) return;
    pthread_mutex_lock(&windows->lock);
    windows->is_vacated = true;
    for (int index = 0; index < MAX_WINDOWS; index++) windows->own[index].was_offered = false;
    unpublish_unused(windows);
    for (int rank = 0; rank < member_of(windows)->plan->nranks; rank++) {
        for (int index = 0; index < MAX_WINDOWS; index++)
            region_release(windows->peers[rank].regions[index]);
        windows->peers[rank] = (struct peer){0};
    }
    region_vacate(windows->table);
    pthread_mutex_unlock(&windows->lock);
}

comm_result_t windows_refill(struct windows *windows) {
    if (!windows) return COMM_SUCCESS;
    pthread_mutex_lock(&windows->lock);
    comm_result_t result = region_refill(windows->table);
    if (result == COMM_SUCCESS && windows->table) result = clear_table(windows, windows->table);
    windows->is_vacated = result != COMM_SUCCESS;
    follow_directories(windows);
    pthread_mutex_unlock(&windows->lock);
    return result;
}

void windows_withdraw(struct windows *windows) {
    for (int index = 0; windows && index < windows->own_end; index++)
        local_withdraw(member_of(windows), windows->own[index].region);
}

void windows_destroy(struct windows *windows) {
    if (!windows) return;
    const struct member *me = member_of(windows);
    for (int index = 0; index < MAX_WINDOWS; index++) {
        region_release(windows->own[index].region);
        for (int rank = 0; windows->peers && rank < me->plan->nranks; rank++)
            region_release(windows->peers[rank].regions[index]);
    }
    region_release(windows->table);
    pthread_mutex_destroy(&windows->lock);
    free(windows->peers);
    free(windows);
}
