#include "transport/buffer_mappings.h"
#include "base/log.h"
#include "base/system.h"
#include "collectives/partition.h"

/* Between hosts, a rank offers this for each of its buffers. */
union offered_name {
    struct region_name name;
    char bytes[BOOTSTRAP_OFFERED_BYTES];
};

/* A rank's list of its registered buffers, which the other ranks of its host read. */
struct directory {
    /* Only rank 0's counts, for all ranks. It is twice the number of works that some rank has
     * decided not to answer for. Its low bit is set once a buffer has been published, and the
     * number is then final. */
    _Atomic uint64_t skipped_works;
    _Atomic uint64_t version; /* It rises with every change to the entries. */
    struct entry {
        _Atomic uint64_t id; /* It is zero in an unused entry, and while the rest changes. */
        _Atomic uint64_t key, bytes;
    } entries[MAX_MAPPED_BUFFERS];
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
    uint64_t ids[MAX_MAPPED_BUFFERS];
    struct region *regions[MAX_MAPPED_BUFFERS];
};

struct buffer_mappings {
    pthread_mutex_t lock; /* Frameworks register from their allocator's thread. */
    const struct links *links;
    struct windows *windows;
    struct comm_registration own[MAX_MAPPED_BUFFERS];
    _Atomic int own_end; /* No registration from this index on is in use. */
    uint64_t last_id;
    uint64_t works;     /* This many works so far could have needed answers. */
    uint64_t catch_ups; /* since this rank last published a buffer, or resumed */
    struct peer *peers;
    struct region *table; /* The engine reads the mappings here, in the memory that it works on. */
    comm_stream_t stream;
    const struct failure *failure;
    const uint32_t *finished; /* This is the engine's count, in GPU memory, or NULL on the host. */
    bool has_offered;         /* Some registration `is_being_offered`. Only the engine uses this. */
    bool memory_is_released, has_warned;
    atomic_bool has_windows;
};

/* Stands for all memory that cannot be shared. */
static struct comm_registration unshared;

static const struct member *member_of(const struct buffer_mappings *mappings) {
    return &mappings->links->me;
}

static bool has_directories(const struct buffer_mappings *mappings) {
    return member_of(mappings)->plan->hosts.count == 1;
}

static struct directory *directory_of(const struct buffer_mappings *mappings, int rank) {
    return shm_rank_area(&mappings->links->shm, member_of(mappings), rank);
}

static size_t table_bytes(const struct buffer_mappings *mappings) {
    return (size_t)member_of(mappings)->plan->nranks * MAX_MAPPED_BUFFERS *
           sizeof(struct mapped_buffer);
}

comm_result_t buffer_mappings_create(struct buffer_mappings **mappings, const struct links *links,
                                     struct windows *windows, comm_stream_t stream,
                                     const struct failure *failure) {
    if (!partition_allows_zero_copy(links->me.plan)) return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(*mappings, 1));
    pthread_mutex_init(&(*mappings)->lock, NULL);
    (*mappings)->links = links;
    (*mappings)->windows = windows;
    (*mappings)->stream = stream;
    (*mappings)->failure = failure;
    return SYSTEM_ALLOCATE((*mappings)->peers, links->me.plan->nranks);
}

static comm_result_t clear_table(const struct buffer_mappings *mappings,
                                 const struct region *table) {
    if (!member_of(mappings)->gpu->context) return COMM_SUCCESS;
    CUDA_TRY(fill_async, table->base, 0, table->bytes, mappings->stream);
    return CUDA_CALL(stream_synchronize, mappings->stream);
}

static comm_result_t create_table(struct buffer_mappings *mappings) {
    struct region *table;
    COMM_TRY(region_create(&table, table_bytes(mappings), member_of(mappings)->gpu->device));
    comm_result_t result = clear_table(mappings, table);
    if (result == COMM_SUCCESS)
        __atomic_store_n(&mappings->table, table, __ATOMIC_RELEASE);
    else
        region_release(table);
    return result;
}

static comm_result_t store_word(const struct buffer_mappings *mappings, void *at, uint64_t value) {
    if (!member_of(mappings)->gpu->context) {
        __atomic_store_n((uint64_t *)at, value, __ATOMIC_RELEASE);
        return COMM_SUCCESS;
    }
    CUDA_TRY(copy_async, at, &value, sizeof value, mappings->stream);
    return CUDA_CALL(stream_synchronize, mappings->stream);
}

/* A kernel may be reading the entry, and trusts the base once it sees the id. The id that is
 * replaced is in nobody's offer any more. */
static comm_result_t set_mapping(struct buffer_mappings *mappings, int rank, uint64_t id,
                                 char *base) {
    struct mapped_buffer *mapping =
        (struct mapped_buffer *)mappings->table->base + mapped_buffer_index(rank, id);
    COMM_TRY(store_word(mappings, &mapping->base, (uintptr_t)base));
    return store_word(mappings, &mapping->id, id);
}

static void unmap_buffer(struct peer *peer, int index) {
    region_release(peer->regions[index]);
    peer->regions[index] = NULL;
}

static comm_result_t try_to_map(struct buffer_mappings *mappings, int rank, uint64_t id,
                                struct region_name name) {
    const struct member *me = member_of(mappings);
    if (!mappings->table) COMM_TRY(create_table(mappings));
    struct region **region = &mappings->peers[rank].regions[id % MAX_MAPPED_BUFFERS];
    COMM_TRY(local_open(me, rank, name, me->gpu->device, region));
    return *region ? set_mapping(mappings, rank, id, (*region)->base) : COMM_SUCCESS;
}

static void map_buffer(struct buffer_mappings *mappings, int rank, uint64_t id,
                       struct region_name name) {
    if (try_to_map(mappings, rank, id, name) != COMM_SUCCESS)
        log_info(member_of(mappings)->rank, "will copy to and from a buffer of rank %d: %s", rank,
                 error_message());
}

/* A rank withdraws an entry only after its operations on that buffer have ended, and they end
 * only after ours have let go of it. So the mapping can go at once. */
static void follow_directory(struct buffer_mappings *mappings, int rank) {
    const struct directory *directory = directory_of(mappings, rank);
    struct peer *peer = &mappings->peers[rank];
    uint64_t version = directory->version;
    if (version == peer->version) return;
    peer->version = version;
    for (int index = 0; index < MAX_MAPPED_BUFFERS; index++) {
        const struct entry *entry = &directory->entries[index];
        uint64_t id = entry->id;
        if (id == peer->ids[index]) continue;
        peer->ids[index] = id;
        unmap_buffer(peer, index);
        struct region_name name = {entry->key, entry->bytes};
        if (id && entry->id == id) map_buffer(mappings, rank, id, name);
    }
}

static void follow_directories(struct buffer_mappings *mappings) {
    const struct member *me = member_of(mappings);
    if (!has_directories(mappings)) return;
    for (int rank = 0; rank < me->plan->nranks && !mappings->memory_is_released; rank++)
        if (rank != me->rank) follow_directory(mappings, rank);
}

static void ask_peer(struct buffer_mappings *mappings, int rank) {
    struct peer *peer = &mappings->peers[rank];
    for (int index = 0; index < mappings->own_end; index++) {
        const struct comm_registration *own = &mappings->own[index];
        uint64_t id = own->id;
        if ((own->users == 0 && !own->captured) || peer->ids[index] == id) continue;
        union offered_name offered;
        bool is_offered = false;
        if (bootstrap_fetch_bytes(member_of(mappings)->peers, rank, OFFER_OF_REGISTRATION | id,
                                  &offered, &is_offered) != COMM_SUCCESS)
            return;
        if (!is_offered) continue;
        peer->ids[index] = id;
        map_buffer(mappings, rank, id, offered.name);
    }
}

/* A peer may register later than this rank, or never, so the questions become ever rarer. */
static void ask_peers(struct buffer_mappings *mappings) {
    const struct member *me = member_of(mappings);
    if (__builtin_popcountll(++mappings->catch_ups) > 1) return;
    for (int rank = 0; rank < me->plan->nranks && !mappings->memory_is_released; rank++)
        if (rank != me->rank && failure_result(mappings->failure) == COMM_SUCCESS)
            ask_peer(mappings, rank);
}

static int count_entries(const struct buffer_mappings *mappings, const struct region *region) {
    int count = 0;
    for (int index = 0; index < MAX_MAPPED_BUFFERS; index++)
        count += mappings->own[index].region == region;
    return count;
}

/* Ids follow only from the order of the calls, so that they are equal on ranks that register alike.
 * There must be an unused entry. Memory that CUDA will not share between hosts takes an id too. */
static comm_result_t publish(struct buffer_mappings *mappings, struct region *region,
                             int *published) {
    const struct member *me = member_of(mappings);
    union offered_name offered = {.bytes = {0}};
    offered.name = (struct region_name){region->key, region->bytes};
    comm_result_t result = count_entries(mappings, region) == 0
                               ? local_offer(me, region, &offered.name)
                               : COMM_SUCCESS;
    if (has_directories(mappings)) COMM_TRY(result);
    while (mappings->own[++mappings->last_id % MAX_MAPPED_BUFFERS].region) continue;
    uint64_t id = mappings->last_id;
    int index = *published = (int)(id % MAX_MAPPED_BUFFERS);
    mappings->own[index] = (struct comm_registration){.region = region, .id = id};
    if (index >= mappings->own_end) mappings->own_end = index + 1;
    if (!has_directories(mappings)) {
        mappings->catch_ups = 0;
        if (result != COMM_SUCCESS ||
            bootstrap_offer_bytes(me->peers, OFFER_OF_REGISTRATION | id, &offered) != COMM_SUCCESS)
            log_info(me->rank, "will copy to and from a registered buffer: %s", error_message());
        return COMM_SUCCESS;
    }
    struct directory *directory = directory_of(mappings, me->rank);
    directory->entries[index].key = offered.name.key;
    directory->entries[index].bytes = offered.name.bytes;
    directory->entries[index].id = id;
    directory_of(mappings, 0)->skipped_works |= 1;
    directory->version++;
    return COMM_SUCCESS;
}

static void unpublish(struct buffer_mappings *mappings, int index) {
    const struct member *me = member_of(mappings);
    if (has_directories(mappings)) {
        struct directory *directory = directory_of(mappings, me->rank);
        directory->entries[index].id = 0;
        directory->version++;
    } else {
        bootstrap_withdraw_descriptor(me->peers, OFFER_OF_REGISTRATION | mappings->own[index].id);
        for (int rank = 0; rank < me->plan->nranks; rank++)
            unmap_buffer(&mappings->peers[rank], index);
    }
    if (count_entries(mappings, mappings->own[index].region) == 1)
        local_withdraw(me, mappings->own[index].region);
    region_release(mappings->own[index].region);
    mappings->own[index] = (struct comm_registration){0};
}

static bool offers_have_ended(const struct buffer_mappings *mappings,
                              const struct comm_registration *own) {
    if (own->is_being_offered) return false;
    if (!own->was_offered) return true;
    uint32_t finished = own->needed_until;
    if (mappings->finished && (cuda.copy_async(&finished, mappings->finished, sizeof finished,
                                               mappings->stream) != CUDA_OK ||
                               cuda.stream_synchronize(mappings->stream) != CUDA_OK))
        return false;
    /* An operation that fails can end before the other ranks have let go. */
    return (int32_t)(finished - own->needed_until) >= 0 &&
           failure_result(mappings->failure) == COMM_SUCCESS;
}

/* An entry outlives its registration for as long as an operation may use it. What cannot go yet
 * goes at a later call, or with the communicator. */
static void unpublish_unused(struct buffer_mappings *mappings) {
    for (int index = 0; index < mappings->own_end; index++) {
        const struct comm_registration *own = &mappings->own[index];
        if (own->region && own->users == 0 && !own->captured && offers_have_ended(mappings, own))
            unpublish(mappings, index);
    }
}

/* An entry that only waits for its operations to end is not used again, since on another rank it
 * may have gone already. */
static int find_own(const struct buffer_mappings *mappings, const struct region *region) {
    for (int index = 0; index < mappings->own_end; index++) {
        const struct comm_registration *own = &mappings->own[index];
        if (own->region == region && (own->users > 0 || own->captured)) return index;
    }
    return -1;
}

static bool has_room(struct buffer_mappings *mappings) {
    if (count_entries(mappings, NULL) > 0) return true;
    if (!mappings->has_warned)
        log_warn(member_of(mappings)->rank,
                 "%d allocations are registered already, so collectives will copy to and from "
                 "further ones. Windows have no such limit.",
                 MAX_MAPPED_BUFFERS);
    mappings->has_warned = true;
    return false;
}

comm_result_t buffer_mappings_register(struct buffer_mappings *mappings, void *pointer,
                                       size_t bytes, comm_registration_t *registration) {
    *registration = &unshared;
    struct region *region = mappings ? region_find(pointer, bytes) : NULL;
    if (!region) return COMM_SUCCESS;
    comm_result_t result = COMM_SUCCESS;
    pthread_mutex_lock(&mappings->lock);
    unpublish_unused(mappings);
    int index = find_own(mappings, region);
    if (index < 0 && region->device == member_of(mappings)->gpu->device && has_room(mappings)) {
        result = publish(mappings, region, &index);
        if (result == COMM_SUCCESS) region = NULL;
    }
    if (index >= 0 && result == COMM_SUCCESS) {
        *registration = &mappings->own[index];
        (*registration)->users++;
    }
    follow_directories(mappings);
    pthread_mutex_unlock(&mappings->lock);
    region_release(region);
    return result;
}

comm_result_t buffer_mappings_deregister(struct buffer_mappings *mappings,
                                         comm_registration_t registration) {
    if (!registration || registration == &unshared) return COMM_SUCCESS;
    size_t index = mappings ? ((uintptr_t)registration - (uintptr_t)mappings->own) / sizeof unshared
                            : MAX_MAPPED_BUFFERS;
    bool known = index < MAX_MAPPED_BUFFERS;
    if (known) {
        pthread_mutex_lock(&mappings->lock);
        known = registration->users > 0;
        registration->users -= known;
        unpublish_unused(mappings);
        follow_directories(mappings);
        pthread_mutex_unlock(&mappings->lock);
    }
    return known ? COMM_SUCCESS
                 : error_set(COMM_ERROR_ARGUMENT, "%p is no registration of this communicator",
                             (void *)registration);
}

bool buffer_mappings_offer_window(struct buffer_mappings *mappings, const char *pointer,
                                  size_t bytes, bool captured, struct buffer_place *place) {
    if (mappings->has_windows && windows_offer(mappings->windows, pointer, bytes, captured, place))
        return mappings->has_offered = true;
    return false;
}

static bool locate(struct buffer_mappings *mappings, const char *pointer, size_t bytes,
                   bool captured, struct buffer_place *place) {
    if (buffer_mappings_offer_window(mappings, pointer, bytes, captured, place)) return true;
    for (int index = 0; index < mappings->own_end; index++) {
        struct comm_registration *own = &mappings->own[index];
        if (own->users == 0) continue;
        size_t offset = (uintptr_t)pointer - (uintptr_t)own->region->base;
        if (offset >= own->region->bytes || bytes > own->region->bytes - offset) continue;
        own->captured |= captured;
        own->is_being_offered = mappings->has_offered = true;
        *place = (struct buffer_place){.id = own->id, .offset = offset};
        return true;
    }
    return false;
}

void buffer_mappings_decide(struct buffer_mappings *mappings, struct work *work) {
    work->tries_handshake &= mappings->own_end > 0 || mappings->has_windows;
    if (!work->must_answer || !has_directories(mappings)) return;
    _Atomic uint64_t *shared = &directory_of(mappings, 0)->skipped_works;
    uint64_t skipped = *shared, number = ++mappings->works;
    while (skipped % 2 == 0 && skipped / 2 < number &&
           !atomic_compare_exchange_weak(shared, &skipped, 2 * number))
        continue;
    work->must_answer = skipped % 2 == 1 && number > skipped / 2;
}

void buffer_mappings_note_window(struct buffer_mappings *mappings) {
    if (!mappings || !mappings->windows) return;
    mappings->has_windows = true;
    if (has_directories(mappings)) directory_of(mappings, 0)->skipped_works |= 1;
}

bool buffer_mappings_have_windows(const struct buffer_mappings *mappings) {
    return mappings && mappings->has_windows;
}

void buffer_mappings_catch_up(struct buffer_mappings *mappings) {
    pthread_mutex_lock(&mappings->lock);
    unpublish_unused(mappings);
    (has_directories(mappings) ? follow_directories : ask_peers)(mappings);
    pthread_mutex_unlock(&mappings->lock);
}

/* Only the root's input counts in a broadcast, and only its output in a reduce. But ids must be
 * equal, so another rank names the same buffer of its own, or else the one that it does use. */
struct offer buffer_mappings_offer(struct buffer_mappings *mappings, const struct work *work,
                                   bool captured) {
    bool is_root = work->root == member_of(mappings)->rank;
    struct offer offer = {0};
    pthread_mutex_lock(&mappings->lock);
    bool has_input = work->kind == KIND_ALL_GATHER ||
                     locate(mappings, work->input, work->total_bytes, captured, &offer.input);
    bool has_output = work->kind == KIND_REDUCE_SCATTER ||
                      locate(mappings, work->output, work->total_bytes, captured, &offer.output);
    pthread_mutex_unlock(&mappings->lock);
    bool spares_input = work->kind == KIND_BROADCAST && !is_root;
    bool spares_output = work->kind == KIND_REDUCE && !is_root;
    if (spares_input && !has_input) offer.input = offer.output;
    if (spares_output && !has_output) offer.output = offer.input;
    offer.yes = (has_input || spares_input) && (has_output || spares_output);
    return offer;
}

void buffer_mappings_count_by(struct buffer_mappings *mappings, const uint32_t *finished) {
    if (mappings) mappings->finished = finished;
}

void buffer_mappings_end_offers(struct buffer_mappings *mappings, uint32_t count) {
    if (!mappings || !mappings->has_offered) return;
    mappings->has_offered = false;
    if (mappings->has_windows) windows_end_offers(mappings->windows);
    pthread_mutex_lock(&mappings->lock);
    for (struct comm_registration *own = mappings->own; own < mappings->own + mappings->own_end;
         own++) {
        if (!own->is_being_offered) continue;
        own->is_being_offered = false;
        own->was_offered = true;
        own->needed_until = count;
    }
    pthread_mutex_unlock(&mappings->lock);
}

const struct mapped_buffer *buffer_mappings_table(const struct buffer_mappings *mappings) {
    const struct region *table =
        mappings ? __atomic_load_n(&mappings->table, __ATOMIC_ACQUIRE) : NULL;
    return table ? (const struct mapped_buffer *)table->base : NULL;
}

size_t buffer_mappings_bytes(const struct buffer_mappings *mappings) {
    return mappings ? region_bytes(__atomic_load_n(&mappings->table, __ATOMIC_ACQUIRE)) : 0;
}

/* A mapping would keep a buffer's memory from being freed by its owner meanwhile. */
void buffer_mappings_release_memory(struct buffer_mappings *mappings) {
    if (!mappings) return;
    pthread_mutex_lock(&mappings->lock);
    mappings->memory_is_released = true;
    for (int index = 0; index < MAX_MAPPED_BUFFERS; index++)
        mappings->own[index].was_offered = false;
    unpublish_unused(mappings);
    for (int rank = 0; rank < member_of(mappings)->plan->nranks; rank++) {
        for (int index = 0; index < MAX_MAPPED_BUFFERS; index++)
            region_release(mappings->peers[rank].regions[index]);
        mappings->peers[rank] = (struct peer){0};
    }
    region_release_memory(mappings->table);
    pthread_mutex_unlock(&mappings->lock);
}

comm_result_t buffer_mappings_restore_memory(struct buffer_mappings *mappings) {
    if (!mappings) return COMM_SUCCESS;
    pthread_mutex_lock(&mappings->lock);
    comm_result_t result = region_restore_memory(mappings->table);
    if (result == COMM_SUCCESS && mappings->table) result = clear_table(mappings, mappings->table);
    mappings->memory_is_released = result != COMM_SUCCESS;
    mappings->catch_ups = 0;
    (has_directories(mappings) ? follow_directories : ask_peers)(mappings);
    pthread_mutex_unlock(&mappings->lock);
    return result;
}

void buffer_mappings_withdraw(struct buffer_mappings *mappings) {
    for (int index = 0; mappings && index < mappings->own_end; index++)
        local_withdraw(member_of(mappings), mappings->own[index].region);
}

void buffer_mappings_destroy(struct buffer_mappings *mappings) {
    if (!mappings) return;
    const struct member *me = member_of(mappings);
    for (int index = 0; index < MAX_MAPPED_BUFFERS; index++) {
        region_release(mappings->own[index].region);
        for (int rank = 0; mappings->peers && rank < me->plan->nranks; rank++)
            region_release(mappings->peers[rank].regions[index]);
    }
    region_release(mappings->table);
    pthread_mutex_destroy(&mappings->lock);
    free(mappings->peers);
    free(mappings);
}
